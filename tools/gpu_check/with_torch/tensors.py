"""What the operators make their random tensors from."""

import math
from itertools import accumulate

import torch

from gpu_check.cases import Case, Spec
from gpu_check.with_torch.library import Tensors

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def dtype_of(spec: Spec) -> torch.dtype:
    return DTYPES[spec.get("dtype", "bf16")]


def offsets(lengths: list[int]) -> torch.Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def random_rows(spec: Spec, row_shape: tuple[int, ...], used: int, rows: int) -> torch.Tensor:
    """The rows past `used` are NaN."""
    tensor = torch.randn(rows, *row_shape, dtype=dtype_of(spec))
    tensor[used:] = math.nan
    return tensor


def with_padding(results: Tensors, tensors: Tensors) -> Tensors:
    """Each result's rows, and then the rows of the call's tensor that no sequence has."""
    return {name: torch.cat([rows, tensors[name][len(rows) :].to(rows.dtype)]) for name, rows in results.items()}


def rows_by_sequence(case: Case, tensor: torch.Tensor) -> list[torch.Tensor]:
    """Views of the rows of each sequence's new tokens."""
    lengths = [q for q, _ in case.batch]
    return list(tensor[: sum(lengths)].split(lengths))
