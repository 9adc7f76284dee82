"""Runs a task in a process of its own, so that a crash, a hang or a broken CUDA context ends with that process."""

import contextlib
import faulthandler
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from gpu_check.results import Check, excerpt
from gpu_check.settings import Settings
from gpu_check.tasks import Job, Task

STACK_SIGNAL = signal.SIGUSR1
POLL_SECONDS = 0.2
MOST_HANGS = 2
BUDGET_SPENT = "the budget was spent"


@dataclass
class Limits:
    """Shared by the tasks of one subject in one step."""

    check_seconds: float
    end: float  # of the phase, on time.monotonic()
    hangs: int = 0

    def reason_to_stop(self) -> str | None:
        if self.hangs >= MOST_HANGS:
            return f"{MOST_HANGS} checks like these hung"
        return BUDGET_SPENT if time.monotonic() >= self.end else None


def set_up_fork_server(settings: Settings) -> None:
    """It starts with the first task that needs PyTorch. The loader reads its path then, and never again."""
    os.environ.update(settings.environment())
    # A task's process is killed when it is done, so the tracker would warn of the semaphores that its libraries made.
    quiet = "ignore::UserWarning:multiprocessing.resource_tracker"
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, (os.environ.get("PYTHONWARNINGS"), quiet)))
    multiprocessing.set_forkserver_preload(["gpu_check.preload"])


def end_with_runner() -> None:
    """A hung kernel must not hold the GPU after the runner was killed."""
    if runner := multiprocessing.parent_process():
        runner.join()
        os.killpg(0, signal.SIGKILL)


def work(task: Task, job: Job, environment: dict[str, str], log: Path) -> None:
    """The main function of a task's process."""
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


def send(kill: Callable[[int, int], None], process: BaseProcess, number: int) -> None:
    assert process.pid
    with contextlib.suppress(ProcessLookupError):
        kill(process.pid, number)


def stop(process: BaseProcess) -> None:
    send(os.killpg, process, signal.SIGKILL)
    process.kill()
    process.join(1)  # one that is stuck in the driver may outlive the signal


@contextlib.contextmanager
def started(task: Task, settings: Settings, done: set[str], log: Path) -> Iterator[tuple[BaseProcess, Connection]]:
    context = multiprocessing.get_context("forkserver") if task.torch else multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    with reader:
        with writer:
            job = Job(settings, frozenset(done), writer)
            process = context.Process(target=work, args=(task, job, settings.environment(), log))
            process.start()
        try:
            yield process, reader
        finally:
            stop(process)


def ending_of(process: BaseProcess) -> str:
    process.join(1)
    status = process.exitcode or 0
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def watch(process: BaseProcess, reader: Connection, limits: Limits, log: Path) -> Iterator[Check]:
    """The process's checks. A mishap ends them with a failure of the check that had begun, or with a nameless one."""
    name, since = "", time.monotonic()
    while True:
        if reader.poll(POLL_SECONDS):
            try:
                message = reader.recv()
            except EOFError:
                mishap = ending_of(process)
                break
            if message is None:
                return
            if isinstance(message, Check):
                yield replace(message, seconds=round(time.monotonic() - since, 1))
            name, since = message if isinstance(message, str) else "", time.monotonic()
        elif process.exitcode is not None and not reader.poll():  # a child of its own keeps the pipe open
            mishap = ending_of(process)
            break
        elif time.monotonic() >= limits.end:
            mishap = f"was stopped, as {BUDGET_SPENT}"
            break
        elif time.monotonic() >= since + limits.check_seconds:
            limits.hangs += 1
            send(os.kill, process, STACK_SIGNAL)
            process.join(POLL_SECONDS)
            mishap = f"hung: it did not end in {limits.check_seconds:g} s"
            break
    output = excerpt(log.read_text("utf-8", errors="replace"))
    yield Check(name, "failed", mishap, log=output, seconds=round(time.monotonic() - since, 1))


def checks_of(task: Task, settings: Settings, limits: Limits) -> Iterator[Check]:
    """A failure may have broken the CUDA context, so a new process takes up the checks after it."""
    done: set[str] = set()
    while not (reason := limits.reason_to_stop()):
        with (
            tempfile.NamedTemporaryFile(dir=settings.scratch, suffix=".log") as log,
            started(task, settings, done, Path(log.name)) as (process, reader),
        ):
            for check in watch(process, reader, limits, Path(log.name)):
                if check.status == "failed" and (not check.name or check.name in done):
                    yield replace(check, name=task.name)  # outside any check, so it would only happen again
                    return
                done.add(check.name)
                yield check
                if check.status == "failed":
                    break
            else:
                return
    yield Check(task.name, "failed", f"{'any checks left were' if done else 'was'} not run, as {reason}")


def run_task(task: Task, settings: Settings, limits: Limits) -> list[Check]:
    settings = settings.portable() if task.portable else settings
    checks: list[Check] = []
    try:
        checks.extend(checks_of(task, settings, limits))
    except (EOFError, OSError) as error:
        checks.append(Check(task.name, "failed", f"its process could not be started: {error}"))
    checks = checks or [Check(task.name, "failed", "it checked nothing")]
    return [replace(check, name=task.prefix + check.name, arch=settings.target) for check in checks]
