"""The pool and the sequence cache, with NumPy alone."""

import gc

import numpy as np
import pytest
from small_attention import APPEND, HEADS, KV_HEADS, PAGE, PAGED, SIZE, TOLERANCE, causal_attention, heads, run_python

import kernelgen

attention = kernelgen.load(PAGED)
append = kernelgen.load(APPEND)
BUDGET = 8 << 20


def new_cache(layers=(attention,)):
    pool = kernelgen.KvPool(layers, "cpu", budget_bytes=BUDGET)
    return kernelgen.KvCache(pool, max_sequences=4, max_length=64, max_step_tokens=32)


def attend(cache, q, k, v):
    append(k=k, v=v, **cache.tensors(0, "slot_mapping", "k_cache", "v_cache"))
    return attention(q=q, **cache.tensors(0, "cu_seqlens_q", "k_cache", "v_cache", "block_table", "seq_lens"))["out"]


def test_forks_decode_from_a_shared_prompt():
    cache = new_cache()
    q, k, v = heads(8, HEADS, 0), heads(8, KV_HEADS, 1), heads(8, KV_HEADS, 2)
    parent = cache.add()
    with cache.step({parent: 6}):
        np.testing.assert_allclose(
            attend(cache, q[:6], k[:6], v[:6]), causal_attention(q[:6], k[:6], v[:6]), **TOLERANCE
        )
    child = cache.fork(parent)
    assert cache.pool.usage().shared_pages == 2
    with cache.step([(parent, 1), (child, 1)]):
        out = attend(cache, q[6:], k[6:], v[6:])
    for branch in (0, 1):
        seen = [*range(6), 6 + branch]
        np.testing.assert_allclose(out[branch], causal_attention(q[seen], k[seen], v[seen])[-1], **TOLERANCE)
    assert (cache.length(parent), cache.length(child)) == (7, 7)

    cache.rewind(child, 2)
    cache.remove(parent)
    assert cache.pool.usage(cache.pool.group(0)).used_pages == 1
    cache.clear()
    assert cache.pool.usage().used_pages == 0


def test_a_step_that_raises_is_abandoned():
    cache = new_cache()
    sequence = cache.add()
    with pytest.raises(KeyError), cache.step({sequence: 9}):
        raise KeyError
    assert (cache.length(sequence), cache.pool.usage().used_pages) == (0, 0)


def test_a_steps_tensors_are_refused_outside_it():
    cache = new_cache()
    inputs = heads(2, HEADS, 0), heads(2, KV_HEADS, 1), heads(2, KV_HEADS, 2)
    for close in (cache.commit, cache.abandon, cache.commit):
        with pytest.raises(kernelgen.BadInputError, match=r"^slot_mapping: belongs to a step .* none is open"):
            attend(cache, *inputs)
        cache.begin({cache.add(): 2})
        np.testing.assert_allclose(attend(cache, *inputs), causal_attention(*inputs), **TOLERANCE)
        close()


def test_a_forked_child_cannot_change_its_parents_pools():
    run_python("""
        import gc, os, numpy as np, pytest, kernelgen
        from kv_test import append, new_cache

        def filled(value):
            cache, rows = new_cache(), np.full((1, 2, 32), value, np.float16)
            cache.begin({cache.add(): 1})
            append(k=rows, v=rows, **cache.tensors(0, "slot_mapping", "k_cache", "v_cache"))
            return cache

        def held(cache):
            return set(np.from_dlpack(cache.tensor(0, "k_cache"))[0, 0].flat)

        early = filled(1)
        signal, send = os.pipe()
        if os.fork() == 0:
            os.read(signal, 1)
            rows = np.zeros((1, 2, 32), np.float16)
            with pytest.raises(kernelgen.BadInputError, match="k_cache: belongs to the process"):
                append(k=rows, v=rows, slot_mapping=np.int32([0]), **early.pool.tensors(0))
            with pytest.raises(kernelgen.BadInputError, match="the cache: belongs to the process"):
                early.commit()
            np.from_dlpack(early.tensor(0, "k_cache"))[:] = 4
            assert held(filled(3)) == {3}
            del early
            gc.collect()
        else:
            late = filled(2)
            os.write(send, b"!")
            assert os.wait()[1] == 0
            assert (held(early), held(late)) == ({1}, {2})
    """)


def test_a_steps_tensors_follow_its_sizes_and_outlive_the_cache():
    cache = new_cache()
    positions = cache.tensor(0, "positions")
    cache.begin({cache.add(): 3, cache.add(): 2}, padded_tokens=6)
    assert (positions.shape, positions.dtype, positions.device) == ((6,), "int32", "cpu")
    view = np.from_dlpack(positions)
    del cache, positions
    gc.collect()
    assert view.tolist() == [0, 1, 2, 0, 1, 0]


