"""Calls whose shapes pass, but which do not fit the layer and step whose tensors they take."""

import numpy as np
import pytest
from small_attention import APPEND, HEADS, KV_HEADS, PAGE, PAGED, SIZE, TOLERANCE, causal_attention, heads

import kernelgen

KDA = {"op": "kda", "dtype": "fp16", "num_heads": 1, "head_dim": 32, "state_layout": "vk", "gate": "given"}
INDEX = {"op": "dsa_index", "dtype": "fp16", "num_heads": 2, "topk": 4, "page_size": PAGE}
LAYERS = [PAGED, PAGED, PAGED | {"sliding_window": 8}, KDA, INDEX]
FULL, SECOND_FULL, WINDOW, RECURRENT, INDEXED = range(5)
TOKENS = 5
Q, K, V = heads(TOKENS, HEADS, 0), heads(TOKENS, KV_HEADS, 1), heads(TOKENS, KV_HEADS, 2)


def open_cache(pool=None, **options):
    pool = pool or kernelgen.KvPool([kernelgen.load(spec) for spec in LAYERS], "cpu", budget_bytes=8 << 20)
    cache = kernelgen.KvCache(pool, max_sequences=4, max_length=64, max_step_tokens=32)
    cache.begin({cache.add(): TOKENS}, **options)
    return cache


def append(cache, layer=FULL, **changes):
    kernelgen.load(APPEND)(**{"k": K, "v": V} | cache.tensors(layer, "slot_mapping", "k_cache", "v_cache") | changes)


def attend(cache, layer=FULL, window=None, **changes):
    tensors = cache.tensors(layer, "cu_seqlens_q", "k_cache", "v_cache", "block_table", "seq_lens")
    return kernelgen.load(PAGED | {"sliding_window": window})(**{"q": Q} | tensors | changes)["out"]


def recurrent_inputs(rows):
    x = np.zeros((rows, 1, 32), np.float16)
    return {"q": x, "k": x, "v": x, "g": x.astype(np.float32), "beta": np.zeros((rows, 1), np.float16)}


def recur(cache, layout="vk", rows=TOKENS, **changes):
    tensors = cache.tensors(RECURRENT, "cu_seqlens", "state_indices", "has_state", "state")
    kernelgen.load(KDA | {"state_layout": layout})(**recurrent_inputs(rows) | tensors | changes)


def append_index(cache):
    plain = kernelgen.load({"op": "dsa_append", "dtype": "fp16", "page_size": PAGE, "hadamard": False})
    plain(k=np.zeros((TOKENS, 128), np.float16), **cache.tensors(INDEXED, "index_cache", "slot_mapping"))


def find_slots(cache):
    slots = kernelgen.load({"op": "dsa_slots", "page_size": 2 * PAGE})
    slots(indices=np.zeros((TOKENS, 4), np.int32), **cache.tensors(FULL, "cu_seqlens_q", "block_table"))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda cache: attend(cache, WINDOW), "block_table: .* window of 8, .* the operator has no sliding_window"),
        (lambda cache: attend(cache, WINDOW, 9), "the operator has a sliding_window of 9"),
        (lambda cache: attend(cache, q=Q[1:]), "q: has 4 rows, but the step has 5 tokens"),
        (lambda cache: attend(cache, q=heads(7, HEADS, 0)), "q: has 7 rows, .* padded_tokens=7"),
        (lambda cache: recur(cache, rows=4), "q: has 4 rows, but the step has 5 tokens"),
        (lambda cache: recur(cache, "kv"), "state: the operator's state_layout is not the one that layer 3 was"),
        (lambda cache: recur(cache, has_state=None), "has_state: is missing"),
        (append_index, "index_cache: the operator's hadamard"),
        (find_slots, "block_table: counts pages of 4 tokens, but the operator's page_size is 8"),
        (
            lambda cache: append(cache, **cache.tensors(WINDOW, "slot_mapping")),
            "k_cache: belongs to the full layers, but slot_mapping to the layers with a window of 8",
        ),
        (
            lambda cache: attend(cache, **cache.tensors(SECOND_FULL, "v_cache")),
            "v_cache: is given layer 1's v_cache, but must be layer 0's",
        ),
        (lambda cache: attend(cache, k_cache=cache.tensor(FULL, "v_cache")), "k_cache: is given layer 0's v_cache"),
        (
            lambda cache: append(cache, slot_mapping=cache.tensor(FULL, "positions")),
            "slot_mapping: is given the step's positions",
        ),
        (lambda cache: attend(cache, **open_cache().tensors(FULL, "k_cache")), "k_cache: belongs to another pool"),
        (
            lambda cache: attend(cache, **open_cache(cache.pool).tensors(FULL, "seq_lens")),
            "seq_lens: belongs to another cache than cu_seqlens_q does",
        ),
    ],
)
def test_a_misfit_is_refused(misuse, message):
    with pytest.raises(kernelgen.BadInputError, match=message):
        misuse(open_cache())


