"""The splits that an export writes: the dataset's own, or a training and a validation set."""

import re
from dataclasses import replace

import numpy as np

from rlrec.base.keys import escape
from rlrec.base.wording import counted, listed
from rlrec.datasets.labels import split_paths, splits_of, tasks_by_episode
from rlrec.datasets.overlay import Added, with_columns
from rlrec.formats.exporting.job import Job
from rlrec.values.columns import NUMBERS, SOURCES, SPLITS, Column, ColumnType
from rlrec.values.schema import presence

TRAIN, VALIDATION, TEST = "train", "valid", "test"
_PURPOSES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), TEST),
}
_UNASSIGNED = "unassigned"
Splits = dict[str, np.ndarray]
"""The indices of each split's episodes, in rising order, by the split's name."""


def purpose_of(name: str) -> str | None:
    """Returns `TRAIN`, `VALIDATION` or `TEST` if a split's name tells which it is, or None."""
    purposes = _purposes_in(name)
    if TRAIN in purposes:  # one such as train_val is a union of others
        return TRAIN if len(purposes) == 1 else None
    return min(purposes, default=None)


def episodes_for(purpose: str, splits: Splits) -> np.ndarray:
    """Returns the indices of the episodes in all the splits that have this purpose."""
    chosen = [each for name, each in splits.items() if purpose_of(name) == purpose]
    return np.unique(np.concatenate([np.zeros(0, int), *chosen]))


def training_episodes(splits: Splits, count: int) -> np.ndarray:
    """Returns the indices of the episodes to train on, without validation and test episodes.

    They come from the training splits, or from all `count` episodes if there is no such split.
    """
    has_own = TRAIN in map(purpose_of, splits)
    held_out = np.union1d(episodes_for(VALIDATION, splits), episodes_for(TEST, splits))
    return np.setdiff1d(episodes_for(TRAIN, splits) if has_own else np.arange(count), held_out)


def draw_split_columns(job: Job) -> None:
    """Replaces the dataset's split columns with a new random split, if --validation is given."""
    if (share := job.options.validation) is None:
        return
    contents = job.contents
    old = {path for paths in split_paths(contents).values() for path in paths}
    view = contents.view.with_schema(
        {p: t for p, t in contents.view.schema.items() if p not in old}
    )

    def column(flags: np.ndarray) -> Added:
        return Added(ColumnType("bool"), lambda start, stop: Column(flags[start:stop]))

    drawn = _drawn_anew(job, splits_of(contents), share, VALIDATION)
    added = {f"{SPLITS}/{escape(name)}": column(flags) for name, flags in drawn.items()}
    job.contents = replace(contents, view=with_columns(view, added))


def splits_to_write(job: Job, default_share: float, validation: str) -> Splits:
    """Returns each split's episode indices. Splits may overlap or be empty.

    `validation` is the format's name for the validation split. --validation draws a new split. So
    does `default_share`, if the dataset has no splits and was not imported from this format.
    """
    flags, share = _own_splits(job, validation), job.options.validation
    if share is None and not job.origin and all(map(np.all, flags.values())):
        share = default_share if flags.keys() <= {TRAIN} else None
    if share is not None:
        flags = _drawn_anew(job, flags, share, validation)
    return {name: np.flatnonzero(each) for name, each in flags.items()}


def disjoint_splits(job: Job, validation: str) -> Splits:
    """Returns splits that are not empty, and that together hold each episode once.

    An episode that is in several splits stays in a held-out one, or else in one for training.
    """
    splits = splits_to_write(job, 0, validation)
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
        name = _UNASSIGNED if TRAIN in map(purpose_of, splits) else TRAIN
        found[name] = np.union1d(found.get(name, np.zeros(0, int)), np.flatnonzero(is_free))
        if splits:
            job.notes.append(f"The split `{name}` has the episodes that were in none.")
    return {name: indices for name, indices in found.items() if len(indices)}


