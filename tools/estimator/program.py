"""Asks the `kernelgen` command for a spec's cubins and its real plans, and estimates those."""

import json
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from estimator.bounds import Estimate, estimate, with_roofline
from estimator.cards import Card, Fit
from estimator.errors import EstimateError
from estimator.ops import model_for
from estimator.tracing import trace_call
from estimator.work import Call, Kernel, Lengths, Model, PlannedLaunch, TracedModel


class Operator:
    """One spec, given as JSON text, on one card."""

    def __init__(self, program: Path, spec: str, card: Card, arch: str | None = None) -> None:
        self.program, self.spec, self.card, self.arch = program, spec, card, arch or card.arches[0]
        self.folder = tempfile.TemporaryDirectory()
        self.compiled: dict[str, Any] = {}
        self.kernels: dict[str, Kernel] = {}

    def __enter__(self) -> "Operator":
        return self

    def __exit__(self, *_: object) -> None:
        self.folder.cleanup()

    def run(self, command: str, *arguments: str) -> Any:
        words = [str(self.program), command, "-", *arguments, "--arch", self.arch, "--device", "sim", "--json"]
        try:
            ended = subprocess.run(words, input=self.spec, capture_output=True, text=True, check=False)
        except OSError as error:
            raise EstimateError(f"cannot run {self.program}: {error.strerror}; build it, or give --program") from error
        if ended.returncode != 0:
            raise EstimateError(ended.stderr.strip() or f"kernelgen {command} exited with status {ended.returncode}")
        return json.loads(ended.stdout)

    def kernel(self, launch: Any) -> Kernel:
        key = launch["key"]
        if not self.compiled:
            report = self.run("compile", "--emit", "cuda,cubin", "--out", self.folder.name)
            self.compiled = {kernel["key"]: kernel for kernel in report["kernels"]}
        if key not in self.kernels:
            (cubin,) = Path(self.folder.name).glob(f"*-{key[:12]}.cubin")
            source = cubin.with_suffix(".cu").read_text(encoding="utf-8")
            config = {name: int(value) for name, value in re.findall(r"(\w+) = (\d+)[,;}]", source)}
            resources = self.compiled[key]["registers"], self.compiled[key]["shared_bytes"]
            self.kernels[key] = Kernel(launch["name"], cubin, launch["threads"], *resources, config)
        return self.kernels[key]

    def calls(self, shapes: Sequence[str], *, hints: bool = True, table_pages: int | None = None) -> list[Call]:
        flags = ["--sm-count", str(self.card.sms), *(f"--shape={shape}" for shape in shapes)]
        flags += ["--hints"] * hints + [f"--table-pages={table_pages}"] * (table_pages is not None)
        report = self.run("plan", *flags)
        if isinstance(model := model_for(report["spec"]), Model):
            model.check(report["spec"])
        if report["spec"]["op"] != "attention" and any("tensors" not in plan for plan in report["results"]):
            raise EstimateError(f"the plans of {self.program} lack the kernels' arguments; it needs a newer build")
        return [
            Call(
                report["spec"],
                plan["shape"],
                [Lengths(run["q"], run["kv"]) for run in plan["sequences"] for _ in range(run["batch"])],
                [
                    PlannedLaunch(self.kernel(each), each["blocks"], each["division"], each.get("argument", {}))
                    for each in plan["launches"]
                ],
                plan.get("tensors", {}),
                plan["workspace_bytes"],
                self.program,
            )
            for plan in report["results"]
        ]


def estimate_call(call: Call, card: Card, fit: Fit) -> Estimate:
    model = model_for(call.spec)
    if isinstance(model, TracedModel):
        return with_roofline(call.shape, trace_call(call, model, card, fit), model.useful(call), card)
    return estimate(call.shape, model.launches(call), model.useful(call), card, fit)
