"""The terms in which an operator's model says what each launch does at a shape."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from estimator.cards import Card, Fit
from estimator.profiles import Ending, Tiles

if TYPE_CHECKING:
    from estimator.bounds import LaunchEstimate

Spec = Mapping[str, Any]


class Lengths(NamedTuple):
    q: int  # a sequence's new tokens
    kv: int  # its keys, those of the new tokens included


@dataclass(frozen=True)
class Kernel:
    name: str
    cubin: Path
    threads: int
    registers: int
    shared_bytes: int
    config: Mapping[str, int] = field(default_factory=dict)  # the integers of its generated source, by name


class PlannedLaunch(NamedTuple):
    kernel: Kernel
    blocks: int
    division: Mapping[str, Any]  # these two are as `kernelgen plan` gives them
    argument: Mapping[str, Any]


class Call(NamedTuple):
    spec: Spec
    shape: str
    batch: Sequence[Lengths]
    launches: Sequence[PlannedLaunch]
    tensors: Mapping[str, Mapping[str, Any]]  # the sizes and bytes of each
    workspace_bytes: int
    program: Path  # that planned it


class Visit(NamedTuple):
    """One block takes one tile of queries through some keys."""

    stream: int  # visits with the same number read the same keys
    begin: int
    end: int
    passes: int
    masked_passes: int
    rows: int
    ending: Ending = "output"
    merge_rounds: int = 0


@dataclass(frozen=True)
class TiledLaunch:
    """A kernel with a main loop that multiplies."""

    kernel: Kernel
    tiles: Tiles
    key_bytes: int  # in the cache
    query_bytes: int  # these three are of one row
    output_bytes: int
    partial_bytes: int
    query_rows: int  # of all its query tiles
    runs: Sequence[Sequence[Visit]]  # for each block, in the order in which blocks start
    claimed: Sequence[Visit] = ()  # after their runs, by whichever block is free
    scan_rounds: int = 0  # in which a block reads the batch


@dataclass(frozen=True)
class HelperLaunch:
    """A kernel whose blocks are alike and have no roles, such as a combine."""

    kernel: Kernel
    blocks: int
    busy_blocks: int
    rounds: float  # of its loops, in the busiest block
    l2_read_bytes: int = 0
    dram_write_bytes: int = 0


class OwnLaunch(Protocol):
    """A kernel of neither kind, which its operator's model estimates."""

    def estimate(self, card: Card, fit: Fit) -> "LaunchEstimate": ...


Launch = TiledLaunch | HelperLaunch | OwnLaunch


class Useful(NamedTuple):
    """What any kernel must do, for the roofline."""

    flops: int
    bytes: int


class Model(NamedTuple):
    """A file in ops/ defines this or a TracedModel. This one says what each block does, so it is quick at any size."""

    check: Callable[[Spec], None]  # refuses a spec that the model would get wrong
    launches: Callable[[Call], Sequence[Launch]]
    useful: Callable[[Call], Useful]


class TracedModel(NamedTuple):
    """This one leaves that to the machine code, and only gives it a call's tensors."""

    metadata: Callable[[Call], Mapping[str, bytes]]  # the other tensors hold zeros
    # What a launch takes from DRAM if it reads all that it needs of a tensor, where that is not the tensor's size. The
    # second argument is the size of L2.
    dram_bytes: Callable[[Call, int], Mapping[str, float]]
    useful: Callable[[Call], Useful]


def int32s(values: Iterable[int]) -> bytes:
    return array("i", values).tobytes()


def query_offsets(batch: Sequence[Lengths]) -> bytes:
    return int32s(accumulate((lengths.q for lengths in batch), initial=0))
