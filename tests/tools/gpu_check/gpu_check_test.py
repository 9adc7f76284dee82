"""tools/gpu-check: planted hangs and faults, its cases, and a rehearsal from a pack."""

import contextlib
import importlib.util
import io
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
import zipfile
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any
from unittest import mock

from gpu_check import pack
from gpu_check.cases import Case, Room, decode, prefill, write_spec
from gpu_check.operators import ATTENTION, DSA_INDEX, HEADLINES, MERGE, OPERATORS
from gpu_check.results import LOG_CHARACTERS
from gpu_check.runner import Run, time_limit
from gpu_check.settings import (
    KERNEL_TESTS,
    PACKAGE,
    PROGRAM,
    PYTHON,
    PYTHON_EXAMPLES,
    PYTHON_TESTS,
    REFERENCE_PROBE,
    SASS_TRACER,
    CheckError,
    Settings,
)
from gpu_check.steps import STEPS, phases_with
from gpu_check.tables import MARKED
from gpu_check.tasks import Phase, Step, Task, skipped

BUILD = Path(os.environ["KERNELGEN_BUILD"]).resolve()
ENTRY = PACKAGE.parent / "gpu-check"
HAS_PACKAGE = (BUILD / PYTHON / "kernelgen").is_dir()
DEADLINE = 3  # where a check is to hang


