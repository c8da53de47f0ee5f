"""`inspect` for several datasets: their figures side by side, and the states that each visits."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import UsageError
from rlrec.base.types import PathLike, Progress
from rlrec.base.wording import listed, number, score_cells, size
from rlrec.commands.inspect import charts
from rlrec.commands.inspect.difference import (
    Compared,
    compare_two,
    gap_rows,
    method_text,
    pair_rows,
)
from rlrec.commands.inspect.page import (
    Markup,
    check_page,
    document,
    note,
    section,
    swatch,
    table,
    tag,
)
from rlrec.commands.inspect.summary import column_statistics, histogram, summarise
from rlrec.commands.results import Comparison, DatasetSummary
from rlrec.datasets.contents import Contents
from rlrec.datasets.dimensions import Dimensions, measure
from rlrec.datasets.manifest import recipe_of_source
from rlrec.datasets.outcomes import episodes_in_statistics
from rlrec.datasets.privacy import published_summary
from rlrec.datasets.view import View
from rlrec.values.columns import OBSERVATIONS, RETURNS, UNFINISHED, paths_under
from rlrec.writing.output import Output

SAMPLED_STEPS = 2000
CELLS = 20
"""The number of grid cells along each of the two principal components."""
_MAX_FEATURES = 256

MAX_DATASETS = len(charts.SOURCE_COLOURS)


class Coverage(NamedTuple):
    """Where the observations of several datasets lie, on their first two principal components."""

    paths: list[str]
    """The observation columns that were used."""
    points: list[np.ndarray]
    """For each dataset, the coordinates of an equally large sample of its steps."""
    explained: float
    """The share of the variance that the two components hold."""
    shares: list[float]
    """For each dataset, its share of the grid cells that any of the datasets visits."""


def coverage_of(views: Sequence[View]) -> Coverage | None:
    """Compares the states that datasets visit. Returns None if they share no numeric column."""
    shapes = [
        {
            path: kind.shape
            for path in paths_under(view.schema, OBSERVATIONS)
            if (kind := view.schema[path]).numpy_dtype.kind in "biuf" and kind.row_bytes
        }
        for view in views
    ]
    shared = {p: s for p, s in shapes[0].items() if all(each.get(p) == s for each in shapes)}
    states = [path for path, shape in shared.items() if Dimensions(path, shape).over == "dimension"]
    if not (paths := states or list(shared)):
        return None
    count = min(SAMPLED_STEPS, *(view.steps for view in views))
    features = np.concatenate([_sample_features(view, paths, count) for view in views])
    features = np.where(np.abs(features) < 1e100, features, 0)
    features -= features.mean(axis=0)
    deviations = features.std(axis=0)
    features /= np.where(deviations > 1e-12, deviations, 1)
    variances, axes = np.linalg.eigh(features.T @ features)
    points = np.zeros((len(features), 2))
    points[:, : len(axes)] = features @ axes[:, ::-1][:, :2]  # eigh puts the largest last
    places = (points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-6)
    cells = np.minimum(places * CELLS, CELLS - 1).astype(int) @ [CELLS, 1]
    shares = [len(set(own)) / len(set(cells)) for own in np.split(cells, len(views))]
    explained = variances[-2:].sum() / variances.sum() if variances.any() else 1
    return Coverage(paths, np.split(points, len(views)), float(explained), shares)


def _sample_features(view: View, paths: list[str], count: int) -> np.ndarray:
    """Returns a row of numbers for each of `count` random steps.

    A large observation, such as an image, contributes only a fixed sample of its values.
    """
    rng = np.random.default_rng(0)
    rows = np.sort(rng.choice(view.steps, count, replace=False, shuffle=False))
    episodes = view.episodes_at(rows)
    picked = view.select(episodes)
    origins = picked.origins + rows - view.offsets[episodes]
    single_steps = replace(picked, origins=origins, lengths=np.ones(count, np.int64))
    columns = {}
    for path in paths:
        size = math.prod(view.schema[path].shape)
        kept_values = min(size, max(1, _MAX_FEATURES // len(paths)))
        columns[path] = np.random.default_rng(0).choice(size, kept_values, replace=False)
    blocks = []
    for _, block in single_steps.step_blocks(paths):
        flat = {path: each.values.reshape(len(each.values), -1) for path, each in block.items()}
        blocks.append(np.hstack([flat[path][:, columns[path]] for path in flat], dtype=float))
    return np.concatenate(blocks)


def side_by_side(comparison: Comparison) -> list[list[str]]:
    """Returns the rows of a comparison's table: a label, and then a cell for each dataset.

    A row that is empty for every dataset is left out.
    """
    columns = [dict(_facts(each)) for each in comparison["datasets"]]
    for column, share in zip(columns, comparison["coverage"] or ()):
        column["coverage of states"] = f"{share:.0%}"
    rows = ([name, *(each.get(name, "-") for each in columns)] for name in max(columns, key=len))
    return [row for row in rows if set(row[1:]) != {"-"}]


def _facts(summary: DatasetSummary) -> Iterator[tuple[str, str]]:
    """Yields the label and the text of each cell in one dataset's column of a comparison."""
    sources, returns = summary["sources"], summary["returns"]
    yield "environment", listed(dict.fromkeys(recipe_of_source(s).env or "-" for s in sources), 1)
    yield "policy", listed(dict.fromkeys(str(source["policy"]["name"]) for source in sources), 1)
    yield "episodes", f"{summary['episodes']:,}{'' if summary['complete'] else ', incomplete'}"
    yield "steps", f"{summary['steps']:,}"
    yield "size", size(summary["bytes"])
    yield "digest", (summary["digest"] or "-")[:12]
    yield from ((name, text or "-") for name, text in score_cells(summary).items())
    for name in ("std", "min", "max"):
        yield f"{name} return", number(returns.get(name))
    yield "mean length", number(summary["lengths"]["mean"])
    yield "D4RL score", f"{summary['d4rl']['score']:.1f}" if summary["d4rl"] else "-"


