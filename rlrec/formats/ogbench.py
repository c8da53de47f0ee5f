"""OGBench's pair of npz files, in which an episode's last row holds its final observation."""

import shlex
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from rlrec.base.wording import counted, listed
from rlrec.datasets.view import View
from rlrec.formats.exporting import fit
from rlrec.formats.exporting.aligned import Aligned, final_of_shifted_info
from rlrec.formats.exporting.endings import settle_endings
from rlrec.formats.exporting.imported import extra_row_column
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.splits import (
    TEST,
    VALIDATION,
    episodes_for,
    purpose_of,
    splits_to_write,
    training_episodes,
)
from rlrec.stores.array_files import new_npz, write_npy
from rlrec.values.columns import (
    ACTIONS,
    FINAL_OBSERVATIONS,
    INFOS,
    OBSERVATIONS,
    REWARDS,
    TERMINATEDS,
    TRUNCATEDS,
)

_VALIDATION_SHARE, _VALIDATION = 0.1, "val"
_STATES = ("qpos", "qvel", "button_states")
_Arrays = dict[str, tuple[str, str | None]]
"""Maps an exported array's name to the columns that fill its steps and its final rows.

None in place of the second column stands for zeros.
"""


def write(job: Job) -> None:
    """Exports the dataset as OGBench's pair of npz files, for training and validation."""
    fit.need_one_observation(job)
    fit.need_agent_actions(job)
    settle_endings(job, can_mark_terminations=False)
    arrays: _Arrays = {"observations": (OBSERVATIONS, FINAL_OBSERVATIONS)}
    arrays |= {"actions": (ACTIONS, extra_row_column(job, [ACTIONS]))} | _states(job)
    training, held_out = _episodes(job)
    job.report_left_out(path for paths in arrays.values() for path in paths if path)
    job.leave_out([REWARDS, TERMINATEDS, TRUNCATEDS])
    job.notes.append("`terminals` marks the row of each final observation, and no termination.")
    _write_file(job, job.path, job.view.select(training), arrays, 0)
    assert job.twin
    if len(held_out):
        valid = job.view.select(held_out)
        _write_file(job, job.twin.building.path, valid, arrays, job.view.steps - valid.steps)
        job.notes.append(f"{job.twin.name} has {counted(len(held_out), 'episode')}.")
    else:
        job.notes.append(
            f"No episode is held out, so there is no {job.twin.name}, which OGBench's "
            "make_env_and_datasets needs. --validation 0.1 holds some out."
        )


def _episodes(job: Job) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the episodes of the training file and of the validation file."""
    splits, count = splits_to_write(job, _VALIDATION_SHARE, _VALIDATION), len(job.view)
    splits = {name: each for name, each in splits.items() if len(each)}
    purposes = set(map(purpose_of, splits)) - {None}
    if len(purposes) == 1 and len(episodes_for(str(*purposes), splits)) == count:
        return np.arange(count), np.arange(0)  # as when a validation file was imported alone
    if tests := [name for name in splits if purpose_of(name) == TEST]:
        flags = " ".join(f"--split {shlex.quote(name)}" for name in tests)
        job.refuse(
            f"the test episodes of {listed(tests)}, since it has only a training and a validation "
            "file",
            f"Export what `rlrec select {flags} --invert` leaves.",
        )
    training, held_out = training_episodes(splits, count), episodes_for(VALIDATION, splits)
    if not len(training):
        job.refuse(
            f"the splits {listed(splits)}, since they leave no episode for training",
            "Export one of them, with `rlrec select --split NAME`, or add --validation 0.1.",
        )
    if len(training) + len(held_out) < count:
        job.refuse(
            "episodes that are in neither a training nor a validation split",
            "Add --validation 0.1 to draw both anew from all episodes, or first keep those "
            "splits with `rlrec select --split NAME --split NAME`.",
        )
    return training, held_out


def _with_observation(job: Job, path: str) -> tuple[str, str] | None:
    """Adds an info to the export, shifted so that each row goes with that row's observation.

    Returns its step column and the column of its final values, or None if some observation came
    without the info.
    """
    if job.view.schema[path].is_text:
        return None
    info = Aligned(job, path)
    if not info.is_shifted or info.has_gaps or info.type.is_text:
        return None
    added = info.add()
    return added, final_of_shifted_info(added)


def _states(job: Job) -> _Arrays:
    """Returns the simulator state to export, by array name, and notes any that is incomplete."""
    paths = {name: f"{INFOS}/{name}" for name in _STATES if f"{INFOS}/{name}" in job.view.schema}
    found = {name: _with_observation(job, path) for name, path in paths.items()}
    if lacking := [name for name, columns in found.items() if not columns]:
        job.notes.append(
            f"{' and '.join(lacking)} did not come with every observation, the reset's included. "
            "For MuJoCo, `rlrec replay --sim-state` adds the state."
        )
    return {name: columns for name, columns in found.items() if columns}


def _write_file(job: Job, path: str, view: View, arrays: _Arrays, steps_before: int) -> None:
    rows = view.steps + len(view)
    with new_npz(path) as archive:
        for name, columns in arrays.items():
            pieces = _with_final_rows(job, view, *columns, steps_before)
            write_npy(archive, name, rows, pieces)
        stops, size = view.offsets[1:] + np.arange(len(view)), view.block_rows([])
        flags = (np.isin(np.arange(at, min(at + size, rows)), stops) for at in range(0, rows, size))
        write_npy(archive, "terminals", rows, flags)


def _with_final_rows(
    job: Job, view: View, path: str, final: str | None, steps_before: int
) -> Iterator[np.ndarray]:
    """Yields a column's blocks, with a row of `final`, or of zeros, after each episode."""
    stops, space = view.offsets[1:], job.contents.action_space
    needs_shift = path == ACTIONS and isinstance(space, spaces.Discrete) and space.start != 0
    for start, block in view.step_blocks([path]):
        values = block[path].values
        first, last = stops.searchsorted((start, start + len(values)), "right").tolist()
        finals = view.read_episodes(first, last, [final])[final].values if final else 0
        if needs_shift:
            values, finals = fit.action_indices(job, values), 0
        yield np.insert(values, stops[first:last] - start, finals, axis=0)
        if path == OBSERVATIONS:
            job.report(steps_before + start + len(values))
