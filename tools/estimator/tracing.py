"""Estimates launches by running their machine code in tools/tracer, which needs no model of a kernel's logic."""

import functools
import json
import math
import re
import struct
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from estimator.bounds import DRAM, LATENCY, LAUNCHES, LaunchEstimate, Line, Role, largest
from estimator.cache import cached
from estimator.cards import WARP_SIZE, Card, Fit
from estimator.errors import EstimateError
from estimator.pipes import BARRIER_LATENCY, mma_flops, pipe_cycles
from estimator.sass import Instruction, disassemble, read_listing
from estimator.work import Call, Kernel, TracedModel

DEFAULT_PROGRAM = Path(__file__).resolve().parents[2] / "build/bin/kernelgen"
TRACER = "sass_tracer"
BUDGET = 1e6  # instructions to trace in a launch

# These three are as in tools/tracer.
PIPES = ("", "tensor", "MUFU", "ALU", "IMAD")
ACTIVITIES = ("issuing", "queuing", "awaiting results", "awaiting wgmma", "awaiting memory", "awaiting warps")
TENSOR_SHIFT = 44

# Bank 4 is left out, since it holds addresses that the driver fills in.
BANK_SECTION = re.compile(rb"\.nv\.constant([0-3])\b")
BANKS = 5
# The driver's part of constant bank 0: where the stack starts, and the address by which a kernel reaches its argument.
STACK_OFFSET, STACK_BYTES = 0x28, 4096
WINDOW_OFFSET, WINDOW_START = 0x198, 0x210
L1_AND_SHARED_BYTES = 28 << 10  # beyond what shared memory can take
# A unit that is this busy is named as the bound, and not the warps that wait for it.
SATURATED = 0.8


class Tensor(NamedTuple):
    name: str
    dram_bytes: float  # the most that a launch reads from DRAM, and the most that it writes there
    contents: bytes = b""
    keeps_stores: bool = False


class TracedLaunch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    argument: Mapping[str, Any]  # as `kernelgen plan` gives it


def tracer_for(program: Path = DEFAULT_PROGRAM) -> Path:
    for each in (program, DEFAULT_PROGRAM):
        if (tracer := each.with_name(TRACER)).is_file():
            return tracer
    raise EstimateError(f"{TRACER} is not beside {program}; run `cmake --build build --target {TRACER}`")


@functools.cache
def listing_of(cubin: Path) -> tuple[list[Instruction], dict[str, int]]:
    parts = [cubin.read_bytes(), Path(__file__).with_name("sass.py").read_bytes()]
    return cached(parts, lambda: read_listing(disassemble(cubin, "--print-line-info-inline")))


def costed_code(instructions: Sequence[Instruction], labels: Mapping[str, int], card: Card) -> list[list[Any]]:
    """A row for each instruction, with the fields of tools/tracer's Listed."""

    def row(each: Instruction) -> list[Any]:
        cycles = {"IMAD": 2.0} if each.name == "IMAD" else pipe_cycles(each, card)
        shared = cycles.pop("shared memory", 0) if "GMMA" in each.name or each.name == "SHFL" else each.name == "MOVM"
        pipe = next((name for name in cycles if name in PIPES), "")
        target = labels.get(each.operands.partition("`(")[2].rstrip(")"), -1)
        boards = [-1 if board is None else board for board in (each.writes, each.reads)]
        waits = sum(1 << board for board in each.waits)
        costs = PIPES.index(pipe), cycles.get(pipe, 0), float(shared), mma_flops(each)
        return [each.opcode, each.operands, each.guard or "", target, each.stall, *boards, waits, *costs]

    return [row(each) for each in instructions]


def constant_banks(cubin: bytes) -> dict[int, bytes]:
    """The ELF sections .nv.constantN, by N. Bank 0 ends with the kernel's argument."""
    table, entry_bytes, count, names = struct.unpack_from("<Q10xHHH", cubin, 0x28)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + index * entry_bytes) for index in range(count)]
    named = [(BANK_SECTION.match(cubin, sections[names][1] + name), start, size) for name, start, size in sections]
    return {int(match[1]): cubin[start : start + size] for match, start, size in named if match}


