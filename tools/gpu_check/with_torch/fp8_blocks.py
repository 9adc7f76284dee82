"""Blocks of 128 fp8 codes under one fp32 scale, as the bytes that the caches of MLA and the indexer hold."""

import torch

BLOCK_VALUES = 128
LARGEST_CODE = 448
CODE_DEVIATION = 100
NAN_BYTE = 255  # in every floating-point type


def random_codes(tokens: int, blocks: int) -> torch.Tensor:
    codes = (CODE_DEVIATION * torch.randn(tokens, blocks * BLOCK_VALUES)).clamp(-LARGEST_CODE, LARGEST_CODE)
    return codes.to(torch.float8_e4m3fn).view(torch.uint8)


def random_scales(tokens: int, blocks: int) -> torch.Tensor:
    """They give values of about 1. Readers take any scale, so these are no powers of two."""
    return ((0.5 + torch.rand(tokens, blocks)) / CODE_DEVIATION).view(torch.uint8)


def decoded(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    factors = scales.view(torch.float32).repeat_interleave(BLOCK_VALUES, dim=-1)
    return codes.view(torch.float8_e4m3fn).to(dtype) * factors


def quantised(blocks: torch.Tensor) -> torch.Tensor:
    """The values that a reader finds once the last dimension has been written as a block."""
    scales = (blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / LARGEST_CODE).log2().ceil().exp2()
    return (blocks / scales).to(torch.float8_e4m3fn).to(blocks.dtype) * scales
