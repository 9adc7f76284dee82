"""What tools/estimate expects of the timed calls, so that a run on a GPU shows how far off it is."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from estimator.cache import cached
from estimator.cards import CARDS, Fit, card_for
from estimator.errors import EstimateError
from estimator.program import Operator, estimate_call

from gpu_check.cases import Case
from gpu_check.programs import compile_spec
from gpu_check.results import Check
from gpu_check.settings import PROGRAM, Settings
from gpu_check.tasks import Job


def estimate(settings: Settings, case: Case) -> dict[str, Any]:
    """The cache is in the run's scratch folder, so its key needs only what varies within a run."""
    key = json.dumps([case.spec, case.shape, settings.target]).encode()
    return cached([key], lambda: work_out(settings, case))


def work_out(settings: Settings, case: Case) -> dict[str, Any]:
    """For the card that the GPU's name shows, or else for the first that runs the target."""
    try:
        card = card_for(next((name for name in CARDS if name in settings.gpu_name), None), settings.target)
        card = replace(card, sms=settings.sm_count or card.sms)
        with Operator(settings.binaries / PROGRAM, json.dumps(case.spec), card, settings.target) as operator:
            found = estimate_call(operator.calls([case.shape])[0], card, Fit.stored())
    except EstimateError as error:
        return {"unavailable": str(error)}
    kernels = {launch.kernel: round(launch.estimated_us, 1) for launch in found.launches}
    return {"estimated_us": round(found.estimated_us, 1), "bound": found.bound, "card": card.name, "kernels": kernels}


def prepare(job: Job, cases: Sequence[Case]) -> None:
    """Compiles the kernels of one spec and estimates its cases, side by side with others, so `timing` need not."""

    def check(name: str) -> Check:
        found = [estimate(job.settings, case) for case in cases]
        if reason := found[0].get("unavailable"):
            return Check(name, "skipped", reason)
        return Check(name, "passed", "its cases are estimated")

    compile_spec(job, cases[0].spec)
    job.check(f"estimate {cases[0].spec['name']}", check)
