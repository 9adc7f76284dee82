"""Triton's side of compile-cost: prints the time that it takes to compile plain causal FlashAttention for a target.

Usage: TRITON_CACHE_DIR=FOLDER python triton_probe.py ARCH [--started]
"""

# Triton's kernels are not Python to a type checker, and Triton reads their annotations.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# ruff: noqa: ANN001

import json
import os
import sys
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def empty(pointer) -> None:
    pass


@triton.jit
def attention(
    q, k, v, out, lse, tokens, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One dense sequence, and one loop with the mask in it."""
    head = tl.program_id(1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channels = tl.arange(0, DIM)[None, :]
    row_offsets = (rows[:, None] * HEADS + head) * DIM + channels
    queries = tl.load(q + row_offsets, mask=rows[:, None] < tokens)
    peak = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    output = tl.zeros([ROWS, DIM], tl.float32)
    for first_key in range(0, (tl.program_id(0) + 1) * ROWS, KEYS):
        keys = first_key + tl.arange(0, KEYS)
        key_offsets = (keys[:, None] * KV_HEADS + head // (HEADS // KV_HEADS)) * DIM + channels
        present = keys[:, None] < tokens
        scores = tl.dot(queries, tl.trans(tl.load(k + key_offsets, mask=present, other=0.0))) * scale
        scores = tl.where(keys[None, :] <= rows[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        values = tl.load(v + key_offsets, mask=present, other=0.0)
        output = tl.dot(weights.to(tl.bfloat16), values, output * decay[:, None])
        peak = new_peak
    tl.store(out + row_offsets, (output / total[:, None]).to(tl.bfloat16), mask=rows[:, None] < tokens)
    tl.store(lse + rows * HEADS + head, peak + tl.log(total), mask=rows < tokens)


def attention_source() -> Any:
    """With the aligned pointers that Triton's JIT would see, which give it vector loads and a pipeline."""
    pointers = dict.fromkeys(["q", "k", "v", "out"], "*bf16") | {"lse": "*fp32"}
    constants = {"HEADS": 32, "KV_HEADS": 8, "DIM": 128, "ROWS": 128, "KEYS": 64}
    signature = pointers | {"tokens": "i32", "scale": "fp32"} | dict.fromkeys(constants, "constexpr")
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(pointers))}
    return ASTSource(attention, signature, constants, aligned)


def cpu_seconds() -> float:
    """Children count, since Triton runs ptxas as one."""
    return sum(os.times()[:4])


def main(arch: str, started: bool) -> None:
    target = GPUTarget("cuda", int(arch.removeprefix("sm_").removesuffix("a")), 32)
    if started:
        # The first compile also loads modules and hashes Triton's own files.
        triton.compile(ASTSource(empty, {"pointer": "*fp32"}), target=target)
    start = cpu_seconds()
    triton.compile(attention_source(), target=target, options={"num_warps": 8, "num_stages": 3})
    print(json.dumps({"kernel": "Triton's attention", "cpu": cpu_seconds() - start}))


if __name__ == "__main__":
    main(sys.argv[1], "--started" in sys.argv[2:])
