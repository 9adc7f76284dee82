"""GPU against simulator, graph replay, and timing. A rehearsal runs them on CPU tensors, and times nothing."""

import importlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, cast

import torch

from gpu_check.cases import Case, Operator, Room, Spec
from gpu_check.operators import OPERATORS
from gpu_check.programs import kernelgen_json
from gpu_check.results import Check, Status, attempt
from gpu_check.runner import Job
from gpu_check.settings import LIBRARY, CheckError
from gpu_check.with_torch import gpu
from gpu_check.with_torch.compare import errors_text, errors_within
from gpu_check.with_torch.library import Launch, Library, Tensors

REFERENCE = "the float64 reference"


class TorchOperator(Protocol):
    """The functions of an operator's module."""

    def random_tensors(self, case: Case, room: Room) -> Tensors:
        """Every tensor of a call, on the default device, with outputs full of NaN. Shapes depend on `room` alone."""

    def reference(self, case: Case, tensors: Tensors) -> Tensors:
        """What a call on these tensors must leave in those that it writes."""

    def tolerances(self, spec: Spec) -> dict[str, float]: ...

    def rivals(self, case: Case, tensors: Tensors) -> dict[str, Callable[[], Tensors]]:
        """Other libraries' calls for the same work. One raises RuntimeError if it cannot run, ImportError if absent."""

    def useful_work(self, case: Case) -> tuple[int, int]:
        """The least flops and bytes."""


class Bench:
    """An operator on the device that is checked."""

    def __init__(self, job: Job, operator: Operator) -> None:
        self.rehearsal = job.settings.rehearsal
        self.device = torch.device("cpu" if self.rehearsal else job.settings.device)
        self.operator = cast(TorchOperator, importlib.import_module(operator.torch_module))
        # The simulator takes the GPU's target and SMs, so both run the same kernels on the same grids.
        arch = kernelgen_json(job, "doctor")["target"]["arch"]
        self.library = Library(job.settings.binaries / LIBRARY, arch, 0 if self.rehearsal else gpu.select(self.device))
        torch.manual_seed(0)

    def sized(self, cases: Sequence[Case]) -> list[Case]:
        return [case.shrunk() if self.rehearsal else case for case in cases]

    def random_tensors(self, case: Case, room: Room) -> Tensors:
        with self.device:
            return self.operator.random_tensors(case, room)


def compare_with_simulator(name: str, bench: Bench, case: Case) -> Check:
    room = Room.of(case)
    on_device = bench.random_tensors(case, room)
    on_host = {key: tensor.to("cpu", copy=True) for key, tensor in on_device.items()}
    expected = bench.operator.reference(case, on_device)
    tolerances = bench.operator.tolerances(case.spec)
    launches = [Launch(bench.library, case, tensors, room) for tensors in (on_device, on_host)]
    for launch in launches:
        launch()
    errors = errors_within(tolerances, on_device, expected, REFERENCE)
    differences = errors_within(tolerances, on_device, {key: on_host[key] for key in expected}, "the simulator")
    summary = f"from the simulator: {errors_text(differences)}; from float64: {errors_text(errors)}"
    return Check(name, "passed", summary, {"simulator": differences, "reference": errors})


def simulator(job: Job) -> Iterator[Check]:
    for operator in OPERATORS:
        bench = Bench(job, operator)
        for case in bench.sized(operator.small):
            yield attempt(case.name, compare_with_simulator, bench, case)


def capture_and_replay(name: str, bench: Bench, cases: Sequence[Case]) -> Check:
    """The operator is only prepared before the capture, never launched. A rehearsal repeats the call unchanged."""
    room = Room.of(*cases)
    tensors = bench.random_tensors(cases[0], room)
    launch = Launch(bench.library, cases[0], tensors, room)
    replay = launch if bench.rehearsal else gpu.captured(launch)
    errors = {}
    for case in cases:
        for key, fresh in bench.random_tensors(case, room).items():
            tensors[key].copy_(fresh)
        expected = bench.operator.reference(case, tensors)
        replay()
        source = f"{REFERENCE} at {case.shape}"
        errors[case.shape] = errors_within(bench.operator.tolerances(case.spec), tensors, expected, source)
    worst = max(max(by_tensor.values()) for by_tensor in errors.values())
    return Check(name, "passed", f"{len(cases)} replays, with errors up to {worst:.1e}", {"reference": errors})


def graph(job: Job) -> Iterator[Check]:
    for operator in OPERATORS:
        bench = Bench(job, operator)
        for cases in map(bench.sized, operator.graphs):
            yield attempt(cases[0].name, capture_and_replay, bench, cases)


def speed_figures(microseconds: Sequence[float], flops: int, moved_bytes: int) -> dict[str, float]:
    median = statistics.median(microseconds)
    figures = {"median_us": median, "least_us": min(microseconds), "most_us": max(microseconds)}
    figures |= {"tflops": flops / median / 1e6, "gb_per_s": moved_bytes / median / 1e3}
    return {key: round(value, 1) for key, value in figures.items()}


def speed_text(figures: dict[str, dict[str, Any]]) -> str:
    own = figures["kernelgen"]
    others = ", ".join(f"{key} {found.get('median_us', 'n/a')}" for key, found in figures.items() if found is not own)
    return f"{own['median_us']} us ({own['tflops']:.0f} TFLOP/s, {own['gb_per_s']:.0f} GB/s); {others}"


def cross_check(bench: Bench, case: Case, launch: Launch, name: str, rival: Callable[[], Tensors]) -> dict[str, Any]:
    try:
        theirs = rival()
    except ImportError as error:
        return {"absent": str(error)}
    except RuntimeError as error:
        return {"unavailable": str(error)}
    # Either side may be a whole tolerance from the truth.
    tolerances = {key: 2 * tolerance for key, tolerance in bench.operator.tolerances(case.spec).items()}
    return {"difference": errors_within(tolerances, launch.tensors, theirs, name)}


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
    return Check(name, status, speed_text(figures) + ("" if rivals else f"; {agreement}"), figures)


def timing(job: Job) -> Iterator[Check]:
    for operator in OPERATORS:
        bench = Bench(job, operator)
        for case in bench.sized(operator.timed):
            yield attempt(case.name, time_beside_rivals, bench, case)
