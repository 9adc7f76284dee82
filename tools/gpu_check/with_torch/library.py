"""kernelgen.h through ctypes, for PyTorch's tensors."""

import ctypes
import json
from collections.abc import Mapping
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import torch

from gpu_check.cases import Case, Room
from gpu_check.settings import CheckError

Tensors = Mapping[str, torch.Tensor]

DEVICE_TYPES = {"cpu": 1, "cuda": 2}
TYPE_CODES = {torch.int32: 0, torch.int64: 0, torch.uint8: 1, torch.float16: 2, torch.float32: 2, torch.bfloat16: 4}


class Device(ctypes.Structure):
    _fields_ = (("type", c_int32), ("index", c_int32))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", Device),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Options(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("cache_dir", c_char_p),
        ("arch", c_char_p),
        ("sm_count", c_int32),
        ("flags", c_uint32),
        ("log", c_void_p),
        ("log_user_data", c_void_p),
    )


class Limits(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("max_tokens", c_int64), ("max_sequences", c_int64), ("max_kv_len", c_int64))


class Argument(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("tensor", POINTER(Tensor)))


class Call(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("arguments", POINTER(Argument)),
        ("argument_count", c_size_t),
        ("stream", c_void_p),
        ("workspace", c_void_p),
        ("workspace_bytes", c_size_t),
        ("max_q_len", c_int64),
        ("max_kv_len", c_int64),
    )


def device_of(tensor: torch.Tensor) -> Device:
    return Device(DEVICE_TYPES[tensor.device.type], tensor.device.index or 0)


def argument_of(name: str, tensor: torch.Tensor) -> Argument:
    array = c_int64 * tensor.dim()
    dtype = (TYPE_CODES[tensor.dtype], 8 * tensor.element_size(), 1)
    layout = (array(*tensor.shape), array(*tensor.stride()))
    described = Tensor(tensor.data_ptr(), device_of(tensor), tensor.dim(), *dtype, *layout)
    return Argument(name.encode(), ctypes.pointer(described))


class Library:
    """One context, which lasts as long as the process. `sm_count` is that of its simulated GPU."""

    def __init__(self, file: Path, arch: str, sm_count: int) -> None:
        self.functions = ctypes.CDLL(str(file))
        self.functions.kernelgen_last_error.restype = c_char_p
        self.context = c_void_p()
        options = Options(ctypes.sizeof(Options), arch=arch.encode(), sm_count=sm_count)
        self.call("kernelgen_context_create", byref(options), byref(self.context))

    def call(self, function: str, *arguments: Any) -> None:
        if getattr(self.functions, function)(*arguments) != 0:
            raise CheckError(f"{function}: {self.functions.kernelgen_last_error().decode()}")


class Launch:
    """A prepared operator bound to tensors, with a workspace and the case's lengths as hints."""

    WORKSPACE_ALIGNMENT = 256

    def __init__(self, library: Library, case: Case, tensors: Tensors, room: Room) -> None:
        self.library = library
        self.tensors = tensors
        first = next(iter(tensors.values()))
        self.operator = c_void_p()
        spec = json.dumps(case.spec).encode()
        library.call("kernelgen_operator_from_json", library.context, spec, c_size_t(len(spec)), byref(self.operator))
        library.call("kernelgen_prepare", self.operator, device_of(first))
        limits = Limits(ctypes.sizeof(Limits), room.tokens, room.sequences, room.kv_len)
        size = c_size_t()
        library.call("kernelgen_workspace_size", self.operator, device_of(first), byref(limits), byref(size))
        # Bytes of 255 read as NaN and as -1, so a kernel that trusts its workspace fails.
        self.workspace = first.new_full((size.value + self.WORKSPACE_ALIGNMENT,), 255, dtype=torch.uint8)
        address = self.workspace.data_ptr() + -self.workspace.data_ptr() % self.WORKSPACE_ALIGNMENT
        arguments = (Argument * len(tensors))(*(argument_of(*named) for named in tensors.items()))
        hints = map(max, zip(*case.batch, strict=True))
        self.call = Call(ctypes.sizeof(Call), arguments, len(tensors), None, address, size, *hints)

    def __call__(self) -> None:
        if self.workspace.is_cuda:
            self.call.stream = torch.cuda.current_stream().cuda_stream
        self.library.call("kernelgen_launch", self.operator, byref(self.call))
