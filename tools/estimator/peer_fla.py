"""fla's chunk_kda: records its Triton launches for an H100 with no GPU, and traces them."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from estimator.bounds import LaunchEstimate
from estimator.cache import cached
from estimator.cards import WARP_SIZE, Card, Fit
from estimator.peers import Parameter, kernel_of, trace_triton, version_of

HEADS, HEAD_DIM = 16, 128
MOST_SHARED_BYTES = 227 << 10


class Candidate(NamedTuple):
    """One launch, in one of its autotuner's configs."""

    name: str
    cubin: bytes
    threads: int
    shared_bytes: int
    grid: tuple[int, ...]
    parameters: Sequence[Parameter]
    tensor_bytes: Mapping[str, int]


def record(batch: int, length: int) -> list[list[Candidate]]:
    """Compiles every config of each launch that has the fewest stages, and launches nothing."""
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    launches: list[list[Candidate]] = []
    compile_kernel = JITFunction.run

    def note(function: Any, *values: Any, grid: Any, warmup: bool, **named: Any) -> None:
        kernel = compile_kernel(function, *values, grid=grid, warmup=True, **named)
        arguments = dict(zip(function.arg_names, values, strict=False)) | named
        passed = [(kind, name) for name, kind in kernel.src.signature.items() if kind != "constexpr"]
        parameters = [(kind, name if kind[0] == "*" else arguments[name]) for kind, name in passed]
        tensor_bytes = {name: arguments[name].nbytes for kind, name in passed if kind[0] == "*"}
        sizes = tuple(grid(arguments) if callable(grid) else grid)
        resources = WARP_SIZE * kernel.metadata.num_warps, kernel.metadata.shared
        launches[-1].append(Candidate(kernel.name, kernel.asm["cubin"], *resources, sizes, parameters, tensor_bytes))

    def note_each_config(tuner: Any, *values: Any, **named: Any) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, values, strict=False))
        configs = tuner.prune_configs(named)
        launches.append([])
        for config in configs:
            if config.num_stages == min(each.num_stages for each in configs):
                tuner.fn.run(*values, **named, **config.all_kwargs())

    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, WARP_SIZE), get_current_device=lambda: 0)
    driver.utils.get_device_properties.return_value = {"max_shared_mem": MOST_SHARED_BYTES, "multiprocessor_count": 132}
    h100: dict[str, Any] = {"get_device_name": lambda *_: "NVIDIA H100", "get_device_capability": lambda *_: (9, 0)}
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(JITFunction, "run", note),
        mock.patch.object(Autotuner, "run", note_each_config),
        mock.patch.multiple(torch.cuda, device_count=lambda: 1, **h100),
    ):
        from fla.ops.kda import chunk_kda

        q, k, v = torch.empty(3, batch, length, HEADS, HEAD_DIM, dtype=torch.bfloat16)
        beta, state = q.new_empty(batch, length, HEADS), torch.empty(batch, HEADS, HEAD_DIM, HEAD_DIM)
        gate = torch.empty(q.shape)
        chunk_kda(q, k, v, gate, beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)
    return launches


class ChunkKda:
    """With q and k normalised in the call, gates given in fp32, and a start and an end state."""

    def __init__(self, folder: Path, batch: int, length: int) -> None:
        recipe = repr((version_of("fla-core"), version_of("triton"), batch, length, inspect.getsource(record)))
        self.launches = [
            [
                (kernel_of(each.name, folder, each.cubin, each.threads, each.shared_bytes), each)
                for each in candidates
                if each.shared_bytes <= MOST_SHARED_BYTES
            ]
            for candidates in cached([recipe.encode()], lambda: record(batch, length))
        ]

    def estimates(self, card: Card, fit: Fit) -> list[LaunchEstimate]:
        """Its autotuner would find the fastest config of each launch."""
        return [
            min(
                (
                    trace_triton(kernel, each.grid, each.parameters, each.tensor_bytes, card, fit)
                    for kernel, each in configs
                ),
                key=lambda launch: launch.estimated_us,
            )
            for configs in self.launches
        ]

    def estimated_us(self, card: Card, fit: Fit) -> float:
        return sum(launch.estimated_us for launch in self.estimates(card, fit))
