"""merge_attention's tensors and its reference, which in fp32 is also its rival."""

import math
from collections.abc import Callable
from functools import partial

import torch

from gpu_check.cases import Case, Room, Spec
from gpu_check.with_torch import attention
from gpu_check.with_torch.compare import Measure, relative_error
from gpu_check.with_torch.library import Tensors
from gpu_check.with_torch.tensors import dtype_of


def tolerances(spec: Spec) -> dict[str, float]:
    return attention.tolerances(spec)


def error_measure(_case: Case, _tensors: Tensors) -> Measure:
    return relative_error


def random_tensors(case: Case, room: Room) -> Tensors:
    """Past its own tokens a part holds NaN, under an lse that is infinite with either sign."""
    heads = case.spec["num_heads"]
    parts = torch.stack([attention.random_heads(case.spec, heads, q, room.kv_len) for q, _ in case.batch])
    lses = 2 * torch.randn(parts.shape[:3])
    for part, (q, _) in enumerate(case.batch):
        lses[part, q:] = math.inf if part % 2 else -math.inf
    outputs = {"out": torch.full_like(parts[0], math.nan), "lse": torch.full_like(lses[0], math.nan)}
    return {"parts": parts, "part_lses": lses} | outputs


def unfused(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    empty = tensors["part_lses"].isinf()
    lses = tensors["part_lses"].to(dtype).masked_fill(empty, -math.inf)
    parts = tensors["parts"].to(dtype).masked_fill(empty[..., None], 0)
    return {"out": (lses.softmax(0)[..., None] * parts).sum(0), "lse": lses.logsumexp(0)}


def reference(_case: Case, tensors: Tensors) -> Tensors:
    return unfused(tensors, torch.float64)


def rivals(_case: Case, tensors: Tensors) -> dict[str, Callable[[], Tensors]]:
    return {"unfused": partial(unfused, tensors, torch.float32)}


def useful_work(case: Case) -> tuple[int, int]:
    """No flops count. The bytes are those of each part and of the result, moved once."""
    vectors = (len(case.batch) + 1) * Room.of(case).kv_len * case.spec["num_heads"]
    return 0, vectors * (case.spec["head_dim"] * dtype_of(case.spec).itemsize + torch.float32.itemsize)
