"""The folder `OUT.partial`, which holds the journal and the output being built."""

from rlrec.datasets.journal.parts import parts_in
from rlrec.stores.place import LocalPlace, Place

PARTIAL = ".partial"


class WorkFolder:
    """What lies beside an output while it is being made."""

    def __init__(self, output: Place) -> None:
        self.output = output
        self.folder = output.beside(PARTIAL)
        self.run = self.folder / "run.json"
        self.parts = self.folder / "parts"
        self.failed = self.folder / "failed"
        """Exists while an extension has failed. Readers then see the dataset that it extends."""
        self.building = self.folder / f"new{output.suffix}"
        self.whole = self.folder / "whole"
        """Exists once `building` is finished."""

    def has_episodes(self) -> bool:
        return self.run.exists() and bool(parts_in(self.parts))

    def holds_whole_output(self) -> bool:
        if not self.whole.exists():
            return False
        # On S3, a folder is moved a file at a time.
        is_zarr = self.building.suffix == ".zarr" and not isinstance(self.building, LocalPlace)
        return (self.building / "zarr.json" if is_zarr else self.building).exists()

    def forget_run(self) -> None:
        self.run.remove()  # first, since parts count for nothing without it
        self.parts.remove()
