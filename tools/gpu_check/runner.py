"""Runs the phases within one budget, and keeps the results file up to date."""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from datetime import UTC, datetime
from pathlib import Path

from gpu_check.processes import Limits, run_task
from gpu_check.results import Check, Results, StepResult, step_summary
from gpu_check.settings import CheckError, Settings
from gpu_check.tasks import Phase, Step, Task


def time_limit(seconds_left: float, phases_left: Sequence[Phase]) -> float:
    """For the first of `phases_left`. Time that earlier phases did not use is shared out."""
    return max(0.0, seconds_left) * phases_left[0].share / sum(phase.share for phase in phases_left)


class Run:
    def __init__(self, phases: Sequence[Phase], device: str, budget_seconds: float, results_file: Path) -> None:
        self.phases_left = list(phases)
        self.end = time.monotonic() + budget_seconds
        self.results_file = results_file
        started = datetime.now(UTC).isoformat(timespec="seconds")
        self.results = Results(started, device, budget_seconds, [step.name for each in phases for step in each.steps])
        self.results.write(results_file)

    def next_phase(self, settings: Settings, jobs: int, check_seconds: float) -> None:
        start = time.monotonic()
        limit = time_limit(self.end - start, self.phases_left)
        phase = self.phases_left.pop(0)
        limits: dict[tuple[str, str], Limits] = {}
        found: dict[str, dict[int, list[Check]]] = defaultdict(dict)
        pool = ThreadPoolExecutor(1 if phase.alone else jobs)
        try:
            futures, counts = {}, {}
            for step in phase.steps:
                tasks = self.plan(step, settings, limit)
                counts[step.name] = len(tasks)
                for index, task in enumerate(tasks):
                    own = Limits(check_seconds * step.patience, start + limit)
                    shared = limits.setdefault((step.name, task.subject or task.name), own)
                    futures[pool.submit(run_task, task, settings, shared)] = step, index
            for future in as_completed(futures):
                step, index = futures[future]
                found[step.name][index] = future.result()
                checks = [check for _, of_task in sorted(found[step.name].items()) for check in of_task]
                result = StepResult(step.name, round(limit, 1), round(time.monotonic() - start, 1), checks)
                self.record(step, result, ended=len(found[step.name]) == counts[step.name])
        finally:
            # After Ctrl-C, this stops the tasks that are running.
            for each in limits.values():
                each.end = 0
            pool.shutdown(cancel_futures=True)

    def plan(self, step: Step, settings: Settings, limit: float) -> list[Task]:
        try:
            return list(step.plan(settings))
        except CheckError as error:
            self.record(step, StepResult(step.name, round(limit, 1), 0, [Check(step.name, "failed", str(error))]), True)
            return []

    def record(self, step: Step, result: StepResult, ended: bool) -> None:
        self.results.update(result, ended)
        self.results.write(self.results_file)
        if ended:
            print(step_summary(result, step.measures), flush=True)
