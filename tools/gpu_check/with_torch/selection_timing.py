"""Times the indexer's selection alone, beside torch.topk on the same scores."""

from functools import partial

import torch

from gpu_check.cases import Case, Room
from gpu_check.results import Check
from gpu_check.settings import CheckError
from gpu_check.with_torch import dsa_index, gpu
from gpu_check.with_torch.bench import Bench
from gpu_check.with_torch.library import Launch

SELECT_KERNEL = "dsa_select"
RIVAL = "torch.topk"


def time_selection(name: str, bench: Bench, case: Case) -> Check:
    """For equal decodes. No cache is emptied, since a selection follows the kernel that wrote its scores."""
    room = Room.of(case)
    launch = Launch(bench.library, case, bench.random_tensors(case, room), room)
    scores = dsa_index.scorer(case, launch.tensors, torch.float32)()
    rival = partial(torch.topk, scores, case.spec["topk"], sorted=False)
    launch()
    difference = bench.errors(case, launch.tensors, {"indices": rival().indices.sort().values}, RIVAL, sides=2)
    unmeasured = {RIVAL: {"difference": difference}}
    if bench.rehearsal:
        return Check(name, "passed", f"agrees with {RIVAL}; not timed", unmeasured)

    own, theirs = gpu.kernel_microseconds(launch), gpu.kernel_microseconds(rival)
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
