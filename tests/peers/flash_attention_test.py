"""FlashAttention-4's forward pass for sm_90a: TMA, wgmma, mbarriers and setmaxnreg, as another team uses them."""

import os
from typing import NamedTuple
from unittest import mock

import cute_dsl
import pytest
import torch
from simulator import Fault, Simulator, buffer_of
from torch._subclasses.fake_tensor import FakeTensorMode


class Case(NamedTuple):
    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool
    broken_rules: set[str]


# No length is a multiple of a tile, and the keys go round the pipeline's two stages.
BATCH, QUERIES, KEYS = 2, 200, 420
CASES = {
    "causal-gqa": Case(torch.bfloat16, 4, 2, 128, causal=True, broken_rules=set()),
    # Each warp stores its rows of P and syncs only with itself. We count every warp's wgmma as reading all of P.
    "weights-in-shared-memory": Case(
        torch.float16,
        1,
        1,
        96,
        causal=False,
        broken_rules={
            "race in shared memory: stmatrix",
            "race in shared memory: wgmma",
            "missing proxy fence: stmatrix",
        },
    ),
    # Five heads do not divide a tile, so cp.async loads Q, and wgmma reads it with no fence.proxy.async between.
    "queries-by-cp.async": Case(torch.bfloat16, 5, 1, 64, causal=True, broken_rules={"missing proxy fence: cp.async"}),
}


@pytest.fixture(scope="module")
def interface(tmp_path_factory):
    with (
        mock.patch.dict(os.environ, FLASH_ATTENTION_ARCH="sm_90a", FLASH_ATTENTION_NUM_SMS="132"),
        cute_dsl.compiling_for_h100(tmp_path_factory.mktemp("ptx")),
    ):
        from flash_attn.cute import interface

        yield interface


def compile_forward(interface, inputs, causal):
    """On fake tensors it compiles, and launches nothing."""
    forward = interface._flash_attn_fwd
    with mock.patch.object(forward, "compile_cache", {}) as compiled, FakeTensorMode():
        fakes = [torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda") for tensor in inputs]
        forward(*fakes, causal=causal, return_lse=True)
        (function,) = compiled.values()
    return function


def run_forward(simulator, interface, function, q, k, v):
    out = torch.full_like(q, torch.nan)
    lse = torch.full((BATCH, q.shape[2], QUERIES), torch.nan)
    tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse}
    buffers = [buffer_of(name, tensor, writable=name in ("out", "lse")) for name, tensor in tensors.items()]
    # The rest is for ragged batches, pages, windows, sinks, sparsity and hooks.
    arguments = [*tensors.values(), q.shape[3] ** -0.5, *[None] * 9, interface.AuxData(), None, None]
    cute_dsl.run(simulator, function, function.__ptx__, arguments, buffers)
    return out, lse


def reference(q, k, v, causal):
    k, v = (tensor.double().repeat_interleave(q.shape[2] // k.shape[2], dim=2) for tensor in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k) * q.shape[3] ** -0.5
    if causal:
        scores.masked_fill_(torch.ones(QUERIES, KEYS, dtype=torch.bool).triu(KEYS - QUERIES + 1), -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v), scores.logsumexp(-1)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_forward_matches_float64(interface, case):
    torch.manual_seed(0)
    q = torch.randn(BATCH, QUERIES, case.heads, case.head_dim).to(case.dtype)
    k, v = (torch.randn(BATCH, KEYS, case.kv_heads, case.head_dim).to(case.dtype) for _ in range(2))
    function = compile_forward(interface, (q, k, v), case.causal)
    simulator = Simulator(races_are_warnings=bool(case.broken_rules))
    out, lse = run_forward(simulator, interface, function, q, k, v)

    expected_out, expected_lse = reference(q, k, v, case.causal)
    # The weights and the output are each rounded once to 16 bits.
    tolerance = torch.finfo(case.dtype).eps * expected_out.abs().max().item()
    torch.testing.assert_close(out.double(), expected_out, rtol=0, atol=tolerance)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=2e-5)
    assert simulator.broken_rules == case.broken_rules
    if case.broken_rules:
        with pytest.raises(Fault, match=r"race in shared memory|missing proxy fence"):
            run_forward(Simulator(races_are_warnings=False), interface, function, q, k, v)
