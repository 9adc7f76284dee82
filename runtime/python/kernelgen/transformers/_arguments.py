"""Refuses what a layer asks of its attention function and kernelgen does not do."""

from typing import Any

import torch
from transformers.utils import output_capturing

from kernelgen import UnsupportedError

# Models hand most of their own arguments down to attention. These have no effect there, or have had it on the mask.
_WITHOUT_EFFECT = frozenset(
    {
        "cache_position",
        "deterministic",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "mm_token_type_ids",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "return_shared_kv_states",
        "shift_labels",
        "token_type_ids",
        "use_cache",
    }
)

_ADVICE = {
    "cache": "; continuous batching is not supported, and older transformers name this argument past_key_values",
    "dropout": "; call model.eval()",
    "output_attentions": "; the weights are never stored",
    "cu_seq_lens_q": "; pack sequences by position_ids alone, with use_cache=False",
    "indices": ", the keys that sparse attention selects",
}


def refuse_unsupported(dropout: float, others: dict[str, Any]) -> None:
    asked = {"dropout": dropout > 0, **others}
    # Some models keep output_attentions from their layers, and collect the weights with hooks.
    if "attentions" in (output_capturing._active_collector.get() or ()):
        asked["output_attentions"] = True
    for name, value in asked.items():
        if value is not None and value is not False and name not in _WITHOUT_EFFECT:
            raise UnsupportedError(f"kernelgen's attention does not support {name}{_ADVICE.get(name, '')}")


def refuse_gradients(**tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(
                f"{name} requires grad, but kernelgen's attention computes no gradients; "
                "run the model under torch.no_grad()"
            )
