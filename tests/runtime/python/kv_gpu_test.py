"""What only a GPU can show of the pool: its mappings, streams, captures and PyTorch's allocator."""

import ctypes
import gc
import io
import threading
import time

import numpy as np
import pytest
from small_attention import APPEND, HEADS, KV_HEADS, PAGED, TOLERANCE, causal_attention, heads

import kernelgen

try:
    attention, append = kernelgen.load(PAGED), kernelgen.load(APPEND)
    attention.prepare("cuda:0")
    append.prepare("cuda:0")
except kernelgen.UnavailableError:
    pytest.skip("there is no usable GPU", allow_module_level=True)

import torch

MIB, GIB = 1 << 20, 1 << 30
DELAY = 5 * 10**8  # in cycles: about a quarter of a second
Q, K, V = heads(8, HEADS, 0), heads(8, KV_HEADS, 1), heads(8, KV_HEADS, 2)
q, k, v = (torch.from_numpy(array).cuda() for array in (Q, K, V))


@pytest.fixture(autouse=True)
def quiet_gpu():
    """Whatever waits in a test is then its own doing."""
    gc.collect()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()


def new_cache(budget_bytes=64 * MIB):
    pool = kernelgen.KvPool([attention], "cuda", budget_bytes=budget_bytes)
    return kernelgen.KvCache(pool, max_sequences=4, max_length=64, max_step_tokens=32)


def byte_pool(budget_bytes):
    """Two groups, with pages of 2 MiB."""
    layers = [kernelgen.KvLayer({"x": ("uint8", [2 * MIB])}, recurrent=recurrent) for recurrent in (False, True)]
    return kernelgen.KvPool(layers, "cuda", budget_bytes=budget_bytes, page_size=1)


def view_of(pool, layer=0):
    return torch.from_dlpack(pool.tensor(layer, "x"))


def store(cache, rows):
    append(k=k[rows], v=v[rows], **cache.tensors(0, "slot_mapping", "k_cache", "v_cache"))


def attend(cache, queries):
    tables = cache.tensors(0, "cu_seqlens_q", "k_cache", "v_cache", "block_table", "seq_lens")
    return attention(q=queries, **tables)["out"]


def warm_cache():
    """Its next steps neither load a kernel nor allocate."""
    cache = new_cache()
    for _ in range(4):
        with cache.step({cache.add(): 8}):
            store(cache, slice(8))
            attend(cache, q)
        cache.clear()
    torch.from_dlpack(cache.tensor(0, "v_cache")).zero_()
    torch.cuda.synchronize()
    return cache


def assert_right(out):
    torch.cuda.synchronize()
    np.testing.assert_allclose(out.cpu(), causal_attention(Q, K, V)[-len(out) :], **TOLERANCE)


def free_bytes():
    return torch.cuda.mem_get_info()[0]


@pytest.mark.whole_gpu
def test_a_large_pool_starts_small(capsys):
    layer = kernelgen.load({"op": "attention", "num_heads": 64, "num_kv_heads": 8, "head_dim": 128, "page_size": 16})
    free, times = free_bytes(), [time.perf_counter()]
    pool = kernelgen.KvPool([layer] * 80, "cuda", budget_bytes=60 * GIB)
    times.append(time.perf_counter())
    taken = free - free_bytes()
    for _ in range(1000):
        pool.allocate(0, 1)
    times.append(time.perf_counter())
    growths = pool.usage().growths
    del pool
    times.append(time.perf_counter())
    created, grown, freed = np.diff(times) * 1e3
    with capsys.disabled():
        print(f"\n80 layers, 60 GiB: created in {created:.0f} ms with {taken // MIB} MiB, freed in {freed:.0f} ms")
        print(f"5,000 MiB page by page: {growths} growths in {grown:.0f} ms")
    assert taken < 256 * MIB
    assert free - free_bytes() < 16 * MIB


def test_a_whole_view_can_be_printed_saved_summed_and_filled():
    pool = byte_pool(128 * MIB)
    view = view_of(pool)
    view.fill_(1)
    assert "tensor" in repr(view)
    assert view.sum() == view.numel()
    torch.save(view[0], io.BytesIO())
    pool.release(0, pool.allocate(0, 20))
    pool.trim()
    assert view.fill_(2)[:, ::4096].min() == 2


def test_a_view_of_a_large_budget_is_backed_to_its_end():
    assert view_of(byte_pool(60 * GIB))[:, ::65536].fill_(1).min() == 1


def test_growing_and_trimming_wait_for_a_view_that_another_stream_reads():
    pool, side = byte_pool(4 * GIB), torch.cuda.Stream()
    view = view_of(pool).fill_(1)
    view.amax()
    torch.cuda.synchronize()
    for change in (lambda: pool.release(0, pool.allocate(0, 100)), pool.trim):
        with torch.cuda.stream(side):
            for _ in range(50):
                view.amax()
        change()
        assert side.query()


def test_a_view_outlives_its_pool():
    view = view_of(byte_pool(64 * MIB))
    view[0] = 7
    gc.collect()
    assert view[0].min() == 7


def test_a_graph_replays_after_the_pool_grew_and_gave_memory_back():
    cache, graph = new_cache(), torch.cuda.CUDAGraph()
    with cache.step({}, padded_tokens=8, padded_sequences=1), torch.cuda.graph(graph):
        store(cache, slice(8))
        out = attend(cache, q)
    low = cache.pool.allocate(0, 20000)
    sequence = cache.add()
    with cache.step({sequence: 8}):
        cache.pool.release(0, low)
        cache.pool.trim()
        graph.replay()
    assert cache.pool.usage().mapped_bytes == 4 * MIB
    assert_right(out)


