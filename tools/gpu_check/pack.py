"""Gathers all that a run needs into one small folder."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from gpu_check.cases import Operator, write_spec
from gpu_check.operators import OPERATORS
from gpu_check.settings import (
    BINARIES,
    CACHE,
    PACKAGE,
    PACKAGES,
    PROGRAM,
    PYTHON,
    PYTHON_EXAMPLES,
    PYTHON_TESTS,
    BadInputError,
    CheckError,
    python_tests,
)

MOST_BYTES = 50_000_000
ENTRY = "gpu-check"
PYTHON_VERSIONS = ("3.11", "3.12", "3.13", "3.14")


def run_tool(*command: str | Path) -> None:
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    if ended.returncode != 0:
        raise CheckError(f"{Path(command[0]).name} exited with status {ended.returncode}: {ended.stderr.strip()}")


def warm_cache(folder: Path, arches: str, operators: Sequence[Operator]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        specs = [write_spec(spec, Path(scratch)) for operator in operators for spec in operator.specs]
        run_tool(folder / PROGRAM, "compile", *specs, "--arch", arches, "--cache-dir", folder / CACHE)


def gather(binaries: Path, folder: Path) -> None:
    for binary in BINARIES:
        (folder / binary).parent.mkdir(parents=True, exist_ok=True)
        run_tool("strip", "-o", folder / binary, binaries / binary)
    shutil.copy(PACKAGE.parent / ENTRY, folder)
    for package in PACKAGES:
        shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("__pycache__", "*.cpp", "*.txt"))


def gather_package(binaries: Path, folder: Path, python_versions: Sequence[str]) -> None:
    """The extension serves every Python. Its backend does not, so the pack takes one for each version."""
    package = folder / PYTHON / "kernelgen"
    shutil.copytree(binaries / PYTHON / "kernelgen", package, ignore=shutil.ignore_patterns("__pycache__", "bin"))
    (package / PROGRAM).parent.mkdir()
    (package / PROGRAM).symlink_to("../../.." / PROGRAM)
    root = python_tests(binaries).parents[len(PYTHON_TESTS.parts) - 1]
    for sources in (PYTHON_TESTS, PYTHON_EXAMPLES):
        shutil.copytree(root / sources, folder / sources, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    with tempfile.TemporaryDirectory() as wheels:
        download = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--dest", wheels]
        for version in python_versions:
            run_tool(*download, "--python-version", version, "nanobind-backend")
        for wheel in Path(wheels).iterdir():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder / PYTHON)


def is_packed(folder: Path) -> bool:
    return all((folder / file).is_file() for file in (ENTRY, PROGRAM))


def check_destination(destination: Path) -> None:
    """Only an earlier pack is replaced, and only if nothing has been added to it."""
    if not destination.exists():
        return
    own = [ENTRY, *(package.name for package in PACKAGES)]
    own += [path.parts[0] for path in (*BINARIES, CACHE, PYTHON, PYTHON_TESTS, PYTHON_EXAMPLES)]
    names = [entry.name for entry in destination.iterdir()] if destination.is_dir() else [destination.name]
    if strangers := sorted(name for name in names if name not in own or not is_packed(destination)):
        raise BadInputError(f"packing into {destination} would delete {strangers[0]}; give a new folder")


def pack(
    binaries: Path,
    destination: Path,
    warm_arches: str | None,
    operators: Sequence[Operator] = OPERATORS,
    python_versions: Sequence[str] = PYTHON_VERSIONS,
    most_bytes: int = MOST_BYTES,
) -> int:
    """Returns the folder's size. It appears whole or not at all."""
    check_destination(destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as staging:
        folder = Path(staging) / "pack"
        gather(binaries, folder)
        if (binaries / PYTHON / "kernelgen").is_dir():
            gather_package(binaries, folder, python_versions)
        if warm_arches:
            warm_cache(folder, warm_arches, operators)
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file() and not file.is_symlink())
        if size >= most_bytes:
            raise CheckError(f"the packed folder would hold {size:,} bytes, but must stay under {most_bytes:,}")
        if destination.exists():
            destination.rename(Path(staging) / "earlier")
        folder.rename(destination)
    return size
