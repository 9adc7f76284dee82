"""Runs PTX on a simulated H100, over PyTorch's host tensors."""

import ctypes
import os
import re
from ctypes import POINTER, c_bool, c_char_p, c_uint32, c_uint64, c_void_p

LIBRARY = ctypes.CDLL(os.environ["KERNELGEN_PEER_SIMULATOR"])
Listener = ctypes.CFUNCTYPE(None, c_char_p)
Extent = c_uint32 * 3


class Buffer(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("address", c_uint64), ("bytes", c_uint64), ("writable", c_bool))


class Launch(ctypes.Structure):
    _fields_ = (
        ("ptx", c_char_p),
        ("name", c_char_p),
        ("grid", Extent),
        ("block", Extent),
        ("shared_bytes", c_uint32),
        ("arguments", POINTER(c_void_p)),
        ("buffers", POINTER(Buffer)),
        ("buffer_count", c_uint32),
        ("warns", c_bool),
    )


class Fault(Exception):
    pass


def call(function, *arguments):
    faults = []
    function(*arguments, Listener(faults.append))
    if faults:
        raise Fault(faults[0].decode())


def convert_tensor_map(address):
    call(LIBRARY.convert_tensor_map, c_void_p(address))


def buffer_of(name, tensor, writable):
    storage = tensor.untyped_storage()
    return Buffer(name.encode(), storage.data_ptr(), storage.nbytes(), writable)


class Simulator:
    """Keeps what the kernels that it ran were called, and the rules that they broke."""

    def __init__(self, *, races_are_warnings):
        self.races_are_warnings = races_are_warnings
        self.kernels = []
        self.broken_rules = set()

    def launch(self, ptx, grid, block, shared_bytes, arguments, buffers):
        (name,) = re.findall(r"\.entry (\w+)", ptx)
        self.kernels.append(name)
        launch = Launch(ptx.encode(), name.encode(), Extent(*grid), Extent(*block), shared_bytes, arguments)
        launch.buffers, launch.buffer_count = (Buffer * len(buffers))(*buffers), len(buffers)
        launch.warns = self.races_are_warnings
        warnings = []
        call(LIBRARY.simulate, ctypes.byref(launch), Listener(warnings.append))
        self.broken_rules |= {rule_of(warning.decode()) for warning in warnings}


def rule_of(warning):
    """The kind of race, and the instruction that it is with: such as "missing proxy fence: cp.async"."""
    kind = re.search("race in shared memory|missing proxy fence|missing wait", warning)[0]
    other = re.search(r"(cp\.async(\.bulk)?|\w+)\S* \(PTX line", warning)[1]
    return f"{kind}: {other}"
