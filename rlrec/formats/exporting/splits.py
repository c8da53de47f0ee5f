"""The splits that an export writes: the dataset's own, or a training and a validation set."""

import re

import numpy as np

from rlrec.base.wording import counted, listed
from rlrec.datasets.splits import split_paths, splits_of
from rlrec.datasets.tasks import tasks_by_episode
from rlrec.formats.exporting.job import Job
from rlrec.values.schema import presence

TRAIN = "train"
_UNASSIGNED = "unassigned"
_VALIDATION = ("valid", "val", "validation")
TESTS = ("test", "eval")
Splits = dict[str, np.ndarray]
"""The indices of each split's episodes, in rising order, by the split's name."""


def splits_to_write(job: Job, default_share: float, validation: str) -> Splits:
    """Returns splits that may overlap or be empty, for a format that calls one `validation`.

    They are drawn with `default_share` only if the dataset has none and came from another format.
    """
    flags, share = _own_splits(job, validation), job.options.validation
    if share is None and not job.origin and all(map(np.all, flags.values())):
        share = default_share if flags.keys() <= {TRAIN} else None
    if share is not None:
        flags = _drawn_anew(job, flags, share, validation)
    return {name: np.flatnonzero(each) for name, each in flags.items()}


def disjoint_splits(job: Job, default_share: float, validation: str) -> Splits:
    """Returns splits that are not empty, and that together hold each episode once.

    An episode of several goes to one that is held out, or else to `train`, or else to the first.
    """
    splits = splits_to_write(job, default_share, validation)
    is_free, disjoint = np.ones(len(job.view), bool), {}
    for name in sorted(splits, key=_precedence):
        disjoint[name] = splits[name][is_free[splits[name]]]
        is_free[splits[name]] = False
    if cut := [name for name in splits if len(disjoint[name]) < len(splits[name])]:
        job.notes.append(
            f"An episode is in one split here, so {listed(cut)} lost those that another has too."
        )
    found = {name: disjoint[name] for name in splits}
    if is_free.any():
        name = _UNASSIGNED if TRAIN in splits else TRAIN
        found[name] = np.union1d(found.get(name, np.zeros(0, int)), np.flatnonzero(is_free))
        if splits:
            job.notes.append(f"The split `{name}` has the episodes that were in none.")
    return {name: indices for name, indices in found.items() if len(indices)}


def _words(name: str) -> set[str]:
    return set(re.split(r"[\W_]+", name.lower()))


def _precedence(name: str) -> int:
    if name.lower() in (*_VALIDATION, *TESTS):
        return 0
    if _words(name) & {*_VALIDATION, *TESTS}:
        return 1
    return 2 if name == TRAIN else 3


def _own_splits(job: Job, validation: str) -> dict[str, np.ndarray]:
    """Episodes that were joined from a dataset without splits count as training episodes."""
    flags = splits_of(job.contents)
    paths = [path for each in split_paths(job.contents).values() for path in each]
    job.used.update(paths)
    if paths:
        is_known = np.any([presence(job.view.column(path)) for path in paths], axis=0)
        if not is_known.all():
            flags[TRAIN] = flags.get(TRAIN, False) | ~is_known
    if job.origin or not (held_out := [name for name in flags if name in _VALIDATION]):
        return flags
    merged = np.any([flags.pop(name) for name in held_out], axis=0)
    if held_out != [validation]:
        job.notes.append(f"The split `{validation}` is the dataset's {listed(held_out)}.")
    return flags | {validation: merged}


def _drawn_anew(
    job: Job, own: dict[str, np.ndarray], share: float, validation: str
) -> dict[str, np.ndarray]:
    """Test episodes stay out of both. Splits that were cut from the old two would mix the new."""
    kept = {name: each for name, each in own.items() if not _words(name) & {TRAIN, *_VALIDATION}}
    if gone := [name for name in own if name not in (*kept, TRAIN, *_VALIDATION)]:
        job.notes.append(f"--validation replaces the splits {listed(gone)} too.")
    is_free = np.ones(len(job.view), bool)
    for name in kept:
        if _words(name) & {*TESTS}:
            is_free &= ~kept[name]
    candidates, is_held_out = np.flatnonzero(is_free), np.zeros_like(is_free)
    is_held_out[candidates[_draw(_task_numbers(job)[candidates], share)]] = True
    if share:
        held_out = counted(int(is_held_out.sum()), "episode")
        job.notes.append(f"The split `{validation}` has {held_out}, and `{TRAIN}` the rest.")
    return {TRAIN: is_free & ~is_held_out, validation: is_held_out} | kept


def _task_numbers(job: Job) -> np.ndarray:
    """Returns a number for each episode's first task, which is 0 for an episode without one."""
    numbers, known = np.zeros(len(job.view), int), dict[str, int]()
    for index, task in tasks_by_episode(job.contents.view):
        numbers[index] = numbers[index] or known.setdefault(task, len(known) + 1)
    return numbers


def _draw(tasks: np.ndarray, share: float) -> np.ndarray:
    """Returns the places of about `share` of each task's episodes. Equal tasks give equal draws."""
    count = len(tasks)
    held_out = max(0, min(max(round(share * count), share > 0), count - 1))
    order = np.random.RandomState(0).permutation(count)
    shuffled, sizes = tasks[order], np.bincount(tasks)
    ranks = np.empty(count, int)
    ranks[np.argsort(shuffled, kind="stable")] = np.arange(count)
    ranks -= (np.cumsum(sizes) - sizes)[shuffled]
    # A task's last episode comes after all others, so that each task is trained on if it can be.
    turns = (ranks + 0.5) / sizes[shuffled] + (ranks + 1 == sizes[shuffled])
    return order[np.argsort(turns, kind="stable")[:held_out]]
