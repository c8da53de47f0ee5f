"""What an earlier run left under an output's name, and whether this run can go on from it."""

import json
import re
from dataclasses import replace
from typing import Any

from rlrec.base.errors import RlrecError, warn
from rlrec.datasets.contents import read_index
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.manifest import Manifest
from rlrec.datasets.table import StoredTable
from rlrec.recording.recipe import identity
from rlrec.writing.output import Output


def find_earlier_run(
    output: Output, wanted: Manifest, overwrite: bool
) -> tuple[Manifest, CommitIndex] | None:
    """`wanted`, with what it inherits from the earlier run, and the episodes already there.

    None if there is none. One that cannot go on is an error, or with `overwrite` counts as none.
    """
    run = wanted.run or {}
    try:
        if output.work.has_episodes():
            earlier = Manifest.from_text(output.work.run.read(), output.name)
            _check_same(output, earlier, wanted)
            extends = (earlier.run or {}).get("extends")
            ledger = read_index(output.place, output.work, earlier)
        elif output.place.exists():
            table = StoredTable(output.place)
            earlier, extends = table.manifest, table.manifest.digest
            _check_same(output, earlier, wanted)
            ledger = CommitIndex(run["first"])
            ledger.add_dataset(table)
        else:
            return None
        _check_nothing_is_dropped(output, earlier, ledger, run)
    except RlrecError:
        if not overwrite:
            raise
        return None
    _warn_of_changes(earlier.sources[0], wanted.sources[0])
    inherited = replace(
        wanted,
        meta=earlier.meta | wanted.meta,
        run=run | {"extends": extends},
        compression=wanted.compression or earlier.compression,
    )
    return inherited, ledger


def _check_same(output: Output, earlier: Manifest, wanted: Manifest) -> None:
    way_out = "Choose another output, or replace it with --overwrite."
    if earlier.run is None:
        raise RlrecError(f"{output.name} was not made by collect, so it cannot go on. {way_out}")
    before, now = (
        identity(each.sources) | {"first episode": (each.run or {})["first"]}
        for each in (earlier, wanted)
    )
    differences = [
        f"{name} was {_show(before, name)} and is now {_show(now, name)}"
        for name in before | now
        if before.get(name) != now.get(name)
    ]
    if not differences and earlier.spaces != wanted.spaces:
        differences = ["the environment's spaces have changed"]
    if differences:
        raise RlrecError(
            f"Cannot resume {output.name} with a different recipe: {'; '.join(differences)}. "
            f"Give the earlier one. {way_out.replace('Choose', 'Else choose')}"
        )


def _show(recipe: dict[str, Any], name: str) -> str:
    return json.dumps(recipe[name], ensure_ascii=False) if name in recipe else "not set"


def _check_nothing_is_dropped(
    output: Output, earlier: Manifest, ledger: CommitIndex, run: dict[str, Any]
) -> None:
    count = ledger.unbroken((earlier.run or {}).get("steps"))
    held = {"episodes": count, "steps": int(ledger.lengths[:count].sum())}
    for unit, amount in held.items():
        if run[unit] is not None and run[unit] < amount:
            raise RlrecError(
                f"{output.name} already has {amount:,} {unit}, more than the {run[unit]:,} asked "
                "for. Ask for at least as many, or take a part with `rlrec select`."
            )


def _warn_of_changes(before: dict[str, Any], now: dict[str, Any]) -> None:
    changes = [
        f"{name} was {version} and is now {now['versions'].get(name)}"
        for name, version in before["versions"].items()
        if now["versions"].get(name, version) != version
    ]
    if before["env_hashes"] != now["env_hashes"]:
        changes.append("the environment's code was edited")
    if unnamed := re.search(r"[\w.:]*<(lambda|locals)>[\w.<>]*", json.dumps(now["recipe"])):
        warn(f"A resume cannot tell whether {unnamed.group()} is the same as before. Make sure.")
    if changes:
        warn(f"Since the earlier run, {'; '.join(changes)}. An unbroken run may differ.")
