"""The rows of a comparison, which the terminal and the report share."""

from collections.abc import Iterator

from rlrec.base.wording import listed, number, size
from rlrec.commands.results import Comparison, DatasetSummary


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
