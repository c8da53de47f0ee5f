"""What an earlier run left under an output's name, and whether this run can go on from it."""

import json
import re
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

from rlrec.base.errors import RlrecError, warn
from rlrec.base.progress import Progress, silent
from rlrec.datasets.contents import read_index
from rlrec.datasets.identity import identity
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.journal.series import series_of
from rlrec.datasets.manifest import Manifest, Run, Source, Spaces, stored_spaces
from rlrec.datasets.table import StoredTable
from rlrec.values.space_difference import pair_difference, with_widest_bounds
from rlrec.values.spaces import space_from_json
from rlrec.writing.head import Head
from rlrec.writing.output import Output


class Resumed(NamedTuple):
    manifest: Manifest
    """The one that was wanted, with what it inherits from the earlier run."""
    committed: CommitIndex
    head: Head | None


def is_finished(output: Output, wanted: Manifest) -> bool:
    """Whether the dataset under the output's name is already all that was asked for."""
    under_way = output.work.has_episodes() and not output.work.failed.exists()
    if under_way or not output.place.exists():
        return False
    try:
        table = StoredTable(output.place)
        table.release()
        _check_same(output, found := table.manifest, wanted)
    except RlrecError:  # `find_earlier_run` says what is wrong
        return False
    asked = replace(
        found,
        run=_run_of(found) | _run_of(wanted),
        meta=found.meta | wanted.meta,
        compression=wanted.compression or found.compression,
    )
    if asked == found:
        _warn_of_changes(found.sources[0], wanted.sources[0])
    return asked == found


def find_earlier_run(
    output: Output, wanted: Manifest, overwrite: bool, progress: Progress = silent
) -> Resumed | None:
    """None if there is none. One that cannot go on is an error, or with `overwrite` is none."""
    run, head = wanted.run, None
    try:
        if output.work.has_episodes():
            earlier = Manifest.from_text(output.work.run.read(), output.name)
            _check_same(output, earlier, wanted)
            extends = earlier.extends
            index = read_index(output.work, earlier)
        elif output.place.exists():
            table = StoredTable(output.place)
            earlier, extends = table.manifest, table.manifest.digest
            _check_same(output, earlier, wanted)
            # Before any recording, since finishing would give damage a new checksum.
            head = Head(table, progress)
            index = CommitIndex(run)
            index.add_dataset(table)
        else:
            return None
        if run:
            _check_nothing_is_dropped(output, earlier, index, run)
    except RlrecError:
        if not overwrite:
            raise
        return None
    _warn_of_changes(earlier.sources[0], wanted.sources[0])
    inherited = replace(
        wanted,
        meta=earlier.meta | wanted.meta,
        run=run | {"extends": extends} if run else None,
        digest=None if run else extends,
        compression=wanted.compression or earlier.compression,
    )
    return Resumed(inherited, index, head)


def _run_of(manifest: Manifest) -> Run:
    assert manifest.run is not None
    return manifest.run


def _check_same(output: Output, earlier: Manifest, wanted: Manifest) -> None:
    way_out = "Choose another output, or replace it with --overwrite."
    if bool(earlier.run) != bool(wanted.run) or (earlier.history and not earlier.run):
        maker = "collect" if wanted.run else "a Recorder"
        raise RlrecError(f"{output.name} was not made by {maker}, so it cannot go on. {way_out}")
    before, now = (identity(each.sources) | _dealing(each.run) for each in (earlier, wanted))
    differences = [
        f"{name} was {_show(before, name)} and is now {_show(now, name)}"
        for name in before | now
        if before.get(name) != now.get(name)
    ]
    if not differences and not _holds(wanted.spaces, earlier.spaces):
        differences = ["the environment's spaces have changed"]
    inputs = [(each.run or {}).get("input") for each in (earlier, wanted)]
    if not differences and inputs[0] not in (None, inputs[1]):
        differences = ["the input or a script has changed"]
    if differences:
        raise RlrecError(
            f"Cannot resume {output.name} with a different recipe: {'; '.join(differences)}. "
            f"Give the earlier one. {way_out.replace('Choose', 'Else choose')}"
        )


def _holds(now: Spaces, before: Spaces) -> bool:
    """Whether the spaces are the same, or have only got wider bounds."""
    if now == before:
        return True
    new, old = (
        (space_from_json(each["observation"]), space_from_json(each["action"]))
        for each in (now, before)
    )
    if pair_difference(old, new, bounds=False):
        return False
    return stored_spaces(*map(with_widest_bounds, old, new)) == now


def _dealing(run: Run | None) -> dict[str, Any]:
    """What decides which episode has which number, beyond the recipes."""
    if run is None:
        return {}
    found = {
        "first episode": run["first"],
        "the weights of the sources": run.get("weights"),
        "a count for each source": "quotas" in run or None,
        "the digest of the input": run.get("replays"),
    }
    return {name: value for name, value in found.items() if value is not None}


def _show(recipe: dict[str, Any], name: str) -> str:
    return json.dumps(recipe[name], ensure_ascii=False) if name in recipe else "not set"


def _check_nothing_is_dropped(
    output: Output, earlier: Manifest, index: CommitIndex, run: Run
) -> None:
    before = _run_of(earlier)
    settled = [index.settled(each, before["steps"]) for each in series_of(before)]
    counts = [each.episodes if run.get("searches") else len(each.numbers) for each in settled]
    amounts = [("steps", sum(each.steps for each in settled), run["steps"])]
    amounts += zip(repeat("episodes"), counts, run.get("quotas", [run["episodes"]]))
    for unit, held, asked in amounts:
        if asked is not None and asked < held:
            raise RlrecError(
                f"{output.name} already has {held:,} {unit}, more than the {asked:,} asked "
                "for. Ask for at least as many, or take a part with `rlrec select`."
            )


def _warn_of_changes(before: Source, now: Source) -> None:
    changes = [
        f"{name} was {version} and is now {now['versions'].get(name)}"
        for name, version in before["versions"].items()
        if now["versions"].get(name, version) != version
    ]
    if before.get("env_hashes") != now.get("env_hashes"):
        changes.append("the environment's code was edited")
    if unnamed := re.search(r"[\w.:]*<(lambda|locals)>[\w.<>]*", json.dumps(now["recipe"])):
        warn(f"A resume cannot tell whether {unnamed.group()} is the same as before. Make sure.")
    if changes:
        warn(f"Since the earlier run, {'; '.join(changes)}. An unbroken run may differ.")
