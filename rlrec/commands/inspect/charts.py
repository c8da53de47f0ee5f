"""A report's pictures, as data URIs. They show only numbers, never a dataset's own text."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rlrec.base.optional import require
from rlrec.commands.inspect.distributions import BINS, Distribution

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SOURCE_COLOURS = (
    "#2f6fb3", "#e08a2e", "#3a9a5c", "#c8453f", "#8463b8", "#8a6248", "#d571b0", "#8b939c",
)  # fmt: skip
"""A colour for each source or dataset. All further sources share the last colour."""
MAX_DRAWN_DIMENSIONS = 512
_PER_ROW = 6
_WIDTH_INCHES = 10.4
_INK, _FAINT = "#39424c", "#d5dae0"
_EPISODE_BINS = 40


def new_figure(height_inches: float, layout: str | None = "constrained") -> Figure:
    """Returns an empty figure as wide as the report, or raises if matplotlib is not installed."""
    figures = require("matplotlib.figure", "--html", "matplotlib")
    figure: Figure = figures.Figure((_WIDTH_INCHES, height_inches), layout=layout)
    return figure


def by_source(returns: np.ndarray, lengths: np.ndarray, sources: np.ndarray) -> str:
    """Draws histograms of returns and lengths, stacked by source (environment and policy)."""
    figure = new_figure(2.9)
    groups = np.minimum(sources, len(SOURCE_COLOURS) - 1)
    name = "return" if returns.ndim == 1 else "return, summed over its components"
    totals = returns.reshape(len(returns), -1).sum(axis=1)
    for axes, values, label in zip(figure.subplots(1, 2), (totals, lengths), (name, "length")):
        drawable = np.abs(values) < 1e300
        edges = _edges(values[drawable])
        below = np.zeros(len(edges) - 1)
        for group in np.unique(groups).tolist():
            counts = np.histogram(values[drawable & (groups == group)], edges)[0]
            axes.stairs(below + counts, edges, baseline=below, fill=True, fc=SOURCE_COLOURS[group])
            below = below + counts
        _label_axes(axes, label, "episodes")
        axes.locator_params(axis="y", integer=True)
    return _svg(figure)


def overlaid(returns: Sequence[np.ndarray], lengths: Sequence[np.ndarray]) -> str:
    """Draws several datasets' histograms of returns and lengths over each other.

    The bars are shares of each dataset, so that a small dataset shows beside a large one.
    """
    figure = new_figure(2.9)
    for axes, groups, label in zip(figure.subplots(1, 2), (returns, lengths), ("return", "length")):
        drawable = [values[np.abs(values) < 1e300] for values in groups]
        edges = _edges(np.concatenate(drawable))
        for values, colour in zip(drawable, SOURCE_COLOURS):
            shares = 100 * np.histogram(values, edges)[0] / max(1, len(values))
            axes.stairs(shares, edges, fill=True, fc=colour + "55", ec=colour, lw=1.2)
        _label_axes(axes, label, "% of its episodes")
    return _svg(figure)


def paired(first: np.ndarray, second: np.ndarray, interval: list[float] | None, index: int) -> str:
    """Draws two datasets' returns pair by pair, and a histogram of their differences.

    The second dataset is number `index`, and gives its colour to the pairs that it wins.
    """
    figure, colour = new_figure(3.6), SOURCE_COLOURS[index]
    drawable = np.maximum(np.abs(first), np.abs(second)) < 1e300
    first, second = first[drawable], second[drawable]
    differences, (points, bars) = second - first, figure.subplots(1, 2)
    colours = np.array([SOURCE_COLOURS[0], _INK, colour])[np.sign(differences).astype(int) + 1]
    points.scatter(first, second, 14, colours, alpha=0.7, linewidths=0, rasterized=True)
    points.axline((first[:1].sum(),) * 2, slope=1, color=_FAINT, zorder=0)
    _label_axes(points, "return in the first dataset", "return in the second")
    edges = _edges(differences)
    bars.stairs(np.histogram(differences, edges)[0], edges, fill=True, fc=colour + "99")
    if interval:
        bars.axvspan(interval[0], interval[1], color=_INK, alpha=0.15, linewidth=0)
    bars.axvline(differences.mean() if len(differences) else 0, color=_INK, linewidth=1.2)
    _label_axes(bars, "the second's return less the first's", "pairs")
    bars.locator_params(axis="y", integer=True)
    return _svg(figure)


def scatter(points: Sequence[np.ndarray]) -> str:
    """Draws each dataset's points in its colour, in a shuffled order so that none hides another."""
    figure = new_figure(5.2)
    colours = np.repeat(SOURCE_COLOURS[: len(points)], len(points[0]))
    order = np.random.default_rng(0).permutation(len(colours))
    axes, (xs, ys) = figure.subplots(), np.concatenate(points)[order].T
    axes.scatter(xs, ys, 7, colours[order], alpha=0.6, linewidths=0, rasterized=True)
    _label_axes(axes, "first principal component", "second")
    return _svg(figure)


