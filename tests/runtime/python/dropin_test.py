"""The drop-ins for FlashAttention and fla, against float64 references that follow those libraries' manuals."""

import inspect
import itertools
import math

import pytest
import torch
from torch.nn.functional import normalize, softplus

import kernelgen
from kernelgen import BadInputError, UnsupportedError, chunk_kda, flash_attn_varlen_func, fused_recurrent_kda

HEADS, KV_HEADS, PAGE = 4, 2, 16
# The second sequence has more queries than keys, the third no queries and the fourth no keys.
Q_LENS, K_LENS = [37, 9, 0, 2, 1], [50, 4, 3, 0, 70]
BF16_ERROR = 1e-2


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def offsets(lengths, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype)


def assert_close(actual, expected, tolerance=BF16_ERROR):
    """Each vector is held to its own size, so zeros must be exact."""
    assert actual.shape == expected.shape
    assert ((actual.double() - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


def qkv(head_dim=32, v_head_dim=32, dtype=torch.bfloat16):
    shapes = (sum(Q_LENS), HEADS, head_dim), (sum(K_LENS), KV_HEADS, head_dim), (sum(K_LENS), KV_HEADS, v_head_dim)
    return [torch.randn(shape).to(dtype) for shape in shapes]


def attend(q, k, v, **options):
    return flash_attn_varlen_func(q, k, v, offsets(Q_LENS), offsets(K_LENS), max(Q_LENS), max(K_LENS), **options)


def sequence_reference(q, k, v, slopes, softmax_scale=None, causal=False, window_size=(-1, -1), **options):
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (k, v))
    logits = torch.einsum("thd,shd->hts", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    if cap := options.get("softcap"):
        logits = cap * (logits / cap).tanh()
    row, column = torch.arange(len(q))[:, None] + len(k) - len(q), torch.arange(len(k))
    left, right = (math.inf if side < 0 else side for side in window_size)
    visible = (row - column <= left) & (column - row <= (0 if causal else right))
    if chunk := options.get("attention_chunk"):
        visible &= row // chunk == column // chunk
    logits = (logits - slopes[:, None, None] * (row - column).abs()).masked_fill(~visible, -math.inf)
    lse = logits.logsumexp(-1).logaddexp(options.get("s_aux", torch.tensor([-math.inf])).double()[:, None])
    return torch.einsum("hts,shd->thd", (logits - lse[..., None]).exp().nan_to_num(), v), lse


def attention_reference(q, k, v, alibi_slopes=None, **options):
    slopes = (torch.zeros(HEADS) if alibi_slopes is None else alibi_slopes).expand(len(Q_LENS), HEADS)
    sequences = zip(q.double().split(Q_LENS), k.double().split(K_LENS), v.double().split(K_LENS), slopes, strict=True)
    outs, lses = zip(*(sequence_reference(*sequence, **options) for sequence in sequences), strict=True)
    return torch.cat(outs), torch.cat(lses, dim=1)


def paged(*packed):
    """Caches whose pages are shuffled and whose unused slots hold NaN, and their block table."""
    width = -(-max(K_LENS) // PAGE)
    table = torch.randperm(len(K_LENS) * width).view(-1, width)
    slots = (table[:, :, None] * PAGE + torch.arange(PAGE)).flatten(1)
    used = torch.cat([row[:length] for row, length in zip(slots, K_LENS, strict=True)])
    caches = [torch.full((slots.numel(), *x.shape[1:]), math.nan).index_copy(0, used, x.float()) for x in packed]
    return *(cache.unflatten(0, (-1, PAGE)).to(packed[0].dtype) for cache in caches), table.int()


SLOPES = torch.linspace(0.02, 0.5, len(Q_LENS) * HEADS).view(-1, HEADS)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "window_size": (7, 30), "softcap": 1.5, "softmax_scale": 0.4, "alibi_slopes": SLOPES[1]},
        {"window_size": (9, 2), "alibi_slopes": SLOPES, "softcap": 2.0},
        {"window_size": (0, 6), "s_aux": torch.tensor([-1.0, 0, 1, 2]).bfloat16()},
        {"window_size": (5, -1), "attention_chunk": 8},
        {"window_size": (-1, 3)},
        {"window_size": (2**31 - 1, 0)},
    ],
    ids=lambda options: ",".join(options),
)
def test_attention_options(options):
    q, k, v = qkv()
    out, lse, probabilities = attend(q, k, v, return_attn_probs=True, **options)
    expected, expected_lse = attention_reference(q, k, v, **options)
    assert_close(out, expected)
    torch.testing.assert_close(lse, expected_lse.float().nan_to_num(neginf=math.inf), atol=1e-4, rtol=1e-4)
    assert out.dtype == q.dtype and lse.is_contiguous() and probabilities.numel() == 0


