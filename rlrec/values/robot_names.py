"""How robot-learning tools name the parts of an observation, in an export and for a policy."""

import re

from rlrec.base.keys import unescape

PIXELS, DEPTH, STATE = "pixels", "depth", "state"
"""The keys of an observation that has camera frames."""
_ROBOT_STATES = ("", "agent_pos")


def label_of(path: str) -> str:
    """Returns a column's keys joined as one name, without a leading state, pixels or depth."""
    keys = [str(unescape(part)) for part in path.split("/")[1:]]
    if keys and keys[0] in (STATE, PIXELS, DEPTH):
        del keys[0]
    return re.sub(r"[^\w.-]|^[.-]", "_", "_".join(keys))


def vectors_of_state(vectors: list[str]) -> list[str]:
    """Returns the paths of those vectors that are joined into a robot's one state vector."""
    own = [path for path in vectors if label_of(path) in _ROBOT_STATES][:1]
    return own or [path for path in vectors if label_of(path) != "environment_state"]
