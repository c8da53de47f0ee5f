"""Laying a transform's changes over the stored episodes, and working out the new spaces."""

import array
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.base.generators import globals_restored
from rlrec.base.keys import unescape
from rlrec.base.loading import name_of
from rlrec.base.types import Progress, Spec
from rlrec.commands.transform.mapping import Changed, Changes, EpisodeMapper
from rlrec.datasets.contents import Contents, manifest_for_view
from rlrec.datasets.cuts import Cuts
from rlrec.datasets.manifest import stored_spaces
from rlrec.datasets.trims import trimmed
from rlrec.datasets.view import View
from rlrec.filters.chain import FilterChain
from rlrec.recording.workers.mapping import in_processes
from rlrec.values.anomalies import OUT_OF_BOUNDS, AnomalyFinder
from rlrec.values.columns import (
    ACTIONS,
    FINAL_OBSERVATIONS,
    LENGTHS,
    OBSERVATIONS,
    REWARDS,
    STEP_TASKS,
    TERMINATEDS,
    Block,
    Column,
    Schema,
    is_episode_path,
    paths_under,
    rows_of,
    under_mask,
)
from rlrec.values.schema import presence, schema_of
from rlrec.values.spaces import ARRAY_SPACES, CustomSpace, members, space_leaves, widest_box
from rlrec.values.types import Space
from rlrec.writing.derive import EpisodeBlocks, pieces_of, through_sink

_STEPS_PER_TASK = 1024
"""About how many steps a worker is given at a time."""


class _NewSpaces:
    """The spaces of a dataset after a transform has replaced observations or actions.

    Each part keeps its space if all its new values fit, and else gets the widest for its dtype.
    """

    def __init__(self, contents: Contents) -> None:
        self._spaces = contents.observation_space, contents.action_space
        self._kept, self._finder = space_leaves(*self._spaces), AnomalyFinder(*self._spaces)

    def see(self, block: Block) -> None:
        """Checks new values, and gives up the old space of each part that they do not fit."""
        for path in block.keys() & self._kept.keys():
            if not self._fits(path, block[path]):
                self._kept.pop(path.replace(FINAL_OBSERVATIONS, OBSERVATIONS, 1), None)

    def _fits(self, path: str, column: Column) -> bool:
        """Returns whether a column's values have the type, shape and bounds of the old space."""
        leaf, values = self._kept.get(path), column.values
        if not isinstance(leaf, ARRAY_SPACES):
            alike = values.dtype == object
        elif isinstance(leaf, spaces.Box):
            alike = (values.dtype, values.shape[1:]) == (leaf.dtype, leaf.shape)
        else:
            alike = values.dtype.kind in "biu" and values.shape[1:] == leaf.shape
        return alike and all(a.kind != OUT_OF_BOUNDS for a in self._finder.find({path: column}))

    def of(self, schema: Schema) -> tuple[Space, Space]:
        """Returns the new observation space and action space, given the new columns' types."""
        observations = self._space(self._spaces[0], OBSERVATIONS, schema)
        return observations, self._space(self._spaces[1], ACTIONS, schema)

    def _space(self, old: Space | None, path: str, schema: Schema) -> Space:
        """Returns the new space of the columns under `path`. `old` is None if that path is new."""
        if old is not None and path in self._kept and path in schema:
            return old
        if (kind := schema.get(path)) is not None:
            return CustomSpace("text") if kind.is_text else widest_box(kind.shape, kind.numpy_dtype)
        before = {} if old is None else dict((members(old) or {}).values())
        below = (each[len(path) + 1 :].partition("/")[0] for each in paths_under(schema, path))
        inside = {
            name: self._space(before.get(name), f"{path}/{name}", schema)
            for name in _in_order(below, before)
        }
        if old is not None and not inside:
            return old
        if list(inside) == list(map(str, range(len(inside)))) and not isinstance(old, spaces.Dict):
            return spaces.Tuple(inside.values())
        kind_of_dict = type(old) if isinstance(old, spaces.Dict) else spaces.Dict
        return kind_of_dict([(unescape(name), member) for name, member in inside.items()])


def _in_order(names: Iterable[str], earlier: Iterable[str]) -> list[str]:
    """Returns `names` without repeats, with those in `earlier` first and in that order."""
    present = dict.fromkeys(names)
    return [name for name in dict.fromkeys([*earlier, *present]) if name in present]


def mapped(
    contents: Contents, function: Spec, processes: int, scratch: str, progress: Progress
) -> Contents:
    """Applies `function` to each episode, and returns the new dataset, which lies in `scratch`."""
    view, rewriter = contents.view, _Rewriter(contents, name_of(function), progress)
    results = in_processes(
        EpisodeMapper(contents, function), _episode_ranges(view, processes), processes
    )
    chain = FilterChain((), contents.observation_space, contents.action_space)
    manifest = manifest_for_view(replace(contents.manifest, run=None), view)
    with globals_restored(), contextlib.closing(results):
        made = through_sink(rewriter.pieces(results), chain, manifest, scratch, lambda _: None)
    sources = manifest.sources
    if changed := rewriter.changed:
        sources = [
            s | {"transformed": sorted({*s.get("transformed", []), *changed})} for s in sources
        ]
    spaces = manifest.spaces
    if paths_under(changed, OBSERVATIONS, ACTIONS):
        spaces = stored_spaces(*rewriter.spaces.of(made.view.schema))
    made = Contents(
        made.view, replace(made.manifest, spaces=spaces, sources=sources), contents.place
    )
    cuts = Cuts.of(*np.array(rewriter.stretches, np.int64).reshape(-1, 3).T)
    is_whole = np.array_equal(cuts.stops - cuts.starts, made.view.lengths)
    return made if is_whole else trimmed(made, cuts)


