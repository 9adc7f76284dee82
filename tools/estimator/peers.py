"""Other projects' attention kernels: compiles them for an H100 with no GPU, and models their schedules."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import inspect
import io
import os
import re
import shutil
import site
import struct
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from estimator import schedules
from estimator.bounds import Estimate, LaunchEstimate, estimate
from estimator.cache import cached
from estimator.cards import WARP_SIZE, Card, Fit
from estimator.errors import EstimateError
from estimator.ops.attention import TMA_COLUMNS, plain_tiles, tiled_launch
from estimator.profiles import Tiles
from estimator.schedules import Heads, Tiling
from estimator.tracing import Tensor, TracedLaunch, listing_of, trace, tracer_for
from estimator.work import Kernel, Lengths, Visit

PEERS = Path(__file__).resolve().parents[2] / ".deps/peers"
FLASH_ATTENTION_SECTION_BYTES = 50 << 20
TRITON_TYPES = {"i32": "i", "i64": "q", "fp32": "f"}

Parameter = tuple[str, str | float]  # Triton's type, and a number or the name of a tensor

# The instance that FlashInfer picks for a long causal prefill, which has FlashAttention-2's tiles.
FLASHINFER_INSTANCE = """
#include <flashinfer/attention/default_prefill_params.cuh>
#include <flashinfer/attention/prefill.cuh>
using namespace flashinfer;
using T = nv_bfloat16;
using Params = SinglePrefillParams<T, T, T>;
using Traits = KernelTraits<MaskMode::kCausal, 128, 2, 4, 8, 8, 4, 1, PosEncodingMode::kNone, T, T, T, float, int,
                            DefaultAttention<false, false, false, false>>;
