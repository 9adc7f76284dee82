"""Draws a sweep. It needs Matplotlib."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt

from estimator.cards import Card
from estimator.sweep import Point

COLOURS = {"chunk": "#1f6fb2", "decode": "#e08a1e", "draft": "#3a9a5c", "mixed": "#8a4fb0"}
MARKERS = {"bf16": "o", "fp8": "x"}
RATIOS = (1, 1.5, 2, 3, 5, 10)
COLUMNS = 3
# Any launch takes many times as long as a roofline under this.
LEAST_US = 1


def draw(points: Sequence[Point], card: Card, file: Path) -> None:
    models = list(dict.fromkeys(point.series.model for point in points))
    columns = min(len(models), COLUMNS)
    rows = -(-len(models) // columns)
    plt.rcParams.update({"font.size": 9})
    figure, panels = plt.subplots(
        rows,
        columns,
        figsize=(10, 0.6 + 2.3 * rows),
        sharex=True,
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for axes, model in zip(panels.flat, models, strict=False):
        for kind, colour in COLOURS.items():
            for kv_dtype, marker in MARKERS.items():
                own = [each.estimate for each in points if (each.series[:2], each.kind) == ((model, kv_dtype), kind)]
                pairs = [(max(each.tensor_us, each.dram_us), each.over_roofline) for each in own]
                style = {"s": 9, "marker": marker, "color": colour, "linewidths": 0.7, "alpha": 0.7}
                if pairs:
                    axes.scatter(*zip(*pairs, strict=True), label=f"{kind}, {kv_dtype}", **style)
        axes.set(xscale="log", yscale="log", xlim=(LEAST_US, 3e4), ylim=(0.95, 15))
        axes.set_yticks(RATIOS, [f"{ratio}x" for ratio in RATIOS])
        axes.minorticks_off()
        axes.tick_params(labelbottom=True)
        axes.grid(axis="y", color="#dddddd")
        axes.set_axisbelow(True)
        axes.set_title(model, loc="left", fontweight="bold", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in panels.flat[len(models) :]:
        axes.set_visible(False)
    panels[0, 0].legend(ncols=2, fontsize=7, frameon=False, columnspacing=0.5, handletextpad=0)
    figure.supxlabel(
        f"The roofline of an {card.name}, in us. These are estimates, and nothing was measured.", fontsize=9
    )
    figure.supylabel("Estimated time over the roofline", fontsize=9)
    figure.savefig(file, dpi=100)
