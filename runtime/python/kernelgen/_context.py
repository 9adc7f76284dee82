import functools
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from kernelgen import _native
from kernelgen._documents import PathLike, encoded_path, fixed_path, fixed_path_list
from kernelgen._errors import BadInputError
from kernelgen._program import nvidia_packages
from kernelgen._values import whole

_native.set_python_packages(os.fsencode(nvidia_packages()))

# A traced graph names its context by number. The default one has the same number in every process.
DEFAULT_SERIAL = 0
_serials = itertools.count(DEFAULT_SERIAL + 1)
_by_serial: "weakref.WeakValueDictionary[int, Context]" = weakref.WeakValueDictionary()
_defaults: "dict[int, Context]" = {}


class Counters(NamedTuple):
    """What has become of a context's requests for kernels. A launch whose kernels are loaded makes none."""

    hits: int
    misses: int
    compiles: int


class Context:
    """Holds the options and the kernel cache. One serves all devices and threads.

    The options are those of the C API, and KERNELGEN_* variables stand in for those that are left out.
    """

    def __init__(
        self,
        *,
        cache_dir: PathLike | None = None,
        cache_path: PathLike | Sequence[PathLike] | None = None,
        arch: str | None = None,
        sm_count: int = 0,
        no_compile: bool = False,
        check_metadata: bool = False,
        portable: bool = False,
    ) -> None:
        if isinstance(cache_path, str | os.PathLike):
            cache_path = [cache_path]
        folder = None if cache_dir is None else encoded_path(cache_dir)
        layers = None if cache_path is None else b":".join(map(encoded_path, cache_path))
        arch, sm_count = None if arch is None else str(arch), whole("sm_count", sm_count)
        flags = {"no_compile": bool(no_compile), "check_metadata": bool(check_metadata), "portable": bool(portable)}
        self._native = _native.Context(folder, layers, arch, sm_count, *flags.values())
        variables = path_variables()
        if folder:
            variables["KERNELGEN_CACHE_DIR"] = fixed_path(os.fsdecode(folder))
        if layers is not None:
            variables["KERNELGEN_CACHE_PATH"] = fixed_path_list(os.fsdecode(layers))
        self._variables = variables  # with which another process finds the same files
        self._options: dict[str, Any] = {"arch": arch, "sm_count": sm_count, **flags}
        # A copy reads the variables afresh, as it may be on another machine, but a relative one would move.
        if folder or variables["KERNELGEN_CACHE_DIR"] != os.environ.get("KERNELGEN_CACHE_DIR", ""):
            self._options["cache_dir"] = variables["KERNELGEN_CACHE_DIR"]
        if layers is not None or variables["KERNELGEN_CACHE_PATH"] != os.environ.get("KERNELGEN_CACHE_PATH", ""):
            self._options["cache_path"] = variables["KERNELGEN_CACHE_PATH"]
        self._serial = next(_serials)
        _by_serial[self._serial] = self

    def counters(self) -> Counters:
        return Counters(*self._native.counters())

    def check(self) -> None:
        """Raises BadInputError if a kernel has met wrong metadata on a GPU, as the next call would.

        It waits for nothing. Call it after synchronising with a CUDA graph's replay, or with a last call.
        """
        self._native.check()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Callable[[], "Context"], tuple[()]]:
        return functools.partial(Context, **self._options), ()


def path_variables() -> dict[str, str]:
    """The variables that lead a context to its files, with their paths made absolute. Empty stands for unset."""
    variables = {name: fixed_path(os.environ.get(name, "")) for name in ("KERNELGEN_CACHE_DIR", "HOME")}
    variables["XDG_CACHE_HOME"] = os.environ.get("XDG_CACHE_HOME", "")  # ignored if it is relative
    variables["KERNELGEN_CACHE_PATH"] = fixed_path_list(os.environ.get("KERNELGEN_CACHE_PATH", ""))
    # A bare name is the loader's to find.
    if (nvrtc := os.environ.get("KERNELGEN_NVRTC", "")) and ("/" in nvrtc or os.path.isdir(nvrtc)):
        variables["KERNELGEN_NVRTC"] = fixed_path(nvrtc)
    return variables


def default_context() -> Context:
    """The context of all that is given none. It reads the KERNELGEN_* variables when it is first used."""
    # No lock, which a forked child could find held. Threads that race each make one, and the first is kept.
    return _defaults.get(DEFAULT_SERIAL) or _defaults.setdefault(DEFAULT_SERIAL, Context())


def native_context(context: Context | None) -> _native.Context:
    if context is not None and not isinstance(context, Context):
        raise BadInputError(f"context is {context!r}, but must be a kernelgen.Context")
    return (context or default_context())._native


def serial_of(context: Context | None) -> int:
    return DEFAULT_SERIAL if context is None else context._serial


def context_numbered(serial: int) -> Context | None:
    """The inverse of serial_of, for a context that is still alive."""
    return None if serial == DEFAULT_SERIAL else _by_serial[serial]
