"""`chunk_kda` and `fused_recurrent_kda` of flash-linear-attention (fla-core 0.6)."""

from typing import Any, Final, NamedTuple

import torch
from torch.nn.functional import pad, softplus

from kernelgen import BadInputError, UnsupportedError
from kernelgen.dropin.arguments import (
    ANY_VALUE,
    as_int32,
    check_dimensions,
    check_head_groups,
    check_keywords,
    check_shape,
    check_switches,
    check_tensors,
    dense_rows,
    dtype_name,
    finite,
    fixed,
    head_vectors,
    operator_for,
    sequence_count,
)

_HEAD_DIMS: Final = (32, 64, 128, 256)

_HARMLESS: Final = {
    **dict.fromkeys(("chunk_size", "chunk_indices", "cu_seqlens_cpu", "safe_gate"), ANY_VALUE),
    # transformers hands a model's own keywords down to these functions.
    **dict.fromkeys(("use_cache", "position_ids", "output_hidden_states", "output_attentions"), ANY_VALUE),
    **dict.fromkeys(("output_router_logits", "num_items_in_batch"), ANY_VALUE),
    "cp_context": None,
    "head_first": False,
    "return_intermediate_states": False,
}

Result = tuple[torch.Tensor, torch.Tensor | None]


class _Gate(NamedTuple):
    """What turns `g` into a log decay, if it is raw."""

    is_raw: bool
    A_log: torch.Tensor | None
    dt_bias: torch.Tensor | None
    lower_bound: float | None


def chunk_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    transpose_state_layout: bool = False,
    **others: Any,
) -> Result:
    """Kimi Delta Attention, with prompts in chunks on the tensor cores. Forward only.

    Returns `(o, final_state)`. The state is a new fp32 tensor, or None without `output_final_state`.
    """
    lacking = {"return_intermediate_states": return_intermediate_states, "cp_context": cp_context}
    check_keywords("chunk_kda", others | lacking, _HARMLESS)
    check_switches(use_gate_in_kernel=use_gate_in_kernel, use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise BadInputError("lower_bound: is required with safe_gate and use_gate_in_kernel")
    fields = _fields(scale, use_qk_l2norm_in_kernel, state_v_first or transpose_state_layout)
    fields["beta"] = _beta_field(use_beta_sigmoid_in_kernel, allow_neg_eigval)
    gate = _Gate(use_gate_in_kernel, A_log, dt_bias, lower_bound)
    o, state = _kda(fields, q, k, v, g, beta, gate, initial_state, cu_seqlens, token_by_token=False)
    return o, state if output_final_state else None


def fused_recurrent_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
    **others: Any,
) -> Result:
    """Kimi Delta Attention, token by token in fp32. Forward only.

    Returns `(o, final_state)`. The state is a new fp32 tensor, or None without `output_final_state`.
    """
    check_keywords("fused_recurrent_kda", others, _HARMLESS)
    check_switches(output_final_state=output_final_state)
    fields = _fields(scale, use_qk_l2norm_in_kernel, state_v_first or transpose_state_layout)
    fields["beta"] = _beta_field(use_beta_sigmoid_in_kernel, allow_neg_eigval)
    gate = _Gate(use_gate_in_kernel, A_log, dt_bias, lower_bound)
    o, state = _kda(fields, q, k, v, g, beta, gate, initial_state, cu_seqlens, token_by_token=True)
    return o, state if output_final_state else None


def _fields(scale: float | None, l2norm: bool, v_first: bool) -> dict[str, Any]:
    return {"op": "kda", "scale": scale, "qk_l2norm": bool(l2norm), "state_layout": "vk" if v_first else "kv"}


def _beta_field(is_logit: bool, is_doubled: bool) -> str:
    if is_doubled and not is_logit:
        raise BadInputError("allow_neg_eigval: needs use_beta_sigmoid_in_kernel")
    return "double_sigmoid" if is_doubled else "sigmoid" if is_logit else "given"