def test_idle_slabs_below_a_used_page_go_to_another_group():
    pool = byte_pool(64 * MIB)
    *low, high = pool.allocate(0, 31)
    view_of(pool)[high] = 7
    pool.release(0, low)
    states = pool.allocate(1, 30)
    view_of(pool, 1)[states] = 9
    assert view_of(pool)[high].eq(7).all()


def test_a_step_on_a_second_stream_sees_the_first_ones_keys():
    cache, first, second = warm_cache(), torch.cuda.Stream(), torch.cuda.Stream()
    sequence = cache.add()
    with torch.cuda.stream(first), cache.step({sequence: 7}):
        torch.cuda._sleep(DELAY)
        store(cache, slice(7))
    with torch.cuda.stream(second), cache.step({sequence: 1}):
        assert first.query()
        store(cache, slice(7, 8))
        assert_right(attend(cache, q[7:]))


def test_a_call_on_a_second_stream_follows_its_steps_upload():
    cache = warm_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        cache.pool.use_stream()
        torch.cuda._sleep(DELAY)
        cache.begin({cache.add(): 8})
    store(cache, slice(8))
    assert_right(attend(cache, q))


def test_a_view_taken_on_a_second_stream_follows_its_steps_upload():
    cache = warm_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        cache.pool.use_stream()
        torch.cuda._sleep(DELAY)
        cache.begin({cache.add(): 5})
    assert torch.from_dlpack(cache.tensor(0, "seq_lens")).tolist() == [5]


def test_steps_on_one_stream_run_ahead_of_the_gpu():
    pool = kernelgen.KvPool([attention], "cuda", budget_bytes=GIB)
    pool.release(0, pool.allocate(0, 1 << 16))
    cache = kernelgen.KvCache(pool, max_sequences=1, max_length=1 << 18, max_step_tokens=1 << 18)
    for delay in (1, 4 * DELAY):
        torch.cuda.synchronize()
        torch.cuda._sleep(delay)
        slept = torch.cuda.current_stream().record_event()
        for _ in range(4):
            with cache.step({cache.add(): 1 << 18}):  # an upload of more than 2 MiB
                torch.from_dlpack(cache.tensor(0, "positions"))
            cache.clear()
    assert not slept.query()


def test_freeing_waits_for_queued_work():
    cache, side = warm_cache(), torch.cuda.Stream()
    with torch.cuda.stream(side), cache.step({cache.add(): 8}):
        torch.cuda._sleep(DELAY)
        store(cache, slice(8))
        out = attend(cache, q)
    del cache
    assert side.query()
    assert_right(out)


def free_in_a_thread(holder):
    thread = threading.Thread(target=holder.clear)
    thread.start()
    thread.join()


@pytest.mark.parametrize("free", [list.clear, free_in_a_thread])
def test_a_capture_survives_a_pool_that_is_freed_in_it(free):
    holder, graph, total = [warm_cache()], torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph):
        total += 1
        free(holder)
        total += 1
    graph.replay()
    assert total == 2


@pytest.mark.whole_gpu
def test_freeing_is_put_off_during_a_capture():
    holder, total = [byte_pool(2 * GIB)], torch.zeros(1, device="cuda")
    holder[0].allocate(0, 512)
    torch.cuda.empty_cache()
    free = free_bytes()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        total += 1
        holder.clear()
    assert free_bytes() - free < GIB // 2
    byte_pool(64 * MIB)
    assert free_bytes() - free > GIB // 2


def test_a_destroyed_stream_is_not_touched_again():
    driver, pool, handle = ctypes.CDLL("libcuda.so.1"), byte_pool(64 * MIB), ctypes.c_void_p()
    view = view_of(pool).fill_(0)
    assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        (first,) = pool.allocate(0, 1)
        torch.cuda._sleep(DELAY)
        view[first].fill_(7)
    assert driver.cuStreamDestroy_v2(handle) == 0
    pool.use_stream()
    assert view[first].min() == 7


@pytest.mark.whole_gpu
@pytest.mark.parametrize("idle", ["pytorch", "this pool", "another pool"])
def test_a_full_gpu_gives_up_idle_memory_first(idle):
    pool, other = byte_pool(8 * GIB), byte_pool(8 * GIB)
    torch.cuda.empty_cache()
    ballast = torch.empty(free_bytes() - 3 * GIB, dtype=torch.uint8, device="cuda")
    if idle == "pytorch":
        torch.empty(2 * GIB, dtype=torch.uint8, device="cuda")
    else:
        holder = pool if idle == "this pool" else other
        holder.release(1, holder.allocate(1, 1024))
    pages = pool.allocate(0, 1024)
    assert view_of(pool)[pages[-1]].fill_(7).min() == 7
    with pytest.raises(kernelgen.OutOfMemoryError, match="the device ran out of memory"):
        pool.allocate(0, 1024)
    assert pool.usage().used_pages == 1024
    del ballast
    torch.cuda.empty_cache()


def test_a_save_to_pinned_memory_does_not_wait_and_a_restore_waits_for_it():
    cache = new_cache()
    with cache.step({cache.add(): 8}):
        append(k=k, v=v, **cache.tensors(0, append))
    expected = cache.save(0)
    pinned = torch.zeros(len(expected), dtype=torch.uint8, pin_memory=True)
    torch.cuda._sleep(DELAY)
    saved = cache.save(0, pinned, non_blocking=True)
    cache.remove(0)
    assert not torch.cuda.current_stream().query()
    assert cache.save(cache.restore(saved, non_blocking=True)) == expected