def test_attention_pads_head_sizes():
    q, k, v = qkv(head_dim=20, v_head_dim=11, dtype=torch.float16)
    out = attend(q, k, v, causal=True)
    assert_close(out, attention_reference(q, k, v, causal=True)[0], BF16_ERROR / 8)
    given = torch.empty_like(out)
    assert attend(q, k, v, causal=True, out=given) is given and torch.equal(given, out)


def test_attention_takes_any_layout():
    q, k, v = qkv()
    misaligned = torch.cat([q.new_zeros(1), q.flatten()])[1:].view(q.shape)
    odd_stride = torch.cat([k, k], dim=-1)[..., :33].contiguous()[..., :32]
    channels_first = v.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    lengths = offsets(Q_LENS, torch.int64), offsets(K_LENS).repeat_interleave(2)[::2], torch.tensor(37), 70
    assert torch.equal(flash_attn_varlen_func(misaligned, odd_stride, channels_first, *lengths), attend(q, k, v))


def test_attention_copies_no_slice_of_a_fused_projection(monkeypatch):
    q, k, v = torch.randn(30, HEADS + 2 * KV_HEADS, 32).bfloat16().split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    lengths = offsets([19, 11]), offsets([19, 11]), 19, 19
    expected = flash_attn_varlen_func(q.contiguous(), k.contiguous(), v.contiguous(), *lengths)
    launch, passed = kernelgen.Operator.__call__, {}
    monkeypatch.setattr(kernelgen.Operator, "__call__", lambda op, **given: passed.update(given) or launch(op, **given))
    assert torch.equal(flash_attn_varlen_func(q, k, v, *lengths), expected)
    assert [passed[name].data_ptr() for name in "qkv"] == [x.data_ptr() for x in (q, k, v)]


def test_attention_over_pages():
    q, k, v = qkv()
    k_cache, v_cache, table = paged(k, v)
    expected, expected_lse = attention_reference(q, k, v, causal=True)
    assert_close(attend(q, k_cache, v_cache, causal=True, block_table=table), expected)

    given = torch.empty_like(q)
    vllm = {"window_size": None, "fa_version": 3, "num_splits": 0, "q_descale": None, "cp_world_size": 1}
    out, lse = flash_attn_varlen_func(
        q=q,
        k=k_cache,
        v=v_cache,
        out=given,
        cu_seqlens_q=offsets(Q_LENS),
        max_seqlen_q=max(Q_LENS),
        seqused_k=torch.tensor(K_LENS, dtype=torch.int32),
        max_seqlen_k=max(K_LENS),
        causal=True,
        block_table=table,
        return_softmax_lse=True,
        **vllm,
    )
    assert out is given
    assert_close(out, expected)
    torch.testing.assert_close(lse, expected_lse.float(), atol=1e-4, rtol=1e-4)


def test_attention_over_fp8_pages():
    q, k, v = qkv()
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    k_cache, v_cache, table = paged(k, v)
    k_descale, v_descale = torch.tensor([0.5, 1.5]).expand(len(Q_LENS), -1), torch.tensor(3.0)
    out = attend(q, k_cache, v_cache, block_table=table, k_descale=k_descale, v_descale=v_descale)
    assert_close(out, attention_reference(q, k.double() * k_descale[0, :, None], v.double() * 3)[0])
    with pytest.raises(UnsupportedError, match=r"^k_descale: all sequences"):
        attend(q, k_cache, v_cache, block_table=table, k_descale=k_descale.contiguous())


