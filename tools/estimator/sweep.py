"""Estimates many serving shapes, and finds those at which the kernels lose."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from estimator import peers
from estimator.bounds import Estimate
from estimator.cards import Card, Fit
from estimator.layers import ATTENTION, LAYERS, SMALL_ATTENTION, K
from estimator.ops.attention import heads_of
from estimator.program import Operator, estimate_call
from estimator.report import heading, table
from estimator.work import Call, Lengths

# An engine that gives no hints has a page table for its longest sequence.
TABLE_KEYS = 136 * K

MOST_OF_LARGER = 1.25
MOST_OF_PEER = 1.1
MOST_OF_DRAM = 1.15
LEAST_DRAM_US = 50
CLIFF, PEER, DRAM = "cliff", "peer", "dram"
RULES = {
    CLIFF: f"No shape takes over {MOST_OF_LARGER}x a larger one's time",
    PEER: f"Compute-bound shapes of attention are within {MOST_OF_PEER}x of flash-attn-4",
    DRAM: f"Memory-bound shapes of over {LEAST_DRAM_US} us are within {MOST_OF_DRAM}x of DRAM's bound",
}


class Series(NamedTuple):
    model: str
    kv_dtype: str
    hints: bool

    def __str__(self) -> str:
        return f"{self.model}, {self.kv_dtype}, {'hints' if self.hints else 'no hints'}"


class Point(NamedTuple):
    series: Series
    kind: str
    batch: Sequence[Lengths]  # the longest queries first
    estimate: Estimate
    peer_us: float | None = None


class Miss(NamedTuple):
    rule: str
    point: Point
    ratio: float
    against: str


class PeerTimes:
    """flash-attn-4's estimates. Its cache is always of 16 bits."""

    def __init__(self, folder: Path, card: Card, fit: Fit) -> None:
        self.folder, self.card, self.fit = folder, card, fit
        self.peers: dict[str, peers.Peer] = {}
        self.times: dict[tuple[str, str], float] = {}

    def of(self, model: str, call: Call) -> float:
        if model not in self.peers:
            heads, softcap = heads_of({**call.spec, "kv_dtype": "bf16"}), call.spec.get("softcap")
            self.peers[model] = peers.flash_attention(self.folder, heads, softcap=softcap, sinks=call.spec["sinks"])
        if (model, call.shape) not in self.times:
            self.times[model, call.shape] = self.peers[model].estimate(call.batch, self.card, self.fit).estimated_us
        return self.times[model, call.shape]


