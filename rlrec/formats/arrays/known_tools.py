"""Flat files in which a usual name means something else, because of the tool that wrote them."""

import numpy as np

from rlrec.base.errors import warn
from rlrec.formats.arrays.file import Array, ArrayFile
from rlrec.formats.arrays.markers import holds_flags, stops_of
from rlrec.formats.arrays.roles import (
    DONES,
    ENDS,
    FINAL_ROWS,
    MARKERS,
    STARTS,
    Roles,
)
from rlrec.formats.exchange import NEXT_OBSERVATIONS
from rlrec.values.columns import REWARDS, TERMINATEDS, TRUNCATEDS


def read_as_its_tool_does(file: ArrayFile, roles: Roles, rows: int) -> None:
    names = roles.names
    if _is_ogbench(file, roles, rows):
        file.layout = "OGBench's dataset"
        names[FINAL_ROWS] = names.pop(TERMINATEDS)
        warn(
            f"{file.name} is read as OGBench's: it has no rewards, so terminals is taken to mark "
            "the row of each final observation. If it marks terminations, add "
            "--key terminals=terminals."
        )
    elif names.get(DONES) == "episode_terminals":
        file.layout = "d3rlpy 1's dump"
        if "discrete_action" in file.arrays and "version" not in file.arrays:
            warn(
                f"{file.name} is from d3rlpy before 1.0, where row t held the reward of step t-1. "
                "Its rows are imported as they are, as d3rlpy 1 and 2 read them."
            )
    elif {"obs", "acts", "terminal"} <= file.arrays.keys() and (
        file.cuts is not None or names.get(ENDS) == "indices"
    ):
        file.layout = "imitation's trajectories"
    elif STARTS in roles and "episode_returns" in file.arrays:
        file.layout = "Stable Baselines' expert file"
        file.discard("episode_returns", "the returns follow from the rewards")
    elif {"is_first", "is_last"} & set(names.values()) and FINAL_ROWS not in roles.given:
        warn(
            f"Each row of {file.name} is taken as a step. If an episode's last row holds only its "
            "final observation, as in RLDS, add --key final_rows=is_last."
        )
    if ENDS in roles and names[ENDS] != "indices":
        _make_exclusive(file, names[ENDS], rows)
    if FINAL_ROWS in roles:
        name = names[FINAL_ROWS]
        if file.arrays[name].length != rows:
            roles.drop(FINAL_ROWS, f"has no flag for each of the {rows:,} rows")
        file.final_rows = stops_of(file.arrays[name].rows, name) - 1
        file.uses[name] = "the rows that hold a final observation, and no step"


def _is_ogbench(file: ArrayFile, roles: Roles, rows: int) -> bool:
    others = (REWARDS, NEXT_OBSERVATIONS, TRUNCATEDS, DONES, *MARKERS)
    if file.cuts is not None or any(role in roles for role in others):
        return False
    if roles.names.get(TERMINATEDS) != "terminals" or roles.given & {TERMINATEDS, FINAL_ROWS}:
        return False
    terminals = file.arrays["terminals"]
    if terminals.length != rows or not holds_flags(terminals):
        return False
    stops = stops_of(terminals.rows, "terminals")
    return rows in stops and bool((np.diff(stops, prepend=0) > 1).all())


def _make_exclusive(file: ArrayFile, name: str, rows: int) -> None:
    """Some tools give the index of each episode's last row, and others the one after it."""
    ends = file.arrays[name]
    is_list = ends.is_numbers and len(ends.shape) == 1 and 0 < ends.length < rows
    if is_list and (values := ends.rows[:])[-1] == rows - 1:
        file.arrays[name] = Array(values.astype(np.int64) + 1)
