"""A driver for Triton that compiles for an H100 and launches on the simulator."""

import contextlib
import ctypes
from unittest import mock

import torch
import triton
from simulator import buffer_of
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.autotuner import Autotuner

SCALARS = {"i1": ctypes.c_bool, "i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}
# Hooks, their metadata and the like come between the kernel and its arguments.
UNUSED_ARGUMENTS = 4


class Driver:
    def __init__(self):
        self.utils = self
        self.simulator = None

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": 232448, "multiprocessor_count": 132}

    def load_binary(self, name, ptx, shared_bytes, device):
        """Returns the module, the function, its registers and spills, and the most threads that it may have."""
        return name, ptx.decode(), 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, ptx, *rest):
            values, buffers = [], []
            for (name, kind), value in zip(source.signature.items(), rest[UNUSED_ARGUMENTS:], strict=True):
                if kind.startswith("*"):
                    values.append(ctypes.c_void_p(value.data_ptr()))
                    buffers.append(buffer_of(name, value, writable=True))
                elif kind != "constexpr":
                    values.append(SCALARS[kind](value))
            # Every kernel ends with two pointers to scratch memory, which these do not use.
            values += [ctypes.c_void_p(), ctypes.c_void_p()]
            arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            self.simulator.launch(ptx, (x, y, z), (32 * metadata.num_warps, 1, 1), metadata.shared, arguments, buffers)

        return launch


@contextlib.contextmanager
def simulated_h100(cache_folder):
    driver = Driver()
    prune_configs = Autotuner.prune_configs

    def first_config_of_one_warpgroup(tuner, arguments):
        """Nothing can be timed. Triton uses wgmma from four warps on."""
        return [min(prune_configs(tuner, arguments), key=lambda config: abs(config.num_warps - 4))]

    with (
        triton.knobs.cache.scope(),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(CUDABackend, "make_cubin", lambda backend, ptx, *_: ptx.encode()),
        mock.patch.object(Autotuner, "prune_configs", first_config_of_one_warpgroup),
        mock.patch.multiple(
            torch.cuda,
            device_count=lambda: 1,
            get_device_name=lambda *_: "NVIDIA H100",
            get_device_capability=lambda *_: (9, 0),
        ),
    ):
        triton.knobs.cache.dir = str(cache_folder)
        yield driver
