"""The tasks of a dataset's steps, and the named splits of its episodes, such as `train`.

A step has its episode's task, unless the step column `tasks` has another. Splits may overlap.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from rlrec.base.keys import unescape
from rlrec.datasets.contents import Contents
from rlrec.datasets.old_versions import ROBOMIMIC_MASKS, has_robomimic_masks
from rlrec.datasets.overlay import Added, constant, with_columns
from rlrec.datasets.view import View
from rlrec.values.columns import (
    SPLITS,
    STEP_TASKS,
    TASKS,
    TEXT,
    Column,
    ColumnType,
    paths_under,
    text_array,
    under_mask,
)
from rlrec.values.schema import presence


def step_tasks(view: View, start: int, stop: int) -> np.ndarray:
    """Returns the task of each of these rows, which is empty text for a step without one."""
    tasks = np.full(stop - start, "", object)
    if TASKS in view.schema and start < stop:
        episodes = view.episodes_at(np.arange(start, stop))
        own = view.read_episodes(int(episodes[0]), int(episodes[-1]) + 1, [TASKS])[TASKS]
        tasks = own.values[episodes - episodes[0]]
    if STEP_TASKS not in view.schema:
        return tasks
    others = view.read_steps(start, stop, [STEP_TASKS])[STEP_TASKS]
    return np.where(presence(others), others.values, tasks)


def every_task_type(view: View) -> ColumnType:
    """Returns the type of a column that has the task of every step, and no absent row."""
    sizes = [view.schema[path].text_bytes for path in (TASKS, STEP_TASKS) if path in view.schema]
    return ColumnType(TEXT, text_bytes=max(sizes, default=128))


def with_every_task(view: View) -> View:
    """Returns the view with the task of every step in its column `tasks`."""
    every = Added(every_task_type(view), lambda start, stop: Column(step_tasks(view, start, stop)))
    return with_columns(view, {STEP_TASKS: every})


def with_step_tasks(view: View, tasks_of: Callable[[int, int], np.ndarray]) -> View:
    """Returns the view with new tasks, which `tasks_of` gives for a range of its rows."""
    kind = every_task_type(view)._replace(masked=True)
    firsts = text_array(tasks_of(row, row + 1)[0] for row in view.offsets[:-1].tolist())

    def differing(start: int, stop: int) -> Column:
        tasks = tasks_of(start, stop)
        return under_mask(Column(tasks), tasks != firsts[view.episodes_at(np.arange(start, stop))])

    of_episodes = constant(under_mask(Column(firsts), firsts != ""))
    return with_columns(view, {TASKS: of_episodes, STEP_TASKS: Added(kind, differing)})


def tasks_by_episode(view: View) -> Iterator[tuple[int, str]]:
    """Yields an episode's index with each task that it has. A pair can come more than once."""
    for first, block in view.episode_blocks([TASKS] if TASKS in view.schema else []):
        yield from ((at, task) for at, task in enumerate(block[TASKS].values, first) if task)
    for first, block in view.step_blocks([STEP_TASKS] if STEP_TASKS in view.schema else []):
        rows = np.flatnonzero(block[STEP_TASKS].values != "")
        episodes = view.episodes_at(first + rows).tolist()
        yield from dict.fromkeys(zip(episodes, block[STEP_TASKS].values[rows]))


def split_paths(contents: Contents) -> dict[str, list[str]]:
    """Returns the columns that flag each split's episodes, by the split's name.

    A split has two columns in a dataset that joins an old import with a new one.
    """
    schema, paths = contents.view.schema, defaultdict(list)
    is_old = any(map(has_robomimic_masks, contents.manifest.sources))
    for root in (SPLITS, ROBOMIMIC_MASKS) if is_old else (SPLITS,):
        for path in paths_under(schema, root):
            if path != root and (schema[path].dtype, schema[path].shape) == ("bool", ()):
                parts = path.removeprefix(f"{root}/").split("/")
                paths["/".join(str(unescape(part)) for part in parts)].append(path)
    return dict(paths)


def splits_of(contents: Contents, episodes: range | None = None) -> dict[str, np.ndarray]:
    """Returns, by each split's name, a flag for each episode that says whether it is in it."""
    view = contents.view
    span = (0, len(view)) if episodes is None else (episodes.start, episodes.stop)
    return {
        name: np.any([each.values for each in view.read_episodes(*span, paths).values()], axis=0)
        for name, paths in split_paths(contents).items()
    }
