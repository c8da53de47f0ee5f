"""Whether the columns of several datasets are in the same units, as far as their recipes tell."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from rlrec.base.loading import split_arguments
from rlrec.base.wording import listed
from rlrec.datasets.identity import without_folder
from rlrec.datasets.manifest import Manifest, Source, recipe_of_source
from rlrec.datasets.old_versions import has_scaled_values, is_before_0_3
from rlrec.datasets.provenance import canonical, transformed, transformer_of
from rlrec.filters.chain import runs_user_code
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, VALUES, Schema, paths_under

# The built-in filters and Gymnasium's wrappers that leave a shape alone and change its numbers.
_RESCALING = {
    OBSERVATIONS: ("normalize", "NormalizeObservation", "RescaleObservation"),
    ACTIONS: ("scale-actions", "RescaleAction"),
    REWARDS: ("clip-rewards", "scale-rewards", "ClipReward", "NormalizeReward"),
}
_LONGEST_NAME = 80
ELEMENT_NAMES = "feature_names"
"""The key in an imported dataset's `meta` of the names of joints and the like, by feature."""


class Joinable(NamedTuple):
    """A dataset or a run that is about to be joined with others, with a name for messages."""

    name: object
    manifest: Manifest
    schema: Schema


class _Change(NamedTuple):
    """A filter, wrapper or transform that has changed the numbers of a column."""

    name: str
    content: str = ""
    """A hash that tells apart two changes of the same name."""


def unlike_units(parts: Sequence[Joinable], is_one_run: bool = False) -> str | None:
    """Returns a sentence on the first column that the datasets have on different scales, or None.

    A column's units are the filters, wrappers and transforms that have changed its numbers. With
    `is_one_run`, a wrapper's running statistics count as unchanged, since they drift there anyway.
    """
    parts = [next(twins) for _, twins in itertools.groupby(parts, _what_tells_units)]
    for root in (*_RESCALING, VALUES):
        with_column = [part for part in parts if paths_under(part.schema, root)]
        units = [
            {_changes(source, part.manifest, root, is_one_run) for source in part.manifest.sources}
            for part in with_column
        ]
        for other, other_units in zip(with_column, units):
            first = with_column[0]
            is_same_range = first.manifest.spaces["action"] == other.manifest.spaces["action"]
            if root == ACTIONS and is_same_range:  # scaling to ±1 changes nothing that was ±1
                is_alike = _without_rescaling(other_units) == _without_rescaling(units[0])
            else:
                is_alike = other_units == units[0]
            if not is_alike:
                there, here = _described(units[0]), _described(other_units)
                if here == there:
                    here += ", but from another version of its file or other statistics"
                return (
                    f"The {root} of {first.name} are {there}, and those of {other.name} are {here}."
                )
    return _unlike_elements(parts)


def _unlike_elements(parts: Sequence[Joinable]) -> str | None:
    """Returns a sentence on the first vector whose elements the datasets name differently.

    The elements are such things as a robot's joints. It returns None if all the names agree.
    """
    firsts: dict[str, tuple[object, object]] = {}
    for part in parts:
        given = part.manifest.meta.get(ELEMENT_NAMES)
        for feature, names in given.items() if isinstance(given, dict) else ():
            owner, known = firsts.setdefault(feature, (part.name, names))
            if names != known:
                return f"The parts of {feature} are {known} in {owner}, but {names} in {part.name}."
    return None


def _what_tells_units(part: Joinable) -> tuple[object, ...]:
    """Returns all that decides the scale of a dataset's columns, as a key to compare by."""
    manifest = part.manifest
    names = manifest.meta.get(ELEMENT_NAMES)
    return part.schema.keys(), manifest.sources, manifest.history, manifest.spaces, names


def _changes(
    source: Source, manifest: Manifest, root: str, is_one_run: bool
) -> tuple[_Change, ...]:
    """Returns what has changed a column's numbers since the environment or policy gave them."""
    recipe = recipe_of_source(source)
    found = _transforms(source, manifest) if transformed(source, root) else []
    if root == VALUES:
        if has_scaled_values(source):
            content = source["policy"].get("hash") or ""
            found.append(_Change("VecNormalize's scaling of the rewards", content))
        return tuple(found)
    if root == REWARDS and _clips_atari_rewards(source):
        found.append(_Change("clip-rewards"))
    for spec in recipe.wrappers:
        path, arguments = split_arguments(spec)
        if (name := path.rpartition(":")[2]) in _RESCALING[root]:
            given = ", ".join(f"{key}={arguments[key]!r}" for key in sorted(arguments))
            has_statistics = name.startswith("Normalize") and not is_one_run
            run = hashlib.sha256(canonical(source).encode()).hexdigest() if has_statistics else ""
            found.append(_Change(f"{name}({given})", run))
    for spec in [*recipe.filters, *source.get("later_filters", [])]:
        if runs_user_code([spec]):
            name = f"{without_folder(spec)}, if that filter touches them"
            found.append(_Change(name, canonical(sorted(set(source.get("filter_hashes", []))))))
        elif spec.partition(":")[0] in _RESCALING[root]:
            found.append(_Change(spec))
    return tuple(found)


def _transforms(source: Source, manifest: Manifest) -> list[_Change]:
    """Returns every transform in the dataset's history, since it does not list their columns."""
    found = {
        _Change(f"the transform {without_folder(name)}", entry.get("script_hash", ""))
        for entry in manifest.history
        if entry["command"] == "transform" and (name := entry["options"].get("map"))
    }
    if "every" in source:
        found.add(_Change(f"--every {source['every']}"))
    return sorted(found) or [_Change(transformer_of(source))]


def _clips_atari_rewards(source: Source) -> bool:
    recipe = recipe_of_source(source)
    if recipe.vector and "ale_py" in source["versions"]:
        return bool(recipe.env_args.get("reward_clipping", is_before_0_3(source)))
    return bool(recipe.preset_args.get("clip_rewards"))


def _without_rescaling(units: set[tuple[_Change, ...]]) -> set[tuple[_Change, ...]]:
    """Removes the rescalings of actions from each list of changes to a column."""
    return {
        tuple(each for each in changes if not each.name.startswith(_RESCALING[ACTIONS]))
        for changes in units
    }


def _described(units: set[tuple[_Change, ...]]) -> str:
    """Describes lists of changes to a column for a message, as in "raw or changed by normalize"."""

    def described(changes: tuple[_Change, ...]) -> str:
        names = listed(each.name[:_LONGEST_NAME] for each in changes)
        return f"changed by {names}" if changes else "raw"

    return " or ".join(sorted(set(map(described, units))))