@pytest.mark.parametrize(
    ("error", "changes"),
    [
        (UnsupportedError, {"dropout_p": 0.1}),
        (UnsupportedError, {"windows_size": (3, 0)}),
        (UnsupportedError, {"qv": torch.zeros(2)}),
        (UnsupportedError, {"cp_world_size": 2}),
        (UnsupportedError, {"seqused_k": torch.tensor(K_LENS)}),
        (UnsupportedError, {"v_descale": torch.ones(1)}),
        (UnsupportedError, {"q": qkv(dtype=torch.float32)[0]}),
        (UnsupportedError, {"s_aux": torch.zeros(HEADS, requires_grad=True)}),
        (BadInputError, {"alibi_slopes": SLOPES.to("meta")}),
        (BadInputError, {"alibi_slopes": SLOPES[:2]}),
        (BadInputError, {"k": qkv(head_dim=30)[1]}),
        (BadInputError, {"v": qkv(dtype=torch.float16)[2]}),
        (BadInputError, {"q": qkv()[0][None]}),
        (BadInputError, {"out": qkv()[1]}),
        (BadInputError, {"cu_seqlens_q": 37}),
        (BadInputError, {"cu_seqlens_k": None}),
        (BadInputError, {"cu_seqlens_k": offsets(K_LENS).float()}),
        (BadInputError, {"cu_seqlens_q": offsets([])[:0]}),
        (BadInputError, {"q": qkv()[0][:, :3]}),
        (BadInputError, {"window_size": 5}),
        (BadInputError, {"dropout_p": torch.tensor(Q_LENS)}),
        (BadInputError, {"causal": 0.125}),
        (BadInputError, {"window_size": (1.5, 0)}),
        (BadInputError, {"softmax_scale": math.inf}),
        (BadInputError, {"softcap": math.nan}),
    ],
)
def test_attention_refuses_by_name(error, changes):
    arguments = dict(zip("qkv", qkv(), strict=True), cu_seqlens_q=offsets(Q_LENS), cu_seqlens_k=offsets(K_LENS))
    with pytest.raises(error, match=f"^{next(iter(changes))}: "):
        flash_attn_varlen_func(**arguments | changes)


def kda_inputs(batch=2, tokens=37, head_dim=32, v_head_dim=64):
    """Two value heads share each key head. The keys have length 1, and g and beta are ready for use."""
    return {
        "q": torch.randn(batch, tokens, 2, head_dim).bfloat16(),
        "k": normalize(torch.randn(batch, tokens, 2, head_dim), dim=-1).bfloat16(),
        "v": torch.randn(batch, tokens, 4, v_head_dim).bfloat16(),
        "g": -0.3 * torch.rand(batch, tokens, 4, head_dim),
        "beta": torch.rand(batch, tokens, 4).bfloat16(),
    }


def activated(q, k, g, beta, A_log=None, dt_bias=None, lower_bound=None, **switches):
    if switches.get("use_qk_l2norm_in_kernel"):
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    if switches.get("use_gate_in_kernel"):
        rate = 1 if A_log is None else A_log.double().exp().view(-1, 1)
        g = g if dt_bias is None else g + dt_bias.view(g.shape[1:])
        g = -rate * softplus(g) if lower_bound is None else lower_bound * (rate * g).sigmoid()
    if switches.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (2 if switches.get("allow_neg_eigval") else 1)
    return q.repeat_interleave(2, dim=1), k.repeat_interleave(2, dim=1), g, beta


def kda_reference(q, k, v, g, beta, scale=None, initial_state=None, cu_seqlens=None, state_v_first=False, **options):
    bounds = (offsets([q.shape[1]] * len(q)) if cu_seqlens is None else cu_seqlens).tolist()
    q, k, g, beta = activated(*(x.double().flatten(0, 1) for x in (q, k, g, beta)), **options)
    values, out = v.double().flatten(0, 1), torch.zeros_like(v, dtype=torch.float64).flatten(0, 1)
    states = torch.zeros(len(bounds) - 1, v.shape[2], q.shape[-1], v.shape[-1], dtype=torch.float64)
    if initial_state is not None:
        states += initial_state.mT if state_v_first else initial_state
    for state, (start, end) in zip(states, itertools.pairwise(bounds), strict=True):
        for t in range(start, end):
            state *= g[t, :, :, None].exp()
            surprise = values[t] - torch.einsum("hk,hkv->hv", k[t], state)
            state += torch.einsum("h,hk,hv->hkv", beta[t], k[t], surprise)
            out[t] = torch.einsum("hk,hkv->hv", q[t], state) * (scale or q.shape[-1] ** -0.5)
    return out.view(v.shape), states.mT if state_v_first else states


