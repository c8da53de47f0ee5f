"""The names in a replay buffer, and what an import notes of it for an export."""

from typing import TypedDict

DATA, META = "data", "meta"
ENDS, TASKS = f"{META}/episode_ends", f"{META}/task"
EPISODE_META = f"episodes/reset_infos/{META}"
"""Where an import puts those arrays under `meta` that have a row for each episode."""


class Details(TypedDict, total=False):
    """The `details` of a dataset's origin."""

    types: dict[str, tuple[str, list[int]]]
    """The dtype of each array, and the shape of its rows."""
    flags: dict[str, str]
    """Maps the role of each end flag, such as `terminateds`, to its array's name in the buffer."""
    constants: dict[str, tuple[str, list[int], str]]
    """The dtype, the shape and the bytes in hexadecimal of each further array under `meta`."""
    lacks_actions: bool
    """Whether the actions were made of the robots' poses, as UMI's loader makes them."""
