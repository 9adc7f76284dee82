"""Attention's tensors, its float64 reference, and PyTorch's own kernels as its rivals."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from gpu_check.cases import Case, Room, Spec
from gpu_check.with_torch import variants
from gpu_check.with_torch.compare import Measure, relative_error
from gpu_check.with_torch.library import Tensors
from gpu_check.with_torch.pages import shuffled_pages, slots_of
from gpu_check.with_torch.tensors import dtype_of, offsets, random_rows, with_padding

BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def tolerances(spec: Spec) -> dict[str, float]:
    """Of the RMS error, relative to the RMS value."""
    return {"out": 6e-3 if dtype_of(spec) == torch.bfloat16 else 1.5e-3, "lse": 1e-3}


def error_measure(_case: Case, _tensors: Tensors) -> Measure:
    return relative_error


def random_heads(spec: Spec, heads: int, used: int, rows: int) -> torch.Tensor:
    return random_rows(spec, (heads, spec["head_dim"]), used, rows)


def csr_tables(table: torch.Tensor, seq_lens: torch.Tensor, page_size: int) -> Tensors:
    used = table >= 0
    return {
        "kv_indptr": offsets(used.sum(1).tolist()),
        "kv_indices": table.flatten()[(~used).flatten().argsort(stable=True)],
        "kv_last_page_len": (seq_lens - 1) % page_size + 1,
    }


def pages_by_sequence(tensors: Tensors) -> list[torch.Tensor]:
    if "block_table" in tensors:
        return list(tensors["block_table"])
    return [tensors["kv_indices"][first:] for first in tensors["kv_indptr"][:-1].tolist()]


def paged_keys(case: Case, room: Room) -> Tensors:
    """Unused slots hold NaN."""
    page_size, heads = case.spec["page_size"], case.spec["num_kv_heads"]
    table, seq_lens, slots = shuffled_pages(case, room)

    def cache() -> torch.Tensor:
        rows = random_heads(case.spec, heads, len(slots), len(slots))
        pages = rows.new_full((table.numel(), page_size, *rows.shape[1:]), math.nan)
        pages.flatten(0, 1)[slots] = rows
        return pages

    tables: Tensors = {"block_table": table, "seq_lens": seq_lens}
    if case.spec.get("page_table") == "csr":
        tables = csr_tables(table, seq_lens, page_size)
    return {"k_cache": cache(), "v_cache": cache(), **tables}


def packed_keys(case: Case, room: Room) -> Tensors:
    lengths = [kv for _, kv in case.batch]
    k, v = (random_heads(case.spec, case.spec["num_kv_heads"], sum(lengths), room.keys) for _ in range(2))
    return {"k": k, "v": v, "cu_seqlens_k": offsets(lengths)}


def random_tensors(case: Case, room: Room) -> Tensors:
    lengths = [q for q, _ in case.batch]
    q = random_heads(case.spec, case.spec["num_heads"], sum(lengths), room.tokens)
    keys = paged_keys(case, room) if "page_size" in case.spec else packed_keys(case, room)
    lse = torch.full(q.shape[:2], math.nan, dtype=torch.float32)
    inputs = {"q": q, "cu_seqlens_q": offsets(lengths), **keys, **variants.random_tensors(case.spec, room)}
    return inputs | {"out": torch.full_like(q, math.nan), "lse": lse}


def by_sequence(case: Case, tensors: Tensors, name: str) -> list[torch.Tensor]:
    """Each sequence's rows of q, k or v."""
    lengths = [q if name == "q" else kv for q, kv in case.batch]
    if name in tensors:
        return list(tensors[name][: sum(lengths)].split(lengths))
    slots = tensors[f"{name}_cache"].flatten(0, 1)
    table_rows = zip(pages_by_sequence(tensors), lengths, strict=True)
    return [slots[slots_of(row, length, case.spec["page_size"])] for row, length in table_rows]


def unfused(case: Case, tensors: Tensors, dtype: torch.dtype) -> Callable[[], Tensors]:
    """Attention from PyTorch's elementary operations, on keys and values gathered beforehand."""
    sequences = list(zip(*(by_sequence(case, tensors, name) for name in "qkv"), strict=True))

    def attend(first_row: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Tensors:
        grouped = (k.shape[1], q.shape[1] // k.shape[1])
        scores = torch.einsum("qhgd,khd->qhgk", q.unflatten(1, grouped), k).flatten(1, 2) / math.sqrt(q.shape[2])
        logits = variants.logits(case.spec, tensors, scores, first_row)
        lse = logits.logsumexp(-1)
        if case.spec.get("sinks"):
            lse = lse.logaddexp(tensors["sinks"].to(dtype))
        weights = (logits - lse[..., None]).exp().unflatten(1, grouped)
        return {"out": torch.einsum("qhgk,khd->qhgd", weights, v).flatten(1, 2), "lse": lse}

    def call() -> Tensors:
        starts = accumulate((q for q, _ in case.batch[:-1]), initial=0)
        results = [attend(row, *(x.to(dtype) for x in qkv)) for row, qkv in zip(starts, sequences, strict=True)]
        return {name: torch.cat([result[name] for result in results]) for name in ("out", "lse")}

    return call


def reference(case: Case, tensors: Tensors) -> Tensors:
    return with_padding(unfused(case, tensors, torch.float64)(), tensors)


def rivals(case: Case, tensors: Tensors) -> dict[str, Callable[[], Tensors]]:
    """For equal causal sequences that are whole prefills or decodes. Rivals get dense K and V, gathered beforehand."""
    if "softcap" in case.spec:
        return {"unfused": unfused(case, tensors, torch.float32)}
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
