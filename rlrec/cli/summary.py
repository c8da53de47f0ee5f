"""The summaries of datasets, episodes, comparisons and padded batches, as text for a terminal."""

from __future__ import annotations

import heapq
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import rlrec
from rlrec.base.types import Json
from rlrec.base.wording import counted, listed, number, score_cells, size
from rlrec.cli.text import MAX_ROWS, Row, more_in_json, spread, table

if TYPE_CHECKING:
    from rlrec.commands.results import (
        BatchSummary,
        ColumnStatistics,
        ColumnSummary,
        Comparison,
        DatasetSummary,
        Difference,
        EpisodeSummary,
        QualityScores,
        SourceSummary,
        TaskSummary,
    )
    from rlrec.datasets.manifest import Source
    from rlrec.options.stored import StoredRecipe

_BAR_WIDTH, _SHARE_WIDTH, _WORST_LISTED = 40, 12, 5
_NORMALIZE_NUMBERS = re.compile(r"((?:mean|std)=)\[[][\d.,e+-]*\]")
_ANOMALIES = {"nan": "with NaN", "out_of_bounds": "out of bounds"}


def summary_of(dataset: rlrec.Dataset) -> DatasetSummary:
    """Summarises and closes a dataset that a command has written.

    The steps of a folder of shards are not read, since workers may have written them far away.
    """
    from rlrec.commands.inspect.summary import summarise
    from rlrec.datasets.dataset import contents_of

    with dataset:
        contents = contents_of(dataset)
        return summarise(contents, reads_steps=not contents.parts)


def _recipe(source: Source) -> StoredRecipe:
    from rlrec.datasets.manifest import recipe_of_source  # --help must not wait for NumPy

    return recipe_of_source(source)


def written_text(summary: DatasetSummary) -> str:
    """Formats the short summary that a command prints of the dataset that it wrote."""
    rows = [("returns", spread(summary["returns"])), *_cost_rows(summary)]
    rows += _start_rows(summary) + _attempt_rows(summary)
    rows += [
        ("digest", summary["digest"] or "`rlrec verify` works it out"),
        *_problem_rows(summary),
    ]
    return f"{_headline(summary)}\n{table(rows)}"


def _cost_rows(summary: DatasetSummary) -> list[Row]:
    if not (costs := summary["costs"]):
        return []
    unknown = summary["unknown_costs"]
    return [
        (
            "costs",
            spread(costs) + (f"; unknown in {counted(unknown, 'episode')}" if unknown else ""),
        )
    ]


def _interval_rows(ends: list[float] | None) -> list[Row]:
    return (
        [("", f"95% interval of the mean: {number(ends[0])} to {number(ends[1])}")] if ends else []
    )


def _start_rows(summary: DatasetSummary) -> list[Row]:
    """Returns a row on the stored episodes that --start-from used and skipped, if there are any."""
    entries = [source["starts"] for source in summary["sources"] if "starts" in source]
    starts = {each["digest"]: (each["episodes"], each["skipped"]) for each in entries}.values()
    if not starts:
        return []
    usable, skipped = map(sum, zip(*starts))
    text = f"taken in turn from {counted(usable, 'stored episode')}"
    return [("starts", f"{text}; {skipped:,} more were skipped or too short" if skipped else text)]


def _attempt_rows(summary: DatasetSummary) -> list[Row]:
    """Returns a row on how many episodes a run with conditions tried, or none for another run."""
    if summary["attempts"] is None:
        return []
    rate = f"a success rate of {summary['kept_rate']:.1%}"
    if (recipe := _recipe(summary["sources"][0])).success is False or recipe.has_person:
        rate = f"{summary['kept_rate']:.1%} of them kept"
    return [("attempts", f"{summary['attempts']:,}, {rate}")]


def dataset_text(summary: DatasetSummary) -> str:
    """Formats the full summary that `rlrec inspect` prints."""
    sections = [f"{_headline(summary)}\n{table(_fact_rows(summary))}"]
    if len(summary["sources"]) > 1:
        sections.append(_sources_table(summary["sources"]))
    if len(summary["tasks"]) > 1:
        sections.append(_tasks_table(summary["tasks"]))
    if summary["histogram"]["counts"]:
        sections.append(_histogram_table(**summary["histogram"]))
    if summary["columns"]:
        sections.append(_columns_table(summary["columns"]))
    return "\n\n".join(sections)