def _label_axes(axes: Axes, across: str, up: str) -> None:
    axes.set_xlabel(across, color=_INK)
    axes.set_ylabel(up, color=_INK)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(_FAINT)
    axes.tick_params(color=_FAINT, labelcolor=_INK, labelsize=9)


def _edges(values: np.ndarray) -> np.ndarray:
    """Returns the edges of a histogram's bins. For integers, each bin spans equally many."""
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
    if high - low <= 1e-9 * max(abs(low), 1e-9):  # equal values get one narrow bar
        return low + (np.arange(_EPISODE_BINS) - _EPISODE_BINS / 2 + 0.5) * max(1, abs(low) / 100)
    if (values == values.round()).all() and high < 2**40:
        width = np.ceil((high - low + 1) / _EPISODE_BINS)
        return np.arange(low - 0.5, high + width, width)
    return np.linspace(low, high, _EPISODE_BINS + 1)


def small_multiples(distribution: Distribution) -> str:
    """Draws a small histogram for each dimension of a column.

    They all go on one matplotlib Axes, which is far quicker than an Axes for each.
    """
    from matplotlib.collections import PolyCollection

    dimensions = distribution.dimensions
    count = min(dimensions.size, MAX_DRAWN_DIMENSIONS)
    rows = math.ceil(count / _PER_ROW)
    figure = new_figure(1.05 * rows, layout=None)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, _PER_ROW), ylim=(-rows, 0))
    axes.set_axis_off()
    outlines: list[Any] = []
    style: dict[str, Any] = {"fontsize": 8, "color": _INK, "va": "top"}
    for index in range(count):
        row, column = divmod(index, _PER_ROW)
        left, right, floor = column + 0.02, column + 0.88, -row - 0.78
        counts = distribution.counts[index, : distribution.bins[index]]
        low, high = dimensions.min[index], dimensions.max[index]
        middle = (left + right) / 2
        span = (middle - 0.02, middle + 0.02) if low == high else (left, right)
        edges = np.linspace(*span, len(counts) + 1)
        gap = (edges[1] - edges[0]) / 10 if len(counts) < BINS else 0  # sets whole numbers apart
        xs = np.column_stack([edges[:-1] + gap, edges[1:] - gap]).repeat(2)
        heights = np.outer(counts / counts.max(initial=1), [0, 1, 1, 0]).ravel()
        outlines.append(np.column_stack([xs, floor + 0.56 * heights]))
        outlines.append(
            [(left, floor), (right, floor), (right, floor - 0.01), (left, floor - 0.01)]
        )
        axes.text(left, -row - 0.05, dimensions.label(index), weight="bold", **style)
        if low < high:
            axes.text(left, floor - 0.04, f"{low:.3g}", **style)
            axes.text(right, floor - 0.04, f"{high:.3g}", ha="right", **style)
        else:
            axes.text(middle, floor - 0.04, f"always {low:.3g}", ha="center", **style)
    axes.add_collection(PolyCollection(outlines, facecolors=SOURCE_COLOURS[0], linewidths=0))
    return _svg(figure)


def png(picture: np.ndarray) -> str:
    """Encodes an RGB picture as the data URI of a PNG."""
    from matplotlib.image import imsave

    content = io.BytesIO()
    imsave(content, np.ascontiguousarray(picture), format="png", metadata={"Software": None})
    return _data_uri("image/png", content)


def _svg(figure: Figure) -> str:
    """Encodes a figure as the data URI of an SVG, with the same bytes on every run."""
    import matplotlib

    content = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rlrec"}):
        figure.savefig(content, format="svg", dpi=160, transparent=True, metadata={"Date": None})
    return _data_uri("image/svg+xml", content)


def _data_uri(kind: str, content: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