def _kda(
    spec: dict[str, Any],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    gate: _Gate,
    initial_state: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None,
    token_by_token: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    check_tensors(
        {"q": q, "k": k, "v": v, "g": g, "beta": beta},
        {"initial_state": initial_state, "cu_seqlens": cu_seqlens, "A_log": gate.A_log, "dt_bias": gate.dt_bias},
    )
    spec.update(_sizes(q, k, v, g, beta))
    spec["scale"] = fixed(q.shape[-1]) ** -0.5 if spec["scale"] is None else finite("scale", spec["scale"])
    tensors = {
        "q": head_vectors(q.flatten(0, 1), spec["head_dim"]),
        "k": head_vectors(k.flatten(0, 1), spec["head_dim"]),
        "v": head_vectors(v.flatten(0, 1), spec["v_head_dim"]),
        "beta": dense_rows((beta if beta.dtype == q.dtype else beta.float()).flatten(0, 1)),
        **_decays(spec, g.flatten(0, 1), gate, q.dtype),
        **_sequences(q, cu_seqlens),
    }
    rows, columns = (v.shape[-1], q.shape[-1]) if spec["state_layout"] == "vk" else (q.shape[-1], v.shape[-1])
    state = _new_state(initial_state, (tensors["state_indices"].shape[0], v.shape[2], rows, columns), q.device)
    longest = 1 if token_by_token else q.shape[1] if cu_seqlens is None else 0
    o = operator_for(spec)(**tensors, state=state, max_q_len=longest)["out"]
    if (spec["head_dim"], spec["v_head_dim"]) != (q.shape[-1], v.shape[-1]):
        o, state = o[..., : v.shape[-1]].contiguous(), state[..., :rows, :columns].contiguous()
    return o.view(v.shape), state


def _sizes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, g: torch.Tensor, beta: torch.Tensor) -> dict[str, Any]:
    check_dimensions("q", q, "batch", "tokens", "heads", "head_dim")
    check_dimensions("v", v, "batch", "tokens", "heads", "head_dim")
    batch, tokens, heads, head_dim = q.shape
    v_heads, v_head_dim = v.shape[2:]
    if beta.shape == v.shape:
        raise UnsupportedError("beta: has a value for each channel, but the kernels take one for each head")
    check_shape("k", k, *q.shape)
    check_shape("v", v, batch, tokens, v_heads, v_head_dim)
    check_head_groups("v", v_heads, "q", heads)
    check_shape("g", g, batch, tokens, v_heads, head_dim)
    check_shape("beta", beta, batch, tokens, v_heads)
    return {
        "dtype": dtype_name(q, k=k, v=v),
        "num_heads": heads,
        "num_v_heads": v_heads,
        "head_dim": _padded_size("q", head_dim),
        "v_head_dim": _padded_size("v", v_head_dim),
    }


def _padded_size(name: str, size: int) -> int:
    """Channels of zeros change neither a product nor a norm."""
    for padded in _HEAD_DIMS:
        if 0 < fixed(size) <= padded:
            return padded
    raise UnsupportedError(f"{name}: has a head size of {size}, but the kernels take 1 to {_HEAD_DIMS[-1]}")


def _decays(spec: dict[str, Any], g: torch.Tensor, gate: _Gate, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    # Unused weights are checked too: older versions of fla take scale and initial_state in their positions.
    _check_weight("A_log", gate.A_log, g.shape[1])
    _check_weight("dt_bias", gate.dt_bias, g.shape[1] * g.shape[2])
    size = spec["head_dim"]
    if gate.is_raw:
        A_log, dt_bias = _weight(gate.A_log, g, g.shape[1:2]), _weight(gate.dt_bias, g, g.shape[1:])
        bound = None if gate.lower_bound is None else finite("lower_bound", gate.lower_bound)
        if bound is not None and bound > 0:
            raise UnsupportedError(f"lower_bound: is {bound}, but a log decay cannot be above 0")
        if g.dtype == dtype:
            spec["gate"], spec["lower_bound"] = "softplus" if bound is None else "bounded", bound
            return {"g": head_vectors(g, size), "A_log": A_log, "dt_bias": head_vectors(dt_bias, size)}
        # The kernels' own gates would need g rounded to q's type.
        rate, x = A_log.exp()[:, None], g.float() + dt_bias
        g = -rate * softplus(x) if bound is None else bound * (rate * x).sigmoid()
    spec["gate"] = "given"
    return {"g": head_vectors(g.float(), size)}


def _check_weight(name: str, weight: torch.Tensor | None, elements: int) -> None:
    if weight is not None and weight.numel() != elements:
        raise BadInputError(f"{name}: has {weight.numel()} elements, but must have {elements}")


def _weight(weight: torch.Tensor | None, g: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return g.new_zeros(shape, dtype=torch.float32) if weight is None else weight.float().contiguous().view(shape)


def _sequences(q: torch.Tensor, cu_seqlens: torch.Tensor | None) -> dict[str, torch.Tensor]:
    batch, tokens = q.shape[:2]
    if cu_seqlens is None:
        numbers = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
        return {"cu_seqlens": numbers if tokens == 1 else numbers * tokens, "state_indices": numbers[:-1]}
    if batch != 1:
        raise BadInputError(f"q: has a batch of {batch}, but with cu_seqlens the sequences are packed into one row")
    slots = torch.arange(sequence_count("cu_seqlens", cu_seqlens), dtype=torch.int32, device=q.device)
    return {"cu_seqlens": as_int32("cu_seqlens", cu_seqlens), "state_indices": slots}


def _new_state(initial: torch.Tensor | None, shape: tuple[int, int, int, int], device: torch.device) -> torch.Tensor:
    """The kernels work in place, whereas fla leaves `initial_state` as it is."""
    sequences, heads, rows, columns = shape
    padded = (_padded_size("initial_state", rows), _padded_size("initial_state", columns))
    if initial is None:
        return torch.zeros(sequences, heads, *padded, dtype=torch.float32, device=device)
    check_shape("initial_state", initial, *shape)
    if padded != (rows, columns):
        return pad(initial.float(), (0, padded[1] - columns, 0, padded[0] - rows)).contiguous()
    return initial.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
