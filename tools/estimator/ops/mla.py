"""MLA, dense or sparse. Sequences share no pages, and a token lists scattered positions in no order."""

import functools
import random
from collections import Counter
from collections.abc import Iterator

from estimator.schedules import Heads, ceil_div
from estimator.work import Call, Lengths, TracedModel, Useful, int32s, query_offsets


def heads_of(call: Call) -> Heads:
    """There is one KV head, whose keys are its values too."""
    spec, cache = call.spec, call.tensors["kv_cache"]
    token_bytes = cache["bytes"] // max(cache["sizes"][0] * spec["page_size"], 1)
    return Heads(1, spec["num_heads"], spec["kv_lora_rank"] + spec["rope_dim"], spec["kv_lora_rank"], token_bytes)


def visible_keys(lengths: Lengths) -> Iterator[int]:
    """Of each token."""
    return (max(count, 0) for count in range(lengths.kv - lengths.q + 1, lengths.kv + 1))


def block_table(call: Call) -> bytes:
    width, first, rows = call.tensors["block_table"]["sizes"][1], 0, []
    for _, kv in call.batch:
        pages = ceil_div(kv, call.spec["page_size"])
        rows.append(int32s(range(first, first + pages)).ljust(4 * width, b"\0"))
        first += pages
    return b"".join(rows)


def indices(call: Call) -> bytes:
    topk = call.spec["topk"]
    in_order = int32s(range(topk))

    @functools.cache
    def spread(keys: int) -> bytes:
        return int32s(random.Random(0).sample(range(keys), topk))

    # Tokens share lists, since it would take longer to make one for each than to trace them.
    return b"".join(
        in_order[: 4 * keys].ljust(4 * topk, b"\xff") if keys < topk else spread(keys - keys % topk)
        for lengths in call.batch
        for keys in visible_keys(lengths)
    )


def metadata(call: Call) -> dict[str, bytes]:
    return {
        "cu_seqlens_q": query_offsets(call.batch),
        "seq_lens": int32s(kv for _, kv in call.batch),
        "block_table": block_table(call),
        "indices": indices(call) if call.spec.get("topk") else b"",
    }


def listed_keys(lengths: Lengths, topk: int) -> tuple[int, float]:
    """How many entries a sequence's lists have, and how many distinct keys they can be expected to name."""
    unlisted = (1 - min(topk / max(lengths.kv, 1), 1)) ** lengths.q
    return sum(min(keys, topk) for keys in visible_keys(lengths)), lengths.kv * (1 - unlisted)


def dram_bytes(call: Call, l2_bytes: int) -> dict[str, float]:
    """Blocks that share dense keys read them in step. A key that is listed again is found only if L2 has kept it."""
    token_bytes, keys = heads_of(call).key_bytes, 0.0
    for lengths, count in Counter(call.batch).items():
        if topk := call.spec.get("topk"):
            entries, distinct = listed_keys(lengths, topk)
            kept = min(l2_bytes / max(distinct * token_bytes, 1), 1)
            keys += count * (distinct + (entries - distinct) * (1 - kept))
        elif lengths.q:
            keys += count * lengths.kv
    return {"kv_cache": keys * token_bytes}


def useful(call: Call) -> Useful:
    heads, topk = heads_of(call), call.spec.get("topk")
    if not topk:
        return heads.useful(call.batch)
    listed = [listed_keys(lengths, topk) for lengths in call.batch]
    row_values = heads.group * (heads.head_dim + heads.value_dim)
    token_bytes = sum(q for q, _ in call.batch) * (2 * row_values + 4 * topk)
    key_bytes = round(sum(distinct for _, distinct in listed) * heads.key_bytes)
    return Useful(2 * row_values * sum(entries for entries, _ in listed), token_bytes + key_bytes)


MODEL = TracedModel(metadata, dram_bytes, useful)