def _headline(summary: DatasetSummary) -> str:
    """Returns a line with a dataset's path, counts and size, followed by any note on its state."""
    counts = f"{counted(summary['episodes'], 'episode')}, {counted(summary['steps'], 'step')}"
    line = f"{summary['path']}: {counts}, {size(summary['bytes'])}"
    if not summary["complete"]:
        return f"{line}\nThis dataset is incomplete. {summary['note']}"
    return f"{line}\n{summary['note']}" if summary["note"] else line


def _fact_rows(summary: DatasetSummary) -> list[Row]:
    """Returns the label and the value of each fact at the top of a dataset's summary."""
    sources = summary["sources"]
    rows: list[Row] = [
        ("environment", _first_distinct(_environment_text(source) for source in sources)),
        ("policy", _first_distinct(source["policy"]["name"] for source in sources)),
        ("seed", _first_distinct(number(source["seed"]) for source in sources)),
    ]
    shown = ("env", "env_args", "policy", "seed", "task")
    settings = {k: v for k, v in sources[0]["recipe"].items() if k not in shown}
    if settings and all(source["recipe"] == sources[0]["recipe"] for source in sources):
        rows.append(("settings", _settings_text(settings)))
    if changed := [path for source in sources for path in source.get("transformed", [])]:
        rows.append(("transformed", _first_distinct(changed)))
    if any(source.get("relabelled") for source in sources):
        rows.append(("actions", "an expert's, in place of those that were taken"))
    if not all(source.get("repeatable", True) for source in sources):
        rows.append(("repeatable", "no: its simulator can give other episodes for the same seed"))
    if summary["episodes"]:
        rows.append(("returns", spread(summary["returns"])))
        rows += _interval_rows(summary["return_interval"])
        rows += _cost_rows(summary) + _interval_rows(summary["cost_interval"])
        rows.append(("lengths", spread(summary["lengths"])))
    if endings := [f"{count:,} {how}" for how, count in summary["endings"].items() if count]:
        rows.append(("ended", ", ".join(endings).replace("both", "terminated at the time limit")))
    if ends := summary["success_interval"]:
        rate = (
            f"{summary['success_rate']:.1%}, with a 95% interval of {ends[0]:.1%} to {ends[1]:.1%}"
        )
        rows.append(("success", rate))
    rows += _start_rows(summary) + _attempt_rows(summary)
    if tasks := [task for source in sources for task in source["tasks"]]:
        rows.append(
            ("task", _tasks_text(sources[0]) if len(sources) == 1 else _first_distinct(tasks))
        )
    if splits := summary["splits"]:
        rows.append(("splits", ", ".join(f"{name} {count:,}" for name, count in splits.items())))
    if d4rl := summary["d4rl"]:
        rows.append(("D4RL score", f"{d4rl['score']:.1f} on {d4rl['task']}. {d4rl['note']}"))
    if summary["meta"]:
        rows.append(("meta", _settings_text(summary["meta"])))
    return [*rows, ("digest", number(summary["digest"])), *_problem_rows(summary)]


def _problem_rows(summary: DatasetSummary) -> list[Row]:
    """Returns rows that warn of bad values, non-finite returns and skipped episodes."""
    rows: list[Row] = [
        ("warning", f"{path} has {counted(count, 'row')} {_ANOMALIES[kind]}")
        for kind, counts in summary["anomalies"].items()
        for path, count in counts.items()
    ]
    if count := summary["non_finite_returns"]:
        lacks = "masks/rewards" in summary["columns"]
        why = "for which rewards are missing" if lacks else "whose return is not finite"
        left_out = f"the returns leave out {counted(count, 'episode')} {why}"
        rows.append(("warning", left_out))
    failures = summary["failures"]
    rows += [
        ("skipped", f"episode {each['episode']} (seed {each['seed']}): {each['error']}")
        for each in failures[:MAX_ROWS]
    ]
    if len(failures) > MAX_ROWS:
        rows.append(("skipped", f"{len(failures) - MAX_ROWS:,} more, which --json lists"))
    return rows