def check_kda(function, **arguments):
    tensors = {name: value.clone() for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    out, state = function(**arguments, output_final_state=True)
    assert all(torch.equal(arguments[name], before) for name, before in tensors.items())
    expected, expected_state = kda_reference(**arguments)
    assert (out.dtype, state.dtype) == (arguments["q"].dtype, torch.float32)
    assert out.is_contiguous() and state.is_contiguous()
    assert_close(out.flatten(2), expected.flatten(2))
    # The recurrent form's state is fp32 throughout, so any needless rounding of an argument shows in it.
    assert_close(state.flatten(2), expected_state.flatten(2), 1e-5 if function is fused_recurrent_kda else BF16_ERROR)


both_forms = pytest.mark.parametrize("function", [chunk_kda, fused_recurrent_kda])


@both_forms
def test_kda_of_a_batch(function):
    inputs = kda_inputs()
    check_kda(function, **inputs)
    check_kda(function, **inputs | {"g": inputs["g"].bfloat16()}, initial_state=torch.randn(2, 4, 32, 64).bfloat16())
    check_kda(function, **kda_inputs(tokens=1), initial_state=torch.randn(2, 4, 64, 32).mT)
    assert function(*inputs.values())[1] is None


@both_forms
def test_kda_of_packed_sequences(function):
    cu_seqlens = offsets([20, 0, 1, 13], torch.int64)  # three rows are left over
    check_kda(function, **kda_inputs(batch=1), cu_seqlens=cu_seqlens)
    check_kda(function, **kda_inputs(batch=1), cu_seqlens=cu_seqlens, initial_state=torch.randn(4, 4, 32, 64))


@both_forms
def test_kda_of_no_tokens_keeps_the_state(function):
    state = torch.randn(2, 4, 32, 64)
    check_kda(function, **kda_inputs(tokens=0), initial_state=state)


def raw_inputs(dtype, **sizes):
    inputs = kda_inputs(**sizes)
    raw = {"g": (torch.randn_like(inputs["g"]) - 2).to(dtype), "beta": torch.randn_like(inputs["beta"])}
    weights = {"A_log": torch.randn(1, 1, 4, 1), "dt_bias": torch.randn(inputs["g"][0, 0].numel())}
    return inputs | raw | weights | {"use_gate_in_kernel": True}


@both_forms
def test_kda_with_everything_in_the_kernel(function):
    inputs = raw_inputs(torch.bfloat16, head_dim=20, v_head_dim=40)
    switches = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "state_v_first": True}
    check_kda(
        function, **inputs | {"k": inputs["k"] * 3}, **switches, scale=0.3, initial_state=torch.randn(2, 4, 40, 20)
    )


def test_kda_with_a_bounded_gate_and_no_weights():
    inputs = raw_inputs(torch.bfloat16) | {"A_log": None, "dt_bias": None}
    check_kda(fused_recurrent_kda, **inputs, lower_bound=-3, use_beta_sigmoid_in_kernel=True, allow_neg_eigval=True)


