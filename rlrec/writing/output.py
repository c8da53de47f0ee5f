"""The one way that anything comes to lie under the name of an output.

All work happens in the folder `OUT.partial`, which one process holds at a time. The result is
built there, marked whole, and only then moved into place.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable
from typing import Self

from rlrec.base.errors import RlrecError, UsageError
from rlrec.datasets.journal.folder import WorkFolder
from rlrec.datasets.manifest import ATTRIBUTE, PADDED_ATTRIBUTE
from rlrec.stores.kinds import PathLike, place_of
from rlrec.stores.place import Place

FOLDER_MARK = ".rlrec"
"""An empty file by which rlrec knows the export folders that it wrote."""
_LOCK = "rlrec.lock"


class Output:
    """Holds an output's name. Build at `building`, then `publish`. Until then it is untouched."""

    def __init__(
        self,
        path: PathLike,
        overwrite: bool = False,
        inputs: Iterable[Place | None] = (),
        *,
        resume: bool | None = None,
    ) -> None:
        """`resume` is None for the commands that have no such option."""
        self.name = place_of(path)
        self.place = self.name.resolved()
        self.work = WorkFolder(self.place)
        self.building = self.work.building
        self._overwrite, self._resume = overwrite, resume
        for given in filter(None, inputs):
            inner, outer = sorted((f"{given.resolved()}/", f"{self.place}/"), key=len, reverse=True)
            if inner.startswith(outer):
                raise UsageError(f"The output {self.name} is also an input. Choose another name.")

    def __enter__(self) -> Self:
        folder = self.work.folder
        names = folder.names()
        if (names and not {_LOCK, "run.json", "whole"} & set(names)) or (
            folder.exists() and not folder.is_folder()
        ):
            raise RlrecError(f"{folder} is in the way, and rlrec did not write it. Move it.")
        release = (folder / _LOCK).lock()
        if release is None:
            raise RlrecError(
                f"Another process is writing {self.name}. Wait for it, or choose another output."
            )
        self._release = release
        try:
            self._move_into_place()
            self._sweep()
            self._check_what_is_there()
            self.scratch = folder.scratch()
        except BaseException:
            self.__exit__(None, None, None)
            raise
        return self

    def _check_what_is_there(self) -> None:
        if self.place.is_folder() and self.place.names() and not _is_ours(self.place):
            raise RlrecError(
                f"{self.name} is a folder that rlrec did not write, so it is left alone. "
                "Choose another output."
            )
        if self._overwrite or self._resume:
            return
        resume = "--resume to go on with it, or " if self._resume is not None else ""
        if self.work.has_episodes():
            raise RlrecError(
                f"{self.name} is an incomplete run. Add {resume}--overwrite to replace it."
            )
        if self.place.exists():
            raise RlrecError(f"{self.name} exists. Add {resume}--overwrite to replace it.")

    def publish(self) -> None:
        if self.building.is_folder() and self.building.suffix != ".zarr":
            (self.building / FOLDER_MARK).write(b"", self.scratch)
        self.work.whole.write(b"", self.scratch)
        self._move_into_place()

    def _move_into_place(self) -> None:
        if self.work.whole.exists():
            self.work.run.remove()
            if self.work.holds_whole_output():
                self.building.replace(self.place, trash=self.work.folder / "old")
            self.work.whole.remove()

    def _sweep(self) -> None:
        """Delete all but the lock and the committed episodes."""
        keep = {_LOCK}
        if self.work.has_episodes():
            keep |= {"run.json", "parts"}
        for name in self.work.folder.names():
            if name not in keep:
                (self.work.folder / name).remove()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._move_into_place()  # a signal may have come in the middle of it
            self._sweep()
        finally:
            shutil.rmtree(getattr(self, "scratch", ""), ignore_errors=True)
            self._release()
        with contextlib.suppress(OSError):  # it stays if it holds episodes
            os.rmdir(self.work.folder.path)


def _is_ours(folder: Place) -> bool:
    if (folder / FOLDER_MARK).exists():
        return True
    try:
        attributes = json.loads((folder / "zarr.json").read())["attributes"]
        return ATTRIBUTE in attributes or PADDED_ATTRIBUTE in attributes
    except (OSError, ValueError, KeyError, TypeError):
        return False
