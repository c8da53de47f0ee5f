"""The sink: the one way by which new episodes enter a dataset."""

import io
import threading
from dataclasses import replace
from typing import Self

import numpy as np

from rlrec.base.errors import RlrecError
from rlrec.base.wording import counted, listed
from rlrec.datasets.contents import Contents, manifest_for_view, read_index
from rlrec.datasets.journal.folder import WorkFolder
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.journal.journal import Journal
from rlrec.datasets.journal.segment import Segment, reward_shape
from rlrec.datasets.journal.series import Settled, finished_run
from rlrec.datasets.manifest import Manifest, SkippedEpisode, Source


class Sink:
    """Stores newly recorded episodes in a journal, and gives them back after checking for losses.

    The journal is the crash-safe store in the work folder, and a segment is an encoded group of
    whole episodes.
    """

    def __init__(
        self, work: WorkFolder, scratch: str, manifest: Manifest, earlier: CommitIndex | None = None
    ) -> None:
        """`earlier` holds the episodes of the run that this one resumes, if any."""
        self._work, self._scratch, self._manifest = work, scratch, manifest
        self._manifest_lock = threading.Lock()
        """Guards the manifest and its file, which the journal's thread may write too."""
        self._lock = threading.Lock()
        """Guards the rewards' shape and the counts, since each worker's thread adds segments."""
        self._reward_shape = earlier.reward_shape if earlier else None
        lengths = (earlier or CommitIndex()).entries["length"]
        self.episodes_taken, self._steps_taken = int(np.count_nonzero(lengths)), int(lengths.sum())

        self.has_begun = False
        """Whether this run has written its manifest to the work folder yet."""
        if earlier:
            self._begin()
        elif not work.has_episodes():
            self._replace_earlier_run()
        # A new run replaces an incomplete one only once it has episodes of its own.
        first_commit = None if self.has_begun else self._replace_earlier_run
        self._journal = Journal(work.parts, scratch, first_commit)

    def _replace_earlier_run(self) -> None:
        """Deletes any stopped run from the work folder, and writes this run's manifest."""
        self._work.forget_run()
        self._begin()

    def _begin(self) -> None:
        """Writes this run's manifest to the work folder, and clears any mark of failure."""
        with self._manifest_lock:
            self._work.run.write(self._manifest.to_text().encode(), self._scratch)
            self._work.failed.remove()
            self.has_begun = True

    @property
    def sources(self) -> list[Source]:
        return self._manifest.sources

    def add_sources(self, sources: list[Source]) -> int:
        """Adds sources to the manifest ahead of their episodes. Returns the first one's index."""
        with self._manifest_lock:
            earlier = self._manifest.sources
            self._manifest = replace(self._manifest, sources=[*earlier, *sources])
            if self.has_begun:
                self._work.run.write(self._manifest.to_text().encode(), self._scratch)
            return len(earlier)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._journal.close()

    def add(self, segment: Segment) -> None:
        """Appends a segment to the journal. Raises if its rewards have another shape."""
        header, shape = segment.header, reward_shape(segment.header)
        with self._lock:
            # No space declares the rewards' shape, so only this check keeps it constant.
            if self._reward_shape not in (None, shape):
                segment.payload.close()
                raise RlrecError(
                    f"Episode {header['numbers'][0]} has rewards of shape {shape}, and "
                    f"others {self._reward_shape}. A dataset holds rewards of one shape."
                )
            self._reward_shape = shape
            self._journal.append(segment)
            self.episodes_taken += len(header["lengths"])
            self._steps_taken += sum(header["lengths"])

    def commit(self) -> None:
        """Returns once every episode that was added would survive a kill."""
        self._journal.commit()

    def skip(self, failure: SkippedEpisode) -> None:
        """Notes that an episode raised, and is left out for good."""
        self._journal.append(Segment({"failure": failure}, io.BytesIO()))

    def note_search(self, settled: list[Settled]) -> None:
        """Saves how many episodes a run with conditions has attempted, and how many it kept.

        Every episode that it kept must already have been added.
        """
        searched = [[len(each.numbers), each.episodes] for each in settled]
        self._journal.append(Segment({"searched": searched}, io.BytesIO()))

    def contents(self) -> Contents:
        """Returns every episode that was added, and raises if the journal has lost one."""
        view = self._committed().view()
        if (len(view), view.steps) != (self.episodes_taken, self._steps_taken):
            raise self._lost(f"{self.episodes_taken - len(view):,} of the episodes")
        return Contents(view, manifest_for_view(self._manifest, view))

    def settled_contents(self, settled: list[Settled]) -> Contents:
        """Returns the episodes with the `settled` numbers. Raises if the journal has lost one."""
        index, run = self._committed(), self._manifest.run
        assert run is not None
        for each in settled:
            entries, stored = index.within(each.numbers), index.summed(each.numbers)
            if stored.episodes != each.episodes:
                lost = counted(abs(each.episodes - stored.episodes), "episode")
                if not run.get("searches"):
                    lost += f" ({listed(np.setdiff1d(each.numbers, entries['number']))})"
                raise self._lost(lost)
            # Of an episode that was recorded twice, the last version may be lost.
            if stored.steps != each.steps or entries["unfinished"][:-1].any():
                raise self._lost("the last recording of an episode")
        view = index.view(settled)
        # The journal's failures, unlike the schedule's, have had their credentials taken out.
        run = finished_run(run, [index.summed(each.numbers) for each in settled])
        run.pop("extends", None)
        return Contents(view, replace(manifest_for_view(self._manifest, view), run=run))

    def _committed(self) -> CommitIndex:
        self._journal.commit()
        return read_index(self._work, self._manifest)

    def _lost(self, what: str) -> RlrecError:
        return RlrecError(
            f"The journal in {self._work.folder} has lost {what}, so nothing was published. "
            "Was a file deleted there?"
        )
