"""A tiny random Llama whose layers may be full, window, shared or KDA ones. Its forward pass is plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

VOCABULARY, HIDDEN, HEADS, HEAD_DIM, WINDOW = 256, 64, 2, 32, 24


class Attention(nn.Module):  # type: ignore[misc]
    """With one KV head. A shared layer attends over the keys and values of its `source`, as in Gemma 3n."""

    head_dim = HEAD_DIM

    def __init__(self, window: int | None = None, source: tuple[int, "Attention"] | None = None) -> None:
        super().__init__()
        self.q_proj, self.o_proj = linear(HEADS * HEAD_DIM), linear(HIDDEN)
        self.window, self.source = window, source
        if source:
            self.shared_layer, self.window = source[0], source[1].window
        else:
            self.k_proj, self.v_proj = linear(HEAD_DIM), linear(HEAD_DIM)

    def forward(self, hidden_states: torch.Tensor, position_embeddings: Any, **_: Any) -> tuple[torch.Tensor, None]:
        def by_head(project: nn.Module) -> torch.Tensor:
            return project(hidden_states).unflatten(2, (-1, HEAD_DIM)).transpose(1, 2)

        q = by_head(self.q_proj)
        if self.source:
            q, (k, v) = apply_rotary_pos_emb(q, q, *position_embeddings)[0], self.source[1].kv
        else:
            (q, k), v = apply_rotary_pos_emb(q, by_head(self.k_proj), *position_embeddings), by_head(self.v_proj)
        self.kv: tuple[torch.Tensor, torch.Tensor] = k, v
        positions = torch.arange(q.shape[2], device=q.device)
        distance = positions[:, None] - positions
        hidden = (distance < 0) | (distance >= (self.window or len(positions)))
        weights = (q @ k.mT * HEAD_DIM**-0.5).masked_fill(hidden, -torch.inf).softmax(3)
        return self.o_proj((weights @ v).transpose(1, 2).flatten(2)), None


class DeltaAttention(nn.Module):  # type: ignore[misc]
    """Kimi Delta Attention, without the output's norm."""

    head_dim = HEAD_DIM

    def __init__(self) -> None:
        super().__init__()
        self.spec = {"op": "kda", "num_heads": HEADS, "head_dim": HEAD_DIM, "conv_width": 4, "state_layout": "kv"}
        self.qkvg_proj, self.b_proj, self.o_proj = linear(4 * HEADS * HEAD_DIM), linear(HEADS), linear(HIDDEN)
        self.conv_weight = nn.Parameter(torch.empty(3 * HEADS * HEAD_DIM, 4))
        self.register_buffer("A_log", torch.zeros(HEADS))
        self.register_buffer("dt_bias", torch.full((HEADS, HEAD_DIM), -5.0))  # it remembers some 100 tokens

    def forward(self, hidden_states: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
        (x,) = hidden_states
        qkv, g = self.qkvg_proj(x).split(len(self.conv_weight), dim=1)
        qkv = functional.silu((functional.pad(qkv, (0, 0, 3, 0)).unfold(0, 4, 1) * self.conv_weight).sum(2))
        q, k, v = qkv.view(-1, 3, HEADS, 1, HEAD_DIM).unbind(1)
        q, k = (each / (each.square().sum(3, keepdim=True) + 1e-6).sqrt() for each in (q, k))
        decay = (-self.A_log.exp()[:, None] * functional.softplus(g.view(-1, HEADS, HEAD_DIM) + self.dt_bias)).exp()
        beta = self.b_proj(x).sigmoid()
        state, out = x.new_zeros(HEADS, HEAD_DIM, HEAD_DIM), []
        for t in range(len(x)):
            state = state * decay[t, :, :, None]
            state = state + k[t].mT * beta[t, :, None, None] * (v[t] - k[t] @ state)
            out.append(q[t] @ state * HEAD_DIM**-0.5)
        return self.o_proj(torch.stack(out).flatten(1))[None], None


def linear(outputs: int) -> nn.Module:
    return nn.Linear(HIDDEN, outputs, bias=False)


def tiny_hybrid(kinds: Sequence[str | int] = ("kda", "window", "full", 1)) -> Any:
    """A number among the `kinds` is a layer that shares that layer's keys and values."""
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=HIDDEN,
        num_hidden_layers=len(kinds),
        num_attention_heads=HEADS,
        num_key_value_heads=1,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    layers = model.model.layers
    for layer, kind in zip(layers, kinds, strict=True):
        if isinstance(kind, int):
            layer.self_attn = Attention(source=(kind, layers[kind].self_attn))
        else:
            layer.self_attn = DeltaAttention() if kind == "kda" else Attention({"full": None, "window": WINDOW}[kind])
    # Large enough for every layer's cache to decide the next token.
    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(model.requires_grad_(False).named_parameters()):
        if weight.ndim > 1:
            weight.normal_(std=0.5 if name.endswith("conv_weight") else 0.125, generator=generator)
    return model.eval()
