"""What the steps found: the results file and its readable summary."""

import json
import shutil
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from gpu_check.settings import CheckError

Status = Literal["passed", "failed", "skipped"]
LOG_CHARACTERS = 20_000
SUMMARY_CHECKS = 12
SUMMARY_LOG_LINES = 12
SUMMARY_COLUMNS = 200


@dataclass
class Check:
    name: str
    status: Status
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)
    log: str = ""  # an excerpt of the output, after a failure
    arch: str | None = None
    seconds: float = 0


@dataclass
class StepResult:
    name: str
    limit_seconds: float
    seconds: float
    checks: list[Check]

    @property
    def status(self) -> Status:
        statuses = {check.status for check in self.checks}
        if "failed" in statuses or not statuses:
            return "failed"
        return "passed" if "passed" in statuses else "skipped"


def verdict(passed: bool) -> Status:
    return "passed" if passed else "failed"


def excerpt(text: str) -> str:
    """The first failure is often the cause, and the last lines say how it ended."""
    half, extra = LOG_CHARACTERS // 2, len(text) - LOG_CHARACTERS
    return f"{text[:half]}\n[{extra:,} characters are left out]\n{text[-half:]}" if extra > 0 else text


def attempt(name: str, check: Callable[..., Check], *arguments: Any) -> Check:
    """Calls check(name, *arguments). Whatever goes wrong in it fails that check alone."""
    try:
        return check(name, *arguments)
    except CheckError as error:
        summary, _, rest = str(error).partition("\n")
        return Check(name, "failed", summary, log=excerpt(rest))
    except Exception as error:
        return Check(name, "failed", type(error).__name__, log=excerpt(traceback.format_exc()))


@dataclass
class Results:
    started: str
    device: str
    budget_seconds: float
    pending: list[str]  # steps that have not ended
    steps: list[StepResult] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.pending and all(step.status != "failed" for step in self.steps)

    def update(self, step: StepResult, ended: bool) -> None:
        self.steps = list(({each.name: each for each in self.steps} | {step.name: step}).values())
        if ended:
            self.pending.remove(step.name)

    def write(self, file: Path) -> None:
        """By rename, so that a run that is killed leaves a whole file."""
        steps = [{"name": step.name, "status": step.status} | asdict(step) for step in self.steps]
        text = json.dumps({"passed": self.passed} | asdict(self) | {"steps": steps})
        # JSON has no NaN and no infinity, which a failed check may have among its figures.
        text = json.dumps(json.loads(text, parse_constant=str), indent=1)
        partial = file.with_name(file.name + ".partial")
        partial.write_text(text + "\n", encoding="utf-8")
        if file.exists():
            shutil.copymode(file, partial)
        partial.replace(file)


def step_summary(step: StepResult, in_full: bool) -> str:
    """Unless `in_full`, it lists only the failures, or the reasons for skipping the whole step."""
    counts = ", ".join(f"{count} {status}" for status, count in Counter(c.status for c in step.checks).items())
    lines = [f"{step.name}: {step.status} after {step.seconds:.0f} s ({counts})"]
    listed = [check for check in step.checks if in_full or check.status == step.status != "passed"]
    shown = listed if in_full else listed[:SUMMARY_CHECKS]
    width = max((len(check.name) for check in shown), default=0)
    for check in shown:
        status = "FAILED" if check.status == "failed" else check.status
        lines.append(f"  {status:7}  {check.name:{width}}  {check.summary}")
    if len(listed) > len(shown):
        lines.append(f"  and {len(listed) - len(shown)} more")
    # Failures tend to share a cause, and the results file has the other logs.
    first_log = next((check.log for check in step.checks if check.log), "")
    lines += [f"    | {line[:SUMMARY_COLUMNS]}" for line in first_log.splitlines()[-SUMMARY_LOG_LINES:]]
    return "\n".join(lines)