class InScratchFolder(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.results = self.folder / "results.json"

    def read_results(self) -> Any:
        return json.loads(self.results.read_text(encoding="utf-8"), parse_constant=self.fail)

    def run_phases(self, *phases: Phase, budget: float = 600, deadline: float = 60, jobs: int = 2, **changes) -> Any:
        settings = replace(Settings(self.folder, self.folder, "cuda:1", None, target="sm_90a"), **changes)
        with contextlib.redirect_stdout(io.StringIO()) as self.printed:
            run = Run(phases, settings.device, budget, self.results)
            while run.phases_left:
                run.next_phase(settings, jobs, deadline)
        return self.read_results()

    def checks_of(self, step: Step, **options) -> Any:
        return self.run_phases(Phase(1, (replace(step, patience=1),)), **options)["steps"][0]["checks"]

    def write_script(self, program: Path, script: str) -> None:
        file = self.folder / program
        file.parent.mkdir(exist_ok=True)
        file.write_text(f"#!/bin/sh\n{script}\n", encoding="utf-8")
        file.chmod(0o755)

    def start(self, *arguments: str | Path, entry: Path = ENTRY) -> subprocess.Popen[str]:
        folders = os.environ["PYTHONPATH"].split(os.pathsep)
        others = os.pathsep.join(folder for folder in folders if Path(folder).resolve() != PACKAGE.parent)
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": self.folder}
        # A shell starts its background jobs with SIGINT ignored, and their children would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return subprocess.Popen([sys.executable, entry, *arguments], env=os.environ | {"PYTHONPATH": others}, **options)

    def gpu_check(self, *arguments: str | Path, entry: Path = ENTRY) -> subprocess.CompletedProcess[str]:
        process = self.start(*arguments, entry=entry)
        output = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, *output)

    def assert_the_child_ends(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            child = os.pidfd_open(int((self.folder / "child").read_text()))
            self.addCleanup(os.close, child)
            self.assertEqual(select.select([child], [], [], 60)[0], [child])


def planted(function: str, *arguments: str, subject: str = "") -> Task:
    return Task(" ".join((function, *arguments)), f"planted_steps:{function}", arguments, subject)


def step_of(*tasks: Task, name: str = "step") -> Step:
    return Step(name, lambda _: tasks)


def statuses(checks: Any) -> list[str]:
    return [check["status"] for check in checks]


class Runner(InScratchFolder):
    def test_skipped_checks_do_not_fail_a_run(self) -> None:
        steps = step_of(planted("in_turn", "fine"), name="first"), step_of(*skipped("only", "absent"))
        results = self.run_phases(Phase(1, steps), jobs=1)
        self.assertTrue(results["passed"])
        self.assertEqual(sorted(statuses(results["steps"])), ["passed", "skipped"])

    def test_a_new_process_takes_up_the_checks_after_a_failure(self) -> None:
        checks = self.checks_of(step_of(planted("in_turn", "fine", "fine", "fault", "fine", "raises", "crash", "fine")))
        summaries = ["fine", "fine", "planted", "fine", "ZeroDivisionError", "was killed by SIGABRT", "fine"]
        self.assertEqual([check["summary"] for check in checks], summaries)
        first, second, third, fourth = (check["figures"]["pid"] for check in checks if check["status"] == "passed")
        self.assertEqual((first, len({second, third, fourth})), (second, 3))
        self.assertIn("last words", checks[5]["log"])
        self.assertRegex(self.printed.getvalue(), r"FAILED +crash 5 +was killed by SIGABRT")
        self.assertFalse(self.read_results()["passed"])

    def test_a_task_fails_if_it_checks_nothing_or_cannot_start(self) -> None:
        checks = self.checks_of(step_of(planted("checks_nothing"), planted("crashes_outside_checks")))
        self.assertEqual([check["summary"] for check in checks], ["it checked nothing", "was killed by SIGABRT"])
        self.assertEqual(statuses(checks), ["failed", "failed"])

    def test_hangs_are_stopped_with_their_children_and_end_only_their_subject(self) -> None:
        tasks = (
            planted("in_turn", "hang", "fine", "hang", "fine", subject="attention"),
            planted("in_turn", "fine", subject="attention"),
            planted("in_turn", "fine", subject="kda"),
        )
        checks = self.checks_of(step_of(*tasks), deadline=DEADLINE, jobs=1)
        self.assertEqual(statuses(checks), ["failed", "passed", "failed", "failed", "failed", "passed"])
        self.assertEqual(checks[0]["summary"], f"hung: it did not end in {DEADLINE} s")
        self.assertIn("in hang", checks[0]["log"])
        self.assertEqual(checks[4]["summary"], "was not run, as 2 checks like these hung")
        self.assert_the_child_ends()

    def test_a_phase_that_spends_its_share_leaves_the_later_ones_theirs(self) -> None:
        hung = step_of(planted("in_turn", "hang"), planted("in_turn", "fine"), name="hung")
        phases = Phase(1, (hung,)), Phase(599, (step_of(planted("in_turn", "fine")),))
        first, second = self.run_phases(*phases, jobs=1)["steps"]
        self.assertEqual(first["checks"][0]["summary"], "was stopped, as the budget was spent")
        self.assertEqual(first["checks"][-1]["summary"], "was not run, as the budget was spent")
        self.assertEqual(second["status"], "passed")

    def test_tasks_run_side_by_side_unless_they_need_the_gpu_alone(self) -> None:
        together = step_of(planted("meets", "a", "b"), name="a"), step_of(planted("meets", "b", "a"), name="b")
        alone = step_of(*[planted("has_the_gpu_alone")] * 2)
        self.assertTrue(self.run_phases(Phase(1, together), Phase(1, (alone,), alone=True))["passed"])

    def test_the_results_file_is_whole_after_each_task(self) -> None:
        seen = self.checks_of(step_of(planted("in_turn", "fine"), planted("reads_the_results")))[1]["figures"]
        self.assertEqual([check["name"] for check in seen["steps"][0]["checks"]], ["fine 0"])
        self.assertEqual((seen["passed"], seen["pending"]), (False, ["step"]))

    def test_the_time_left_is_shared_among_the_phases_left(self) -> None:
        phases = [Phase(1, ()), Phase(3, ())]
        self.assertEqual([time_limit(100, phases), time_limit(90, phases[1:]), time_limit(-1, phases)], [25, 90, 0])

    @unittest.skipUnless(shutil.which("nvidia-smi") and importlib.util.find_spec("torch"), "needs a GPU and PyTorch")
    def test_a_gpu_serves_the_checks_after_a_faulting_and_a_spinning_kernel(self) -> None:
        checks = self.checks_of(step_of(replace(planted("on_a_gpu"), torch=True)), deadline=12)
        self.assertEqual(statuses(checks), ["passed", "failed", "passed", "failed", "passed"])
        self.assertRegex(checks[3]["summary"], "^hung")


class OtherPrograms(InScratchFolder):
    """Shell scripts stand in for the programs, to end as they would on a GPU."""

    def sanitizer_statuses(self, script: str) -> set[tuple[str, str]]:
        self.write_script(Path("bin/compute-sanitizer"), script)
        with mock.patch.dict(os.environ, PATH=str(self.folder / "bin")):
            checks = self.checks_of(STEPS["sanitizer"], operators=["merge_attention"])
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
        self.write_script(PROGRAM, script)
        self.assertEqual(statuses(self.checks_of(STEPS["launch"])), ["failed", "passed", "passed"])

    def test_each_kernel_test_is_a_check_whatever_became_of_the_one_before(self) -> None:
        script = r"""
            if [ $1 = --gtest_list_tests ]; then
              printf 'Running main()\nA.\n  bad/0  # GetParam() = 3\n  crashes\n  hangs\n  skips\n  good\n'; exit
            fi
            for test in $(echo ${1#*=} | tr : ' '); do
              echo "[ RUN      ] $test"; echo "$test on $KERNELGEN_TEST_DEVICE $KERNELGEN_TEST_ARCH"
              case $test in
                A.bad/0) echo "[  FAILED  ] $test, where GetParam() = 3 (2 ms)";;
                A.crashes) kill -SEGV $$;;
                A.hangs) sleep 600;;
                A.skips) echo "[  SKIPPED ] $test (0 ms)";;
                *) echo "[       OK ] $test (1 ms)";;
              esac
            done"""
        self.write_script(KERNEL_TESTS, script)
        checks = self.checks_of(STEPS["kernel-tests"], deadline=DEADLINE, arch="sm_80")
        self.assertEqual([check["name"] for check in checks], ["A.bad/0", "A.crashes", "A.hangs", "A.skips", "A.good"])
        self.assertEqual(statuses(checks), ["failed", "failed", "failed", "skipped", "passed"])
        self.assertEqual(checks[0]["log"], "A.bad/0 on cuda:1 sm_80\n")

    def test_a_long_log_keeps_both_ends(self) -> None:
        script = r"""[ $1 = --gtest_list_tests ] && printf 'A.\n  bad\n' && exit
                     echo '[ RUN      ] A.bad'; seq 9999; echo '[  FAILED  ] A.bad (2 ms)'"""
        self.write_script(KERNEL_TESTS, script)
        log = self.checks_of(STEPS["kernel-tests"])[0]["log"]
        self.assertRegex(log, r"(?s)^1\n2\n.*characters are left out.*\n9999\n$")
        self.assertLess(len(log), LOG_CHARACTERS + 100)

    def test_a_program_with_no_kernel_tests_fails(self) -> None:
        self.write_script(KERNEL_TESTS, "")
        self.assertEqual(statuses(self.checks_of(STEPS["kernel-tests"])), ["failed"])

    @unittest.skipUnless(importlib.util.find_spec("pytest"), "tools/test --cpp installs no pytest")
    def test_each_python_test_is_a_check_and_the_marked_ones_run_alone(self) -> None:
        (self.folder / PYTHON / "kernelgen").mkdir(parents=True)
        (self.folder / PYTHON_TESTS).mkdir(parents=True)
        files = {
            "conftest.py": "",
            "host_test.py": "def test_not_for_a_gpu(): pass",
            "broken_gpu_test.py": "import absent_package",
            "gpu_test.py": """import os, time, pytest
def test_fails(): assert 1 == 2
def test_hangs(): time.sleep(600)
def test_skips(): pytest.skip("absent")
def test_sees_the_chosen_gpu(): assert os.environ["CUDA_VISIBLE_DEVICES"] == "5"
@pytest.mark.whole_gpu
def test_fills_the_gpu(): pass
""",
        }
        for name, text in files.items():
            (self.folder / PYTHON_TESTS / name).write_text(text, encoding="utf-8")
        self.enterContext(mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="3,5"))

        def outcomes(step: str) -> dict[str, str]:
            tasks = STEPS[step].plan(Settings(self.folder, self.folder, "cuda:1", None))
            checks = self.checks_of(step_of(*(replace(task, torch=False) for task in tasks)), deadline=2 * DEADLINE)
            return {check["name"].rpartition("::test_")[2]: check["status"] for check in checks}

        failed = dict.fromkeys(["broken_gpu_test.py", "fails", "hangs"], "failed")
        self.assertEqual(outcomes("python"), failed | {"skips": "skipped", "sees_the_chosen_gpu": "passed"})
        self.assertEqual(outcomes("python-alone"), {"fills_the_gpu": "passed"})