def stored(folder: Path, contents: bytes) -> str:
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        file.write(contents)
    return file.name


def launch_json(launch: TracedLaunch, tensors: Sequence[Tensor], card: Card, folder: Path) -> dict[str, Any]:
    kernel, argument = launch.kernel, bytes.fromhex(launch.argument["hex"])
    addresses = {tensor.name: index + 1 << TENSOR_SHIFT for index, tensor in enumerate(tensors)}
    banks = constant_banks(kernel.cubin.read_bytes())
    start = len(banks[0]) - len(argument)
    bank = bytearray(start) + argument
    struct.pack_into("<6I", bank, 0, kernel.threads, 1, 1, *launch.grid)
    struct.pack_into("<I", bank, STACK_OFFSET, STACK_BYTES)
    if start >= WINDOW_START:
        struct.pack_into("<Q", bank, WINDOW_OFFSET, WINDOW_START)
    for each in launch.argument["addresses"]:
        struct.pack_into("<Q", bank, start + each["offset"], addresses[each["tensor"]] + each["addend"])
    banks[0] = bytes(bank)
    resident = card.resident_blocks(kernel.threads, kernel.registers, kernel.shared_bytes)
    return {
        "name": kernel.name,
        "code": costed_code(*listing_of(kernel.cubin), card),
        "banks": [stored(folder, banks.get(number, b"")) for number in range(BANKS)],
        "grid": launch.grid,
        "warps": kernel.threads // WARP_SIZE,
        "resident_blocks": resident,
        "l1_bytes": (card.shared_bytes + L1_AND_SHARED_BYTES) // resident - kernel.shared_bytes,
        "maps": [
            {
                "offset": start + each["offset"],
                "address": addresses[each["tensor"]],
                "byte_strides": each["byte_strides"],
                "box_bytes": math.prod(each["box"]) * each["byte_strides"][0],
            }
            for each in launch.argument["maps"]
        ],
    }


def run_tracer(tracer: Path, launches: Sequence[TracedLaunch], tensors: Sequence[Tensor], card: Card, fit: Fit) -> Any:
    rates = {"whole_dram_rate": card.dram_bytes_per_us / card.megahertz, "barrier_latency": BARRIER_LATENCY}
    rates["flop_throttle"] = fit.throttle / card.tensor_flops
    with tempfile.TemporaryDirectory() as folder:
        call = {
            "card": vars(card) | rates | fit._asdict(),
            "budget": BUDGET,
            "tensors": [each._asdict() | {"contents": stored(Path(folder), each.contents)} for each in tensors],
            "launches": [launch_json(each, tensors, card, Path(folder)) for each in launches],
        }
        ended = subprocess.run([tracer], input=json.dumps(call), capture_output=True, text=True, check=False)
    if ended.returncode != 0:
        raise EstimateError(ended.stderr.strip() or f"{TRACER} exited with status {ended.returncode}")
    return json.loads(ended.stdout)


def role_of(timed: Mapping[str, Any], instructions: Sequence[Instruction]) -> Role:
    counts: Counter[str] = Counter()
    cycles: dict[str, Counter[str]] = defaultdict(Counter)
    for index, count, spent in timed["instructions"]:
        counts[instructions[index].source] += count
        cycles[instructions[index].source].update(dict(zip(ACTIVITIES, spent, strict=True)))
    first, last = timed["first_warp"], timed["first_warp"] + timed["warps"] - 1
    ranked = sorted(cycles, key=lambda source: -cycles[source].total())
    return Role(
        name=f"warp {first}" if first == last else f"warps {first}-{last}",
        instructions=counts.total(),
        cycles={activity: sum(each[activity] for each in cycles.values()) for activity in ACTIVITIES},
        lines=[Line(source=source, instructions=counts[source], cycles=dict(cycles[source])) for source in ranked],
    )


