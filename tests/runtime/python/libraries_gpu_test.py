"""JAX and CuPy on a GPU. Each test delays one stream, so that a missing wait gives a wrong result."""

import os

import numpy as np
import pytest
from small_attention import APPEND, PACKED, PAGED, assert_attends, packed_inputs

import kernelgen

try:
    attention = kernelgen.load(PACKED)
    attention.prepare("cuda:0")
except kernelgen.UnavailableError:
    pytest.skip("there is no usable GPU", allow_module_level=True)

import torch

ARRAYS = packed_inputs((1, 40), (1500, 40))
DELAY_CYCLES = 4 * 10**8  # about a fifth of a second


def delay(stream):
    """PyTorch's streams, like the others here, do not wait for the default one."""
    with torch.cuda.stream(torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()):
        torch.cuda._sleep(DELAY_CYCLES)


def twice(test):
    """A kernel's first use may wait for the whole GPU while it loads, which would hide a race."""
    return pytest.mark.parametrize("use", ["first", "second"])(test)


@pytest.fixture(scope="module")
def jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX is for the CPU")
    return jax


@pytest.fixture(scope="module")
def slow_copy(jax):
    """Reads its argument only after a tenth of a second or more of matrix products, all queued at once."""
    square = jax.jit(lambda matrix: jax.numpy.tanh(matrix @ matrix))
    after = jax.jit(lambda array, matrix: jax.numpy.where(matrix[0, 0] > 0, array, 0))

    def slow_copy(array):
        matrix = jax.numpy.ones((16384, 16384))
        for _ in range(6):
            matrix = square(matrix)
        return after(array, matrix)

    return slow_copy


def in_jax(jax):
    arrays = ARRAYS | {"out": np.zeros_like(ARRAYS["q"]), "workspace": np.zeros(1 << 24, np.uint8)}
    return jax.block_until_ready({name: jax.numpy.asarray(array) for name, array in arrays.items()}) | {"lse": None}


@twice
def test_a_call_waits_for_the_inputs_that_jax_is_producing(jax, slow_copy, use):
    tensors = in_jax(jax)
    # With outputs of its own, the call would wait for all of JAX's work anyway.
    for name in ("out", "workspace"):
        tensors[name] = torch.from_dlpack(tensors[name]).clone()
    torch.cuda.synchronize()
    tensors["q"] = slow_copy(tensors["q"] * 2)
    assert_attends(attention(**tensors)["out"].cpu(), ARRAYS | {"q": ARRAYS["q"] * 2})


@twice
def test_jax_reads_the_output_after_the_call(jax, use):
    tensors = in_jax(jax)
    delay(0)
    assert_attends(-attention(**tensors)["out"], ARRAYS | {"v": -ARRAYS["v"]})


@twice
def test_jax_reuses_an_input_only_after_the_call(jax, use):
    tensors = in_jax(jax)
    delay(0)
    out = attention(**tensors)["out"]
    del tensors["k"], tensors["v"]
    jax.block_until_ready([jax.numpy.full(ARRAYS["v"].shape, 9, np.float16) for _ in range(64)])
    torch.cuda.synchronize()
    assert_attends(out, ARRAYS)


@twice
def test_a_call_overwrites_an_output_only_after_jax_has_read_it(jax, slow_copy, use):
    tensors = in_jax(jax)
    before = slow_copy(tensors["out"])
    assert_attends(attention(**tensors)["out"], ARRAYS)
    assert not np.asarray(before).any()


def test_jax_allocates_the_outputs_and_the_workspace(jax):
    first, second = (
        attention(**{name: jax.numpy.asarray(array) for name, array in inputs.items()})["out"]
        for inputs in (ARRAYS, ARRAYS | {"v": -ARRAYS["v"]})
    )
    assert isinstance(first, jax.Array)
    assert_attends(first, ARRAYS)
    assert_attends(-second, ARRAYS)


