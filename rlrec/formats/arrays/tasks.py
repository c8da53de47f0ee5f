"""Each episode's task, from a file that repeats the instruction in every row."""

import numpy as np

from rlrec.formats.arrays.file import Array, ArrayFile
from rlrec.formats.arrays.markers import changes, differ
from rlrec.values.columns import TASKS


def add_tasks(file: ArrayFile, name: str) -> None:
    """An episode has that of its first step. The array stays only if some episode has several."""
    assert file.cuts is not None
    starts, texts = np.append(0, file.cuts[:-1]), file.arrays[name]
    tasks = texts.taken(len(starts), starts.__getitem__).rows[:]
    if any(tasks):
        file.episodes[TASKS] = Array(tasks, tasks != "")
    if np.isin(changes(texts.rows, texts.rows, differ), starts).all():
        del file.arrays[name]
        file.uses[name] = TASKS
