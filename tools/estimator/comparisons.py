"""KDA and MLA beside other projects' kernels, at the shapes for which those projects publish figures."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from estimator.bounds import Estimate
from estimator.cards import Card, Fit
from estimator.layers import LAYERS
from estimator.peer_fla import ChunkKda
from estimator.program import Operator, estimate_call
from estimator.report import table

# The peers have no convolution and no output norm. fla is given its log decays, in fp32.
DELTA_RULE_ALONE = {"conv_width": None, "output_norm": None, "norm_eps": None}
AS_FLA = DELTA_RULE_ALONE | {"gate": "given"}


class Comparison(NamedTuple):
    layer: str
    kv_dtype: str
    fields: Mapping[str, Any]
    shape: str
    peer: str
    published_us: float | None = None
    published_tflops: float | None = None


# FlashMLA's figures are of an H800, and are the best over its shapes, except that of the sparse decode.
COMPARISONS = (
    Comparison("kimi-linear-kda-tp2", "bf16", AS_FLA, "batch=8,q=2k", "fla", published_us=1372),
    Comparison("kimi-linear-kda-tp2", "bf16", AS_FLA, "q=8k", "fla", published_us=933),
    Comparison("gdn-4-16", "bf16", DELTA_RULE_ALONE, "batch=8,q=1k", "FlashInfer", published_us=58),
    Comparison("deepseek-v3-mla", "bf16", {}, "batch=128,q=2,kv=8k", "FlashMLA", published_tflops=660),
    Comparison("deepseek-v3.2-mla", "bf16", {}, "q=4k,kv=8k", "FlashMLA", published_tflops=640),
    Comparison("deepseek-v3.2-mla", "fp8", {}, "batch=128,q=2,kv=32k", "FlashMLA", published_tflops=410),
)


class Outcome(NamedTuple):
    comparison: Comparison
    estimate: Estimate
    tflops: float
    peer_estimated_us: float | None

    @property
    def published_us(self) -> float:
        own = self.comparison
        return own.published_us or self.estimate.estimated_us * self.tflops / (own.published_tflops or self.tflops)

    def json(self) -> dict[str, Any]:
        figures = {"estimated_tflops": self.tflops, "peer_estimated_us": self.peer_estimated_us}
        return self.comparison._asdict() | {"published_us": self.published_us} | figures | self.estimate.json()


def compare(program: Path, card: Card, layers: Sequence[str], *, with_peer: bool) -> Iterator[Outcome]:
    fit = Fit.stored()
    for each in COMPARISONS:
        if each.layer not in layers:
            continue
        with Operator(program, LAYERS[each.layer].spec_text(each.kv_dtype, **each.fields), card) as operator:
            (call,) = operator.calls([each.shape])
            estimate = estimate_call(call, card, fit)
        peer_us = None
        if with_peer and each.peer == "fla":
            with tempfile.TemporaryDirectory() as folder:
                peer_us = ChunkKda(Path(folder), len(call.batch), call.batch[0].q).estimated_us(card, fit)
        peak_tflops = card.tensor_flops * card.sms * card.megahertz / 1e6
        yield Outcome(each, estimate, peak_tflops * estimate.tensor_us / estimate.estimated_us, peer_us)


def text_of(outcomes: Sequence[Outcome]) -> str:
    def beside(peer_us: float | None, own_us: float) -> str:
        return f"{peer_us:,.0f} us ({peer_us / own_us:.2f}x)" if peer_us else ""

    rows = [["Beside peers", "shape", "bound", "peer", "estimated us", "TFLOP/s", "its published", "its estimate"]]
    for outcome in outcomes:
        each, time = outcome.comparison, outcome.estimate.estimated_us
        rate = each.published_tflops and f"{each.published_tflops} TFLOP/s ({outcome.published_us / time:.2f}x)"
        names = f"{each.layer}, {each.kv_dtype}", each.shape, outcome.estimate.bound, each.peer
        peer = rate or beside(each.published_us, time), beside(outcome.peer_estimated_us, time)
        rows.append([*names, f"{time:,.1f}", f"{outcome.tflops:.0f}" if rate else "", *peer])
    return f"{table(rows, 4)}\nA ratio above 1 is in kernelgen's favour."
