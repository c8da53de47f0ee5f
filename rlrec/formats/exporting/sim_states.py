"""The simulator's state beside its own observation. rlrec's row t has the one after step t."""

import numpy as np

from rlrec.datasets.contents import Contents
from rlrec.envs.simulator import MUJOCO_INFO
from rlrec.values.columns import INFOS, RESET_INFOS, SOURCES, Column, blank, paths_under
from rlrec.values.schema import presence

JOINTS = (f"{INFOS}/qpos", f"{INFOS}/qvel")
WHOLE_STATE = f"{INFOS}/{MUJOCO_INFO}/state"
"""MuJoCo's integration state, which begins with the time."""


def state_paths(contents: Contents) -> list[str]:
    """The columns of numbers among the infos that --sim-state adds."""
    schema = contents.view.schema
    paths = [path for path in JOINTS if path in schema]
    paths += paths_under(schema, f"{INFOS}/{MUJOCO_INFO}")
    return [path for path in paths if not schema[path].is_text]


def reset_path(path: str) -> str:
    return RESET_INFOS + path.removeprefix(INFOS)


def imported_sources(contents: Contents) -> np.ndarray:
    """For each source, whether another tool recorded it."""
    return np.array([each["policy"]["kind"] == "imported" for each in contents.manifest.sources])


def states_before(contents: Contents, path: str, start: int, stop: int) -> Column:
    """For these steps, the info `path` as it was when the policy chose its action."""
    view, kind = contents.view, contents.view.schema[path]
    rows = np.arange(start, stop)
    episodes = view.episodes_at(rows)
    span = int(episodes[0]), int(episodes[-1]) + 1
    episodes -= span[0]

    resets = Column(blank(kind, span[1] - span[0]), np.zeros(span[1] - span[0], bool))
    of_resets = view.schema.get(reset_path(path))
    if of_resets and not of_resets.is_text and of_resets.shape == kind.shape:
        (resets,) = view.read_episodes(*span, [reset_path(path)]).values()
    # An import leaves an info of T rows as it is, and D4RL's are the states before already.
    is_imported = imported_sources(contents)
    is_shifted = (
        presence(resets) | ~is_imported[view.read_episodes(*span, [SOURCES])[SOURCES].values]
    )

    earlier = max(0, start - 1)
    stored = view.read_steps(earlier, stop, [path])[path]
    found = stored.rows(rows - earlier - is_shifted[episodes])
    present = presence(found)
    at_reset = (rows == view.offsets[episodes + span[0]]) & is_shifted[episodes]
    found.values[at_reset] = resets.values[episodes[at_reset]]
    present[at_reset] = presence(resets)[episodes[at_reset]]
    return Column(found.values, present)


def lacks_some(contents: Contents, path: str) -> bool:
    """Whether the state before some step is unknown."""
    view = contents.view
    size = view.block_rows([path])
    spans = ((start, min(start + size, view.steps)) for start in range(0, view.steps, size))
    return not all(presence(states_before(contents, path, *span)).all() for span in spans)
