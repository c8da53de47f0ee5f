"""Trimming episodes so that they can still be replayed.

A replay must begin at the reset. So a trimmed episode keeps the actions that lead up to it, and a
replay runs the `untrimmed` episode and then cuts the result in the same way.
"""

import base64
import functools
import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlrec.base.types import JsonObject
from rlrec.datasets.contents import Contents, manifest_for_view, with_edited_view
from rlrec.datasets.costs import cost_paths
from rlrec.datasets.cuts import Cuts, cut
from rlrec.datasets.overlay import Added, constant, with_columns
from rlrec.datasets.provenance import why_not_rebuilt
from rlrec.datasets.table import Table
from rlrec.datasets.view import View
from rlrec.values import columns
from rlrec.values.columns import (
    ACTIONS,
    JSON,
    REWARDS,
    TERMINATEDS,
    TRIMMED_ACTIONS,
    TRIMMED_STEPS,
    TRUNCATEDS,
    Block,
    Column,
    ColumnType,
    is_episode_path,
    paths_under,
    rewards_column,
    spread,
    text_array,
    under_mask,
)
from rlrec.values.jsontext import dumps
from rlrec.values.schema import merge_types, presence


def trimmed(contents: Contents, cuts: Cuts) -> Contents:
    """Returns each stretch as an episode, with columns that say what was cut off it."""
    whole = contents.view.select(cuts.episodes)
    at_start, at_end, before, after = trimmed_steps(whole)
    counts = (
        at_start + cuts.starts,
        at_end + whole.lengths - cuts.stops,
        cuts.merged_before + before * (cuts.starts == cuts.merged_before),
        cuts.merged_after + after * (cuts.stops + cuts.merged_after == whole.lengths),
    )
    is_trimmed = counts[0] + counts[1] > 0
    view = cut(contents.view, cuts, cost_paths(contents))
    added = {
        path: constant(under_mask(Column(each.astype(np.int64)), is_trimmed))
        for path, each in zip(TRIMMED_STEPS, counts)
    }
    added[TRIMMED_ACTIONS] = _cut_actions(contents, cuts, counts[0], counts[3])
    for path in paths_under(view.schema, columns.SPARE_ROW):  # it lay beside a step that is gone
        added[path] = _absent_where(view, path, is_trimmed)
    return with_edited_view(contents, with_columns(view, added))


def trimmed_steps(view: View) -> list[np.ndarray]:
    """Returns the four counts of `TRIMMED_STEPS`, which are 0 for an episode that is whole."""
    zeros = np.zeros(len(view), np.int64)
    return [view.column(path).values if path in view.schema else zeros for path in TRIMMED_STEPS]


def is_thinned(contents: Contents) -> bool:
    """Returns whether some source has only every Nth step."""
    return any("every" in source for source in contents.manifest.sources)


def is_edited_in_time(contents: Contents) -> bool:
    """Returns whether some episode was trimmed, or has only every Nth step."""
    return is_thinned(contents) or bool(np.any(trimmed_steps(contents.view)))


def stored_cuts(view: View) -> Cuts | None:
    """Returns the cuts that turn the `untrimmed` episodes into the view's, or None if none does."""
    if TRIMMED_ACTIONS not in view.schema:
        return None
    starts, _, before, after = trimmed_steps(view)
    return Cuts(np.arange(len(view)), starts, starts + view.lengths, before, after)


def untrimmed(contents: Contents) -> Contents:
    """Returns the episodes from their resets on. A step that was cut off has only its action."""
    if (cuts := stored_cuts(contents.view)) is None:
        return contents
    table = _Untrimmed(contents.view, cuts)
    view = View.over(table, table.lengths)
    return replace(contents, view=view, manifest=manifest_for_view(contents.manifest, view))


def _absent_where(view: View, path: str, flags: np.ndarray) -> Added:
    def read(start: int, stop: int) -> Column:
        return under_mask(view.read_episodes(start, stop, [path])[path], ~flags[start:stop])

    return Added(view.schema[path]._replace(masked=True), read)


def _cut_actions(contents: Contents, cuts: Cuts, before: np.ndarray, after: np.ndarray) -> Added:
    """Returns the column of the actions that a replay takes before and after each stretch."""
    view = contents.view.select(cuts.episodes)
    can_be_built = np.array([not why_not_rebuilt(each) for each in contents.manifest.sources])
    replays = can_be_built[view.column(columns.SOURCES).values]
    needs_actions = replays & presence(view.column(columns.SEEDS)) & (before + after > 0)
    whole = untrimmed(contents).view.select(cuts.episodes) if needs_actions.any() else view
    paths, stops = paths_under(view.schema, ACTIONS), before + cuts.stops - cuts.starts

    def text_of(episode: int) -> str:
        starts = np.array([0, stops[episode]])
        ends = starts + np.array([before[episode], after[episode]])
        around = whole.select(np.array([episode] * 2)).stretches(starts, ends).select(ends > starts)
        block = around.read_steps(0, around.steps, paths)
        return dumps({path: _to_json(column) for path, column in block.items()})

    def read(start: int, stop: int) -> Column:
        wanted = needs_actions[start:stop]
        texts = text_array(map(text_of, (start + np.flatnonzero(wanted)).tolist()))
        return spread(Column(texts, is_json=True), wanted)

    row_bytes = 2 * sum(view.schema[path].row_bytes for path in paths)
    size = 128 + row_bytes * int(((before + after) * needs_actions).max())
    return Added(ColumnType(JSON, masked=True, text_bytes=size), read)