class WholeCommand(InScratchFolder):
    """The real program, behind a script that plants a hang in the first kernel of sm_90a."""

    def setUp(self) -> None:
        super().setUp()
        script = f"""case "$*" in
                       *"--arch sm_90 "* | doctor*) ;;
                       run*) grep -q merge $2 && echo $$ > {self.folder}/child && exec sleep 600;;
                     esac
                     exec {BUILD / PROGRAM} "$@" """
        self.write_script(PROGRAM, script)
        for binary in (KERNEL_TESTS, REFERENCE_PROBE, SASS_TRACER):
            (self.folder / binary).parent.mkdir(exist_ok=True)
            (self.folder / binary).symlink_to(BUILD / binary)
        self.arguments = ["--binaries", ".", "--device", "sim", "--results", self.results, "--operators"]

    def test_a_hang_fails_only_its_own_check(self) -> None:
        run = self.gpu_check(*self.arguments, "merge_attention", "dsa_slots", "--only", "commands", "--deadline", "8")
        self.assertEqual(run.returncode, 1, run.stdout + run.stderr)
        self.assertEqual(statuses(self.read_results()["steps"][1]["checks"]), ["failed", *["passed"] * 3])
        self.assert_the_child_ends()

    def test_no_process_outlives_an_interrupt_or_a_kill(self) -> None:
        for number in (signal.SIGINT, signal.SIGKILL):
            (self.folder / "child").write_text("")
            with mock.patch.dict(os.environ, TMPDIR=str(self.folder)):
                process = self.start(*self.arguments, "merge_attention", "--only", "commands")
            while not (self.folder / "child").read_text():
                self.assertIsNone(process.poll())
                time.sleep(0.05)
            process.send_signal(number)
            process.communicate(timeout=120)
            self.assert_the_child_ends()
            self.assertEqual(self.read_results()["pending"], ["commands"])

    def test_nothing_runs_after_a_device_that_cannot_be_used(self) -> None:
        run = self.gpu_check("--binaries", BUILD, "--device", "cuda:99", "--results", self.results)
        self.assertEqual(run.returncode, 1)
        self.assertEqual(self.read_results()["pending"], list(STEPS)[1:])


