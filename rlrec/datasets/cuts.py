"""Stretches of episodes, read as episodes of their own."""

import functools
from typing import NamedTuple

import numpy as np

from rlrec.datasets.labels import step_tasks, with_step_tasks
from rlrec.datasets.outcomes import SUCCESS_AT_END, SUCCESS_EVER, Outcomes, is_true
from rlrec.datasets.overlay import Added, constant, with_columns
from rlrec.datasets.view import View
from rlrec.values import columns
from rlrec.values.columns import (
    OBSERVATIONS,
    RESET_INFOS,
    REWARDS,
    TERMINATEDS,
    TRUNCATEDS,
    Block,
    Column,
    ColumnType,
    final_path,
    paths_under,
    rewards_column,
    under_mask,
)
from rlrec.values.returns import episode_sums
from rlrec.values.schema import conform, merge_types, presence


class Cuts(NamedTuple):
    """Some stretches, each from a start up to a stop in one episode.

    A stretch can take over the outcome of the steps next to it: their rewards and costs, their
    success, and how they ended. `merged_before` and `merged_after` count those steps.
    """

    episodes: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    merged_before: np.ndarray
    merged_after: np.ndarray

    @classmethod
    def of(cls, episodes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "Cuts":
        """Returns stretches that take over nothing from the steps around them."""
        return cls(episodes, starts, stops, np.zeros_like(starts), np.zeros_like(starts))

    def within(self, lengths: np.ndarray) -> "Cuts":
        """Returns the stretches made to fit these lengths, since a replay can end early."""
        stops = np.minimum(self.stops, lengths)
        starts = np.minimum(self.starts, stops - 1)
        before, after = np.minimum(
            (self.merged_before, self.merged_after), (starts, lengths - stops)
        )
        return Cuts(self.episodes, starts, stops, before, after)


def cut(view: View, cuts: Cuts, cost_paths: list[str]) -> View:
    """Returns each stretch as an episode. One that stops early is truncated."""
    whole, (_, starts, stops, before, after) = view.select(cuts.episodes), cuts
    if before.any():
        whole = _with_merged(whole, starts - before, starts + 1, cost_paths, into_last=True)
    if after.any():
        whole = _with_merged(whole, stops - 1, stops + after, cost_paths, into_last=False)
    kept, is_cut = whole.stretches(starts, stops), stops + after < whole.lengths
    added = _end_flags(whole, kept, stops + after - 1, is_cut) | new_totals(kept)
    unfinished = whole.column(columns.UNFINISHED).values & ~is_cut
    added[columns.UNFINISHED] = constant(Column(unfinished))
    for path in paths_under(view.schema, OBSERVATIONS):
        added[final_path(path)] = _from_step(whole, final_path(path), path, stops)
    if columns.VALUES in view.schema:
        final_values = _from_step(whole, columns.FINAL_VALUES, columns.VALUES, stops + after)
        added[columns.FINAL_VALUES] = final_values
    for path in paths_under(view.schema, RESET_INFOS):
        info = columns.INFOS + path.removeprefix(RESET_INFOS)
        if info in view.schema and info not in cost_paths:  # a cost belongs to its own step
            added[path] = _from_step(whole, path, info, starts - 1)
    result = with_columns(kept, added)
    if columns.STEP_TASKS in view.schema:
        return with_step_tasks(result, functools.partial(step_tasks, kept))
    return result


def new_totals(view: View) -> dict[str, Added]:
    """Returns the columns of lengths and returns, worked out from the view's steps."""
    sums = np.zeros((len(view), *view.schema[REWARDS].shape))
    for first, block in view.step_blocks([REWARDS]):
        rewards = block[REWARDS].values
        with np.errstate(all="ignore"):
            np.add.at(sums, view.episodes_at(first + np.arange(len(rewards))), rewards)
    lengths = Column(view.lengths.astype(np.int64))
    return {columns.LENGTHS: constant(lengths), columns.RETURNS: constant(Column(sums))}


def merged_outcomes(groups: View, cost_paths: list[str], into_last: bool = True) -> Block:
    """Returns one row for each episode of `groups`, with its rewards, costs and success together.

    Sums run towards the row that is kept, so that merging twice gives the bits of merging once.
    """
    success = Outcomes(groups).success_path
    summed = [path for path in (REWARDS, *cost_paths) if path in groups.schema]
    paths = [*summed, success] if success in (SUCCESS_AT_END, SUCCESS_EVER) else summed
    firsts, lasts = groups.offsets[:-1], groups.offsets[1:] - 1
    order = slice(None, None, 1 if into_last else -1)
    block = groups.read_steps(0, groups.steps, paths)
    for path in summed:
        values = block[path].values
        sums = episode_sums(values[order].astype(np.float64), groups.lengths[order])[order]
        known = np.logical_and.reduceat(presence(block[path]), firsts)
        block[path] = (
            rewards_column(sums, known) if path == REWARDS else under_mask(Column(sums), known)
        )
    if success == SUCCESS_AT_END:
        block[success] = block[success].rows(lasts)
    elif success == SUCCESS_EVER:
        true_rows = np.where(is_true(block[success]), np.arange(groups.steps), -1)
        latest = np.maximum.reduceat(true_rows, firsts)
        own = lasts if into_last else firsts
        block[success] = block[success].rows(np.where(latest >= 0, latest, own))
    return block


def _with_merged(
    view: View, starts: np.ndarray, stops: np.ndarray, cost_paths: list[str], into_last: bool
) -> View:
    """Returns the view with the outcome of a stretch of each episode in its last or first step."""
    rows = view.offsets[:-1] + (stops - 1 if into_last else starts)
    merged = merged_outcomes(view.stretches(starts, stops), cost_paths, into_last)
    return with_columns(view, {p: _with_rows(view, p, rows, each) for p, each in merged.items()})


def _end_flags(
    whole: View, kept: View, last_steps: np.ndarray, is_cut: np.ndarray
) -> dict[str, Added]:
    """Returns the end flags of `kept`, whose last rows get those of `last_steps` in `whole`."""
    agents = {path.rpartition("/")[0] + "/" for path in paths_under(whole.schema, columns.AGENTS)}
    lasts, added = whole.stretches(last_steps, last_steps + 1), {}
    for prefix in ("", *agents):
        paths = [prefix + TERMINATEDS, prefix + TRUNCATEDS]
        terminated, truncated = lasts.read_steps(0, len(lasts), paths).values()
        truncated.values[is_cut & presence(truncated) & ~terminated.values] = True
        for path, column in zip(paths, (terminated, truncated)):
            added[path] = _with_rows(kept, path, kept.offsets[1:] - 1, column)
    return added


def _with_rows(view: View, path: str, rows: np.ndarray, new: Column) -> Added:
    """Returns a step column of the view with `new` in these rows, which ascend."""
    kind = merge_types(view.schema[path], new.type())

    def read(start: int, stop: int) -> Column:
        own = slice(*rows.searchsorted((start, stop)))
        column = view.read_steps(start, stop, [path])[path]
        return _replaced(column, rows[own] - start, new.rows(own), kind)

    return Added(kind, read)


def _from_step(view: View, path: str, step_path: str, steps: np.ndarray) -> Added:
    """Returns an episode column with a row of a step column in each episode that has the step."""
    absent = view.schema[step_path]._replace(masked=True)
    kind = merge_types(view.schema.get(path, absent), view.schema[step_path])
    has_step = (steps >= 0) & (steps < view.lengths)
    view, at_steps = view.with_schema(view.schema | {path: kind}), view.stretches(steps, steps + 1)

    def read(start: int, stop: int) -> Column:
        rows = np.flatnonzero(has_step[start:stop])
        (new,) = at_steps.select(start + rows).read_steps(0, len(rows), [step_path]).values()
        return _replaced(view.read_episodes(start, stop, [path])[path], rows, new, kind)

    return Added(kind, read)


def _replaced(column: Column, rows: np.ndarray, new: Column, kind: ColumnType) -> Column:
    """Returns a column in the type `kind`, with `new` in these rows."""
    column, new = (conform({"": c}, len(c.values), {"": kind})[""] for c in (column, new))
    values, mask = column.values.copy(), presence(column).copy()
    values[rows], mask[rows] = new.values, presence(new)
    return Column(values, mask if kind.masked else None, column.is_json)
