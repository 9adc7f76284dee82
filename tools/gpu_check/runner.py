"""Runs each step in a process of its own, so that a crash, a hang or a broken CUDA context ends with that step."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from gpu_check.results import Check, Results, StepResult, step_summary, tail
from gpu_check.settings import Settings


@dataclass(frozen=True)
class Step:
    name: str
    share: float  # of the budget, relative to the other steps'
    function: str  # "module:name" of a generator that takes a Job and yields each Check


@dataclass(frozen=True)
class Job:
    """A step as its process sees it."""

    function: str
    settings: Settings
    deadline: float  # on time.monotonic(), which processes share
    checks_file: Path  # a line of JSON for each check, so those before a crash are kept


def time_limit(seconds_left: float, steps_left: Sequence[Step]) -> float:
    """For the first of `steps_left`. Time that earlier steps did not use is shared out."""
    return max(0.0, seconds_left) * steps_left[0].share / sum(step.share for step in steps_left)


def run_process(job: Job, log: Path) -> str | None:
    """Returns what went wrong, if the process did not end well."""
    job_file = log.with_suffix(".job")
    job_file.write_bytes(pickle.dumps(job))
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-X", "faulthandler", "-m", "gpu_check.worker", job_file],
            env=job.settings.environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        status = process.wait(job.deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck in the driver may outlive the signal.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
    if status < 0:
        return f"was killed by {signal.Signals(-status).name}"
    return f"exited with status {status}" if status else None


def run_step(step: Step, settings: Settings, limit: float) -> StepResult:
    start = time.monotonic()
    job = Job(step.function, settings, start + limit, settings.scratch / f"{step.name}.checks")
    job.checks_file.write_bytes(b"")
    log = settings.scratch / f"{step.name}.log"
    mishap = run_process(job, log)
    whole_lines = job.checks_file.read_text(encoding="utf-8").split("\n")[:-1]
    checks = [Check(**json.loads(line)) for line in whole_lines]
    if mishap:
        checks.append(Check("the step", "failed", mishap, log=tail(log.read_text("utf-8", errors="replace"))))
    return StepResult(step.name, round(limit, 1), round(time.monotonic() - start, 1), checks)


def run_steps(steps: Sequence[Step], settings: Settings, budget_seconds: float, results_file: Path) -> Results:
    deadline = time.monotonic() + budget_seconds
    started = datetime.now(UTC).isoformat(timespec="seconds")
    results = Results(started, settings.device, budget_seconds, [step.name for step in steps])
    results.write(results_file)
    for index, step in enumerate(steps):
        results.add(run_step(step, settings, time_limit(deadline - time.monotonic(), steps[index:])))
        results.write(results_file)
        print(step_summary(results.steps[-1]), flush=True)
    return results
