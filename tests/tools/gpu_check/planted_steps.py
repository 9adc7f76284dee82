"""Steps that end in each way that a real one can."""

import json
import os
import subprocess
import time
from collections.abc import Iterator

from gpu_check.results import Check, attempt
from gpu_check.runner import Job


def passes(job: Job) -> Iterator[Check]:
    yield Check("first", "passed", "fine", {"figure": 7})
    yield Check("second", "skipped", "absent")


def skips(job: Job) -> Iterator[Check]:
    yield Check("only", "skipped", "absent")


def checks_nothing(job: Job) -> Iterator[Check]:
    yield from ()


def one_check_raises(job: Job) -> Iterator[Check]:
    yield attempt("divides", lambda name: 1 / 0)
    yield Check("next", "passed", "fine")


def crashes(job: Job) -> Iterator[Check]:
    yield Check("before", "passed", "fine")
    print("last words")
    os.abort()


def hangs(job: Job) -> Iterator[Check]:
    child = subprocess.Popen(["sleep", "600"])
    yield Check("before", "passed", "fine", {"child": child.pid})
    time.sleep(600)


def reads_the_results(job: Job) -> Iterator[Check]:
    yield Check("seen", "passed", "", json.loads((job.settings.scratch / "results.json").read_text(encoding="utf-8")))
