"""The tasks of episodes and of steps, from a file that has the instruction in every row."""

import numpy as np

from rlrec.formats.exchange import STEP_TASK_NAMES
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.rows import Rows
from rlrec.values.columns import STEP_TASKS, TASKS


def add_tasks(file: ArrayFile, name: str) -> None:
    """Takes the array `name` for the task of each row. Empty text stands for none."""
    file.steps[STEP_TASKS] = Array(file.arrays[name].rows)
    file.uses[name] = f"{TASKS}, and {STEP_TASKS}"


def add_own_tasks(file: ArrayFile) -> None:
    """Takes the steps' tasks from a file that rlrec wrote, once it has a row for each step."""
    for name in file.arrays.keys() & STEP_TASK_NAMES.values() if file.is_own else ():
        add_tasks(file, name)


def settle_tasks(steps: dict[str, Array], episodes: dict[str, Array], stops: np.ndarray) -> None:
    """Gives each episode its first step's task, and masks the steps that have that same task.

    `steps` and `episodes` are a dataset's columns, and `stops` one past each episode's last step.
    """
    if (texts := steps.get(STEP_TASKS)) is None:
        return
    firsts = texts.taken(len(stops), np.append(0, stops[:-1]).__getitem__).rows[:]
    episodes[TASKS] = Array(firsts, firsts != "")
    steps[STEP_TASKS] = Array(texts.rows, _Differing(texts.rows, firsts, stops))


class _Differing:
    """A flag for each step, which says whether its task differs from its episode's first."""

    def __init__(self, texts: Rows, firsts: np.ndarray, stops: np.ndarray) -> None:
        self._texts, self._firsts, self._stops = texts, firsts, stops
        self.shape, self.dtype = texts.shape, np.dtype(bool)

    def __getitem__(self, rows: slice) -> np.ndarray:
        episodes = self._stops.searchsorted(np.arange(*rows.indices(self.shape[0])), "right")
        return np.asarray(self._texts[rows] != self._firsts[episodes])
