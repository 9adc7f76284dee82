"""flash-linear-attention's chunk_kda, through its public function: Triton's mma, wgmma, cp.async and reductions."""

import pytest
import torch
from simulator import Simulator
from triton_driver import simulated_h100

# Two whole chunks and part of a third.
TOKENS, HEADS, HEAD_DIM = 150, 2, 128


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    # This fills torch.empty with NaN.
    torch.use_deterministic_algorithms(True)
    with simulated_h100(tmp_path_factory.mktemp("triton")) as driver:
        yield driver
    torch.use_deterministic_algorithms(False)


def reference(q, k, v, g, beta, state):
    """The recurrence, a token at a time. The state is [batch, heads, key channels, value channels]."""
    q, k, v, g, beta, state = (tensor.double() for tensor in (q, k, v, g, beta, state))
    q, k = (torch.nn.functional.normalize(tensor, dim=-1) for tensor in (q, k))
    out = torch.empty_like(v)
    for token in range(TOKENS):
        state = state * g[:, token].exp()[..., None]
        error = v[:, token] - torch.einsum("bhk,bhkv->bhv", k[:, token], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, token], k[:, token], error)
        out[:, token] = torch.einsum("bhk,bhkv->bhv", q[:, token], state) * HEAD_DIM**-0.5
    return out, state


def test_chunk_kda_matches_float64(driver):
    from fla.ops.kda import chunk_kda

    torch.manual_seed(0)
    q, k, v = (torch.randn(1, TOKENS, HEADS, HEAD_DIM).bfloat16() for _ in range(3))
    # Some channels forget within a few tokens, and some keep the first state to the end.
    g = -torch.rand(q.shape) * torch.logspace(-3, 0, HEAD_DIM)
    beta = torch.rand(1, TOKENS, HEADS).bfloat16()
    state = torch.randn(1, HEADS, HEAD_DIM, HEAD_DIM)
    driver.simulator = Simulator(races_are_warnings=True)
    results = chunk_kda(q, k, v, g, beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)

    for result, expected in zip(results, reference(q, k, v, g, beta, state), strict=True):
        tolerance = torch.finfo(torch.bfloat16).eps * expected.abs().max().item()
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=tolerance)
    assert "chunk_kda_fwd_kernel_h_o" in driver.simulator.kernels
    # After a reduction several lanes store their sums to one address, and the sums are not equal.
    assert driver.simulator.broken_rules == {"race in shared memory: st"}
