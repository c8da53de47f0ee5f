"""`concat`: datasets joined end to end."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rlrec.base.checks import check_flags
from rlrec.base.errors import RlrecError, UsageError, WarnOnce, warn
from rlrec.base.progress import Progress, silent
from rlrec.base.wording import counted, listed
from rlrec.commands.concat.shards import shard_problems
from rlrec.datasets.contents import Contents
from rlrec.datasets.dataset import Dataset, Input, input_contents
from rlrec.datasets.manifest import Manifest, Spaces, stored_spaces
from rlrec.datasets.provenance import canonical, distinct, history_after
from rlrec.datasets.repeats import likely_cause, repeated_episodes
from rlrec.datasets.view import View
from rlrec.stores.kinds import PathLike, choose_compression, place_of
from rlrec.values.columns import LOG_PROBS, REWARDS, VALUES
from rlrec.values.space_difference import pair_difference, with_widest_bounds
from rlrec.writing.derive import write_derived
from rlrec.writing.output import Output


def concat(
    inputs: Input | Iterable[Input],
    output: PathLike,
    *,
    mask_missing: bool = False,
    compression: str | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Join `inputs` in their order. One input is converted to the store and compression asked for.

    `log_probs` and `values` are kept only if every input has them, unless `mask_missing` is set.
    """
    check_flags(mask_missing=mask_missing, overwrite=overwrite)
    given = [inputs] if isinstance(inputs, str | os.PathLike | Dataset) else list(inputs)
    if not given:
        raise UsageError("There is nothing to join. Give at least one input.")
    compression = choose_compression(place_of(output), compression)
    parts = []
    for each in given:
        parts.append(input_contents(each))
        parts[-1].view.release()
        _check_alike(parts[0], parts[-1])
        progress("inputs opened", len(parts), len(given))

    with Output(output, overwrite, [part.place for part in parts]) as target:
        sources = distinct(source for part in parts for source in part.manifest.sources)
        numbers = {canonical(source): number for number, source in enumerate(sources)}
        maps = [np.array([numbers[canonical(s)] for s in part.manifest.sources]) for part in parts]
        view = parts[0].view
        if len(parts) > 1:
            view = View.joined([part.view for part in parts], maps)
            view = view if mask_missing else _without_partial_outputs(view, parts)
            _warn_of_repeats(view, parts)
        else:
            sources = parts[0].manifest.sources
        for problem in shard_problems(parts):
            warn(problem)
        manifest = Manifest(_merged_spaces(parts), sources, _merged_meta(parts))
        history = history_after("concat", parts, {"mask_missing": mask_missing or None})
        return write_derived(Contents(view, manifest), history, target, compression, progress)


def _spaces(contents: Contents) -> tuple[Any, Any]:
    return contents.observation_space, contents.action_space


def _merged_spaces(parts: Sequence[Contents]) -> Spaces:
    first, merged, notify = parts[0], None, WarnOnce()
    for other in parts:
        if other.manifest.spaces == first.manifest.spaces:
            continue
        if found := pair_difference(_spaces(first), _spaces(other), bounds=True):
            what, there, here = found
            notify(
                "bounds",
                f"The spaces differ in their bounds: {what} is {there} in {first.place}, but "
                f"{here} in {other.place}. The output takes the widest.",
            )
            merged = tuple(map(with_widest_bounds, merged or _spaces(first), _spaces(other)))
    return stored_spaces(*merged) if merged else first.manifest.spaces


def _check_alike(first: Contents, other: Contents) -> None:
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


def _without_partial_outputs(view: View, parts: Sequence[Contents]) -> View:
    schema = dict(view.schema)
    for path in (LOG_PROBS, VALUES):
        lacking = [part.place for part in parts if path not in part.view.schema]
        if lacking and path in schema:
            del schema[path]
            warn(
                f"{path} is left out, since it is missing from {listed(lacking)}. "
                "--mask-missing keeps it under a mask."
            )
    return view.with_schema(schema)


def _warn_of_repeats(view: View, parts: Sequence[Contents]) -> None:
    pairs = repeated_episodes(view)
    if not pairs:
        return
    firsts = np.cumsum([0] + [len(part.view) for part in parts])

    def name(episode: int) -> str:
        part = int(firsts.searchsorted(episode, "right")) - 1
        return f"episode {episode - firsts[part]} of {parts[part].place}"

    later, earlier = pairs[0]
    warn(
        f"The same episodes come twice: {name(later)} has the content of {name(earlier)}. "
        f"The output keeps all, with {counted(len(pairs), 'repeat')}. "
        + likely_cause(Contents(view, parts[0].manifest), pairs[0])
    )


def _merged_meta(parts: Sequence[Contents]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    values: dict[str, list[Any]] = defaultdict(list)
    for part in parts:
        meta = part.manifest.meta
        # `to_plain` writes a dict with unusual keys as a list of pairs.
        for key, value in meta.get("%items", meta.items()):
            keys[canonical(key)] = key
            values[canonical(key)].append(value)
    items: list[Any] = []
    for name, key in keys.items():
        different = distinct(values[name])
        if len(different) > 1:
            warn(f"The inputs differ in the meta key {key!r}, so it becomes a list of all values.")
        items.append([key, different if len(different) > 1 else different[0]])
    unusual = any("%items" in part.manifest.meta for part in parts)
    return {"%items": items} if unusual else dict(items)
