import array
import contextlib
import ctypes
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, overload

from kernelgen import _native
from kernelgen._errors import BadInputError
from kernelgen._frameworks import is_of, ordered_stream
from kernelgen._kv_pool import KvPool, LayerTensors
from kernelgen._tensor import Gate
from kernelgen._values import CUDA, whole

NO_STEP = "belongs to a step of a KvCache, but none is open"

# For each sequence, in order, a count of tokens. For a tree it is a list: each token's parent, or the tokens to keep.
BySequence: TypeAlias = Mapping[int, int | Sequence[int]] | Iterable[tuple[int, int | Sequence[int]]]


class KvCache(LayerTensors):
    """Sequences on a pool's pages. `tensor` gives a layer's caches, and the offsets, slots and tables of the step."""

    def __init__(
        self,
        pool: KvPool,
        *,
        max_sequences: int,
        max_length: int,
        max_step_tokens: int,
        max_step_sequences: int = 0,
        rewind_margin: int = 0,
        max_draft_tokens: int = 0,
        write_indices: bool = False,
    ) -> None:
        self.pool = pool
        self._cache = _native.Cache(
            pool._own,
            whole("max_sequences", max_sequences),
            whole("max_length", max_length),
            whole("max_step_tokens", max_step_tokens),
            whole("max_step_sequences", max_step_sequences),
            whole("rewind_margin", rewind_margin),
            whole("max_draft_tokens", max_draft_tokens),
            bool(write_indices),
        )
        self._trees: set[int] = set()  # the sequences that have one in the open step
        self._max_step_tokens = int(max_step_tokens)
        # Outside a step its tensors are stale, and a write through them would land on committed tokens.
        self._step = Gate(NO_STEP)
        self._tensors = [
            of_pool | pool._wrapped(self._cache.views(layer), self._step) for layer, of_pool in enumerate(pool._tensors)
        ]

    @property
    def _own(self) -> _native.Cache:
        self.pool._gate.check("the cache")
        return self._cache

    def add(self, token_ids: Iterable[int] = (), *, salt: bytes | str = b"") -> int:
        """Adds a sequence and gives its number. Its `length` is that of the longest cached prefix of the ids.

        Only sequences with equal salts share prefixes. The last token is always left to compute.
        """
        if not isinstance(salt, bytes | str):
            raise BadInputError(f"salt is of type {type(salt).__name__}, but must be bytes or a string")
        return self._own.add(int32s("token_ids", token_ids), salt.encode() if isinstance(salt, str) else salt)

    def set_tokens(self, sequence: int, token_ids: Iterable[int], start: int = 0) -> None:
        """Gives the ids of the tokens from `start` on, such as generated ones. Only tokens with ids are cached."""
        self._own.set_tokens(sequence, int32s("token_ids", token_ids), whole("start", start))

    def fork(self, parent: int) -> int:
        """The child shares all of the parent's pages and state. A step copies what it would otherwise overwrite."""
        return self._own.fork(parent)

    def length(self, sequence: int) -> int:
        """Its tokens, without those of a step that is still open."""
        return self._own.length(sequence)

    def rewind(self, sequence: int, length: int) -> None:
        """Keeps the first `length` tokens."""
        self._own.rewind(sequence, length)

    def remove(self, sequence: int) -> None:
        self._own.remove(sequence)

    def clear(self) -> None:
        self._own.clear()

    def saved_size(self, sequence: int) -> int:
        """The bytes that `save` would write."""
        return self._own.saved_size(sequence)

    @overload
    def save(self, sequence: int) -> bytearray: ...
    @overload
    def save(self, sequence: int, out: object, *, non_blocking: bool = False) -> memoryview: ...
    def save(self, sequence: int, out: object = None, *, non_blocking: bool = False) -> bytearray | memoryview:
        """Copies a sequence to the host, as bytes for `restore`. The sequence stays in the cache.

        Given `out`, a bytes-like object or a CPU tensor, it writes to the start of that, and returns a view of what it
        wrote. With `non_blocking`, wait for the current stream before you read or free `out`, which should be pinned.
        """
        if out is None and non_blocking:
            raise BadInputError("non_blocking needs `out`, which should be pinned memory")
        size = self.saved_size(sequence)
        saved = bytearray(size) if out is None else host_bytes("out", out)[:size]
        if memoryview(saved).readonly:
            raise BadInputError(f"out: is a read-only {type(out).__name__}")
        with self._copying(non_blocking) as stream:
            self._own.save(sequence, memoryview(saved), stream)
        return saved

    def restore(self, saved: object, *, non_blocking: bool = False) -> int:
        """Adds the sequence that a cache of the same layers saved, and gives its new number.

        With `non_blocking`, wait for the current stream before you change or free `saved`.
        """
        source = host_bytes("saved", saved)
        with self._copying(non_blocking) as stream:
            return self._own.restore(source, stream)

    @contextlib.contextmanager
    def _copying(self, non_blocking: bool) -> Iterator[int]:
        device = self.pool._device
        with ordered_stream(device) as stream:
            yield stream
        if device.type == CUDA and not non_blocking:
            _native.wait_for_stream(device.ordinal, stream)

    def fits(self, extensions: BySequence, *, drafts: bool = False, state_in_place: bool = False) -> bool:
        """Whether the step is within the step limits and the budget, once cached pages are evicted."""
        counts, parents, _ = self._batch(extensions)
        return self._own.fits(counts, parents, bool(drafts), bool(state_in_place))

    def begin(
        self,
        extensions: BySequence,
        *,
        padded_tokens: int = 0,
        padded_sequences: int = 0,
        drafts: bool = False,
        state_in_place: bool = False,
    ) -> None:
        """Opens a step: takes its pages, and queues the update of its tensors on the current stream.

        In place of a count of new tokens, a sequence may have a tree: each token's parent among them, or -1. With
        `drafts`, recurrent layers keep the state after every token.
        """
        padding = whole("padded_tokens", padded_tokens), whole("padded_sequences", padded_sequences)
        counts, parents, trees = self._batch(extensions)
        with ordered_stream(self.pool._device) as stream:
            self._own.begin(counts, parents, bool(drafts), bool(state_in_place), stream, *padding)
        self._trees = trees
        self._step.refusal = None

    def commit(self, keep: BySequence | None = None) -> None:
        """A sequence in `keep` keeps only that many of its new tokens, or that branch of its tree."""
        if keep is None:
            self._own.commit((), (), 0)
        else:
            counts, branches = counts_and_lists("keep", keep, lambda sequence, _: sequence in self._trees)
            chains = [each for index, each in enumerate(counts) if index not in branches]
            trees = [(counts[index][0], tokens) for index, tokens in branches.items()]
            with ordered_stream(self.pool._device) as stream:
                self._own.commit(chains, trees, stream)
        self._step.refusal = NO_STEP

    def abandon(self) -> None:
        self._own.abandon()
        self._step.refusal = NO_STEP

    @contextlib.contextmanager
    def step(
        self,
        extensions: BySequence,
        *,
        padded_tokens: int = 0,
        padded_sequences: int = 0,
        drafts: bool = False,
        state_in_place: bool = False,
    ) -> Iterator[None]:
        """Begins a step, and commits it unless the block has. If the block raises, the step is abandoned."""
        self.begin(
            extensions,
            padded_tokens=padded_tokens,
            padded_sequences=padded_sequences,
            drafts=drafts,
            state_in_place=state_in_place,
        )
        try:
            yield
            if self._step.refusal is None:
                self.commit()
        except BaseException:
            if self._step.refusal is None:
                self.abandon()
            raise

    def _batch(self, extensions: BySequence) -> tuple[list[tuple[int, int]], list[int], set[int]]:
        """The counts of new tokens, the parents of all tokens if any sequence has a tree, and those sequences."""
        counts, trees = counts_and_lists("the step", extensions, lambda _, value: value < 0)
        # The library refuses such a step for its counts.
        if not trees or sum(abs(count) for _, count in counts) > self._max_step_tokens:
            return counts, [], set()
        chains = (trees.get(index, range(-1, count - 1)) for index, (_, count) in enumerate(counts))
        return counts, [parent for parents in chains for parent in parents], {counts[index][0] for index in trees}


