"""What lies under a dataset's name: a finished store, a run's journal, or both."""

import functools
import shlex
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlrec.base.errors import DamagedError, RlrecError, UsageError
from rlrec.base.threads import executor
from rlrec.base.types import Keywords, PathLike, Progress, silent
from rlrec.datasets.checksums import Checksums, digest_of
from rlrec.datasets.journal.folder import WorkFolder
from rlrec.datasets.journal.index import CommitIndex
from rlrec.datasets.journal.series import finished_run, series_of
from rlrec.datasets.manifest import Manifest
from rlrec.datasets.narrowing import narrowest_dtypes
from rlrec.datasets.table import PaddedFileError, StoredTable
from rlrec.datasets.view import View
from rlrec.stores.kinds import STORES, place_of
from rlrec.stores.place import Place
from rlrec.values.columns import REWARDS, TRANSITION_ROOTS, paths_under
from rlrec.values.spaces import AgentDict, space_from_json
from rlrec.values.types import Space


@dataclass(frozen=True, eq=False)
class Contents:
    """An opened dataset, a selection from one, or several joined: its episodes and manifest."""

    view: View
    manifest: Manifest
    place: Place | None = None
    complete: bool = True
    note: str | None = None
    """A sentence on what is unfinished under this name and how to go on, if anything is."""
    parts: tuple["Contents", ...] = ()
    """The datasets that were joined to make this, if it has exactly their episodes."""
    members: tuple[Place, ...] = ()
    """The places of the datasets that were joined. Unlike `parts`, a selection keeps them."""
    folders: tuple[Place, ...] = ()
    """The folders that the user named, each of which stands for all the datasets in it."""
    cost_key: str | None = None
    """The info to read as the cost, in place of the one that each source was recorded with."""

    @property
    def places(self) -> list[Place]:
        """The places that the episodes are read from, which an output must not replace."""
        return list(self.members or filter(None, [self.place]))

    @functools.cached_property
    def observation_space(self) -> Space:
        return space_from_json(self.manifest.spaces["observation"])

    @functools.cached_property
    def action_space(self) -> Space:
        return space_from_json(self.manifest.spaces["action"])

    @functools.cached_property
    def agents(self) -> list[Any]:
        """The names of the agents, or an empty list if there is only one."""
        return list(self.action_space.spaces) if isinstance(self.action_space, AgentDict) else []

    @functools.cached_property
    def digest(self) -> str | None:
        """The manifest's digest, or else one worked out from the rows. None without episodes."""
        if self.manifest.digest or not len(self.view):
            return self.manifest.digest
        return digest_of_rows(self)

    @property
    def stored(self) -> StoredTable | None:
        """The stored dataset's table, or None if this is a selection, a join or unfinished."""
        table = self.view.tables[0] if self.manifest.digest else None
        return table if isinstance(table, StoredTable) else None

    def with_cost_key(self, key: str | None) -> "Contents":
        if key is not None and not (isinstance(key, str) and key):
            raise UsageError(f"--cost-key takes the key of an info, not {key!r}.")
        return self if key is None else replace(self, cost_key=key)

    def select(self, episodes: slice | np.ndarray) -> "Contents":
        view = self.view.select(episodes)
        manifest = manifest_for_view(replace(self.manifest, run=None), view)
        return replace(self, view=view, manifest=manifest, parts=())


def digest_of_rows(contents: Contents, progress: Progress = silent) -> str:
    """Reads all the transitions, and returns the digest that they would be stored with."""
    view, _ = narrowest_dtypes(contents.view, contents.observation_space, contents.action_space)
    paths = paths_under(view.schema, *TRANSITION_ROOTS)
    view.check_wide_rows_too()
    with executor() as pool:
        checksums = Checksums({path: view.schema[path] for path in paths}, pool)
        for first, block in view.blocks(paths):
            checksums.update(block)
            if REWARDS in block:
                progress("steps hashed", first, view.steps)
        return digest_of(checksums.entries())


