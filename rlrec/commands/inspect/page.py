"""The report of `inspect --html`: one page that needs no other file, network or script."""

import html
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

import numpy as np

from rlrec.base.errors import UsageError
from rlrec.base.optional import require
from rlrec.base.private_paths import as_published
from rlrec.base.types import Json, PathLike, Progress
from rlrec.base.wording import listed, number, score_cells, size
from rlrec.commands.inspect import charts
from rlrec.commands.inspect.distributions import Distribution
from rlrec.commands.inspect.frames import Camera, cameras
from rlrec.commands.inspect.summary import column_statistics
from rlrec.commands.results import ColumnSummary, DatasetSummary, SourceSummary, TaskSummary
from rlrec.datasets.contents import Contents
from rlrec.datasets.manifest import recipe_of_source
from rlrec.datasets.outcomes import episodes_in_statistics
from rlrec.datasets.privacy import published_summary
from rlrec.datasets.provenance import distinct
from rlrec.stores.kinds import place_of
from rlrec.values.columns import RETURNS, SOURCES, UNFINISHED

_MAX_UNBROKEN_CHARACTERS = 20

_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MAX_SOURCES = 100
_SHOWN_EPISODES, _SHOWN_FRAMES = 3, 6
_MAX_FRAME_SIDE = 512
_STATISTICS = ("mean", "std", "min", "max")


class Markup(str):
    """Text that is already HTML, and is not escaped again."""


def tag(name: str, *children: object, **attributes: str) -> Markup:
    """Returns an HTML element, with every child escaped unless it is `Markup`.

    A trailing `_` is dropped from an attribute's name, as in `class_`, and any other becomes `-`.
    """
    opening = name + "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(value)}"'
        for key, value in attributes.items()
    )
    if name in ("img", "meta"):
        return Markup(f"<{opening}>")
    inside = "".join(
        each if isinstance(each, Markup) else html.escape(str(each)) for each in children
    )
    return Markup(f"<{opening}>{inside}</{name}>")


def table(head: Sequence[str], rows: Iterable[Sequence[object]], texts: int = 1) -> Markup:
    """Returns an HTML table, without the columns that are empty in every row.

    The first `texts` columns are aligned to the left, and the others to the right.
    """
    rows = list(rows)
    shown = [index for index in range(len(head)) if any(row[index] != "" for row in rows)]

    def line(name: str, cells: Sequence[object]) -> Markup:
        return tag("tr", *(_cell(name, cells[index], index < texts) for index in shown))

    lines = [line("th", head), *(line("td", row) for row in rows)]
    return tag("div", tag("table", *lines), class_="scroll")


def _cell(name: str, content: object, is_text: bool) -> Markup:
    """Returns a table's cell.

    Only a long one may break inside a word, so short words stay whole.
    """
    text = re.sub("<.*?>", "", content) if isinstance(content, Markup) else str(content)
    classes = ["text" if is_text else "number"]
    if len(text) > _MAX_UNBROKEN_CHARACTERS:
        classes.append("long")
    return tag(name, content, class_=" ".join(classes))


def page(
    contents: Contents,
    summary: DatasetSummary,
    distributions: dict[str, Distribution],
    warnings: list[str],
    progress: Progress,
) -> bytes:
    """Returns the HTML report of one dataset, without credentials or private paths."""
    summary, warnings = published_summary(summary), as_published(warnings)
    sources = summary["sources"]
    title = listed(distinct(recipe_of_source(source).env or "unknown" for source in sources))
    warning_list = [tag("ul", *(tag("li", each) for each in warnings))] if warnings else []
    frames = [part for camera in cameras(contents) for part in _frames(contents, camera)]
    return document(
        f"{summary['path']}: {title}",
        tag("h1", title),
        note(f"{summary['path']}, with the digest {summary['digest'] or 'unknown'}"),
        *_headline(summary),
        *section("Warnings", *warning_list),
        *section("Returns and lengths", *_by_source(contents, sources)),
        *section("Tasks", *_by_task(summary["tasks"])),
        *section("Frames", *frames),
        *section("Distributions", *_distributions(list(distributions.values()), progress)),
        *section("Columns", _columns_table(summary["columns"])),
        *section("Recipe", *_recipes(summary)),
    )


