"""What the steps need of an operator, and the device that they run it on."""

import importlib
from collections.abc import Callable
from typing import Protocol, cast

import torch

from gpu_check.cases import Case, Room, Spec
from gpu_check.settings import LIBRARY, Settings
from gpu_check.with_torch import gpu
from gpu_check.with_torch.compare import Measure, errors_within
from gpu_check.with_torch.library import Library, Tensors

REFERENCE = "the float64 reference"


class TorchOperator(Protocol):
    """The functions of an operator's module."""

    def random_tensors(self, case: Case, room: Room) -> Tensors:
        """Every tensor of a call, on the default device, with outputs poisoned. Shapes depend on `room` alone."""

    def reference(self, case: Case, tensors: Tensors) -> Tensors:
        """What a call on these tensors must leave in those that it writes."""

    def tolerances(self, spec: Spec) -> dict[str, float]: ...

    def error_measure(self, case: Case, tensors: Tensors) -> Measure:
        """What the tolerances limit."""

    def rivals(self, case: Case, tensors: Tensors) -> dict[str, Callable[[], Tensors]]:
        """Other libraries' calls for the same work. One raises RuntimeError if it cannot run, ImportError if absent."""

    def useful_work(self, case: Case) -> tuple[int, int]:
        """The least flops and bytes."""


def device_of(settings: Settings) -> torch.device:
    return torch.device("cpu" if settings.rehearsal else settings.device)


class Bench:
    """An operator on the device that is checked."""

    def __init__(self, settings: Settings, torch_module: str) -> None:
        self.rehearsal = settings.rehearsal
        self.device = device_of(settings)
        self.operator = cast(TorchOperator, importlib.import_module(torch_module))
        # The simulator takes the GPU's target and SMs, so both run the same kernels on the same grids.
        sm_count = 0 if self.rehearsal else gpu.select(self.device)
        self.library = Library(settings.binaries / LIBRARY, str(settings.target), sm_count)
        torch.manual_seed(0)

    def random_tensors(self, case: Case, room: Room) -> Tensors:
        with self.device:
            return self.operator.random_tensors(case, room)

    def errors(self, case: Case, tensors: Tensors, expected: Tensors, source: str, sides: int = 1) -> dict[str, float]:
        """Of a call's tensors. Fails if one is too large, when `sides` of the two may be a tolerance from the truth."""
        tolerances = {key: sides * tolerance for key, tolerance in self.operator.tolerances(case.spec).items()}
        return errors_within(tolerances, self.operator.error_measure(case, tensors), tensors, expected, source)
