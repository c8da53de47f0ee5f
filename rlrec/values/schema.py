"""Finding common column types for blocks that were packed apart, and joining those blocks."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.tree import is_under, nest
from rlrec.values.columns import (
    EPISODE_ROOTS,
    FREE_ROOTS,
    JSON,
    OBSERVATIONS,
    REWARDS,
    STEP_ROOTS,
    Block,
    Column,
    ColumnType,
    Schema,
    blank,
    final_path,
    is_episode_path,
    paths_under,
    rows_of,
    spread,
    text_array,
)
from rlrec.values.jsontext import from_json, to_json

MAX_COLUMNS = 1024
"""A dict with more leaves than this, over all its rows, becomes one JSON column."""


def schema_of(block: Block) -> Schema:
    return {path: column.type() for path, column in block.items()}


def merge_types(first: ColumnType, second: ColumnType) -> ColumnType:
    """Returns the narrowest column type that holds the rows of both. It may be JSON."""
    if first == second:
        return first
    masked, big = first.masked or second.masked, first.big or second.big
    if (first.dtype, first.shape) == (second.dtype, second.shape):
        text_bytes = max(first.text_bytes, second.text_bytes)
        return first._replace(masked=masked, big=big, text_bytes=text_bytes)
    if first.shape == second.shape and not first.is_text and not second.is_text:
        dtype = np.promote_types(first.dtype, second.dtype)
        if dtype.kind in "iu" or not big:
            return ColumnType(dtype.name, first.shape, masked, big)
    return ColumnType(JSON, masked=masked, text_bytes=max(map(_json_bytes, (first, second))))


def _json_bytes(column_type: ColumnType) -> int:
    return column_type.text_bytes or 128 + 4 * column_type.row_bytes


def merge_schemas(schemas: Iterable[Schema]) -> Schema:
    """Returns column types that can hold the rows of all these schemas, in stored order."""
    merged: Schema | None = None
    for schema in schemas:
        if schema != merged:
            merged = schema if merged is None else _merge_two(merged, schema)
    merged = dict(merged or {})
    # An episode's last observation is one of its observations, so the two share a dtype.
    for path in paths_under(merged, OBSERVATIONS):
        if (final := final_path(path)) in merged:
            shared = merge_types(merged[path], merged[final])
            for each in (path, final):
                merged[each] = shared._replace(masked=merged[each].masked)
    return dict(sorted(merged.items(), key=lambda item: _root_rank(item[0])))


@functools.lru_cache(maxsize=4096)
def _root_rank(path: str) -> int:
    return next(i for i, root in enumerate(STEP_ROOTS + EPISODE_ROOTS) if is_under(path, root))


def _merge_two(first: Schema, second: Schema) -> Schema:
    """Returns column types that hold both schemas. A column that one lacks becomes masked."""
    if REWARDS in first and REWARDS in second and first[REWARDS].shape != second[REWARDS].shape:
        raise RlrecError(
            f"Some rewards have shape {first[REWARDS].shape} and others {second[REWARDS].shape}. "
            "A dataset holds rewards of one shape."
        )
    merged: Schema = {}
    for path, column_type in (first | second).items():
        if path in first and path in second:
            merged[path] = merge_types(first[path], second[path])
        else:
            merged[path] = column_type._replace(masked=True)
    # A key becomes one JSON column if it is a dict in only some rows, or has too many leaves.
    for depth in range(max((path.count("/") for path in merged), default=0), 0, -1):
        groups = Counter(
            "/".join(path.split("/")[:depth]) for path in merged if path.count("/") >= depth
        )
        for group, leaves in groups.items():
            if (group in merged or leaves > MAX_COLUMNS) and paths_under([group], *FREE_ROOTS):
                size = max(_json_bytes(merged.pop(path)) for path in paths_under(merged, group))
                merged[group] = ColumnType(JSON, masked=True, text_bytes=size)
    return merged


def paths_feeding(own: Collection[str], wanted: Iterable[str]) -> list[str]:
    """Returns the columns among `own` that are needed to produce the `wanted` columns.

    That is the column itself or, where a wanted column is a whole dict as JSON, those under it.
    """
    paths = []
    for path in wanted:
        paths += [path] if path in own else paths_under(own, path)
    return paths


def conform(block: Block, count: int, schema: Schema) -> Block:
    """Converts a block's `count` rows to the column types of `schema`, which must hold them."""
    return {path: _conform(block, count, path, target) for path, target in schema.items()}


def _conform(block: Block, count: int, path: str, target: ColumnType) -> Column:
    """Returns one column of a block as the `target` type: cast, made JSON, or all absent."""
    column = block.get(path)
    is_json = target.dtype == JSON
    if column is not None and not is_json:
        return Column(column.values.astype(target.numpy_dtype, copy=False), column.mask)
    if column is not None and column.is_json:
        return column
    below = {each: block[each] for each in paths_under(block, path)} if is_json else {}
    if not below:
        return Column(blank(target, count), np.zeros(count, bool), is_json)
    rows = list(present_rows(below, count))
    texts = text_array(to_json(nest(row, path)) for row in rows if row)
    return spread(Column(texts, is_json=True), np.array([bool(row) for row in rows], bool))


def present_rows(block: Block, count: int) -> Iterator[dict[str, Any]]:
    """Yields each row as its present values by path, with JSON decoded."""
    for row in range(count):
        yield {
            path: from_json(column.values[row]) if column.is_json else column.values[row]
            for path, column in block.items()
            if column.mask is None or column.mask[row]
        }


def concatenate(blocks: Sequence[Block], copy: bool = False) -> Block:
    """Joins blocks of one schema end to end. A single block is copied only with `copy`."""
    if len(blocks) == 1 and not copy:
        return blocks[0]
    return {path: _concatenate([block[path] for block in blocks]) for path in blocks[0]}


def join_blocks(blocks: Sequence[Block]) -> Block:
    """Joins blocks end to end, in a schema that holds them all."""
    schema = merge_schemas(map(schema_of, blocks))
    counts = [len(next(iter(block.values())).values) for block in blocks]
    return concatenate([conform(block, count, schema) for block, count in zip(blocks, counts)])


def interleaved(first: Block, second: Block, is_second: np.ndarray) -> Block:
    """Merges the rows of two blocks in order, taking one of `second` where `is_second` is true."""
    schema = merge_schemas([schema_of(first), schema_of(second)])
    count = int(np.count_nonzero(is_second))
    others = len(is_second) - count
    joined = concatenate([conform(first, others, schema), conform(second, count, schema)])
    seconds = np.cumsum(is_second)
    places = np.where(is_second, others + seconds - 1, np.arange(len(is_second)) - seconds)
    return rows_of(joined, places)


def _concatenate(columns: list[Column]) -> Column:
    mask = None
    if any(column.mask is not None for column in columns):
        mask = np.concatenate([presence(column) for column in columns])
    return Column(np.concatenate([column.values for column in columns]), mask, columns[0].is_json)


def presence(column: Column) -> np.ndarray:
    """Returns a flag for each row that is present."""
    return np.ones(len(column.values), bool) if column.mask is None else column.mask


def step_paths(schema: Schema) -> list[str]:
    return [path for path in schema if not is_episode_path(path)]


def episode_paths(schema: Schema) -> list[str]:
    return [path for path in schema if is_episode_path(path)]