def check_page(path: PathLike) -> None:
    """Raises unless the path of a report ends in .html, and matplotlib is installed."""
    if place_of(path).suffix not in (".html", ".htm"):
        raise UsageError(f"--html writes a web page. End {path} in .html.")
    require("matplotlib.figure", "--html", "matplotlib")


def document(title: str, *parts: Markup) -> bytes:
    """Returns a whole HTML page with these parts and the report's styles."""
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_CONTENT_SECURITY_POLICY),
        tag("meta", name_="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Markup(style)),
    )
    text = "<!DOCTYPE html>\n" + tag("html", head, tag("body", tag("main", *parts)), lang="en")
    return text.encode(errors="backslashreplace")


def section(title: str, *parts: Markup) -> Iterator[Markup]:
    """Yields a titled section of these parts, or nothing if there are no parts."""
    if parts:
        yield tag("section", tag("h2", title), *parts, id=title.split()[0].lower())


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def swatch(index: int) -> Markup:
    """Returns a small square in the colour that the charts give to this source or dataset."""
    colour = charts.SOURCE_COLOURS[min(index, len(charts.SOURCE_COLOURS) - 1)]
    return tag("span", class_="swatch", style=f"background: {colour}")


def _headline(summary: DatasetSummary) -> Iterator[Markup]:
    """Yields the main figures at the top of the report, and how the episodes ended."""
    figures = {
        "episodes": f"{summary['episodes']:,}",
        "steps": f"{summary['steps']:,}",
        "mean return": number(summary["returns"]["mean"]),
        "mean length": number(summary["lengths"]["mean"]),
    }
    if summary["success_rate"] is not None:
        figures["success"] = f"{summary['success_rate']:.1%}"
    if summary["d4rl"]:
        figures["D4RL score"] = f"{summary['d4rl']['score']:.1f}"
    figures["on disk"] = size(summary["bytes"])
    cards = (tag("div", tag("b", value), name, class_="figure") for name, value in figures.items())
    yield tag("div", *cards, class_="figures")
    if summary["return_interval"] or summary["success_interval"] or summary["costs"]:
        scores = (f"{name}: {text}." for name, text in score_cells(summary).items() if text)
        yield note(" ".join(map(str.capitalize, scores)))
    endings = [f"{count:,} {how}" for how, count in summary["endings"].items() if count]
    if endings:
        yield note(f"Ended: {', '.join(endings).replace('both', 'terminated at the time limit')}.")
    if summary["d4rl"]:
        yield note(summary["d4rl"]["note"])


def _by_source(contents: Contents, sources: list[SourceSummary]) -> Iterator[Markup]:
    """Yields the chart of returns and lengths, and a table of each environment and policy."""
    view = contents.view
    among = episodes_in_statistics(view.column(UNFINISHED).values)
    returns, source_of = (view.column(path).values[among] for path in (RETURNS, SOURCES))
    chart = charts.by_source(returns, view.lengths[among], source_of)
    yield tag("img", src=chart, alt="Histograms of returns and lengths", class_="chart")
    rows = []
    for index, source in enumerate(sources[:_MAX_SOURCES]):
        rows.append(
            [
                tag("span", swatch(index), index),
                recipe_of_source(source).env,
                listed(source["tasks"], 1) if source["tasks"] else "",
                source["policy"]["name"],
                number(source["seed"]),
                f"{source['episodes']:,}",
                *score_cells(source).values(),
                *(number(source["returns"].get(name)) for name in _STATISTICS[1:]),
                number(source["lengths"]["mean"]),
            ]
        )
    head = (
        "source", "environment", "task", "policy", "seed", "episodes", *score_cells(sources[0]),
        *(f"{name} return" for name in _STATISTICS[1:]), "mean length",
    )  # fmt: skip
    yield table(head, rows, texts=4)
    if more := len(sources[_MAX_SOURCES:]):
        yield note(f"There are {more:,} more sources, which `rlrec inspect --json` lists.")


