"""What an earlier run left under an output's name, and whether this run can go on from it."""

import json
import shlex
from dataclasses import replace
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from rlrec.base.credentials import HIDDEN
from rlrec.base.errors import RlrecError, warn
from rlrec.base.types import JsonObject, Progress, silent
from rlrec.datasets.contents import Contents, read_index
from rlrec.datasets.fingerprints import (
    Fingerprint,
    as_variant,
    causes,
    edits,
    latest_sources,
    policy_or_opengl_changes,
    upgrades,
)
from rlrec.datasets.identity import identity, recipe_changes
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.journal.series import series_of
from rlrec.datasets.manifest import Manifest, Run, Source, Spaces, stored_spaces
from rlrec.datasets.predicate import Predicate
from rlrec.datasets.table import StoredTable
from rlrec.datasets.units import Joinable, unlike_units
from rlrec.datasets.view import View
from rlrec.options.declare import options_of
from rlrec.options.recipe import SourceSettings
from rlrec.recording.changes import ALLOW_CHANGES
from rlrec.recording.plan import RunPlan
from rlrec.recording.trials import change_since, spread, take_traces
from rlrec.values.columns import SEEDS, SOURCES, Schema
from rlrec.values.space_difference import pair_difference, with_widest_bounds
from rlrec.values.spaces import space_from_json
from rlrec.writing.head import Head
from rlrec.writing.output import Output


class Resumed(NamedTuple):
    """What a run takes over from the earlier run that it continues."""

    manifest: Manifest
    """This run's manifest, with what it inherits from the earlier run."""
    committed: CommitIndex
    head: Head | None


class Earlier(NamedTuple):
    """What is already at the output's path: a stopped run, or a finished dataset."""

    manifest: Manifest
    committed: CommitIndex
    finished: StoredTable | None


# The settings that --allow-changes lets differ, apart from those of further sources.
_CHANGEABLE = {each.name for each in options_of(SourceSettings)} | {"num_envs", "script files"}
_WAY_OUT = "Else choose another output, or replace it with --overwrite."
_JUDGED_EPISODES, _JUDGEMENTS, _REPLAYED_EPISODES = 16, 4, 3


def is_finished(output: Output, wanted: Manifest, plan: RunPlan, reruns: bool = True) -> bool:
    """Returns whether the dataset under the output's name is already all that was asked for.

    With `reruns`, some of its episodes must also come out of `plan` as they are stored.
    """
    under_way = output.work.has_episodes() and not output.work.failed.exists()
    if under_way or not output.place.exists():
        return False
    try:
        earlier = _finished_dataset(output, wanted, plan.options.allow_changes)
        stored = earlier.manifest
        updated = replace(
            stored,
            run=_run_of(stored) | _run_of(wanted),
            meta=stored.meta | wanted.meta,
            compression=wanted.compression or stored.compression,
        )
        if updated != stored:
            return False
        if reruns and not plan.options.allow_changes:
            needs_new_source(output, earlier, wanted, plan)
    except RlrecError:  # `find_earlier_run` says what is wrong
        return False
    return True


def read_earlier(output: Output, wanted: Manifest, allow_changes: bool) -> Earlier | None:
    """Returns the stopped run or finished dataset at the output's path, or None.

    It raises if a run with the manifest `wanted` cannot continue it.
    """
    if output.work.has_episodes():
        manifest = Manifest.from_text(output.work.run.read(), output.name)
        _check_recipe(output, manifest, wanted, allow_changes)
        earlier = Earlier(manifest, read_index(output.work, manifest), None)
    elif output.place.exists():
        earlier = _finished_dataset(output, wanted, allow_changes)
    else:
        return None
    if wanted.run:
        _check_nothing_is_dropped(output, earlier.manifest, earlier.committed, wanted.run)
    return earlier


def _finished_dataset(output: Output, wanted: Manifest, allow_changes: bool) -> Earlier:
    """Indexes the finished dataset at the output's path. Raises if its settings differ."""
    table, index = StoredTable(output.place), CommitIndex(wanted.run)
    try:
        _check_recipe(output, table.manifest, wanted, allow_changes)
        index.add_dataset(table)
    finally:
        table.release()
    return Earlier(table.manifest, index, table)


