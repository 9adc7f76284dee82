"""Checks and times kernelgen on a GPU, from binaries built elsewhere, and writes one results file."""

import argparse
import re
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpu_check.operators import OPERATORS, operators_named
from gpu_check.pack import is_packed, pack
from gpu_check.runner import Step, run_steps
from gpu_check.settings import CACHE, PACKAGE, BadInputError, CheckError, Settings, require_binaries

# The shares add up to the default budget. The kernel tests come last, since they can use whatever time is left.
STEPS = (
    Step("machine", 20, "gpu_check.program_steps:machine"),
    Step("commands", 60, "gpu_check.program_steps:commands"),
    Step("launch", 10, "gpu_check.program_steps:launch"),
    Step("simulator", 80, "gpu_check.with_torch.steps:simulator"),
    Step("graph", 40, "gpu_check.with_torch.steps:graph"),
    Step("timing", 90, "gpu_check.with_torch.timing:timing"),
    Step("sanitizer", 70, "gpu_check.program_steps:sanitizer"),
    Step("kernel-tests", 110, "gpu_check.program_steps:kernel_tests"),
)


def device_name(text: str) -> str:
    if not re.fullmatch(r"sim|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"is {text!r}, but must be cuda, cuda:N or sim")
    return "cuda:0" if text == "cuda" else text


def positive_seconds(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"is {text!r}, but must be a whole number of seconds above 0")
    return int(text)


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
    parser.epilog = "`gpu-check pack DIR` gathers what a run needs into one folder; it has its own --help."
    add = parser.add_argument
    add("--device", type=device_name, default="cuda:0", help="cuda:N, or sim to rehearse (default: %(default)s)")
    add("--arch", help="the kernels' target (default: the GPU's own)")
    add("--results", type=Path, default=Path("gpu-check.json"), metavar="FILE", help="(default: %(default)s)")
    add("--budget", type=positive_seconds, default=480, metavar="SECONDS", help="for all steps (default: %(default)s)")
    add("--only", nargs="+", choices=[step.name for step in STEPS], help="run these steps, after `machine`")
    return parser.parse_args(arguments)


def parse_pack(arguments: Sequence[str]) -> argparse.Namespace:
    parser = parser_of("gpu-check pack", "Gathers stripped binaries and this tool into one folder of under 50 MB.")
    parser.add_argument("folder", type=Path, help="a new folder, or an earlier pack to replace")
    parser.add_argument("--warm", metavar="ARCH[,ARCH]", help="add a cache with the kernels of this tool's cases")
    return parser.parse_args(arguments)


def run_command(options: argparse.Namespace) -> int:
    require_binaries(options.binaries)
    if options.results.is_dir() or not options.results.parent.is_dir():
        raise BadInputError(f"--results is {options.results}, but must be a file in a folder that exists")
    steps = [step for step in STEPS if not options.only or step.name in ("machine", *options.only)]
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        settings = Settings(options.binaries.resolve(), Path(scratch), options.device, options.arch, options.operators)
        if (settings.binaries / CACHE).is_dir():
            shutil.copytree(settings.binaries / CACHE, settings.scratch / CACHE)
        results = run_steps(steps, settings, options.budget, options.results)
    subject = "The rehearsal on the simulator" if settings.rehearsal else f"The check on {settings.device}"
    ending = "passed" if results.passed else "FAILED"
    print(f"{subject} {ending}: {', '.join(f'{step.name} {step.status}' for step in results.steps)}.")
    print(f"Results are in {options.results}.")
    return 0 if results.passed else 1


def pack_command(options: argparse.Namespace) -> int:
    require_binaries(options.binaries)
    size = pack(options.binaries, options.folder.resolve(), options.warm, operators_named(options.operators))
    print(f"Packed {size / 1e6:.1f} MB. On the machine with the GPU, run: python3 {options.folder}/gpu-check")
    return 0


def main(arguments: Sequence[str]) -> int:
    try:
        if arguments and arguments[0] == "pack":
            return pack_command(parse_pack(arguments[1:]))
        return run_command(parse_run(arguments))
    except (BadInputError, CheckError, OSError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2 if isinstance(error, BadInputError) else 1
