"""The manual's tables of measured times, from results files."""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpu_check.cases import Case
from gpu_check.operators import HEADLINES, OPERATORS
from gpu_check.settings import BadInputError

Rows = list[list[str]]  # the heading first

RIVALS = {"cudnn": "cuDNN", "flash": "FlashAttention-2", "fla": "fla"}
PACKAGES = {"torch": "PyTorch", "nvidia-cudnn": "cuDNN", "triton": "Triton", "fla": "fla"}
# What the events and a cold start add to a call, which an estimate leaves out. It is fitted to an H100's short calls.
TIMER_US = 3.5
# In a page, a table follows its mark and ends at an empty line.
MARKED = re.compile(r"^(<!-- gpu-check tables: (\w+) -->\n)(?:\|.*\n)*", re.MULTILINE)


class Measurements:
    """Of one card and target. A later file's figures replace an earlier one's, for each side that it timed."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.machine: dict[str, str] = {}
        self.sides: dict[str, dict[str, Any]] = defaultdict(dict)  # by the case's name
        for file in files:
            try:
                self.read(file)
            except (OSError, ValueError, LookupError, TypeError) as error:
                raise BadInputError(f"{file} is not the results file of a run on a GPU: {error!r}") from error

    def read(self, file: Path) -> None:
        results = json.loads(file.read_text(encoding="utf-8"))
        steps = {step["name"]: {check["name"]: check for check in step["checks"]} for step in results["steps"]}
        machine = machine_of(results["device"], {name: check["figures"] for name, check in steps["machine"].items()})
        for key in ("GPU", "Target"):
            if self.machine.get(key, machine[key]) != machine[key]:
                raise BadInputError(f"{file} is of {machine[key]}, but an earlier file is of {self.machine[key]}")
        self.machine |= machine
        for name, check in steps.get("timing", {}).items():
            if check["status"] == "failed":
                self.sides.pop(name, None)
            for side, figures in check["figures"].items():
                if "median_us" in figures:
                    self.sides[name][side] = figures

    def of(self, cases: Sequence[Case]) -> list[tuple[Case, dict[str, Any]]]:
        return [(case, self.sides[case.name]) for case in cases if "kernelgen" in self.sides[case.name]]

    def untimed(self) -> list[str]:
        return [case.name for operator in OPERATORS for case in operator.timed if not self.of([case])]


def machine_of(device: str, figures: dict[str, Any]) -> dict[str, str]:
    doctor = figures["kernelgen"]
    found = {"GPU": {gpu["device"]: gpu["name"] for gpu in doctor["gpus"]}[device], "Target": doctor["target"]["arch"]}
    if cards := figures["cards"].get("cards"):
        found["Driver"] = cards[0]["driver_version"]
    found["NVRTC"] = doctor["nvrtc"].get("build", "none")
    for prefix, title in PACKAGES.items():
        for name, version in figures["software"].items():
            if name.startswith(prefix):
                found[title] = version
    return found


def brief_shape(case: Case) -> str:
    """With k for 1,024, and with no `batch` or `kv` that `--shape` would assume."""
    q, kv = case.batch[0]
    sizes = {"batch": (len(case.batch), 1), "q": (q, None), "kv": (kv, q)}
    parts = [f"{key}={n if n % 1024 else f'{n // 1024}k'}" for key, (n, default) in sizes.items() if n != default]
    return f"`{','.join(parts)}`"


def time_text(microseconds: float) -> str:
    return f"{microseconds:,.{0 if microseconds >= 100 else 1}f}"


def beside(their_us: float, own_us: float) -> str:
    return f"{time_text(their_us)} ({their_us / own_us:.2f}x)"


def operator_rows(timed: Sequence[tuple[Case, dict[str, Any]]]) -> Rows:
    rivals = [rival for rival in RIVALS if any(rival in sides for _, sides in timed)]
    rows = [["Case", "Shape", "Time, us", "TFLOP/s", "TB/s", *(f"{RIVALS[key]}, us" for key in rivals)]]
    for case, sides in timed:
        own = sides["kernelgen"]
        speed = time_text(own["median_us"]), f"{own['tflops']:,.0f}", f"{own['gb_per_s'] / 1000:.2f}"
        others = (beside(sides[key]["median_us"], own["median_us"]) if key in sides else "" for key in rivals)
        rows.append([f"`{case.spec['name']}`", brief_shape(case), *speed, *others])
    return rows


def headline_rows(measurements: Measurements) -> Rows:
    rows = [["Call", "Time, us", "Rate", "Quickest rival, us"]]
    for title, headline in HEADLINES.items():
        for _, sides in measurements.of([headline]):
            own = sides["kernelgen"]
            rate = f"{own['tflops']:,.0f} TFLOP/s" if headline.batch[0].q > 1 else f"{own['gb_per_s'] / 1000:.2f} TB/s"
            rivals = sorted((sides[key]["median_us"], name) for key, name in RIVALS.items() if key in sides)
            quickest = f"{rivals[0][1]}: {beside(rivals[0][0], own['median_us'])}" if rivals else "None timed"
            rows.append([title, time_text(own["median_us"]), rate, quickest])
    return rows


def error_rows(measurements: Measurements) -> Rows:
    errors = defaultdict(list)
    for operator in OPERATORS:
        for case, sides in measurements.of(operator.timed):
            own = sides["kernelgen"]
            if estimated := own["estimate"].get("estimated_us"):
                kind = "Decode" if case.batch[0].q == 1 else "Prefill and drafts"
                errors[operator.name, kind].append((estimated + TIMER_US) / own["median_us"] - 1)
    rows = [["Operator", "Calls", "Cases", "Mean size of the error", "Least", "Most"]]
    for (name, kind), found in errors.items():
        spread = f"{statistics.mean(map(abs, found)):.0%}", f"{min(found):+z.0%}", f"{max(found):+z.0%}"
        rows.append([f"`{name}`", kind, str(len(found)), *spread])
    return rows


def rows_by_name(measurements: Measurements) -> Iterator[tuple[str, Rows]]:
    yield "machine", [list(measurements.machine), list(measurements.machine.values())]
    yield "headlines", headline_rows(measurements)
    for operator in OPERATORS:
        if operator.timed:
            yield operator.name, operator_rows(measurements.of(operator.timed))
    yield "estimates", error_rows(measurements)


def markdown(rows: Rows) -> str:
    heading, *body = (f"| {' | '.join(row)} |\n".replace("|  ", "| ") for row in rows)
    return "".join([heading, "|---" * len(rows[0]) + "|\n", *body])


def tables_of(measurements: Measurements) -> dict[str, str]:
    """Those that have a row."""
    return {name: markdown(rows) for name, rows in rows_by_name(measurements) if len(rows) > 1}


def rewrite(pages: Sequence[Path], tables: dict[str, str]) -> None:
    """Changes no page unless every mark has a table, since an old table would pass for the new run's."""
    try:
        texts = {page: page.read_text(encoding="utf-8") for page in pages}
    except (OSError, ValueError) as error:
        raise BadInputError(f"a page cannot be read: {error}") from error
    for page, text in texts.items():
        names = [name for _, name in MARKED.findall(text)]
        if not names:
            raise BadInputError(f"{page} has no line <!-- gpu-check tables: NAME -->")
        if absent := [name for name in names if name not in tables]:
            raise BadInputError(f"{page} has the table {absent[0]}, but the results have no row for it")
    for page, text in texts.items():
        page.write_text(MARKED.sub(lambda found: found[1] + tables[found[2]], text), encoding="utf-8")
