"""The forward pass of serve.py: a Llama of transformers, with its attention done by kernelgen over a KvCache.

The model may also have the window, shared and KDA layers of tiny_hybrid.py.
"""

from typing import Any

import torch
from tiny_hybrid import DeltaAttention

import kernelgen

CHECKPOINT_TOKENS = 64  # a prefix hit can end this often. Real states are large, so real models keep fewer


class Decoder:
    def __init__(self, model: Any, dtype: torch.dtype = torch.float16, trees: bool = False) -> None:
        """`dtype` is that of the kernels and the cache. With `trees`, drafts may branch."""
        self.model, self.dtype, self.device = model, dtype, model.device
        specs = kernelgen.model_specs(model.config, dtype=str(dtype))
        self.append = kernelgen.load(specs["llama-append-rope"])
        self.operators: list[kernelgen.Operator] = []
        self.draft_operators: list[kernelgen.Operator] = []
        self.cache_layers: list[kernelgen.Operator | int] = []  # for KvPool
        for layer in model.model.layers:
            module = layer.self_attn
            if isinstance(module, DeltaAttention):
                spec = module.spec | {"dtype": specs["llama-attention"]["dtype"]}
                plain, draft = spec | {"checkpoint_tokens": CHECKPOINT_TOKENS}, spec | {"speculative": True}
            else:
                window = getattr(module, "window", None)
                plain = specs["llama-attention"] | ({"sliding_window": window} if window else {})
                draft = plain | {"tree_mask": trees}
            self.operators.append(kernelgen.load(plain))
            self.draft_operators.append(kernelgen.load(draft))
            self.cache_layers.append(getattr(module, "shared_layer", self.operators[-1]))

        positions = torch.arange(model.config.max_position_embeddings, device=self.device)
        cos, sin = model.model.rotary_emb(positions.float(), positions[None])
        self.cos_sin = torch.cat([cos[0].chunk(2, dim=1)[0], sin[0].chunk(2, dim=1)[0]], dim=1)

    @torch.no_grad()
    def __call__(self, cache: kernelgen.KvCache, tokens: torch.Tensor, drafts: bool = False) -> torch.Tensor:
        """The last hidden states of `tokens`: those of the cache's open step, one sequence after another."""
        x = self.model.model.embed_tokens(tokens)
        for index, layer in enumerate(self.model.model.layers):
            operator = (self.draft_operators if drafts else self.operators)[index]
            mix = self.delta_attention if isinstance(layer.self_attn, DeltaAttention) else self.attention
            out = mix(layer.self_attn, layer.input_layernorm(x), operator, cache, index)
            x = x + layer.self_attn.o_proj(out.flatten(1).to(x.dtype))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.model.norm(x)

    @torch.no_grad()
    def predict(self, hidden: torch.Tensor) -> list[int]:
        """The likeliest token after each row."""
        return list(self.model.lm_head(hidden).argmax(1).tolist())

    def attention(
        self, module: Any, x: torch.Tensor, operator: kernelgen.Operator, cache: kernelgen.KvCache, layer: int
    ) -> torch.Tensor:
        q = self.by_head(module.q_proj(x), module.head_dim)
        if isinstance(self.cache_layers[layer], int):  # it reads an earlier layer's keys and values, and writes none
            cos, sin = self.cos_sin[torch.from_dlpack(cache.tensor(layer, "positions")), None].chunk(2, dim=2)
            first, second = q.chunk(2, dim=2)
            q = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2).to(self.dtype)
        else:
            k, v = (self.by_head(project(x), module.head_dim) for project in (module.k_proj, module.v_proj))
            q = self.append(q=q, k=k, v=v, cos_sin=self.cos_sin, **cache.tensors(layer, self.append))["q_out"]
        return operator(q=q, **cache.tensors(layer, operator))["out"]

    def delta_attention(
        self, module: Any, x: torch.Tensor, operator: kernelgen.Operator, cache: kernelgen.KvCache, layer: int
    ) -> torch.Tensor:
        q, k, v, g = self.by_head(module.qkvg_proj(x), module.head_dim).chunk(4, dim=1)
        weights = {"conv_weight": module.conv_weight.to(self.dtype), "A_log": module.A_log, "dt_bias": module.dt_bias}
        beta = module.b_proj(x).to(self.dtype)
        return operator(q=q, k=k, v=v, g=g, beta=beta, **weights, **cache.tensors(layer, operator))["out"]

    def by_head(self, projection: torch.Tensor, head_dim: int) -> torch.Tensor:
        return projection.to(self.dtype).unflatten(1, (-1, head_dim))
