"""The operators' models. A file here that is named after an operator defines its MODEL."""

import functools
import importlib
import pkgutil

from estimator.errors import EstimateError
from estimator.work import Model, Spec, TracedModel


@functools.cache
def models() -> dict[str, Model | TracedModel]:
    modules = {each.name: importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)}
    return {name: module.MODEL for name, module in modules.items()}


def model_for(spec: Spec) -> Model | TracedModel:
    if spec["op"] not in models():
        raise EstimateError(f"there is no model of {spec['op']}; there are {', '.join(models())}")
    return models()[spec["op"]]
