"""Where the binaries are and which device they are checked on."""

import importlib.util
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

# Within a build folder or a packed one.
PROGRAM = Path("bin/kernelgen")
KERNEL_TESTS = Path("bin/kernel_tests")
LIBRARY = Path("lib/libkernelgen.so")
BINARIES = (PROGRAM, KERNEL_TESTS, LIBRARY)
CACHE = Path("cache")

PACKAGE = Path(__file__).resolve().parent


class BadInputError(Exception):
    """The command cannot start; it exits 2."""


class CheckError(Exception):
    """One check failed, for a reason that needs no traceback."""


def require_binaries(folder: Path) -> None:
    if missing := [str(binary) for binary in BINARIES if not (folder / binary).is_file()]:
        raise BadInputError(f"{folder} lacks {', '.join(missing)}; build with tools/test, or give --binaries")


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

    @property
    def rehearsal(self) -> bool:
        return self.device == "sim"

    def command(self, *arguments: str | Path) -> list[str]:
        """The command line of `kernelgen` on the chosen device, with JSON output."""
        arch = ["--arch", self.arch] if self.arch else []
        return [str(self.binaries / PROGRAM), *map(str, arguments), "--device", self.device, *arch, "--json"]

    def environment(self) -> dict[str, str]:
        """What every step runs under."""

        def joined(*folders: str) -> str:
            return os.pathsep.join(filter(None, folders))

        return os.environ | {
            "KERNELGEN_CACHE_DIR": str(self.scratch / CACHE),
            "LD_LIBRARY_PATH": joined(os.environ.get("LD_LIBRARY_PATH", ""), *pip_nvrtc_folders()),
            "PYTHONPATH": joined(str(PACKAGE.parent), os.environ.get("PYTHONPATH", "")),
            "PYTHONUNBUFFERED": "1",
        }
