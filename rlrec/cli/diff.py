"""`rlrec diff`."""

import json
from typing import Any

import click

import rlrec
from rlrec.base.wording import counted, number
from rlrec.cli.command import command
from rlrec.cli.flags import incomplete_option, tolerance_option
from rlrec.cli.help import Command
from rlrec.cli.text import table
from rlrec.commands.results import DiffResult, NamedDifference, ValueDifference

_EXAMPLES = {
    "Find the first step at which two datasets differ": "rlrec diff random.h5 random.zarr",
    "Allow for the rounding of another machine": (
        "rlrec diff random.h5 random.zarr --tolerance 1e-6"
    ),
}
_MOST_ROWS, _LONGEST_VALUE = 20, 100


def _render(result: DiffResult) -> str:
    sides = {"A": result["first"], "B": result["second"]}
    rows = [
        (name, each["path"], counted(each["episodes"], "episode"), counted(each["steps"], "step"))
        for name, each in sides.items()
    ]
    digests = [f"digest {each['digest']}" for each in sides.values()]
    sections = [_verdict(result), table([(*row, each) for row, each in zip(rows, digests)])]
    if columns := result["columns"]:
        lines = [(p, f"{c['rows']:,}", number(c["largest"])) for p, c in columns.items()]
        sections.append(_cut([("column", "rows that differ", "by at most"), *lines], (1, 2)))
    for title, found in (
        ("column", result["layout"]),
        ("recipe", result["recipes"]),
        ("version", result["versions"]),
    ):
        if found:
            sections.append(_cut([(title, "A", "B"), *map(_row, found)]))
    if not (result["ok"] or result["recipes"] or result["versions"]):
        sections.append(
            "The recipes and the versions are the same. Look for another CPU, or for randomness "
            "that the seed does not reach."
        )
    if others := result["other_columns"]:
        sections.append(f"Outside the digest, these differ: {', '.join(others)}.")
    return "\n\n".join(sections)


def _verdict(result: DiffResult) -> str:
    if result["ok"]:
        is_exact = result["first"]["digest"] == result["second"]["digest"]
        return f"The transitions are equal{'' if is_exact else ' within the tolerance'}."
    if (first := result["first_difference"]) is None:
        return "The columns differ in shape or type, and in no value that both datasets have."
    count = counted(result["differing_episodes"], "episode")
    return f"The transitions differ in {count}, first at {_first(first)}"


def _first(found: ValueDifference) -> str:
    if found["column"] == "episodes/lengths":
        return f"episode {found['episode']}, which only {'AB'[found['first'] == 'nothing']} has."
    amount = "" if found["amount"] is None else f", a difference of {found['amount']:.3g}"
    return (
        f"episode {found['episode']}, step {found['step']}:\n{found['column']} holds "
        f"{found['first']} in A and {found['second']} in B{amount}."
    )


def _row(found: NamedDifference) -> tuple[str, ...]:
    def shown(value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return (
            "-" if value is None else text[:_LONGEST_VALUE] + "..." * (len(text) > _LONGEST_VALUE)
        )

    return found["name"], shown(found["first"]), shown(found["second"])


def _cut(rows: list[Any], right: tuple[int, ...] = ()) -> str:
    more = len(rows) - 1 - _MOST_ROWS
    return table(rows[: 1 + _MOST_ROWS], right) + f"\n{more:,} more, which --json lists" * (
        more > 0
    )


@click.command(cls=Command, examples=_EXAMPLES)
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@tolerance_option
@incomplete_option
@command(_render)
def diff(**options: Any) -> DiffResult:
    """Say where two datasets' transitions differ, and exit with 1 if they do."""
    return rlrec.diff(**options)
