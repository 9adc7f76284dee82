"""The indexer's tensors and its reference, which in fp32 is also its rival."""

import math
from collections.abc import Callable
from functools import partial, reduce

import torch

from gpu_check.cases import Case, Room, Spec
from gpu_check.with_torch import fp8_blocks
from gpu_check.with_torch.compare import Measure
from gpu_check.with_torch.library import Tensors
from gpu_check.with_torch.pages import shuffled_pages, slots_by_sequence
from gpu_check.with_torch.selection import UNWRITTEN, best_positions, hidden_positions, selection_error
from gpu_check.with_torch.tensors import dtype_of, offsets, random_rows, rows_by_sequence, with_padding

HEAD_DIM = fp8_blocks.BLOCK_VALUES
TOKEN_BYTES = HEAD_DIM + torch.float32.itemsize
# Multiples of this have exact sums in fp32, so the kernel and the reference round a query to the same codes.
QUERY_STEP = 1 / 16


def tolerances(_spec: Spec) -> dict[str, float]:
    """Tensor cores may keep only 14 bits of a sum of fp8 products. Of 9,295 scores, about 3 lie in such a range."""
    return {"indices": 1e-3}


def error_measure(case: Case, tensors: Tensors) -> Measure:
    return partial(selection_error, scorer(case, tensors, torch.float64)())


def codes_and_scales(cache: torch.Tensor) -> list[torch.Tensor]:
    """Views of each as [pages, page_size, bytes]."""
    page_size = cache.shape[1] // TOKEN_BYTES
    return [part.unflatten(1, (page_size, -1)) for part in cache.tensor_split([page_size * HEAD_DIM], dim=1)]


def random_cache(case: Case, room: Room) -> Tensors:
    """Unused slots hold NaN."""
    table, seq_lens, slots = shuffled_pages(case, room)
    page_size = case.spec["page_size"]
    cache = torch.full((table.numel(), page_size * TOKEN_BYTES), fp8_blocks.NAN_BYTE, dtype=torch.uint8)
    codes, scales = codes_and_scales(cache)
    codes[slots // page_size, slots % page_size] = fp8_blocks.random_codes(len(slots), 1)
    scales[slots // page_size, slots % page_size] = fp8_blocks.random_scales(len(slots), 1)
    return {"index_cache": cache, "block_table": table, "seq_lens": seq_lens}


def random_tensors(case: Case, room: Room) -> Tensors:
    lengths, heads = [q for q, _ in case.batch], case.spec["num_heads"]
    q = (random_rows(case.spec, (heads, HEAD_DIM), sum(lengths), room.tokens) / QUERY_STEP).round() * QUERY_STEP
    weights = random_rows(case.spec, (heads,), sum(lengths), room.tokens).float()
    indices = torch.full((room.tokens, case.spec["topk"]), UNWRITTEN, dtype=torch.int32)
    inputs = {"q": q, "weights": weights, "cu_seqlens_q": offsets(lengths), **random_cache(case, room)}
    return inputs | {"indices": indices}


def encoded(q: torch.Tensor) -> torch.Tensor:
    butterfly = q.new_tensor([[1, 1], [1, -1]])
    hadamard = reduce(torch.kron, [butterfly] * int(math.log2(HEAD_DIM)))
    return fp8_blocks.quantised(q @ hadamard / math.sqrt(HEAD_DIM))


def keys_by_sequence(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[torch.Tensor]:
    codes, scales = (part.flatten(0, 1) for part in codes_and_scales(tensors["index_cache"]))
    return [fp8_blocks.decoded(codes[slots], scales[slots], dtype) for slots in slots_by_sequence(case, tensors)]


def scorer(case: Case, tensors: Tensors, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """Gives [new tokens, longest sequence], with minus infinity where hidden. Both sides are decoded beforehand."""
    queries = rows_by_sequence(case, encoded(tensors["q"].to(dtype)))
    weights = rows_by_sequence(case, tensors["weights"].to(dtype))
    sequences = list(zip(case.batch, queries, weights, keys_by_sequence(case, tensors, dtype), strict=True))
    room = Room.of(case)

    def call() -> torch.Tensor:
        scores = queries[0].new_full((room.tokens, room.kv_len), -math.inf)
        for rows, (lengths, q, weight, keys) in zip(rows_by_sequence(case, scores), sequences, strict=True):
            rows[:, : lengths.kv] = (weight[:, None] @ (q @ keys.T).relu_()).squeeze(1)
            rows.masked_fill_(hidden_positions(lengths, room.kv_len, scores.device), -math.inf)
        return scores

    return call


def unfused(case: Case, tensors: Tensors, dtype: torch.dtype) -> Callable[[], Tensors]:
    scores = scorer(case, tensors, dtype)
    return lambda: {"indices": best_positions(scores(), case.spec["topk"])}


def reference(case: Case, tensors: Tensors) -> Tensors:
    return with_padding(unfused(case, tensors, torch.float64)(), tensors)


def rivals(case: Case, tensors: Tensors) -> dict[str, Callable[[], Tensors]]:
    return {"unfused": unfused(case, tensors, torch.float32)}


def useful_work(case: Case) -> tuple[int, int]:
    """The flops of the scores, and the bytes of each tensor moved once. A row within topk positions needs no score."""
    heads, topk = case.spec["num_heads"], case.spec["topk"]
    query_bytes = heads * (HEAD_DIM * dtype_of(case.spec).itemsize + torch.float32.itemsize)
    scored_rows = [visible for q, kv in case.batch for visible in range(kv - q + 1, kv + 1) if visible > topk]
    key_bytes = sum(kv for q, kv in case.batch if q > 0 and kv > topk) * TOKEN_BYTES
    index_bytes = Room.of(case).tokens * topk * torch.int32.itemsize
    return 2 * sum(scored_rows) * heads * HEAD_DIM, key_bytes + len(scored_rows) * query_bytes + index_bytes
