"""A sampler's `weights`, which give sources, tasks or episodes their shares of a minibatch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlrec.base.errors import UsageError, suggest
from rlrec.base.wording import counted, listed
from rlrec.datasets.contents import Contents
from rlrec.datasets.labels import with_every_task
from rlrec.datasets.sampling.draws import Groups
from rlrec.values.columns import SOURCES, STEP_TASKS, TASKS

Weights = str | Sequence[float] | np.ndarray | Mapping[str, Any]
KINDS = ("source", "task", "episode")


def groups_for(contents: Contents, counts: np.ndarray, weights: Weights) -> Groups:
    """Returns the weighted groups of samples. `counts` has the number of each episode's samples."""
    kind, given = _split(weights)
    names: Sequence[Any]
    if kind == "task":
        names, group_of, sizes = _stretches_by_task(contents, counts)
        given = None if given is None else _in_order_of(names, given)
    elif kind == "source":
        names, sizes = range(len(contents.manifest.sources)), counts
        group_of = contents.view.column(SOURCES).values
    else:
        names, group_of, sizes = range(len(counts)), np.arange(len(counts)), counts
    if given is None:
        return Groups(np.ones(len(names)), group_of, sizes)
    groups = Groups(_numbers(given, len(names), kind), group_of, sizes)
    is_wanted, is_empty = groups.weights > 0, groups.totals() == 0
    if not (is_wanted & ~is_empty).any():
        raise UsageError(f"No {kind} that has a sample has a weight above 0. Check weights.")
    # An episode that is too short for a window is never drawn, with weights or without.
    if kind != "episode" and len(lacking := np.flatnonzero(is_wanted & is_empty)):
        raise UsageError(
            f"The {kind} {names[lacking[0]]!r} has a weight, but no sample. Give it the weight 0."
        )
    return groups


def _split(weights: Weights) -> tuple[str, Any]:
    """Returns what is weighted, and the weights, or None if they are to be equal."""
    if not isinstance(weights, str | Mapping):
        return "source", weights
    by_kind = {weights: None} if isinstance(weights, str) else weights
    if len(by_kind) != 1 or (kind := next(iter(by_kind))) not in KINDS:
        raise UsageError(
            'weights is a list with a number for each source, {"task": {TASK: WEIGHT, ...}}, or '
            '{"episode": [WEIGHT, ...]}. For equal shares, it is "source", "task" or "episode". '
            f"Got {weights!r:.60}."
        )
    return kind, by_kind[kind]


def _numbers(given: Any, count: int, kind: str) -> np.ndarray:
    try:
        numbers = np.asarray(given)
    except ValueError:  # lists of several lengths
        numbers = np.array(None)
    if numbers.dtype.kind not in "biuf" or not ((numbers >= 0) & np.isfinite(numbers)).all():
        raise UsageError(f"weights takes finite numbers from 0 up, not {given!r:.60}.")
    if numbers.shape != (count,):
        advice = ' `rlrec inspect` lists them. To weigh episodes, pass {"episode": [...]}.'
        raise UsageError(
            f"weights has the shape {numbers.shape}, but the dataset has {counted(count, kind)}. "
            f"Give a number for each.{advice if kind == 'source' else ''}"
        )
    return numbers.astype(np.float64)


def _in_order_of(tasks: Sequence[str], given: object) -> list[Any]:
    if not isinstance(given, Mapping):
        raise UsageError(f"Give the weights by task in a dict. The tasks are {_quoted(tasks)}.")
    if unknown := [task for task in given if task not in set(tasks)]:
        hint = suggest(str(unknown[0]), tasks) or f" It has {_quoted(tasks)}."
        raise UsageError(f"The dataset has no task {unknown[0]!r}.{hint}")
    if lacking := [task for task in tasks if task not in given]:
        raise UsageError(f"weights lacks {_quoted(lacking)}. To leave a task out, give it 0.")
    return [given[task] for task in tasks]


def _quoted(tasks: Sequence[str]) -> str:
    return listed(map(repr, tasks))


def _stretches_by_task(
    contents: Contents, counts: np.ndarray
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Returns the tasks, and for each stretch of samples with one task its index and its size."""
    view = contents.view
    if STEP_TASKS in view.schema:
        rows, tasks = [], []
        for first, block in with_every_task(view).step_blocks([STEP_TASKS]):
            own = block[STEP_TASKS].values
            changes = np.flatnonzero(np.append(True, own[1:] != own[:-1]))
            rows += (first + changes).tolist()
            tasks += own[changes].tolist()
        episodes = view.episodes_at(np.array(rows))
        steps = np.minimum(rows - view.offsets[episodes], counts[episodes])
        sizes = np.diff((np.cumsum(counts) - counts)[episodes] + steps, append=counts.sum())
    elif TASKS in view.schema:
        tasks, sizes = view.column(TASKS).values.tolist(), counts
    else:
        raise UsageError(f"{contents.place} has no tasks to weigh. Record with --task.")
    indices = {task: index for index, task in enumerate(dict.fromkeys(tasks))}
    return list(indices), np.array([indices[task] for task in tasks]), sizes
