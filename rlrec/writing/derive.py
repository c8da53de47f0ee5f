"""Making a dataset from episodes that are stored already, by rlrec or by another tool."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlrec.base.errors import WarnOnce
from rlrec.base.types import Progress
from rlrec.datasets.contents import Contents, load, manifest_for_view
from rlrec.datasets.dataset import Dataset
from rlrec.datasets.journal.folder import WorkFolder
from rlrec.datasets.manifest import HistoryEntry, Manifest
from rlrec.datasets.view import BLOCK_BYTES, View
from rlrec.filters.chain import FilterChain
from rlrec.stores.place import LocalPlace
from rlrec.values.columns import LENGTHS, REWARDS, SOURCES, Block
from rlrec.values.schema import join_blocks, schema_of
from rlrec.writing.head import Head
from rlrec.writing.output import Output
from rlrec.writing.segmenter import Segmenter
from rlrec.writing.sink import Sink
from rlrec.writing.writer import write_dataset

_MAX_JOINED_PIECES = 256


class EpisodeBlocks(NamedTuple):
    """The step columns and episode columns of some whole episodes.

    An episode that is too long to hold comes as pieces with only steps, and then one with only its
    episode row.
    """

    steps: Block
    episodes: Block


def through_sink(
    pieces: Iterable[EpisodeBlocks],
    chain: FilterChain,
    manifest: Manifest,
    scratch: str,
    on_steps: Callable[[int], None],
) -> Contents:
    """Filters blocks of episodes into temporary storage in `scratch`, and opens it as a dataset.

    The types of the columns need not be known beforehand. `on_steps` is called with the number of
    steps done.
    """
    folder = tempfile.mkdtemp(dir=scratch)
    with Sink(WorkFolder(LocalPlace(f"{folder}/episodes")), folder, manifest) as sink:
        segmenter = Segmenter(chain, WarnOnce(), scratch, sink.add)
        number = steps_done = 0
        for steps, episodes in _small_ones_joined(pieces):
            ended = len(episodes[LENGTHS].values) if episodes else 0
            segmenter.add(range(number, number + max(1, ended)), steps, episodes)
            number += ended
            steps_done += len(steps[REWARDS].values) if steps else 0
            on_steps(steps_done)
        return sink.contents()


def _small_ones_joined(pieces: Iterable[EpisodeBlocks]) -> Iterator[EpisodeBlocks]:
    """Joins small blocks of whole episodes, since many small blocks are slow to read back."""
    waiting: list[EpisodeBlocks] = []
    waiting_bytes = 0
    for piece in pieces:
        if is_whole := bool(piece.steps and piece.episodes):
            waiting.append(piece)
            row_bytes = sum(each.row_bytes for each in schema_of(piece.steps).values())
            waiting_bytes += row_bytes * len(piece.steps[REWARDS].values)
        is_full = waiting_bytes >= BLOCK_BYTES // 4 or len(waiting) >= _MAX_JOINED_PIECES
        if waiting and (is_full or not is_whole):
            yield EpisodeBlocks(*map(join_blocks, zip(*waiting)))
            waiting, waiting_bytes = [], 0
        if not is_whole:
            yield piece
    if waiting:
        yield EpisodeBlocks(*map(join_blocks, zip(*waiting)))


def pieces_of(view: View) -> Iterator[EpisodeBlocks]:
    """Yields all of a view's episodes, in blocks that fit in memory. A long one takes several."""
    for start, stop in view.groups():
        first, last = int(view.offsets[start]), int(view.offsets[stop])
        episodes = view.read_episodes(start, stop)
        if stop - start > 1:
            yield EpisodeBlocks(view.read_steps(first, last), episodes)
        else:
            yield from (
                EpisodeBlocks(steps, {}) for _, steps in view.step_blocks(None, first, last)
            )
            yield EpisodeBlocks({}, episodes)


def write_derived(
    contents: Contents,
    history: Sequence[HistoryEntry],
    output: Output,
    compression: str,
    progress: Progress,
    head: Head | None = None,
) -> Dataset:
    """Writes and publishes a dataset that a command made from others, and opens it."""
    manifest = replace(
        manifest_for_view(contents.manifest, contents.view), run=None, history=list(history)
    )
    write_dataset(Contents(contents.view, manifest), output, compression, progress, head)
    return Dataset(load(str(output.name)))


def without_unused_sources(contents: Contents) -> Contents:
    """Drops the manifest's sources that have no episode, and renumbers the others."""
    sources = contents.manifest.sources
    used = np.bincount(contents.view.column(SOURCES).values, minlength=len(sources)) > 0
    if used.all():
        return contents
    view = View.joined([contents.view], [np.cumsum(used) - 1])
    kept = [source for source, is_used in zip(sources, used) if is_used]
    return replace(contents, view=view, manifest=replace(contents.manifest, sources=kept))
