"""What the operators make their random tensors from."""

import math
from itertools import accumulate

import torch

from gpu_check.cases import Spec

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
