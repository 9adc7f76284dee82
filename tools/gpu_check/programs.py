"""Runs other programs within a step's time."""

import json
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_check.runner import Job
from gpu_check.settings import CheckError

# Left to the step for reporting on a program that it had to stop.
REPORTING_SECONDS = 2


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None: it ran out of time
    stdout: str
    stderr: str

    @property
    def output(self) -> str:
        return self.stdout + self.stderr

    @property
    def ending(self) -> str:
        return "ran out of time" if self.status is None else f"exited with status {self.status}"


def run_program(job: Job, command: Sequence[str], environment: Mapping[str, str] | None = None) -> Outcome:
    def text(output: bytes | None) -> str:
        return (output or b"").decode(errors="replace")

    seconds = job.deadline - time.monotonic() - REPORTING_SECONDS
    try:
        ended = subprocess.run(
            command, env={**os.environ, **(environment or {})}, timeout=seconds, capture_output=True, check=False
        )
    except subprocess.TimeoutExpired as stopped:
        return Outcome(None, text(stopped.stdout), text(stopped.stderr))
    return Outcome(ended.returncode, text(ended.stdout), text(ended.stderr))


def kernelgen_json(job: Job, *arguments: Any) -> Any:
    outcome = run_program(job, job.settings.command(*arguments))
    if outcome.status != 0:
        raise CheckError(f"kernelgen {arguments[0]} {outcome.ending}\n{outcome.output}")
    return json.loads(outcome.stdout)


def parallel_programs() -> int:
    """Each holds a CUDA context, which takes some hundred megabytes of the GPU."""
    return min(8, len(os.sched_getaffinity(0)))
