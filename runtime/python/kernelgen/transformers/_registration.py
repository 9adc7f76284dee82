"""Makes "kernelgen" an attention implementation, for the models that would really call it."""

import functools
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, Cache, EncoderDecoderCache, PreTrainedModel

from kernelgen import UnsupportedError
from kernelgen.transformers._attention import attention
from kernelgen.transformers._cache import PagedCache
from kernelgen.transformers._mask import make_mask

NAME = "kernelgen"


def register() -> None:
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, make_mask)
    # transformers lets a model with attention code of its own take any registered name, and then runs that code.
    _guard("get_correct_attn_implementation")
    _guard("set_attn_implementation")


def _guard(method_name: str) -> None:
    method = getattr(PreTrainedModel, method_name)

    @functools.wraps(method)
    def guarded(model: PreTrainedModel, *arguments: Any, **options: Any) -> Any:
        for given in (*arguments, *options.values()):
            for part in _parts_given_the_name(model, given):
                _require_interface(type(part))
                _watch_passes(part)
        return method(model, *arguments, **options)

    setattr(PreTrainedModel, method_name, guarded)


def _parts_given_the_name(model: PreTrainedModel, given: Any) -> list[PreTrainedModel]:
    """`given` is one name for the whole model, or a dict by the names of its sub-configs, with "" for its own."""
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    if not isinstance(given, dict):
        return parts if given == NAME else []
    configs = [getattr(model.config, key, None) if key else model.config for key in given if given[key] == NAME]
    return [part for part in parts if any(part.config is config for config in configs)]


def _watch_passes(model: PreTrainedModel) -> None:
    """Nothing else tells a cache whether a pass that stopped before the config's last layer had ended or failed."""
    if _after_pass not in model._forward_hooks.values():
        model.register_forward_pre_hook(_before_pass, with_kwargs=True)
        model.register_forward_hook(_after_pass, with_kwargs=True)


def _before_pass(_model: PreTrainedModel, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    for cache in _paged_caches(arguments, options):
        cache._model_called()


def _after_pass(_model: PreTrainedModel, arguments: tuple[Any, ...], options: dict[str, Any], _output: Any) -> None:
    for cache in _paged_caches(arguments, options):
        cache._model_returned()


def _paged_caches(arguments: tuple[Any, ...], options: dict[str, Any]) -> list[PagedCache]:
    caches = [given for given in (*arguments, *options.values()) if isinstance(given, Cache)]
    caches = [cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache for cache in caches]
    return [cache for cache in caches if isinstance(cache, PagedCache)]


def _require_interface(model_class: Any) -> None:
    # transformers judges by the source of a class's module, which says nothing about a user's subclass.
    for base in model_class.__mro__:
        if base.__module__.startswith(("transformers.models.", "transformers_modules.")):
            if issubclass(base, PreTrainedModel) and not base._can_set_attn_implementation():
                raise UnsupportedError(
                    f"{base.__name__} computes attention itself, not through transformers' AttentionInterface, "
                    f'so it cannot use attn_implementation="{NAME}"'
                )
            return
