"""Finds the main loop in nvdisasm's listing of one kernel, and counts the instructions of a pass through it."""

import re
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

Edges = Mapping[int, Sequence[int]]


class Pass(NamedTuple):
    """The way round a loop that runs all its MMAs and copies, and the fewest other instructions, by one warp."""

    instructions: int = 0
    mma_flops: int = 0
    copies: int = 0
    spill_instructions: int = 0

    def with_instruction(self, text: str) -> "Pass":
        return Pass(
            self.instructions + 1,
            self.mma_flops + flops_of(text),
            self.copies + bool(re.search(r"\b(LDGSTS|UTMALDG)\b", text)),
            self.spill_instructions + bool(re.search(r"\b(LDL|STL)\b", text)),
        )


def flops_of(instruction: str) -> int:
    if "HMMA.16816" in instruction:
        return 2 * 16 * 8 * 16
    # A warp has 16 of a warpgroup's 64 rows.
    shape = re.search(r"HGMMA\.64x(\d+)x16\.F32", instruction)
    return 2 * 16 * int(shape[1]) * 16 if shape else 0


def parse(listing: str) -> tuple[list[str], Edges]:
    code: list[str] = []
    labels = {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(code)
        elif instruction := re.match(r"\s*/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", line):
            code.append(instruction[1])
    edges = {}
    for index, text in enumerate(code):
        jump = re.search(r"\bBRA\b.*`\((\.L\w+)\)", text)
        ends = re.match(r"BRA `|EXIT$|RET", text) or index + 1 == len(code)
        edges[index] = ([labels[jump[1]]] if jump else []) + ([] if ends else [index + 1])
    return code, edges


def reachable(edges: Edges, starts: Sequence[int], avoided: int | None = None) -> set[int]:
    seen: set[int] = set()
    pending = list(starts)
    while pending:
        if (index := pending.pop()) != avoided and index not in seen:
            seen.add(index)
            pending += edges[index]
    return seen


def natural_loops(edges: Edges) -> dict[int, set[int]]:
    """Each loop's body, by its head. A jump backwards is not enough, since ptxas moves waits out of line."""
    live = reachable(edges, [0])
    sources: dict[int, list[int]] = {index: [] for index in edges}
    for index in live:
        for target in edges[index]:
            sources[target].append(index)
    loops = {}
    for head in (index for index in live if len(sources[index]) > 1):
        outside = reachable(edges, [0], head)
        if tails := [source for source in sources[head] if source not in outside]:
            loops[head] = reachable(sources, tails, head) | {head}
    return loops


def shortest_pass(code: Sequence[str], edges: Edges, loops: Mapping[int, set[int]], head: int) -> Pass:
    def is_forward(index: int, target: int) -> bool:
        return target in loops[head] and index not in loops.get(target, ())

    forward = {index: [target for target in edges[index] if is_forward(index, target)] for index in loops[head]}
    onward: dict[int, Pass] = {}
    for index in TopologicalSorter(forward).static_order():
        ways = [onward[target] for target in forward[index] if target in onward]
        if ways := ways + [Pass()] * (head in edges[index]):
            rest = min(ways, key=lambda way: (-way.mma_flops, -way.copies, way.instructions))
            onward[index] = rest.with_instruction(code[index])
    return onward[head]


def main_loop(listing: str) -> Pass:
    """Of the innermost loops that multiply, the leanest: that of the unmasked tiles."""
    code, edges = parse(listing)
    loops = natural_loops(edges)
    heads = {head for head, body in loops.items() if any(flops_of(code[index]) for index in body)}
    passes = [shortest_pass(code, edges, loops, head) for head in heads if loops[head] & heads == {head}]
    if not passes:
        raise ValueError("the kernel has no loop with an HMMA or HGMMA instruction")
    return min(passes, key=lambda each: each.instructions / each.mma_flops)
