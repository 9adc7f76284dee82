"""The format of a saved sequence, and the memory that Python saves to and restores from."""

import mmap

import numpy as np
import pytest
import torch

import kernelgen

LAYERS = [
    kernelgen.KvLayer({"rows": ("uint8", [2, 3])}),
    kernelgen.KvLayer({"rows": ("fp16", [2])}, window=2),
    kernelgen.KvLayer({"state": ("uint8", [5])}, recurrent=True),
    0,
]

# What format 1 makes of filled_cache(). Later versions must still restore it.
FORMAT_1 = bytes.fromhex("""
4b474b5653415645 0100000000000000 4801000000000000 c600000000000000 97bd90502d8ac8fd 0200000000000000 0400000000000000
1700000000000000 66756c6c3b20726f 77732075696e7438 205b322c20335d17 0000000000000077 696e646f7720323b 20726f7773206670
3136205b325d1a00 0000000000007265 63757272656e743b 2073746174652075 696e7438205b355d 0d00000000000000 7265616473206c61
7965722030030000 0000000000000000 0000000000010000 0000000000000000 0000000000010000 0000000000731000 0000000000000700
0000080000000900 00000a0000000000 0000000000000000 0000000000000000 0102030405060000 0000000000000000 0708090000000000
0000000000000000 0042000000000000 0000000000000000 eeeeeeeeee000000 0000000000000000 75179de702652519
""")


def new_cache(layers=LAYERS, page_size=2):
    pool = kernelgen.KvPool(layers, "cpu", budget_bytes=6 << 20, page_size=page_size)
    return kernelgen.KvCache(pool, max_sequences=8, max_length=64, max_step_tokens=16)


def filled_cache():
    cache = new_cache()
    with cache.step({cache.add([7, 8, 9, 10], salt="s"): 3}):
        np.from_dlpack(cache.tensor(0, "rows"))[:2] = np.arange(1, 13).reshape(2, 2, 3)
        np.from_dlpack(cache.tensor(1, "rows"))[:2] = [[1, 2], [3, 4]]
        np.from_dlpack(cache.tensor(2, "state"))[0] = 0xEE
    return cache


def test_format_1_stays():
    assert filled_cache().save(0) == FORMAT_1
    cache = new_cache()
    assert cache.save(cache.restore(FORMAT_1)) == FORMAT_1


def test_the_records_and_the_checksum_are_as_documented():
    records = [bytes([1, 2, 3, 4, 5, 6]), bytes([7, 8, 9]), np.float16(3).tobytes(), b"\xee" * 5]
    assert FORMAT_1[-72:-8] == b"".join(record.ljust(16, b"\0") for record in records)
    words = np.frombuffer(FORMAT_1, "<u8")
    terms = words[:-1] + np.arange(1, len(words), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        terms = (terms ^ terms >> np.uint64(shift)) * np.uint64(factor)
    assert terms.sum() == words[-1]


def test_nothing_of_a_pages_earlier_holder_is_saved():
    latent = kernelgen.load({"op": "mla", "num_heads": 16, "scale": 1, "page_size": 6, "topk": 64})
    index = kernelgen.load({"op": "dsa_index", "num_heads": 16, "page_size": 6, "topk": 64})
    cache = new_cache([(latent, index)], 6)
    with cache.step({cache.add(): 2}):
        rows, keys = (
            torch.from_dlpack(cache.tensor(0, name)).view(torch.uint8) for name in ("kv_cache", "index_cache")
        )
        rows.as_strided([rows.stride(0)], [1]).fill_(0xAB)
        rows[0, :2] = keys[0, : 2 * 128] = keys[0, 6 * 128 : 6 * 128 + 2 * 4] = 0xCD
    records = cache.save(0)[-8 - 6 * (1152 + 128) - 32 : -8]
    assert records.count(0xCD) == 2 * (1152 + 132) == len(records) - records.count(0)


@pytest.mark.parametrize(
    "memory",
    [
        bytearray(1000),
        memoryview(bytearray(1000))[1:],
        mmap.mmap(-1, 1000),
        np.zeros((10, 25), np.float32),
        torch.zeros(501, dtype=torch.bfloat16)[1:],
    ],
    ids=lambda memory: type(memory).__name__,
)
def test_any_host_memory_takes_a_sequence(memory):
    cache = filled_cache()
    saved = cache.save(0, memory, non_blocking=True)
    assert saved == FORMAT_1 and cache.saved_size(0) == len(saved)
    assert cache.length(cache.restore(saved, non_blocking=True)) == 3


def test_a_tensor_is_written_in_place_and_restored():
    cache = filled_cache()
    out = torch.zeros(len(FORMAT_1), dtype=torch.uint8)
    cache.save(0, out)
    assert bytes(out.tolist()) == FORMAT_1
    assert cache.length(cache.restore(out)) == 3


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda cache: cache.save(0, bytes(1000)), "out: is a read-only bytes"),
        (lambda cache: cache.save(0, torch.zeros(0)), "the destination has 0"),
        (lambda cache: cache.save(0, torch.zeros(1000)[::2]), "out: must be a contiguous tensor on the CPU"),
        (lambda cache: cache.save(0, torch.zeros(1000, device="meta")), "on the CPU"),
        (lambda cache: cache.save(0, np.zeros(1000)[::2]), "out: must be a contiguous bytes-like object"),
        (lambda cache: cache.save(0, non_blocking=True), "non_blocking needs `out`"),
        (lambda cache: cache.restore("file.bin"), "saved: must be a contiguous bytes-like object"),
        (lambda cache: cache.restore(b""), "cut short"),
        (lambda _: new_cache([*LAYERS[:3], 1]).restore(FORMAT_1), 'layer 3 is "reads layer 0", but .* "reads layer 1"'),
    ],
)
def test_bad_input_is_named(misuse, message):
    with pytest.raises(kernelgen.BadInputError, match=message):
        misuse(filled_cache())
