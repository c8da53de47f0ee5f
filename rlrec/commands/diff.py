"""`diff`, which finds where two datasets differ, in their transitions and in how they were made."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from rlrec.base.private_paths import as_stored
from rlrec.base.types import Json, JsonObject, Progress, silent
from rlrec.base.wording import listed
from rlrec.commands.results import DiffResult, DiffSide, NamedDifference, ValueDifference
from rlrec.datasets.contents import Contents
from rlrec.datasets.dataset import Dataset, Input, input_contents
from rlrec.datasets.manifest import Manifest, Source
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
        manifests = one.manifest.with_settings(as_stored), other.manifest.with_settings(as_stored)
        are_runs = all(manifest.run for manifest in manifests)
        recipes = _differing(*(_dataset_settings(each, are_runs) for each in manifests))
        recipes += _differing_in_sources(*manifests, _source_settings)
        versions = _differing_in_sources(*manifests, lambda source: source["versions"])
        result = DiffResult(
            ok=one.digest == other.digest, first=_side(one), second=_side(other),
            tolerance=tolerance, first_difference=None, differing_episodes=0, columns={},
            layout=[], recipes=recipes, versions=versions, other_columns=[],
        )  # fmt: skip
        if result["ok"]:
            if one.manifest.columns and other.manifest.columns:
                found = _differing(one.manifest.columns, other.manifest.columns)
                result["other_columns"] = [each["name"] for each in found]
        else:
            _compare_rows(_stored_view(one), _stored_view(other), result, progress)
        for contents in (one, other):  # the rows could be damaged under an intact digest
            contents.view.check(progress)
        return result


def _side(contents: Contents) -> DiffSide:
    """Returns the path, size and digest of one of the two compared datasets."""
    view, place = contents.view, str(contents.place)
    return DiffSide(path=place, episodes=len(view), steps=view.steps, digest=contents.digest)


def _stored_view(contents: Contents) -> View:
    """Returns the view with the dtypes that it would be stored in, as its digest assumes."""
    if contents.stored:
        return contents.view
    return narrowest_dtypes(contents.view, contents.observation_space, contents.action_space)[0]


def _compare_rows(one: View, other: View, result: DiffResult, progress: Progress) -> None:
    """Compares two views' transitions row by row, and fills in what `result` says about them."""
    types = [
        {path: view.schema[path] for path in paths_under(view.schema, *TRANSITION_ROOTS)}
        for view in (one, other)
    ]
    result["layout"] = _differing(*({p: _type_text(t) for p, t in each.items()} for each in types))
    shared = {
        path: kind
        for path, kind in types[0].items()
        if path in types[1] and _are_comparable(kind, types[1][path])
    }
    count, tolerance = min(len(one), len(other)), result["tolerance"]
    differs = one.lengths[:count] != other.lengths[:count]
    has_equal_length = ~differs
    views = [one, other]
    if differs.any() or len(one) != len(other):  # only the steps that both have are compared
        lengths = np.minimum(one.lengths[:count], other.lengths[:count])
        views = [replace(view.select(slice(count)), lengths=lengths) for view in views]
    firsts: dict[str, ValueDifference] = {}

    def note(found: Difference, episodes: np.ndarray, step: int) -> None:
        """Adds a difference to the totals of its column, and remembers the column's first one."""
        differs[episodes] = True
        total = result["columns"].setdefault(found.path, {"rows": 0, "largest": None})
        total["rows"] += len(found.rows)
        if found.largest is not None:
            total["largest"] = max(found.largest, total["largest"] or 0.0)
        first = ValueDifference(
            episode=int(episodes[0]), step=step, column=found.path, first=found.first,
            second=found.second, amount=found.amount,
        )  # fmt: skip
        firsts.setdefault(found.path, first)

    paths = step_paths(shared)
    size = min(view.block_rows(paths) for view in views)
    total = views[0].steps
    for start in range(0, total, size):
        stop = min(start + size, total)
        first, second = (view.read_steps(start, stop, paths) for view in views)
        for found in differences(first, second, stop - start, start, tolerance):
            episodes = views[0].episodes_at(found.rows)
            note(found, episodes, views[0].locate(int(found.rows[0]))[1])
        progress("steps compared", stop, total)

    paths = paths_under(shared, FINAL_OBSERVATIONS)
    size = min(view.block_rows(paths) for view in views)
    for start in range(0, count if paths else 0, size):
        episodes_compared = start + np.flatnonzero(has_equal_length[start : start + size])
        if not len(episodes_compared):
            continue
        first, second = (
            view.select(episodes_compared).read_episodes(0, len(episodes_compared), paths)
            for view in views
        )
        for found in differences(first, second, len(episodes_compared), 0, tolerance):
            note(
                found,
                episodes_compared[found.rows],
                int(one.lengths[episodes_compared[found.rows[0]]]),
            )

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


def _are_comparable(one: ColumnType, other: ColumnType) -> bool:
    return one.is_text == other.is_text and one.shape == other.shape


def _type_text(kind: ColumnType) -> str:
    return f"{kind.dtype} {kind.shape}" if kind.shape else kind.dtype


def _differing(first: Mapping[str, Json], second: Mapping[str, Json]) -> list[NamedDifference]:
    """Returns the keys whose values differ between two mappings, each with both values."""
    return [
        NamedDifference(name=name, first=first.get(name), second=second.get(name))
        for name in {**first, **second}
        if canonical(first.get(name)) != canonical(second.get(name))
    ]


def _differing_in_sources(
    one: Manifest, other: Manifest, read: Callable[[Source], JsonObject]
) -> list[NamedDifference]:
    """Compares what `read` gives for each pair of sources with the same index.

    A difference that several pairs share is listed once, with the indices of those sources.
    """
    pairs = list(zip(one.sources, other.sources))
    sources_of: dict[str, tuple[NamedDifference, list[int]]] = {}
    for number, (first, second) in enumerate(pairs):
        for each in _differing(read(first), read(second)):
            sources_of.setdefault(canonical(each), (each, []))[1].append(number)
    for each, numbers in sources_of.values():
        if len(numbers) < len(pairs):
            each["name"] += f" of source {listed(numbers, 3)}"
    return [each for each, _ in sources_of.values()]


def _dataset_settings(manifest: Manifest, with_run: bool) -> JsonObject:
    """Returns the settings that belong to a whole dataset and not to one of its sources."""
    settings: JsonObject = {"sources": len(manifest.sources)}
    if with_run and manifest.run:
        for name in ("episodes", "steps", "shard", "weights", "quotas"):
            settings[name] = manifest.run.get(name)
    settings["skipped episodes"] = [each["episode"] for each in manifest.failures] or None
    commands = [
        {"command": each["command"], **each["options"], "hash": each.get("script_hash")}
        for each in manifest.history
    ]
    history = [{k: v for k, v in each.items() if v is not None} for each in commands]
    return settings | {"history": history or None}


def _source_settings(source: Source) -> JsonObject:
    """Returns a source's recipe, the description of its policy and the hashes of its code."""
    policy = {f"policy {key}": value for key, value in source["policy"].items()}
    if "policy" in source["recipe"]:
        policy.pop("policy name")
    hashes = {key: value or None for key, value in source.items() if key.endswith("_hashes")}
    return source["recipe"] | policy | hashes