def host_bytes(name: str, memory: Any) -> memoryview:
    """A flat view, which keeps the memory alive."""
    if is_of(memory, "torch", "Tensor"):
        if not memory.is_cpu or not memory.is_contiguous():
            raise BadInputError(f"{name}: must be a contiguous tensor on the CPU")
        tensor, memory = memory, (ctypes.c_ubyte * memory.nbytes).from_address(memory.data_ptr())
        memory.owner = tensor
    try:
        view = memoryview(memory)
        return view.cast("B") if view.nbytes else memoryview(bytearray())
    except (TypeError, ValueError, BufferError) as error:
        raise BadInputError(f"{name}: must be a contiguous bytes-like object or a CPU tensor: {error}") from None


def int32s(name: str, values: Any) -> list[int]:
    """Takes a tensor or an array of one dimension too."""
    try:
        listed = list(values.tolist() if hasattr(values, "tolist") else values)
        if listed and isinstance(listed[0], bool):
            raise TypeError("it holds booleans")
        return array.array("i", listed).tolist()
    except (TypeError, OverflowError) as error:
        raise BadInputError(f"{name} must be a list of whole numbers that fit 32 bits: {error}") from None


def counts_and_lists(
    name: str, given: BySequence, is_tree: Callable[[int, Any], bool]
) -> tuple[list[tuple[int, int]], dict[int, list[int]]]:
    """Each sequence with its count or its list's length, and the lists by their places in that order.

    An array of one element could be either, so `is_tree` is asked with its sequence and value.
    """

    def is_list(sequence: int, value: Any) -> bool:
        if not getattr(value, "ndim", 0):
            return isinstance(value, Sequence)
        return len(value) != 1 or is_tree(operator.index(sequence), value[0])

    counts: list[tuple[int, int]] = []
    lists = {}
    try:
        pairs: Iterable[tuple[int, Any]] = given.items() if isinstance(given, Mapping) else given
        for sequence, tokens in pairs:
            if type(tokens) is int:
                counts.append((operator.index(sequence), tokens))
            elif not is_list(sequence, tokens):
                counts.append(
                    (operator.index(sequence), operator.index(tokens[0] if getattr(tokens, "ndim", 0) else tokens))
                )
            else:
                lists[len(counts)] = listed = int32s(name, tokens)
                counts.append((operator.index(sequence), len(listed)))
    except (TypeError, ValueError, BadInputError):
        raise BadInputError(
            f"{name} is {given!r}, but must map sequences to counts of new tokens, or to lists for trees"
        ) from None
    return counts, lists
