"""New episodes, kept in a journal until they are written: those of a filter or of an import."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from rlrec.base.progress import Progress, silent
from rlrec.datasets.contents import Contents, unwritten
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.journal.parts import Journal
from rlrec.datasets.view import View
from rlrec.filters.chain import FilterChain
from rlrec.recording.guards import Notices
from rlrec.recording.setup import stored_spaces
from rlrec.stores.place import LocalPlace
from rlrec.writing.filtering import BlockFilter
from rlrec.writing.segmenter import Segmenter


class Spool:
    """Give episodes to `segmenter`, numbered from 0, and then read them all through `view`.

    Their column types need not be known beforehand. The files last as long as `scratch` does.
    """

    def __init__(
        self, observation_space: Any, action_space: Any, scratch: str, filters: Sequence[Any] = ()
    ) -> None:
        self.chain = FilterChain(filters, observation_space, action_space)
        self.notify = Notices()
        folder = tempfile.mkdtemp(dir=scratch)
        self._parts = LocalPlace(f"{folder}/parts")
        self._journal = Journal(self._parts, folder)
        block_filter = BlockFilter(self.chain, observation_space, action_space, self.notify)
        self.segmenter = Segmenter(block_filter, folder, self._journal.append)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._journal.close()

    def spaces(self) -> dict[str, Any]:
        return stored_spaces(self.chain.observation_space, self.chain.action_space)

    def view(self) -> View:
        self._journal.close()
        ledger = CommitIndex()
        ledger.add_journal(self._parts)
        return ledger.view()


def filtered(
    contents: Contents, filters: Sequence[Any], scratch: str, progress: Progress = silent
) -> Contents:
    """`contents` with `filters` applied, and added to the recipe of each source."""
    if not filters:
        return contents
    view = contents.view
    with Spool(contents.observation_space, contents.action_space, scratch, filters) as spool:
        for start, stop in view.groups():
            first, last = int(view.offsets[start]), int(view.offsets[stop])
            episodes = view.read_episodes(start, stop)
            if stop - start > 1:
                spool.segmenter.add_episodes(
                    range(start, stop), view.read_steps(first, last), episodes
                )
            else:
                for _, steps in view.step_blocks(None, first, last):
                    spool.segmenter.add_stretch(start, steps)
                spool.segmenter.end_stretches(start, episodes)
            progress("steps filtered", last, view.steps)
        new_view = spool.view()
    sources = [_with_filters(source, spool.chain) for source in contents.manifest.sources]
    manifest = replace(contents.manifest, spaces=spool.spaces(), sources=sources, run=None)
    return replace(contents, view=new_view, manifest=unwritten(manifest, new_view))


def _with_filters(source: dict[str, Any], chain: FilterChain) -> dict[str, Any]:
    recipe = source["recipe"]
    return source | {
        "recipe": recipe | {"filters": [*recipe.get("filters", []), *chain.settings]},
        "filter_hashes": [*source.get("filter_hashes", []), *chain.hashes],
    }
