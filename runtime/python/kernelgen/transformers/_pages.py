"""The pool behind a PagedCache and its copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import kernelgen
from kernelgen.transformers._operands import operator

_HOST_BUDGET_BYTES = 4 << 30
_LEAST_SEQUENCES = 64
_LEAST_STEP_TOKENS = 1 << 17


@dataclass(frozen=True)
class Limits:
    """Those that are None follow from the first forward pass."""

    max_length: int
    max_sequences: int | None
    max_step_tokens: int | None
    budget_bytes: int | None
    rewind_margin: int


class Pages:
    def __init__(
        self, fields: dict[str, Any], windows: Sequence[int | None], limits: Limits, first_keys: torch.Tensor
    ) -> None:
        batch, heads, tokens, _ = first_keys.shape
        self.device = first_keys.device
        self.fields = fields  # those that kv_append and attention share
        self.append = operator({"op": "kv_append", **fields})
        layers = [operator({"op": "attention", "num_heads": heads, "sliding_window": w, **fields}) for w in windows]
        self.pool = kernelgen.KvPool(layers, device=self.device, budget_bytes=limits.budget_bytes or self._memory())
        self.max_rows = limits.max_sequences or max(batch, _LEAST_SEQUENCES)
        self.cache = kernelgen.KvCache(
            self.pool,
            max_sequences=2 * self.max_rows,  # a batch is forked before it is replaced
            max_step_sequences=self.max_rows,
            max_length=limits.max_length,
            max_step_tokens=limits.max_step_tokens or max(batch * tokens, _LEAST_STEP_TOKENS),
            rewind_margin=limits.rewind_margin,
        )
        self._step_is_open = False
        self.retired: list[int] = []

    def _memory(self) -> int:
        """A budget only reserves addresses, so the default can be all that there is."""
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        return _HOST_BUDGET_BYTES

    def check_holds(self, layer: int, fields: dict[str, Any], device: torch.device) -> None:
        held = self.fields | {"device": self.device}
        for name, value in (fields | {"device": device}).items():
            if value != held[name]:
                raise kernelgen.UnsupportedError(
                    f"layer {layer} has the {name} {value}, but all layers of this PagedCache have {held[name]}"
                )

    def settle(self) -> None:
        """Forgets a forward pass that did not finish, and frees the sequences that nothing refers to."""
        if self._step_is_open:
            self._step_is_open = False
            self.cache.abandon()
        while self.retired:
            self.cache.remove(self.retired.pop())

    def begin(self, new_tokens: dict[int, int]) -> None:
        self.settle()
        self.cache.begin(new_tokens)
        self._step_is_open = True

    def commit(self) -> None:
        self._step_is_open = False
        self.cache.commit()


class Batch:
    """Rows of columns, as transformers sees a cache. Only a row's real tokens are in its sequence."""

    def __init__(self, pages: Pages, real: torch.Tensor) -> None:
        self.pages = pages
        self.real = real  # [rows, columns] on the host, false for padding
        self.sequences: list[int] = []
        self.stored: dict[int, int] = {}  # by layer, the columns that it has keys for
        if len(real) > pages.max_rows:
            raise kernelgen.BadInputError(
                f"the batch has {len(real)} rows, but the PagedCache's max_sequences is {pages.max_rows}"
            )

    def __del__(self) -> None:
        # This may run in the middle of a copy's step, when nothing can be removed.
        self.pages.retired += self.sequences

    @classmethod
    def empty(cls, pages: Pages, rows: int) -> "Batch":
        pages.settle()
        batch = cls(pages, torch.zeros(rows, 0, dtype=torch.bool, device="cpu"))
        batch.sequences.extend(pages.cache.add() for _ in range(rows))
        return batch

    def forked(self, rows: Sequence[int], columns: int) -> "Batch":
        """The first columns of these rows, in the same pages. This batch stays as it is, even on an error."""
        self.pages.settle()
        batch = Batch(self.pages, self.real[list(rows), :columns])
        batch.stored = {layer: min(stored, columns) for layer, stored in self.stored.items()}
        for row, length in zip(rows, batch.real.sum(1).tolist(), strict=True):
            batch.sequences.append(self.pages.cache.fork(self.sequences[row]))
            self.pages.cache.rewind(batch.sequences[-1], length)
        return batch
