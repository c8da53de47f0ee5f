"""The folder `OUT.partial`, which holds the journal and the output being built."""

from rlrec.datasets.journal.parts import parts_in
from rlrec.stores.place import LocalPlace, Place

PARTIAL = ".partial"


class WorkFolder:
    """The paths in `OUT.partial`, the folder beside an output in which that output is made.

    `run` is the manifest of an unfinished run, and `parts` has the files of its episodes so far.
    """

    def __init__(self, output: Place) -> None:
        self.output = output
        self.folder = output.beside(PARTIAL)
        self.run = self.folder / "run.json"
        self.parts = self.folder / "parts"
        self.failed = self.folder / "failed"
        """This file exists if an extension has failed. Readers then see the dataset before it."""
        self.building = self.folder / f"new{output.suffix}"
        self.whole = self.folder / "whole"
        """This file exists once `building` is finished."""

    def has_episodes(self) -> bool:
        return self.run.exists() and bool(parts_in(self.parts))

    def holds_whole_output(self) -> bool:
        """Returns whether a finished output waits here to be moved into place."""
        return self.whole.exists() and is_whole(self.building)

    def forget_run(self) -> None:
        """Deletes the unfinished run's manifest and episodes."""
        self.run.remove()  # deleted first, since the parts count for nothing without it
        self.parts.remove()


class ShardsWork:
    """The places in the hidden folder that a folder of shards has while --shards writes to it.

    Shards that replace others are written to `new`. Once all are there, `whole` lists them, and
    from then on they are the folder's shards, wherever each lies.
    """

    def __init__(self, output: Place) -> None:
        self.output = output
        self.folder = output / PARTIAL
        self.new = self.folder / "new"
        self.whole = self.folder / "whole"

    def replacements(self) -> dict[str, Place] | None:
        """Returns where each new shard lies now, or None unless they are being moved in."""
        if not self.whole.exists():
            return None
        names = self.whole.read().decode().split()
        return {n: (self.new if is_whole(self.new / n) else self.output) / n for n in names}


def is_whole(dataset: Place) -> bool:
    """Returns whether a dataset that is being moved is still all there.

    On S3 a Zarr store moves file by file, so its root file tells.
    """
    is_zarr = dataset.suffix == ".zarr" and not isinstance(dataset, LocalPlace)
    return (dataset / "zarr.json" if is_zarr else dataset).exists()
