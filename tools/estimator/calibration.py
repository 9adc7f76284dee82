"""Fits the constants to other projects' published speeds on an H100, from those projects' own machine code."""

import functools
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from estimator import peers
from estimator.cards import CALIBRATED, CARDS, Fit
from estimator.peer_fla import ChunkKda
from estimator.report import table
from estimator.schedules import Heads
from estimator.work import Lengths

MODEL_WIDTH = 2048  # heads times their size, in the figures of attention
LOCKED_MEGAHERTZ = 1500
FIRST_STEP, LAST_STEP = 0.16, 0.01


class Figure(NamedTuple):
    name: str
    peer: Callable[..., Any]  # the kernel that stands for the published one
    head_dim: int
    causal: bool
    batch: int
    length: int
    published_us: float
    megahertz: float | None = None  # if the clock was locked
    traced: bool = False

    def __str__(self) -> str:
        mask, clock = "causal" if self.causal else "full", f", {self.megahertz} MHz" if self.megahertz else ""
        return f"{self.name}, head {self.head_dim}, {mask}, {self.batch} x {self.length}{clock}"


def from_paper(name: str, peer: Callable[..., peers.Peer], head_dim: int, tflops: dict[int, int]) -> Iterator[Figure]:
    """The forward charts of FlashAttention-3 (Shah et al., 2024): causal, with 16K tokens in all."""
    for length, rate in tflops.items():
        batch = 16384 // length
        yield Figure(name, peer, head_dim, True, batch, length, 2 * batch * length**2 * MODEL_WIDTH / rate / 1e6)


def from_profiler(head_dim: int, causal: bool, microseconds: Sequence[float]) -> Iterator[Figure]:
    """FlashAttention-3 under Nsight Compute, with 32K tokens in all, from FlashGPU-Sim's page on its SASS frontend."""
    for length, time in zip((512, 1024, 2048, 4096, 8192), microseconds, strict=True):
        figure = Figure("FlashAttention-3", peers.flash_attention, head_dim, causal, 32768 // length, length, time)
        yield figure._replace(megahertz=LOCKED_MEGAHERTZ)


FIGURES = (
    *from_paper("FlashAttention-2", peers.flashinfer, 128, {1024: 260, 4096: 319, 16384: 335}),
    *from_paper("Triton", peers.triton, 128, {1024: 273, 4096: 353, 16384: 378}),
    *from_paper("FlashAttention-3", peers.flash_attention, 128, {1024: 423, 4096: 579, 16384: 616}),
    *from_paper("FlashAttention-3", peers.flash_attention, 64, {16384: 473}),
    *from_paper("FlashAttention-3", peers.flash_attention, 256, {16384: 642}),
    *from_profiler(128, True, (244, 305, 470, 841, 1590)),
    *from_profiler(128, False, (268, 458, 843, 1610, 3110)),
)
FITTED, HELD_OUT = FIGURES[0::2], FIGURES[1::2]
# These test the weakest case, and played no part in the fit or in the form of the model.
FURTHER = (
    *from_profiler(64, True, (336, 515, 734, 1300, 2330)),
    *from_profiler(64, False, (466, 804, 1240, 2350, 4380)),
)
# These check the tracer, which takes the same constants. fla's are of 16 heads, from pull request 1017 of
# NVIDIA/cudnn-frontend.
TRACED = (
    *(each._replace(traced=True) for each in FIGURES if each.peer is peers.triton),
    Figure("fla's chunk_kda", ChunkKda, 128, True, 8, 2048, 1372, traced=True),
    Figure("fla's chunk_kda", ChunkKda, 128, True, 1, 8192, 933, traced=True),
)
GROUPS = {"fitted": FITTED, "held_out": HELD_OUT, "further": FURTHER, "traced": TRACED}


class Calibration:
    def __init__(self, folder: Path) -> None:
        self.peer = functools.cache(lambda make, *arguments: make(folder, *arguments))

    def estimated_us(self, figure: Figure, fit: Fit) -> float:
        card, size = CARDS[CALIBRATED], figure.head_dim
        if figure.megahertz:
            card, fit = replace(card, megahertz=figure.megahertz), fit._replace(throttle=0)
        if figure.peer is ChunkKda:
            layer: ChunkKda = self.peer(ChunkKda, figure.batch, figure.length)
            return layer.estimated_us(card, fit)
        peer: peers.Peer = self.peer(figure.peer, Heads(MODEL_WIDTH // size, 1, size, size, 4 * size, figure.causal))
        if figure.traced:
            return peers.trace_triton_attention(peer, figure.batch, figure.length, card, fit).estimated_us
        return peer.estimate([Lengths(figure.length, figure.length)] * figure.batch, card, fit).estimated_us

    def fit(self) -> Fit:
        """Least squares of the logarithms, by a pattern search."""

        @functools.cache
        def misfit(fit: Fit) -> float:
            return sum(math.log(self.estimated_us(each, fit) / each.published_us) ** 2 for each in FITTED)

        best, step = Fit(1, 0), FIRST_STEP
        while step >= LAST_STEP:
            around = product(*((value, round(value - step, 2), round(value + step, 2)) for value in best))
            better = min((Fit(*values) for values in around if min(values) >= 0), key=misfit)
            best, step = better, step / 2 if better == best else step
        return best

    def errors(self, figures: Sequence[Figure], fit: Fit) -> dict[str, Any]:
        times = [(each, self.estimated_us(each, fit)) for each in figures]
        rows: list[dict[str, Any]] = [
            {"figure": str(each), "published_us": each.published_us, "estimated_us": time} for each, time in times
        ]
        errors = [abs(time / each.published_us - 1) for each, time in times]
        return {"mean_error": statistics.mean(errors), "worst_error": max(errors), "figures": rows}


def calibrate() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        calibration = Calibration(Path(folder))
        fit = calibration.fit()
        groups = {name: calibration.errors(figures, fit) for name, figures in GROUPS.items()}
    versions = {
        package: peers.version_of(package) for package in ("fla-core", "flash-attn-4", "flashinfer-python", "triton")
    }
    return {"estimated": True, "versions": versions, "fit": fit._asdict(), "stored": Fit.stored()._asdict()} | groups


def text_of(result: dict[str, Any]) -> str:
    def listed(name: str) -> str:
        return ", ".join(f"{key} {value}" for key, value in result[name].items())

    parts = [f"Kernels of {listed('versions')}\nFitted: {listed('fit')}\nStored: {listed('stored')}"]
    for name in GROUPS:
        group, rows = result[name], [[name.replace("_", " ").capitalize(), "published us", "estimated us", "error"]]
        for each in group["figures"]:
            published, estimated = each["published_us"], each["estimated_us"]
            rows.append([each["figure"], f"{published:,.0f}", f"{estimated:,.0f}", f"{estimated / published - 1:+.0%}"])
        parts.append(f"{table(rows, 1)}\nMean error {group['mean_error']:.1%}, worst {group['worst_error']:.1%}")
    return "\n\n".join(parts)