@pytest.fixture
def cupy():
    """On a stream that waits for no other, in a process where PyTorch uses the GPU too."""
    cupy = pytest.importorskip("cupy")
    torch.cuda.init()
    with cupy.cuda.Stream(non_blocking=True):
        yield cupy
    torch.cuda.synchronize()


@pytest.fixture
def torch_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        yield torch.cuda.current_stream().cuda_stream


def mixed(cupy, *of_torch):
    tensors = {
        name: torch.from_numpy(array).cuda() if name in of_torch else cupy.asarray(array)
        for name, array in (ARRAYS | {"out": np.zeros_like(ARRAYS["q"])}).items()
    }
    torch.cuda.synchronize()
    return tensors


@twice
@pytest.mark.parametrize("of_torch", [(), ("cu_seqlens_q",)])
def test_a_call_waits_for_the_inputs_that_cupy_is_producing(cupy, torch_stream, of_torch, use):
    tensors = mixed(cupy, *of_torch)
    delay(cupy.cuda.get_current_stream().ptr)
    tensors["v"] *= -1
    out = attention(**tensors)["out"]
    torch.cuda.synchronize()
    assert_attends(-out.get(), ARRAYS)


@twice
def test_cupy_reads_the_output_and_reuses_an_input_after_a_call_on_torchs_stream(cupy, torch_stream, use):
    tensors = mixed(cupy, "q")
    delay(torch_stream)
    out = attention(**tensors)["out"]
    address = tensors.pop("v").data.ptr
    fillers = [cupy.full(ARRAYS["v"].shape, 9, np.float16) for _ in range(8)]
    assert address in [filler.data.ptr for filler in fillers]
    assert_attends(out.get(), ARRAYS)


@twice
def test_torch_reads_the_output_of_a_call_on_cupys_stream(cupy, use):
    tensors = mixed(cupy, "out")
    delay(cupy.cuda.get_current_stream().ptr)
    assert_attends(attention(**tensors)["out"].cpu(), ARRAYS)


@twice
@pytest.mark.parametrize("torch_has_a_stream", [False, True])
def test_a_step_is_ready_for_calls_on_cupys_arrays(cupy, request, torch_has_a_stream, use):
    stream = request.getfixturevalue("torch_stream") if torch_has_a_stream else 0
    arrays = packed_inputs((40,), (40,))
    append, paged = kernelgen.load(APPEND), kernelgen.load(PAGED)
    pool = kernelgen.KvPool([paged], "cuda:0", budget_bytes=1 << 26)
    cache = kernelgen.KvCache(pool, max_sequences=1, max_length=64, max_step_tokens=64)
    sequence, outputs = cache.add(), []
    q, k, v = (cupy.asarray(arrays[name]) for name in "qkv")
    # The first step maps memory, which may wait for the GPU.
    for rows in (slice(0, 30), slice(30, 40)):
        delay(stream)
        with cache.step({sequence: rows.stop - rows.start}):
            append(k=k[rows], v=v[rows], **cache.tensors(0, "slot_mapping", "k_cache", "v_cache"))
            tables = cache.tensors(0, "cu_seqlens_q", "k_cache", "v_cache", "block_table", "seq_lens")
            outputs.append(paged(q=q[rows], **tables)["out"].get())
    assert_attends(np.concatenate(outputs), arrays)


def test_cupy_captures_a_call(cupy):
    tensors = mixed(cupy) | {"workspace": cupy.empty(1 << 24, np.uint8), "lse": None}
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    attention(**tensors)
    graph = stream.end_capture()
    tensors["v"] *= -1
    graph.launch()
    assert_attends(-tensors["out"].get(), ARRAYS)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is one GPU")
def test_torchs_tensors_are_exported_from_a_gpu_that_is_not_current():
    class WithoutExchangeApi(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    tensors = {
        name: torch.from_numpy(array).to("cuda:1").as_subclass(WithoutExchangeApi) for name, array in ARRAYS.items()
    }
    assert_attends(attention(**tensors)["out"].cpu(), ARRAYS)
