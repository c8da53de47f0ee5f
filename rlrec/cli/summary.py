"""A dataset's summary as text."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import rlrec
from rlrec.base.wording import counted, number, size
from rlrec.cli.text import spread, table
from rlrec.commands.results import (
    BatchSummary,
    ColumnStatistics,
    ColumnSummary,
    Comparison,
    DatasetSummary,
    EpisodeSummary,
    SourceSummary,
)
from rlrec.commands.side_by_side import side_by_side

_BAR_WIDTH, _SHARE_WIDTH = 40, 12
_MOST_ROWS = 20
_STATISTICS = re.compile(r"((?:mean|std)=)\[[][\d.,e+-]*\]")
_ANOMALIES = {"nan": "with NaN", "out_of_bounds": "out of bounds"}


def summary_of(dataset: "rlrec.Dataset") -> DatasetSummary:
    """Of an output. The rows of shards stay where the workers wrote them."""
    from rlrec.commands.inspect.summary import summarise
    from rlrec.datasets.dataset import contents_of

    with dataset:
        return summarise(contents := contents_of(dataset), reads_steps=not contents.parts)


def written(summary: DatasetSummary) -> str:
    """What a command says of the dataset that it wrote."""
    rows = [("returns", spread(summary["returns"])), *_search(summary)]
    rows += [("digest", summary["digest"] or "`rlrec verify` works it out"), *_problems(summary)]
    return f"{_headline(summary)}\n{table(rows)}"


def _search(summary: DatasetSummary) -> list[tuple[str, Any]]:
    if summary["attempts"] is None:
        return []
    rate = f"a success rate of {summary['kept_rate']:.1%}"
    if summary["sources"][0]["recipe"].get("success") is False:
        rate = f"{summary['kept_rate']:.1%} of them kept"
    return [("attempts", f"{summary['attempts']:,}, {rate}")]


def imported(summary: DatasetSummary) -> str:
    (source,) = summary["history"][-1]["inputs"]
    rows = list(source["arrays"].items())
    if rest := len(rows[2 * _MOST_ROWS :]):
        rows[2 * _MOST_ROWS :] = [(f"{rest:,} more", "which --json lists")]
    uses = table([("array", "used as"), *rows])
    return f"{source['path']}: {source['layout']}\n{uses}\n\n{written(summary)}"


def in_full(summary: DatasetSummary) -> str:
    sections = [f"{_headline(summary)}\n{table(_facts(summary))}"]
    if len(summary["sources"]) > 1:
        sections.append(_sources(summary["sources"]))
    if summary["histogram"]["counts"]:
        sections.append(_histogram(**summary["histogram"]))
    if summary["columns"]:
        sections.append(columns_table(summary["columns"]))
    return "\n\n".join(sections)


def _headline(summary: DatasetSummary) -> str:
    counts = f"{counted(summary['episodes'], 'episode')}, {counted(summary['steps'], 'step')}"
    line = f"{summary['path']}: {counts}, {size(summary['bytes'])}"
    if not summary["complete"]:
        return f"{line}\nThis dataset is incomplete. {summary['note']}"
    return f"{line}\n{summary['note']}" if summary["note"] else line


def _facts(summary: DatasetSummary) -> list[tuple[str, Any]]:
    sources = summary["sources"]
    rows: list[tuple[str, Any]] = [
        ("environment", _distinct(_environment(source["recipe"]) for source in sources)),
        ("policy", _distinct(source["policy"]["name"] for source in sources)),
        ("seed", _distinct(number(source["seed"]) for source in sources)),
    ]
    shown = ("env", "env_args", "policy", "seed", "task")
    settings = {k: v for k, v in sources[0]["recipe"].items() if k not in shown}
    if settings and all(source["recipe"] == sources[0]["recipe"] for source in sources):
        rows.append(("settings", _pairs(settings)))
    if changed := [path for source in sources for path in source.get("transformed", [])]:
        rows.append(("transformed", _distinct(changed)))
    if summary["episodes"]:
        rows += [("returns", spread(summary["returns"])), ("lengths", spread(summary["lengths"]))]
    if endings := [f"{count:,} {how}" for how, count in summary["endings"].items() if count]:
        rows.append(("ended", ", ".join(endings).replace("both", "terminated at the time limit")))
    if summary["success_rate"] is not None:
        rows.append(("success", f"{summary['success_rate']:.1%}"))
    rows += _search(summary)
    if tasks := [task for source in sources for task in source["tasks"]]:
        rows.append(("task", _tasks(sources[0]) if len(sources) == 1 else _distinct(tasks)))
    if splits := summary["splits"]:
        rows.append(("splits", ", ".join(f"{name} {count:,}" for name, count in splits.items())))
    if d4rl := summary["d4rl"]:
        rows.append(("D4RL score", f"{d4rl['score']:.1f} on {d4rl['task']}. {d4rl['note']}"))
    if summary["meta"]:
        rows.append(("meta", _pairs(summary["meta"])))
    return [*rows, ("digest", number(summary["digest"])), *_problems(summary)]


def _problems(summary: DatasetSummary) -> list[tuple[str, Any]]:
    rows = [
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
        for each in failures[:_MOST_ROWS]
    ]
    if len(failures) > _MOST_ROWS:
        rows.append(("skipped", f"{len(failures) - _MOST_ROWS:,} more, which --json lists"))
    return rows


def _environment(recipe: dict[str, Any]) -> str:
    arguments = f" ({_pairs(recipe['env_args'])})" if "env_args" in recipe else ""
    return f"{recipe.get('env') or 'unknown'}{arguments}"


def _pairs(settings: dict[str, Any]) -> str:
    text = ", ".join(f"{key}={value}" for key, value in settings.items())
    return _STATISTICS.sub(r"\1[...]", text)


def _distinct(texts: Any) -> str:
    distinct = list(dict.fromkeys(texts))
    return ", ".join(distinct[:4]) + (f" and {len(distinct) - 4:,} more" if distinct[4:] else "")


def _tasks(source: SourceSummary) -> str:
    more = source["task_count"] - 1
    return "".join(source["tasks"][:1]) + (f" and {more:,} more" if more > 0 else "")


def _sources(sources: list[SourceSummary]) -> str:
    def noise(recipe: dict[str, Any]) -> str:
        return _pairs({key: recipe[key] for key in ("epsilon", "action_noise") if key in recipe})

    described = [
        {
            "source": index,
            "environment": _environment(source["recipe"]),
            "task": _tasks(source),
            "policy": source["policy"]["name"],
            "noise": noise(source["recipe"]),
            "seed": number(source["seed"]),
            "episodes": f"{source['episodes']:,}",
            "attempts": "" if source["attempts"] is None else f"{source['attempts']:,}",
            "steps": f"{source['steps']:,}",
            "mean return": number(source["returns"]["mean"]),
            "success": "" if source["success_rate"] is None else f"{source['success_rate']:.1%}",
        }
        for index, source in enumerate(sources[:_MOST_ROWS])
    ]
    names = [name for name in described[0] if any(row[name] != "" for row in described)]
    rows = [names, *([row[name] for name in names] for row in described)]
    more = len(sources) - _MOST_ROWS
    rest = f"\n{more:,} more, which --json lists" if more > 0 else ""
    return table(rows, right=range(names.index("seed"), len(names))) + rest


def _histogram(edges: list[float], counts: list[int]) -> str:
    rows: list[Any] = [("return from", "to", "episodes", "")]
    for low, high, count in zip(edges, edges[1:], counts):
        bar = "#" * -(-count * _BAR_WIDTH // max(counts))
        rows.append((number(low), number(high), f"{count:,}", bar))
    return table(rows, right=(0, 1, 2))


def compared(comparison: Comparison) -> str:
    summaries, histograms = comparison["datasets"], comparison["histograms"]
    paths = [each["path"] for each in summaries]
    sections = [table([["", *paths], *side_by_side(comparison)], range(1, 1 + len(paths)))]
    if edges := histograms[0]["edges"]:
        rows: list[Any] = [("return from", "to", *paths)]
        for at, (low, high) in enumerate(itertools.pairwise(edges)):
            shares = (each["counts"][at] / max(1, sum(each["counts"])) for each in histograms)
            bars = (f"{s:4.0%} {'#' * math.ceil(s * _SHARE_WIDTH)}" if s else "" for s in shares)
            rows.append((number(low), number(high), *bars))
        sections.append(table(rows, right=(0, 1)))
    sections += [f"{s['path']}\n{statistics_table(s['stats'])}" for s in summaries if "stats" in s]
    if html := comparison.get("html"):
        sections.append(f"Wrote {html['path']}.")
    return "\n\n".join(sections)


def columns_table(columns: dict[str, ColumnSummary]) -> str:
    rows: list[Any] = [("column", "shape", "dtype", "size")]
    for path, column in columns.items():
        rows.append((path, tuple(column["shape"]), column["dtype"], size(column["bytes"])))
    return table(rows, right=(3,))


def one_episode(episode: EpisodeSummary) -> str:
    endings = [how for how in ("terminated", "truncated", "unfinished") if episode[how]]
    facts = [(name, number(episode[name])) for name in ("seed", "source", "length", "return")]
    facts += [("task", episode["task"])] if episode["task"] else []
    changes = episode["later_tasks"][:_MOST_ROWS]
    facts += [(f"task from step {each['step']}", each["task"] or "none") for each in changes]
    facts += [("splits", ", ".join(episode["splits"]))] if episode["splits"] else []
    facts += [("ended", " and ".join(endings)), ("reset info", number(episode["reset_info"]))]
    names = ("step", "observation", "action", "reward", "info")
    rows: list[Any] = [names]
    following = 0
    for step in episode["steps"]:
        if step["step"] > following:
            rows.append(("...", "", "", "", ""))
        rows.append([number(step.get(name)) for name in names])
        following = step["step"] + 1
    rows.append(("final", number(episode["final_observation"]), "", "", ""))
    return f"episode {episode['index']}\n{table(facts)}\n\n{table(rows, right=(0,))}"


def padded(batch: BatchSummary) -> str:
    shape = f"{counted(batch['rows'], 'row')} of {counted(batch['length'], 'step')}"
    filled = batch["steps"] / (batch["rows"] * batch["length"])
    rows = [
        ("environment", _distinct(_environment(source["recipe"]) for source in batch["sources"])),
        ("episodes", f"{batch['episodes']:,}"),
        ("steps", f"{batch['steps']:,}, which fill {filled:.1%} of it"),
    ]
    if batch["cut_steps"]:
        rows.append(("cut off", counted(batch["cut_steps"], "step")))
    given = ("discount", "gae", "value_from")
    rows.append(
        (
            "settings",
            _pairs(
                {key: value for key, value in batch.items() if key in given and value is not None}
            ),
        )
    )
    rows += [("returns", spread(batch["returns"])), ("made from", number(batch["digest"]))]
    headline = f"{batch['path']}: a padded batch, {shape}, {size(batch['bytes'])}"
    return f"{headline}\n{table(rows)}\n\n{columns_table(batch['columns'])}"


def statistics_table(stats: dict[str, ColumnStatistics]) -> str:
    names = ("mean", "std", "min", "max")
    rows: list[Any] = [("dimension", *names)]

    def add(path: str, over: str, index: list[int], values: Sequence[Any]) -> None:
        if isinstance(values[0], list):
            for position, members in enumerate(zip(*values)):
                add(path, over, [*index, position], members)
        else:
            labels = {"dimension": index or "", "channel": f" channel {index}", "array": " (all)"}
            rows.append((f"{path}{labels[over]}", *map(number, values)))

    for path, column in stats.items():
        add(path, column["over"], [], [column.get(name) for name in names])
    return table(rows, right=(1, 2, 3, 4))
