"""Turns a launch's work and its kernel's profile into bounds, and those into an estimated time."""

import functools
import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from estimator.cards import PARTITIONS, WARP_SIZE, Card, Fit
from estimator.l2 import Read, missed_keys
from estimator.pipes import Cost
from estimator.profiles import Profile, read_cached, read_helper, read_profile
from estimator.work import HelperLaunch, Launch, TiledLaunch, Useful, Visit

DRAM = "DRAM"
LATENCY = "start and end"
LAUNCHES = "launches"

read_once = functools.cache(read_cached)


class Line(TypedDict):
    """What a mean warp does at a line of the source."""

    source: str
    instructions: float
    cycles: Mapping[str, float]  # by activity


class Role(TypedDict):
    """Neighbouring warps that run much the same code."""

    name: str
    instructions: float
    cycles: Mapping[str, float]
    lines: Sequence[Line]  # the longest first


@dataclass(frozen=True)
class LaunchEstimate:
    kernel: str
    blocks: int
    busy_blocks: int
    waves: float
    estimated_us: float
    bound: str
    bounds_us: Mapping[str, float]  # each as if it were the only one
    throttle_us: float = 0  # that the power limit adds to all bounds but those of memory
    dram_read_bytes: int = 0
    dram_write_bytes: int = 0
    l2_read_bytes: int = 0
    l2_write_bytes: int = 0  # if it is traced
    mma_flops: int = 0
    dependent_trips: int = 0
    bytes_in_flight: int | None = None  # for each SM
    uses_wgmma: bool = False
    pass_cycles: Mapping[str, float] = field(default_factory=dict)  # for one pass of each block on an SM
    traced_blocks: int = 0
    roles: Sequence[Role] = ()  # of the traced block that counts most


@dataclass(frozen=True)
class Estimate:
    shape: str
    launches: Sequence[LaunchEstimate]
    tensor_us: float  # the two sides of the roofline
    dram_us: float

    @property
    def estimated_us(self) -> float:
        return sum(launch.estimated_us for launch in self.launches)

    @property
    def over_roofline(self) -> float | None:
        roofline = max(self.tensor_us, self.dram_us)
        return self.estimated_us / roofline if roofline else None

    @property
    def bound(self) -> str:
        """That of the longest launch, unless launching takes longer."""
        longest = max(self.launches, key=lambda launch: launch.estimated_us, default=None)
        launching = sum(launch.bounds_us[LAUNCHES] for launch in self.launches)
        return longest.bound if longest and longest.bounds_us[longest.bound] > launching else LAUNCHES

    def json(self, source_lines: int = 0) -> dict[str, Any]:
        launches = [
            vars(launch) | {"roles": [{**role, "lines": role["lines"][:source_lines]} for role in launch.roles]}
            for launch in self.launches
        ]
        figures = {"estimated_us": self.estimated_us, "bound": self.bound, "over_roofline": self.over_roofline}
        return {"shape": self.shape, **figures} | vars(self) | {"launches": launches}


def largest(bounds: Mapping[str, float]) -> str:
    return max(bounds, key=bounds.__getitem__)


def queued(lone: float, demand: float, groups: int) -> float:
    """The time of a pass when groups of warps queue for their busiest pipe, by mean value analysis."""
    elsewhere, waiting, at_pipe = max(lone - demand, 0), 0.0, 0.0
    for count in range(1, groups + 1):
        at_pipe = demand * (1 + waiting)
        waiting = count * at_pipe / (at_pipe + elsewhere or 1)
    return at_pipe + elsewhere


def demands(cost: Cost, warps: float) -> dict[str, float]:
    """Cycles of each pipe, if so many warps of an SM take the path."""
    return {pipe: each * warps / (1 if pipe == "shared memory" else PARTITIONS) for pipe, each in cost.pipes.items()}