def with_edited_view(contents: Contents, view: View) -> Contents:
    """Returns a dataset with edited episodes, which its run and its stored parts no longer give."""
    manifest = manifest_for_view(replace(contents.manifest, run=None), view)
    return replace(contents, view=view, manifest=manifest, parts=())


def manifest_for_view(manifest: Manifest, view: View) -> Manifest:
    """Returns `manifest` with the counts of `view`, without the fields that writing fills in."""
    unknown: Keywords = {"digest": None, "outcomes": {}, "anomalies": {}, "columns": {}}
    return replace(manifest, episodes=len(view), steps=view.steps, **unknown)


def load(path: PathLike) -> Contents:
    """Opens one dataset by its path: the finished file, or else its unfinished run's episodes."""
    place = place_of(path)
    work = WorkFolder(place.resolved())
    if work.holds_whole_output():
        note = "It is whole, but was not yet moved into place. " + _how_to_go_on(place, True)
        return replace(load_store(work.building), place=place, complete=False, note=note)
    journal = Manifest.from_text(work.run.read(), place) if work.run.exists() else None
    if journal and (not place.exists() or (journal.extends and not work.failed.exists())):
        return _load_journal(place, work, journal)
    if not place.exists():
        raise RlrecError(f"There is no dataset at {place}. Check the path.")
    if place.suffix == ".npz":
        raise PaddedFileError(
            f"{place} is not a dataset. If it is a padded batch, use the dataset it was made from. "
            "If it holds flat columns, convert it with `rlrec import`."
        )
    if place.suffix not in STORES:
        raise RlrecError(
            f"{place} is not an rlrec dataset, whose name ends in {', '.join(STORES)}."
        )
    contents = load_store(place)
    if journal:
        note = "A run that will replace or extend it is incomplete. " + _how_to_go_on(
            place, bool(journal.run)
        )
        return replace(contents, note=note)
    return contents


def load_store(place: Place) -> Contents:
    table = StoredTable(place)
    try:
        return Contents(View.of(table), table.manifest, place)
    finally:
        table.release()


def read_index(work: WorkFolder, manifest: Manifest) -> CommitIndex:
    """Indexes the episodes in an unfinished run's work folder, and in any dataset it extends."""
    index = CommitIndex(manifest.run)
    if manifest.extends and work.output.exists():
        table = StoredTable(work.output)
        if table.manifest.digest != manifest.extends:
            raise DamagedError(
                f"{work.folder} goes on from a different dataset than {work.output}. "
                "Put that one back, or delete the folder."
            )
        index.add_dataset(table)
    index.add_journal(work.parts)
    return index


def _load_journal(place: Place, work: WorkFolder, journal: Manifest) -> Contents:
    """Opens the episodes that an unfinished run has saved, up to the first that is missing."""
    index = read_index(work, journal)
    note = _how_to_go_on(place, bool(journal.run))
    if journal.run is None:
        view = index.view()
    else:
        # Only an unbroken run of episodes is a fair sample: short ones finish first.
        settled = [index.settled(each, journal.run["steps"]) for each in series_of(journal.run)]
        view = index.view(settled)
        journal = replace(journal, run=finished_run(journal.run, settled))
        if later := np.count_nonzero(index.entries["length"]) - len(view):
            note = f"{later:,} later episodes are kept for when those before them are done. {note}"
    view.release()
    return Contents(view, manifest_for_view(journal, view), place, complete=False, note=note)


def _how_to_go_on(place: Place, can_resume: bool) -> str:
    """Returns the advice on how to continue an unfinished run."""
    if can_resume:
        return "To go on, run the command that began it again, with --resume."
    return (
        "Its Recorder goes on with resume=True. To keep its episodes as they are, run: "
        f"rlrec concat {shlex.quote(str(place))} --allow-incomplete -o NEW{place.suffix}"
    )
