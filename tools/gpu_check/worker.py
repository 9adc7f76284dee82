"""The process of one step."""

import json
import pickle
import pkgutil
import sys
from dataclasses import asdict
from pathlib import Path

from gpu_check.runner import Job


def work(job: Job) -> None:
    with job.checks_file.open("a", encoding="utf-8") as file:
        for check in pkgutil.resolve_name(job.function)(job):
            print(json.dumps(asdict(check), allow_nan=False), file=file, flush=True)


if __name__ == "__main__":
    work(pickle.loads(Path(sys.argv[1]).read_bytes()))