def find_earlier_run(
    output: Output,
    wanted: Manifest,
    overwrite: bool,
    progress: Progress = silent,
    plan: RunPlan | None = None,
) -> Resumed | None:
    """Returns the earlier run to continue, with the merged manifest, or None if there is none.

    An earlier run that cannot be continued raises an error or, with `overwrite`, is ignored. A
    `Recorder` has no `plan`, since only its caller can run an episode.
    """
    try:
        earlier = read_earlier(output, wanted, bool(plan and plan.options.allow_changes))
        if earlier is None:
            return None
        # Before any recording, since finishing would give damage a new checksum.
        head = Head(earlier.finished, progress) if earlier.finished else None
        is_changed = plan is not None and needs_new_source(
            output, earlier, wanted, plan, goes_on=True
        )
    except RlrecError:
        if not overwrite:
            raise
        return None
    before, run = earlier.manifest, wanted.run
    latest = latest_sources(before.sources)
    if plan and is_changed:
        new = as_variant(Fingerprint(wanted.sources, take_traces(plan)), after=latest[0])
        sources = before.sources + new
    else:
        mark: Any = {"variant": latest[0]["variant"]} if "variant" in latest[0] else {}
        continued = [
            new | mark | _first_versions(old, new) for old, new in zip(latest, wanted.sources)
        ]
        sources = before.sources[: -len(latest)] + continued
    if run and "recipe" in (shard := _run_of(before).get("shard", {})):
        run = run | {"shard": run["shard"] | {"recipe": shard["recipe"]}}
    extends = before.digest if earlier.finished else before.extends
    inherited = replace(
        wanted,
        sources=sources,
        meta=before.meta | wanted.meta,
        run=run | {"extends": extends} if run else None,
        digest=None if run else extends,
        compression=wanted.compression or before.compression,
    )
    return Resumed(inherited, earlier.committed, head)


def _first_versions(earlier: Source, later: Source) -> Any:
    """Returns an entry with the original version of each package that has since changed, or {}."""
    first = earlier["versions"] | earlier.get("first_versions", {})
    changed = {
        name: each for name, each in first.items() if later["versions"].get(name, each) != each
    }
    return {"first_versions": changed} if changed else {}


def needs_new_source(
    output: Output, earlier: Earlier, wanted: Manifest, plan: RunPlan, *, goes_on: bool = False
) -> bool:
    """Returns whether the environment or the policy has changed since the earlier run.

    A change raises an error unless --allow-changes is given, which lists it as a new source in the
    manifest. `goes_on` says that more episodes are to be recorded.
    """
    before, now = latest_sources(earlier.manifest.sources), wanted.sources
    if problem := plan.options.vector and _why_simulator_cannot_go_on(earlier, plan):
        if not goes_on:
            return False
        raise RlrecError(
            f"Cannot resume {output.name}. {problem} To keep its episodes, run `rlrec concat "
            f"{shlex.quote(str(output.name))} --allow-incomplete -o NEW{output.name.suffix}`, and "
            "record further ones with another --seed and another output."
        )
    change = next(policy_or_opengl_changes(before, now), None)
    change = change or "; ".join(recipe_changes(identity(before), identity(now)).values())
    if not change and (wrapper := plan.carried_statistics):
        change = f"the statistics of the wrapper {wrapper} are gone" if goes_on else None
    elif not change and earlier.committed.entries["length"].any():
        change = _change_in_episodes(earlier, now, plan)
    if not change:
        if harmless_changes := "; ".join(upgrades(before, now) + edits(before, now)):
            warn(f"Since the earlier run, {harmless_changes}. The stored episodes show no change.")
        return False
    if earlier.committed.entries["length"].any():
        _check_units(output, earlier.manifest, wanted, earlier.committed.view().schema)
    if not plan.options.allow_changes:
        raise RlrecError(
            f"Cannot resume {output.name}, since it was recorded with another policy or "
            f"environment: {change}. {ALLOW_CHANGES} {_WAY_OUT}"
        )
    return True


def _why_simulator_cannot_go_on(earlier: Earlier, plan: RunPlan) -> str | None:
    """Returns why a vector environment's earlier run cannot be resumed, or None if it can."""
    schema = earlier.committed.view().schema if earlier.committed.entries["length"].any() else {}
    if SEEDS in schema and schema[SEEDS].masked:
        return "An earlier rlrec recorded it, which gave a simulator's episodes no seeds."
    return plan.why_not_splittable


def _change_in_episodes(earlier: Earlier, now: list[Source], plan: RunPlan) -> str | None:
    """Reruns some stored episodes, and describes one that now comes out otherwise, or None."""
    before, view = latest_sources(earlier.manifest.sources), earlier.committed.view()
    first, is_edited = len(earlier.manifest.sources) - len(before), bool(edits(before, now))
    try:
        of_latest_sources = np.flatnonzero(view.column(SOURCES).values >= first)
        change = change_since(plan, view, dict(enumerate(before, first)), is_edited)
        if not plan.can_be_tried and len(of_latest_sources):
            as_now = replace(earlier.manifest, sources=earlier.manifest.sources[:first] + now)
            sample = Contents(view, as_now).select(spread(of_latest_sources, _REPLAYED_EPISODES))
            change = plan.change_in_replay(sample)
        if change:
            return change + causes(before, now)
        # Any other function is named by its file, whose content the recipe holds.
        if plan.options.where and (is_edited or any(map(callable, plan.options.where))):
            judged = view.select(spread(of_latest_sources, _JUDGED_EPISODES))
            if _turns_down(plan, earlier.manifest, judged):
                return "--where now turns down episodes that it holds"
        return None
    finally:
        view.release()