def _environment_text(source: Source) -> str:
    recipe = _recipe(source)
    arguments = f" ({_settings_text(recipe.env_args)})" if recipe.env_args else ""
    return f"{recipe.env or 'unknown'}{arguments}"


def _settings_text(settings: Mapping[str, object]) -> str:
    """Formats settings as key=value, without the long lists of numbers of a `normalize` filter."""
    text = ", ".join(f"{key}={value}" for key, value in settings.items())
    return _NORMALIZE_NUMBERS.sub(r"\1[...]", text)


def _first_distinct(texts: Iterable[str]) -> str:
    """Lists the first four different texts, and counts the other different ones."""
    return listed(dict.fromkeys(texts), 4)


def _tasks_text(source: SourceSummary) -> str:
    """Returns a source's first task and the number of its other ones, or "" if it has none."""
    more = source["task_count"] - 1
    return "".join(source["tasks"][:1]) + (f" and {more:,} more" if more > 0 else "")


def _sources_table(sources: list[SourceSummary]) -> str:
    """Formats a table with a row for each source, which is an environment and a policy."""

    def noise(recipe: StoredRecipe) -> str:
        settings = {"epsilon": recipe.epsilon, "action_noise": recipe.action_noise}
        return _settings_text({key: value for key, value in settings.items() if value})

    described = [
        {
            "source": index,
            "environment": _environment_text(source),
            "task": _tasks_text(source),
            "policy": source["policy"]["name"],
            "noise": noise(_recipe(source)),
            "seed": number(source["seed"]),
            "episodes": f"{source['episodes']:,}",
            "attempts": "" if source["attempts"] is None else f"{source['attempts']:,}",
            "steps": f"{source['steps']:,}",
            **score_cells(source),
        }
        for index, source in enumerate(sources[:MAX_ROWS])
    ]
    return _table_of(described, "seed") + more_in_json(len(sources) - MAX_ROWS)


def _tasks_table(tasks: list[TaskSummary]) -> str:
    described = [
        {"task": each["task"], "episodes": f"{each['episodes']:,}", **score_cells(each)}
        for each in tasks[:MAX_ROWS]
    ]
    return _table_of(described, "episodes") + more_in_json(len(tasks) - MAX_ROWS)


def _table_of(rows: Sequence[Mapping[str, object]], first_number: str) -> str:
    """Formats rows of cells by their headings, without the columns that are empty throughout."""
    names = [name for name in rows[0] if any(row[name] != "" for row in rows)]
    cells: list[Row] = [names, *([row[name] for name in names] for row in rows)]
    return table(cells, right=range(names.index(first_number), len(names)))


def _histogram_table(edges: list[float], counts: list[int]) -> str:
    rows: list[Row] = [("return from", "to", "episodes", "")]
    for low, high, count in zip(edges, edges[1:], counts):
        bar = "#" * math.ceil(count * _BAR_WIDTH / max(counts))
        rows.append((number(low), number(high), f"{count:,}", bar))
    return table(rows, right=(0, 1, 2))


def quality_table(quality: QualityScores) -> str:
    """Formats the episodes that each quality score finds worst, with their scores."""
    rows: list[Row] = [("score", "worst episodes")]
    for name, scores in cast(Mapping[str, Sequence[float | None]], quality).items():
        known = [(index, score) for index, score in enumerate(scores) if score is not None]
        if name == "duplicate_of":
            text = listed((f"{index} (like {other})" for index, other in known), _WORST_LISTED)
        else:
            worst = heapq.nlargest(_WORST_LISTED, known, key=lambda each: abs(each[1]))
            text = ", ".join(f"{index} ({score:.2f})" for index, score in worst if score)
        rows.append((name, text or ("none" if known or name == "duplicate_of" else "not defined")))
    return table(rows)


def comparison_text(comparison: Comparison) -> str:
    from rlrec.commands.inspect.comparison import side_by_side

    summaries, histograms = comparison["datasets"], comparison["histograms"]
    paths = [each["path"] for each in summaries]
    sections = [table([["", *paths], *side_by_side(comparison)], range(1, 1 + len(paths)))]
    sections += map(difference_text, comparison["differences"])
    if edges := histograms[0]["edges"]:
        rows: list[Row] = [("return from", "to", *paths)]
        for at, (low, high) in enumerate(itertools.pairwise(edges)):
            shares = (each["counts"][at] / max(1, sum(each["counts"])) for each in histograms)
            bars = (f"{s:4.0%} {'#' * math.ceil(s * _SHARE_WIDTH)}" if s else "" for s in shares)
            rows.append((number(low), number(high), *bars))
        sections.append(table(rows, right=(0, 1)))
    sections += [f"{s['path']}\n{statistics_table(s['stats'])}" for s in summaries if "stats" in s]
    if html := comparison.get("html"):
        sections.append(f"Wrote {html['path']}.")
    return "\n\n".join(sections)


