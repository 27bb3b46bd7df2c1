"""The chart of `python -m benches.kernels --chart FILE`: our speed-ups beside their targets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullLocator

INK, FAINT, GRID = "#1f2328", "#59636e", "#e3e6ea"
FASTER, SLOWER = "#4c94e0", "#e8762c"  # a pair that colour-blind readers can tell apart
PANELS = "Over the fastest shipped peer", "Over the fastest compiled peer"
TARGET: dict[str, Any] = {"marker": "|", "markersize": 11, "markeredgewidth": 2, "color": INK, "ls": ""}
STYLE: Any = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "text.color": INK,
    "xtick.color": FAINT,
    "ytick.color": INK,
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "ppo_core",  # or else the ids are random
}


class Bar(NamedTuple):
    """Our speed-up over one peer, and the speed-ups over it at which the row's targets are met."""

    ratio: float
    label: str
    targets: Sequence[float]


class Workload(NamedTuple):
    title: str
    shipped: Bar | None
    compiled: Bar | None


def save(workloads: Sequence[Workload], caption: str, path: Path) -> None:
    """Write the chart as an SVG. It has a white background of its own, so it reads on a dark page too."""
    with matplotlib.rc_context(STYLE):
        draw(workloads, caption).savefig(path, format="svg", metadata={"Date": None, "Creator": None})


def draw(workloads: Sequence[Workload], caption: str) -> Figure:
    titles, *columns = zip(*workloads, strict=True)
    figure = Figure(figsize=(10, 1.3 + 0.25 * len(titles)), facecolor="white", layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    for axes, heading, bars in zip(panels, PANELS, columns, strict=True):
        _panel(axes, heading, bars)
    panels[0].set_yticks(range(len(titles)), titles)
    panels[0].set_ylim(len(titles) - 0.5, -0.5)
    key = {
        "ppo_core is faster": Patch(color=FASTER),
        "ppo_core is slower": Patch(color=SLOWER),
        "target": Line2D([], [], **TARGET),
    }
    figure.legend(key.values(), key, loc="outside upper right", ncols=3, frameon=False, borderpad=0)
    figure.supxlabel(caption, x=0.01, ha="left", fontsize=8, color=FAINT)
    return figure


def _span(bars: Sequence[Bar | None]) -> tuple[float, float]:
    """An axis that holds every bar and target, and reaches to both sides of 1."""
    values = [value for bar in bars if bar for value in (bar.ratio, *bar.targets)]
    return min([0.5, *values]) / 1.2, max([2, *values]) * 1.2


def _panel(axes: Axes, heading: str, bars: Sequence[Bar | None]) -> None:
    span = _span(bars)
    axes.set_title(heading, loc="left", fontsize=9, fontweight="bold")
    axes.set(xscale="log", xlim=span, axisbelow=True)
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if span[1] / span[0] > 100 else (1, 2, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.grid(axis="x", color=GRID)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    axes.axvline(1, color=FAINT, linewidth=1)
    for y, bar in enumerate(bars):
        if y % 2 == 0:
            axes.axhspan(y - 0.5, y + 0.5, color="#f6f8fa", linewidth=0, zorder=0)
        if bar:
            axes.barh(y, bar.ratio - 1, 0.55, left=1, color=FASTER if bar.ratio >= 1 else SLOWER)
            axes.plot(bar.targets, [y] * len(bar.targets), **TARGET)
            colour = INK if bar.ratio >= 1 else "#bc4c00"
            axes.text(1.02, y, bar.label, va="center", color=colour, transform=axes.get_yaxis_transform())
