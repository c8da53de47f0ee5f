"""Several datasets end to end, as one."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlrec.base.errors import RlrecError, WarnOnce, warn
from rlrec.base.plain import PAIRS_KEY, is_list_of_pairs
from rlrec.base.types import Json, JsonObject
from rlrec.datasets.contents import Contents, manifest_for_view
from rlrec.datasets.manifest import Manifest, Spaces, stored_spaces
from rlrec.datasets.provenance import canonical, distinct
from rlrec.datasets.view import View
from rlrec.values.columns import REWARDS
from rlrec.values.space_difference import pair_difference, with_widest_bounds
from rlrec.values.types import Space


def joined(parts: Sequence[Contents]) -> Contents:
    """Joins datasets end to end without copying. Identical sources become one."""
    for part in parts:
        _check_alike(parts[0], part)
    view, sources = parts[0].view, parts[0].manifest.sources
    if len(parts) > 1:
        sources = distinct(source for part in parts for source in part.manifest.sources)
        numbers = {canonical(source): number for number, source in enumerate(sources)}
        maps = [np.array([numbers[canonical(s)] for s in part.manifest.sources]) for part in parts]
        view = View.joined([part.view for part in parts], maps)
    history = distinct(each for part in parts for each in part.manifest.history)
    manifest = Manifest(_merged_spaces(parts), sources, _merged_meta(parts), history=history)
    return Contents(view, manifest_for_view(manifest, view))


def with_summed_counts(manifest: Manifest, parts: Sequence[Contents]) -> Manifest:
    """Returns `manifest` with the outcome and anomaly counts of the datasets `parts` summed."""
    anomalies: dict[str, Counter[str]] = defaultdict(Counter)
    for part in parts:
        for kind, counts in part.manifest.anomalies.items():
            anomalies[kind].update(counts)
    each = [part.manifest.outcomes for part in parts]
    outcomes = {name: sum(own[name] or 0 for own in each) for name in each[0] if all(each)}
    has_success = any(own.get("succeeded") is not None for own in each)
    unknown = {} if has_success or not outcomes else {"succeeded": None}
    return replace(manifest, outcomes={**outcomes, **unknown}, anomalies=dict(anomalies))


def _spaces(contents: Contents) -> tuple[Space, Space]:
    return contents.observation_space, contents.action_space


def _merged_spaces(parts: Sequence[Contents]) -> Spaces:
    """Returns the datasets' spaces with the widest of their bounds, and warns if those differ."""
    first, merged, notify = parts[0], None, WarnOnce()
    for other in parts:
        if other.manifest.spaces == first.manifest.spaces:
            continue
        if found := pair_difference(_spaces(first), _spaces(other), bounds=True):
            what, there, here = found
            notify(
                "bounds",
                f"The spaces differ in their bounds: {what} is {there} in {first.place}, but "
                f"{here} in {other.place}. Together they take the widest.",
            )
            merged = tuple(map(with_widest_bounds, merged or _spaces(first), _spaces(other)))
    return stored_spaces(*merged) if merged else first.manifest.spaces


def _check_alike(first: Contents, other: Contents) -> None:
    """Raises if two datasets differ in their spaces, bounds aside, or in their rewards' shape."""
    found = None
    if first.manifest.spaces != other.manifest.spaces:
        found = pair_difference(_spaces(first), _spaces(other), bounds=False)
    shapes = first.view.schema[REWARDS].shape, other.view.schema[REWARDS].shape
    if not found and shapes[0] != shapes[1]:
        found = "the shape of a reward", str(shapes[0]), str(shapes[1])
    if found:
        what, there, here = found
        raise RlrecError(
            f"The spaces differ: {what} is {there} in {first.place}, but {here} in {other.place}. "
            "A dataset has one set of spaces. `rlrec select --filter` can make two alike."
        )


def _merged_meta(parts: Sequence[Contents]) -> JsonObject:
    """Merges the datasets' `meta` into one dict. A key with several values gets a list of them."""
    values: dict[str, list[Json]] = defaultdict(list)
    for part in parts:
        for key, value in part.manifest.meta.items():
            values[key].append(value)
    merged = {}
    for key, found in values.items():
        first, *others = distinct(found)
        if key == PAIRS_KEY and all(
            map(is_list_of_pairs, found)
        ):  # the pairs whose keys are not text
            merged[key] = distinct(pair for pairs in found for pair in pairs)
        elif others:
            warn(f"The inputs differ in the meta key {key!r}, so it becomes a list of all values.")
            merged[key] = [first, *others]
        else:
            merged[key] = first
    return merged