def sweep(program: Path, card: Card, models: Sequence[str], *, small: bool, with_peer: bool) -> Iterator[Point]:
    fit = Fit.stored()
    with tempfile.TemporaryDirectory() as folder:
        peer = PeerTimes(Path(folder), card, fit)
        for model, kv_dtype in ((name, each) for name in models for each in LAYERS[name].kv_dtypes):
            layer = LAYERS[model]
            is_attention = layer.shapes is ATTENTION
            shapes = SMALL_ATTENTION if small and is_attention else layer.shapes
            kinds = {shape: kind for kind, each in shapes.items() for shape in each}
            spec = layer.spec_text(kv_dtype)
            page_size = json.loads(spec).get("page_size")
            with Operator(program, spec, card) as operator:
                hinted = operator.calls(list(kinds))
                plain = operator.calls(list(kinds), hints=False, table_pages=page_size and TABLE_KEYS // page_size)
                for call, unhinted in zip(hinted, plain, strict=True):
                    estimate = estimate_call(call, card, fit)
                    has_peer = with_peer and is_attention and estimate.tensor_us > estimate.dram_us
                    peer_us = peer.of(model, call) if has_peer else None
                    rest = kinds[call.shape], sorted(call.batch, reverse=True)
                    yield Point(Series(model, kv_dtype, True), *rest, estimate, peer_us)
                    if not is_planned_alike(unhinted, call):
                        estimate = estimate_call(unhinted, card, fit)
                    yield Point(Series(model, kv_dtype, False), *rest, estimate, peer_us)


def is_planned_alike(one: Call, other: Call) -> bool:
    """A wider page table changes the arguments, which matters only if it changes the launches or the workspace too."""

    def plan(call: Call) -> object:
        is_paged = "block_table" in call.tensors
        return call.workspace_bytes, [each._replace(argument={}) if is_paged else each for each in call.launches]

    return plan(one) == plan(other)


def holds(larger: Sequence[Lengths], smaller: Sequence[Lengths]) -> bool:
    """Whether each sequence of one batch has its own in the other, with as many queries and keys at least."""
    pairs = zip(larger, smaller, strict=False)
    return len(larger) >= len(smaller) and all(big.q >= small.q and big.kv >= small.kv for big, small in pairs)


def misses(points: Sequence[Point]) -> list[Miss]:
    found = []
    by_series: dict[Series, list[Point]] = defaultdict(list)
    for point in sorted(points, key=lambda each: each.estimate.estimated_us):
        estimate, time = point.estimate, point.estimate.estimated_us
        for quicker in by_series[point.series]:
            if (ratio := time / quicker.estimate.estimated_us) > MOST_OF_LARGER and holds(quicker.batch, point.batch):
                found.append(Miss(CLIFF, point, ratio, quicker.estimate.shape))
                break
        by_series[point.series].append(point)
        if point.peer_us and time > MOST_OF_PEER * point.peer_us:
            found.append(Miss(PEER, point, time / point.peer_us, f"{point.peer_us:,.1f} us"))
        if estimate.tensor_us <= estimate.dram_us and time > max(LEAST_DRAM_US, MOST_OF_DRAM * estimate.dram_us):
            found.append(Miss(DRAM, point, time / estimate.dram_us, f"{estimate.dram_us:,.1f} us"))
    return sorted(found, key=lambda miss: -miss.ratio)


def judged(points: Sequence[Point]) -> dict[str, int]:
    """How many shapes each rule applies to."""
    estimates = [point.estimate for point in points]
    return {
        CLIFF: len(points),
        PEER: sum(point.peer_us is not None for point in points),
        DRAM: sum(each.tensor_us <= each.dram_us and each.estimated_us > LEAST_DRAM_US for each in estimates),
    }


def text_of(card: Card, points: Sequence[Point], found: Sequence[Miss], most_listed: int | None) -> str:
    ratios: dict[Series, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for point in points:
        ratios[point.series][point.kind].append(point.estimate.over_roofline or 0)
    kinds = list(dict.fromkeys(point.kind for point in points))
    rows = [["Estimate over the roofline: the median", *kinds]]
    for name, row in ratios.items():
        rows.append([str(name), *(f"{statistics.median(row[kind]):.2f}" if row[kind] else "" for kind in kinds)])
    parts = [heading(card), table(rows, 1)]
    for rule, count in judged(points).items():
        own = [miss for miss in found if miss.rule == rule]
        rows = [["series", "shape", "bound", "against", "estimated us", "ratio"]]
        for _, point, ratio, against in own[:most_listed]:
            each = point.estimate
            rows.append(
                [str(point.series), each.shape, each.bound, against, f"{each.estimated_us:,.1f}", f"{ratio:.2f}"]
            )
        lines = [f"{RULES[rule]}: {len(own)} of {count:,} miss" if count else f"{RULES[rule]}: not checked"]
        lines += [table(rows, 4)] * bool(own) + [f"and {len(own) - len(rows) + 1} more"] * (len(own) >= len(rows))
        parts.append("\n".join(lines))
    return "\n\n".join(parts)


def json_of(points: Sequence[Point], found: Sequence[Miss]) -> dict[str, Any]:
    def named(point: Point) -> dict[str, Any]:
        return point.series._asdict() | {"kind": point.kind, "shape": point.estimate.shape}

    return {
        "results": [named(point) | {"peer_estimated_us": point.peer_us} | point.estimate.json() for point in points],
        "misses": [
            named(miss.point) | {"rule": miss.rule, "ratio": miss.ratio, "against": miss.against} for miss in found
        ],
    }
