"""Bringing a policy's values to the units of a dataset's stored rewards."""

from dataclasses import dataclass

import numpy as np

from rlrec.datasets.manifest import Source
from rlrec.datasets.provenance import transformed, transformer_of
from rlrec.filters.batch_filter import BatchFilter
from rlrec.filters.numeric import Cast, Normalize, ScaleRewards
from rlrec.filters.specs import is_users, parse_filter
from rlrec.values.columns import OBSERVATIONS, REWARDS, VALUES


@dataclass(frozen=True)
class Conversion:
    """From the values of one source's episodes to their baselines."""

    factor: float = 1.0
    obstacle: str = ""
    """Why no factor is known, as a clause, if none is."""
    remedy: str = ""
    """A sentence on what to do about that, with a space after it."""


def from_environment(source: Source) -> Conversion:
    """For values that are in the units of the rewards as the environment gave them."""
    if transformed(source, REWARDS):
        return _after(transformer_of(source))
    factor = 1.0
    for spec, found in _filters_of(source, REWARDS):
        # A shift adds to a value by how long the episode will last, which only the critic knows.
        if not isinstance(found, ScaleRewards) or found.shift:
            return _after(spec)
        factor *= found.factor
    return Conversion(factor)


def from_recorded(source: Source) -> Conversion:
    """For the `values` that are stored with a source's episodes."""
    policy = source["policy"]
    if transformed(source, VALUES):
        # The user's own values are taken to fit, unless a filter may have come after them.
        filters = [spec for spec, _ in _filters_of(source, REWARDS)]
        is_in_doubt = filters and (source.get("later_filters") or not transformed(source, REWARDS))
        return _after(filters[-1]) if is_in_doubt else Conversion()
    if "statistics" in policy and "reward_scale" not in policy:
        return Conversion(
            obstacle=f"an older rlrec recorded those of {policy['name']} without undoing "
            "VecNormalize's scaling of the rewards",
            remedy="Work them out again with --value-from CHECKPOINT. ",
        )
    return from_environment(source)


def changes_to_numbers(source: Source) -> list[str]:
    """What may have changed the observations' numbers without changing their shape.

    A checkpoint refuses another shape by itself, but it cannot notice these.
    """
    changes = [transformer_of(source)] if transformed(source, OBSERVATIONS) else []
    for spec, found in _filters_of(source, OBSERVATIONS):
        rounds = isinstance(found, Cast) and found.dtype not in (np.float32, np.float64)
        if found is None or rounds or isinstance(found, Normalize):
            changes.append(spec.partition(":")[0] if found else spec)
    return changes


def _after(change: str) -> Conversion:
    return Conversion(
        obstacle=f"{change} may have changed the rewards by more than a factor",
        remedy="Pad the dataset as it was before that. ",
    )


def _filters_of(source: Source, what: str) -> list[tuple[str, BatchFilter | None]]:
    """Those that can change `what`. The user's own are not loaded, so they all count, as None."""
    specs = [*source["recipe"].get("filters", []), *source.get("later_filters", [])]
    parsed = [(spec, None if is_users(spec) else parse_filter(spec).filter) for spec in specs]
    return [(spec, found) for spec, found in parsed if found is None or what in found.changes]
