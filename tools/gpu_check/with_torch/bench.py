"""The device that is checked, and calls on it through the Python package."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

import kernelgen
from gpu_check.cases import Case, Room
from gpu_check.settings import Settings
from gpu_check.with_torch import gpu
from gpu_check.with_torch.reference import Tensors


def poisoned(sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Bytes of 255 read as NaN and as -1."""
    tensor = torch.empty(sizes, dtype=dtype, device=device)
    tensor.view(torch.uint8).fill_(255)
    return tensor


class Bench:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.rehearsal = settings.rehearsal
        self.device = torch.device("cpu" if self.rehearsal else settings.device)
        # The simulator takes the GPU's target and SMs, so both run the same kernels on the same grids.
        self.sm_count = 0 if self.rehearsal else gpu.select(self.device)
        self.context = kernelgen.Context(arch=settings.target, sm_count=self.sm_count)
        torch.manual_seed(0)

    def bind(self, tensors: Tensors, case: Case, *later_cases: Case) -> Callable[[], object]:
        """A prepared call with the case's lengths as hints, and a poisoned workspace that serves all the cases."""
        device = next(iter(tensors.values())).device
        operator = kernelgen.load(dict(case.spec), self.context)
        operator.prepare(device)
        size = operator.workspace_size(device, **Room.of(case, *later_cases)._asdict())
        max_q_len, max_kv_len = map(max, zip(*case.batch, strict=True))
        workspace = poisoned([size], torch.uint8, device)
        return partial(operator, **tensors, workspace=workspace, max_q_len=max_q_len, max_kv_len=max_kv_len)

    def captured(self, call: Callable[[], object]) -> Callable[[], object]:
        """A rehearsal repeats the call in place of a replay."""
        return call if self.rehearsal else gpu.captured(call)
