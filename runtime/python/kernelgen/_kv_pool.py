import gc
import numbers
import sys
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeAlias

from kernelgen import _native
from kernelgen._context import Context, native_context
from kernelgen._errors import BadInputError
from kernelgen._frameworks import DTYPE_NAMES, current_stream, ordered_stream
from kernelgen._operator import Operator
from kernelgen._tensor import Gate, Tensor, new_token
from kernelgen._values import CUDA, dtype_text, parse_device, whole

ALL_GROUPS = -1
DEFAULT_PAGE_SIZE = 16
SPEC_DTYPES = {long: short for short, long in DTYPE_NAMES.items()}


@dataclass(frozen=True)
class KvLayer:
    """A layer that no operator describes: each tensor's dtype, such as "bf16", and the sizes of one page."""

    tensors: Mapping[str, tuple[Any, Sequence[int]]]
    _: KW_ONLY
    recurrent: bool = False
    window: int = 0


Layer: TypeAlias = Operator | tuple[Operator, Operator] | KvLayer | int


class KvUsage(NamedTuple):
    used_pages: int
    shared_pages: int
    mapped_pages: int
    used_bytes: int
    mapped_bytes: int
    growths: int
    free_pages: int
    evictable_pages: int
    queried_tokens: int
    hit_tokens: int


class LayerTensors:
    """Tensors by layer and name. They are all made beforehand, so that torch.compile can trace looking one up."""

    _tensors: list[dict[str, Tensor]]

    def tensor(self, layer: int, name: str) -> Tensor:
        if name not in self._of_layer(layer):
            raise BadInputError(f'layer {layer} has no tensor "{name}"; it has {", ".join(self._tensors[layer])}')
        return self._tensors[layer][name]

    def tensors(self, layer: int, *wanted: str | Operator) -> dict[str, Tensor]:
        """For `op(q=q, **cache.tensors(layer, op))`. An operator stands for all of the layer's tensors that it takes.

        With no names and no operator, it gives all of the layer's.
        """
        own = self._of_layer(layer)
        found = {}
        for each in wanted or own:
            if not isinstance(each, Operator):
                found[each] = self.tensor(layer, each)
                continue
            found.update({name: own[name] for name in each._names if name in own})
            if "num_accepted" in found:
                found["state_indices"] = own["draft_indices"]
        return found

    def _of_layer(self, layer: int) -> dict[str, Tensor]:
        if not 0 <= layer < len(self._tensors):
            raise BadInputError(f"there is no layer {layer}: the pool has {len(self._tensors)}")
        return self._tensors[layer]


