"""Values that have no schema, such as infos, as columns."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from rlrec.base.errors import Notify
from rlrec.base.keys import escape
from rlrec.base.tree import KeyPath
from rlrec.values.columns import (
    EXACT_IN_FLOAT,
    Block,
    Column,
    ColumnType,
    has_big_integers,
    spread,
    text_array,
)
from rlrec.values.jsontext import to_json
from rlrec.values.schema import MAX_COLUMNS, merge_types
from rlrec.values.snapshot import IMMUTABLE
from rlrec.values.types import Info

_NUMBERS = IMMUTABLE - {str, type(None)}


def are_of_one_form(values: Sequence[Any]) -> bool:
    """Returns whether each key is sure to have one type and shape across these infos.

    A list is not examined, and gives False.
    """
    kinds = set(map(type, values))
    if kinds == {dict}:
        members = (each for each, _ in _by_key(values).values())
        return all(map(are_of_one_form, members))
    if kinds == {np.ndarray}:
        return len({(each.dtype, each.shape) for each in values}) == 1
    return len(kinds) <= 1 and list not in kinds


def value_forms(values: Iterable[Any], path: KeyPath = ()) -> frozenset[object]:
    """Returns the types and shapes that each key has in `values`. They decide its column's type."""
    forms: set[object] = set()
    for value in values:
        if type(value) is dict and value:
            for key, member in value.items():
                forms |= value_forms([member], (*path, key))
        elif (array := value if type(value) is np.ndarray else _as_array(value)) is None:
            forms.add((path, type(value)))
        else:
            forms.add((path, array.dtype, array.shape, has_big_integers(array)))
    return frozenset(forms)


def pack_dicts(rows: Sequence[Mapping[Any, Any]], root: str, notify: Notify) -> Block:
    """Returns a column under `root` for each leaf of the dicts, which `snapshot_info` made."""
    if not any(rows):
        return {}
    return _pack(rows, None, len(rows), root, notify, may_be_empty=True)


def _pack(
    values: Sequence[Any],
    positions: np.ndarray | None,
    count: int,
    path: str,
    notify: Notify,
    may_be_empty: bool = False,
) -> Block:
    """Turns values from infos into columns: one for each leaf if they are dicts, or else one.

    The columns have `count` rows, with `values` at `positions`, or in every row if that is None.
    """
    kinds = set(map(type, values))
    # An empty dict has no leaf to show that it was there, so it needs JSON.
    if kinds == {dict} and (may_be_empty or all(values)):
        block: Block = {}
        for key, (members, where) in _by_key(values).items():
            if positions is not None:
                where = positions if where is None else positions[where]
            block |= _pack(members, where, count, f"{path}/{escape(key)}", notify)
            if len(block) > MAX_COLUMNS:
                message = f"{path} has more than {MAX_COLUMNS:,} keys, so it is stored as JSON."
                notify("many keys", message)
                break
        else:
            return block
    column = pack_values(values, path, notify, kinds)
    if positions is None:
        return {path: column}
    mask = np.zeros(count, bool)
    mask[positions] = True
    return {path: spread(column, mask)}


def _by_key(rows: Sequence[Info]) -> dict[Any, tuple[list[Any], np.ndarray | None]]:
    """Returns for each key its values and the rows that have it, with None for all rows."""
    if len(set(map(len, rows))) == 1:
        try:
            return {key: (list(map(itemgetter(key), rows)), None) for key in rows[0]}
        except KeyError:
            pass
    found: dict[Any, list[int]] = {}
    for position, row in enumerate(rows):
        for key in row:
            found.setdefault(key, []).append(position)
    return {
        key: ([rows[i][key] for i in where], np.array(where) if len(where) < len(rows) else None)
        for key, where in found.items()
    }


def pack_values(
    values: Sequence[Any], path: str, notify: Notify, kinds: set[type] | None = None
) -> Column:
    """Returns a typed column for numbers or arrays of one shape, and otherwise one of JSON."""
    typed = _typed(values, kinds or set(map(type, values)))
    if typed is not None:
        return Column(typed)

    def on_repr(text: str) -> None:
        notify("repr", f"{path} holds an object with no JSON form. Its repr is stored: {text[:80]}")

    return Column(text_array(to_json(value, on_repr) for value in values), is_json=True)


def _typed(values: Sequence[Any], kinds: set[type]) -> np.ndarray | None:
    """Returns the values as one numeric array, or None if no dtype and shape holds them all."""
    if not kinds <= _NUMBERS | {np.ndarray, list}:
        return None
    if len(kinds) == 1 and kinds <= _NUMBERS:
        try:
            return np.fromiter(values, np.dtype(type(values[0])).name, len(values))
        except OverflowError:
            pass
    arrays = []
    for value in values:
        if (array := value if type(value) is np.ndarray else _as_array(value)) is None:
            return None
        arrays.append(array)
    forms = {(array.dtype, array.shape) for array in arrays}
    big = len(forms) > 1 and any(map(has_big_integers, arrays))
    types = sorted(ColumnType(dtype.name, shape, big=big) for dtype, shape in forms)
    merged = functools.reduce(merge_types, types)
    return None if merged.is_text else np.array(arrays, merged.dtype)


def _as_array(value: object) -> np.ndarray | None:
    """Returns a number or a rectangular list of numbers as an array, or None if not exact."""
    try:
        array = np.array(value)
    except ValueError:
        return None
    if array.dtype.kind not in "biufc" or not array.size:
        return None
    if type(value) is list and array.dtype.kind in "fc":
        sizes = np.abs(array[np.isfinite(array)]).astype(np.float64)
        if (sizes >= EXACT_IN_FLOAT).any() and _has_integers(value):
            return None
    return array


def _has_integers(value: object) -> bool:
    if type(value) is list:
        return any(map(_has_integers, value))
    return np.asarray(value).dtype.kind in "iu"
