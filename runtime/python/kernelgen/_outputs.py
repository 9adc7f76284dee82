"""Allocates the outputs that a call leaves out. torch.compile traces this too."""

import sys
from typing import Any

from kernelgen import _native
from kernelgen._frameworks import DTYPE_NAMES, check_tensor, current_stream, device_of, exported, framework_of
from kernelgen._signature import Output, Size


def allocate_outputs(outputs: tuple[Output, ...], arguments: dict[str, Any]) -> tuple[str, ...]:
    """Gives their names. They hold old memory, so the launch must zero their padding rows.

    It leaves out one whose sizes an input fails to give, so that the library names the fault of that input.
    """
    allocated: tuple[str, ...] = ()
    for name, dtype, sizes, optional in outputs:
        if is_left_to_allocate(name, optional, arguments):
            arguments[name] = _allocated(dtype, sizes, arguments)
            allocated += (name,)
    return allocated


def is_left_to_allocate(name: str, optional: bool, arguments: dict[str, Any]) -> bool:
    """None turns an optional output off."""
    return arguments.get(name) is None and not (optional and name in arguments)


def _allocated(dtype: str, sizes: tuple[Size, ...], arguments: dict[str, Any]) -> Any:
    shape = []
    for source, rank, dimension, added in sizes:
        if source:
            name, like = source, arguments.get(source)
            known = () if like is None else getattr(like, "shape", None) or _shape_of(name, like)
            if len(known) != rank:
                return None
            added += known[dimension]
        shape.append(added)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(like, torch.Tensor):
        return like.new_empty(*shape, dtype=getattr(torch, DTYPE_NAMES[dtype]))
    check_tensor(name, like)
    device = device_of(name, like)
    return framework_of(arguments.values(), device).empty(shape, dtype, device)


def _shape_of(name: str, tensor: Any) -> tuple[int, ...]:
    check_tensor(name, tensor)
    capsule, _ = exported(name, tensor, current_stream(device_of(name, tensor), [tensor]))
    return _native.shape_in_capsule(name, capsule)
