"""Compares results."""

from collections.abc import Callable

import torch

from gpu_check.settings import CheckError
from gpu_check.with_torch.library import Tensors

# From a label for failures, an actual tensor and an expected one, to their error.
Measure = Callable[[str, torch.Tensor, torch.Tensor], float]


def relative_error(label: str, actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The RMS error over the RMS value. NaN marks what is never written, so it must stand in the same places."""
    expected = expected.to(actual.device).reshape(actual.shape).float()
    written = ~expected.isnan()
    strays = torch.where(written, ~actual.isfinite(), ~actual.isnan())
    if strays.any():
        index = tuple(strays.nonzero()[0].tolist())
        raise CheckError(f"{label}: element {list(index)} is {actual[index].item()}, not {expected[index].item()}")
    return float((actual.float() - expected).nan_to_num().norm() / expected.nan_to_num().norm())


def errors_within(
    tolerances: dict[str, float], measure: Measure, actual: Tensors, expected: Tensors, source: str
) -> dict[str, float]:
    """The error of each tensor that `source` gave. Fails if one is too large."""
    errors = {}
    for name, tensor in expected.items():
        label = f"{name} against {source}"
        errors[name] = measure(label, actual[name], tensor)
        if not errors[name] <= tolerances[name]:
            raise CheckError(f"{label}: the error is {errors[name]:.1e}, but must be at most {tolerances[name]:.1e}")
    return errors


def errors_text(errors: dict[str, float]) -> str:
    return ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
