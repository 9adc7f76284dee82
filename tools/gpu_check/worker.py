"""The process of one task."""

import faulthandler
import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
from pathlib import Path

from gpu_check.tasks import Job, Task

STACK_SIGNAL = signal.SIGUSR1


def end_with_runner() -> None:
    """A hung kernel must not hold the GPU after the runner was killed."""
    if runner := multiprocessing.parent_process():
        runner.join()
        os.killpg(0, signal.SIGKILL)


def work(task: Task, job: Job, environment: dict[str, str], log: Path) -> None:
    os.setsid()  # so that the programs that it starts are stopped with it
    os.set_inheritable(job.runner.fileno(), False)
    threading.Thread(target=end_with_runner, daemon=True).start()
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, all_threads=False)
    os.environ.update(environment)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    pkgutil.resolve_name(task.function)(job, *task.arguments)
    job.runner.send(None)
