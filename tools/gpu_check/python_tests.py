"""Runs the Python package's tests that need a GPU, with a check for each test."""

import importlib
import os
from pathlib import Path
from typing import Any

from gpu_check.results import Check, excerpt
from gpu_check.settings import Settings, python_tests
from gpu_check.tasks import Job, Task

ALONE_MARK = "whole_gpu"


def plan(settings: Settings, alone: bool) -> list[Task]:
    folder = python_tests(settings.binaries)
    files = sorted([*folder.glob("gpu_test.py"), *folder.glob("*_gpu_test.py")])
    return [
        Task(file.name, f"{__name__}:run", (file, alone), torch=True)
        for file in files
        if not alone or f"mark.{ALONE_MARK}" in file.read_text(encoding="utf-8")
    ]


class Reporter:
    """A plugin of pytest."""

    def __init__(self, job: Job, alone: bool) -> None:
        self.job, self.alone = job, alone
        self.reports: list[Any] = []

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed and report.nodeid not in self.job.done:
            self.end(report.nodeid, [report])

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        own = [item for item in items if bool(item.get_closest_marker(ALONE_MARK)) == self.alone]
        if items and not own:
            self.job.end(Check(items[0].path.name, "skipped", "its tests run in the other Python step"))
        items[:] = [item for item in own if item.nodeid not in self.job.done]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.reports = []
        self.job.begin(nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.reports.append(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.end(nodeid, self.reports)

    def end(self, name: str, reports: list[Any]) -> None:
        if failure := next((report.longreprtext for report in reports if report.failed), None):
            causes = [line[1:].strip() for line in failure.splitlines() if line.startswith("E ")]
            check = Check(name, "failed", next(iter(causes), "failed"), log=excerpt(failure))
        elif skip := next((report for report in reports if report.skipped), None):
            check = Check(name, "skipped", skip.longrepr[2] if isinstance(skip.longrepr, tuple) else "expected to fail")
        else:
            check = Check(name, "passed", "passed")
        self.job.end(check)


def visible_gpu(device: str) -> str:
    """The tests use cuda:0, so the chosen GPU becomes the only one. A rehearsal shows them none."""
    if device == "sim":
        return ""
    ordinal = int(device.removeprefix("cuda:"))
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[ordinal] if listed else str(ordinal)


def run(job: Job, file: Path, alone: bool) -> None:
    try:
        pytest = importlib.import_module("pytest")
    except ImportError:
        job.end(Check(file.name, "skipped", "pytest is not installed"))
        return
    if job.settings.device != "cuda:0":
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpu(job.settings.device)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-q", "--capture=no", "--tb=short", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    folders = [f"--rootdir={file.parent}", f"--basetemp={job.settings.scratch / f'pytest-{os.getpid()}'}"]
    pytest.main([str(file), *options, *folders], plugins=[Reporter(job, alone)])
