"""DSA's indexer: a score kernel and a select kernel for each piece of the tokens. The first is traced. The second would
find only ties in a trace's zeros, so its tree of slices is modelled here, after templates/dsa/select.cuh."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from estimator.bounds import DRAM, LATENCY, LAUNCHES, LaunchEstimate, card_of_code, demands, largest, queued, read_once
from estimator.cards import WARP_SIZE, Card, Fit
from estimator.errors import EstimateError
from estimator.ops.mla import block_table
from estimator.pipes import Cost, cost_of, is_copy
from estimator.profiles import Paths
from estimator.sass import Code, Instruction
from estimator.schedules import ceil_div
from estimator.tracing import trace_call
from estimator.work import Call, Kernel, Launch, Model, PlannedLaunch, Spec, TracedModel, Useful, int32s, query_offsets

HEAD_DIM = 128
KEY_BYTES = HEAD_DIM + 4
QUERY_BYTES = 2 * HEAD_DIM + 4
PORTABLE_THREADS = 128
SLICE_SCORES = 16384
# The fullest of 32 banks, when a warp counts into bins at random with a third of its lanes.
COUNTING_WAVEFRONTS = 2
# In a tree: to release a node's candidates, to count its arrival, and to read their positions.
JOIN_TRIPS = 3


def check(spec: Spec) -> None:
    if 4 * spec["topk"] > SLICE_SCORES:
        raise EstimateError(f"the model of dsa_index does not cover a topk above {SLICE_SCORES // 4}")


def visible_in(call: Call, launch: PlannedLaunch) -> list[range]:
    """For each sequence, how many positions each of its tokens in the launch's piece sees."""
    begin, end = launch.division["piece_begin"], launch.division["piece_end"]
    seen = []
    for q, kv in call.batch:
        seen.append(range(kv - q + 1, kv + 1)[max(begin, 0) : max(end, 0)])
        begin, end = begin - q, end - q
    return seen


def scored(seen: range, topk: int) -> range:
    return range(max(seen.start, topk + 1), seen.stop)


def metadata(call: Call) -> dict[str, bytes]:
    lengths = int32s(kv for _, kv in call.batch)
    return {"cu_seqlens_q": query_offsets(call.batch), "seq_lens": lengths, "block_table": block_table(call)}


@dataclass(frozen=True)
class ScoreLaunch:
    call: Call
    planned: PlannedLaunch

    def dram_bytes(self, call: Call, l2_bytes: int) -> dict[str, float]:
        """Tiles of tokens do not read their keys in step, so each finds only what L2 has kept."""
        total = 0.0
        for seen in visible_in(call, self.planned):
            if rows := scored(seen, call.spec["topk"]):
                size, tiles = rows[-1] * KEY_BYTES, ceil_div(len(rows), self.planned.kernel.config["kTileTokens"])
                total += size + (tiles - 1) * max(size - l2_bytes, 0)
        return {"index_cache": total}

    def estimate(self, card: Card, fit: Fit) -> LaunchEstimate:
        model = TracedModel(metadata, self.dram_bytes, useful)
        return trace_call(self.call._replace(launches=[self.planned]), model, card, fit)[0]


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
        return cost_of([code.instructions[index] for index in indices], card, warps)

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
    for planned in call.launches:
        if planned.kernel.name == "dsa_score":
            yield ScoreLaunch(call, planned)
        else:
            seen = [visible for sequence in visible_in(call, planned) for visible in sequence]
            yield SelectLaunch(planned.kernel, planned.blocks, call.spec["topk"], planned.division["row_blocks"], seen)


def useful(call: Call) -> Useful:
    heads, topk = call.spec["num_heads"], call.spec["topk"]
    rows = [scored(range(kv - q + 1, kv + 1), topk) for q, kv in call.batch]
    read = sum(seen[-1] * KEY_BYTES + len(seen) * heads * QUERY_BYTES for seen in rows if seen)
    # The roofline counts 16-bit flops, each of which takes as long as two of Hopper's in fp8.
    in_fp8 = any(each.kernel.name == "dsa_score" and each.kernel.threads > PORTABLE_THREADS for each in call.launches)
    return Useful(
        sum(map(sum, rows)) * heads * HEAD_DIM * (1 if in_fp8 else 2), read + 4 * topk * sum(q for q, _ in call.batch)
    )


MODEL = Model(check, lambda call: list(launches(call)), useful)
