"""The mask that a model passes to kernelgen's attention: a rule and the padding, never a matrix."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils

from kernelgen import BadInputError, UnsupportedError
from kernelgen.transformers._mask_rule import MaskRule, rule_of
from kernelgen.transformers._stand_in import StandIn


class Mask(StandIn):
    refusal = "this model computes with its attention mask, which kernelgen's attention does not support"

    def __init__(
        self,
        rule: MaskRule,
        shape: tuple[int, ...],
        real: torch.Tensor | None = None,
        groups: torch.Tensor | None = None,
        filled: torch.Tensor | None = None,
    ) -> None:
        self.rule = rule
        self.shape = shape  # [batch, 1, queries, keys]
        self.real = real  # [batch, keys], false for padding; None if there is none
        self.groups = groups  # likewise, each key's document or chunk; a query sees only its own
        # A static cache's keys up to the last query. An int would make PyTorch record a CUDA graph for each value.
        self.filled = filled

    def __getitem__(self, index: Any) -> "Mask":
        """Takes `[:, :, -n:, :]`: layers that share keys, as Gemma 4's do, skip the queries whose logits are unused."""
        batch, heads, queries, keys = self.shape
        match index:
            case (slice(), slice(), slice() as kept, *rest) if all(_is_whole(part) for part in (*index[:2], *rest)):
                start, stop, step = kept.start or 0, kept.stop, kept.step
                count = min(-start, queries) if start < 0 else queries - start
                if count > 0 and stop is None and step is None:
                    return Mask(self.rule, (batch, heads, count, keys), self.real, self.groups, self.filled)
        self._refuse()

    def check_fits(self, batch: int, queries: int, keys: int) -> None:
        # transformers makes no matrix for a mask that hides nothing, so models do not keep its sizes right.
        hides = self.rule.places_queries or self.real is not None
        expected = (self.shape[0], self.shape[2] if self.rule.places_queries else queries, self.shape[3])
        if hides and expected != (batch, queries, keys):
            raise UnsupportedError(
                f"the attention mask is for {expected} sequences, queries and keys, "
                f"but the layer has {(batch, queries, keys)}"
            )


def _is_whole(part: Any) -> bool:
    return isinstance(part, slice) and part.start is None and part.stop is None and part.step is None


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | Mask | None = None,
    allow_is_causal_skip: bool = True,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Mask:
    """transformers' mask interface. It runs once a forward pass for each kind of layer."""
    if isinstance(attention_mask, Mask):  # generate made it ahead, for a static cache
        return attention_mask
    rule = rule_of(mask_function)
    filled, end = None, q_offset + q_length - kv_offset
    if rule.causal and isinstance(end, torch.Tensor):
        filled = end
    elif rule.places_queries and (end > kv_length or (end < kv_length and not rule.causal)):
        raise UnsupportedError(f"the {q_length} queries are not the last of the {kv_length} keys that the mask covers")
    elif rule.causal and (not allow_is_causal_skip or end < kv_length):
        # transformers forbids the skip in a static cache's decode, so that every step's mask has the same form.
        filled = torch.full((), end, dtype=torch.int64, device=device)
    real = _real_keys(attention_mask, batch_size, kv_offset, kv_length, filled)
    groups = rule.chunks(kv_offset, kv_length) if rule.chunk else rule.documents
    return Mask(rule, (batch_size, 1, q_length, kv_length), real, groups, filled)


def _real_keys(
    padding_mask: torch.Tensor | None, batch: int, offset: int, keys: int, filled: torch.Tensor | None
) -> torch.Tensor | None:
    if padding_mask is None:
        return None
    if padding_mask.ndim != 2:
        raise UnsupportedError(f"kernelgen's attention does not support a {padding_mask.ndim}-D attention mask")
    if padding_mask.shape[0] != batch:
        raise BadInputError(f"attention_mask has {padding_mask.shape[0]} rows, but the batch has {batch}")
    columns = masking_utils.prepare_padding_mask(padding_mask, keys, offset)[:, : offset + keys].bool()
    if not torch.compiler.is_compiling() and not _has_padding(columns, offset, filled):
        return None
    # A view's strides would change with each step, and a compiled model depends on them.
    return columns[:, offset:].clone(memory_format=torch.contiguous_format)


def _has_padding(columns: torch.Tensor, offset: int, filled: torch.Tensor | None) -> bool:
    """This waits for the device, so that a batch without padding gets the faster kernels."""
    if filled is None:
        return not columns[:, offset:].all()
    # Padding that has left a window still counts here, or the model would be compiled again.
    return not (columns | (torch.arange(columns.shape[1], device=columns.device) >= offset + filled)).all()


def mask_for_layer(
    given: Any, module: torch.nn.Module, sizes: tuple[int, int, int], is_causal: bool | None, window: int | None
) -> Mask:
    """A mask decides alone, as in eager attention. A layer that is given none goes by its own settings."""
    if given is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        return Mask(MaskRule(bool(causal), window), (sizes[0], 1, *sizes[1:]))
    if not isinstance(given, Mask):
        raise UnsupportedError(
            f"kernelgen's attention does not support an arbitrary {len(given.shape)}-D attention mask; "
            "give the model a 2-D mask of the padding"
        )
    given.check_fits(*sizes)
    return given
