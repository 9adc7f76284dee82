"""Rows of the best-scoring positions, and how far two such selections are apart."""

import math

import torch
from torch.nn.functional import pad

from gpu_check.cases import Lengths
from gpu_check.settings import CheckError

NONE = -1
UNWRITTEN = -2


def hidden_positions(lengths: Lengths, width: int, device: torch.device) -> torch.Tensor:
    """[q, width]: those after each new token's own."""
    own = torch.arange(lengths.kv - lengths.q, lengths.kv, device=device)
    return torch.arange(width, device=device) > own[:, None]


def best_positions(scores: torch.Tensor, topk: int) -> torch.Tensor:
    """In ascending order, and then NONE. A score of minus infinity hides its position."""
    width = max(scores.shape[1], topk)
    best, positions = pad(scores, (0, width - scores.shape[1]), value=-math.inf).topk(topk, sorted=False)
    ascending = positions.masked_fill(best == -math.inf, width).sort().values
    return ascending.masked_fill(ascending == width, NONE).int()


def selected(label: str, indices: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Which of `scores` are in `indices`. Fails on a malformed row, or a written one past those that have scores."""
    rows, width = scores.shape
    visible = pad(scores.isfinite().sum(1), (0, len(indices) - rows))[:, None]
    listed = torch.arange(indices.shape[1], device=indices.device) < visible
    previous = pad(indices[:, :-1], (1, 0), value=NONE)
    filler = torch.where(visible > 0, NONE, UNWRITTEN)
    faults = torch.where(listed, (indices <= previous) | (indices >= visible), indices != filler)
    if faults.any():
        row, entry = faults.nonzero()[0].tolist()
        position = f"over {previous[row, entry].item()} and under {visible[row].item()}"
        wanted = position if listed[row, entry] else filler[row].item()
        raise CheckError(f"{label}: element [{row}, {entry}] is {indices[row, entry].item()}, but must be {wanted}")
    columns = indices.where(listed, width)[:rows].long()
    return scores.new_zeros((rows, width + 1), dtype=torch.bool).scatter_(1, columns, True)[:, :width]


def selection_error(scores: torch.Tensor, label: str, actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The range of the scores that only one side selected, over the deviation of the row's scores, in the worst row."""
    disputed = selected(label, actual, scores) ^ selected(f"{label}, there", expected.to(actual.device), scores)
    ranges = scores.where(disputed, -math.inf).amax(1) - scores.where(disputed, math.inf).amin(1)
    visible = scores.where(scores.isfinite(), math.nan)
    deviations = (visible - visible.nanmean(1, keepdim=True)).square().nanmean(1).sqrt()
    return float((ranges / deviations).where(disputed.any(1), 0).max())
