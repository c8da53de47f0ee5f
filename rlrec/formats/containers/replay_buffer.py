"""Stable-Baselines3's replay buffer: a ring of shape (size, environments, ...)."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rlrec.base.errors import RlrecError
from rlrec.base.keys import escape
from rlrec.formats.exchange import NEXT_OBSERVATIONS
from rlrec.formats.importing import layouts
from rlrec.formats.importing.file import Array, ArrayFile
from rlrec.formats.importing.rows import Mapped, Taken, blocks_of
from rlrec.formats.importing.source import Request
from rlrec.policies.checkpoints.pickles import Call, as_array, as_space
from rlrec.values.columns import ACTIONS, OBSERVATIONS, REWARDS

_NEEDED = {"pos", "full", "n_envs", "observations", "actions", "dones", "action_space"}


def is_replay_buffer(found: Any) -> bool:
    return isinstance(found, Call) and isinstance(found.state, dict) and set(found.state) >= _NEEDED


def replay_buffer(state: dict[str, Any], request: Request) -> ArrayFile:
    """The steps of each environment in turn, the oldest first."""
    size, lanes = as_array(state[REWARDS]).shape
    position, is_full = int(as_array(state["pos"])), bool(as_array(state["full"]))
    # To save memory, a step's next observation is the following row, also at the ring's end.
    shares_rows = bool(state.get("optimize_memory_usage"))
    oldest, steps = (position + shares_rows, size - shares_rows) if is_full else (0, position)
    if not 0 < steps <= size:
        raise RlrecError(f"{request.name} holds no steps.")

    def in_order(saved: Any, shift: int = 0) -> Taken:
        ring = as_array(saved)
        return Taken(
            ring.reshape(size * lanes, *ring.shape[2:]),
            steps * lanes,
            lambda rows: (oldest + shift + rows % steps) % size * lanes + rows // steps,
        )

    names = [
        REWARDS,
        ACTIONS,
        "dones",
        *["timeouts"] * bool(state.get("handle_timeout_termination")),
    ]
    arrays = {name: Array(in_order(state[name])) for name in names}
    goes_on = Mapped(arrays["dones"].rows, np.logical_not)
    for key, saved in _leaves(state[OBSERVATIONS]).items():
        arrays[OBSERVATIONS + key] = Array(in_order(saved))
        if shares_rows:  # the reset has written over each final observation
            arrays[NEXT_OBSERVATIONS + key] = Array(in_order(saved, 1), goes_on)
        else:
            following = _leaves(state[NEXT_OBSERVATIONS])[key]
            arrays[NEXT_OBSERVATIONS + key] = Array(in_order(following))
    file = ArrayFile(request.name, "pickle", arrays, layouts.SB3_BUFFER)
    file.spaces = as_space(state["observation_space"]), as_space(state["action_space"])
    file.cuts = np.arange(1, lanes + 1) * steps
    if ACTIONS not in request.keys:
        _unscale_actions(file, file.spaces[1])
    if is_full:
        file.uses["pos"] = "the oldest row, so an environment's first episode may lack its start"
    return file


def _leaves(saved: Any) -> dict[str, Any]:
    if isinstance(saved, dict):
        return {f"/{escape(key)}": each for key, each in saved.items()}
    return {"": saved}


def _unscale_actions(file: ArrayFile, space: Any) -> None:
    """Its algorithms store a Box action scaled to -1 to 1. This is their own way back."""
    if not isinstance(space, spaces.Box) or not space.is_bounded():
        return
    low, high, stored = space.low.ravel(), space.high.ravel(), file.arrays[ACTIONS].rows
    if ((low == -1) & (high == 1)).all() or any((abs(b) > 1).any() for _, b in blocks_of(stored)):
        return
    file.arrays[ACTIONS] = Array(
        Mapped(stored, lambda rows: low + 0.5 * (rows + 1.0) * (high - low))
    )
    file.uses[ACTIONS] = f"scaled back from ±1 to {space}"
