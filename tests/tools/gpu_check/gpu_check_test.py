"""The parts of tools/gpu-check that need neither PyTorch nor a GPU."""

import contextlib
import io
import json
import os
import select
import subprocess
import sys
import tempfile
import unittest
from itertools import chain
from pathlib import Path
from typing import Any
from unittest import mock

from gpu_check import pack
from gpu_check.cases import Case, Room, decode, prefill, write_spec
from gpu_check.command_line import STEPS
from gpu_check.operators import OPERATORS
from gpu_check.runner import Step, run_steps, time_limit
from gpu_check.settings import KERNEL_TESTS, LIBRARY, PACKAGE, PROGRAM, CheckError, Settings

BUILD = Path(os.environ["KERNELGEN_BUILD"])
ENTRY = PACKAGE.parent / "gpu-check"


class InScratchFolder(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.results = self.folder / "results.json"

    def read_results(self) -> Any:
        return json.loads(self.results.read_text(encoding="utf-8"))

    def run_steps(self, *steps: Step, budget: float = 600, device: str = "sim") -> Any:
        with contextlib.redirect_stdout(io.StringIO()) as self.printed:
            run_steps(steps, Settings(self.folder, self.folder, device, "sm_80"), budget, self.results)
        return self.read_results()

    def gpu_check(self, *arguments: str | Path, entry: Path = ENTRY) -> subprocess.CompletedProcess[str]:
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [sys.executable, entry, *arguments]
        return subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True, check=False)


def planted(name: str, share: float = 1) -> Step:
    return Step(name, share, f"planted_steps:{name}")


class Runner(InScratchFolder):
    def setUp(self) -> None:
        super().setUp()
        self.enterContext(mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).resolve().parent)))

    def test_skipped_checks_do_not_fail_a_run(self) -> None:
        results = self.run_steps(planted("passes"), planted("skips"))
        self.assertTrue(results["passed"])
        self.assertEqual([step["status"] for step in results["steps"]], ["passed", "skipped"])
        self.assertEqual(results["steps"][0]["checks"][0]["figures"], {"figure": 7})

    def test_failures_stop_neither_later_checks_nor_later_steps(self) -> None:
        results = self.run_steps(*map(planted, ["crashes", "one_check_raises", "checks_nothing", "passes"]))
        self.assertFalse(results["passed"])
        self.assertEqual([step["status"] for step in results["steps"]], ["failed", "failed", "failed", "passed"])
        before, crash = results["steps"][0]["checks"]
        self.assertEqual((before["status"], crash["summary"]), ("passed", "was killed by SIGABRT"))
        self.assertIn("last words", crash["log"])
        raised, following = results["steps"][1]["checks"]
        self.assertEqual((raised["summary"], following["status"]), ("ZeroDivisionError", "passed"))
        self.assertRegex(self.printed.getvalue(), r"FAILED +the step +was killed by SIGABRT")

    def test_a_step_that_hangs_is_stopped_with_its_children(self) -> None:
        hung, following = self.run_steps(planted("hangs", 4), planted("passes", 596))["steps"]
        self.assertEqual([check["summary"] for check in hung["checks"]], ["fine", "ran out of time"])
        self.assertEqual(following["status"], "passed")
        with contextlib.suppress(ProcessLookupError):
            child = os.pidfd_open(hung["checks"][0]["figures"]["child"])
            self.addCleanup(os.close, child)
            self.assertEqual(select.select([child], [], [], 60)[0], [child])

    def test_the_results_file_is_whole_after_each_step(self) -> None:
        seen = self.run_steps(planted("passes"), planted("reads_the_results"))["steps"][1]["checks"][0]["figures"]
        self.assertEqual([step["name"] for step in seen["steps"]], ["passes"])
        self.assertEqual((seen["passed"], seen["pending"]), (False, ["reads_the_results"]))

    def test_the_time_left_is_shared_among_the_steps_left(self) -> None:
        steps = [planted("first", 1), planted("second", 3)]
        self.assertEqual([time_limit(100, steps), time_limit(90, steps[1:]), time_limit(-1, steps)], [25, 90, 0])


