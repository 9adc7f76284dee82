"""GPU against simulator, and graph replay. A rehearsal runs them on CPU tensors."""

from collections.abc import Sequence

from gpu_check.cases import Case, Room
from gpu_check.results import Check
from gpu_check.tasks import Job
from gpu_check.with_torch import gpu
from gpu_check.with_torch.bench import REFERENCE, Bench
from gpu_check.with_torch.compare import errors_text
from gpu_check.with_torch.library import Launch


def compare_with_simulator(name: str, bench: Bench, case: Case) -> Check:
    room = Room.of(case)
    on_device = bench.random_tensors(case, room)
    on_host = {key: tensor.to("cpu", copy=True) for key, tensor in on_device.items()}
    expected = bench.operator.reference(case, on_device)
    launches = [Launch(bench.library, case, tensors, room) for tensors in (on_device, on_host)]
    for launch in launches:
        launch()
    errors = bench.errors(case, on_device, expected, REFERENCE)
    differences = bench.errors(case, on_device, {key: on_host[key] for key in expected}, "the simulator")
    summary = f"from the simulator: {errors_text(differences)}; from float64: {errors_text(errors)}"
    return Check(name, "passed", summary, {"simulator": differences, "reference": errors})


def simulator(job: Job, torch_module: str, cases: Sequence[Case]) -> None:
    bench = Bench(job.settings, torch_module)
    for case in cases:
        job.check(case.name, compare_with_simulator, bench, case)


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
        errors[case.shape] = bench.errors(case, tensors, expected, source)
    worst = max(max(by_tensor.values()) for by_tensor in errors.values())
    return Check(name, "passed", f"{len(cases)} replays, with errors up to {worst:.1e}", {"reference": errors})


def graph(job: Job, torch_module: str, cases: Sequence[Case]) -> None:
    job.check(cases[0].name, capture_and_replay, Bench(job.settings, torch_module), cases)
