"""DSA's indexer: a score kernel and a select kernel for each piece of the tokens. It follows templates/dsa/, and a test
compares it with the simulator's counters."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from estimator.bounds import DRAM, LATENCY, LAUNCHES, LaunchEstimate, card_of_code, demands, largest, queued, read_once
from estimator.cards import PARTITIONS, WARP_SIZE, Card, Fit
from estimator.errors import EstimateError
from estimator.l2 import Read, missed_keys
from estimator.pipes import Cost, cost_of, is_copy, mma_flops
from estimator.profiles import Paths, lean
from estimator.sass import Code, Instruction
from estimator.schedules import ceil_div
from estimator.work import Call, Kernel, Launch, Model, Spec, Useful

HEAD_DIM = 128
KEY_BYTES = HEAD_DIM + 4
QUERY_BYTES = 2 * HEAD_DIM + 4
TILE_KEYS = 128
PASS_HEADS = 64
LEAST_STEPS = 3
LEAST_FOLDED = 16
CONSUMER_WARPS = 8
GROUP_ROWS = 256
SLICE_SCORES = 16384
# The fullest of 32 banks, when a warp counts into bins at random with a third of its lanes.
COUNTING_WAVEFRONTS = 2
# In a tree: to release a node's candidates, to count its arrival, and to read their positions.
JOIN_TRIPS = 3


def check(spec: Spec) -> None:
    if 4 * spec["topk"] > SLICE_SCORES:
        raise EstimateError(f"the model of dsa_index does not cover a topk above {SLICE_SCORES // 4}")


def is_hopper(score: Kernel) -> bool:
    return score.threads > TILE_KEYS


def visible_in(call: Call, piece: range) -> list[range]:
    """For each sequence, the positions that its tokens in the piece see."""
    seen, first = [], 0
    for q, kv in call.batch:
        seen.append(range(kv - q + 1, kv + 1)[max(piece.start - first, 0) : max(piece.stop - first, 0)])
        first += q
    return seen


def scored(seen: range, topk: int) -> range:
    return range(max(seen.start, topk + 1), seen.stop)


class Visit(NamedTuple):
    sequence: int
    seen: range  # by the tokens of its tile
    keys: range


def stream_k(sequences: Sequence[range], tile_tokens: int, blocks: int) -> list[list[Visit]]:
    """A sequence of many tiles has them folded into pairs, the last with the first."""
    units = []
    for sequence, seen in enumerate(sequences):
        tiles = [seen[first : first + tile_tokens] for first in range(0, len(seen), tile_tokens)]
        if len(tiles) < LEAST_FOLDED:
            units += [(sequence, [tile], 1 + ceil_div(seen[-1], TILE_KEYS)) for tile in tiles]
            continue
        steps = 2 + 2 * ceil_div(seen[0] + (len(tiles) + 1) * tile_tokens // 2, TILE_KEYS)
        pairs = zip(reversed(tiles), tiles[: ceil_div(len(tiles), 2)], strict=False)
        units += [(sequence, list(dict.fromkeys(pair)), steps) for pair in pairs]

    share = max(ceil_div(sum(steps for *_, steps in units), blocks), LEAST_STEPS)
    runs: list[list[Visit]] = [[] for _ in range(blocks)]
    start = 0
    for sequence, tiles, steps in units:
        first = start + 1
        for tile in tiles:
            end = first + ceil_div(tile[-1], TILE_KEYS)
            for block in range(first // share, (end - 1) // share + 1):
                begin, stop = (max(at * share - first, 0) * TILE_KEYS for at in (block, block + 1))
                runs[block].append(Visit(sequence, tile, range(begin, min(stop, tile[-1]))))
            first = end
        start += steps
    return runs


def path_of(code: Code, indices: Sequence[int]) -> list[Instruction]:
    return [code.instructions[index] for index in indices]


class ScoreProfile(NamedTuple):
    start: Cost
    quantising: Cost  # eight query heads
    copying: Cost  # a warp's share of a tile of keys
    products: list[Cost]  # of a warp with 16 keys, in each main loop from the narrowest


def read_score(code: Code, card: Card) -> ScoreProfile:
    def turn(head: int, without: Sequence[int] = ()) -> Cost:
        own = [index for index in code.best_pass(head, lean) if all(index not in code.loops[each] for each in without)]
        # Loads run a turn ahead of their use.
        return cost_of([each for each in path_of(code, own) if each.name != "LDG"], card, PARTITIONS, passes=1)

    (quantising,) = code.innermost_loops(lambda each: each.opcode.startswith("LDG.E.128"))
    multiplying = [head for head in code.innermost_loops(mma_flops) if head != quantising]
    return ScoreProfile(
        cost_of(path_of(code, Paths(code, multiplying[0]).start()), card, PARTITIONS),
        turn(quantising),
        turn(code.innermost_loops(is_copy)[0], multiplying),
        sorted(map(turn, multiplying), key=lambda cost: cost.flops),
    )


class Pass(NamedTuple):
    """What the warps that multiply do for one visit and up to 64 heads."""

    product: Cost
    turns: int  # of the main loop, for each tile of keys
    all_turns: int  # over all warps and keys
    query_rows: int


@dataclass(frozen=True)
class ScoreLaunch:
    kernel: Kernel
    heads: int
    runs: Sequence[Sequence[Visit]]

    def pass_of(self, visit: Visit, profile: ScoreProfile) -> Pass:
        tokens = len(visit.seen)
        if not is_hopper(self.kernel):
            turns = sum(ceil_div(len(visit.keys[: max(end - visit.keys.start, 0)]), 16) for end in visit.seen)
            rows = tokens * min(8 * ceil_div(self.heads, 8), PASS_HEADS)
            return Pass(profile.products[0], 8 if tokens > 2 else 2 * tokens, turns, rows)
        rows = tokens * (32 if self.heads <= 32 else PASS_HEADS)
        width = min((ceil_div(rows, 64) - 1).bit_length(), 2)
        turns = ceil_div(rows, GROUP_ROWS)
        all_turns = turns * CONSUMER_WARPS * ceil_div(len(visit.keys), TILE_KEYS)
        return Pass(profile.products[width], turns, all_turns, turns * 64 << width)

    def tile_bounds(self, work: Pass, profile: ScoreProfile, card: Card, fit: Fit, resident: int) -> dict[str, float]:
        """Cycles for a tile of keys. Hopper's consumers take turns, whereas portable blocks queue by chance."""
        products = Cost({}, 0, 0, 0).then(work.product, work.turns)
        bounds = Counter(demands(products, CONSUMER_WARPS if is_hopper(self.kernel) else resident * PARTITIONS))
        bounds.update(demands(profile.copying, resident * PARTITIONS))
        lone = fit.stall_factor * (products.lone + (0 if is_hopper(self.kernel) else profile.copying.lone))
        shared = max(bounds.values()) / resident
        own = {"lone warp": lone, "L2 to SM": resident * TILE_KEYS * KEY_BYTES / card.l2_rate}
        return {**bounds, **own, "estimated": max(queued(lone, shared, resident), *own.values())}

    def estimate(self, card: Card, fit: Fit) -> LaunchEstimate:
        kernel = self.kernel
        profile = read_once(read_score, kernel.cubin, card_of_code(card))
        busy, passes = sum(map(bool, self.runs)), ceil_div(self.heads, PASS_HEADS)
        fitting = card.resident_blocks(kernel.threads, kernel.registers, kernel.shared_bytes)
        resident = max(min(fitting, ceil_div(busy, card.sms)), 1)
        warps = CONSUMER_WARPS if is_hopper(self.kernel) else PARTITIONS
        eight_heads = max(fit.stall_factor * profile.quantising.lone, *demands(profile.quantising, warps).values())
        start = fit.stall_factor * profile.start.lone + card.dram_latency
        # Hopper's loader runs ahead into the next visit. Portable blocks wait for queries, pages and keys in turn.
        trips = card.l2_latency if is_hopper(self.kernel) else 3 * card.dram_latency

        cycles_of: dict[tuple[int, int], dict[str, float]] = {}
        last: Counter[str] = Counter({LATENCY: start, "estimated": start})
        reads: list[Read] = []
        flops = 0
        for run in filter(None, self.runs):
            total: Counter[str] = Counter({LATENCY: start, "estimated": start})
            for visit in [each for each in run for _ in range(passes)]:
                work = self.pass_of(visit, profile)
                if (kind := (work.product.flops, work.turns)) not in cycles_of:
                    cycles_of[kind] = self.tile_bounds(work, profile, card, fit, resident)
                opening = trips + ceil_div(work.query_rows, 8 * warps) * eight_heads
                total.update({LATENCY: opening, "estimated": opening})
                phase = total["estimated"] - visit.keys.start / TILE_KEYS * cycles_of[kind]["estimated"]
                reads.append(Read(visit.sequence, phase, visit.keys.start, visit.keys.stop))
                total.update(
                    {name: each * ceil_div(len(visit.keys), TILE_KEYS) for name, each in cycles_of[kind].items()}
                )
                flops += work.all_turns * work.product.flops + work.query_rows // 8 * profile.quantising.flops
            last = max(last, total, key=lambda each: each["estimated"])

        visits = [visit for run in self.runs for visit in run]
        written = sum(4 * len(visit.seen) * len(visit.keys) for visit in visits)
        queries = sum(len(visit.seen) for visit in visits if visit.keys.start == 0) * self.heads * QUERY_BYTES
        end = last.pop("estimated")
        missed = missed_keys(reads, end, card.l2_bytes / KEY_BYTES, (queries + written) / KEY_BYTES)
        dram_read, dram_written = missed * KEY_BYTES + queries, max(written - card.l2_bytes, 0)
        l2_read = sum(read.end - read.begin for read in reads) * KEY_BYTES + queries
        memory = {
            DRAM: (dram_read + dram_written) / card.dram_bytes_per_us * card.megahertz,
            "L2": (l2_read + written) / card.whole_l2_rate,
        }
        throttle = fit.throttle * last["tensor"]
        by_memory = start + 2 * card.dram_latency + max(memory.values()) if visits else 0
        return LaunchEstimate(
            kernel=kernel.name,
            blocks=len(self.runs),
            busy_blocks=busy,
            waves=busy / (resident * card.sms),
            estimated_us=card.launch_us + max(by_memory, end + throttle) / card.megahertz,
            bound=largest(memory | {LATENCY: start} if by_memory > end + throttle else last),
            bounds_us={name: each / card.megahertz for name, each in {**last, **memory}.items()}
            | {LAUNCHES: card.launch_us},
            throttle_us=throttle / card.megahertz,
            dram_read_bytes=dram_read,
            dram_write_bytes=dram_written,
            l2_read_bytes=l2_read,
            mma_flops=flops,
            dependent_trips=profile.start.trips + 2,
            uses_wgmma=is_hopper(self.kernel),
            pass_cycles=cycles_of[max(cycles_of)] if cycles_of else {},
        )