def kernels_in(plans: Any) -> Any:
    return [
        [(kernel["name"], kernel["threads"], kernel["shared_bytes"]) for kernel in plan["kernels"]] for plan in plans
    ]


class Cases(InScratchFolder):
    def plan_of(self, case: Case, arch: str = "sm_90a") -> Any:
        """On an H100. Nothing is compiled or allocated."""
        flags = ["--shape", case.shape, "--no-compile", "--cache-dir", str(self.folder)]
        command = Settings(BUILD, self.folder, "sim", arch).command("explain", write_spec(case.spec, self.folder))
        run = subprocess.run(command + flags, capture_output=True, text=True, check=False)
        self.assertEqual(run.returncode, 0, f"{case.name}: {run.stderr}")
        return json.loads(run.stdout)

    def test_every_case_can_be_planned_and_the_small_ones_launch_every_kernel(self) -> None:
        for operator in OPERATORS:
            with self.subTest(operator.name):
                small = [self.plan_of(case) for case in operator.small]
                others = [self.plan_of(case) for case in chain(operator.timed, *operator.graphs)]
                portable = [self.plan_of(case, "sm_90") for case in operator.small]
                self.assertEqual(kernels_in(portable) != kernels_in(small), operator.has_wgmma_kernels)
                launched = {launch["name"] for plan in small for launch in plan["launches"]}
                self.assertEqual(launched, {kernel["name"] for plan in small + others for kernel in plan["kernels"]})

    def test_timed_cases_are_those_that_the_rivals_can_take(self) -> None:
        for case in chain.from_iterable((case, case.shrunk()) for operator in OPERATORS for case in operator.timed):
            ((q, kv),) = set(case.batch)
            self.assertGreaterEqual(kv - q, case.spec.get("topk", 0), case.name)

    def test_the_headlines_are_timed(self) -> None:
        timed = [case for operator in OPERATORS for case in operator.timed]
        self.assertEqual([case for case in HEADLINES.values() if case not in timed], [])

    def test_timing_is_prepared_side_by_side(self) -> None:
        phases = [([step.name for step in phase.steps], phase.alone) for phase in phases_with(["timing"])]
        self.assertEqual(phases, [(["machine"], False), (["prepare"], False), (["timing"], True)])

    def test_a_shrunk_case_still_has_positions_to_leave_out(self) -> None:
        for batch in (prefill(4096), decode(9295)):
            shrunk = Case({"topk": 2048}, batch).shrunk()
            self.assertLess(shrunk.spec["topk"], shrunk.batch[0].kv)

    def test_shapes_and_room(self) -> None:
        mixed = Case({}, prefill(5, after=200) + decode(9000, batch=4))
        self.assertEqual(mixed.shape, "q=5,kv=205+batch=4,q=1,kv=9000")
        self.assertEqual(mixed.shrunk().shape, "q=5,kv=155+batch=2,q=1,kv=151")
        self.assertEqual(Room.of(mixed, Case({}, prefill(100))), Room(max_sequences=5, max_tokens=100, max_kv_len=9000))


