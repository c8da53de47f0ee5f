"""The tasks that an export writes: those of the dataset, or the one that --task gives."""

import json

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.wording import counted
from rlrec.datasets.contents import Contents
from rlrec.datasets.labels import every_task_type, step_tasks, tasks_by_episode
from rlrec.datasets.overlay import Added
from rlrec.datasets.view import View
from rlrec.formats.exporting.job import Job
from rlrec.formats.old_versions import old_task_column
from rlrec.values.columns import STEP_TASKS, TASKS, Column
from rlrec.values.schema import presence

TASK_OF_EACH_STEP = "exported/every_task"
"""The column of `job.view` that `add_task_column` adds."""


def add_task_column(job: Job) -> None:
    """Adds `TASK_OF_EACH_STEP` to the job's view: each step's task, or empty text for none."""
    given = job.options.task
    older = None if given else old_task_column(job.contents)
    job.used |= {TASKS, STEP_TASKS, older or TASKS}

    def column(contents: Contents) -> Added:
        def read(start: int, stop: int) -> Column:
            tasks = tasks_to_write(job, contents.view, start, stop)
            if older:
                kept = contents.view.read_steps(start, stop, [older])[older]
                is_kept = presence(kept)
                tasks[is_kept] = [json.loads(text) or "" for text in kept.values[is_kept]]
            return Column(tasks)

        return Added(every_task_type(contents.view), read)

    job.added[TASK_OF_EACH_STEP] = column
    _note_replaced(job)
    if not (given or job.origin):  # data imported from this format may go back without tasks
        _check_that_all_have_one(job)


def tasks_to_write(job: Job, view: View, start: int, stop: int) -> np.ndarray:
    """Returns the task of each of these steps of `view`."""
    given = job.options.task
    return np.full(stop - start, given, object) if given else step_tasks(view, start, stop)


def episode_tasks(job: Job) -> list[str]:
    """Returns each episode's task or empty text, for a format that holds one for each episode."""
    _note_replaced(job)
    if job.options.task or TASKS not in job.view.schema:
        return [job.options.task or ""] * len(job.view)
    return list(job.view.column(TASKS).values)


def _note_replaced(job: Job) -> None:
    """Adds a note on how many episodes have a task that --task replaces."""
    given = job.options.task
    pairs = tasks_by_episode(job.contents.view) if given else ()
    if replaced := {index for index, task in pairs if task != given}:
        job.notes.append(f"--task replaces the task of {counted(len(replaced), 'episode')}.")


def _check_that_all_have_one(job: Job) -> None:
    has_task = np.zeros(len(job.view), bool)
    for index, _ in tasks_by_episode(job.contents.view):
        has_task[index] = True
    if not has_task.all():
        raise RlrecError(
            f"The {job.format} format needs each episode's task, and {(~has_task).sum():,} of "
            f"{len(has_task):,} have none. Give the instruction with --task TEXT."
        )