def _purposes_in(name: str) -> set[str]:
    """Returns which of train, validation and test the words of a split's name stand for."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return {_PURPOSES[word] for word in map(str.lower, words) if word in _PURPOSES}


def _splits_named_for(splits: Splits, purpose: str) -> list[str]:
    """Returns the names that are just one word for this purpose, such as `val` but not `val_2`."""
    return [name for name in splits if _PURPOSES.get(name.lower()) == purpose]


def _precedence(name: str) -> tuple[int, bool]:
    """Returns a sort key that puts held-out splits first, then training splits, then others."""
    rank = {VALIDATION: 0, TEST: 0, TRAIN: 1, None: 2}[purpose_of(name)]
    return rank, name.lower() not in _PURPOSES


def _own_splits(job: Job, validation: str) -> dict[str, np.ndarray]:
    """Returns the dataset's splits as a flag for each episode, under the format's names."""
    flags = splits_of(job.contents)
    paths = [path for each in split_paths(job.contents).values() for path in each]
    job.used.update(paths)
    if paths:  # episodes that were joined from a dataset without splits are for training
        is_known = np.any([presence(job.view.column(path)) for path in paths], axis=0)
        if not is_known.all():
            name = next(iter(_splits_named_for(flags, TRAIN)), TRAIN)
            flags[name] = flags.get(name, False) | ~is_known
    if job.origin:  # the dataset was imported from this format, so its splits keep their names
        return flags
    for purpose, new_name in ((TRAIN, TRAIN), (VALIDATION, validation)):
        old_names = _splits_named_for(flags, purpose)
        if old_names and old_names != [new_name]:
            flags[new_name] = np.any([flags.pop(name) for name in old_names], axis=0)
            job.notes.append(f"The split `{new_name}` is the dataset's {listed(old_names)}.")
    return flags


def _drawn_anew(
    job: Job, own: dict[str, np.ndarray], share: float, validation: str
) -> dict[str, np.ndarray]:
    """Returns the splits as flags, with a new draw of training and validation episodes.

    Test episodes stay out of both. Other training and validation splits, such as `train_20`, are
    dropped. `own` has the dataset's present splits.
    """
    train = [*_splits_named_for(own, TRAIN), TRAIN][0]
    validation = [*_splits_named_for(own, VALIDATION), validation][0]
    kept = {
        name: each
        for name, each in own.items()
        if purpose_of(name) == TEST or not _purposes_in(name)
    }
    if gone := [name for name in own if name not in (*kept, train, validation)]:
        job.notes.append(f"--validation replaces the splits {listed(gone)} too.")
    is_free = np.ones(len(job.view), bool)
    for name in kept:
        if purpose_of(name) == TEST:
            is_free &= ~kept[name]
    games = _games(job)
    candidates = np.unique(games[is_free])
    is_held_out = is_free & np.isin(games, candidates[_draw(_task_numbers(job)[candidates], share)])
    if share:
        held_out = counted(int(is_held_out.sum()), "episode")
        job.notes.append(f"The split `{validation}` has {held_out}, and `{train}` the rest.")
    return {train: is_free & ~is_held_out, validation: is_held_out} | kept


def _games(job: Job) -> np.ndarray:
    """Returns a group id for each episode, so that a split keeps related episodes together.

    The id is the episode's index, except that all episodes of one agent in the same multi-agent
    game have the index of the first.
    """
    view, games = job.view, np.arange(len(job.view))
    is_of_agent = np.array(["agent" in source for source in job.sources])
    if is_of_agent.any() and NUMBERS in view.schema:
        sources, numbers = view.column(SOURCES).values, view.column(NUMBERS)
        lives = np.flatnonzero(is_of_agent[sources] & presence(numbers))
        keys = np.stack([sources, numbers.values], axis=1)[lives]
        _, firsts, own = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        games[lives] = lives[firsts[own.reshape(-1)]]
    return games


def _task_numbers(job: Job) -> np.ndarray:
    """Returns a number for each episode's first task, which is 0 for an episode without one."""
    numbers, known = np.zeros(len(job.view), int), dict[str, int]()
    for index, task in tasks_by_episode(job.contents.view):
        numbers[index] = numbers[index] or known.setdefault(task, len(known) + 1)
    return numbers


def _draw(tasks: np.ndarray, share: float) -> np.ndarray:
    """Returns the indices of about `share` of each task's episodes, the same on every run."""
    count = len(tasks)
    wanted = max(round(share * count), 1) if share else 0
    held_out = max(0, min(wanted, count - 1))
    order = np.random.RandomState(0).permutation(count)
    shuffled, sizes = tasks[order], np.bincount(tasks)
    ranks = np.empty(count, int)
    ranks[np.argsort(shuffled, kind="stable")] = np.arange(count)
    ranks -= (np.cumsum(sizes) - sizes)[shuffled]
    # A task's last episode comes after all others, so that each task is trained on if it can be.
    turns = (ranks + 0.5) / sizes[shuffled] + (ranks + 1 == sizes[shuffled])
    return order[np.argsort(turns, kind="stable")[:held_out]]
