"""The code that only a GPU reaches. A rehearsal cannot try it, so keep it short."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch

WARM_UPS = 5
SAMPLES = 31
# Far more than any L2 cache holds. Reading it also keeps the GPU busy while the host queues the timed call, so the
# time between two events is the GPU's alone.
EVICTION_BYTES = 1 << 30


def select(device: torch.device) -> int:
    """Makes the GPU and a stream other than the default one current, and returns its number of SMs."""
    torch.cuda.set_device(device)
    torch.cuda.set_stream(torch.cuda.Stream())
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def captured(call: Callable[[], object]) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    replay: Callable[[], object] = graph.replay
    return replay


def cold_microseconds(call: Callable[[], object], samples: int = SAMPLES) -> list[float]:
    return cold_microseconds_in_turn({"call": call}, samples)["call"]


def cold_microseconds_in_turn(
    calls: Mapping[str, Callable[[], object]], samples: int = SAMPLES
) -> dict[str, list[float]]:
    """The calls take turns, because a GPU's clock falls under a long load, which would favour the first."""
    evictor = torch.ones(EVICTION_BYTES // 4, dtype=torch.float32, device="cuda")
    events = defaultdict(list)
    for _ in range(min(WARM_UPS, samples) + samples):
        for key, call in calls.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # A write would leave dirty lines, which the timed call would pay to flush.
            evictor.sum()
            start.record()
            call()
            end.record()
            events[key].append((start, end))
    torch.cuda.synchronize()
    return {key: [1000 * start.elapsed_time(end) for start, end in events[key][-samples:]] for key in calls}


def kernel_microseconds(call: Callable[[], object]) -> dict[str, float]:
    """What each kernel takes of one call, without the gaps between kernels. Empty where the GPU cannot be profiled."""
    for _ in range(WARM_UPS):
        call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(SAMPLES):
            call()
        torch.cuda.synchronize()
    runs = defaultdict(list)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            runs[event.name].append(event.time_range.elapsed_us())
    # A kernel may run several times in a call, on unequal work, and the profiler may lose a record.
    return {name: statistics.mean(times) * round(len(times) / SAMPLES) for name, times in runs.items()}
