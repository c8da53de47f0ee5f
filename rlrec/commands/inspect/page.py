"""The report: one page that needs no other file, no network and no script."""

import json
from collections.abc import Iterator
from importlib import resources
from typing import Any

import numpy as np

from rlrec.base.errors import UsageError
from rlrec.base.private_paths import as_published
from rlrec.base.types import PathLike, Progress
from rlrec.base.wording import listed, number, size
from rlrec.commands.inspect import charts
from rlrec.commands.inspect.distributions import Distribution
from rlrec.commands.inspect.frames import Camera, cameras
from rlrec.commands.inspect.markup import Markup, table, tag
from rlrec.commands.inspect.summary import column_statistics
from rlrec.commands.results import ColumnSummary, DatasetSummary, SourceSummary
from rlrec.datasets.contents import Contents
from rlrec.datasets.outcomes import counted_episodes
from rlrec.datasets.privacy import published_summary
from rlrec.datasets.provenance import distinct
from rlrec.stores.kinds import place_of
from rlrec.values.columns import RETURNS, SOURCES, UNFINISHED

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MOST_SOURCES = 100
_SHOWN_EPISODES, _SHOWN_FRAMES = 3, 6
_MAX_FRAME_SIDE = 512
_STATISTICS = ("mean", "std", "min", "max")


def page(
    contents: Contents,
    summary: DatasetSummary,
    distributions: dict[str, Distribution],
    warnings: list[str],
    progress: Progress,
) -> bytes:
    summary, warnings = published_summary(summary), as_published(warnings)
    sources = summary["sources"]
    title = listed(distinct(source["recipe"].get("env") or "unknown" for source in sources))
    return document(
        f"{summary['path']}: {title}",
        tag("h1", title),
        note(f"{summary['path']}, with the digest {summary['digest'] or 'unknown'}"),
        *_headline(summary),
        *section("Warnings", *([tag("ul", *(tag("li", w) for w in warnings))] if warnings else [])),
        *section("Returns and lengths", *_by_source(contents, sources)),
        *section(
            "Frames", *(part for each in cameras(contents) for part in _frames(contents, each))
        ),
        *section("Distributions", *_distributions(list(distributions.values()), progress)),
        *section("Columns", _columns(summary["columns"])),
        *section("Recipe", *_recipes(summary)),
    )


def check_page(path: PathLike) -> None:
    if place_of(path).suffix not in (".html", ".htm"):
        raise UsageError(f"--html writes a web page. End {path} in .html.")
    charts.require_matplotlib()


def document(title: str, *parts: Markup) -> bytes:
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name_="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Markup(style)),
    )
    text = "<!DOCTYPE html>\n" + tag("html", head, tag("body", tag("main", *parts)), lang="en")
    return text.encode(errors="backslashreplace")


def section(title: str, *parts: Markup) -> Iterator[Markup]:
    if parts:
        yield tag("section", tag("h2", title), *parts, id=title.split()[0].lower())


def note(text: str) -> Markup:
    return tag("p", text, class_="note")


def swatch(index: int) -> Markup:
    colour = charts.SOURCE_COLOURS[min(index, len(charts.SOURCE_COLOURS) - 1)]
    return tag("span", class_="swatch", style=f"background: {colour}")


def _headline(summary: DatasetSummary) -> Iterator[Markup]:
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
    endings = [f"{count:,} {how}" for how, count in summary["endings"].items() if count]
    if endings:
        yield note(f"Ended: {', '.join(endings).replace('both', 'terminated at the time limit')}.")
    if summary["d4rl"]:
        yield note(summary["d4rl"]["note"])


def _by_source(contents: Contents, sources: list[SourceSummary]) -> Iterator[Markup]:
    view = contents.view
    among = counted_episodes(view.column(UNFINISHED).values)
    returns, source_of = (view.column(path).values[among] for path in (RETURNS, SOURCES))
    chart = charts.by_source(returns, view.lengths[among], source_of)
    yield tag("img", src=chart, alt="Histograms of returns and lengths", class_="chart")
    rows = []
    for index, source in enumerate(sources[:_MOST_SOURCES]):
        rows.append(
            [
                tag("span", swatch(index), index),
                source["recipe"].get("env") or "",
                listed(source["tasks"], 1) if source["tasks"] else "",
                source["policy"]["name"],
                number(source["seed"]),
                f"{source['episodes']:,}",
                *(number(source["returns"].get(name)) for name in _STATISTICS),
                number(source["lengths"]["mean"]),
                "" if source["success_rate"] is None else f"{source['success_rate']:.1%}",
            ]
        )
    head = (
        "source", "environment", "task", "policy", "seed", "episodes", "mean return",
        *_STATISTICS[1:], "mean length", "success",
    )  # fmt: skip
    yield table(head, rows, texts=4)
    if more := len(sources[_MOST_SOURCES:]):
        yield note(f"There are {more:,} more sources, which `rlrec inspect --json` lists.")


def _frames(contents: Contents, camera: Camera) -> Iterator[Markup]:
    view = contents.view
    yield tag("h3", camera.path)
    for episode in _spaced(len(view), _SHOWN_EPISODES):
        figures = []
        for step in _spaced(int(view.lengths[episode]), _SHOWN_FRAMES):
            row = int(view.offsets[episode]) + step
            picture = camera.picture(
                view.read_steps(row, row + 1, [camera.path])[camera.path][0][0]
            )
            stride = -(-max(picture.shape) // _MAX_FRAME_SIDE)
            caption = f"episode {episode}, step {step}"
            kind = "small" if picture.shape[1] < 160 else "large"
            image = tag(
                "img", src=charts.png(picture[::stride, ::stride]), alt=caption, class_=kind
            )
            figures.append(tag("figure", image, tag("figcaption", caption, class_="note")))
        yield tag("div", *figures, class_="frames")


def _spaced(total: int, count: int) -> list[int]:
    return np.unique(np.linspace(0, total - 1, count).round().astype(int)).tolist()


def _distributions(distributions: list[Distribution], progress: Progress) -> Iterator[Markup]:
    for done, each in enumerate(distributions):
        progress("columns drawn", done, len(distributions))
        yield from _column(each)


def _column(distribution: Distribution) -> Iterator[Markup]:
    dimensions = distribution.dimensions
    yield tag("h3", dimensions.path)
    if dimensions.over != "dimension":
        yield note(f"Over all the values of each {dimensions.over}.")
    shown = min(dimensions.size, charts.MAX_DRAWN_DIMENSIONS)
    if shown < dimensions.size:
        yield note(f"The first {shown} of {dimensions.size:,}. `rlrec inspect --stats` has all.")
    chart = charts.small_multiples(distribution)
    yield tag("img", src=chart, alt=f"Histograms of {dimensions.path}", class_="chart")
    found: Any = column_statistics(dimensions)
    flat = [np.array(found[name], object).ravel() for name in _STATISTICS]
    rows = ([dimensions.label(i), *(number(each[i]) for each in flat)] for i in range(shown))
    yield tag("details", tag("summary", "Statistics"), table(("dimension", *_STATISTICS), rows))


def _columns(columns: dict[str, ColumnSummary]) -> Markup:
    rows = (
        (path, tuple(column["shape"]), column["dtype"], size(column["bytes"]))
        for path, column in columns.items()
    )
    return table(("column", "shape", "dtype", "size"), rows, texts=3)


def _recipes(summary: DatasetSummary) -> Iterator[Markup]:
    def as_json(value: Any) -> Markup:
        return tag("pre", json.dumps(value, indent=2, ensure_ascii=False))

    sources = summary["sources"][:_MOST_SOURCES]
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
