"""tools/estimate on the real kernels and plans. Its small sweep must find no cliff."""

import contextlib
import io
import json
import os
import subprocess
import unittest
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest import mock

from estimator.cards import CARDS, Fit
from estimator.command_line import main
from estimator.layers import LAYERS, SPECS
from estimator.program import Operator, estimate_call

PROGRAM = Path(os.environ["KERNELGEN"])
H100 = CARDS["H100"]
LLAMA = SPECS / "llama3-8b.json"
SHARD = LAYERS["llama3-70b-tp8"].spec_text("bf16")


def command(*arguments):
    """Its exit status, and what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        program = [] if "--program" in arguments else ["--program", PROGRAM]
        return main([*map(str, [*arguments, *program])]), text.getvalue()


def estimates(spec, shapes, card=H100):
    with Operator(PROGRAM, spec, card) as operator:
        return [estimate_call(call, card, Fit.stored()) for call in operator.calls(shapes, hints=False)]


def simulate(spec, sms, shape):
    flags = ["--shape", shape, "--sm-count", str(sms), "--arch", "sm_90a", "--device", "sim", "--json"]
    ended = subprocess.run([PROGRAM, "run", "-", *flags], input=spec, capture_output=True, text=True, check=True)
    return json.loads(ended.stdout)


class AgainstTheSimulator(unittest.TestCase):
    """The schedules are written twice, in the kernels and in the estimator."""

    def compare(self, spec, sms, shape):
        # The simulator's L2 shrinks with its SMs.
        (estimate,) = estimates(spec, [shape], replace(H100, sms=sms, l2_bytes=H100.l2_bytes * sms // H100.sms))
        report = simulate(spec, sms, shape)
        counters, launched = report["counters"], [(each["name"], each["blocks"]) for each in report["launches"]]
        multiplying = [launch for launch in estimate.launches if launch.mma_flops]
        with self.subTest(shape):
            self.assertEqual([(launch.kernel, launch.blocks) for launch in estimate.launches], launched)
            self.assertEqual(sum(launch.mma_flops for launch in multiplying), counters["mma_flops"])
            self.assertEqual(sum(launch.busy_blocks for launch in multiplying), counters["mma_blocks"])
            # The estimate takes partials to be still in L2 when they are merged.
            read = sum(launch.dram_read_bytes for launch in multiplying)
            partials = sum(launch.l2_read_bytes for launch in estimate.launches if launch not in multiplying)
            self.assertGreater(counters["dram_read_bytes"], 0.85 * read)
            self.assertLess(counters["dram_read_bytes"], 1.15 * read + partials)
        return estimate

    def test_attention(self):
        # Where warps load for themselves, one with no visible key skips its products. So those get whole tiles.
        cases = [
            (5, "q=200"),
            (7, "q=40,kv=5000"),
            (5, "batch=3,q=24,kv=4000+q=100"),
            (5, "q=48,kv=3000+batch=3,kv=1k"),
            (7, "batch=5,kv=2k+kv=64"),
            (3, "q=8,kv=4k"),
        ]
        kernels = {launch.kernel for case in cases for launch in self.compare(SHARD, *case).launches}
        self.assertEqual(len(kernels), 5, kernels)

    def test_keys_that_are_read_again_long_after_come_from_dram(self):
        (*_, prefill) = self.compare(SHARD, 1, "q=48,kv=4k").launches
        self.assertGreater(prefill.dram_read_bytes, 3 * 4096 * 512)


class Traced(unittest.TestCase):
    """The tracer runs machine code and the simulator PTX, so a wrong instruction in either shows in their counts."""

    def compare(self, model, sms, shape):
        spec = (SPECS / f"{model}.json").read_text(encoding="utf-8")
        (estimate,) = estimates(spec, [shape], replace(H100, sms=sms))
        counters = simulate(spec, sms, shape)["counters"]
        with self.subTest(f"{model} {shape}"):
            self.assertTrue(all(launch.traced_blocks == launch.blocks for launch in estimate.launches))
            self.assertEqual(sum(launch.mma_flops for launch in estimate.launches), counters["mma_flops"])
            self.assertEqual(sum(launch.l2_write_bytes for launch in estimate.launches), counters["global_write_bytes"])

    def test_it_does_the_simulators_work(self):
        self.compare("deepseek-v3-mla", 4, "batch=3,kv=200")
        self.compare("deepseek-v3.2-mla", 3, "kv=100")
        self.compare("kimi-linear-kda", 4, "q=20")


class Serving(unittest.TestCase):
    def test_chunks_after_a_long_history_fill_the_gpu_and_read_it_about_once(self):
        cases = [("llama3-8b", 8, 512, 32768), ("llama3-8b", 8, 160, 32768), ("llama3-70b-tp8", 1, 2048, 8192)]
        for (model, kv_heads, q, kv), (kv_dtype, key_bytes) in product(cases, (("bf16", 512), ("fp8", 256))):
            spec = LAYERS[model].spec_text(kv_dtype)
            (estimate,) = estimates(spec, [f"q={q},kv={kv}"])
            (prefill,) = (launch for launch in estimate.launches if launch.mma_flops)
            query_bytes = q * json.loads(spec)["num_heads"] * 256
            with self.subTest(f"{model} {kv_dtype} {estimate.shape}"):
                self.assertTrue(prefill.uses_wgmma)
                self.assertGreaterEqual(prefill.busy_blocks, 120)
                self.assertLessEqual(prefill.dram_read_bytes - query_bytes, 1.3 * kv * kv_heads * key_bytes)

    def test_the_small_sweep_has_no_cliff(self):
        status, text = command("sweep", "--small")
        self.assertEqual(status, 0, text)
        self.assertRegex(text, r"a larger one's time: 0 of \d{3} miss")

    def test_the_sweep_fails_if_one_plan_leaves_the_gpu_idle(self):
        run = Operator.run

        def without_one_split(operator, *arguments):
            report = run(operator, *arguments)
            for plan in report.get("results", []):
                for launch in plan["launches"] if plan["shape"] == "q=160,kv=32928" else []:
                    launch["division"]["prefill_splits"] = [False]
            return report

        with mock.patch.object(Operator, "run", without_one_split):
            status, text = command("sweep", "--small", "--model", "llama3-70b-tp8", "--json")
        cliffs = {miss["shape"] for miss in json.loads(text)["misses"] if miss["rule"] == "cliff"}
        self.assertEqual((status, cliffs), (1, {"q=160,kv=32928"}))


class Command(unittest.TestCase):
    def test_it_names_the_bound_and_says_that_it_estimates(self):
        shapes = ["--shape", "batch=64,kv=8k", "--shape", "kv=16", "--shape", "q=8k", "--shape", "q=0,kv=0"]
        status, text = command(LLAMA, *shapes)
        self.assertEqual(status, 0)
        self.assertRegex(text, r"^Estimated for an H100.*\n\nbatch=64,kv=8k: estimated \d+\.\d us, bound by DRAM")
        report = json.loads(command(LLAMA, *shapes, "--json")[1])
        decode, tiny, prefill, empty = report["results"]
        self.assertIs(report["estimated"], True)
        self.assertEqual(tiny["bound"], "start and end")
        self.assertEqual(prefill["launches"][-1]["pass_cycles"]["tensor"], 2048)
        self.assertEqual((empty["estimated_us"], empty["over_roofline"]), (0, None))
        for result in (decode, tiny, prefill):
            self.assertGreater(result["over_roofline"], 1)

    def test_hints_and_the_width_of_the_table_reach_the_planner(self):
        def kernels(shape, *flags):
            (result,) = json.loads(command(LLAMA, "--shape", shape, "--json", *flags)[1])["results"]
            return [(launch["kernel"], launch["blocks"]) for launch in result["launches"]]

        self.assertNotEqual(kernels("batch=32,q=2,kv=1k"), kernels("batch=32,q=2,kv=1k", "--no-hints"))
        self.assertNotEqual(kernels("kv=256", "--no-hints"), kernels("kv=256", "--no-hints", "--table-pages", "8192"))

    def test_plan_lists_each_call(self):
        words = [PROGRAM, "plan", LLAMA, "--shape", "q=256", "--shape", "q=0", "--arch", "sm_90a", "--device", "sim"]
        text = subprocess.run(words, capture_output=True, text=True, check=True).stdout
        self.assertRegex(text, r"on 132 SMs\n.*\nq=256 +attention_prefill +64 +384\nq=0 +none\n$")

    def test_what_it_cannot_estimate_is_refused_by_name(self):
        for arguments, message in (
            (
                [SPECS / "llama3-8b-append.json"],
                "there is no model of kv_append; there are attention, dsa_index, kda, mla",
            ),
            ([SPECS / "prefix-lm.json"], "does not cover mask"),
            ([SPECS / "absent.json"], "cannot read"),
            ([LLAMA, "--arch", "sm_120"], "no card is described as sm_120"),
            ([LLAMA, "--shape", "keys=1"], "must be KEY=NUMBER"),
            ([SPECS / "llama3-8b-packed.json", "--table-pages", "4"], "this spec has none"),
            ([LLAMA, "--program", "/absent"], "cannot run /absent"),
        ):
            status, text = command(*arguments, "--shape", "q=1")
            self.assertEqual(status, 2, message)
            self.assertIn(message, text)


if __name__ == "__main__":
    unittest.main()