def _by_task(tasks: list[TaskSummary]) -> Iterator[Markup]:
    """Yields a table of each task's scores, if there are several tasks."""
    if len(tasks) > 1:
        shown = tasks[:_MAX_SOURCES]
        rows = ([t["task"], f"{t['episodes']:,}", *score_cells(t).values()] for t in shown)
        yield table(("task", "episodes", *score_cells(tasks[0])), rows)
    if more := len(tasks[_MAX_SOURCES:]):
        yield note(f"There are {more:,} more tasks, which `rlrec inspect --json` lists.")


def _frames(contents: Contents, camera: Camera) -> Iterator[Markup]:
    """Yields a few evenly spaced frames from a few evenly spaced episodes."""
    view = contents.view
    yield tag("h3", camera.path)
    for episode in _evenly_spaced(len(view), _SHOWN_EPISODES):
        figures = []
        for step in _evenly_spaced(int(view.lengths[episode]), _SHOWN_FRAMES):
            row = int(view.offsets[episode]) + step
            column = view.read_steps(row, row + 1, [camera.path])[camera.path]
            picture = camera.picture(column.values[0])
            stride = math.ceil(max(picture.shape) / _MAX_FRAME_SIDE)
            caption = f"episode {episode}, step {step}"
            kind = "small" if picture.shape[1] < 160 else "large"
            image = tag(
                "img", src=charts.png(picture[::stride, ::stride]), alt=caption, class_=kind
            )
            figures.append(tag("figure", image, tag("figcaption", caption, class_="note")))
        yield tag("div", *figures, class_="frames")


def _evenly_spaced(total: int, count: int) -> list[int]:
    """Returns up to `count` evenly spaced indices below `total`, including the first and last."""
    return sorted({round(each) for each in np.linspace(0, total - 1, count).tolist()})


def _distributions(distributions: list[Distribution], progress: Progress) -> Iterator[Markup]:
    for done, each in enumerate(distributions):
        progress("columns drawn", done, len(distributions))
        yield from _column_charts(each)


def _column_charts(distribution: Distribution) -> Iterator[Markup]:
    """Yields one column's heading, its histograms and its table of statistics."""
    dimensions = distribution.dimensions
    yield tag("h3", dimensions.path)
    if dimensions.over != "dimension":
        yield note(f"Over all the values of each {dimensions.over}.")
    shown = min(dimensions.size, charts.MAX_DRAWN_DIMENSIONS)
    if shown < dimensions.size:
        yield note(f"The first {shown} of {dimensions.size:,}. `rlrec inspect --stats` has all.")
    chart = charts.small_multiples(distribution)
    yield tag("img", src=chart, alt=f"Histograms of {dimensions.path}", class_="chart")
    found = column_statistics(dimensions)
    flat = [np.array(found.get(name), object).ravel() for name in _STATISTICS]
    rows = ([dimensions.label(i), *(number(each[i]) for each in flat)] for i in range(shown))
    yield tag("details", tag("summary", "Statistics"), table(("dimension", *_STATISTICS), rows))


def _columns_table(columns: dict[str, ColumnSummary]) -> Markup:
    rows = (
        (path, tuple(column["shape"]), column["dtype"], size(column["bytes"]))
        for path, column in columns.items()
    )
    return table(("column", "shape", "dtype", "size"), rows, texts=3)


def _recipes(summary: DatasetSummary) -> Iterator[Markup]:
    """Yields a folding block for each source's recipe, and for the notes and the history."""

    def as_json(value: Json) -> Markup:
        return tag("pre", json.dumps(value, indent=2, ensure_ascii=False))

    sources = summary["sources"][:_MAX_SOURCES]
    for index, source in enumerate(sources):
        facts = [f"{name} {version}" for name, version in source.get("versions", {}).items()]
        if source["policy"].get("hash"):
            facts.append(f"policy {source['policy']['hash']}")
        parts = as_json(source["recipe"]), note(", ".join(facts))
        state = {} if index else {"open": ""}
        yield tag("details", tag("summary", f"Source {index}"), *parts, **state)
    for name in ("meta", "history"):
        if summary[name]:
            yield tag("details", tag("summary", name.capitalize()), as_json(summary[name]))