@unittest.skipUnless(HAS_PACKAGE, "the build has no Python package")
class ThroughThePackage(InScratchFolder):
    """The steps that launch from Python, rehearsed with the real kernels and the real reference."""

    def rehearse(self, *tasks: Task) -> Any:
        return self.checks_of(step_of(*tasks), budget=3000, deadline=600, jobs=1, binaries=BUILD, device="sim")

    def test_each_kind_of_timed_call_agrees_with_its_rival(self) -> None:
        names = ["llama3-packed", "llama3-softcap", "merge", "kimi-linear", "deepseek-v3-of-8-fp8", "sparse-of-8-fp16"]
        names += ["llama3-unmasked", "llama3-fp8"]
        timed = {case.spec["name"]: case.shrunk() for operator in OPERATORS for case in operator.timed}
        prepared = self.rehearse(Task("prepare", "gpu_check.estimates:prepare", ([timed[names[0]]],)))
        self.assertEqual(statuses(prepared), ["passed", "passed"])
        checks = self.rehearse(Task("timing", "gpu_check.with_torch.timing:timing", ([timed[name] for name in names],)))
        rivals = ["flash", "unfused", "unfused", None, "unfused", "unfused", "flash", "flash"]
        for check, rival in zip(checks, rivals, strict=True):
            self.assertRegex(check["summary"], f"agrees with {rival}" if rival else "fla is not installed", check)
        estimates = {name: check["figures"]["kernelgen"]["estimate"] for name, check in zip(names, checks, strict=True)}
        for name in ("llama3-packed", "kimi-linear", "deepseek-v3-of-8-fp8", "sparse-of-8-fp16"):
            self.assertGreater(estimates[name].get("estimated_us", 0), 0, estimates[name])
        self.assertIn("there is no model of merge_attention", estimates["merge"]["unavailable"])

    def test_right_results_pass_and_one_wrong_row_fails(self) -> None:
        steps = [
            ("steps:simulator", MERGE.small, [r"the device against the float64 reference: out"]),
            ("timing:timing", MERGE.timed[:1], [r"out against unfused: the error is"]),
            ("steps:graph", DSA_INDEX.graphs[0][1:], [r"the replay at q=1,kv=151.*indices\[0\] holds position"]),
            ("timing:timing", DSA_INDEX.timed[:1], [r"row 0 against the float64 reference: indices"] * 2),
        ]
        for function, cases, faults in steps:
            name, shrunk = f"gpu_check.with_torch.{function}", [case.shrunk() for case in cases]
            checks = self.rehearse(
                Task("right", name, (shrunk,)), Task("wrong", "planted_steps:spoils", (name, shrunk))
            )
            self.assertEqual(statuses(checks), ["passed"] * len(faults) + ["failed"] * len(faults), checks)
            for check, fault in zip(checks[len(faults) :], faults, strict=True):
                self.assertRegex(check["summary"], fault)


