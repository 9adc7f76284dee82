"""Finds what each role of a kernel does, in kernelgen's cubins and in other projects' alike.

A *pass* is one turn of a role's main loop, which takes one tile of keys. A *visit* is a block's run of passes for one
tile of queries, with the code that opens and closes it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from operator import mul
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from estimator.cache import cached
from estimator.cards import PARTITIONS, Card
from estimator.errors import EstimateError
from estimator.pipes import GLOBAL_READS, TMA_COPIES, Cost, access_bytes, cost_of, is_copy, mma_flops
from estimator.sass import Code, Instruction, disassemble, reachable, reversed_edges

# Any number of stages up to four divides this.
STEADY_PASSES = 12
NEVER = 1e9

T = TypeVar("T")

# A visit writes its output, or a partial. After a partial it may count its arrival, and the last to arrive merges them.
Ending = Literal["output", "partial", "arrival", "merge"]
# Whether the path of each seeks or shuns atomics, wide loads, and conversions to 16 bits.
ENDINGS: dict[Ending, tuple[int, int, int]] = {
    "output": (-1, -1, 1),
    "partial": (-1, -1, -1),
    "arrival": (1, -1, -1),
    "merge": (1, 1, -1),
}


class Tiles(NamedTuple):
    """What the machine code does not tell: how many warps run each part, and how often its inner loops repeat."""

    warps: int  # that multiply
    pass_flops: int  # which the loop that is found must reach
    pass_bytes: int  # from the cache
    query_bytes: int
    output_bytes: int
    loader_warps: int = 0  # if other warps load
    dequantiser_warps: int = 0  # if yet others dequantise
    dequantised_bytes: int = 0  # that a pass stores in shared memory
    box_bytes: int = 0  # of one copy by TMA; 0 if there is one copy for each instruction


class Loop(NamedTuple):
    cost: Cost
    from_l2: float  # a lone warp's cycles if its copies hit L2
    from_dram: float
    passes_in_flight: float | None  # unknown if it never waits for cp.async

    def cycles(self, miss_rate: float) -> float:
        return self.from_l2 + miss_rate * (self.from_dram - self.from_l2)


@dataclass(frozen=True)
class Profile:
    in_step: int  # warps that barriers or wgmma keep together
    ping_pong: bool
    start: Cost  # once in a block
    short_start: Cost  # if it need not scan the batch
    scan_cycles: float  # of one more round of the loops in which the start reads the batch
    opening: Cost
    closings: Mapping[Ending, Cost]
    merge_cycles: float  # of one more round of the loop that merges partials
    main: Loop
    masked: Cost  # the longest pass
    loader: Loop | None
    dequantiser: Loop | None
    uses_wgmma: bool
    first_waits: int  # for copies, before a block's first product

    @property
    def peeled_passes(self) -> int:
        return round((self.opening.flops + self.closings["output"].flops) / self.main.cost.flops)


def read_cached(read: Callable[..., T], cubin: Path, *arguments: object) -> T:
    """read(the cubin's code, *arguments), kept until the cubin, the arguments or this reader change."""
    sources = [Path(__file__).with_name(f"{name}.py").read_bytes() for name in ("sass", "pipes", "profiles")]
    sources.append(Path(read.__code__.co_filename).read_bytes())
    parts = [cubin.read_bytes(), *sources, repr((read.__name__, arguments)).encode()]
    return cached(parts, lambda: read(Code(disassemble(cubin)), *arguments))


def lean(instruction: Instruction) -> tuple[float, ...]:
    """All products, copies and loads, and the fewest other instructions: no mask, and no rescaling."""
    return mma_flops(instruction), copied_bytes(instruction), instruction.name == "LDG", -1


def thorough(instruction: Instruction) -> tuple[float, ...]:
    """Outside a main loop, a branch that only skips work is not taken."""
    accesses = instruction.name in GLOBAL_READS or instruction.name == "STG"
    return mma_flops(instruction), copied_bytes(instruction), instruction.opcode == "MUFU.EX2", accesses, -1


def signals(instruction: Instruction) -> bool:
    """Whether it arrives at an mbarrier."""
    return instruction.opcode.startswith(("SYNCS.ARRIVE", "ARRIVES"))


def main_loops(code: Code) -> list[int]:
    """The innermost loops that multiply. Attention's take exponentials too, unlike a loop for rare rows within them."""
    return code.innermost_loops(mma_flops, lambda each: each.opcode == "MUFU.EX2") or code.innermost_loops(mma_flops)


def usual_pass(code: Code, head: int, merit: Callable[[Instruction], tuple[float, ...]]) -> list[int]:
    """It enters no inner loop that multiplies."""
    rare = {index for inner in code.innermost_loops(mma_flops) if inner != head for index in code.loops[inner]}
    return code.best_path(
        [head],
        lambda index: head in code.edges[index] and index in code.loops[head],
        lambda index: (-(index in rare), *merit(code.instructions[index])),
    )


def copied_bytes(instruction: Instruction) -> int:
    """So that a path for misaligned tensors, with more and narrower copies, is no better."""
    return access_bytes(instruction) if instruction.name == "LDGSTS" else is_copy(instruction)


def main_pass(code: Code) -> list[int]:
    """Of the innermost loops that multiply, the leanest: that of the unmasked tiles."""
    passes = [usual_pass(code, head, lean) for head in main_loops(code)]
    if not passes:
        raise EstimateError("the kernel has no loop with an mma or wgmma instruction")
    return min(passes, key=lambda path: len(path) / sum(mma_flops(code.instructions[index]) for index in path))


def unrolled(
    code: Code, path: Sequence[int], quotas: Mapping[str, float], within: int | None = None, box_bytes: int = 0
) -> list[Instruction]:
    """Repeats the path's inner loops until the instructions of each name in `quotas` have moved that many bytes."""
    outer = set() if within is None else set(code.loops_around(within))

    def inner_loop(index: int) -> int | None:
        return next((head for head in reversed(code.loops_around(index)) if head not in outer), None)

    def moved(piece: Sequence[Instruction], name: str) -> int:
        return sum(box_bytes if name in TMA_COPIES else access_bytes(each) for each in piece if each.name == name)

    pieces = [(head, [code.instructions[index] for index in run]) for head, run in groupby(path, inner_loop)]
    repeats = {}
    for name, quota in quotas.items():
        looped = sum(moved(piece, name) for head, piece in pieces if head is not None)
        straight = sum(moved(piece, name) for head, piece in pieces if head is None)
        for head, piece in pieces:
            if head is not None and moved(piece, name):
                repeats[head] = max(round((quota - straight) / looped), 1)
    return [each for head, piece in pieces for each in piece * (1 if head is None else repeats.get(head, 1))]


def timed_loop(path: Sequence[Instruction], card: Card, in_step: int) -> Loop:
    cost = cost_of(path, card, in_step, passes=1)
    if not any(each.name == "LDGSTS" for each in path):
        return Loop(cost, cost.lone, cost.lone, None)
    from_l2, from_dram, starved = (
        cost_of(path, card, in_step, passes=STEADY_PASSES, latency=latency).lone
        for latency in (card.l2_latency, card.dram_latency, NEVER)
    )
    # Little's law: if latency is all that counts, it is shared by the passes in flight.
    return Loop(cost, from_l2, from_dram, round(NEVER / starved, 2) if starved > NEVER / STEADY_PASSES else None)


def loading_quotas(tiles: Tiles) -> dict[str, float]:
    """Of one of the warps that load, in one pass."""
    warps = tiles.loader_warps or tiles.warps
    stored = 0 if tiles.dequantiser_warps else tiles.dequantised_bytes
    return dict.fromkeys(("LDGSTS", *TMA_COPIES), tiles.pass_bytes / warps) | {"STS": stored / warps}


def read_producer(code: Code, card: Card, quotas: Mapping[str, float], in_step: int, box_bytes: int = 0) -> Loop:
    """A loop that fills shared memory by instructions that `quotas` names, and signals an mbarrier. That of the keys
    lies deeper than that of the queries. If keys and values have one each, this is the slower."""

    def fills(instruction: Instruction) -> bool:
        return bool(quotas.get(instruction.name)) and (is_copy(instruction) or instruction.opcode == "STS.128")

    def merit(instruction: Instruction) -> tuple[float, ...]:
        return instruction.name in TMA_COPIES, fills(instruction), instruction.name == "LDG", -1

    heads = code.innermost_loops(fills, signals)
    heads = [head for head in heads if not any(mma_flops(code.instructions[index]) for index in code.loops[head])]
    if not heads:
        raise EstimateError("the kernel has no loop that only fills shared memory")
    depth = max(len(code.loops_around(head)) for head in heads)
    paths = [
        unrolled(code, code.best_pass(head, merit), quotas, head, box_bytes)
        for head in heads
        if len(code.loops_around(head)) == depth
    ]
    return max((timed_loop(path, card, in_step) for path in paths), key=lambda loop: loop.from_dram)


def read_dequantiser(code: Code, card: Card, tiles: Tiles) -> Loop:
    return read_producer(
        code, card, {"STS": tiles.dequantised_bytes / tiles.dequantiser_warps}, tiles.dequantiser_warps
    )


def longest_round(code: Code, card: Card, path: Sequence[int], within: int) -> Cost:
    """One turn of the slowest of a path's inner loops that load."""
    outer = code.loops_around(within)
    heads = [head for head in code.innermost_loops(lambda each: each.name == "LDG") if head not in outer]
    rounds = [[code.instructions[index] for index in path if index in code.loops[head]] for head in heads]
    return max((cost_of(each, card, PARTITIONS) for each in [[], *rounds]), key=lambda cost: cost.lone)


class Paths:
    """The ways to and from a main loop, for the warps that run it."""

    def __init__(self, code: Code, head: int) -> None:
        self.code, self.head = code, head
        self.outer = code.loops_around(head)[0]  # the loop over visits, unless it is the main loop itself
        self.main_loops = set().union(*(code.loops[each] for each in main_loops(code)))

    def path_into(self, loop: int, start: int) -> list[int]:
        code = self.code
        return code.best_path(
            [start],
            lambda index: loop in code.edges[index] and index not in code.loops[loop],
            lambda index: (-(index in self.main_loops), *thorough(code.instructions[index])),
        )

    def start(self) -> list[int]:
        return [] if self.outer == self.head else self.path_into(self.outer, 0)

    def handover(self, *, scans: bool) -> list[int]:
        """Where other warps load: the longest way by which one of those comes to its first signal."""
        code = self.code
        multiplying = reachable(reversed_edges(code.edges), [self.head])

        def merit(index: int) -> tuple[float, ...]:
            instruction = code.instructions[index]
            reads = instruction.name in GLOBAL_READS
            shunned = signals(instruction) or is_copy(instruction) or (reads and not scans and code.loops_around(index))
            # A path with no division, and so no reciprocal, is that of a block with no work.
            return -bool(shunned), reads, instruction.name == "MUFU", -1

        return code.best_path([0], lambda index: signals(code.instructions[index]) and index not in multiplying, merit)

    def opening(self) -> list[int]:
        return self.path_into(self.head, 0 if self.outer == self.head else self.outer)

    def closing(self, ending: Ending) -> list[int]:
        code = self.code

        def merit(index: int) -> tuple[float, ...]:
            each = code.instructions[index]
            marks = each.name == "ATOMG", each.name == "LDG" and ".128" in each.opcode, each.name == "F2FP"
            return -(index in self.main_loops), mma_flops(each), *map(mul, ENDINGS[ending], marks), *thorough(each)

        def is_last(index: int) -> bool:
            return (
                code.instructions[index].name == "EXIT" if self.outer == self.head else self.outer in code.edges[index]
            )

        return code.best_path(code.exits(self.head), is_last, merit)


def read_profile(code: Code, card: Card, tiles: Tiles) -> Profile:
    main = main_pass(code)
    head = main[0]
    path = unrolled(code, main, {} if tiles.loader_warps else loading_quotas(tiles), head, tiles.box_bytes)
    barriers = {each.opcode.split(".")[1] for each in path if each.name == "BAR"}
    # A block whose warpgroups only arrive at some barriers plays ping-pong.
    in_step = tiles.warps if barriers and "ARV" not in barriers else min(tiles.warps, PARTITIONS)
    loop = timed_loop(path, card, in_step)
    if not 1 <= (share := loop.cost.flops * tiles.warps / tiles.pass_flops) < 2:
        raise EstimateError(f"the loop that was taken for the main one has {share:.2f} times a tile's products")
    longest = [
        [code.instructions[index] for index in usual_pass(code, each, lambda one: (mma_flops(one), is_copy(one), 1))]
        for each in main_loops(code)
    ]
    masked = [cost_of(each, card, in_step, passes=1) for each in longest]

    def cost(part: Sequence[int], quotas: Mapping[str, float]) -> Cost:
        return cost_of(unrolled(code, part, quotas, head), card, in_step)

    paths = Paths(code, head)
    start, opening = paths.handover(scans=True) if tiles.loader_warps else paths.start(), paths.opening()
    closings = {ending: paths.closing(ending) for ending in ENDINGS}
    stores = {"STG": tiles.output_bytes / tiles.warps}
    before_products = takewhile(lambda each: not mma_flops(each), (code.instructions[index] for index in opening))
    waits = sum("TRYWAIT" in each.opcode for each in before_products)
    return Profile(
        in_step=in_step,
        ping_pong="ARV" in barriers,
        start=cost(start, {}),
        short_start=cost(paths.handover(scans=False) if tiles.loader_warps else start, {}),
        scan_cycles=longest_round(code, card, start, head).lone,
        opening=cost(opening, {} if tiles.loader_warps else {"LDGSTS": tiles.query_bytes / tiles.warps}),
        closings={ending: cost(each, stores if ending == "output" else {}) for ending, each in closings.items()},
        merge_cycles=longest_round(code, card, closings["merge"], head).lone,
        main=loop,
        masked=max((each for each in masked if each.flops == loop.cost.flops), key=lambda each: each.lone),
        loader=read_producer(code, card, loading_quotas(tiles), 1, tiles.box_bytes) if tiles.loader_warps else None,
        dequantiser=read_dequantiser(code, card, tiles) if tiles.dequantiser_warps else None,
        uses_wgmma=any("GMMA" in each.name for each in path),
        # One for the queries and one for the keys. A third is for the handover.
        first_waits=min(waits, 2) if tiles.loader_warps else 0,
    )


class Helper(NamedTuple):
    """A kernel with no roles and no tiles of keys."""

    once: Cost  # from its start to its end, through each loop once
    round: Cost  # one more turn of the outermost loops that load


def read_helper(code: Code, card: Card, warps: int) -> Helper:
    """All its loads take the card's latency of L2."""
    path = code.best_path(
        [0], lambda index: code.instructions[index].name == "EXIT", lambda index: thorough(code.instructions[index])
    )
    loading = code.innermost_loops(lambda each: each.name == "LDG" or is_copy(each))
    looped = set().union(*(code.loops[code.loops_around(head)[0]] for head in loading))
    once, turn = ([code.instructions[index] for index in path if index in among] for among in (set(path), looped))
    return Helper(
        cost_of(once, card, warps, latency=card.l2_latency),
        cost_of(turn, card, warps, passes=STEADY_PASSES, latency=card.l2_latency),
    )
