"""The simulator's state before each step. A dataset's row t has the state after step t."""

import numpy as np

from rlrec.datasets.contents import Contents
from rlrec.envs.simulator import MUJOCO_INFO
from rlrec.formats.exporting.aligned import reset_path, with_observations
from rlrec.values.columns import INFOS, SOURCES, Column, paths_under
from rlrec.values.schema import presence

JOINTS = (f"{INFOS}/qpos", f"{INFOS}/qvel")
WHOLE_STATE = f"{INFOS}/{MUJOCO_INFO}/state"
"""The column of MuJoCo's integration state, which begins with the time."""


def state_paths(contents: Contents) -> list[str]:
    """Returns the columns of numbers among the infos that --sim-state adds."""
    schema = contents.view.schema
    paths = [path for path in JOINTS if path in schema]
    paths += paths_under(schema, f"{INFOS}/{MUJOCO_INFO}")
    return [path for path in paths if not schema[path].is_text]


def imported_sources(contents: Contents) -> np.ndarray:
    """Returns for each source whether another tool recorded it."""
    return np.array([each["policy"]["kind"] == "imported" for each in contents.manifest.sources])


def states_before(contents: Contents, path: str, start: int, stop: int) -> Column:
    """Returns for these steps the info `path` as it was when the action was chosen."""
    view = contents.view
    found = with_observations(view, path, view.schema[path], start, stop)
    if not (is_imported := imported_sources(contents)).any():
        return found
    # An import leaves an info of T rows as it is, and those of D4RL's are the states before.
    episodes = view.episodes_at(np.arange(start, stop))
    paths = [each for each in (SOURCES, reset_path(path)) if each in view.schema]
    rows = view.read_episodes(int(episodes[0]), int(episodes[-1]) + 1, paths)
    stays = is_imported[rows[SOURCES].values]
    if reset_path(path) in rows:
        stays &= ~presence(rows[reset_path(path)])
    stays, stored = stays[episodes - episodes[0]], view.read_steps(start, stop, [path])[path]
    found.values[stays] = stored.values[stays]
    return Column(found.values, np.where(stays, presence(stored), presence(found)))


def lacks_some(contents: Contents, path: str) -> bool:
    """Returns whether the state in the info `path` is unknown before some step."""
    view = contents.view
    size = view.block_rows([path])
    spans = ((start, min(start + size, view.steps)) for start in range(0, view.steps, size))
    return not all(presence(states_before(contents, path, *span)).all() for span in spans)