class KvPool(LayerTensors):
    """The pages of all of a model's layers, under one budget. It maps memory as it grows, and nothing moves.

    A layer is the operator that reads its cache, a pair of an `mla` and its `dsa_index`, a KvLayer, or the number of an
    earlier layer whose cache it reads. Layers of the same kind and window form a group, and a page number means that
    page in each of them. Work on a GPU is queued on the current stream. When that is another than the last time, the
    pool first waits for the GPU.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        device: object,
        *,
        budget_bytes: int,
        page_size: int | None = None,
        context: Context | None = None,
    ) -> None:
        described = [native_layer(index, layer) for index, layer in enumerate(layers)]
        self._device = parse_device(device)
        self.device = str(self._device)
        self.page_size = page_size_of(layers) if page_size is None else whole("page_size", page_size)
        budget_bytes = whole("budget_bytes", budget_bytes)
        self._pool = _native.Pool(native_context(context), self._device, described, self.page_size, budget_bytes)
        self._gate = Gate()
        self._token = new_token(self._device)
        self._tensors = [self._wrapped(self._own.views(layer), self._gate) for layer in range(len(described))]
        self._capacity = max(tensor.shape[0] for layer in self._tensors for tensor in layer.values())
        _pools.add(self)

    @property
    def _own(self) -> _native.Pool:
        self._gate.check("the pool")
        return self._pool

    def group(self, layer: int) -> int:
        return self._own.group(layer)

    def allocate(self, group: int, count: int) -> list[int]:
        """Pages that are not cleared, and have one reference each."""
        if count < 0:
            raise BadInputError(f"the count of pages is {count}, but must be at least 0")
        with ordered_stream(self._device) as stream:
            return self._own.allocate(group, count, self._capacity, stream)

    def share(self, group: int, pages: Sequence[int]) -> None:
        self._own.share(group, pages)

    def release(self, group: int, pages: Sequence[int]) -> None:
        self._own.release(group, pages)

    def copy(self, group: int, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Queues copies of whole pages, in order, for all layers of the group."""
        with ordered_stream(self._device) as stream:
            self._own.copy(group, sources, destinations, stream)

    def use_stream(self) -> None:
        """Orders the current stream after the pool's work, for what the pool cannot see, such as a graph's replay."""
        self._own.use_stream(current_stream(self._device))

    def trim(self) -> None:
        """Gives the memory that no used page touches back to the device."""
        self._own.trim(current_stream(self._device))

    def evict(self) -> None:
        """Forgets all cached prefixes. After a change of weights, clear the caches and then call this."""
        self._own.evict()

    def usage(self, group: int | None = None) -> KvUsage:
        return KvUsage(*self._own.usage(ALL_GROUPS if group is None else group))

    def _wrapped(self, views: list[tuple[str, _native.View]], gate: Gate) -> dict[str, Tensor]:
        return {name: Tensor(view, self._device, self._token, gate) for name, view in views}


_pools: "weakref.WeakSet[KvPool]" = weakref.WeakSet()


def free_idle_memory(device_type: int, ordinal: int) -> None:
    """The extension calls this when a device is full, and then tries once more."""
    gc.collect()
    for pool in list(_pools):
        if pool._device == (device_type, ordinal) and pool._gate.refusal is None:
            if pool.usage().evictable_pages:
                pool.evict()
            pool.trim()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if device_type == CUDA and (cupy := sys.modules.get("cupy")):
        with cupy.cuda.Device(ordinal):
            cupy.get_default_memory_pool().free_all_blocks()


def streams_that_may_capture(ordinal: int) -> list[int]:
    """The extension asks this when it frees a pool or a cache, which may be in another thread than a capture's."""
    streams = []
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        candidates = torch.cuda.current_stream(ordinal), torch.cuda.graph.default_capture_stream
        streams += [each.cuda_stream for each in candidates if each is not None and each.device.index == ordinal]
    if cupy := sys.modules.get("cupy"):
        streams.append(cupy.cuda.get_current_stream(ordinal).ptr)
    return streams


def native_layer(index: int, layer: object) -> Any:
    match layer:
        case Operator():
            return [layer._loaded()], [], False, 0, None
        case [Operator() as reader, Operator() as indexer]:
            return [reader._loaded(), indexer._loaded()], [], False, 0, None
        case KvLayer():
            formats = [
                (name, SPEC_DTYPES.get(dtype_text(dtype), dtype_text(dtype)), [whole(name, size) for size in sizes])
                for name, (dtype, sizes) in layer.tensors.items()
            ]
            return [], formats, bool(layer.recurrent), whole("window", layer.window), None
        case numbers.Integral() if not isinstance(layer, bool):
            return [], [], False, 0, whole(f"layers[{index}]", layer)
    raise BadInputError(
        f"layers[{index}]: is of type {type(layer).__name__}, but must be an operator, a pair of them, a KvLayer or "
        "the number of an earlier layer"
    )


def page_size_of(layers: Sequence[Layer]) -> int:
    """That of the first paged operator. Recurrent layers need none."""
    for layer in layers:
        reader = layer[0] if isinstance(layer, Sequence) else layer
        if isinstance(reader, Operator) and (size := reader.spec.get("page_size")):
            return int(size)
    if any(isinstance(layer, KvLayer) and not layer.recurrent for layer in layers):
        raise BadInputError("page_size is missing, and no operator among the layers gives it")
    return DEFAULT_PAGE_SIZE
