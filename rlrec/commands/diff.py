"""`diff`: where the transitions of two datasets differ, and how they were made differently."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rlrec.base.private_paths import as_stored
from rlrec.base.types import Progress, silent
from rlrec.base.wording import listed
from rlrec.commands.results import DiffResult, DiffSide, NamedDifference, ValueDifference
from rlrec.datasets.contents import Contents
from rlrec.datasets.dataset import Dataset, Input, input_contents
from rlrec.datasets.manifest import Manifest
from rlrec.datasets.narrowing import narrowest_dtypes
from rlrec.datasets.provenance import canonical
from rlrec.datasets.view import View
from rlrec.values.columns import (
    FINAL_OBSERVATIONS,
    LENGTHS,
    TRANSITION_ROOTS,
    ColumnType,
    paths_under,
)
from rlrec.values.differences import Difference, check_tolerance, differences
from rlrec.values.schema import step_paths


def diff(
    first: Input,
    second: Input,
    *,
    tolerance: float | None = None,
    allow_incomplete: bool = False,
    progress: Progress = silent,
) -> DiffResult:
    """Finds where the transitions of two datasets differ, pairing episodes by their index.

    Args:
        first: One dataset, as a path, a folder, a glob or a `Dataset`.
        second: The dataset to compare it with.
        tolerance: How far floats may differ and still count as equal, relative to their size if
            that is above 1. By default they must be identical.
        allow_incomplete: Whether to accept an input that is a stopped run or lacks shards.
        progress: A function that is called with what is being counted, how many are done, and the
            total.

    Returns:
        The dict that `rlrec diff --json` prints. Its `ok` says whether the transitions are equal,
        and `first_difference` where they first are not.
    """
    tolerance = check_tolerance(tolerance)
    one, other = input_contents(first, allow_incomplete), input_contents(second, allow_incomplete)
    with Dataset(one), Dataset(other):
        recipes, versions = _settings_that_differ(
            *(each.manifest.with_settings(as_stored) for each in (one, other))
        )
        result = DiffResult(
            ok=one.digest == other.digest, first=_side(one), second=_side(other),
            tolerance=tolerance, first_difference=None, differing_episodes=0, columns={},
            layout=[], recipes=recipes, versions=versions, other_columns=[],
        )  # fmt: skip
        if result["ok"]:
            columns = one.manifest.columns, other.manifest.columns
            result["other_columns"] = [
                each["name"] for each in _differing(*columns) if all(columns)
            ]
        else:
            _compare(_stored_view(one), _stored_view(other), result, progress)
        for contents in (one, other):  # a digest in a manifest says nothing of the rows
            contents.view.check(progress)
        return result


def _side(contents: Contents) -> DiffSide:
    view, place = contents.view, str(contents.place)
    return DiffSide(path=place, episodes=len(view), steps=view.steps, digest=contents.digest)


def _stored_view(contents: Contents) -> View:
    """A part of a dataset has the types that it would be written in, as in its digest."""
    if contents.stored:
        return contents.view
    return narrowest_dtypes(contents.view, contents.observation_space, contents.action_space)[0]


def _compare(one: View, other: View, result: DiffResult, progress: Progress) -> None:
    types = [
        {path: view.schema[path] for path in paths_under(view.schema, *TRANSITION_ROOTS)}
        for view in (one, other)
    ]
    result["layout"] = _differing(*({p: _named(t) for p, t in each.items()} for each in types))
    shared = {
        path: kind
        for path, kind in types[0].items()
        if path in types[1] and _form(kind) == _form(types[1][path])
    }
    count, tolerance = min(len(one), len(other)), result["tolerance"]
    differs = one.lengths[:count] != other.lengths[:count]
    is_as_long = ~differs
    views = [one, other]
    if differs.any() or len(one) != len(other):  # of two episodes, the steps that both have
        lengths = np.minimum(one.lengths[:count], other.lengths[:count])
        views = [replace(view.select(slice(count)), lengths=lengths) for view in views]
    firsts: dict[str, ValueDifference] = {}

    def note(found: Difference, episodes: np.ndarray, step: int) -> None:
        differs[episodes] = True
        total = result["columns"].setdefault(found.path, {"rows": 0, "largest": None})
        total["rows"] += len(found.rows)
        total["largest"] = max({total["largest"], found.largest} - {None}, default=None)  # type: ignore[type-var]
        first = ValueDifference(
            episode=int(episodes[0]), step=step, column=found.path, first=found.first,
            second=found.second, amount=found.amount,
        )  # fmt: skip
        firsts.setdefault(found.path, first)

    paths = step_paths(shared)
    size = min(view.block_rows(paths) for view in views)
    for start in range(0, total := views[0].steps, size):
        stop = min(start + size, total)
        first, second = (view.read_steps(start, stop, paths) for view in views)
        for found in differences(first, second, stop - start, start, tolerance):
            episodes = views[0].episodes_at(found.rows)
            note(found, episodes, views[0].locate(int(found.rows[0]))[1])
        progress("steps compared", stop, total)

    paths = paths_under(shared, FINAL_OBSERVATIONS)
    size = min(view.block_rows(paths) for view in views)
    for start in range(0, count if paths else 0, size):
        if not len(own := start + np.flatnonzero(is_as_long[start : start + size])):
            continue
        first, second = (view.select(own).read_episodes(0, len(own), paths) for view in views)
        for found in differences(first, second, len(own), 0, tolerance):
            note(found, own[found.rows], int(one.lengths[own[found.rows[0]]]))

    if len(one) != len(other):
        here, there = (str(v.lengths[count]) if len(v) > count else "nothing" for v in (one, other))
        firsts[LENGTHS] = ValueDifference(
            episode=count, step=0, column=LENGTHS, first=here, second=there, amount=None
        )
    in_order = (firsts[path] for path in types[0] if path in firsts)
    result["first_difference"] = min(
        in_order, key=lambda each: (each["episode"], each["step"]), default=None
    )
    result["differing_episodes"] = int(differs.sum()) + abs(len(one) - len(other))
    all_compared = len(shared) == len(types[0]) == len(types[1])
    result["ok"] = tolerance is not None and all_compared and not result["differing_episodes"]


def _form(kind: ColumnType) -> tuple[Any, ...]:
    return kind.is_text, kind.shape


def _named(kind: ColumnType) -> str:
    return f"{kind.dtype} {kind.shape}" if kind.shape else kind.dtype


def _differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[NamedDifference]:
    return [
        NamedDifference(name=name, first=first.get(name), second=second.get(name))
        for name in {**first, **second}
        if canonical(first.get(name)) != canonical(second.get(name))
    ]


def _settings_that_differ(*manifests: Manifest) -> tuple[list[NamedDifference], ...]:
    """In the recipes, and in the versions. What differs alike in several sources comes once."""
    are_runs = all(manifest.run for manifest in manifests)
    recipes = _differing(*(dict(_of_the_whole(each, are_runs)) for each in manifests))
    versions: list[NamedDifference] = []
    pairs = list(zip(*(manifest.sources for manifest in manifests)))
    for found, read in ((recipes, _recipe), (versions, lambda source: source["versions"])):
        sources_of: dict[str, tuple[NamedDifference, list[int]]] = {}
        for number, pair in enumerate(pairs):
            for each in _differing(*map(read, pair)):
                sources_of.setdefault(canonical(each), (each, []))[1].append(number)
        for each, numbers in sources_of.values():
            where = "" if len(numbers) == len(pairs) else f" of source {listed(numbers, 3)}"
            found.append(each | {"name": each["name"] + where})
    return recipes, versions


def _of_the_whole(manifest: Manifest, is_run: bool) -> Iterator[tuple[str, Any]]:
    yield "sources", len(manifest.sources)
    for name in ("episodes", "steps", "shard", "weights", "quotas") * is_run:
        yield name, dict(manifest.run or {}).get(name)
    yield "skipped episodes", [each["episode"] for each in manifest.failures] or None
    made_by = [
        {"command": each["command"], **each["options"], "hash": each.get("script_hash")}
        for each in manifest.history
    ]
    yield "history", [{k: v for k, v in each.items() if v is not None} for each in made_by] or None


def _recipe(source: Any) -> dict[str, Any]:
    recipe = source["recipe"]
    policy = {f"policy {key}": value for key, value in source["policy"].items()}
    if "policy" in recipe:
        policy.pop("policy name")
    hashes = {key: value or None for key, value in source.items() if key.endswith("_hashes")}
    return recipe | policy | hashes