def _episode_ranges(view: View, processes: int) -> list[range]:
    """Divides the episodes into ranges that are read together, so that each worker gets some."""
    ranges = []
    for start, stop in view.groups():
        steps = int(view.offsets[stop] - view.offsets[start])
        share = steps if processes == 1 else min(_STEPS_PER_TASK, view.steps // (4 * processes))
        size = max(1, (stop - start) * share // steps)
        ranges += [range(first, min(first + size, stop)) for first in range(start, stop, size)]
    return ranges


class _Rewriter:
    """Merges the changes from a `transform` function with the stored columns that it left alone.

    It collects the paths that were changed in `changed`, and the new spaces in `spaces`.
    """

    def __init__(self, contents: Contents, name: str, progress: Progress) -> None:
        self._view, self._name, self._progress = contents.view, name, progress
        self._is_of_agents = bool(contents.agents)
        self.spaces = _NewSpaces(contents)
        self.changed: set[str] = set()
        self.stretches = array.array("q")
        """For each new episode, the index of a rewritten one, and a start and a stop in it."""
        self._first: tuple[int, dict[str, str]] | None = None
        """The index of the first kept episode, and its columns' shapes, which all must share."""

    def pieces(self, results: Iterable[Changed]) -> Iterator[EpisodeBlocks]:
        """Yields the blocks of the new dataset, with changed columns in place of the old ones."""
        indices = itertools.count()
        for episodes, changes, stretches in results:
            for of_episode, index in zip(stretches, indices):
                for each in of_episode:
                    self.stretches.extend((index, each.start, each.stop))
            gone = set(paths_under(self._view.schema, *changes.replaced))
            kept = {path: kind for path, kind in self._view.schema.items() if path not in gone}
            self._check(episodes[0], kept, changes)
            self.spaces.see(changes.steps | changes.episodes)
            self.changed |= {path for path in changes.replaced if not is_episode_path(path)}
            self.changed.discard(STEP_TASKS)  # changed tasks do not stop a replay
            step = row = 0
            for steps, rows in pieces_of(self._view.select(np.array(episodes)).with_schema(kept)):
                if steps:
                    first, step = step, step + len(steps[TERMINATEDS].values)
                    steps = steps | rows_of(changes.steps, slice(first, step))
                if rows:
                    first, row = row, row + len(rows[LENGTHS].values)
                    rows = self._whole_finals(rows | rows_of(changes.episodes, slice(first, row)))
                yield EpisodeBlocks(steps, rows)
            self._progress("episodes transformed", episodes[-1] + 1, len(self._view))
        if self._first is None:
            raise RlrecError(
                f"{self._name} returned None for every episode, or no step of it, which drops it. "
                "Return a dict of columns, which may be empty, or a stretch with some steps."
            )

    def _check(self, episode: int, kept: Schema, changes: Changes) -> None:
        """Raises if the changes clash with the kept columns, or spaces differ between episodes."""
        where, schema = f"Episode {episode}: {self._name}", kept | schema_of(changes.steps)
        for path in changes.steps:
            parent = path
            while parent := parent.rpartition("/")[0]:
                if parent in schema:
                    raise RlrecError(
                        f"{where} gave {path}, but {parent} is one column and has no keys. Return "
                        f"all of {parent} as a dict, or put it under extras/."
                    )
        layout = {
            path: "text" if schema[path].is_text else f"of shape {schema[path].shape}"
            for path in paths_under(schema, OBSERVATIONS, ACTIONS, REWARDS)
        }
        for root in (OBSERVATIONS, ACTIONS):
            if paths_under(changes.replaced, root) and not paths_under(layout, root):
                raise RlrecError(f"{where} left no {root}, which every dataset needs.")
        self._first = self._first or (episode, layout)
        first, expected = self._first
        for path in expected | layout:
            if expected.get(path) != layout.get(path):
                raise RlrecError(
                    f"{where} left {path} {layout.get(path, 'out')}, and in episode {first} "
                    f"{expected.get(path, 'out')}. All episodes must have the same spaces."
                )

    def _whole_finals(self, rows: Block) -> Block:
        """Marks all parts of a final observation as absent if any part of it is."""
        finals = paths_under(rows, FINAL_OBSERVATIONS)
        known = np.all([presence(rows[path]) for path in finals], axis=0)
        if self._is_of_agents or known.all():
            return rows
        return rows | {path: under_mask(rows[path], known) for path in finals}
