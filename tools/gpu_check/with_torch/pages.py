"""Page tables, and the slots that they lead to."""

import math
from typing import NamedTuple

import torch

from gpu_check.cases import Case, Room
from gpu_check.with_torch.library import Tensors


class Pages(NamedTuple):
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    slots: torch.Tensor  # of all the sequences' keys, in order


def slots_of(table_row: torch.Tensor, length: int, page_size: int) -> torch.Tensor:
    positions = torch.arange(length, device=table_row.device)
    return table_row[positions // page_size].long() * page_size + positions % page_size


def slots_by_sequence(case: Case, tensors: Tensors) -> list[torch.Tensor]:
    table_rows = zip(tensors["block_table"], case.batch, strict=True)
    return [slots_of(row, kv, case.spec["page_size"]) for row, (_, kv) in table_rows]


def shuffled_pages(case: Case, room: Room) -> Pages:
    """The cache must have a page for each entry of the table. Unused entries hold -1."""
    page_size = case.spec["page_size"]
    width = math.ceil(room.kv_len / page_size)
    table = torch.randperm(room.sequences * width, dtype=torch.int32).view(room.sequences, width)
    slots = torch.cat(slots_by_sequence(case, {"block_table": table}))
    seq_lens = torch.tensor([kv for _, kv in case.batch], dtype=torch.int32)
    table[torch.arange(width) * page_size >= seq_lens[:, None]] = -1
    return Pages(table, seq_lens, slots)
