"""The estimator's model of the indexer."""

import json
import os
import unittest
from dataclasses import replace
from pathlib import Path

from estimator.cards import CARDS, Fit
from estimator.errors import EstimateError
from estimator.program import Operator, estimate_call

PROGRAM = Path(os.environ["KERNELGEN"])
H100 = CARDS["H100"]
DEEPSEEK = {"op": "dsa_index", "num_heads": 64, "topk": 2048, "page_size": 64}


def estimates(spec, shapes, card=H100):
    with Operator(PROGRAM, json.dumps(spec), card) as operator:
        return [estimate_call(call, card, Fit.stored()) for call in operator.calls(shapes)]


class Indexer(unittest.TestCase):
    def test_decode_is_bound_by_dram_and_reads_its_scores_about_once(self):
        (decode,) = estimates(DEEPSEEK, ["batch=64,kv=128k"])
        _, select = decode.launches
        self.assertEqual(decode.bound, "DRAM")
        self.assertLess(decode.over_roofline, 1.2)
        self.assertEqual(select.busy_blocks, 64 * 8)
        self.assertEqual(select.l2_read_bytes, 64 * 4 * (128 * 1024 + 9 * 2048))

    def test_a_fresh_prompt_is_shared_evenly(self):
        (prefill,) = estimates(DEEPSEEK, ["q=4k"], replace(H100, sms=16))
        self.assertLess(prefill.launches[0].bounds_us["tensor"], 1.15 * prefill.tensor_us)

    def test_a_large_topk_is_refused(self):
        with self.assertRaisesRegex(EstimateError, "does not cover a topk above 4096"):
            estimates(DEEPSEEK | {"topk": 4097}, ["kv=8k"])


if __name__ == "__main__":
    unittest.main()
