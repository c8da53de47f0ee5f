"""The episode file that d3rlpy's `ReplayBuffer.load` reads."""

import itertools
import math
from collections.abc import Iterator

import h5py
import numpy as np
from gymnasium import spaces

from rlrec.base.errors import warn
from rlrec.formats.exchange import D3RLPY_FINAL_ROWS
from rlrec.formats.exporting import fit
from rlrec.formats.exporting.endings import lacks_final, settle_endings
from rlrec.formats.exporting.features import reward_dtype
from rlrec.formats.exporting.job import Job
from rlrec.formats.exporting.reading import EpisodeRows, each_episode
from rlrec.stores.array_files import new_hdf5, write_hdf5
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS
from rlrec.values.types import Space

_VERSION = "2.1"


def write(job: Job) -> None:
    """Exports the dataset as the HDF5 file that d3rlpy's `ReplayBuffer.load` reads."""
    members = [f"{OBSERVATIONS}/{number}" for number in range(len(job.observations))]
    # d3rlpy's default encoders take no tuple of observations, so a tuple is written only
    # for a dataset that was imported from d3rlpy with one.
    if not (job.origin and set(members) == job.observations.keys()):
        fit.need_one_observation(job)
        members, kind = [OBSERVATIONS], job.view.schema[OBSERVATIONS]
        if len(kind.shape) != 1 and not fit.is_image(kind):
            fit.refuse_shape(job, OBSERVATIONS)
    fit.need_scalar_rewards(job)
    action_space = fit.need_agent_actions(job)
    # Without final observations, d3rlpy itself takes a truncated episode's last row for one.
    has_finals = not (job.origin and lacks_final(job.view).all())
    if has_finals:
        settle_endings(job, zeros_are_read=False)
    job.report_left_out()
    _warn_of_wrong_guesses(job, action_space)
    rewards = reward_dtype(job)
    with new_hdf5(job.path) as file:
        file["columns"] = ["observations", "actions", "rewards", "terminated"]
        file["num_episodes"] = len(job.view)
        file["version"] = _VERSION
        file.attrs[D3RLPY_FINAL_ROWS] = has_finals
        for episode in each_episode(job, [*members, ACTIONS, REWARDS]):
            _write_episode(job, file, episode, members, rewards, has_finals)


def _write_episode(
    job: Job,
    file: h5py.File,
    episode: EpisodeRows,
    members: list[str],
    rewards: np.dtype,
    has_finals: bool,
) -> None:
    """Writes one episode's arrays. `members` has the columns of the observation's parts."""
    actions = episode.values(ACTIONS)
    if isinstance(job.contents.action_space, spaces.Discrete):
        actions = (fit.action_indices(job, piece) for piece in actions)
    # d3rlpy makes no step of a truncated episode's last row, so the final observation goes there.
    # After a terminal step it makes up zeros, and one more row would be a false transition.
    index, is_padded = episode.index, has_finals and not episode.terminated
    typed = (piece.astype(rewards) for piece in episode.values(REWARDS))
    columns = {
        f"actions_{index}": _as_matrix(actions, is_padded),
        f"rewards_{index}": _as_matrix(typed, is_padded),
    }
    for path in members:
        rows = (episode.with_final if is_padded else episode.values)(path)
        if fit.is_image(job.view.schema[path]):
            rows = map(fit.channels_first, rows)
        columns[path.replace(OBSERVATIONS, f"{OBSERVATIONS}_{index}").replace("/", "_")] = rows
    for name, pieces in columns.items():
        write_hdf5(file, name, episode.length + is_padded, pieces)
    file[f"terminated_{index}"] = episode.terminated


def _as_matrix(pieces: Iterator[np.ndarray], padded: bool) -> Iterator[np.ndarray]:
    """Yields blocks with each row flattened, and then a row of zeros if `padded` is set."""
    first = next(pieces)
    width = math.prod(first.shape[1:])
    for piece in itertools.chain([first], pieces):
        yield piece.reshape(len(piece), width)
    if padded:
        yield np.zeros((1, width), first.dtype)


def _warn_of_wrong_guesses(job: Job, space: Space) -> None:
    """Warns if d3rlpy will guess the action space wrongly, since its file does not store it."""
    view, advice = job.view, "Pass {} to d3rlpy's ReplayBuffer."
    if isinstance(space, spaces.Discrete):
        blocks = view.step_blocks([ACTIONS])
        seen = 1 + max(int(fit.action_indices(job, b[ACTIONS].values).max()) for _, b in blocks)
        if seen < space.n:
            warn(
                f"The last of the {space.n} actions is never taken, so d3rlpy will count {seen}. "
                + advice.format(f"action_size={space.n}")
            )
    elif np.dtype(space.dtype).kind == "f":
        blocks = view.step_blocks([ACTIONS], 0, int(view.lengths[0]))
        if all((b[ACTIONS].values == np.round(b[ACTIONS].values)).all() for _, b in blocks):
            warn(
                "The first episode's actions are all whole numbers, so d3rlpy will take them for "
                "discrete. " + advice.format("action_space=d3rlpy.ActionSpace.CONTINUOUS")
            )
