"""Calls a function that CuTe DSL compiled, with its own launcher, on the simulator."""

import contextlib
import ctypes
import os
import re
from ctypes import POINTER, c_int, c_size_t, c_uint32, c_void_p
from unittest import mock

import torch
import tvm_ffi
from simulator import Extent, convert_tensor_map

RUNTIME = ctypes.CDLL(os.environ["CUTE_DSL_LIBS"])
DLPACK_CUDA = 2


class LaunchConfig(ctypes.Structure):
    """The start of cudaLaunchConfig_t."""

    _fields_ = (("grid", Extent), ("block", Extent), ("shared_bytes", c_size_t))


class DlpackTensor(ctypes.Structure):
    """The start of DLTensor."""

    _fields_ = (("data", c_void_p), ("device_type", c_uint32))


LaunchHook = ctypes.CFUNCTYPE(c_int, POINTER(LaunchConfig), POINTER(c_void_p))


@contextlib.contextmanager
def compiling_for_h100(dump_folder):
    """Import cutlass only inside this: it reads its settings once."""
    with mock.patch.dict(os.environ, CUTE_DSL_ARCH="sm_90a", CUTE_DSL_KEEP="ptx", CUTE_DSL_DUMP_DIR=str(dump_folder)):
        from cutlass.base_dsl.dsl import BaseDSL

        # It links a launcher only if it finds the GPU.
        with mock.patch.object(BaseDSL, "_runtime_can_run_compiled", return_value=True):
            yield


def as_if_on_gpu(tensor):
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    pointer_in = ctypes.PYFUNCTYPE(POINTER(DlpackTensor), ctypes.py_object, ctypes.c_char_p)
    pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor").contents.device_type = DLPACK_CUDA
    return tvm_ffi.from_dlpack(capsule)


def run(simulator, function, ptx, arguments, buffers):
    parameters = re.findall(r"^\s*\.param (.*)", ptx, re.MULTILINE)
    faults = []

    @LaunchHook
    def launch(config, values):
        try:
            for index, parameter in enumerate(parameters):
                if re.match(r"\.align 64 .*\[128\]", parameter):
                    convert_tensor_map(values[index])
            shape = config.contents
            simulator.launch(ptx, shape.grid, shape.block, shape.shared_bytes, values, buffers)
        except Exception as fault:  # ctypes would drop it
            faults.append(fault)
        return 0

    RUNTIME.set_cute_launch_hook(launch)
    function(*(as_if_on_gpu(value) if isinstance(value, torch.Tensor) else value for value in arguments))
    if faults:
        raise faults[0]
