"""Tensors and libraries that claim to be on a GPU, for the stub driver, which records launches and runs nothing."""

import contextlib
import ctypes as c
import os
from types import SimpleNamespace

import numpy as np
import torch

HOST, CUDA = 1, 2
driver = c.CDLL(os.environ["KERNELGEN_STUB_DRIVER"])
driver.stub_last_stream.restype = c.c_size_t


class Head(c.Structure):
    """The start of a DLTensor."""

    _fields_ = (("data", c.c_void_p), ("device_type", c.c_int32), ("device_index", c.c_int32))


class ManagedHead(c.Structure):
    _fields_ = (("version_to_flags", c.c_uint64 * 4), ("tensor", Head))


Allocate = c.PYFUNCTYPE(c.c_int, c.POINTER(Head), c.POINTER(c.POINTER(ManagedHead)), c.c_void_p, c.c_void_p)
View = c.PYFUNCTYPE(c.c_int, c.py_object, c.POINTER(Head))
CurrentStream = c.PYFUNCTYPE(c.c_int, c.c_int32, c.c_int32, c.POINTER(c.c_void_p))


class Exchange(c.Structure):
    _fields_ = (
        ("version", c.c_uint32 * 2),
        ("older", c.c_void_p),
        ("allocate", Allocate),
        ("managed_from_object", c.c_void_p),
        ("managed_to_object", c.c_void_p),
        ("view", View),
        ("current_stream", CurrentStream),
    )


capsule_pointer = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(("PyCapsule_GetPointer", c.pythonapi))
new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(("PyCapsule_New", c.pythonapi))
EXCHANGE_NAME = b"dlpack_exchange_api"
of_torch = Exchange.from_address(capsule_pointer(torch.Tensor.__dlpack_c_exchange_api__, EXCHANGE_NAME))
allocated_on = []


def stream_of(gpu):
    return 0x1000 + gpu


def allocate(prototype, result, *errors):
    gpu = prototype[0].device_index
    prototype[0].device_type, prototype[0].device_index = HOST, 0
    status = of_torch.allocate(prototype, result, *errors)
    result[0][0].tensor.device_type, result[0][0].tensor.device_index = CUDA, gpu
    allocated_on.append(gpu)
    return status


def view(tensor, result):
    status = of_torch.view(tensor.host, result)
    result[0].device_type, result[0].device_index = CUDA, tensor.gpu
    return status


def current_stream(_, gpu, result):
    result[0] = stream_of(gpu)
    return 0


exchange = Exchange((1, 2), None, Allocate(allocate), None, None, View(view), CurrentStream(current_stream))


class PlainGpuTensor:
    """Has only the Python protocol."""

    def __init__(self, array, gpu):
        self.host, self.gpu, self.streams_asked = torch.from_numpy(array), gpu, []
        self.shape = array.shape

    def __dlpack_device__(self):
        return CUDA, self.gpu

    def __dlpack__(self, *, stream, max_version):
        self.streams_asked.append(stream)
        capsule = self.host.__dlpack__(max_version=max_version)
        head = ManagedHead.from_address(capsule_pointer(capsule, b"dltensor_versioned")).tensor
        head.device_type, head.device_index = CUDA, self.gpu
        return capsule


class GpuTensor(PlainGpuTensor):
    """Has the C exchange API too: PyTorch's own, with the device changed."""

    __dlpack_c_exchange_api__ = new_capsule(c.addressof(exchange), EXCHANGE_NAME, None)


class OtherGpuTensor(PlainGpuTensor):
    """Of a second library with the C exchange API."""

    exchange = Exchange.from_buffer_copy(exchange)
    __dlpack_c_exchange_api__ = new_capsule(c.addressof(exchange), EXCHANGE_NAME, None)


class CuPy:
    """The parts of the module that kernelgen uses."""

    class ndarray(PlainGpuTensor):
        pass

    def __init__(self, stream):
        self.cuda = self.runtime = self
        self.stream, self.capturing, self.recorded = stream, False, {}
        self.waits = []  # the stream that waits, the one that it waits for, and the launches made by then

    def empty(self, shape, dtype):
        return self.ndarray(np.empty(shape, dtype), 1)

    def get_current_stream(self, gpu):
        return SimpleNamespace(ptr=self.stream)

    def Device(self, gpu):
        return contextlib.nullcontext()

    def Event(self, disable_timing):
        return SimpleNamespace(ptr=len(self.recorded))

    def eventRecord(self, event, stream):
        self.recorded[event] = stream, driver.stub_launch_count()

    def streamWaitEvent(self, stream, event):
        self.waits.append((stream, *self.recorded[event]))

    def streamIsCapturing(self, stream):
        return self.capturing


class TorchCuda:
    """Of `torch.cuda`."""

    def __init__(self, stream):
        self.stream, self.current = stream, 0

    def is_initialized(self):
        return True

    def current_stream(self, gpu):
        return SimpleNamespace(cuda_stream=self.stream)

    @contextlib.contextmanager
    def device(self, gpu):
        earlier, self.current = self.current, gpu
        yield
        self.current = earlier


class Torch29Tensor(torch.Tensor):
    """As in PyTorch 2.9, it lacks the C exchange API, and is exported only from the current device."""

    __dlpack_c_exchange_api__ = None
    is_cpu = False

    def __new__(cls, array, gpu):
        tensor = torch.from_numpy(array).as_subclass(cls)
        tensor.plain = PlainGpuTensor(array, gpu)
        return tensor

    def detach(self):
        return self

    def __dlpack_device__(self):
        return self.plain.__dlpack_device__()

    def __dlpack__(self, **options):
        if torch.cuda.current != self.plain.gpu:
            raise BufferError("its device is not the current one")
        return self.plain.__dlpack__(**options)


class Jax:
    """The parts of the module that kernelgen uses."""

    class Array(PlainGpuTensor):
        awaited_after = None  # so many launches

        def platform(self):
            return "gpu"

        def is_ready(self):
            return self.awaited_after is not None

    def __init__(self):
        self.numpy, self.live = self, []

    def local_devices(self, backend):
        return [SimpleNamespace(local_hardware_id=gpu) for gpu in (0, 1)]

    def zeros(self, shape, dtype, device):
        return self.Array(np.zeros(shape, dtype), device.local_hardware_id)

    def live_arrays(self, platform):
        return self.live

    def block_until_ready(self, arrays):
        for array in arrays:
            array.awaited_after = driver.stub_launch_count()