def assert_right(out):
    np.testing.assert_allclose(out[:TOKENS], causal_attention(Q, K, V), **TOLERANCE)


def test_an_operator_may_see_less_than_its_layer_keeps():
    cache = open_cache()
    for layer in (FULL, WINDOW):
        append(cache, layer)
        assert_right(attend(cache, layer, 7))


def test_rows_may_be_padded_as_far_as_the_step_is():
    cache = open_cache(padded_tokens=8)
    append(cache, k=np.resize(K, (8, KV_HEADS, SIZE)), v=np.resize(V, (8, KV_HEADS, SIZE)))
    for rows in (5, 6, 8):
        assert_right(attend(cache, q=np.resize(Q, (rows, HEADS, SIZE))))


def test_a_caller_may_bring_its_own_offsets_and_table():
    cache = open_cache()
    append(cache, WINDOW)
    own = {"cu_seqlens_q": np.int32([0, TOKENS]), "block_table": np.int32([[0, 1]])}
    assert_right(attend(cache, WINDOW, q=np.resize(Q, (9, HEADS, SIZE)), **own))


def test_described_layers_may_have_any_names():
    layer = kernelgen.KvLayer({"rows": ("fp16", [PAGE, KV_HEADS, SIZE])})
    cache = open_cache(kernelgen.KvPool([layer, layer], "cpu", budget_bytes=8 << 20, page_size=PAGE))
    caches = {"k_cache": cache.tensor(0, "rows"), "v_cache": cache.tensor(1, "rows")}
    kernelgen.load(APPEND)(k=K, v=V, **caches, **cache.tensors(0, "slot_mapping"))
    tables = cache.tensors(1, "cu_seqlens_q", "block_table", "seq_lens")
    assert_right(kernelgen.load(PAGED)(q=Q, **caches, **tables)["out"])


def test_a_tree_needs_an_operator_that_follows_it():
    pool = kernelgen.KvPool([kernelgen.load(PAGED)], "cpu", budget_bytes=8 << 20)
    cache = kernelgen.KvCache(pool, max_sequences=1, max_length=64, max_step_tokens=32, max_draft_tokens=TOKENS)
    cache.begin({cache.add(): [-1, 0, 0, 1, 2]})
    append(cache)
    with pytest.raises(kernelgen.BadInputError, match="tree_mask: is missing"):
        attend(cache)
    biased = kernelgen.load(PAGED | {"tree_mask": True, "score": "score + kv_pos - q_pos"})
    with pytest.raises(kernelgen.BadInputError, match="expressions read positions"):
        biased(q=Q, **cache.tensors(0, biased))


@pytest.mark.parametrize(
    ("drafts", "fields", "changes", "message"),
    [
        (False, {"checkpoint_tokens": 64}, {"write_indices": None}, "write_indices: is missing"),
        (False, {}, {}, "layers with a checkpoint_tokens of 64, but the operator's is 0"),
        (False, {"speculative": True}, {}, "draft_indices, but this is no step of drafts"),
        (True, {"checkpoint_tokens": 64}, {}, "a step of drafts needs a speculative operator"),
    ],
)
def test_a_recurrent_layer_must_write_the_states_that_the_step_expects(drafts, fields, changes, message):
    pool = kernelgen.KvPool([kernelgen.load(KDA | {"checkpoint_tokens": 64})], "cpu", budget_bytes=8 << 20)
    limits = {"max_sequences": 1, "max_length": 64, "max_step_tokens": 32, "max_draft_tokens": TOKENS}
    cache = kernelgen.KvCache(pool, write_indices=True, **limits)
    cache.begin({cache.add(): TOKENS}, drafts=drafts)
    kda = kernelgen.load(KDA | fields)
    with pytest.raises(kernelgen.BadInputError, match=message):
        kda(**recurrent_inputs(TOKENS) | cache.tensors(0, kda) | changes)


def test_a_shared_layer_reads_its_sources_keys_and_cannot_write_them():
    attention = kernelgen.load(PAGED)
    cache = open_cache(kernelgen.KvPool([attention, 0], "cpu", budget_bytes=8 << 20))
    writer = kernelgen.load(APPEND)
    writer(k=K, v=V, **cache.tensors(0, writer))
    assert_right(attention(q=Q, **cache.tensors(1, attention))["out"])
    with pytest.raises(kernelgen.BadInputError, match="slot_mapping"):
        writer(k=K, v=V, **cache.tensors(1, writer))