class Tables(InScratchFolder):
    PAGE = "Before\n\n<!-- gpu-check tables: attention -->\n| Old |\n|---|\n\nAfter\n"

    def write_results(self, name: str, gpu: str = "H100", status: str = "passed", **times: float) -> str:
        """Of one case, with these sides."""
        doctor = {"gpus": [{"device": "cuda:0", "name": gpu}], "target": {"arch": "sm_90a"}, "nvrtc": {"build": "13"}}
        machine = {"kernelgen": doctor, "cards": {}, "software": {"torch": "2.11"}}
        rates = {"tflops": 600, "gb_per_s": 400, "estimate": {"estimated_us": 220}}
        sides = {side: {"median_us": time} | rates for side, time in times.items()}
        steps = [
            {"name": "machine", "checks": [{"name": key, "figures": figures} for key, figures in machine.items()]},
            {"name": "timing", "checks": [{"name": ATTENTION.timed[0].name, "status": status, "figures": sides}]},
        ]
        (self.folder / name).write_text(json.dumps({"device": "cuda:0", "steps": steps}), encoding="utf-8")
        return name

    def setUp(self) -> None:
        super().setUp()
        self.page = self.folder / "page.md"
        self.page.write_text(self.PAGE, encoding="utf-8")
        self.first = self.write_results("first.json", kernelgen=250, cudnn=300, flash=1500)

    def test_a_later_file_replaces_only_the_times_that_it_has(self) -> None:
        files = self.first, self.write_results("later.json", kernelgen=200, cudnn=180)
        printed = self.gpu_check("tables", *files)
        row = "| `llama3` | `q=4k` | 200 | 600 | 0.40 | 180 (0.90x) | 1,500 (7.50x) |\n"
        self.assertIn(row, printed.stdout)
        self.assertIn("| 200 | 600 TFLOP/s | cuDNN: 180 (0.90x) |", printed.stdout)
        self.assertIn("| 1 | 12% | +12% | +12% |", printed.stdout)
        self.assertIn(f"have no row: {ATTENTION.timed[1].name}", printed.stderr)
        self.assertEqual(self.gpu_check("tables", *files, "--into", self.page).returncode, 0)
        text = self.page.read_text(encoding="utf-8")
        self.assertEqual(MARKED.sub(r"\1| Old |\n|---|\n", text), self.PAGE)
        self.assertIn(f"|---|\n{row}\nAfter", text)

    def test_no_page_changes_if_it_would_mislead(self) -> None:
        for arguments, message in (
            (
                [self.write_results("other.json", gpu="H200"), "--into", self.page],
                "H200, but an earlier file is of H100",
            ),
            ([self.write_results("failed.json", status="failed"), "--into", self.page], "have no row for it"),
            (["page.md"], "is not the results file of a run on a GPU"),
            (["--into", self.page, self.first], "first.json has no line <!-- gpu-check tables"),
        ):
            run = self.gpu_check("tables", self.first, *arguments)
            self.assertEqual(run.returncode, 2, message)
            self.assertIn(message, run.stderr)
        self.assertEqual(self.page.read_text(encoding="utf-8"), self.PAGE)


