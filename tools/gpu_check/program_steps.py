"""The steps that only run programs, and need no PyTorch."""

import platform
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from gpu_check.cases import Case, write_spec
from gpu_check.operators import operators_named
from gpu_check.programs import Outcome, kernelgen_json, parallel_programs, run_program
from gpu_check.results import Check, attempt, tail, verdict
from gpu_check.runner import Job
from gpu_check.settings import KERNEL_TESTS

CARD_FIELDS = ("name", "driver_version", "memory.total", "clocks.max.sm", "clocks.max.memory", "power.limit")
PACKAGES = re.compile(r"torch|triton|fla.core|nvidia-(cudnn|cuda-nvrtc).*")
TEST_ENDING = re.compile(r"^\[ +(OK|FAILED|SKIPPED) +\] ([^\s,]+).* \(\d+ ms\)$", re.MULTILINE)
SANITIZER_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+) .*")
MOST_OF_BARE = 1.2


def small_cases(job: Job) -> list[Case]:
    cases = [case for operator in operators_named(job.settings.operators) for case in operator.small]
    return [case.shrunk() for case in cases] if job.settings.rehearsal else cases


def case_arguments(job: Job, case: Case) -> list[str | Path]:
    return [write_spec(case.spec, job.settings.scratch), "--shape", case.shape]


def describe_kernelgen(name: str, job: Job) -> Check:
    doctor = kernelgen_json(job, "doctor")
    nvrtc = doctor["nvrtc"].get("build", "missing")
    return Check(name, "passed", f"{doctor['version']} for {doctor['target']['arch']}, NVRTC {nvrtc}", doctor)


def describe_cards(name: str, job: Job) -> Check:
    if job.settings.rehearsal or not shutil.which("nvidia-smi"):
        return Check(name, "skipped", "a rehearsal uses none" if job.settings.rehearsal else "there is no nvidia-smi")
    outcome = run_program(job, ["nvidia-smi", f"--query-gpu={','.join(CARD_FIELDS)}", "--format=csv,noheader"])
    if outcome.status != 0:
        return Check(name, "failed", f"nvidia-smi {outcome.ending}", log=tail(outcome.output))
    lines = outcome.stdout.splitlines()
    cards = [dict(zip(CARD_FIELDS, line.split(", "), strict=True)) for line in lines]
    return Check(name, "passed", lines[0], {"cards": cards})


def describe_software(name: str) -> Check:
    packages = {found.name: found.version for found in metadata.distributions() if PACKAGES.fullmatch(found.name or "")}
    versions = {"python": platform.python_version()} | dict(sorted(packages.items()))
    summary = ", ".join(f"{package} {version}" for package, version in versions.items())
    return Check(name, "passed", summary, {"system": platform.platform()} | versions)


def machine(job: Job) -> Iterator[Check]:
    yield attempt("cards", describe_cards, job)
    yield attempt("kernelgen", describe_kernelgen, job)
    yield attempt("software", describe_software)


def run_and_bench(name: str, job: Job, case: Case) -> Check:
    arguments = case_arguments(job, case)
    run = kernelgen_json(job, "run", *arguments, "--check")
    bench = kernelgen_json(job, "bench", *arguments)
    errors = ", ".join(f"{tensor['name']} {tensor['error']:.1e}" for tensor in run["check"]["tensors"])
    figures = {"kernels": run["kernels"], "check": run["check"], "bench": bench["results"][0]}
    return Check(name, verdict(run["check"]["passed"]), f"error of {errors}", figures)


def commands(job: Job) -> Iterator[Check]:
    for case in small_cases(job):
        yield attempt(case.name, run_and_bench, job, case)


def launch_cost(name: str, job: Job, case: Case) -> Check:
    result = kernelgen_json(job, "bench", *case_arguments(job, case), "--launch-cost")["results"][0]
    summary = f"{result['host_us']:.2f} us, {result['of_bare']:.2f} times the bare launches"
    return Check(name, verdict(result["of_bare"] <= MOST_OF_BARE), summary, result)


def launch(job: Job) -> Iterator[Check]:
    cases = [case for operator in operators_named(job.settings.operators) for case in operator.launched]
    if job.settings.rehearsal or not cases:
        yield Check("launch cost", "skipped", "needs a GPU" if cases else "these operators have no case")
        return
    for case in cases:
        yield attempt(case.name, launch_cost, job, case)


def sanitizer_check(name: str, outcome: Outcome) -> Check:
    if "Device not supported" in outcome.output:
        return Check(name, "skipped", "compute-sanitizer does not support this device")
    summary = SANITIZER_SUMMARY.search(outcome.output)
    if summary and summary[1] == "0" and outcome.status == 0:
        return Check(name, "passed", summary[0])
    finding = summary[0] if summary else "no summary"
    return Check(name, "failed", f"{finding}; {outcome.ending}", log=tail(outcome.output))


def sanitize(name: str, job: Job, program: str, tool: str, case: Case) -> Check:
    # The runtime asks for the current context to learn whether there is one, which would count as an API error.
    prefix = [program, "--tool", tool, "--report-api-errors", "no", "--print-limit", "5"]
    command = job.settings.command("run", *case_arguments(job, case), "--check")
    return sanitizer_check(name, run_program(job, prefix + command))


def sanitizer(job: Job) -> Iterator[Check]:
    program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if job.settings.rehearsal or not program:
        yield Check("compute-sanitizer", "skipped", "needs a GPU" if job.settings.rehearsal else "is not installed")
        return
    with ThreadPoolExecutor(parallel_programs()) as pool:
        pending = [
            pool.submit(attempt, f"{tool} {case.name}", sanitize, job, program, tool, case)
            for tool in ("memcheck", "racecheck")
            for case in small_cases(job)
        ]
        yield from (future.result() for future in pending)


def shard_check(name: str, outcome: Outcome) -> Check:
    """Reads GoogleTest's output, which unlike its report file is there after a crash too."""
    endings = TEST_ENDING.findall(outcome.stdout)
    ok, failed, skipped = ([test for how, test in endings if how == wanted] for wanted in ("OK", "FAILED", "SKIPPED"))
    figures = {"passed": len(ok), "failed": failed, "skipped": skipped}
    summary = f"{len(ok)} passed, {len(failed)} failed, {len(skipped)} skipped"
    if outcome.status == 0:
        return Check(name, "passed" if ok else "skipped", summary, figures)
    # What a test printed follows its RUN line, so this keeps the tests that failed or never ended.
    reports = outcome.stdout.split("[ RUN      ]")[1:]
    troubled = [report for report in reports if "[       OK ]" not in report and "[  SKIPPED ]" not in report]
    return Check(name, "failed", f"{summary}; {outcome.ending}", figures, tail("".join(troubled) + outcome.stderr))


def kernel_tests(job: Job) -> Iterator[Check]:
    settings = job.settings
    shards = parallel_programs()
    shared = {"KERNELGEN_TEST_DEVICE": settings.device, "GTEST_TOTAL_SHARDS": str(shards), "GTEST_COLOR": "no"}
    if settings.arch:
        shared["KERNELGEN_TEST_ARCH"] = settings.arch

    def run_shard(index: int) -> Check:
        outcome = run_program(job, [str(settings.binaries / KERNEL_TESTS)], shared | {"GTEST_SHARD_INDEX": str(index)})
        return shard_check(f"shard {index + 1} of {shards}", outcome)

    with ThreadPoolExecutor(shards) as pool:
        checks = list(pool.map(run_shard, range(shards)))
    yield from checks
    if all(check.status == "skipped" for check in checks):
        yield Check("all shards", "failed", "no test ran")