def _turns_down(plan: RunPlan, manifest: Manifest, sample: View) -> bool:
    """Returns whether --where rejects some of these stored episodes, the same ones each time."""
    predicate, everyone = Predicate(plan.options), np.ones(len(sample), bool)
    contents = Contents(sample, manifest)
    verdicts = (predicate.meet_functions(contents, everyone) for _ in range(_JUDGEMENTS))
    first = next(verdicts)
    # A function that answers at random proves nothing.
    return not first.all() and all(np.array_equal(first, later) for later in verdicts)


def _check_units(output: Output, earlier: Manifest, wanted: Manifest, schema: Schema) -> None:
    """Refuses to add values of another scale or meaning, even with --allow-changes."""
    parts = Joinable(output.name, earlier, schema), Joinable("this run", wanted, schema)
    if unlike := unlike_units(parts, is_one_run=True):
        raise RlrecError(
            f"Cannot resume. {unlike} Choose another output, or replace it with --overwrite."
        )


def _run_of(manifest: Manifest) -> Run:
    assert manifest.run is not None
    return manifest.run


def _check_recipe(output: Output, earlier: Manifest, wanted: Manifest, allow_changes: bool) -> None:
    """Refuses to resume with other settings, except those that --allow-changes covers."""
    if bool(earlier.run) != bool(wanted.run) or (earlier.history and not earlier.run):
        maker = "collect" if wanted.run else "a Recorder"
        raise RlrecError(
            f"{output.name} was not made by {maker}, so it cannot go on. Choose another output, "
            "or replace it with --overwrite."
        )
    before, now = (
        identity(latest_sources(each.sources)) | _numbering_settings(each.run)
        for each in (earlier, wanted)
    )
    changes = recipe_changes(before, now)
    if not _are_same_or_wider(wanted.spaces, earlier.spaces):
        changes["spaces"] = "the environment's spaces have changed"
    inputs = [each.run and each.run.get("input") for each in (earlier, wanted)]
    if inputs[0] not in (None, inputs[1]):
        changes["input"] = "the input or a script has changed"
    if HIDDEN in json.dumps(before.get("env_args")) and "env_args" in changes:
        changes["env_args"] += f", where {HIDDEN} stands for a credential that --env-arg must give"
    is_collect = wanted.run is not None and "replays" not in wanted.run
    can_change = is_collect and all(
        name in _CHANGEABLE or name.startswith("source ") for name in changes
    )
    if changes and not (allow_changes and can_change):
        edited = edits(latest_sources(earlier.sources), wanted.sources)
        differences = "; ".join([*edited, *changes.values()])
        raise RlrecError(
            f"Cannot resume {output.name} with a different recipe: {differences}. "
            f"Give the earlier one. {f'{ALLOW_CHANGES} ' if can_change else ''}{_WAY_OUT}"
        )


def _are_same_or_wider(now: Spaces, before: Spaces) -> bool:
    """Returns whether the spaces are the same, or have only got wider bounds."""
    if now == before:
        return True
    new, old = (
        (space_from_json(each["observation"]), space_from_json(each["action"]))
        for each in (now, before)
    )
    if pair_difference(old, new, bounds=False):
        return False
    return stored_spaces(*map(with_widest_bounds, old, new)) == now


def _numbering_settings(run: Run | None) -> JsonObject:
    """Returns the settings, beyond the recipes, that decide which episode has which number."""
    if run is None:
        return {}
    found = {
        "first episode": run["first"],
        "the weights of the sources": run.get("weights"),
        "a count for each source": "quotas" in run or None,
        "the digest of the input": run.get("replays"),
    }
    return {name: value for name, value in found.items() if value is not None}


def _check_nothing_is_dropped(
    output: Output, earlier: Manifest, index: CommitIndex, run: Run
) -> None:
    """Refuses to resume with fewer episodes or steps than the output already has."""
    before = _run_of(earlier)
    settled = [index.settled(each, before["steps"]) for each in series_of(before)]
    counts = [each.episodes if run.get("searches") else len(each.numbers) for each in settled]
    amounts = [("steps", sum(each.steps for each in settled), run["steps"])]
    amounts += zip(repeat("episodes"), counts, run.get("quotas", [run["episodes"]]))
    for noun, recorded, asked in amounts:
        if asked is not None and asked < recorded:
            raise RlrecError(
                f"{output.name} already has {recorded:,} {noun}, more than the {asked:,} asked "
                "for. Ask for at least as many, or take a part with `rlrec select`."
            )
