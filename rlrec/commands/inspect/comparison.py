"""`inspect` for several datasets: their facts side by side."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlrec.base.errors import UsageError
from rlrec.base.types import PathLike, Progress
from rlrec.base.wording import listed, number, size
from rlrec.commands.inspect import charts
from rlrec.commands.inspect.coverage import CELLS, Coverage, coverage_of
from rlrec.commands.inspect.markup import Markup, table, tag
from rlrec.commands.inspect.page import check_page, document, note, section, swatch
from rlrec.commands.inspect.summary import column_statistics, histogram, summarise
from rlrec.commands.results import Comparison, DatasetSummary
from rlrec.datasets.contents import Contents
from rlrec.datasets.dimensions import measure
from rlrec.datasets.outcomes import counted_episodes
from rlrec.datasets.privacy import published_summary
from rlrec.values.columns import RETURNS, UNFINISHED
from rlrec.writing.output import Output

MAX_DATASETS = len(charts.SOURCE_COLOURS)


def side_by_side(comparison: Comparison) -> list[list[str]]:
    """A name, and then a cell for each dataset. A row that none has is left out."""
    columns = [dict(_facts(each)) for each in comparison["datasets"]]
    for column, share in zip(columns, comparison["coverage"] or ()):
        column["coverage of states"] = f"{share:.0%}"
    rows = ([name, *(column[name] for column in columns)] for name in columns[0])
    return [row for row in rows if set(row[1:]) != {"-"}]


def _facts(summary: DatasetSummary) -> Iterator[tuple[str, str]]:
    sources, returns, rate = summary["sources"], summary["returns"], summary["success_rate"]
    yield "environment", listed(dict.fromkeys(s["recipe"].get("env") or "-" for s in sources), 1)
    yield "policy", listed(dict.fromkeys(str(source["policy"]["name"]) for source in sources), 1)
    yield "episodes", f"{summary['episodes']:,}{'' if summary['complete'] else ', incomplete'}"
    yield "steps", f"{summary['steps']:,}"
    yield "size", size(summary["bytes"])
    yield "digest", (summary["digest"] or "-")[:12]
    for name in ("mean", "std", "min", "max"):
        yield f"{name} return", number(returns.get(name))
    yield "mean length", number(summary["lengths"]["mean"])
    yield "success", "-" if rate is None else f"{rate:.1%}"
    yield "D4RL score", f"{summary['d4rl']['score']:.1f}" if summary["d4rl"] else "-"


def compare(
    datasets: Sequence[Contents],
    stats: bool,
    html: PathLike | None,
    overwrite: bool,
    progress: Progress,
) -> Comparison:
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
        comparison = Comparison(
            kind="comparison",
            datasets=list(map(summarise, datasets)),
            histograms=[histogram(each, np.concatenate(returns)) for each in returns],
            coverage=coverage.shares if coverage else None,
        )
        for contents, summary in zip(datasets if stats else (), comparison["datasets"]):
            measured = measure(contents.view, progress)
            summary["stats"] = {path: column_statistics(each) for path, each in measured.items()}
        if output:
            chart = charts.overlaid(returns, lengths)
            output.building.write(_page(comparison, chart, coverage), output.scratch)
            output.publish()
            comparison["html"] = {"path": str(output.name), "warnings": []}
        return comparison


def _returns_and_lengths(contents: Contents) -> tuple[np.ndarray, np.ndarray]:
    view = contents.view
    among = counted_episodes(view.column(UNFINISHED).values)
    returns = view.column(RETURNS).values[among]
    return returns.reshape(len(returns), -1).sum(axis=1), view.lengths[among]


def _page(comparison: Comparison, chart: str, coverage: Coverage | None) -> bytes:
    comparison = comparison | {"datasets": list(map(published_summary, comparison["datasets"]))}
    paths = [each["path"] for each in comparison["datasets"]]
    head: list[Any] = ["", *(tag("span", swatch(index), path) for index, path in enumerate(paths))]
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
    return document(
        listed(paths),
        tag("h1", f"{len(paths)} datasets"),
        *section("Side by side", table(head, side_by_side(comparison))),
        *section(
            "Returns and lengths",
            tag("img", src=chart, alt="Histograms of returns and lengths", class_="chart"),
            legend,
        ),
        *section("Coverage of states", *parts),
    )