class BlockTimes:
    """The cycles that a block takes for each part of its work, beside the others on its SM."""

    def __init__(self, launch: TiledLaunch, profile: Profile, card: Card, fit: Fit, resident: int, miss: float) -> None:
        tiles = launch.tiles
        self.launch, self.card, self.peeled = launch, card, profile.peeled_passes
        warps = resident * tiles.warps
        groups = resident * (tiles.warps // profile.in_step)
        loading: Counter[str] = Counter()
        producers = {
            "loader": (profile.loader, tiles.loader_warps),
            "dequantiser": (profile.dequantiser, tiles.dequantiser_warps),
        }
        for loop, count in producers.values():
            loading.update(demands(loop.cost, resident * count) if loop else {})
        if tiles.box_bytes:
            loading.update({"shared memory": resident * tiles.pass_bytes / card.shared_rate})

        def pipes(cost: Cost, beside: Mapping[str, float]) -> dict[str, float]:
            return {pipe: each + beside.get(pipe, 0) for pipe, each in demands(cost, warps).items()}

        def time(cost: Cost, beside: Mapping[str, float]) -> float:
            lone, busiest = fit.stall_factor * cost.lone, max(pipes(cost, beside).values())
            # Groups that take turns never queue by chance.
            return max(lone, busiest) if profile.ping_pong else queued(lone, busiest / groups, groups)

        self.pass_bounds = pipes(profile.main.cost, loading) | {"lone warp": fit.stall_factor * profile.main.cost.lone}
        self.pass_bounds["L2 to SM"] = resident * tiles.pass_bytes / card.l2_rate
        copier = profile.loader or profile.main
        self.pass_bounds |= {name: fit.stall_factor * loop.cost.lone for name, (loop, _) in producers.items() if loop}
        if (waiting := copier.cycles(miss) - copier.cost.lone) > 1:
            self.pass_bounds["bytes in flight"] = fit.stall_factor * copier.cost.lone + waiting
        self.each_pass = max(time(profile.main.cost, loading), *self.pass_bounds.values())
        self.masking = max(time(profile.masked, loading) - self.each_pass, 0)

        # Loaders run ahead into the next visit. Warps that load for themselves start each one with nothing in flight.
        self.fill = 0.0 if profile.loader else card.dram_latency
        self.edges = {name: time(profile.opening.then(cost), {}) + self.fill for name, cost in profile.closings.items()}
        # A visit with no keys only finds its tile, in one trip, and closes.
        self.empty = {name: time(cost, {}) + card.l2_latency for name, cost in profile.closings.items()}
        self.merge_round = fit.stall_factor * profile.merge_cycles
        start = profile.start if launch.scan_rounds else profile.short_start
        self.start_trips = start.trips
        self.start = fit.stall_factor * (start.lone + max(launch.scan_rounds - 1, 0) * profile.scan_cycles)
        self.start += profile.first_waits * card.dram_latency

    def of(self, visit: Visit) -> float:
        passes = max(visit.passes - self.peeled, 0) * self.each_pass + visit.masked_passes * self.masking
        storing = 0 if visit.ending == "output" else visit.rows * self.launch.partial_bytes / self.card.l2_rate
        edges = (self.edges if visit.end else self.empty)[visit.ending]
        return edges + passes + storing + max(visit.merge_rounds - 1, 0) * self.merge_round


def run_blocks(launch: TiledLaunch, times: BlockTimes, slots: int) -> tuple[float, list[Visit], list[Read]]:
    """When the last block ends, the visits that its slot made, and all reads of keys."""
    free: list[tuple[float, int]] = [(0, slot) for slot in range(slots)]
    made: list[list[Visit]] = [[] for _ in range(slots)]
    key_cycles = times.each_pass * launch.key_bytes / launch.tiles.pass_bytes
    reads = []
    for start, run in [*((times.start, run) for run in launch.runs), *((0, [visit]) for visit in launch.claimed)]:
        now, slot = free[0]
        now += start
        for visit in run:
            reads.append(Read(visit.stream, now - visit.begin * key_cycles, visit.begin, visit.end))
            now += times.of(visit)
        made[slot] += run
        heapq.heapreplace(free, (now, slot))
    end, slot = max(free)
    return end, made[slot], reads


def estimate_tiled(launch: TiledLaunch, card: Card, fit: Fit) -> LaunchEstimate:
    kernel, tiles = launch.kernel, launch.tiles
    profile = read_once(read_profile, kernel.cubin, card_of_code(card), tiles)
    visits = [*(visit for run in launch.runs for visit in run), *launch.claimed]
    busy = len(launch.runs) if launch.claimed else sum(map(bool, launch.runs))
    fitting = card.resident_blocks(kernel.threads, kernel.registers, kernel.shared_bytes)
    resident = max(min(fitting, -(-busy // card.sms)), 1)
    slots = min(len(launch.runs), fitting * card.sms)

    keys = sum(visit.end - visit.begin for visit in visits)
    query_bytes = sum(visit.rows for visit in visits) * launch.query_bytes
    written = sum(
        visit.rows * (launch.output_bytes if visit.ending == "output" else launch.partial_bytes) for visit in visits
    )
    # Misses slow the passes a little, and the passes' times decide what misses.
    times = BlockTimes(launch, profile, card, fit, resident, 1)
    end, last, reads = run_blocks(launch, times, slots)
    missed = missed_keys(reads, end, card.l2_bytes / launch.key_bytes, (query_bytes + written) / launch.key_bytes)
    if "bytes in flight" in times.pass_bounds and missed < keys:
        times = BlockTimes(launch, profile, card, fit, resident, missed / keys)
        end, last, _ = run_blocks(launch, times, slots)

    flops = round(sum(visit.passes for visit in visits) * profile.main.cost.flops * tiles.warps)
    dram_read = missed * launch.key_bytes + launch.query_rows * launch.query_bytes
    l2_read = keys * launch.key_bytes + query_bytes
    passes = sum(visit.passes for visit in last)
    bounds = {name: passes * cycles for name, cycles in times.pass_bounds.items()}
    bounds[LATENCY] = end - max(passes - times.peeled * len(last), 0) * times.each_pass
    memory = {
        DRAM: (dram_read + written) / card.dram_bytes_per_us * card.megahertz,
        "L2": (l2_read + written) / card.whole_l2_rate,
    }
    # Memory is idle before the first copies, and from the last ones to the end.
    final = last[-1] if last else Visit(0, 0, 0, 0, 0, 0)
    idle = times.start + times.of(final._replace(passes=0, masked_passes=0))
    throttle = fit.throttle * flops / (card.tensor_flops * card.sms)
    by_memory = idle + max(memory.values()) if visits else 0
    cycles, setting = (by_memory, memory | {LATENCY: idle}) if by_memory > end + throttle else (end + throttle, bounds)

    copier = profile.loader or profile.main
    first_copies = profile.first_waits if profile.loader else 1
    return LaunchEstimate(
        kernel=kernel.name,
        blocks=len(launch.runs),
        busy_blocks=busy,
        waves=max(busy, len(visits) if launch.claimed else 0) / (resident * card.sms),
        estimated_us=card.launch_us + cycles / card.megahertz,
        bound=largest(setting),
        bounds_us={name: each / card.megahertz for name, each in (bounds | memory).items()}
        | {LAUNCHES: card.launch_us},
        throttle_us=throttle / card.megahertz,
        dram_read_bytes=dram_read,
        dram_write_bytes=written,
        l2_read_bytes=l2_read,
        mma_flops=flops,
        dependent_trips=times.start_trips + profile.opening.trips + first_copies + profile.closings[final.ending].trips,
        bytes_in_flight=round(copier.passes_in_flight * tiles.pass_bytes * resident)
        if copier.passes_in_flight
        else None,
        uses_wgmma=profile.uses_wgmma,
        pass_cycles=times.pass_bounds | {"estimated": times.each_pass},
    )


def estimate_helper(launch: HelperLaunch, card: Card, fit: Fit) -> LaunchEstimate:
    kernel = launch.kernel
    warps = kernel.threads // WARP_SIZE
    helper = read_once(read_helper, kernel.cubin, card_of_code(card), warps)
    fitting = card.resident_blocks(kernel.threads, kernel.registers, kernel.shared_bytes)
    waves = launch.busy_blocks / (fitting * card.sms)
    cost = helper.once.then(helper.round, max(launch.rounds - 1, 0))
    resident = min(fitting, -(-launch.busy_blocks // card.sms))
    pipes = demands(cost, warps)
    block = queued(fit.stall_factor * cost.lone, max(pipes.values()), resident)
    # A block with nothing to do makes one trip to learn that.
    cycles = block * max(waves, 1) if waves else card.l2_latency
    bounds = {pipe: each * launch.busy_blocks / card.sms / card.megahertz for pipe, each in pipes.items()} | {
        LATENCY: cycles / card.megahertz,
        "L2": launch.l2_read_bytes / card.whole_l2_rate / card.megahertz,
        DRAM: launch.dram_write_bytes / card.dram_bytes_per_us,
    }
    return LaunchEstimate(
        kernel=kernel.name,
        blocks=launch.blocks,
        busy_blocks=launch.busy_blocks,
        waves=waves,
        estimated_us=card.launch_us + max(bounds.values()),
        bound=largest(bounds),
        bounds_us=bounds | {LAUNCHES: card.launch_us},
        dram_write_bytes=launch.dram_write_bytes,
        l2_read_bytes=launch.l2_read_bytes,
        dependent_trips=cost.trips if waves else 1,
    )


def card_of_code(card: Card) -> Card:
    """The sizes and the clock do not change a profile, so they must not miss its cache."""
    return replace(card, name="", sms=0, megahertz=0, dram_bytes_per_us=0, l2_bytes=0)


def estimate_launch(launch: Launch, card: Card, fit: Fit) -> LaunchEstimate:
    if isinstance(launch, TiledLaunch):
        return estimate_tiled(launch, card, fit)
    return estimate_helper(launch, card, fit) if isinstance(launch, HelperLaunch) else launch.estimate(card, fit)


def estimate(shape: str, launches: Sequence[Launch], useful: Useful, card: Card, fit: Fit) -> Estimate:
    estimates = [estimate_launch(launch, card, fit) for launch in launches]
    return with_roofline(shape, estimates, useful, card)


def with_roofline(shape: str, estimates: Sequence[LaunchEstimate], useful: Useful, card: Card) -> Estimate:
    tensor_us = useful.flops / (card.tensor_flops * card.sms * card.megahertz)
    return Estimate(shape, estimates, tensor_us, useful.bytes / card.dram_bytes_per_us)
