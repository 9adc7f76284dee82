"""The checks that only run programs, and need no PyTorch."""

import json
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from gpu_check.cases import Case, Spec, write_spec
from gpu_check.results import Check, excerpt, verdict
from gpu_check.settings import CheckError, Settings
from gpu_check.tasks import Job

CARD_FIELDS = ("name", "driver_version", "memory.total", "clocks.max.sm", "clocks.max.memory", "power.limit")
PACKAGES = re.compile(r"torch|triton|transformers|jax|cupy.*|fla.core|nvidia-(cudnn|cuda-nvrtc).*")
SANITIZER_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+) .*")
MOST_OF_BARE = 1.2


def run_program(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    print(shlex.join(command))  # for the log of a hang
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False)


def output_of(command: Sequence[str], label: str) -> str:
    ended = run_program(command)
    if ended.returncode != 0:
        raise CheckError(f"{label} exited with status {ended.returncode}\n{ended.stdout}{ended.stderr}")
    return ended.stdout


def kernelgen_json(settings: Settings, *arguments: str | Path) -> Any:
    return json.loads(output_of(settings.command(*arguments), f"kernelgen {arguments[0]}"))


def case_arguments(settings: Settings, case: Case) -> list[str | Path]:
    return [write_spec(case.spec, settings.scratch), "--shape", case.shape]


def describe_kernelgen(name: str, settings: Settings) -> Check:
    doctor = kernelgen_json(settings, "doctor")
    nvrtc = doctor["nvrtc"].get("build", "missing")
    return Check(name, "passed", f"{doctor['version']} for {doctor['target']['arch']}, NVRTC {nvrtc}", doctor)


def describe_cards(name: str, settings: Settings) -> Check:
    if settings.rehearsal or not shutil.which("nvidia-smi"):
        return Check(name, "skipped", "a rehearsal uses none" if settings.rehearsal else "there is no nvidia-smi")
    query = ["nvidia-smi", f"--query-gpu={','.join(CARD_FIELDS)}", "--format=csv,noheader"]
    lines = output_of(query, "nvidia-smi").splitlines()
    cards = [dict(zip(CARD_FIELDS, line.split(", "), strict=True)) for line in lines]
    return Check(name, "passed", lines[0], {"cards": cards})


def describe_software(name: str, _settings: Settings) -> Check:
    packages = {found.name: found.version for found in metadata.distributions() if PACKAGES.fullmatch(found.name or "")}
    versions = {"python": platform.python_version()} | dict(sorted(packages.items()))
    summary = ", ".join(f"{package} {version}" for package, version in versions.items())
    return Check(name, "passed", summary, {"system": platform.platform()} | versions)


def describe(job: Job, name: str) -> None:
    checks = {"cards": describe_cards, "kernelgen": describe_kernelgen, "software": describe_software}
    job.check(name, checks[name], job.settings)


def run_case(name: str, settings: Settings, case: Case) -> Check:
    result = kernelgen_json(settings, "run", *case_arguments(settings, case), "--check")
    errors = ", ".join(f"{tensor['name']} {tensor['error']:.1e}" for tensor in result["check"]["tensors"])
    figures = {"kernels": result["kernels"], "check": result["check"]}
    return Check(name, verdict(result["check"]["passed"]), f"error of {errors}", figures)


def run(job: Job, cases: Sequence[Case]) -> None:
    for case in cases:
        job.check(case.name, run_case, job.settings, case)


def bench(job: Job, case: Case) -> None:
    def check(name: str) -> Check:
        result = kernelgen_json(job.settings, "bench", *case_arguments(job.settings, case))["results"][0]
        return Check(name, "passed", "it ran, beside other work", {"bench": result})

    job.check(f"bench {case.name}", check)


def compile_spec(job: Job, spec: Spec) -> None:
    def check(name: str) -> Check:
        kernelgen_json(job.settings, "compile", write_spec(spec, job.settings.scratch))
        return Check(name, "passed", "its kernels are in the cache")

    job.check(f"compile {spec['name']}", check)


def launch_cost(name: str, settings: Settings, case: Case) -> Check:
    result = kernelgen_json(settings, "bench", *case_arguments(settings, case), "--launch-cost")["results"][0]
    summary = f"{result['host_us']:.2f} us, {result['of_bare']:.2f} times the bare launches"
    return Check(name, verdict(result["of_bare"] <= MOST_OF_BARE), summary, result)


def launch(job: Job, cases: Sequence[Case]) -> None:
    for case in cases:
        job.check(case.name, launch_cost, job.settings, case)


def find_sanitizer() -> str | None:
    return shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")


def sanitize_case(name: str, settings: Settings, program: str, tool: str, case: Case) -> Check:
    # The runtime asks for the current context to learn whether there is one, which would count as an API error.
    prefix = [program, "--tool", tool, "--report-api-errors", "no", "--print-limit", "5"]
    ended = run_program(prefix + settings.command("run", *case_arguments(settings, case), "--check"))
    output = ended.stdout + ended.stderr
    if "Device not supported" in output:
        return Check(name, "skipped", "compute-sanitizer does not support this device")
    summary = SANITIZER_SUMMARY.search(output)
    if summary and summary[1] == "0" and ended.returncode == 0:
        return Check(name, "passed", summary[0])
    finding = summary[0] if summary else "no summary"
    return Check(name, "failed", f"{finding}; exited with status {ended.returncode}", log=excerpt(output))


def sanitize(job: Job, program: str, tool: str, cases: Sequence[Case]) -> None:
    for case in cases:
        job.check(f"{tool} {case.name}", sanitize_case, job.settings, program, tool, case)