def compare(
    datasets: Sequence[Contents],
    stats: bool,
    html: PathLike | None,
    overwrite: bool,
    progress: Progress,
) -> Comparison:
    """Returns the comparison of several datasets, and writes it to `html` if that is given."""
    if len(datasets) > MAX_DATASETS:
        raise UsageError(f"inspect compares up to {MAX_DATASETS} datasets. Give fewer.")
    if html is not None:
        check_page(html)
    with contextlib.ExitStack() as stack:
        for each in datasets:
            stack.callback(each.view.release)
        places = [place for each in datasets for place in each.places]
        output = None if html is None else stack.enter_context(Output(html, overwrite, places))
        returns, lengths = zip(*map(_returns_and_lengths, datasets))
        coverage = coverage_of([each.view for each in datasets])
        compared = [compare_two(datasets[0], each) for each in datasets[1:]]
        comparison = Comparison(
            kind="comparison",
            datasets=list(map(summarise, datasets)),
            histograms=[histogram(each, np.concatenate(returns)) for each in returns],
            coverage=coverage.shares if coverage else None,
            differences=[each.difference for each in compared],
        )
        if stats:
            for contents, summary in zip(datasets, comparison["datasets"]):
                measured = measure(contents.view, progress, for_quantiles=True).items()
                summary["stats"] = {path: column_statistics(each) for path, each in measured}
        if output:
            chart = charts.overlaid(returns, lengths)
            page = _comparison_page(comparison, chart, coverage, compared)
            output.building.write(page, output.scratch)
            output.publish()
            comparison["html"] = {"path": str(output.name), "warnings": []}
        return comparison


def _returns_and_lengths(contents: Contents) -> tuple[np.ndarray, np.ndarray]:
    """Returns the returns and the lengths of the finished episodes. Vector returns are summed."""
    view = contents.view
    is_finished = episodes_in_statistics(view.column(UNFINISHED).values)
    returns = view.column(RETURNS).values[is_finished]
    return returns.reshape(len(returns), -1).sum(axis=1), view.lengths[is_finished]


def _difference_parts(compared: Compared, index: int, paths: list[str]) -> Iterator[Markup]:
    """Yields the tables and the chart of how dataset `index` differs from the first."""
    difference = compared.difference | {"first": paths[0], "second": paths[index]}
    if reason := difference["why_unpaired"]:  # it can name either dataset by its private path
        reason = reason.replace(compared.difference["first"], paths[0])
        difference["why_unpaired"] = reason.replace(compared.difference["second"], paths[index])
    yield tag("h3", method_text(difference))
    head, *rows = gap_rows(difference)
    yield table(head, rows, texts=2)
    if difference["paired"] and (gap := difference["returns"]):
        chart = charts.paired(*compared.returns, gap["interval"], index)
        yield tag("img", src=chart, alt="The returns of each pair of episodes", class_="chart")
        yield note(
            f"Each point is a start, and those above the line went better in {paths[index]}. In "
            "the histogram, the line is the mean difference and the band is its 95% interval."
        )
    if difference["most_different"]:
        head, *rows = pair_rows(difference)
        yield table(head, rows)


def _comparison_page(
    comparison: Comparison, chart: str, coverage: Coverage | None, compared: list[Compared]
) -> bytes:
    comparison = comparison | {"datasets": list(map(published_summary, comparison["datasets"]))}
    paths = [each["path"] for each in comparison["datasets"]]
    head: list[str] = ["", *(tag("span", swatch(index), path) for index, path in enumerate(paths))]
    legend = tag("p", *(tag("span", each, class_="key") for each in head[1:]), class_="note")
    parts: list[Markup] = [note("The datasets share no observations that are numbers.")]
    if coverage:
        parts = [
            tag("img", src=charts.scatter(coverage.points), alt="States", class_="chart"),
            legend,
            note(
                f"{len(coverage.points[0]):,} steps of each dataset, on the first two principal "
                f"components of {listed(coverage.paths)}, which hold {coverage.explained:.0%} of "
                f"the variance. Coverage counts the cells of a {CELLS} by {CELLS} grid."
            ),
        ]
    differences = [
        part for at, each in enumerate(compared, 1) for part in _difference_parts(each, at, paths)
    ]
    return document(
        listed(paths),
        tag("h1", f"{len(paths)} datasets"),
        *section("Side by side", table(head, side_by_side(comparison))),
        *section("Differences", *differences),
        *section(
            "Returns and lengths",
            tag("img", src=chart, alt="Histograms of returns and lengths", class_="chart"),
            legend,
        ),
        *section("Coverage of states", *parts),
    )