class SelectProfile(NamedTuple):
    start: Cost
    node: Cost  # of the tree, apart from the two passes
    passes: Cost  # over a warp's scores


def read_select(code: Code, card: Card, warps: int, own_best: int) -> SelectProfile:
    """The two passes settle all but a few scores, so the path shuns the radix select. The samples are taken while
    the scores load."""

    def inside(wanted: Callable[[Instruction], bool]) -> set[int]:
        return set().union(*(code.loops[head] for head in code.innermost_loops(wanted)))

    (head,) = code.innermost_loops(is_copy)
    dense, listing = inside(lambda each: each.opcode == "FFMA.SAT"), inside(lambda each: each.opcode == "STS.U16")
    radix = inside(lambda each: each.name == "BAR")

    def merit(index: int) -> tuple[float, ...]:
        instruction = code.instructions[index]
        return (
            -(index in radix),
            index in dense or index in listing,
            is_copy(instruction),
            instruction.name == "STG",
            -1,
        )

    path = code.best_path([head], lambda index: head in code.edges[index] and index in code.loops[head], merit)

    def cost(indices: Sequence[int]) -> Cost:
        return cost_of(path_of(code, indices), card, warps)

    # The lane with the most of the best has about twice the mean.
    node = cost([each for each in path if each not in dense]).then(cost(sorted(listing)), 2 * own_best)
    passes = cost(2 * [each for each in path if each in dense])
    counting = Cost({"shared memory": 32 * COUNTING_WAVEFRONTS}, 0, 0, 0)
    return SelectProfile(cost(Paths(code, head).path_into(head, 0)), node, passes.then(counting))


