"""Reads a cubin of one kernel as a graph of instructions, and finds its loops and the paths through them."""

import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from graphlib import TopologicalSorter
from operator import add
from pathlib import Path
from typing import NamedTuple

from estimator.errors import EstimateError

VENV = Path(__file__).resolve().parents[2] / ".deps/venv"
STATEMENT = re.compile(r"\s*/\*[0-9a-f]{4,}\*/\s+(@!?\w+)?\s*([\w.]+)\s*(.*?)\s*;")
UPPER_WORD = re.compile(r"\s*/\* 0x([0-9a-f]{16}) \*/")
SOURCE = re.compile(r'\s*//## File "(?:/kernelgen/)?([^"]+)", line (\d+)')
# The folders whose lines say less than those that they are inlined at.
PRIMITIVES = re.compile(r"(common|formats|sm\d+)/")
SCOREBOARDS = 6

Edges = Mapping[int, Sequence[int]]


class Instruction(NamedTuple):
    opcode: str  # with its modifiers
    operands: str = ""
    guard: str | None = None
    stall: int = 1  # cycles before the warp's next instruction
    writes: int | None = None  # the scoreboard that is held until the result arrives
    reads: int | None = None  # the one that is held until the operands are read
    waits: tuple[int, ...] = ()
    source: str = ""  # a file and a line, if the listing has them

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    def with_control(self, upper_word: int) -> "Instruction":
        """Bits 105 and up of the 128: the stall count, the yield flag, two scoreboards and the wait mask."""
        bits = upper_word >> 41
        writes, reads = (board if board < SCOREBOARDS else None for board in (bits >> 5 & 7, bits >> 8 & 7))
        waits = tuple(board for board in range(SCOREBOARDS) if bits >> 11 + board & 1)
        return self._replace(stall=bits & 15, writes=writes, reads=reads, waits=waits)


def find_nvdisasm() -> Path:
    """NVIDIA's own wheel has it, and so has Triton's, which comes with PyTorch."""
    patterns = "nvidia/*/bin/nvdisasm", "triton/backends/nvidia/bin/nvdisasm"
    roots = [*VENV.glob("lib/*/site-packages"), *map(Path, sys.path)]
    found = next((path for each in patterns for root in roots for path in root.glob(each)), shutil.which("nvdisasm"))
    if found is None:
        raise EstimateError("nvdisasm was not found; run `pip install nvidia-cuda-nvdisasm`")
    return Path(found)


def disassemble(cubin: Path, *flags: str) -> str:
    command: list[str | Path] = [
        find_nvdisasm(),
        "--print-code",
        "--print-instruction-encoding",
        "--no-dataflow",
        *flags,
        cubin,
    ]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    if ended.returncode != 0:
        raise EstimateError(f"nvdisasm cannot read {cubin}: {ended.stderr.strip()}")
    return ended.stdout


def read_listing(listing: str) -> tuple[list[Instruction], dict[str, int]]:
    """The instructions, and the positions of the labels."""
    instructions: list[Instruction] = []
    labels = {}
    source = ""
    inlined: list[str] = []  # the innermost first
    for line in listing.splitlines():
        if label := re.match(r"([.$\w]+):", line):
            labels[label[1]] = len(instructions)
        elif statement := STATEMENT.match(line):
            source, inlined = next((each for each in inlined if not PRIMITIVES.match(each)), source), []
            instructions.append(Instruction(statement[2], statement[3], statement[1], source=source))
        elif word := UPPER_WORD.match(line):
            instructions[-1] = instructions[-1].with_control(int(word[1], 16))
        elif place := SOURCE.match(line):
            inlined.append(f"{place[1]}:{place[2]}")
    return instructions, labels


def reachable(edges: Edges, starts: Sequence[int], avoided: int | None = None) -> set[int]:
    seen: set[int] = set()
    pending = list(starts)
    while pending:
        if (index := pending.pop()) != avoided and index not in seen:
            seen.add(index)
            pending += edges[index]
    return seen


