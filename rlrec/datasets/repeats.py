"""Finding episodes that come more than once."""

import hashlib
from collections.abc import Iterator

import numpy as np
from gymnasium.spaces import Box

from rlrec.base.types import Progress, silent
from rlrec.datasets.checksums import content_of
from rlrec.datasets.contents import Contents
from rlrec.datasets.view import View
from rlrec.stores.codecs import as_bytes, crc32
from rlrec.values.columns import (
    FINAL_OBSERVATIONS,
    LEAD_INS,
    RETURNS,
    SEEDS,
    TRANSITION_ROOTS,
    TRIMMED_AT_START,
    paths_under,
)
from rlrec.values.schema import episode_paths, step_paths
from rlrec.values.spaces import leaves

_SHORT_ROW_BYTES = 512


def content_hashes(view: View) -> Iterator[bytes]:
    """Yields a hash of each episode's transitions."""
    schema = {path: view.schema[path] for path in paths_under(view.schema, *TRANSITION_ROOTS)}
    steps = step_paths(schema)
    for start, stop in view.groups():
        hashes = [hashlib.sha256() for _ in range(start, stop)]
        bounds = view.offsets[start : stop + 1]
        for first, block in view.step_blocks(steps, int(bounds[0]), int(bounds[-1])):
            # A long episode is alone in its group, so its blocks are cut alike wherever it lies.
            episode_starts = np.maximum(bounds - first, 0).tolist()
            for column in block.values():
                for each, low, high in zip(hashes, episode_starts, episode_starts[1:]):
                    each.update(content_of(column.values[low:high]))
        for column in view.read_episodes(start, stop, episode_paths(schema)).values():
            for index, each in enumerate(hashes):
                each.update(content_of(column.values[index : index + 1]))
        yield from (each.digest() for each in hashes)


def all_the_same(view: View) -> bool:
    """Returns whether there are several episodes, all with the same transitions."""
    if len(view) < 2 or (view.lengths != view.lengths[0]).any():
        return False
    hashes = content_hashes(view)
    first = next(hashes)
    return all(each == first for each in hashes)


def repeated_episodes(view: View, progress: Progress = silent) -> list[tuple[int, int]]:
    """Returns the index of each episode that equals an earlier one, with that one's index.

    Seeds do not count. An episode is read only if it shares its length, return and final
    observation with another.
    """
    keys = view.lengths.copy()
    for first, block in view.episode_blocks(paths_under(view.schema, RETURNS, FINAL_OBSERVATIONS)):
        for values, *_ in block.values():
            keys[first : first + len(values)] *= 0x9E3779B97F4A7C1  # wraps, as a hash should
            keys[first : first + len(values)] += _row_hashes(values)
        progress("episodes compared", first, len(view))
    ordered = np.sort(keys)
    candidates = np.flatnonzero(np.isin(keys, ordered[1:][ordered[1:] == ordered[:-1]]))
    earliest: dict[tuple[int, bytes], int] = {}
    pairs = []
    for done, (index, content) in enumerate(
        zip(candidates.tolist(), content_hashes(view.select(candidates)))
    ):
        progress("similar episodes read", done, len(candidates))
        if (earlier := earliest.setdefault((int(keys[index]), content), index)) != index:
            pairs.append((index, earlier))
    return pairs


def _row_hashes(values: np.ndarray) -> np.ndarray:
    """Returns a quick 64-bit hash of each row."""
    if values.dtype == object or values[0].nbytes > _SHORT_ROW_BYTES:
        rows = (content_of(values[row : row + 1]) for row in range(len(values)))
        return np.fromiter(map(crc32, rows), np.int64)
    content = as_bytes(values).reshape(len(values), -1)
    return np.asarray(content @ np.random.PCG64(0).random_raw(content.shape[1]).astype(np.int64))


def likely_cause(contents: Contents, pair: tuple[int, int]) -> str:
    """Returns a sentence on why two episodes may be the same, and what to do about it."""
    if LEAD_INS in contents.view.schema:
        return "--start-from came round to the same start again. Add noise, or more starts."
    if TRIMMED_AT_START in contents.view.schema:
        return "They may be the same stretch of one episode."
    seeds = contents.view.select(np.array(pair)).column(SEEDS)
    if seeds.mask is None and seeds.values[0] == seeds.values[1]:
        return (
            "They have the same seed. Give each job its own --seed, or divide a run with --shard."
        )
    observations = leaves(contents.observation_space, "").values()
    if not any(isinstance(each, Box) and each.dtype.kind == "f" for each in observations):
        return "With discrete observations, short episodes can be alike by chance."
    if seeds.mask is None:
        return "Their seeds differ, so the environment may ignore the seed of reset."
    return "Was one run given twice?"
