"""Attention's tensors, its float64 reference, and PyTorch's own kernels as its rivals."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from gpu_check.cases import Case, Room, Spec
from gpu_check.with_torch.library import Tensors
from gpu_check.with_torch.tensors import dtype_of, offsets, random_rows

BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def tolerances(spec: Spec) -> dict[str, float]:
    """Of the RMS error, relative to the RMS value."""
    return {"out": 6e-3 if dtype_of(spec) == torch.bfloat16 else 1.5e-3, "lse": 1e-3}


def random_heads(spec: Spec, heads: int, used: int, rows: int) -> torch.Tensor:
    return random_rows(spec, (heads, spec["head_dim"]), used, rows)


def slots_of(table_row: torch.Tensor, length: int, page_size: int) -> torch.Tensor:
    positions = torch.arange(length, device=table_row.device)
    return table_row[positions // page_size].long() * page_size + positions % page_size


def paged_keys(case: Case, room: Room) -> Tensors:
    """Pages are shuffled. Unused slots hold NaN, and unused table entries -1."""
    page_size, heads = case.spec["page_size"], case.spec["num_kv_heads"]
    lengths = [kv for _, kv in case.batch]
    width = math.ceil(room.kv_len / page_size)
    table = torch.randperm(room.sequences * width, dtype=torch.int32).view(room.sequences, width)
    slots = torch.cat([slots_of(row, length, page_size) for row, length in zip(table, lengths, strict=True)])
    seq_lens = torch.tensor(lengths, dtype=torch.int32)
    table[torch.arange(width) * page_size >= seq_lens[:, None]] = -1

    def cache() -> torch.Tensor:
        rows = random_heads(case.spec, heads, len(slots), len(slots))
        pages = rows.new_full((table.numel(), page_size, *rows.shape[1:]), math.nan)
        pages.flatten(0, 1)[slots] = rows
        return pages

    return {"k_cache": cache(), "v_cache": cache(), "block_table": table, "seq_lens": seq_lens}


def packed_keys(case: Case, room: Room) -> Tensors:
    lengths = [kv for _, kv in case.batch]
    k, v = (random_heads(case.spec, case.spec["num_kv_heads"], sum(lengths), room.keys) for _ in range(2))
    return {"k": k, "v": v, "cu_seqlens_k": offsets(lengths)}


def random_tensors(case: Case, room: Room) -> Tensors:
    lengths = [q for q, _ in case.batch]
    q = random_heads(case.spec, case.spec["num_heads"], sum(lengths), room.tokens)
    keys = paged_keys(case, room) if "page_size" in case.spec else packed_keys(case, room)
    lse = torch.full(q.shape[:2], math.nan, dtype=torch.float32)
    return {"q": q, "cu_seqlens_q": offsets(lengths), **keys, "out": torch.full_like(q, math.nan), "lse": lse}


def by_sequence(case: Case, tensors: Tensors, name: str) -> list[torch.Tensor]:
    """Each sequence's rows of q, k or v."""
    lengths = [q if name == "q" else kv for q, kv in case.batch]
    if name in tensors:
        return list(tensors[name][: sum(lengths)].split(lengths))
    slots = tensors[f"{name}_cache"].flatten(0, 1)
    table_rows = zip(tensors["block_table"], lengths, strict=True)
    return [slots[slots_of(row, length, case.spec["page_size"])] for row, length in table_rows]


def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One causal sequence, whose queries are its last tokens."""
    grouped = q.double().unflatten(1, (k.shape[1], q.shape[1] // k.shape[1]))
    scores = torch.einsum("qhgd,khd->qhgk", grouped, k.double()) / math.sqrt(q.shape[2])
    hidden = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(len(k) - len(q) + 1)
    scores = scores.masked_fill(hidden[:, None, None, :], -math.inf)
    out = torch.einsum("qhgk,khd->qhgd", scores.softmax(-1), v.double())
    return out.flatten(1, 2), scores.logsumexp(-1).flatten(1, 2)


def reference(case: Case, tensors: Tensors) -> Tensors:
    sequences = zip(*(by_sequence(case, tensors, name) for name in "qkv"), strict=True)
    results = [attend(q, k, v) for q, k, v in sequences if len(q)]
    expected = {}
    for name, parts in zip(("out", "lse"), zip(*results, strict=True), strict=True):
        rows = torch.cat(parts)
        expected[name] = torch.full_like(tensors[name], math.nan, dtype=torch.float64)
        expected[name][: len(rows)] = rows
    return expected


def rivals(case: Case, tensors: Tensors) -> dict[str, Callable[[], Tensors]]:
    """For equal sequences that are whole prefills or decodes. Rivals get dense K and V, gathered beforehand."""
    q, k, v = (torch.stack(by_sequence(case, tensors, name)).transpose(1, 2) for name in "qkv")

    def call(backend: SDPBackend) -> Tensors:
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
        return {"out": out.transpose(1, 2)}

    return {name: partial(call, backend) for name, backend in BACKENDS.items()}


def useful_work(case: Case) -> tuple[int, int]:
    """The flops of the visible query-key pairs, and the bytes of q, k, v and out moved once."""
    heads, kv_heads, head_dim = (case.spec[field] for field in ("num_heads", "num_kv_heads", "head_dim"))
    pairs = sum(q * kv - q * (q - 1) // 2 for q, kv in case.batch)
    vectors = sum(2 * (q * heads + kv * kv_heads) for q, kv in case.batch)
    return 4 * pairs * heads * head_dim, vectors * head_dim * dtype_of(case.spec).itemsize
