"""Runs GoogleTest's program `kernel_tests`, with a check for each test."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence

from gpu_check.results import Check, Status, excerpt
from gpu_check.settings import KERNEL_TESTS, CheckError, Settings
from gpu_check.tasks import Job, Task

# These only compile, so a GPU adds nothing to them.
WITHOUT_LAUNCHES = "*Spills*"
TESTS_FOR_A_TASK = 6
LISTING_SECONDS = 30
START = re.compile(r"\[ RUN +\] (\S+)")
ENDING = re.compile(r"\[ +(OK|FAILED|SKIPPED) +\] .* \(\d+ ms\)$")
STATUSES: dict[str, Status] = {"OK": "passed", "FAILED": "failed", "SKIPPED": "skipped"}


def suites_of(settings: Settings) -> dict[str, list[str]]:
    command = [str(settings.binaries / KERNEL_TESTS), "--gtest_list_tests", f"--gtest_filter=-{WITHOUT_LAUNCHES}"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=LISTING_SECONDS, check=True).stdout
    except (OSError, subprocess.SubprocessError) as error:
        raise CheckError(f"the tests cannot be listed: {error}") from error
    blocks = re.findall(r"^(\S+)\.(?: +#.*)?\n((?:  .*\n)+)", listing, re.MULTILINE)
    if not blocks:
        raise CheckError("the program lists no test")
    return {suite: [f"{suite}.{line.split()[0]}" for line in lines.splitlines()] for suite, lines in blocks}


def plan(settings: Settings) -> Iterator[Task]:
    """The largest suites come first, so that no core is left alone with one at the end."""
    for suite, tests in sorted(suites_of(settings).items(), key=lambda item: -len(item[1])):
        for first in range(0, len(tests), TESTS_FOR_A_TASK):
            yield Task(suite, f"{__name__}:run", (tests[first : first + TESTS_FOR_A_TASK],), suite)


def run(job: Job, tests: Sequence[str]) -> None:
    """Reads GoogleTest's output as it comes, which unlike its report file is there after a crash too."""
    settings = job.settings
    left = [test for test in tests if test not in job.done]
    if not left:
        return
    os.environ["KERNELGEN_TEST_DEVICE"] = settings.device
    if settings.arch:
        os.environ["KERNELGEN_TEST_ARCH"] = settings.arch
    command = [str(settings.binaries / KERNEL_TESTS), f"--gtest_filter={':'.join(left)}", "--gtest_color=no"]
    running, report = "", ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as program:
        for line in program.stdout or ():
            print(line, end="")
            if start := START.search(line):
                running, report = start[1], ""
                job.begin(running)
            elif running and (ending := ENDING.search(line)):
                status = STATUSES[ending[1]]
                summary = report.strip().rpartition("\n")[2] if status == "skipped" else status
                job.end(Check(running, status, summary, log=excerpt(report) if status == "failed" else ""))
                left.remove(running)
                running = ""
            else:
                report += line
    if program.returncode != 0 or left:
        summary = f"the program exited with status {program.returncode}, with {len(left)} tests left"
        job.end(Check(running, "failed", summary, log=excerpt(report)))