template __global__ void flashinfer::SinglePrefillWithKVCacheKernel<Traits, Params>(const __grid_constant__ Params);
"""


class Built(NamedTuple):
    cubin: bytes
    rows: int
    keys: int
    threads: int
    shared_bytes: int


class Peer(NamedTuple):
    """Each gives every query tile a block of its own, and never splits keys."""

    kernel: Kernel
    tiling: Tiling
    tiles: Tiles
    heavy_first: bool

    def visits(self, sequences: schedules.Numbered) -> list[Visit]:
        if self.heavy_first:
            return list(schedules.heavy_tiles_first(self.tiling, sequences, FLASH_ATTENTION_SECTION_BYTES))
        kv_heads = self.tiling.heads.kv_heads
        return [
            self.tiling.visit(lengths, index * kv_heads + head, tile)
            for index, lengths in sequences
            for head in range(kv_heads)
            for tile in range(self.tiling.query_tiles(lengths))
        ]

    def estimate(self, batch: Sequence[Lengths], card: Card, fit: Fit) -> Estimate:
        sequences, heads = list(enumerate(batch)), self.tiling.heads
        launch = tiled_launch(self.kernel, heads, self.tiles, sequences, [[each] for each in self.visits(sequences)])
        return estimate("", [launch], heads.useful(batch), card, fit)


def version_of(package: str) -> str:
    # One of flash-attn-4's packages needs its .pth file read.
    site.addsitedir(str(PEERS))
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        raise EstimateError(f"{package} is not installed; see docs/estimates.md") from None


def kernel_of(name: str, folder: Path, cubin: bytes, threads: int, shared_bytes: int) -> Kernel:
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".cubin", delete=False) as file:
        file.write(cubin)
    instructions, _ = listing_of(Path(file.name))
    registers = 1 + max(map(int, re.findall(r"\bR(\d+)", " ".join(each.operands for each in instructions))))
    return Kernel(name, Path(file.name), threads, registers, shared_bytes)


def trace_triton(
    kernel: Kernel,
    grid: Sequence[int],
    parameters: Sequence[Parameter],
    tensor_bytes: Mapping[str, int],
    card: Card,
    fit: Fit,
) -> LaunchEstimate:
    """Each tensor crosses DRAM once. Triton adds two pointers to scratch memory, which these kernels do not use."""
    packed, addresses = b"", []
    for kind, value in parameters:
        layout = "<" + TRITON_TYPES.get(kind, "Q")
        packed += bytes(-len(packed) % struct.calcsize(layout))
        if isinstance(value, str):
            addresses.append({"offset": len(packed), "tensor": value, "addend": 0})
        packed += struct.pack(layout, 0 if isinstance(value, str) else value)
    packed += bytes(-len(packed) % 8 + 16)
    width, height, depth = (*grid, 1, 1)[:3]
    launch = TracedLaunch(kernel, (width, height, depth), {"hex": packed.hex(), "addresses": addresses, "maps": []})
    (traced,) = trace(tracer_for(), [launch], [Tensor(*each) for each in tensor_bytes.items()], card, fit)
    return traced


def obtain(package: str, folder: Path, build: Callable[..., Built], *arguments: object) -> tuple[Kernel, Built]:
    name = f"{package} {version_of(package)}"
    recipe = repr((name, arguments, inspect.getsource(build), FLASHINFER_INSTANCE)).encode()
    # Their compilers print pages of deprecations.
    with contextlib.redirect_stderr(io.StringIO()):
        built = cached(
            [recipe, Path(__file__).with_name("triton_attention.py").read_bytes()], lambda: build(*arguments)
        )
    return kernel_of(name, folder, built.cubin, built.threads, built.shared_bytes), built


@functools.cache
def dump_folder() -> tempfile.TemporaryDirectory[str]:
    """CuTe DSL reads its settings once, so this lasts as long as the process."""
    return tempfile.TemporaryDirectory()


def build_flash_attention(heads: Heads, softcap: float | None, sinks: bool) -> Built:
    """On fake tensors it compiles, and launches nothing."""
    settings = {"CUTE_DSL_ARCH": "sm_90a", "CUTE_DSL_KEEP": "cubin", "CUTE_DSL_DUMP_DIR": dump_folder().name}
    with mock.patch.dict(os.environ, settings, FLASH_ATTENTION_ARCH="sm_90a", FLASH_ATTENTION_NUM_SMS="132"):
        import torch
        from flash_attn.cute import interface
        from torch._subclasses.fake_tensor import FakeTensorMode

        def fake(*sizes: int) -> Any:
            return torch.empty(sizes, dtype=torch.bfloat16, device="cuda")

        forward = interface._flash_attn_fwd
        compiled: dict[object, Any] = {}
        with mock.patch.object(forward, "compile_cache", compiled), FakeTensorMode():
            keys = fake(2, 4096, heads.kv_heads, heads.head_dim)
            forward(
                *(fake(2, 4096, heads.kv_heads * heads.group, heads.head_dim), keys, keys),
                causal=heads.causal,
                softcap=softcap,
                window_size_left=heads.window and heads.window - 1,
                learnable_sink=fake(heads.kv_heads * heads.group) if sinks else None,
                return_lse=True,
            )
            (function,) = compiled.values()
    cubin = function.__cubin__
    cubin = cubin if isinstance(cubin, bytes) else Path(cubin).read_bytes()
    tile = interface._tile_size_fwd_sm90(heads.head_dim, heads.value_dim, heads.causal, bool(heads.window))
    rows, keys = tile.m_block_size, tile.n_block_size
    return Built(cubin, rows, keys, 2 * rows + 128, 2 * rows * heads.head_dim + 2 * keys * heads.key_bytes)


def flash_attention(folder: Path, heads: Heads, softcap: float | None = None, sinks: bool = False) -> Peer:
    """At its best: with 16-bit keys that are not paged, so that one warp loads them by TMA."""
    kernel, built = obtain("flash-attn-4", folder, build_flash_attention, heads, softcap, sinks)
    tiling = Tiling(heads, built.rows, built.keys)
    tiles = plain_tiles(tiling, built.rows // 16)._replace(loader_warps=1, box_bytes=2 * built.keys * TMA_COLUMNS)
    return Peer(kernel, tiling, tiles, heavy_first=heads.causal)


def build_triton(heads: Heads) -> Built:
    from estimator import triton_attention

    tiling = triton_attention.Tiling(rows=128, keys=64, warps=8, stages=3)
    kernel = triton_attention.compiled("sm_90a", tiling, heads.kv_heads * heads.group, heads.kv_heads)
    return Built(kernel.asm["cubin"], tiling.rows, tiling.keys, WARP_SIZE * tiling.warps, kernel.metadata.shared)


def build_flashinfer(heads: Heads) -> Built:
    package, nvcc = importlib.util.find_spec("flashinfer"), shutil.which("nvcc")
    if not package or not package.origin or not nvcc:
        raise EstimateError("FlashInfer's kernel needs nvcc on the PATH")
    data = Path(package.origin).with_name("data")
    includes = [f"-I{data / each}" for each in ("include", "cccl/cub", "cccl/libcudacxx/include", "cccl/thrust")]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prefill.cu").write_text(FLASHINFER_INSTANCE, encoding="utf-8")
        command = [nvcc, "-cubin", "-arch=sm_90a", "-std=c++17", "-O3", "-use_fast_math", *includes, "prefill.cu"]
        ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if ended.returncode != 0:
            raise EstimateError(f"nvcc cannot compile FlashInfer's kernel: {ended.stderr.strip()}")
        return Built(
            Path(folder, "prefill.cubin").read_bytes(), 128, 64, 128, 256 * heads.head_dim + 64 * heads.key_bytes
        )


def plain_peer(heads: Heads, kernel: Kernel, built: Built) -> Peer:
    tiling = Tiling(heads, built.rows, built.keys)
    return Peer(kernel, tiling, plain_tiles(tiling, built.threads // WARP_SIZE), heavy_first=False)


def triton(folder: Path, heads: Heads) -> Peer:
    """Causal, with heads of 128."""
    return plain_peer(heads, *obtain("triton", folder, build_triton, heads))


def trace_triton_attention(peer: Peer, batch: int, length: int, card: Card, fit: Fit) -> LaunchEstimate:
    """The kernel has no batch, so further sequences stand as further heads."""
    heads = peer.tiling.heads
    rows = batch * length * heads.kv_heads
    tensor_bytes = dict.fromkeys(("q", "k", "v", "out"), 2 * rows * heads.head_dim) | {"lse": 4 * rows}
    grid = length // peer.tiling.rows, batch * heads.kv_heads
    return trace_triton(peer.kernel, grid, [("*", name) for name in tensor_bytes], tensor_bytes, card, fit)


def flashinfer(folder: Path, heads: Heads) -> Peer:
    """Causal, with heads of 128."""
    return plain_peer(heads, *obtain("flashinfer-python", folder, build_flashinfer, heads))