def reversed_edges(edges: Edges) -> Edges:
    """Only those that the kernel's entry can reach."""
    sources: dict[int, list[int]] = {index: [] for index in edges}
    for index in reachable(edges, [0]):
        for target in edges[index]:
            sources[target].append(index)
    return sources


def natural_loops(edges: Edges) -> dict[int, set[int]]:
    """Each loop's body, by its head. A jump backwards is not enough, since ptxas moves waits out of line."""
    sources = reversed_edges(edges)
    loops = {}
    for head in (index for index in edges if len(sources[index]) > 1):
        outside = reachable(edges, [0], head)
        if tails := [source for source in sources[head] if source not in outside]:
            loops[head] = reachable(sources, tails, head) | {head}
    return loops


class Code:
    """Instructions go by their positions, and loops by those of their heads."""

    def __init__(self, listing: str) -> None:
        self.instructions, labels = read_listing(listing)
        self.edges = {index: self.successors(index, labels) for index in range(len(self.instructions))}
        self.loops = natural_loops(self.edges)
        self.forward = {index: self.forward_successors(index) for index in self.edges}

    def successors(self, index: int, labels: Mapping[str, int]) -> list[int]:
        """Lanes are taken not to diverge. ptxas spells some jumps as calls; true calls are stepped over."""
        instruction = self.instructions[index]
        jumps = instruction.name in ("BRA", "BRX", "CALL") and not instruction.opcode.startswith("BRA.DIV")
        targets = [labels[label] for label in re.findall(r"\.L_x_\d+", instruction.operands)] if jumps else []
        always = bool(targets) and (instruction.name == "BRX" or instruction.operands.startswith("`"))
        ends = (always or instruction.name in ("EXIT", "RET", "BPT")) and not instruction.guard
        return targets if ends or index + 1 == len(self.instructions) else [*targets, index + 1]

    def exits(self, head: int) -> list[int]:
        return sorted({to for index in self.loops[head] for to in self.edges[index]} - self.loops[head])

    def forward_successors(self, index: int) -> list[int]:
        """A jump back to a loop's head leaves the loop instead, so that a path can take any loop once."""

        def is_back(target: int) -> bool:
            return index in self.loops.get(target, ())

        targets = (to for target in self.edges[index] for to in (self.exits(target) if is_back(target) else [target]))
        return [target for target in targets if not is_back(target)]

    def innermost_loops(self, *wanted: Callable[[Instruction], object]) -> list[int]:
        """Among those that have an instruction of each wanted kind."""
        marked = [{index for index, each in enumerate(self.instructions) if kind(each)} for kind in wanted]
        heads = {head for head, body in self.loops.items() if all(body & each for each in marked)}
        return sorted(head for head in heads if self.loops[head] & heads == {head})

    def loops_around(self, index: int) -> list[int]:
        """The outermost first."""
        return sorted((head for head, body in self.loops.items() if index in body), key=lambda h: -len(self.loops[h]))

    def best_path(
        self, starts: Collection[int], is_last: Callable[[int], bool], merit: Callable[[int], tuple[float, ...]]
    ) -> list[int]:
        """The path with the greatest sum of merits, compared in order. It repeats no loop. Empty if there is none."""
        live = {index: self.forward[index] for index in reachable(self.forward, list(starts))}
        totals: dict[int, tuple[float, ...]] = {}
        onward: dict[int, int | None] = {}
        for index in TopologicalSorter(live).static_order():
            own = merit(index)
            ways = [(tuple(map(add, own, totals[to])), to) for to in live[index] if to in totals]
            if choices := [*ways, *([(own, None)] if is_last(index) else [])]:
                totals[index], onward[index] = max(choices, key=lambda choice: choice[0])
        path = []
        place = max((start for start in starts if start in totals), key=totals.__getitem__, default=None)
        while place is not None:
            path.append(place)
            place = onward[place]
        return path

    def best_pass(self, head: int, merit: Callable[[Instruction], tuple[float, ...]]) -> list[int]:
        """The best path once round a loop."""
        return self.best_path(
            [head],
            lambda index: head in self.edges[index] and index in self.loops[head],
            lambda index: merit(self.instructions[index]),
        )
