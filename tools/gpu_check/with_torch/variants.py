"""The tensors of attention's variants, and what the variants do to a sequence's scores."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from gpu_check.cases import Room, Spec
from gpu_check.operators import CAUSAL_MASK, DISTANCE_SCORE, DOCUMENT_MASK
from gpu_check.with_torch.library import Tensors

DOCUMENT_TOKENS = 130


class Variables(NamedTuple):
    """Each broadcasts to [queries, heads, keys]."""

    q_pos: torch.Tensor
    head: torch.Tensor
    kv_pos: torch.Tensor
    score: torch.Tensor


EXPRESSIONS: dict[str, Callable[[Variables, Tensors], torch.Tensor]] = {
    CAUSAL_MASK: lambda at, _: at.kv_pos <= at.q_pos,
    DOCUMENT_MASK: lambda at, inputs: inputs["doc"][at.q_pos] == inputs["doc"][at.kv_pos],
    DISTANCE_SCORE: lambda at, _: at.score - (at.q_pos - at.kv_pos).abs().sqrt() / (at.head + 4),
}


def random_tensors(spec: Spec, room: Room) -> Tensors:
    heads = spec["num_heads"]
    tensors = {}
    if spec.get("alibi"):
        tensors["alibi_slopes"] = 2 ** (-8 * torch.arange(1, heads + 1) / heads)
    if spec.get("sinks"):
        tensors["sinks"] = 4 * torch.randn(heads)
    if spec.get("tree_mask"):
        # Arbitrary bits, but every row sees the root.
        tensors["tree_mask"] = torch.randint(-(2**63), 2**63 - 1, (room.tokens,)) | 1
    if "doc" in spec.get("inputs", {}):
        tensors["doc"] = torch.arange(room.kv_len, dtype=torch.int32) // DOCUMENT_TOKENS
    return tensors


def visible(spec: Spec, tensors: Tensors, at: Variables, first_row: int) -> torch.Tensor:
    seen = (at.kv_pos <= at.q_pos) | (not spec.get("causal", True))
    if spec.get("tree_mask"):
        queries, _, keys = at.score.shape
        new_token = at.kv_pos - (keys - queries)
        trees = tensors["tree_mask"][first_row : first_row + queries, None, None]
        seen = seen & ((new_token < 0) | ((trees >> new_token.clamp(min=0)) & 1 == 1))
    return seen & EXPRESSIONS[spec["mask"]](at, tensors) if "mask" in spec else seen


def logits(spec: Spec, tensors: Tensors, scores: torch.Tensor, first_row: int) -> torch.Tensor:
    """`scores` is [queries, heads, keys], and the queries are the last tokens. A hidden key gets minus infinity."""
    query, head, kv_pos = (torch.arange(size, device=scores.device) for size in scores.shape)
    q_pos = (query + len(kv_pos) - len(query))[:, None, None]
    if "softcap" in spec:
        scores = spec["softcap"] * (scores / spec["softcap"]).tanh()
    if spec.get("alibi"):
        scores = scores - tensors["alibi_slopes"][:, None] * (q_pos - kv_pos).abs()
    at = Variables(q_pos, head[:, None], kv_pos, scores)
    if "score" in spec:
        scores = EXPRESSIONS[spec["score"]](at, tensors)
    return scores.masked_fill(~visible(spec, tensors, at, first_row), -math.inf)
