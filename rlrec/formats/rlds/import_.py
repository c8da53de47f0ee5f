"""RLDS's episodes. A step has an observation, and the action and the reward that follow it."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rlrec.base.errors import warn
from rlrec.base.wording import counted
from rlrec.formats.arrays.file import ArrayFile
from rlrec.formats.arrays.import_ import imported_as_laid_out
from rlrec.formats.arrays.roles import FINAL_ROWS
from rlrec.formats.arrays.tasks import add_tasks
from rlrec.formats.exchange import STATE
from rlrec.formats.importing.rows import blocks_of
from rlrec.formats.importing.source import Imported, Request
from rlrec.formats.rlds import envlogger_folder, tfds_folder
from rlrec.formats.rlds.export import INSTRUCTION
from rlrec.values.columns import ACTIONS, INFOS, OBSERVATIONS, REWARDS, TERMINATEDS, paths_under

FORMAT = "rlds"
_KEYS = {ACTIONS: "action", REWARDS: "reward", TERMINATEDS: "is_terminal", INFOS: "info"}
_INSTRUCTIONS = (INSTRUCTION, f"observation/natural_{INSTRUCTION}", f"observation/{INSTRUCTION}")
_DISCOUNT = "discount"


def _is_envloggers(path: str) -> bool:
    return os.path.isfile(f"{path}/{envlogger_folder.MARK}")


def recognises(path: str) -> bool:
    return _is_envloggers(path) or bool(tfds_folder.version_folders(path))


@contextlib.contextmanager
def read(request: Request) -> Iterator[Imported]:
    opener = (
        envlogger_folder.open_envlogger if _is_envloggers(request.path) else tfds_folder.open_tfds
    )
    with opener(request) as file:
        assert file.cuts is not None
        given = dict(request.keys)
        if file.final_rows is None and _has_final_rows(file, file.cuts - 1, given.get(FINAL_ROWS)):
            file.final_rows = file.cuts - 1
        given.pop(FINAL_ROWS, None)
        has_finals = file.final_rows is not None
        if empty := int((np.diff(file.cuts, prepend=0) <= has_finals).sum()):
            warn(f"{file.name} has {counted(empty, 'episode')} without a step. They are left out.")
        for name in ("is_first", "is_last"):
            file.discard(name, "it follows from the episodes")
        _take_discounts(file, file.cuts)
        texts = [name for name, array in file.arrays.items() if not array.is_numbers]
        if instructions := [name for name in _INSTRUCTIONS if name in texts]:
            add_tasks(file, instructions[0])
        seen = [name for name in paths_under(file.arrays, "observation") if name not in texts]
        keys = {
            OBSERVATIONS + file.as_path(name).removeprefix("observation"): name for name in seen
        }
        if seen == [f"observation/{STATE}"]:
            keys = {OBSERVATIONS: seen[0]}
        yield imported_as_laid_out(file, keys | _KEYS, replace(request, keys=given))


def _has_final_rows(file: ArrayFile, lasts: np.ndarray, given: str | None) -> bool:
    """RLDS says that a last row's action and reward mean nothing. Many datasets have real ones."""
    if given is not None:
        return bool(given)
    outcomes = (file.arrays[name] for name in paths_under(file.arrays, "action", "reward"))
    if not any(np.any(each.taken(len(lasts), lasts.__getitem__).rows[:]) for each in outcomes):
        return True
    warn(
        f"The last rows of episodes in {file.name} have actions or rewards, so each is taken as a "
        "step. If they hold only the final observation, add --key final_rows=is_last."
    )
    return False


def _take_discounts(file: ArrayFile, cuts: np.ndarray) -> None:
    """A discount goes with its action, where other arrays of T+1 rows go with the observation."""
    if (discounts := file.arrays.get(_DISCOUNT)) is None:
        return
    if file.final_rows is not None:
        cuts = cuts - np.arange(len(cuts)) - 1
        discounts = discounts.taken(cuts[-1], lambda rows: rows + cuts.searchsorted(rows, "right"))
    file.arrays[_DISCOUNT] = discounts
    if discounts.is_numbers and len(discounts.shape) == 1:
        for start, block in blocks_of(discounts.rows):
            ends = np.isin(start + 1 + np.arange(len(block)), cuts)
            if not ((block == 1) | (ends & (block == 0))).all():
                return
        file.discard(_DISCOUNT, "it is 1 until an episode ends")
