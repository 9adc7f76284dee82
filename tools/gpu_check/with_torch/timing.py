"""Times calls beside their rivals. A rehearsal makes the same calls on CPU tensors, and times nothing."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpu_check.cases import Case, Room
from gpu_check.operators import DSA_INDEX, INDEX_DECODE
from gpu_check.results import Check, Status
from gpu_check.settings import CheckError
from gpu_check.tasks import Job
from gpu_check.with_torch import gpu
from gpu_check.with_torch.bench import Bench
from gpu_check.with_torch.library import Launch, Tensors
from gpu_check.with_torch.selection_timing import SELECT_KERNEL, time_selection


def speed_figures(microseconds: Sequence[float], flops: int, moved_bytes: int) -> dict[str, float]:
    median = statistics.median(microseconds)
    figures = {"median_us": median, "least_us": min(microseconds), "most_us": max(microseconds)}
    figures |= {"tflops": flops / median / 1e6, "gb_per_s": moved_bytes / median / 1e3}
    return {key: round(value, 1) for key, value in figures.items()}


def speed_text(figures: dict[str, dict[str, Any]]) -> str:
    own = figures["kernelgen"]
    others = ", ".join(f"{key} {found.get('median_us', 'n/a')}" for key, found in figures.items() if found is not own)
    rates = f"{own['tflops']:.0f} TFLOP/s, {own['gb_per_s']:.0f} GB/s, {own['of_copy']:.0%} of the copy's"
    return f"{own['median_us']} us ({rates}); {others}"


def cross_check(bench: Bench, case: Case, launch: Launch, name: str, rival: Callable[[], Tensors]) -> dict[str, Any]:
    try:
        theirs = rival()
    except ImportError as error:
        return {"absent": str(error)}
    except RuntimeError as error:
        return {"unavailable": str(error)}
    return {"difference": bench.errors(case, launch.tensors, theirs, name, sides=2)}


def time_beside_rivals(name: str, bench: Bench, case: Case) -> Check:
    room = Room.of(case)
    launch = Launch(bench.library, case, bench.random_tensors(case, room), room)
    rivals = bench.operator.rivals(case, launch.tensors)
    launch()
    figures = {key: cross_check(bench, case, launch, key, rival) for key, rival in rivals.items()}
    rivals = {key: rival for key, rival in rivals.items() if "difference" in figures[key]}
    if not rivals and not all("absent" in found for found in figures.values()):
        raise CheckError(f"no rival ran, so the result is unchecked\n{figures}")
    status: Status = "passed" if rivals else "skipped"
    agreement = f"agrees with {', '.join(rivals)}" if rivals else f"unchecked, as {', '.join(figures)} is not installed"

    flops, moved_bytes = bench.operator.useful_work(case)
    source, copy = torch.randint(256, (2, moved_bytes // 2), dtype=torch.uint8, device=bench.device)
    calls: dict[str, Callable[[], object]] = {"kernelgen": launch, **rivals, "copy": lambda: copy.copy_(source)}
    if bench.rehearsal:
        for call in calls.values():
            call()
        return Check(name, status, f"{agreement}; not timed", figures)
    for key, call in calls.items():
        speed = speed_figures(gpu.cold_microseconds(call), 0 if key == "copy" else flops, moved_bytes)
        figures[key] = figures.get(key, {}) | speed
    figures["kernelgen"]["of_copy"] = round(figures["kernelgen"]["gb_per_s"] / figures["copy"]["gb_per_s"], 3)
    return Check(name, status, speed_text(figures) + ("" if rivals else f"; {agreement}"), figures)


def timing(job: Job, torch_module: str, cases: Sequence[Case]) -> None:
    bench = Bench(job.settings, torch_module)
    for case in cases:
        job.check(case.name, time_beside_rivals, bench, case)
    if torch_module == DSA_INDEX.torch_module:
        case = INDEX_DECODE.shrunk() if bench.rehearsal else INDEX_DECODE
        job.check(f"{SELECT_KERNEL} {case.shape}", time_selection, bench, case)
