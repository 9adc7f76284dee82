"""What a PagedCache holds, from a model's config and the user's options."""

import contextlib
import copy
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import kernelgen
from kernelgen import BadInputError, UnsupportedError
from kernelgen.transformers._operands import DTYPES

FP8 = "fp8_e4m3"


def decoder_config(model_or_config: Any) -> PreTrainedConfig:
    config = getattr(model_or_config, "config", model_or_config)
    if not isinstance(config, PreTrainedConfig):
        raise BadInputError(f"PagedCache takes a transformers model or its config, not a {type(config).__name__}")
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise UnsupportedError("PagedCache does not support cross-attention; use transformers' default cache")
    return config.get_text_config(decoder=True)


def layer_count(config: PreTrainedConfig) -> int:
    """A decoder that was cut from an encoder-decoder, as BART's is, has the encoder's count as num_hidden_layers."""
    return int(getattr(config, "decoder_layers", None) or config.num_hidden_layers)


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    """How far back each layer keeps its keys: as far as transformers' own cache would."""
    if getattr(config, "num_kv_shared_layers", 0):
        raise UnsupportedError("PagedCache does not support layers that share keys (num_kv_shared_layers)")
    if (count := layer_count(config)) != config.num_hidden_layers:
        config = copy.deepcopy(config)
        config.num_hidden_layers = count
    layers = DynamicCache(config=config).layers[:count]
    for index, layer in enumerate(layers):
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            kinds = getattr(config, "layer_types", None)
            kind = kinds[index] if kinds else type(layer).__name__
            raise UnsupportedError(f"PagedCache holds only keys and values, but layer {index} is {kind}")
    return [getattr(layer, "sliding_window", None) for layer in layers]


def kv_dtype_name(given: str | torch.dtype | None) -> str | None:
    """The library's name for any spelling that a spec takes, or None for the model's own type."""
    if given is None or str(given).lower() == "auto":
        return None
    spec = {"op": "kv_append", "num_kv_heads": 1, "head_dim": 8, "page_size": 1, "kv_dtype": str(given)}
    for dtype in DTYPES:
        with contextlib.suppress(BadInputError):
            return str(kernelgen.load(spec | {"dtype": dtype}).spec["kv_dtype"])
    raise BadInputError(f'kv_dtype is "{given}", but must be one of "auto", "fp16", "bf16", "fp8"')


def check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (type(count) is not int or count < least):
            raise BadInputError(f"{name} is {count!r}, but must be an integer of at least {least}")
