"""The stored episodes with a function's changes laid over them."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.generators import globals_restored
from rlrec.base.loading import name_of
from rlrec.base.types import Progress
from rlrec.commands.transform.changes import Changes
from rlrec.commands.transform.mapping import Changed, EpisodeMapper
from rlrec.commands.transform.spaces import NewSpaces
from rlrec.datasets.contents import Contents, unwritten
from rlrec.datasets.manifest import stored_spaces
from rlrec.datasets.view import View
from rlrec.filters.chain import FilterChain
from rlrec.recording.workers.mapping import in_processes
from rlrec.values.columns import (
    ACTIONS,
    FINAL_OBSERVATIONS,
    LENGTHS,
    OBSERVATIONS,
    REWARDS,
    STEP_TASKS,
    TERMINATEDS,
    Block,
    Schema,
    is_episode_path,
    paths_under,
    rows_of,
    under_mask,
)
from rlrec.values.schema import presence, schema_of
from rlrec.writing.derive import EpisodeBlocks, pieces_of, through_sink

_WORKER_STEPS = 1024
"""About how many a worker takes at a time."""


def mapped(
    contents: Contents, function: Any, processes: int, scratch: str, progress: Progress
) -> Contents:
    view, rewriter = contents.view, _Rewriter(contents, name_of(function), progress)
    results = in_processes(EpisodeMapper(contents, function), _units(view, processes), processes)
    chain = FilterChain((), contents.observation_space, contents.action_space)
    manifest = unwritten(replace(contents.manifest, run=None), view)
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
    return Contents(made.view, replace(made.manifest, spaces=spaces, sources=sources))


def _units(view: View, processes: int) -> list[range]:
    """The episodes that are read together, in pieces small enough to keep all workers busy."""
    units = []
    for start, stop in view.groups():
        steps = int(view.offsets[stop] - view.offsets[start])
        share = steps if processes == 1 else min(_WORKER_STEPS, view.steps // (4 * processes))
        size = max(1, (stop - start) * share // steps)
        units += [range(first, min(first + size, stop)) for first in range(start, stop, size)]
    return units


class _Rewriter:
    def __init__(self, contents: Contents, name: str, progress: Progress) -> None:
        self._view, self._name, self._progress = contents.view, name, progress
        self._is_of_agents = bool(contents.agents)
        self.spaces = NewSpaces(contents)
        self.changed: set[str] = set()
        self._first: tuple[int, dict[str, str]] | None = None
        """The first episode that is kept, and the layout that all must share with it."""

    def pieces(self, results: Iterable[Changed]) -> Iterator[EpisodeBlocks]:
        for episodes, changes in results:
            gone = set(paths_under(self._view.schema, *changes.replaced))
            kept = {path: kind for path, kind in self._view.schema.items() if path not in gone}
            self._check(episodes[0], kept, changes)
            self.spaces.see(changes.steps | changes.episodes)
            self.changed |= {path for path in changes.replaced if not is_episode_path(path)}
            self.changed.discard(STEP_TASKS)  # a replay takes the tasks over as they are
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
                f"{self._name} returned None for every episode, which drops it. Return a dict of "
                "columns, which may be empty."
            )

    def _check(self, episode: int, kept: Schema, changes: Changes) -> None:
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
        self._first = first, expected = self._first or (episode, layout)
        for path in expected | layout:
            if expected.get(path) != layout.get(path):
                raise RlrecError(
                    f"{where} left {path} {layout.get(path, 'out')}, and in episode {first} "
                    f"{expected.get(path, 'out')}. All episodes must have the same spaces."
                )

    def _whole_finals(self, rows: Block) -> Block:
        """A final observation is present in all its parts or in none."""
        finals = paths_under(rows, FINAL_OBSERVATIONS)
        known = np.all([presence(rows[path]) for path in finals], axis=0)
        if self._is_of_agents or known.all():
            return rows
        return rows | {path: under_mask(rows[path], known) for path in finals}
