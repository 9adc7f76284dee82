"""Times calls beside their rivals. A rehearsal makes the same calls on CPU tensors, and times nothing."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from gpu_check.cases import Case
from gpu_check.estimates import estimate
from gpu_check.operators import DSA_INDEX, INDEX_DECODE
from gpu_check.results import Check, Status
from gpu_check.settings import CheckError
from gpu_check.tasks import Job
from gpu_check.with_torch import gpu
from gpu_check.with_torch.bench import Bench
from gpu_check.with_torch.rivals import CONTESTS, Contest, Indexer

SELECT_KERNEL = "dsa_select"
RIVAL = "torch.topk"
UNFUSED = "unfused"


def speed_figures(microseconds: Sequence[float], flops: int, moved_bytes: int) -> dict[str, float]:
    median = statistics.median(microseconds)
    figures = {"median_us": median, "least_us": min(microseconds), "most_us": max(microseconds)}
    figures |= {"tflops": flops / median / 1e6, "gb_per_s": moved_bytes / median / 1e3}
    return {key: round(value, 1) for key, value in figures.items()}


def speed_text(figures: dict[str, dict[str, Any]]) -> str:
    own = figures["kernelgen"]
    estimated = f"; estimated {own['estimate']['estimated_us']}" if "estimated_us" in own["estimate"] else ""
    others = ", ".join(f"{key} {found.get('median_us', 'n/a')}" for key, found in figures.items() if found is not own)
    rates = f"{own['tflops']:.0f} TFLOP/s, {own['gb_per_s']:.0f} GB/s, {own['of_copy']:.0%} of the copy's"
    return f"{own['median_us']} us ({rates}{estimated}); {others}"


def cross_check(contest: Contest, rival: str) -> dict[str, Any]:
    try:
        theirs = contest.rivals[rival]()
    except ImportError as error:
        return {"absent": str(error)}
    except RuntimeError as error:
        return {"unavailable": str(error)}
    return {"difference": contest.differences(rival, theirs)}


def time_beside_rivals(name: str, bench: Bench, case: Case) -> Check:
    contest = CONTESTS[case.spec["op"]](bench, case)
    contest.launch()
    figures = {key: cross_check(contest, key) for key in contest.rivals}
    rivals = {key: rival for key, rival in contest.rivals.items() if "difference" in figures[key]}
    if not rivals and not all("absent" in found for found in figures.values()):
        raise CheckError(f"no rival ran, so the result is unchecked\n{figures}")
    status: Status = "passed" if rivals else "skipped"
    agreement = f"agrees with {', '.join(rivals)}" if rivals else f"unchecked, as {', '.join(figures)} is not installed"

    figures["kernelgen"] = {"estimate": estimate(bench.settings, case)}
    flops, moved_bytes = contest.flops, contest.moved_bytes
    source, copy = torch.randint(256, (2, moved_bytes // 2), dtype=torch.uint8, device=bench.device)
    calls: dict[str, Callable[[], object]] = {"kernelgen": contest.launch, **rivals, "copy": lambda: copy.copy_(source)}
    if bench.rehearsal:
        for call in calls.values():
            call()
        return Check(name, status, f"{agreement}; not timed", figures)
    # The unfused rival is slow, and is there only to check the output.
    samples = gpu.cold_microseconds_in_turn({key: call for key, call in calls.items() if key != UNFUSED})
    if UNFUSED in calls:
        samples[UNFUSED] = gpu.cold_microseconds(calls[UNFUSED], samples=1)
    for key, microseconds in samples.items():
        figures[key] = figures.get(key, {}) | speed_figures(microseconds, 0 if key == "copy" else flops, moved_bytes)
    figures["kernelgen"]["of_copy"] = round(figures["kernelgen"]["gb_per_s"] / figures["copy"]["gb_per_s"], 3)
    return Check(name, status, speed_text(figures) + ("" if rivals else f"; {agreement}"), figures)


def time_selection(name: str, bench: Bench, case: Case) -> Check:
    """The indexer's selection alone. No cache is emptied, since it follows the kernel that wrote its scores."""
    contest = Indexer(bench, case)
    rival = partial(torch.topk, contest.scores(), case.spec["topk"], sorted=False)
    contest.launch()
    difference = contest.differences(RIVAL, {"indices": rival().indices.sort().values})
    unmeasured = {RIVAL: {"difference": difference}}
    if bench.rehearsal:
        return Check(name, "passed", f"agrees with {RIVAL}; not timed", unmeasured)

    own, theirs = gpu.kernel_microseconds(contest.launch), gpu.kernel_microseconds(rival)
    if not theirs:
        return Check(name, "skipped", f"agrees with {RIVAL}; the profiler cannot see this GPU", unmeasured)
    if not own.get(SELECT_KERNEL):
        raise CheckError(f"the profiler did not see {SELECT_KERNEL} in each call\n{own}")
    own_us, their_us = own[SELECT_KERNEL], sum(theirs.values())
    figures = {
        "kernelgen": {"mean_us": round(own_us, 1), "kernels": own, "speedup": round(their_us / own_us, 2)},
        RIVAL: {"mean_us": round(their_us, 1), "kernels": theirs, "difference": difference},
    }
    summary = f"{own_us:.1f} us, {their_us / own_us:.2f} times as fast as {RIVAL} at {their_us:.1f}"
    return Check(name, "passed", summary, figures)


def timing(job: Job, cases: Sequence[Case]) -> None:
    bench = Bench(job.settings)
    for case in cases:
        job.check(case.name, time_beside_rivals, bench, case)
    if cases[0].spec["op"] == DSA_INDEX.name:
        case = INDEX_DECODE.shrunk() if bench.rehearsal else INDEX_DECODE
        job.check(f"{SELECT_KERNEL} {case.shape}", time_selection, bench, case)
