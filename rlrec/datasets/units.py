"""Whether the columns of several datasets are in the same units, as far as their recipes tell."""

import itertools
from collections.abc import Sequence

from rlrec.base.loading import split_arguments
from rlrec.base.wording import listed
from rlrec.datasets.contents import Contents
from rlrec.datasets.identity import without_folder
from rlrec.datasets.manifest import Source
from rlrec.datasets.provenance import transformed
from rlrec.filters.chain import runs_user_code
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS, VALUES, paths_under

# The built-in filters and Gymnasium's wrappers that leave a shape alone and change its numbers.
_RESCALING = {
    OBSERVATIONS: ("normalize", "NormalizeObservation", "RescaleObservation"),
    ACTIONS: ("scale-actions", "RescaleAction"),
    REWARDS: ("clip-rewards", "scale-rewards", "ClipReward", "NormalizeReward"),
}


def unlike_units(parts: Sequence[Contents]) -> str | None:
    """A sentence on the first column whose values would mean different things if joined."""
    for root in (*_RESCALING, VALUES):
        having = [part for part in parts if paths_under(part.view.schema, root)]
        units = [{_changes(source, root) for source in part.manifest.sources} for part in having]
        for other, own in zip(having, units):
            first = having[0]
            is_same_range = first.manifest.spaces["action"] == other.manifest.spaces["action"]
            if root == ACTIONS and is_same_range:  # scaling to ±1 changes nothing that was ±1
                is_alike = _without_rescaling(own) == _without_rescaling(units[0])
            else:
                is_alike = own == units[0]
            if not is_alike:
                return (
                    f"The {root} of {first.place} are {_described(units[0])}, and those of "
                    f"{other.place} are {_described(own)}."
                )
    return None


def _changes(source: Source, root: str) -> tuple[str, ...]:
    """What has changed the numbers of a column since the environment or the policy gave them."""
    recipe, policy = source["recipe"], source["policy"]
    found = ["a transform"] if transformed(source, root) else []
    if root == VALUES:
        if "statistics" in policy and "reward_scale" not in policy:  # before version 0.3
            found.append(f"the VecNormalize of {policy['name']}")
        return tuple(found)
    if root == REWARDS and recipe.get("preset_args", {}).get("clip_rewards"):
        found.append("clip-rewards")
    for wrapper in recipe.get("wrappers", []):
        if split_arguments(wrapper)[0].rpartition(":")[2] in _RESCALING[root]:
            found.append(wrapper)
    for spec in [*recipe.get("filters", []), *source.get("later_filters", [])]:
        if runs_user_code([spec]):
            found.append(without_folder(spec))
        elif spec.partition(":")[0] in _RESCALING[root]:
            found.append(spec)
    return tuple(found)


def _without_rescaling(units: set[tuple[str, ...]]) -> set[tuple[str, ...]]:
    def is_rescaling(change: str) -> bool:
        return any(name in change for name in _RESCALING[ACTIONS])

    return {tuple(itertools.filterfalse(is_rescaling, changes)) for changes in units}


def _described(units: set[tuple[str, ...]]) -> str:
    def described(changes: tuple[str, ...]) -> str:
        return f"changed by {listed(each[:60] for each in changes)}" if changes else "raw"

    return " or ".join(sorted(map(described, units)))
