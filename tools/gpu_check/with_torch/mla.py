"""MLA's tensors and its reference, which in fp32 is also its rival."""

import math
from collections.abc import Callable

import torch

from gpu_check.cases import Case, Lengths, Room, Spec
from gpu_check.with_torch import attention, fp8_blocks
from gpu_check.with_torch.compare import Measure, relative_error
from gpu_check.with_torch.library import Tensors
from gpu_check.with_torch.pages import shuffled_pages, slots_by_sequence
from gpu_check.with_torch.selection import NONE, best_positions, hidden_positions
from gpu_check.with_torch.tensors import dtype_of, offsets, random_rows, rows_by_sequence, with_padding

# The defaults of kv_lora_rank and rope_dim, which every case keeps.
RANK = 512
ROPE_DIM = 64
KEY_DIM = RANK + ROPE_DIM

BLOCKS = RANK // fp8_blocks.BLOCK_VALUES
FP8_PART_BYTES = (RANK, BLOCKS * torch.float32.itemsize, ROPE_DIM * torch.bfloat16.itemsize)
# Logits spread this widely favour a few keys, so a kernel that mixes keys up is caught.
LOGIT_DEVIATION = 2


def tolerances(spec: Spec) -> dict[str, float]:
    return attention.tolerances(spec)


def error_measure(_case: Case, _tensors: Tensors) -> Measure:
    return relative_error


def is_fp8(spec: Spec) -> bool:
    return bool(spec.get("kv_dtype") == "fp8_block")


def random_tokens(spec: Spec, count: int) -> torch.Tensor:
    """As the cache holds them."""
    if not is_fp8(spec):
        return torch.randn(count, KEY_DIM, dtype=dtype_of(spec))
    rotated = torch.randn(count, ROPE_DIM, dtype=torch.bfloat16).view(torch.uint8)
    return torch.cat([fp8_blocks.random_codes(count, BLOCKS), fp8_blocks.random_scales(count, BLOCKS), rotated], dim=1)


def keys_in(spec: Spec, tokens: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not is_fp8(spec):
        return tokens.to(dtype)
    codes, scales, rotated = tokens.split(FP8_PART_BYTES, dim=1)
    keys = torch.cat([fp8_blocks.decoded(codes, scales, torch.float32), rotated.view(torch.bfloat16).float()], dim=1)
    # MLA multiplies in the spec's dtype, so the keys that it is given are these, rounded.
    return keys.to(dtype_of(spec)).to(dtype)


def random_cache(case: Case, room: Room) -> Tensors:
    """Unused slots hold NaN."""
    table, seq_lens, slots = shuffled_pages(case, room)
    tokens = random_tokens(case.spec, len(slots))
    poison = fp8_blocks.NAN_BYTE if is_fp8(case.spec) else math.nan
    cache = tokens.new_full((table.numel(), case.spec["page_size"], tokens.shape[1]), poison)
    cache.flatten(0, 1)[slots] = tokens
    return {"kv_cache": cache, "block_table": table, "seq_lens": seq_lens}


def random_indices(case: Case, room: Room) -> torch.Tensor:
    """What an indexer with random scores would select."""
    scores = torch.rand(room.tokens, room.kv_len)
    for rows, lengths in zip(rows_by_sequence(case, scores), case.batch, strict=True):
        rows.masked_fill_(hidden_positions(lengths, room.kv_len, scores.device), -math.inf)
    return best_positions(scores, case.spec["topk"])


def random_tensors(case: Case, room: Room) -> Tensors:
    lengths = [q for q, _ in case.batch]
    q = random_rows(case.spec, (case.spec["num_heads"], KEY_DIM), sum(lengths), room.tokens)
    q *= LOGIT_DEVIATION / (case.spec["scale"] * math.sqrt(KEY_DIM))
    sparse = {"indices": random_indices(case, room)} if "topk" in case.spec else {}
    outputs = {"out": q.new_full((*q.shape[:2], RANK), math.nan), "lse": torch.full(q.shape[:2], math.nan)}
    return {"q": q, "cu_seqlens_q": offsets(lengths), **random_cache(case, room), **sparse, **outputs}


def attend(spec: Spec, q: torch.Tensor, keys: torch.Tensor, indices: torch.Tensor | None) -> Tensors:
    if indices is None:
        hidden = hidden_positions(Lengths(len(q), len(keys)), len(keys), q.device)
    else:
        hidden, keys = indices == NONE, keys[indices.long()]
    logits = (spec["scale"] * q @ keys.mT).masked_fill_(hidden[:, None], -math.inf)
    return {"out": logits.softmax(-1) @ keys[..., :RANK], "lse": logits.logsumexp(-1)}


def unfused(case: Case, tensors: Tensors, dtype: torch.dtype) -> Callable[[], Tensors]:
    """MLA from PyTorch's elementary operations, on each sequence's keys gathered and decoded beforehand."""
    tokens = tensors["kv_cache"].flatten(0, 1)
    keys = [keys_in(case.spec, tokens[slots], dtype) for slots in slots_by_sequence(case, tensors)]
    indices = rows_by_sequence(case, tensors["indices"]) if "topk" in case.spec else [None] * len(keys)
    sequences = list(zip(rows_by_sequence(case, tensors["q"].to(dtype)), keys, indices, strict=True))

    def call() -> Tensors:
        results = [attend(case.spec, *sequence) for sequence in sequences]
        return {name: torch.cat([result[name] for result in results]) for name in ("out", "lse")}

    return call


def reference(case: Case, tensors: Tensors) -> Tensors:
    return with_padding(unfused(case, tensors, torch.float64)(), tensors)


def rivals(case: Case, tensors: Tensors) -> dict[str, Callable[[], Tensors]]:
    return {"unfused": unfused(case, tensors, torch.float32)}


def useful_work(case: Case) -> tuple[int, int]:
    """The flops of the visible pairs, and the bytes of q, out, indices and the keys that can be seen, moved once."""
    spec = case.spec
    row_values = spec["num_heads"] * (KEY_DIM + RANK)
    row_bytes = row_values * dtype_of(spec).itemsize + spec.get("topk", 0) * torch.int32.itemsize
    token_bytes = sum(FP8_PART_BYTES) if is_fp8(spec) else KEY_DIM * dtype_of(spec).itemsize
    flops = moved_bytes = 0
    for q, kv in case.batch:
        pairs = sum(min(kv - later, spec.get("topk", kv)) for later in range(q))
        flops += 2 * pairs * row_values
        moved_bytes += q * row_bytes + min(pairs, kv) * token_bytes
    return flops, moved_bytes
