"""Checks and times kernelgen on a GPU, from binaries built elsewhere, and writes one results file."""

import argparse
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpu_check.operators import OPERATORS, operators_named
from gpu_check.pack import PYTHON_VERSIONS, is_packed, pack
from gpu_check.processes import set_up_fork_server
from gpu_check.results import Check, Results
from gpu_check.runner import Run
from gpu_check.settings import CACHE, PACKAGE, BadInputError, CheckError, Settings, require_binaries
from gpu_check.steps import STEPS, phases_with
from gpu_check.tables import Measurements, rewrite, tables_of

CHECK_SECONDS = 30
REHEARSAL_CHECK_SECONDS = 300
MOST_JOBS = 16
MIB_FOR_A_JOB = 4096  # of the GPU's memory: a CUDA context, PyTorch's kernels and a test's tensors


def device_name(text: str) -> str:
    if not re.fullmatch(r"sim|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"is {text!r}, but must be cuda, cuda:N or sim")
    return "cuda:0" if text == "cuda" else text


def positive_seconds(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"is {text!r}, but must be a whole number of seconds above 0")
    return int(text)


def positive_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"is {text!r}, but must be a whole number above 0")
    return int(text)


def python_version(text: str) -> str:
    if not re.fullmatch(r"3\.\d+", text):
        raise argparse.ArgumentTypeError(f"is {text!r}, but must be a version such as 3.12")
    return text


def parser_of(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=command, description=description)
    default = PACKAGE.parent if is_packed(PACKAGE.parent) else PACKAGE.parent.parent / "build"
    parser.add_argument(
        "--binaries", type=Path, default=default, metavar="DIR", help="a build or packed folder (default: %(default)s)"
    )
    names = [operator.name for operator in OPERATORS]
    parser.add_argument(
        "--operators", nargs="+", choices=names, metavar="OP", help=f"take only the cases of these: {', '.join(names)}"
    )
    return parser


def parse_run(arguments: Sequence[str]) -> argparse.Namespace:
    parser = parser_of("gpu-check", __doc__)
    parser.epilog = (
        "`gpu-check pack DIR` gathers what a run needs into one folder, and `gpu-check tables FILE` prints a run's "
        "times as tables. Both take --help."
    )
    add = parser.add_argument
    add("--device", type=device_name, default="cuda:0", help="cuda:N, or sim to rehearse (default: %(default)s)")
    add("--arch", help="the kernels' target (default: the GPU's own)")
    add("--results", type=Path, default=Path("gpu-check.json"), metavar="FILE", help="(default: %(default)s)")
    add("--budget", type=positive_seconds, default=480, metavar="SECONDS", help="for all steps (default: %(default)s)")
    add("--deadline", type=positive_seconds, metavar="SECONDS", help=f"for a usual check (default: {CHECK_SECONDS})")
    add("--jobs", type=positive_count, metavar="N", help="processes side by side (default: one for each core)")
    add("--only", nargs="+", choices=STEPS, help="run these steps, after `machine`")
    return parser.parse_args(arguments)


def parse_pack(arguments: Sequence[str]) -> argparse.Namespace:
    parser = parser_of("gpu-check pack", "Gathers binaries, the Python package and this tool into under 50 MB.")
    parser.add_argument("folder", type=Path, help="a new folder, or an earlier pack to replace")
    parser.add_argument("--warm", metavar="ARCH[,ARCH]", help="add a cache with the kernels of this tool's cases")
    parser.add_argument(
        "--python",
        nargs="*",
        type=python_version,
        default=PYTHON_VERSIONS,
        metavar="VERSION",
        help=f"download nanobind's backend for these Pythons (default: {' '.join(PYTHON_VERSIONS)})",
    )
    return parser.parse_args(arguments)


def parse_tables(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check tables", description="Prints measured times as Markdown tables.")
    add = parser.add_argument
    add("results", nargs="+", type=Path, help="results files of one card; a later one's times replace an earlier one's")
    add("--into", nargs="+", type=Path, metavar="PAGE", help="rewrite the marked tables of these pages instead")
    return parser.parse_args(arguments)


def usual_jobs(cards: Check) -> int:
    sizes = [re.fullmatch(r"(\d+) MiB", card["memory.total"]) for card in cards.figures.get("cards", [])]
    room = [max(1, int(size[1]) // MIB_FOR_A_JOB) for size in sizes if size]
    return min(len(os.sched_getaffinity(0)), MOST_JOBS, *room)


def run_phases(options: argparse.Namespace, settings: Settings) -> Results:
    """The steps stay pending if the first finds that kernelgen cannot use the device."""
    run = Run(phases_with(options.only), settings.device, options.budget, options.results)
    check_seconds = options.deadline or (REHEARSAL_CHECK_SECONDS if settings.rehearsal else CHECK_SECONDS)
    set_up_fork_server(settings)
    run.next_phase(settings, MOST_JOBS, check_seconds)
    found = {check.name: check for check in run.results.steps[0].checks}
    if found["kernelgen"].status == "passed":
        doctor = found["kernelgen"].figures
        settings = replace(settings, target=doctor["target"]["arch"])
        for gpu in doctor["gpus"]:
            if gpu["device"] == settings.device:
                settings = replace(settings, gpu_name=gpu["name"], sm_count=gpu["sms"])
        while run.phases_left:
            run.next_phase(settings, options.jobs or usual_jobs(found["cards"]), check_seconds)
    return run.results


def run_command(options: argparse.Namespace) -> int:
    require_binaries(options.binaries)
    if options.results.is_dir() or not options.results.parent.is_dir():
        raise BadInputError(f"--results is {options.results}, but must be a file in a folder that exists")
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        settings = Settings(options.binaries.resolve(), Path(scratch), options.device, options.arch, options.operators)
        if (settings.binaries / CACHE).is_dir():
            shutil.copytree(settings.binaries / CACHE, settings.scratch / CACHE)
        results = run_phases(options, settings)
    subject = "The rehearsal on the simulator" if settings.rehearsal else f"The check on {settings.device}"
    ending = "passed" if results.passed else "FAILED"
    print(f"{subject} {ending}: {', '.join(f'{step.name} {step.status}' for step in results.steps)}.")
    print(f"Results are in {options.results}.")
    return 0 if results.passed else 1


def pack_command(options: argparse.Namespace) -> int:
    require_binaries(options.binaries)
    size = pack(
        options.binaries, options.folder.resolve(), options.warm, operators_named(options.operators), options.python
    )
    print(f"Packed {size / 1e6:.1f} MB. On the machine with the GPU, run: python3 {options.folder}/gpu-check")
    return 0


def tables_command(options: argparse.Namespace) -> int:
    measurements = Measurements(options.results)
    tables = tables_of(measurements)
    if options.into:
        rewrite(options.into, tables)
    else:
        print(*(f"{name}\n\n{table}" for name, table in tables.items()), sep="\n", end="")
    if untimed := measurements.untimed():
        print(f"gpu-check: these cases were not timed, and have no row: {'; '.join(untimed)}", file=sys.stderr)
    return 0


def main(arguments: Sequence[str]) -> int:
    try:
        if arguments and arguments[0] == "pack":
            return pack_command(parse_pack(arguments[1:]))
        if arguments and arguments[0] == "tables":
            return tables_command(parse_tables(arguments[1:]))
        return run_command(parse_run(arguments))
    except (BadInputError, CheckError, OSError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInputError) else 1
    except KeyboardInterrupt:
        print("gpu-check: interrupted; the results so far are in the results file", file=sys.stderr)
        return 1
