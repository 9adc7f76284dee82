"""Parses a cubin's machine code, and checks rules along every path through it.

The simulator checks the same rules on PTX. These find what ptxas changed afterwards.
"""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import nvidia

NVDISASM = next(path for root in nvidia.__path__ for path in Path(root).glob("*/bin/nvdisasm"))
STATEMENT = re.compile(r"\s*/\*(\w+)\*/\s+(@!?\w+)?\s*([\w.]+)\s*(.*?)\s*;")
GLOBAL_ACCESS = re.compile(r"LDG|STG|LD|ST|LDGSTS|ATOMG?|REDG?|CCTL|UTMA(LDG|STG|REDG|PF)|UBLK(CP|RED|PF)")
# wgmma.wait_group leaves no more than this many groups in flight.
MOST_GROUPS = 7


class Instruction(NamedTuple):
    opcode: str  # with its modifiers
    operands: str = ""
    guard: str | None = None
    registers: frozenset[int] = frozenset()  # all that it reads or writes, of those that a thread has to itself
    labels: tuple[str, ...] = ()
    address: str = ""

    @property
    def name(self):
        return self.opcode.partition(".")[0]

    def __str__(self):
        return " ".join(filter(None, (self.address, self.guard, self.opcode, self.operands)))


def last_number(instruction):
    return int(instruction.operands.split()[-1], 16)


def read_code(cubin, *, with_registers):
    """An operand names only the first of its registers, so they are taken from nvdisasm's chart of life ranges."""
    options = ["--print-life-ranges", "--life-range-mode", "narrow"] if with_registers else ["--no-dataflow"]
    command = [NVDISASM, "--print-code", *options, cubin]
    return parse(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def parse(listing):
    code, labels, ruler = [], [], []
    for line in listing.splitlines():
        text, _, chart = line.partition("// |")
        chart = chart.partition("|")[0]
        if label := re.match(r"([\w.$]+):", text):
            labels.append(label[1])
        elif statement := STATEMENT.match(text):
            address, guard, opcode, operands = statement.groups()
            # The ruler spells each column's register downwards. A mark is a read, a write, or both.
            # A call is marked with all that any function might change, but the walk visits the one that it names.
            columns = [] if opcode.startswith("CALL") else [mark.start() for mark in re.finditer("[v^x]", chart)]
            registers = frozenset(int("".join(row[column] for row in ruler)) for column in columns)
            code.append(Instruction(opcode, operands, guard, registers, tuple(labels), address))
            labels = []
        elif "GPR" in chart:
            ruler = []
        elif not text.strip() and re.fullmatch(r"[\s#]*\d+\s*", chart):
            ruler.append(chart)
    return code


def walk(code, start, step):
    """Yields each instruction with each state that can reach it.

    `step(instruction, state)` gives the next state, or None to end the path. Any guard may hold or fail, so some of
    these paths may never be taken.
    """
    places = {label: index for index, instruction in enumerate(code) for label in instruction.labels}
    pending = [(0, (), start)]
    seen = set(pending)
    while pending:
        index, returns, state = pending.pop()
        instruction = code[index]
        yield instruction, state
        after = step(instruction, state)
        following = [] if after is None else [(*to, after) for to in successors(instruction, index, returns, places)]
        if instruction.guard:
            following.append((index + 1, returns, state))
        pending += (point for point in following if point not in seen)
        seen.update(following)


def successors(instruction, index, returns, places):
    """Where an instruction whose guard holds may go, each with the stack of return addresses."""
    name, operands = instruction.name, instruction.operands
    if name == "EXIT" or instruction.opcode == "BPT.TRAP":
        return []
    if name == "RET":
        return [(returns[-1], returns[:-1])]
    if name == "CALL":
        (callee,) = re.findall(r"`\((.*)\)", operands)
        # ptxas also spells some jumps as calls. They never return, so in a loop the stack must not grow.
        outer = returns[: returns.index(index + 1)] if index + 1 in returns else returns
        return [(places[callee], (*outer, index + 1))]
    # BSSY's label is where diverged lanes meet again, which they reach by other branches.
    targets = [] if name == "BSSY" else [(places[label], returns) for label in re.findall(r"\.L_x_\d+", operands)]
    if name in ("BRA", "BRX", "BRXU", "JMP", "JMX", "JMXU"):
        if not targets:
            raise ValueError(f"the targets of {instruction} are unknown")
        if name != "BRA" or operands.startswith("`"):
            return targets
    return [*targets, (index + 1, returns)]


def early_accesses(code):
    """The first global access or exit on each path that has not passed griddepcontrol.wait, which is ACQBULK here.

    A kernel that exits without the wait would let the next one overtake the one before.
    """

    def must_wait(instruction):
        return GLOBAL_ACCESS.fullmatch(instruction.name) or instruction.name == "EXIT"

    def step(instruction, state):
        return None if instruction.name == "ACQBULK" or must_wait(instruction) else state

    return {str(instruction) for instruction, _ in walk(code, "early", step) if must_wait(instruction)}


def registers_past_the_limit(code, starting_registers):
    """The instructions that use a register which their role has given up, or has not yet taken."""

    def step(instruction, limit):
        return last_number(instruction) if instruction.name == "USETMAXREG" else limit

    return {
        f"{instruction}, with {limit} registers"
        for instruction, limit in walk(code, starting_registers, step)
        if max(instruction.registers, default=0) >= limit
    }


class Product(NamedTuple):
    accumulator: frozenset[int]
    left: frozenset[int]  # A, if it is in registers


def product_of(instruction):
    """None unless it is a wgmma."""
    if not instruction.name.endswith("GMMA"):
        return None
    left = re.match(r"\w+, -?R(\d+)", instruction.operands)
    left = frozenset(range(int(left[1]), int(left[1]) + 4) if left else ())
    return Product(instruction.registers - left, left)


def track_groups(instruction, groups):
    """The products in flight: the committed groups, oldest first, and last the open one."""
    if product := product_of(instruction):
        groups = (*groups[:-1], groups[-1] | {product})
        if "gsb0" in instruction.operands:
            groups = (*groups, frozenset())
        # No wait can tell older groups apart, and a loop that never waits must not go on for ever.
        return (groups[0] | groups[1], *groups[2:]) if len(groups) > MOST_GROUPS + 2 else groups
    if instruction.opcode == "WARPGROUP.DEPBAR.LE":
        return groups[-1 - last_number(instruction) :]
    return groups


def disturbs(instruction, running):
    if instruction.name == "EXIT":
        return True
    product = product_of(instruction)
    if product is None:
        return bool(instruction.registers & (running.accumulator | running.left))
    # Products may share their A, and may follow each other into one accumulator.
    shares_part = product.accumulator & running.accumulator and product.accumulator != running.accumulator
    return bool(shares_part or product.accumulator & running.left or product.left & running.accumulator)


def touches_of_products_in_flight(code):
    """The instructions that touch a register of a wgmma, or exit, before the wait for it."""
    return {
        str(instruction)
        for instruction, groups in walk(code, (frozenset(),), track_groups)
        if any(disturbs(instruction, running) for group in groups for running in group)
    }
