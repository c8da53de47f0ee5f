"""Whether the last row of an RLDS episode is a step, or holds only the final observation.

By RLDS's rule, that row's action and reward mean nothing. Many datasets have real ones there.
"""

import numpy as np

from rlrec.formats.importing.file import Array, ArrayFile, key_flag
from rlrec.formats.importing.roles import FINAL_ROWS
from rlrec.formats.importing.rows import block_rows
from rlrec.formats.rlds import layout
from rlrec.formats.rlds.layout import DISCOUNT, IS_LAST, IS_TERMINAL, REWARD
from rlrec.values.columns import paths_under


def has_final_rows(file: ArrayFile, cuts: np.ndarray) -> bool:
    """Returns what the file's own notes or its values show, and else asks the user."""
    if notes := file.attributes.get(layout.OWN_NOTES):
        return bool(notes.has_final_rows)
    lengths = np.diff(cuts, prepend=0)
    lasts = cuts[lengths > 0] - 1
    earlier = lasts - (lengths[lengths > 0] > 1)
    if file.attributes.get(layout.OLD_EXPORT) and {DISCOUNT, IS_TERMINAL} <= file.arrays.keys():
        # Release 0.2 gave a discount of 0 to each final row, and to a step that terminated.
        discounts, terminated = file.arrays[DISCOUNT], file.arrays[IS_TERMINAL].at(lasts).rows[:]
        last, before = (discounts.at(rows).rows[:] for rows in (lasts, earlier))
        return bool(((last == 0) & (earlier < lasts) & ((before == 0) == terminated)).all())
    names = [n for n in paths_under(file.arrays, "action", REWARD) if file.arrays[n].is_numbers]
    found = [_LastRows(file.arrays[name], lasts, earlier) for name in names]
    if all(each.are_blank for each in found):
        return True
    if any(each.are_real for each in found):
        return False
    return file.ask(
        f"The last row of each episode of {file.name} has an action or a reward, but only such as "
        "fill a place: that of the row before, or always the same negative number.",
        {
            "it holds only the final observation": key_flag(FINAL_ROWS, IS_LAST),
            "it is a step": key_flag(FINAL_ROWS, ""),
        },
    )


class _LastRows:
    """What an array of actions or rewards holds in each episode's last row."""

    def __init__(self, array: Array, lasts: np.ndarray, earlier: np.ndarray) -> None:
        self.are_blank = True
        are_new = differ = False
        first, size = np.nan_to_num(array.at(lasts[:1]).rows[:]), block_rows([array.rows])
        for start in range(0, len(lasts), size):
            own = slice(start, start + size)
            last, before = (np.nan_to_num(array.at(rows[own]).rows[:]) for rows in (lasts, earlier))
            is_alone = (lasts[own] == earlier[own]).reshape(-1, *[1] * (last.ndim - 1))
            self.are_blank &= not last.any()
            are_new |= bool(((last != 0) & ((last != before) | is_alone)).any())
            differ |= bool((last != first).any())
        is_marker = not differ and bool((first == first.min()).all() and first.min() < 0)
        self.are_real = are_new and not is_marker
        """Whether they are neither copies of the rows before, nor one negative number, as -1 is."""
