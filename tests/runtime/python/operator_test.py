"""Loading and calling operators with NumPy alone."""

import copy
import json
import logging
import pickle
import threading
import time

import ml_dtypes
import numpy as np
import pytest
from small_attention import MERGE, PACKED, ROOT, assert_attends, merge_inputs, packed_inputs, run_python

import kernelgen

attention = kernelgen.load(PACKED)
merge = kernelgen.load(MERGE)


class OnlyDlpack:
    """A tensor of a library that kernelgen does not know, from before DLPack 1.0."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_outputs_are_allocated_and_returned_by_name():
    inputs = packed_inputs()
    result = attention(**inputs)
    assert {name: (tensor.shape, tensor.dtype) for name, tensor in result.items()} == {
        "out": ((6, 4, 32), np.float16),
        "lse": ((6, 4), np.float32),
    }
    assert_attends(result["out"], inputs)


def test_a_given_output_is_written_in_place_and_none_leaves_one_out():
    inputs, wide = packed_inputs(), np.full((6, 4, 64), 7, np.float16)
    out = wide[:, :, 32:]
    result = attention(**inputs, out=out, lse=None)
    assert list(result) == ["out"]
    assert result["out"] is out
    assert_attends(out, inputs)
    assert (wide[:, :, :32] == 7).all()


def test_any_object_with_dlpack_is_a_tensor():
    inputs = packed_inputs()
    assert_attends(attention(**{name: OnlyDlpack(array) for name, array in inputs.items()})["out"], inputs)


def test_bf16_goes_through_ml_dtypes():
    inputs = merge_inputs()
    out = kernelgen.load(MERGE | {"dtype": "bf16"})(**inputs | {"parts": inputs["parts"].astype(ml_dtypes.bfloat16)})
    assert out["out"].dtype == ml_dtypes.bfloat16
    assert (out["out"].astype(np.float32) == 2).all()


def test_an_empty_batch_gives_empty_outputs():
    assert attention(**packed_inputs((), ()))["out"].shape == (0, 4, 32)


@pytest.mark.parametrize("misalignment", [0, 1, 255])
def test_a_workspace_of_the_stated_size_serves_at_any_address(misalignment):
    inputs = packed_inputs((1,), (1500,))
    size = attention.workspace_size("cpu", max_tokens=1, max_sequences=1, max_kv_len=1500)
    memory = np.zeros(size + 512, np.uint8)
    start = -memory.ctypes.data % 256 + misalignment
    assert_attends(attention(**inputs, workspace=memory[start : start + size])["out"], inputs)
    assert memory[start : start + size].any()
    assert not memory[:start].any()
    assert not memory[start + size :].any()


def test_a_workspace_is_allocated_when_needed():
    inputs = packed_inputs((1,), (1500,))
    with pytest.raises(kernelgen.BadInputError, match="workspace"):
        attention(**inputs, workspace=np.zeros(8, np.uint8))
    assert_attends(attention(**inputs, max_q_len=1, max_kv_len=np.int32(1500))["out"], inputs)


def read_only(array):
    array.flags.writeable = False
    return array


def test_a_read_only_input_serves():
    assert (merge(**{name: read_only(array) for name, array in merge_inputs().items()})["out"] == 2).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": None}, r"\bq\b.*missing|missing.*\bq\b"),
        ({"q": [1.0]}, "q: is of type list"),
        ({"k": "keys"}, "k: is of type str"),
        ({"q": np.zeros((6, 4, 32), np.float32)}, "q: .*fp32"),
        ({"q": np.zeros((6, 128), np.float16)}, "q: .*dimensions"),
        ({"q": np.zeros((), np.float16)}, "q: .*dimensions"),
        ({"q": np.zeros((6, 4, 32), ">f2")}, "q: has no DLPack form"),
        ({"k": np.zeros((16, 3, 32), np.float16)}, "k: .*3"),
        ({"out": read_only(np.zeros((6, 4, 32), np.float16))}, "out: is written, but is read-only"),
        ({"k": type("Broken", (OnlyDlpack,), {"__dlpack__": lambda _: 1})(np.zeros(1))}, "k: its __dlpack__ gave"),
        ({"keys": np.zeros(1)}, 'unknown tensor "keys"'),
        ({"max_q_len": 1.5}, "max_q_len is 1.5"),
        ({"max_kv_len": -2}, "max_kv_len is -2"),
        ({"workspace": np.zeros(1024, np.uint8)[::2]}, "workspace: must be contiguous"),
    ],
)
def test_a_bad_argument_is_refused_by_name(change, message):
    with pytest.raises(kernelgen.BadInputError, match=message):
        attention(**packed_inputs() | change)


def test_a_call_with_no_tensor_is_refused():
    with pytest.raises(kernelgen.BadInputError, match="tensor"):
        attention()


def test_a_spec_is_a_dict_text_or_a_path(tmp_path):
    path = tmp_path / "spéc.json"
    text, numpy_values = json.dumps(PACKED), {"head_dim": np.int64(32), "dtype": np.dtype(np.float16)}
    path.write_text(text, encoding="utf-16")
    for spec in (path, str(path), text, f"// Small.\n{text}", PACKED | numpy_values):
        assert kernelgen.load(spec).spec == attention.spec


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (PACKED | {"num_head": 4}, 'unknown field "num_head"; did you mean "num_heads"'),
        (PACKED | {"scale": float("nan")}, "scale|NaN"),
        (PACKED | {"scale": object()}, "no JSON form"),
        ("missing.json", "missing.json"),
        ("a\0b", "null character"),
        ('{"op": ', "syntax error"),
        (7, "is of type int"),
    ],
)
def test_a_bad_spec_gives_the_librarys_message(spec, message):
    with pytest.raises(kernelgen.BadInputError, match=message) as raised:
        kernelgen.load(spec)
    assert isinstance(raised.value, ValueError)


def test_every_spec_is_loaded_again_from_its_own_fields():
    paths = list((ROOT / "specs/models").glob("*.json"))
    assert len(paths) > 20
    for operator in map(kernelgen.load, paths):
        assert kernelgen.load(operator.spec)._canonical == operator._canonical


def test_an_operator_can_be_pickled_and_copied():
    for other in (pickle.loads(pickle.dumps(merge)), copy.deepcopy(merge)):
        assert (other(**merge_inputs())["out"] == 2).all()


def test_a_pickled_operator_keeps_its_contexts_options(tmp_path):
    pickled = pickle.dumps(kernelgen.load(MERGE, kernelgen.Context(cache_dir=tmp_path, no_compile=True)))
    with pytest.raises(kernelgen.NotCachedError):
        pickle.loads(pickled).prepare("cpu")


def test_a_context_has_its_own_cache_and_counts(tmp_path, caplog):
    with pytest.raises(kernelgen.NotCachedError, match="kernelgen warm"):
        kernelgen.load(MERGE, kernelgen.Context(cache_dir=tmp_path, no_compile=True)).prepare("cpu")
    context = kernelgen.Context(cache_dir=tmp_path)
    with caplog.at_level(logging.INFO, "kernelgen"):
        kernelgen.load(MERGE, context).prepare("cpu")
    assert context.counters().compiles == 1
    assert "compil" in caplog.text

    server = kernelgen.Context(cache_dir=tmp_path / "empty", cache_path=tmp_path, no_compile=True)
    assert (kernelgen.load(MERGE, server)(**merge_inputs())["out"] == 2).all()
    assert server.counters() == (1, 0, 0)


@pytest.mark.parametrize("check_metadata", [False, True])
def test_the_wrong_metadata_of_host_tensors_is_named(check_metadata):
    context = kernelgen.Context(check_metadata=check_metadata)
    checked = kernelgen.load(PACKED, context)
    with pytest.raises(kernelgen.BadInputError, match=r"cu_seqlens_k\[2\]"):
        checked(**packed_inputs() | {"cu_seqlens_k": np.int32([0, 7, 99])})
    context.check()


def test_a_written_tensor_may_interleave_with_another_but_not_overlap_it():
    inputs, rows = packed_inputs(), np.zeros((7, 8, 32), np.float16)
    rows[:6, :4] = inputs["q"]
    inputs["q"] = rows[:6, :4]
    assert_attends(attention(**inputs, out=rows[1:, 4:])["out"], inputs)
    with pytest.raises(kernelgen.BadInputError, match="out: is written, but shares its memory with q"):
        attention(**inputs, out=rows[1:, 3:7])


def test_a_workspace_that_starts_inside_an_input_is_refused():
    inputs = packed_inputs((1,), (15000,))
    with pytest.raises(kernelgen.BadInputError, match="workspace: is written, but shares its memory with v"):
        attention(**inputs, workspace=inputs["v"][64:].view(np.uint8))


def test_bad_options_are_refused():
    with pytest.raises(kernelgen.BadInputError, match="sm_1"):
        kernelgen.Context(arch="sm_1")
    with pytest.raises(kernelgen.BadInputError, match="context is 'cpu'"):
        kernelgen.load(MERGE, "cpu")
    with pytest.raises(kernelgen.BadInputError, match='the device is "mps"'):
        merge.prepare("mps")


def test_other_threads_run_while_one_compiles(tmp_path):
    context = kernelgen.Context(cache_dir=tmp_path)
    compiling = threading.Thread(target=kernelgen.load(MERGE, context), kwargs=merge_inputs())
    compiling.start()
    seen = set()
    while compiling.is_alive():
        seen.add(context.counters())
        time.sleep(0.001)
    assert kernelgen.Counters(hits=0, misses=1, compiles=0) in seen


def test_threads_share_an_operator():
    inputs = [packed_inputs((tokens,), (tokens,)) for tokens in range(2, 6)]
    outs = {}

    def attend(index):
        outs[index] = attention(**inputs[index])["out"]

    threads = [threading.Thread(target=attend, args=[index]) for index in range(len(inputs))]
    for thread in threads:
        thread.start()
    for index, thread in enumerate(threads):
        thread.join()
        assert_attends(outs[index], inputs[index])


def test_the_process_may_exit_while_a_daemon_thread_launches():
    done = run_python("""
        import threading, kernelgen
        from small_attention import MERGE, merge_inputs

        merge, inputs, started = kernelgen.load(MERGE), merge_inputs(), threading.Event()

        def serve():
            while merge(**inputs):
                started.set()

        threading.Thread(target=serve, daemon=True).start()
        started.wait()
    """)
    assert done.stderr == ""


def test_the_package_imports_neither_numpy_nor_torch():
    assert run_python("import sys, kernelgen; print({'numpy', 'torch'} & set(sys.modules))").stdout == "set()\n"