@dataclass(frozen=True)
class SelectLaunch:
    kernel: Kernel
    blocks: int
    topk: int
    row_blocks: int
    seen: Sequence[int]  # by each row

    def joins(self, visible: int) -> Iterator[list[int]]:
        """The scores of each join, level by level."""
        fan_in = 1 << (SLICE_SCORES // (4 * ceil_div(self.topk, 4))).bit_length() - 1
        nodes = ceil_div(visible, SLICE_SCORES)
        while nodes > 1:
            children = (min(nodes - first, fan_in) for first in range(0, nodes, fan_in))
            yield [count * self.topk for count in children if count > 1]
            nodes = ceil_div(nodes, fan_in)

    def nodes(self, visible: int, block: int) -> list[int]:
        """The scores of each that a block takes. It is taken to be a row's last block that does all the joins."""
        slices = range(0, visible if visible > self.topk else 0, SLICE_SCORES)
        own = [min(visible - first, SLICE_SCORES) for first in slices[block :: self.row_blocks]]
        is_last = block == min(len(slices), self.row_blocks) - 1
        return own + [level[0] for level in self.joins(visible)] * is_last

    def estimate(self, card: Card, fit: Fit) -> LaunchEstimate:
        kernel, warps = self.kernel, self.kernel.threads // WARP_SIZE
        profile = read_once(read_select, kernel.cubin, card_of_code(card), warps, ceil_div(self.topk, kernel.threads))
        fitting = card.resident_blocks(kernel.threads, kernel.registers, kernel.shared_bytes)
        work = [self.nodes(visible, block) for block in range(self.row_blocks) for visible in self.seen]
        busy = sum(map(bool, work))
        resident = max(min(fitting, ceil_div(busy, card.sms)), 1)
        scores = 4 * sum(visible for visible in self.seen if visible > self.topk)
        joined = [count for visible in self.seen for level in self.joins(visible) for count in level]
        dram_read, written = max(scores - card.l2_bytes, 0), 4 * self.topk * len(self.seen)

        def pipes(count: int) -> dict[str, float]:
            return demands(profile.node.then(profile.passes, count / SLICE_SCORES), warps)

        def node_cycles(count: int, beside: int) -> float:
            loading = (card.dram_latency if dram_read else card.l2_latency) + 4 * count / card.l2_rate
            lone = (
                loading
                + JOIN_TRIPS * card.l2_latency * bool(joined)
                + fit.stall_factor * (profile.node.lone + profile.passes.lone)
            )
            return queued(lone, max(pipes(count).values()), beside)

        start = fit.stall_factor * profile.start.lone
        free = [0.0] * (fitting * card.sms)
        for number, nodes in enumerate(work):
            beside = resident if number < busy - busy % len(free) else ceil_div(busy % len(free), card.sms)
            heapq.heapreplace(free, free[0] + start + sum(node_cycles(count, max(beside, 1)) for count in nodes))
        counts = Counter(count for nodes in work for count in nodes)
        bounds: Counter[str] = Counter()
        for count, times in counts.items():
            bounds.update({pipe: each * times / card.sms for pipe, each in pipes(count).items()})
        alone = start + node_cycles(SLICE_SCORES, 1) * max(map(len, work), default=0)
        l2_read = scores + 4 * (sum(joined) + self.topk * len(joined))
        memory = {
            DRAM: (dram_read + written) / card.dram_bytes_per_us * card.megahertz,
            "L2": (l2_read + written) / card.whole_l2_rate,
        }
        all_bounds = {**bounds, **memory, LATENCY: min(alone, max(free))}
        return LaunchEstimate(
            kernel=kernel.name,
            blocks=self.blocks,
            busy_blocks=busy,
            waves=busy / len(free),
            estimated_us=card.launch_us + max(*free, start + max(memory.values())) / card.megahertz,
            bound=largest(all_bounds),
            bounds_us={name: each / card.megahertz for name, each in all_bounds.items()} | {LAUNCHES: card.launch_us},
            dram_read_bytes=dram_read,
            dram_write_bytes=written,
            l2_read_bytes=l2_read,
            dependent_trips=profile.start.trips + (1 + JOIN_TRIPS * bool(joined)) * max(map(len, work), default=0),
        )


def launches(call: Call) -> Iterator[Launch]:
    topk = call.spec["topk"]
    for kernel, blocks, division in call.launches:
        sequences = visible_in(call, range(division["piece_begin"], division["piece_end"]))
        if kernel.name == "dsa_score":
            runs = stream_k([scored(seen, topk) for seen in sequences], kernel.config["kTileTokens"], blocks)
            yield ScoreLaunch(kernel, call.spec["num_heads"], runs)
        else:
            yield SelectLaunch(kernel, blocks, topk, division["row_blocks"], [n for seen in sequences for n in seen])


def useful(call: Call) -> Useful:
    heads, topk = call.spec["num_heads"], call.spec["topk"]
    rows = [scored(range(kv - q + 1, kv + 1), topk) for q, kv in call.batch]
    read = sum(seen[-1] * KEY_BYTES + len(seen) * heads * QUERY_BYTES for seen in rows if seen)
    # The roofline counts 16-bit flops, each of which takes as long as two of Hopper's in fp8.
    in_fp8 = any(each.kernel.name == "dsa_score" and is_hopper(each.kernel) for each in call.launches)
    return Useful(
        sum(map(sum, rows)) * heads * HEAD_DIM * (1 if in_fp8 else 2), read + 4 * topk * sum(q for q, _ in call.batch)
    )


MODEL = Model(check, lambda call: list(launches(call)), useful)