class Packing(InScratchFolder):
    def test_a_pack_runs_from_anywhere_with_no_compiler(self) -> None:
        # These two have one small kernel each.
        operators = ["--operators", "merge_attention", "dsa_slots"]
        packing = self.gpu_check(
            "pack", "packed", "--binaries", BUILD, "--warm", "sm_90,sm_90a", *operators, "--python"
        )
        self.assertEqual(packing.stderr, "")
        moved = (self.folder / "packed").rename(self.folder / "moved")
        self.assertFalse([file for file in moved.rglob("*") if not file.resolve().is_relative_to(moved.resolve())])
        self.assertEqual((moved / PYTHON_EXAMPLES).is_dir(), HAS_PACKAGE)
        self.assertLess((moved / PROGRAM).stat().st_size, (BUILD / PROGRAM).stat().st_size)
        steps = ["commands", "sanitizer", *["portable", "python"] * HAS_PACKAGE]
        with mock.patch.dict(os.environ, KERNELGEN_NO_COMPILE="1"):
            options = {"entry": moved / "gpu-check"}
            run = self.gpu_check("--device", "sim", "--only", *steps, *operators, "--results", self.results, **options)
            unwarmed = self.gpu_check("--device", "sim", "--only", "commands", "--operators", "dsa_gather", **options)
        self.assertEqual(run.returncode, 0, run.stdout + run.stderr)
        self.assertEqual(unwarmed.returncode, 1)
        self.assertRegex(unwarmed.stdout, "FAILED +dsa_gather")
        found = {step["name"]: step for step in self.read_results()["steps"]}
        self.assertEqual((found["commands"]["status"], found["sanitizer"]["status"]), ("passed", "skipped"))
        self.assertEqual({check["arch"] for check in found["commands"]["checks"]}, {"sm_90a"})
        self.assertNotIn("_us", self.results.read_text(encoding="utf-8"))
        if HAS_PACKAGE:
            self.assertEqual(list(found)[:2], ["machine", "portable"])
            self.assertEqual({check["arch"] for check in found["portable"]["checks"]}, {"sm_90"})
            self.assertEqual(statuses(found["portable"]["checks"]).count("passed"), 4)
            self.assertIn("gpu_test.py", [check["name"] for check in found["python"]["checks"]])

    @unittest.skipUnless(HAS_PACKAGE, "the build has no Python package")
    def test_a_pack_has_the_backend_of_each_python_that_is_named(self) -> None:
        for tag in ("cp312", "cp313", "cp314"):
            with zipfile.ZipFile(self.folder / f"nanobind_backend-1.0-{tag}-none-any.whl", "w") as wheel:
                wheel.writestr(f"nanobind_backend/{tag}", "")
                wheel.writestr("nanobind_backend-1.0.dist-info/WHEEL", "Wheel-Version: 1.0")
                metadata = "Metadata-Version: 2.1\nName: nanobind-backend\nVersion: 1.0"
                wheel.writestr("nanobind_backend-1.0.dist-info/METADATA", metadata)
        with mock.patch.dict(os.environ, PIP_NO_INDEX="1", PIP_FIND_LINKS=str(self.folder)):
            pack.pack(BUILD, self.folder / "packed", None, python_versions=["3.12", "3.14"])
        self.assertEqual(sorted(os.listdir(self.folder / "packed" / PYTHON / "nanobind_backend")), ["cp312", "cp314"])

    @unittest.skipUnless(HAS_PACKAGE, "the build has no Python package")
    def test_the_steps_of_the_python_package_rehearse(self) -> None:
        run = self.gpu_check("--binaries", BUILD, "--device", "sim", "--only", "pool", "generate")
        self.assertEqual(run.returncode, 0, run.stdout + run.stderr)
        self.assertRegex(run.stdout, "passed +growing under a graph")
        self.assertRegex(run.stdout, "passed +a tiny Llama")

    def test_a_pack_that_is_too_large_leaves_the_earlier_one(self) -> None:
        size = pack.pack(BUILD, self.folder / "packed", None, python_versions=[])
        with self.assertRaisesRegex(CheckError, f"would hold {size:,} bytes"):
            pack.pack(BUILD, self.folder / "packed", None, python_versions=[], most_bytes=size)
        (self.folder / "packed" / REFERENCE_PROBE).unlink()  # an older release packed fewer programs
        self.assertTrue(pack.is_packed(self.folder / "packed"))
        self.assertEqual(pack.pack(BUILD, self.folder / "packed", None, python_versions=[]), size)
        self.assertEqual(os.listdir(self.folder), ["packed"])

    def test_bad_input_exits_2_and_changes_nothing(self) -> None:
        (self.folder / "bin").mkdir()
        for arguments, message in (
            (["pack", ".", "--binaries", BUILD], "would delete bin"),
            (["--binaries", "."], "lacks bin/kernelgen, bin/kernel_tests, bin/reference_probe"),
            (["--binaries", BUILD, "--results", "absent/file"], "must be a file in a folder that exists"),
            (["--device", "gpu"], "must be cuda, cuda:N or sim"),
            (["--operators", "dsa"], "invalid choice: 'dsa'"),
            (["--budget", "0"], "seconds above 0"),
            (["--jobs", "0"], "number above 0"),
            (["pack", "new", "--python", "312"], "a version such as 3.12"),
        ):
            run = self.gpu_check(*arguments)
            self.assertEqual(run.returncode, 2, message)
            self.assertIn(message, run.stderr)
        self.assertEqual(os.listdir(self.folder), ["bin"])


if __name__ == "__main__":
    unittest.main()