def launch_estimate(launch: TracedLaunch, timed: Mapping[str, Any], card: Card) -> LaunchEstimate:
    kernel, (instructions, _) = launch.kernel, listing_of(launch.kernel.cubin)
    roles = [role_of(each, instructions) for each in timed["roles"]]
    units = dict(zip(PIPES[1:], timed["pipes"][1:], strict=True))
    units |= {"issue": timed["issue"], "shared memory": timed["shared"], "L2 to SM": timed["l2_port"]}
    # A role's own time leaves out its waits for memory and for other warps.
    warps = {role["name"]: sum(role["cycles"][activity] for activity in ACTIVITIES[:4]) for role in roles}
    warps["memory latency"] = max(role["cycles"]["awaiting memory"] for role in roles)
    blocks_us = timed["cycles"] * timed["slowdown"] / card.megahertz
    bounds = {
        name: cycles * timed["cycles"] / timed["block_cycles"] / card.megahertz
        for name, cycles in (units | warps).items()
    }
    bounds[DRAM] = (timed["dram_read_bytes"] + timed["dram_write_bytes"]) / card.dram_bytes_per_us
    bounds[LATENCY] = timed["memory_idle"] / card.megahertz
    busiest = largest({name: bounds[name] for name in (*units, DRAM)})
    resident = card.resident_blocks(kernel.threads, kernel.registers, kernel.shared_bytes)
    return LaunchEstimate(
        kernel=kernel.name,
        blocks=math.prod(launch.grid),
        busy_blocks=round(timed["busy_blocks"]),
        waves=timed["busy_blocks"] / (resident * card.sms),
        estimated_us=card.launch_us + max(blocks_us, bounds[DRAM] + bounds[LATENCY]),
        bound=busiest if bounds[busiest] > SATURATED * timed["cycles"] / card.megahertz else largest(bounds),
        bounds_us=bounds | {LAUNCHES: card.launch_us},
        throttle_us=blocks_us - timed["cycles"] / card.megahertz,
        dram_read_bytes=round(timed["dram_read_bytes"]),
        dram_write_bytes=round(timed["dram_write_bytes"]),
        l2_read_bytes=round(sum(timed["read_bytes"])),
        l2_write_bytes=round(sum(timed["written_bytes"])),
        mma_flops=round(timed["flops"]),
        uses_wgmma=any("GMMA" in each.name for each in instructions),
        traced_blocks=timed["traced_blocks"],
        roles=roles,
    )


def trace(
    tracer: Path, launches: Sequence[TracedLaunch], tensors: Sequence[Tensor], card: Card, fit: Fit
) -> list[LaunchEstimate]:
    """Later launches see what earlier ones stored."""
    sources = [Path(__file__).with_name(f"{name}.py") for name in ("sass", "pipes", "tracing")]
    files = [tracer, *sources, *(each.kernel.cubin for each in launches)]
    facts = card, fit, [(each.kernel.shared_bytes, *each[1:]) for each in launches]
    parts = [*(file.read_bytes() for file in files), *(each.contents for each in tensors)]
    parts.append(repr((facts, [each._replace(contents=b"") for each in tensors])).encode())
    results = cached(parts, lambda: run_tracer(tracer, launches, tensors, card, fit))
    return [launch_estimate(launch, timed, card) for launch, timed in zip(launches, results, strict=True)]


def trace_call(call: Call, model: TracedModel, card: Card, fit: Fit) -> list[LaunchEstimate]:
    metadata, dram_bytes = model.metadata(call), model.dram_bytes(call, card.l2_bytes)
    tensors = [
        Tensor(name, dram_bytes.get(name, layout["bytes"]), metadata.get(name, b""))
        for name, layout in call.tensors.items()
    ]
    spilled = call.workspace_bytes if call.workspace_bytes > 2 * card.l2_bytes else 0
    tensors += [Tensor("workspace", spilled, keeps_stores=True), Tensor("faults", 0)]
    launches = [TracedLaunch(each.kernel, (each.blocks, 1, 1), each.argument) for each in call.launches]
    return trace(tracer_for(call.program), launches, tensors, card, fit)
