"""Where stored rows and replayed rows differ."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlrec.recording.scalar.probe import same
from rlrec.values.columns import Block, Column
from rlrec.values.jsontext import from_json
from rlrec.values.numbers import show
from rlrec.values.schema import conform, merge_schemas, presence, schema_of


class Difference(NamedTuple):
    step: int
    path: str
    stored: str
    replayed: str


def differences(stored: Block, replayed: Block, count: int, first: int) -> Iterator[Difference]:
    """The first in each column, for `count` rows that begin at step `first` of an episode."""
    if _forms(stored) != _forms(replayed):  # a dataset's types come from all of its episodes
        schema = merge_schemas([schema_of(stored), schema_of(replayed)])
        stored, replayed = conform(stored, count, schema), conform(replayed, count, schema)
    for path, column in stored.items():
        other = replayed[path]
        unequal = column.values != other.values
        if not unequal.any() and column.mask is other.mask is None:
            continue
        if column.values.dtype.kind in "fc":
            unequal &= ~(np.isnan(column.values) & np.isnan(other.values))
        one_absent = presence(column) != presence(other)
        for row in np.flatnonzero(unequal.reshape(count, -1).any(axis=1) | one_absent).tolist():
            if one_absent[row]:
                yield Difference(first + row, path, _shown(column, row), _shown(other, row))
            elif column.is_json and same(*(from_json(c.values[row]) for c in (column, other))):
                continue  # such as 1 and 1.0
            else:
                index = np.argwhere(unequal[row])[0].tolist() if unequal.ndim > 1 else []
                at = f" at {index}" if index else ""
                shown = _shown(column, row, *index) + at, _shown(other, row, *index)
                yield Difference(first + row, path, *shown)
            break


def _forms(block: Block) -> dict[str, object]:
    return {path: (c.values.dtype, c.values.shape, c.is_json) for path, c in block.items()}


def _shown(column: Column, row: int, *index: int) -> str:
    if not presence(column)[row]:
        return "nothing"
    return show(np.asarray(column.values[(row, *index)]).tolist())
