"""Orders our work on a GPU with that of every library whose memory it touches."""

import contextlib
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from kernelgen import _native
from kernelgen._devices import CUDA, Device
from kernelgen._frameworks import Other, current_streams, frameworks_of, is_of


@contextlib.contextmanager
def ordered_stream(device: Device, tensors: Collection[object] = ()) -> Iterator[int]:
    """Gives the stream to queue the block's work on. The tensors' libraries may use or free them right after it.

    PyTorch's and CuPy's current streams are ordered with events, both ways. Any other library orders its inputs when
    it exports them, but DLPack has no way to make it wait in turn, so the host does.
    """
    if device.type != CUDA:
        yield 0
        return
    frameworks = frameworks_of(tensors, device)
    stream, *rest = current_streams(frameworks, device)
    others = set(rest) - {stream}
    # A graph cannot depend on work outside it. Whoever replays it orders it.
    if others and sys.modules["cupy"].cuda.runtime.streamIsCapturing(stream):
        others = set()
    for other in others:
        order(device, other, stream)
    yield stream
    for other in others:
        order(device, stream, other)
    if any(isinstance(each, Other) for each in frameworks):
        _native.wait_for_stream(device.ordinal, stream)


def order(device: Device, first: int, then: int) -> None:
    """One of two such streams is always CuPy's, which has the calls for it."""
    cuda = sys.modules["cupy"].cuda
    with cuda.Device(device.ordinal):
        event = cuda.Event(disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, first)
        cuda.runtime.streamWaitEvent(then, event.ptr)


def wait_for_readers(written: Iterable[Any]) -> None:
    """JAX takes its arrays for immutable, so exporting one waits for its writer but not for its readers."""
    for platform in {array.platform() for array in written if is_of(array, "jax", "Array")}:
        jax = sys.modules["jax"]
        jax.block_until_ready([array for array in jax.live_arrays(platform) if not array.is_ready()])
