"""Finding episodes that come more than once."""

import hashlib
import zlib
from collections.abc import Iterator

import numpy as np

from rlrec.datasets.checksums import content_of
from rlrec.datasets.view import View
from rlrec.values.columns import FINAL_OBSERVATIONS, RETURNS, SEEDS, TRANSITION_ROOTS, paths_under
from rlrec.values.schema import episode_paths, step_paths


def content_hashes(view: View) -> Iterator[bytes]:
    """For each episode, a hash of its transitions."""
    schema = {path: view.schema[path] for path in paths_under(view.schema, *TRANSITION_ROOTS)}
    steps = step_paths(schema)
    for start, stop in view.groups():
        hashes = [hashlib.sha256() for _ in range(start, stop)]
        bounds = view.offsets[start : stop + 1]
        for first, block in view.step_blocks(steps, int(bounds[0]), int(bounds[-1])):
            # A long episode is alone in its group, so its blocks are cut alike wherever it lies.
            cuts = np.maximum(bounds - first, 0).tolist()
            for column in block.values():
                for each, low, high in zip(hashes, cuts, cuts[1:]):
                    each.update(content_of(column.values[low:high]))
        for column in view.read_episodes(start, stop, episode_paths(schema)).values():
            for index, each in enumerate(hashes):
                each.update(content_of(column.values[index : index + 1]))
        yield from (each.digest() for each in hashes)


def all_the_same(view: View) -> bool:
    if len(view) < 2 or (view.lengths != view.lengths[0]).any():
        return False
    hashes = content_hashes(view)
    first = next(hashes)
    return all(each == first for each in hashes)


def repeated_episodes(view: View, same_seed: bool) -> list[tuple[int, int]]:
    """Pairs of an episode and the earlier one that it equals. Only likely ones are read."""
    keys = view.lengths.copy()
    cheap = [SEEDS] if same_seed else []
    if not same_seed or view.schema[SEEDS].masked:  # absent seeds tell no episodes apart
        cheap += paths_under(view.schema, RETURNS, FINAL_OBSERVATIONS)
    for first, block in view.episode_blocks(cheap):
        for path, (values, *_) in block.items():
            if path != SEEDS:
                rows = (content_of(values[row : row + 1]) for row in range(len(values)))
                values = np.fromiter(map(zlib.crc32, rows), np.int64)
            keys[first : first + len(values)] *= 0x9E3779B97F4A7C1  # wraps, as a hash should
            keys[first : first + len(values)] += values
    ordered = np.sort(keys)
    likely = np.flatnonzero(np.isin(keys, ordered[1:][ordered[1:] == ordered[:-1]]))
    earliest: dict[tuple[int, bytes], int] = {}
    pairs = []
    for index, content in zip(likely.tolist(), content_hashes(view.select(likely))):
        if (earlier := earliest.setdefault((int(keys[index]), content), index)) != index:
            pairs.append((index, earlier))
    return pairs