def _to_json(column: Column) -> JsonObject:
    """Returns a column as JSON. Numbers go as base64, which is many times as quick and short."""
    values, mask, _ = column
    entry: JsonObject = {} if mask is None else {"mask": mask.tolist()}
    if values.dtype == object:
        return entry | {"rows": values.tolist()}
    content = base64.b64encode(values.astype(values.dtype.newbyteorder("<")).tobytes()).decode()
    return entry | {"dtype": values.dtype.name, "shape": values.shape, "base64": content}


def _from_json(entry: JsonObject) -> Column:
    mask = np.array(entry["mask"], bool) if "mask" in entry else None
    if "rows" in entry:
        return Column(text_array(entry["rows"]), mask)
    dtype = np.dtype(entry["dtype"]).newbyteorder("<")
    return Column(
        np.frombuffer(base64.b64decode(entry["base64"]), dtype).reshape(entry["shape"]), mask
    )


class _Untrimmed(Table):
    """A table of trimmed episodes with the steps put back whose actions were kept.

    A reward that is the sum of several steps' is absent, like all that was not kept.
    """

    def __init__(self, view: View, cuts: Cuts) -> None:
        self._view, self._cuts = view, cuts
        self.lengths = cuts.stops + cuts.merged_after
        self._offsets = np.append(0, np.cumsum(self.lengths))
        self._cut_actions = functools.lru_cache(2)(self._read_cut_actions)
        self.schema = {
            path: kind if _is_known_throughout(path) else kind._replace(masked=True)
            for path, kind in view.schema.items()
            if path != TRIMMED_ACTIONS
        }
        # An action that was cut off can need a wider dtype than those that were kept.
        for _, block in view.episode_blocks([TRIMMED_ACTIONS]):
            entries = (json.loads(text).items() for text in block[TRIMMED_ACTIONS].values if text)
            for path, dtype in {(p, each.get("dtype")) for own in entries for p, each in own}:
                if dtype and path in self.schema:
                    kind = self.schema[path]
                    self.schema[path] = merge_types(kind, kind._replace(dtype=dtype))

    def _read_cut_actions(self, episode: int) -> Block:
        (column,) = self._view.read_episodes(episode, episode + 1, [TRIMMED_ACTIONS]).values()
        entries = json.loads(column.values[0] or "{}")
        return {path: _from_json(entry) for path, entry in entries.items()}

    def read(self, paths: Sequence[str], start: int, stop: int) -> Block:
        if any(map(is_episode_path, paths)):
            return self._read_episodes(paths, start, stop)
        episodes = self._offsets.searchsorted(np.arange(start, stop), "right") - 1
        steps = np.arange(start, stop) - self._offsets[episodes]
        _, starts, stops, before, after = (each[episodes] for each in self._cuts)
        is_kept = (steps >= starts) & (steps < stops)
        # Each step gets the row of the nearest kept one, and then loses what is not its own.
        rows = self._view.offsets[episodes] + np.clip(steps, starts, stops - 1) - starts
        block = self._view.read_steps(int(rows[0]), int(rows[-1]) + 1, paths)
        for path, column in columns.rows_of(block, rows - rows[0]).items():
            if path in (TERMINATEDS, TRUNCATEDS):
                block[path] = Column(column.values & (steps == stops + after - 1))
            elif path == REWARDS:
                is_sum = ((steps == starts) & (before > 0)) | ((steps == stops - 1) & (after > 0))
                block[path] = rewards_column(column.values, presence(column) & is_kept & ~is_sum)
            elif paths_under([path], ACTIONS):
                places = np.where(steps < starts, steps, steps - stops + starts)
                block[path] = self._with_cut_actions(path, column, episodes, places, ~is_kept)
            else:
                block[path] = under_mask(column, is_kept)
        return block

    def _with_cut_actions(
        self, path: str, kept: Column, episodes: np.ndarray, places: np.ndarray, is_cut: np.ndarray
    ) -> Column:
        """Fills in the rows of actions that were cut off, each from its place among those."""
        values, mask = kept.values.astype(self.schema[path].numpy_dtype), presence(kept)
        for episode in np.unique(episodes[is_cut]).tolist():
            if column := self._cut_actions(episode).get(path):
                own = is_cut & (episodes == episode)
                values[own], mask[own] = column.values[places[own]], presence(column)[places[own]]
        return Column(values, mask if self.schema[path].masked else None, kept.is_json)

    def _read_episodes(self, paths: Sequence[str], start: int, stop: int) -> Block:
        block = self._view.read_episodes(start, stop, paths)
        after = self._cuts.merged_after[start:stop]
        for path, column in block.items():
            if path == columns.LENGTHS:
                block[path] = Column(self.lengths[start:stop].copy())
            elif path in TRIMMED_STEPS:
                still_cut = column.values - after if path == columns.TRIMMED_AT_END else 0 * after
                block[path] = Column(still_cut)
            elif paths_under([path], columns.FINAL_OBSERVATIONS):
                block[path] = under_mask(column, after == 0)
        return block

    def release(self) -> None:
        self._view.release()


def _is_known_throughout(path: str) -> bool:
    """Returns whether a column of untrimmed episodes has every row that it had when trimmed."""
    if is_episode_path(path):
        return not paths_under([path], columns.FINAL_OBSERVATIONS)
    return bool(paths_under([path], ACTIONS, TERMINATEDS, TRUNCATEDS))
