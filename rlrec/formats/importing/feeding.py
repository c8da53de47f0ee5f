"""An importer's pieces, handed to a segmenter in blocks of a good size."""

from collections.abc import Iterable

from rlrec.base.progress import Progress
from rlrec.datasets.view import BLOCK_BYTES
from rlrec.formats.importing.source import Piece
from rlrec.values.columns import LENGTHS, REWARDS, Block
from rlrec.values.schema import concatenate, conform, merge_schemas, schema_of
from rlrec.writing.segmenter import Segmenter

_MOST_WAITING = 256


def feed(segmenter: Segmenter, pieces: Iterable[Piece], total: int, progress: Progress) -> None:
    waiting: list[tuple[Block, Block]] = []
    waiting_bytes = episodes_done = steps_done = 0

    def flush() -> None:
        nonlocal waiting_bytes, episodes_done
        if waiting:
            steps, episodes = map(_joined, zip(*waiting))
            first, episodes_done = episodes_done, episodes_done + len(episodes[LENGTHS].values)
            segmenter.add_episodes(range(first, episodes_done), steps, episodes)
            waiting.clear()
            waiting_bytes = 0

    for steps, episodes in pieces:
        if steps and episodes:
            waiting.append((steps, episodes))
            row_bytes = sum(kind.row_bytes for kind in schema_of(steps).values())
            waiting_bytes += row_bytes * len(steps[REWARDS].values)
            if waiting_bytes >= BLOCK_BYTES // 4 or len(waiting) >= _MOST_WAITING:
                flush()
        elif steps:
            flush()
            segmenter.add_stretch(episodes_done, steps)
        elif episodes:
            segmenter.end_stretches(episodes_done, episodes)
            episodes_done += 1
        if steps:
            steps_done += len(steps[REWARDS].values)
            progress("steps read", steps_done, max(total, steps_done))
    flush()


def _joined(blocks: tuple[Block, ...]) -> Block:
    schema = merge_schemas(map(schema_of, blocks))
    counts = [len(next(iter(block.values())).values) for block in blocks]
    return concatenate([conform(block, count, schema) for block, count in zip(blocks, counts)])