def difference_text(difference: Difference) -> str:
    from rlrec.commands.inspect.difference import gap_rows, method_text, pair_rows

    text = f"{method_text(difference)}\n{table(gap_rows(difference), right=range(2, 6))}"
    if difference["most_different"]:
        text += f"\n\n{table(pair_rows(difference), right=(1, 2, 3))}"
    return text


def _columns_table(columns: dict[str, ColumnSummary]) -> str:
    rows: list[Row] = [("column", "shape", "dtype", "size")]
    for path, column in columns.items():
        rows.append((path, tuple(column["shape"]), column["dtype"], size(column["bytes"])))
    return table(rows, right=(3,))


def episode_text(episode: EpisodeSummary) -> str:
    endings = [how for how in ("terminated", "truncated", "unfinished") if episode[how]]
    facts = [(name, number(episode[name])) for name in ("seed", "source", "length", "return")]
    if episode["task"]:
        facts.append(("task", episode["task"]))
    changes = episode["later_tasks"][:MAX_ROWS]
    facts += [(f"task from step {each['step']}", each["task"] or "none") for each in changes]
    if episode["splits"]:
        facts.append(("splits", ", ".join(episode["splits"])))
    facts += [("ended", " and ".join(endings)), ("reset info", number(episode["reset_info"]))]
    names = ("step", "observation", "action", "reward", "info")
    rows: list[Row] = [names]
    next_step = 0
    for step in episode["steps"]:
        if step["step"] > next_step:
            rows.append(("...", "", "", "", ""))
        rows.append([number(step.get(name)) for name in names])
        next_step = step["step"] + 1
    rows.append(("final", number(episode["final_observation"]), "", "", ""))
    return f"episode {episode['index']}\n{table(facts)}\n\n{table(rows, right=(0,))}"


def batch_text(batch: BatchSummary) -> str:
    shape = f"{counted(batch['rows'], 'row')} of {counted(batch['length'], 'step')}"
    filled = batch["steps"] / (batch["rows"] * batch["length"])
    rows = [
        (
            "environment",
            _first_distinct(_environment_text(source) for source in batch["sources"]),
        ),
        ("episodes", f"{batch['episodes']:,}"),
        ("steps", f"{batch['steps']:,}, which fill {filled:.1%} of it"),
    ]
    if batch["cut_steps"]:
        rows.append(("cut off", counted(batch["cut_steps"], "step")))
    settings = {key: batch.get(key) for key in ("discount", "value_from", "gae")}
    given = {key: value for key, value in settings.items() if value is not None}
    rows.append(("settings", _settings_text(given)))
    rows += [("returns", spread(batch["returns"])), ("made from", number(batch["digest"]))]
    headline = f"{batch['path']}: a padded batch, {shape}, {size(batch['bytes'])}"
    return f"{headline}\n{table(rows)}\n\n{_columns_table(batch['columns'])}"


def statistics_table(stats: dict[str, ColumnStatistics]) -> str:
    """Formats a table with a row of statistics for each dimension of each column."""
    names = ("mean", "std", "min", "q01", "q99", "max")
    rows: list[Row] = [("dimension", *names)]

    def add(path: str, over: str, index: list[int], values: Sequence[Json]) -> None:
        """Adds a row for each number in `values`, which are the statistics as nested lists."""
        if isinstance(values[0], list):
            for position, members in enumerate(zip(*values)):
                add(path, over, [*index, position], members)
        else:
            labels = {"dimension": index or "", "channel": f" channel {index}", "array": " (all)"}
            rows.append((f"{path}{labels[over]}", *map(number, values)))

    for path, column in stats.items():
        add(path, column["over"], [], [column.get(name) for name in names])
    return table(rows, right=range(1, 1 + len(names)))
