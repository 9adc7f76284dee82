"""One forward pass over the pool: where its tokens go, and which keys each query sees."""

from typing import Any

import torch
from torch.nn.functional import pad

from kernelgen import UnsupportedError
from kernelgen.transformers._mask import Mask
from kernelgen.transformers._operands import Scores, even_offsets, operator
from kernelgen.transformers._pages import Batch

_QUERY = "seq * q_len + q_pos - kv_len + q_len"
_RANGED = {
    "causal": False,
    "inputs": {"first_key": "int32", "end_key": "int32"},
    "mask": f"first_key[{_QUERY}] <= kv_pos && kv_pos < end_key[{_QUERY}]",
}

# The fields and the tensors that tell attention which keys to read.
_Reading = tuple[dict[str, Any], dict[str, Any]]


class Step:
    """Queries keep their padding. Keys do not: a padded column has no slot."""

    def __init__(self, batch: Batch, mask: Mask) -> None:
        real = _real_columns(mask)
        _check_history(batch.real, real)
        self._batch, self._pages, self._real = batch, batch.pages, real
        new = real[:, batch.real.shape[1] :]
        self._queries = new.shape[1]
        self._offsets = even_offsets(len(real), self._queries, self._pages.device)
        self._real_rows = None if new.all() else new.flatten().nonzero()[:, 0].to(self._pages.device)
        self._readings: dict[tuple[int | None, ...], _Reading] = {}
        self._checked_masks = {mask}
        self.layers: set[int] = set()  # those that have run
        self._pages.begin(dict(zip(batch.sequences, new.sum(1).tolist(), strict=True)))

    def enter(self, layer: int) -> None:
        stored, columns = self._batch.stored.get(layer, 0), self._batch.real.shape[1]
        if stored < columns:
            raise UnsupportedError(
                f"layer {layer} has keys for only {stored} of the PagedCache's {columns} columns, since an earlier "
                "forward pass left it out; crop() the cache to that length"
            )
        self.layers.add(layer)

    def commit(self) -> None:
        self._pages.commit()
        self._batch.real = self._real
        self._batch.stored.update(dict.fromkeys(self.layers, self._real.shape[1]))

    def check_padding(self, layer: int, mask: Mask) -> None:
        """Layers share their slots, so they must agree on which tokens have one."""
        if mask not in self._checked_masks and not _real_columns(mask).equal(self._real):
            raise UnsupportedError(f"PagedCache needs one attention_mask for all layers, but layer {layer} has its own")
        self._checked_masks.add(mask)

    def without_padding(self, **rows: torch.Tensor) -> dict[str, torch.Tensor]:
        return rows if self._real_rows is None else {name: each[self._real_rows] for name, each in rows.items()}

    def append(self, layer: int, tensors: dict[str, torch.Tensor]) -> None:
        self._pages.append(**tensors, **self._pages.cache.tensors(layer, "k_cache", "v_cache", "slot_mapping"))

    def attend(self, layer: int, mask: Mask, scores: Scores, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        kind = (self._pages.pool.group(layer), mask.rule.window, mask.rule.chunk)
        if kind not in self._readings:
            self._readings[kind] = self._reading(layer, mask)
        fields, tables = self._readings[kind]
        spec = {"op": "attention", "num_heads": tensors["q"].shape[1], **self._pages.fields, **scores.fields()}
        return operator(spec | fields)(
            **tensors,
            **tables,
            **scores.tensors(),
            **self._pages.cache.tensors(layer, "k_cache", "v_cache"),
            cu_seqlens_q=self._offsets,
            lse=None,
            max_q_len=self._queries,
            max_kv_len=self._real.shape[1],
        )["out"]

    def _reading(self, layer: int, mask: Mask) -> _Reading:
        window = mask.rule.reach
        tables = self._pages.cache.tensors(layer, "block_table", "seq_lens")
        if mask.groups is not None or not self._real.all():
            first, end = _visible_keys(self._real, self._queries, mask)
            if not _is_causal(first, end, window):
                return _RANGED, self._ranged_tables(torch.from_dlpack(tables["block_table"]), first, end)
        return {"sliding_window": window}, tables

    def _ranged_tables(self, table: torch.Tensor, first: torch.Tensor, end: torch.Tensor) -> dict[str, torch.Tensor]:
        # Pages behind a window are gone, and a mask does not keep a kernel from reading them. So rows start later.
        page_size = self._pages.fields["page_size"]
        skipped = first[:, :1] // page_size
        first, end = first - skipped * page_size, end - skipped * page_size
        entries = skipped + torch.arange(int(end.max()) // page_size + 1, device="cpu")
        counts = {"first_key": first, "end_key": end, "seq_lens": end[:, -1]}
        return {
            "block_table": table.gather(1, entries.clamp(max=table.shape[1] - 1).to(table.device)),
            **{name: values.int().flatten().to(table.device) for name, values in counts.items()},
        }


def _real_columns(mask: Mask) -> torch.Tensor:
    if mask.real is None:
        return torch.ones(mask.shape[0], mask.shape[3], dtype=torch.bool, device="cpu")
    return mask.real.to("cpu", copy=True)


def _check_history(cached: torch.Tensor, real: torch.Tensor) -> None:
    changed = (cached != real[:, : cached.shape[1]]).nonzero()
    if len(changed) > 0:
        row, column = changed[0].tolist()
        change = "hides a token that is cached" if cached[row, column] else "shows padding, which was not cached"
        raise UnsupportedError(
            f"attention_mask {change}, in row {row} and column {column}; "
            f"with a PagedCache it must begin with the {cached.shape[1]} columns of the earlier calls"
        )


def _visible_keys(real: torch.Tensor, queries: int, mask: Mask) -> tuple[torch.Tensor, torch.Tensor]:
    """The range of its sequence that each query sees. A window counts padded columns too, as eager attention's does."""
    keys_before = pad(real.cumsum(1), (1, 0))
    ends = torch.arange(real.shape[1] - queries, real.shape[1], device="cpu") + 1
    starts = _window_starts(ends, mask.rule.window).expand(len(real), -1)
    if mask.groups is not None:
        chunks = mask.groups.cpu()
        starts = starts.maximum(torch.searchsorted(chunks, chunks[:, -queries:].contiguous()))
    return keys_before.gather(1, starts), keys_before[:, ends]


def _is_causal(first: torch.Tensor, end: torch.Tensor, window: int | None) -> bool:
    """Whether a causal spec gives these ranges. It does unless padding follows a real token, or a chunk ends."""
    causal_end = (end[:, -1:] + torch.arange(1 - end.shape[1], 1, device="cpu")).clamp(min=0)
    return bool(end.equal(causal_end) and first.equal(_window_starts(causal_end, window)))


def _window_starts(ends: torch.Tensor, window: int | None) -> torch.Tensor:
    return torch.zeros_like(ends) if window is None else (ends - window).clamp(min=0)
