"""A dataset as flat rows that each have their next observation."""

from collections.abc import Iterator, Sequence

import numpy as np

from rlrec.datasets.labels import every_task_type, step_tasks
from rlrec.datasets.view import View
from rlrec.formats.exchange import NEXT_OBSERVATIONS
from rlrec.values.columns import (
    OBSERVATIONS,
    STEP_TASKS,
    Block,
    Column,
    ColumnType,
    Schema,
    blank,
    final_path,
    is_episode_path,
    paths_under,
)
from rlrec.values.schema import presence

EPISODE, STEP = "episode", "step"


def transition_schema(view: View) -> Schema:
    """Returns the view's schema with next observations, and episode and step numbers, added.

    Where tasks change within episodes, every row of `tasks` is present.
    """
    tasks = {STEP_TASKS: every_task_type(view)} if STEP_TASKS in view.schema else {}
    following = {}
    for path in paths_under(view.schema, OBSERVATIONS):
        final = view.schema[final_path(path)]
        masked = final.masked or view.schema[path].masked  # one of several agents can be absent
        following[NEXT_OBSERVATIONS + path.removeprefix(OBSERVATIONS)] = final._replace(
            masked=masked
        )
    return view.schema | tasks | following | dict.fromkeys((EPISODE, STEP), ColumnType("int64"))


def transitions(view: View, paths: Sequence[str]) -> Iterator[tuple[int, Block]]:
    """Yields `(rows so far, block)` for blocks of transitions of bounded size.

    `paths` are columns of `transition_schema`. An episode column is repeated for each step.
    """
    size = view.with_schema(transition_schema(view)).block_rows(paths)
    observed = {
        path: OBSERVATIONS + path.removeprefix(NEXT_OBSERVATIONS)
        for path in paths_under(paths, NEXT_OBSERVATIONS)
    }
    episode_paths = [path for path in paths if is_episode_path(path)]
    step_paths = [path for path in paths if path in view.schema and not is_episode_path(path)]
    step_paths = list(dict.fromkeys([*step_paths, *observed.values()]))
    for start in range(0, view.steps, size):
        stop = min(start + size, view.steps)
        rows = np.arange(start, stop)
        episodes = view.episodes_at(rows)
        first = int(episodes[0])
        with_one_more = view.read_steps(start, min(stop + 1, view.steps), step_paths)
        block = {path: column.rows(slice(len(rows))) for path, column in with_one_more.items()}
        block |= {EPISODE: Column(episodes), STEP: Column(rows - view.offsets[episodes])}
        for path, column in view.read_episodes(first, int(episodes[-1]) + 1, episode_paths).items():
            block[path] = column.rows(episodes - first)
        if STEP_TASKS in paths:
            block[STEP_TASKS] = Column(step_tasks(view, start, stop))
        ends = np.flatnonzero(rows + 1 == view.offsets[episodes + 1])
        finals = view.read_episodes(first, first + len(ends), [*map(final_path, observed.values())])
        for path, own in observed.items():
            values = blank(view.schema[own], len(rows))
            later = with_one_more[own].values[1:]
            values[: len(later)] = later
            final = finals[final_path(own)]
            values[ends], mask = final.values, None
            if final.mask is not None or with_one_more[own].mask is not None:
                mask = np.ones(len(rows), bool)
                mask[: len(later)] = presence(with_one_more[own])[1:]
                mask[ends] = presence(final)
            block[path] = Column(values, mask, final.is_json)
        yield stop, {path: block[path] for path in paths}