class OtherPrograms(InScratchFolder):
    """Shell scripts stand in for the programs, to end as they would on a GPU."""

    def checks_of(self, step_name: str, program: Path, script: str) -> Any:
        file = self.folder / program
        file.parent.mkdir(exist_ok=True)
        file.write_text(f"#!/bin/sh\n{script}\n", encoding="utf-8")
        file.chmod(0o755)
        with mock.patch.dict(os.environ, PATH=str(file.parent)):
            step = next(step for step in STEPS if step.name == step_name)
            return self.run_steps(step, device="cuda:1")["steps"][0]["checks"]

    def sanitizer_statuses(self, script: str) -> set[tuple[str, str]]:
        checks = self.checks_of("sanitizer", Path("bin/compute-sanitizer"), script)
        return {(check["name"].split()[0], check["status"]) for check in checks}

    def test_a_sanitizer_finding_fails_whatever_the_exit_status(self) -> None:
        script = """case $2 in memcheck) echo '========= ERROR SUMMARY: 0 errors';;
                    *) echo '========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)';; esac"""
        self.assertEqual(self.sanitizer_statuses(script), {("memcheck", "passed"), ("racecheck", "failed")})

    def test_a_sanitized_run_needs_a_summary_and_a_right_result(self) -> None:
        script = "case $2 in memcheck) echo '========= ERROR SUMMARY: 0 errors'; exit 1;; esac"
        self.assertEqual(self.sanitizer_statuses(script), {("memcheck", "failed"), ("racecheck", "failed")})

    def test_a_sanitizer_that_refuses_the_device_is_skipped(self) -> None:
        script = "echo '========= Error: Device not supported'; exit 1"
        self.assertEqual(self.sanitizer_statuses(script), {("memcheck", "skipped"), ("racecheck", "skipped")})

    def test_a_launch_must_stay_near_a_bare_one(self) -> None:
        script = """case "$*" in *q=256*--launch-cost*) ratio=1.21;; *--launch-cost*) ratio=1.2;; esac
                    printf '{"results": [{"host_us": 3, "of_bare": %s}]}' $ratio"""
        checks = self.checks_of("launch", PROGRAM, script)
        self.assertEqual([check["status"] for check in checks], ["failed", "passed", "passed"])

    def test_kernel_tests_get_the_device_and_name_their_failures(self) -> None:
        script = """echo "[ RUN      ] A.good"; echo "[       OK ] A.good (1 ms)"
                    echo "[ RUN      ] A.bad"; echo "on $KERNELGEN_TEST_DEVICE $KERNELGEN_TEST_ARCH"
                    echo "[  FAILED  ] A.bad/0, where GetParam() = 3 (2 ms)"; echo "[  FAILED  ] A.bad/0"; exit 1"""
        shard = self.checks_of("kernel-tests", KERNEL_TESTS, script)[0]
        self.assertEqual(shard["status"], "failed")
        self.assertEqual(shard["figures"], {"passed": 1, "failed": ["A.bad/0"], "skipped": []})
        self.assertIn("on cuda:1 sm_80", shard["log"])
        self.assertNotIn("A.good", shard["log"])

    def test_kernel_tests_that_all_skip_fail(self) -> None:
        checks = self.checks_of("kernel-tests", KERNEL_TESTS, "echo '[  SKIPPED ] A.b (0 ms)'")
        self.assertEqual((checks[-1]["status"], checks[-1]["summary"]), ("failed", "no test ran"))