def test_no_use_of_a_whole_view_kills_the_process():
    run_python("""
        import pickle, threading, numpy as np, kernelgen

        def pool_and_view(budget_bytes):
            layer = kernelgen.KvLayer({"x": ("uint8", [1 << 20])}, recurrent=True)
            pool = kernelgen.KvPool([layer], "cpu", budget_bytes=budget_bytes)
            return pool, np.from_dlpack(pool.tensor(0, "x"))

        _, view = pool_and_view(32 << 20)
        del _
        view[:] = 1
        assert view.sum() == view.size and "1" in repr(view) and len(pickle.dumps(view)) > view.size

        pool, view = pool_and_view(32 << 20)
        stop = threading.Event()
        reader = threading.Thread(target=lambda: [view[:, ::4096].max() for _ in iter(stop.is_set, True)])
        reader.start()
        for _ in range(10):
            pool.release(0, pool.allocate(0, 20))
            pool.trim()
        stop.set()
        reader.join()

        large = [pool_and_view(60 << 30)[1] for _ in range(10)]
        assert all(view[-1, -1] == 0 for view in large)
        assert len(open("/proc/self/maps").readlines()) < 3000
    """)


def test_a_full_device_makes_python_free_what_is_idle():
    """The simulated device's memory is a file that only grows, so a limit on its size fills the device."""
    run_python("""
        import resource, sys, types, pytest, kernelgen
        from kv_test import new_cache

        idle, pool = new_cache().pool, new_cache().pool
        idle.release(0, idle.allocate(0, 5000))
        limits, emptied = resource.getrlimit(resource.RLIMIT_FSIZE), []
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
        cuda = types.SimpleNamespace(empty_cache=lambda: emptied.append(True))
        sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
        with pytest.raises(kernelgen.OutOfMemoryError, match="budget"):
            pool.allocate(0, 10**6)
        assert not emptied
        with pytest.raises(kernelgen.OutOfMemoryError, match="the device ran out of memory"):
            pool.allocate(0, 5000)
        assert emptied and idle.usage().mapped_bytes == 2 << 20

        cuda.empty_cache = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert len(pool.allocate(0, 5000)) == 5000
    """)


def test_a_pool_serves_an_engines_own_allocator():
    pool = kernelgen.KvPool([attention], "cpu", budget_bytes=BUDGET)
    first, second = pool.allocate(0, 2)
    k, v = heads(1, KV_HEADS, 1), heads(1, KV_HEADS, 2)
    written = append(k=k, v=v, slot_mapping=np.int32([first * PAGE + 1]), **pool.tensors(0, "k_cache", "v_cache"))
    assert written["k_cache"] is pool.tensor(0, "k_cache")
    pool.copy(0, [first], [second])
    np.testing.assert_array_equal(np.from_dlpack(pool.tensor(0, "v_cache"))[second, 1], v[0])
    pool.share(0, [first])
    pool.release(0, [first, second])
    assert pool.usage().used_pages == 1


def test_layers_may_be_described_or_have_an_indexer():
    latent = kernelgen.load({"op": "mla", "num_heads": 16, "page_size": 64, "scale": 0.1, "topk": 64})
    index = kernelgen.load({"op": "dsa_index", "num_heads": 64, "topk": 64, "page_size": 64})
    state = kernelgen.KvLayer({"state": (np.float32, [2, SIZE])}, recurrent=True)
    pool = kernelgen.KvPool([(latent, index), state], "cpu", budget_bytes=BUDGET)
    assert pool.page_size == 64
    assert pool.tensor(0, "index_cache").shape[1:] == (64 * 132,)
    assert pool.tensor(1, "state").shape[1:] == (2, SIZE)
    assert pool.group(0) != pool.group(1)


def test_a_full_pool_raises_and_changes_nothing():
    pool = kernelgen.KvPool([attention], "cpu", budget_bytes=float(BUDGET))
    with pytest.raises(kernelgen.OutOfMemoryError, match="budget of 8388608 bytes"):
        pool.allocate(0, 10**6)
    assert pool.usage().used_pages == 0


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda cache: cache.tensor(1, "k_cache"), "there is no layer 1"),
        (lambda cache: cache.tensor(0, "keys"), 'no tensor "keys"; it has k_cache'),
        (lambda cache: cache.fork(5), "unknown sequence 5"),
        (lambda cache: cache.begin({cache.add(): 65}), "max_"),
        (lambda cache: cache.commit(), "step"),
        (lambda cache: cache.begin([0]), r"the step is \[0\]"),
        (lambda _: kernelgen.KvPool([attention], "cpu", budget_bytes="1G"), "budget_bytes is '1G'"),
        (lambda cache: cache.pool.release(0, [3]), "page 3 is not allocated"),
        (lambda cache: cache.begin({cache.add(): 1}) or cache.pool.release(0, [0]), "belongs to a sequence cache"),
        (lambda cache: cache.pool.allocate(0, -1), "-1"),
        (lambda cache: cache.pool.allocate(2, 1), "group"),
        (lambda cache: cache.pool.copy(0, [0], []), "1 source pages, but 0"),
        (lambda _: new_cache([PAGED]), r"layers\[0\]: is of type dict"),
        (lambda _: new_cache([]), "layer"),
        (lambda _: new_cache([kernelgen.KvLayer({"keys": ("fp16", [4])})]), "page_size is missing"),
        (lambda _: new_cache([attention, kernelgen.KvLayer({"keys": ("half", [4])})]), 'the dtype is "half"'),
    ],
)
def test_misuse_is_named(misuse, message):
    with pytest.raises(kernelgen.BadInputError, match=message):
        misuse(new_cache())
