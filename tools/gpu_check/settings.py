"""Where the binaries are and which device they are checked on."""

import functools
import importlib.util
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

# Within a build folder or a packed one.
PROGRAM = Path("bin/kernelgen")
KERNEL_TESTS = Path("bin/kernel_tests")
REFERENCE_PROBE = Path("bin/reference_probe")
SASS_TRACER = Path("bin/sass_tracer")
BINARIES = (PROGRAM, KERNEL_TESTS, REFERENCE_PROBE, SASS_TRACER)
CACHE = Path("cache")
PYTHON = Path("python")  # holds the package kernelgen
PYTHON_TESTS = Path("tests/runtime/python")  # within a packed folder or the checkout
PYTHON_EXAMPLES = Path("examples/python")  # likewise; some of those tests import them

PACKAGE = Path(__file__).resolve().parent
PACKAGES = (PACKAGE, PACKAGE.with_name("estimator"))


class BadInputError(Exception):
    """The command cannot start; it exits 2."""


class CheckError(Exception):
    """One check failed, for a reason that needs no traceback."""


def python_tests(binaries: Path) -> Path:
    packed = binaries / PYTHON_TESTS
    return packed if (packed / "conftest.py").is_file() else PACKAGE.parent.parent / PYTHON_TESTS


def require_binaries(folder: Path) -> None:
    if missing := [str(binary) for binary in BINARIES if not (folder / binary).is_file()]:
        raise BadInputError(f"{folder} lacks {', '.join(missing)}; build with tools/test, or give --binaries")


@functools.cache
def pip_nvrtc_folders() -> list[str]:
    """PyTorch's packages bring an NVRTC, which may be the machine's only one."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = nvidia.submodule_search_locations if nvidia else None
    return sorted({str(file.parent) for root in roots or [] for file in Path(root).glob("*/lib/libnvrtc.so.*")})


@dataclass(frozen=True)
class Settings:
    binaries: Path
    scratch: Path
    device: str  # "cuda:N" or "sim"
    arch: str | None  # None: the GPU's own
    operators: Collection[str] | None = None  # None: all
    target: str | None = None  # `arch` or the GPU's own, once the machine has been examined
    gpu_name: str = ""  # these two are known then too, except in a rehearsal
    sm_count: int = 0

    def portable(self) -> "Settings":
        target = self.target and self.target.removesuffix("a")
        return replace(self, arch=target, target=target)

    @property
    def has_package(self) -> bool:
        return (self.binaries / PYTHON / "kernelgen").is_dir()

    @property
    def rehearsal(self) -> bool:
        return self.device == "sim"

    def command(self, *arguments: str | Path) -> list[str]:
        """The command line of `kernelgen` on the chosen device, with JSON output."""
        arch = ["--arch", self.arch] if self.arch else []
        return [str(self.binaries / PROGRAM), *map(str, arguments), "--device", self.device, *arch, "--json"]

    def environment(self) -> dict[str, str]:
        """What every task adds to its environment."""

        def joined(*lists: str) -> str:
            return os.pathsep.join(dict.fromkeys(filter(None, os.pathsep.join(lists).split(os.pathsep))))

        own_packages = str(PACKAGE.parent), str(self.binaries / PYTHON)
        return {
            "KERNELGEN_CACHE_DIR": str(self.scratch / CACHE),
            "KERNELGEN_ESTIMATE_CACHE": str(self.scratch / "estimates"),
            "LD_LIBRARY_PATH": joined(os.environ.get("LD_LIBRARY_PATH", ""), *pip_nvrtc_folders()),
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": joined(*own_packages, os.environ.get("PYTHONPATH", "")),
            "PYTHONUNBUFFERED": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX would take most of the GPU from the other tasks
        }