class Cases(InScratchFolder):
    def plan_of(self, case: Case) -> Any:
        """On an H100. Nothing is compiled or allocated."""
        flags = ["--shape", case.shape, "--no-compile", "--cache-dir", str(self.folder)]
        command = Settings(BUILD, self.folder, "sim", "sm_90a").command("explain", write_spec(case.spec, self.folder))
        run = subprocess.run(command + flags, capture_output=True, text=True, check=False)
        self.assertEqual(run.returncode, 0, f"{case.name}: {run.stderr}")
        return json.loads(run.stdout)

    def test_every_case_can_be_planned_and_the_small_ones_launch_every_kernel(self) -> None:
        for operator in OPERATORS:
            with self.subTest(operator.name):
                small = [self.plan_of(case) for case in operator.small]
                others = [self.plan_of(case) for case in chain(operator.timed, *operator.graphs)]
                launched = {launch["name"] for plan in small for launch in plan["launches"]}
                self.assertEqual(launched, {kernel["name"] for plan in small + others for kernel in plan["kernels"]})

    def test_a_shrunk_case_still_has_positions_to_leave_out(self) -> None:
        for batch in (prefill(4096), decode(9295)):
            shrunk = Case({"topk": 2048}, batch).shrunk()
            self.assertLess(shrunk.spec["topk"], shrunk.batch[0].kv)

    def test_shapes_and_room(self) -> None:
        mixed = Case({}, prefill(5, after=200) + decode(9000, batch=4))
        self.assertEqual(mixed.shape, "q=5,kv=205+batch=4,q=1,kv=9000")
        self.assertEqual(mixed.shrunk().shape, "q=5,kv=155+batch=2,q=1,kv=151")
        self.assertEqual(Room.of(mixed, Case({}, prefill(100))), Room(sequences=5, tokens=100, keys=36205, kv_len=9000))


class Packing(InScratchFolder):
    def test_a_pack_runs_from_anywhere_with_no_compiler(self) -> None:
        # These two have one small kernel each.
        operators = ["--operators", "merge_attention", "dsa_slots"]
        packing = self.gpu_check("pack", "packed", "--binaries", BUILD, "--warm", "sm_90a", *operators)
        self.assertEqual(packing.stderr, "")
        moved = (self.folder / "packed").rename(self.folder / "moved")
        self.assertFalse((moved / LIBRARY).is_symlink())
        self.assertLess((moved / PROGRAM).stat().st_size, (BUILD / PROGRAM).stat().st_size)
        with mock.patch.dict(os.environ, KERNELGEN_NO_COMPILE="1"):
            arguments = ["--device", "sim", "--only", "commands", "sanitizer"]
            run = self.gpu_check(*arguments, *operators, "--results", self.results, entry=moved / "gpu-check")
            unwarmed = self.gpu_check(*arguments, "--operators", "dsa_gather", entry=moved / "gpu-check")
        self.assertEqual(run.returncode, 0, run.stdout + run.stderr)
        self.assertEqual(unwarmed.returncode, 1)
        self.assertRegex(unwarmed.stdout, "FAILED +dsa_gather")
        machine, commands, sanitizer = self.read_results()["steps"]
        self.assertEqual(machine["checks"][1]["figures"]["target"]["arch"], "sm_90a")
        self.assertEqual((commands["status"], sanitizer["status"]), ("passed", "skipped"))
        self.assertEqual([check["name"].split()[0] for check in commands["checks"]], ["merge", "dsa_slots"])
        self.assertNotIn("_us", self.results.read_text(encoding="utf-8"))

    def test_a_pack_that_is_too_large_leaves_the_earlier_one(self) -> None:
        size = pack.pack(BUILD, self.folder / "packed", None)
        with self.assertRaisesRegex(CheckError, f"would hold {size:,} bytes"):
            pack.pack(BUILD, self.folder / "packed", None, most_bytes=size)
        self.assertTrue(pack.is_packed(self.folder / "packed"))
        self.assertEqual(pack.pack(BUILD, self.folder / "packed", None), size)
        self.assertEqual(os.listdir(self.folder), ["packed"])

    def test_bad_input_exits_2_and_changes_nothing(self) -> None:
        (self.folder / "bin").mkdir()
        for arguments, message in (
            (["pack", ".", "--binaries", BUILD], "would delete bin"),
            (["--binaries", "."], "lacks bin/kernelgen, bin/kernel_tests, lib/libkernelgen.so"),
            (["--binaries", BUILD, "--results", "absent/file"], "must be a file in a folder that exists"),
            (["--device", "gpu"], "must be cuda, cuda:N or sim"),
            (["--operators", "dsa"], "invalid choice: 'dsa'"),
            (["--budget", "0"], "seconds above 0"),
        ):
            run = self.gpu_check(*arguments)
            self.assertEqual(run.returncode, 2, message)
            self.assertIn(message, run.stderr)
        self.assertEqual(os.listdir(self.folder), ["bin"])


if __name__ == "__main__":
    unittest.main()
