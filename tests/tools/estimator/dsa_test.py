"""The estimator's model of the indexer, whose schedule is written again in the kernels."""

import json
import os
import subprocess
import unittest
from dataclasses import replace
from pathlib import Path

from estimator.cards import CARDS, Fit
from estimator.errors import EstimateError
from estimator.program import Operator, estimate_call

PROGRAM = Path(os.environ["KERNELGEN"])
H100 = CARDS["H100"]
# The kernel tests compile these too.
SMALL = {"op": "dsa_index", "num_heads": 3, "topk": 20, "page_size": 5, "dtype": "fp16", "workspace_mib": 1}
DEEPSEEK = {"op": "dsa_index", "num_heads": 64, "topk": 2048, "page_size": 64}


def estimates(spec, shapes, card=H100):
    with Operator(PROGRAM, json.dumps(spec), card) as operator:
        return [estimate_call(call, card, Fit.stored()) for call in operator.calls(shapes)]


class Indexer(unittest.TestCase):
    def test_the_schedule_is_the_simulators(self):
        for card, shape in (("H100", "q=19,kv=700+q=3,kv=300+kv=900+kv=9"), ("A100", "q=67,kv=300+q=2,kv=4200")):
            card = replace(CARDS[card], sms=5)
            (estimate,) = estimates(SMALL, [shape], card)
            flags = ["--shape", shape, "--sm-count", "5", "--arch", card.arches[0], "--device", "sim", "--json"]
            ended = subprocess.check_output([PROGRAM, "run", "-", *flags], input=json.dumps(SMALL), text=True)
            counters = json.loads(ended)["counters"]
            scoring = [launch for launch in estimate.launches if launch.mma_flops]
            with self.subTest(shape):
                self.assertEqual(sum(launch.mma_flops for launch in scoring), counters["mma_flops"])
                self.assertEqual(sum(launch.busy_blocks for launch in scoring), counters["mma_blocks"])

    def test_decode_is_bound_by_dram_and_a_fresh_prompt_is_shared_evenly(self):
        decode, prefill = estimates(DEEPSEEK, ["batch=64,kv=128k", "q=8k"])
        self.assertEqual(decode.bound, "DRAM")
        self.assertLess(decode.over_roofline, 1.15)
        busiest = sum(launch.bounds_us["tensor"] for launch in prefill.launches if launch.mma_flops)
        self.assertLess(busiest, 1.1 * prefill.tensor_us)

    def test_a_large_topk_is_refused(self):
        with self.assertRaisesRegex(EstimateError, "does not cover a topk above 4096"):
            estimates(DEEPSEEK | {"topk": 4097}, ["kv=8k"])


if __name__ == "__main__":
    unittest.main()