@pytest.mark.parametrize("lower_bound", [None, -3.0])
def test_kda_keeps_the_precision_of_fp32_gates(lower_bound):
    inputs = raw_inputs(torch.float32) | {"lower_bound": lower_bound}
    check_kda(fused_recurrent_kda, **inputs | {"beta": inputs["beta"].sigmoid()})
    doubled = {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
    check_kda(chunk_kda, **inputs | {"beta": torch.randn(2, 37, 4)}, **doubled)


@both_forms
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_kda_does_not_round_beta_to_the_type_of_q(function, dtype):
    """Near 2, a bf16 beta is either 2, which never forgets, or 1.992, which does so within the sequence."""
    inputs = kda_inputs(batch=1, tokens=200)
    inputs |= {"k": inputs["k"][:, :1].repeat(1, 200, 1, 1), "g": torch.zeros_like(inputs["g"])}
    inputs |= {"beta": torch.full((1, 200, 4), 1.996, dtype=dtype), "use_qk_l2norm_in_kernel": True}
    out, state = function(**inputs, output_final_state=True)
    expected, expected_state = kda_reference(**inputs)
    assert_close(out.flatten(2), expected.flatten(2))
    assert_close(state.flatten(2), expected_state.flatten(2), 1e-3)


@both_forms
@pytest.mark.parametrize(
    ("error", "changes"),
    [
        (UnsupportedError, {"return_intermediate_states": True}),
        (UnsupportedError, {"cp_context": object()}),
        (UnsupportedError, {"head_first": True}),
        (UnsupportedError, {"ssm_state_indices": torch.arange(2)}),
        (UnsupportedError, {"lower_bound": 1.0, "use_gate_in_kernel": True}),
        (UnsupportedError, {"beta": kda_inputs()["v"]}),
        (UnsupportedError, {"q": kda_inputs()["q"].float()}),
        (UnsupportedError, {"v": kda_inputs(v_head_dim=264)["v"]}),
        (UnsupportedError, {"initial_state": torch.zeros(2, 4, 32, 64, requires_grad=True)}),
        (BadInputError, {"initial_state": torch.zeros(2, 4, 32, 64, device="meta")}),
        (BadInputError, {"initial_state": torch.zeros(2, 4, 64, 32)}),
        (BadInputError, {"dt_bias": torch.zeros(4), "use_gate_in_kernel": True}),
        (BadInputError, {"g": kda_inputs()["beta"]}),
        (BadInputError, {"q": kda_inputs()["q"], "cu_seqlens": offsets([37, 37])}),
        (BadInputError, {"v": kda_inputs()["v"][:, :, :3]}),
        (BadInputError, {"scale": math.nan}),
        (BadInputError, {"allow_neg_eigval": True}),
    ],
)
def test_kda_refuses_by_name(function, error, changes):
    with pytest.raises(error, match=f"^{next(iter(changes))}: "):
        function(**kda_inputs() | changes)


def test_kda_refuses_the_positional_order_of_fla_0_4():
    inputs, state = kda_inputs(batch=1).values(), torch.zeros(1, 4, 32, 64)
    with pytest.raises(BadInputError, match=r"^A_log: "):
        fused_recurrent_kda(*inputs, 0.3)
    with pytest.raises(BadInputError, match=r"^dt_bias: "):
        fused_recurrent_kda(*inputs, None, state, True)
    with pytest.raises(BadInputError, match=r"^output_final_state: "):
        fused_recurrent_kda(*inputs, None, None, False, False, offsets([37]))
    with pytest.raises(BadInputError, match=r"^use_beta_sigmoid_in_kernel: "):
        chunk_kda(*inputs, None, state, True, False, False, offsets([37]))


def test_parameters_serve_without_grad_mode():
    inputs = kda_inputs()
    with torch.no_grad():
        out, _ = chunk_kda(**{name: torch.nn.Parameter(tensor) for name, tensor in inputs.items()})
    assert torch.equal(out, chunk_kda(**inputs)[0]) and not out.requires_grad


@pytest.mark.parametrize(
    ("function", "order"),
    [
        (
            flash_attn_varlen_func,
            "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p softmax_scale causal window_size "
            "softcap alibi_slopes deterministic return_attn_probs block_table",
        ),
        (
            chunk_kda,
            "q k v g beta scale initial_state output_final_state use_qk_l2norm_in_kernel use_gate_in_kernel "
            "use_beta_sigmoid_in_kernel allow_neg_eigval safe_gate lower_bound disable_recompute "
            "return_intermediate_states state_v_first cu_seqlens cu_seqlens_cpu cp_context use_graph max_num_seqs",
        ),
        (
            fused_recurrent_kda,
            "q k v g beta A_log dt_bias scale initial_state output_final_state use_qk_l2norm_in_kernel "
            "use_gate_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval lower_bound state_v_first cu_seqlens",
        ),
    ],
    ids=["flash_attn_varlen_func", "chunk_kda", "fused_recurrent_kda"],
)
def test_positional_order_is_the_originals(function, order):
    parameters = inspect.signature(function).parameters.values()
    assert [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD] == order.split()


def test_a_repeated_call_loads_no_operator(monkeypatch):
    q, k, v = qkv()
    first = attend(q, k, v)
    monkeypatch.delattr(kernelgen, "load")
    assert torch.equal(attend(q, k, v), first)


def test_one_graph_gives_the_same_bits_at_any_length():
    def layers(q, k, v, cu_q, cu_k, slopes, inputs, state, cu_seqlens):
        options = {"window_size": (9, 2), "alibi_slopes": slopes, "softcap": 2.0, "return_attn_probs": True}
        attention = flash_attn_varlen_func(q, k, v, cu_q, cu_k, q.shape[0], k.shape[0], **options)
        out, state = chunk_kda(**inputs, initial_state=state, output_final_state=True, cu_seqlens=cu_seqlens)
        return *attention, out, *fused_recurrent_kda(**inputs, initial_state=state[:1], output_final_state=True)

    def arguments(tokens):
        q, k, v = qkv()
        attention = q[:tokens], k, v, offsets(Q_LENS).clamp(max=tokens), offsets(K_LENS), SLOPES
        return *attention, kda_inputs(batch=1, tokens=tokens), torch.randn(2, 4, 32, 64), offsets([tokens - 7, 7])

    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager", dynamic=True)
    for given, stance in (arguments(37), "default"), (arguments(45), "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*given), layers(*given), atol=0, rtol=0)


def test_a_compiled_call_follows_its_options():
    q, k, v = qkv()
    lengths = offsets(Q_LENS), offsets(K_LENS)
    compiled = torch.compile(flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    for right in 3, 0, -1:
        out = torch.empty_like(q)
        compiled(q, k, v, *lengths, window_size=(-1, right), out=out)
        assert torch.equal(out, flash_attn_varlen_func(q, k, v, *lengths, window_size=(-1, right)))
