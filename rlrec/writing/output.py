"""The one way that anything comes to lie under the name of an output.

All work happens in the folder `OUT.partial`, which one process holds at a time. The result is
built there, marked whole, and only then moved into place.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable
from typing import NoReturn, Self

from rlrec.base.errors import BusyError, RlrecError, UsageError, error_number
from rlrec.base.types import PathLike, Progress, silent
from rlrec.base.windows import IS_WINDOWS
from rlrec.datasets.contents import Contents
from rlrec.datasets.journal.folder import WorkFolder
from rlrec.datasets.members import SHARD_NAME, holds_shards, parent_of
from rlrec.datasets.table import release_tables_at
from rlrec.stores.kinds import STORES, place_of
from rlrec.stores.place import Place
from rlrec.writing.ownership import check_replaceable, is_own_zarr, list_files

_LOCK = "rlrec.lock"


def hold(work_folder: Place, output: Place) -> Callable[[], None]:
    """Locks the folder in which an output is made, and returns the function that unlocks it."""
    if (release := (work_folder / _LOCK).lock()) is None:
        raise BusyError(
            f"Another process is writing {output}. Wait for it, or choose another output."
        )
    return release


class Output:
    """An exclusive lock on an output path, and the work folder `OUT.partial` beside it.

    Build the result at `building`, and then `publish` it, which moves it to the output's path.
    Whatever is already at that path stays untouched until then.
    """

    def __init__(
        self,
        path: PathLike,
        overwrite: bool = False,
        inputs: Iterable[Contents | Place] = (),
        *,
        resume: bool | None = None,
        checks_inputs: bool = True,
    ) -> None:
        """Checks that the output is not one of the `inputs`, nor inside one.

        `resume` is None for commands that have no such option. With `checks_inputs`, the output is
        published only if the input datasets pass their checksums.
        """
        self.name = place_of(path)
        self.place = self.name.resolved()
        self.work = WorkFolder(self.place)
        self.building = self.work.building
        self._overwrite, self._resume = overwrite, resume
        inputs = list(inputs)
        datasets = [each for each in inputs if isinstance(each, Contents)]
        self._to_check = datasets if checks_inputs else []
        places = [each for each in inputs if isinstance(each, Place)]
        for given in places + [place for each in datasets for place in each.places]:
            inner, outer = sorted((f"{given.resolved()}/", f"{self.place}/"), key=len, reverse=True)
            if inner.startswith(outer):
                raise UsageError(f"The output {self.name} is also an input. Choose another name.")
        if any(self._folder_of_output() == f.resolved() for each in datasets for f in each.folders):
            self._refuse_to_join_folder()

    def __enter__(self) -> Self:
        """Locks the work folder, tidies up after a killed run, and checks the output's path."""
        self._check_place()
        folder = self.work.folder
        names = folder.names()
        if (names and not {_LOCK, "run.json", "whole"} & set(names)) or (
            folder.exists() and not folder.is_folder()
        ):
            raise RlrecError(f"{folder} is in the way, and rlrec did not write it. Move it.")
        self._release = hold(folder, self.name)
        try:
            self._move_into_place()
            self._sweep()
            self._check_what_is_there()
            self.scratch = folder.scratch()
        except BaseException:
            self.__exit__(None, None, None)
            raise
        return self

    def _check_place(self) -> None:
        """Refuses a device, a mount point, or a place inside a folder of shards."""
        path, given = self.place.path, self.name.path
        is_special = os.path.exists(given) and not (os.path.isfile(given) or os.path.isdir(given))
        if is_special or os.path.ismount(path):
            what = "a device or a pipe" if is_special else "a mount point"
            raise UsageError(
                f"{self.name} is {what}, and an output is moved into place once it is whole. "
                "Name a new file or folder in an ordinary folder."
            )
        is_shard = SHARD_NAME.fullmatch(path.rpartition("/")[2])
        if not is_shard and (folder := self._folder_of_output()) and holds_shards(folder):
            self._refuse_to_join_folder()

    def _folder_of_output(self) -> Place | None:
        """Returns the folder that the output lies in, or None if the output is not a dataset."""
        return parent_of(self.place) if self.place.suffix in STORES else None

    def _refuse_to_join_folder(self) -> NoReturn:
        raise UsageError(
            f"The folder of {self.name} is read as one dataset, of which the output would become "
            "a part. Write it outside that folder."
        )

    def _check_what_is_there(self) -> None:
        """Refuses an existing output or stopped run, unless --overwrite or --resume is given."""
        self._check_folder()
        if self._overwrite or self._resume:
            return
        resume = "--resume to go on with it, or " if self._resume is not None else ""
        if self.work.has_episodes():
            raise RlrecError(
                f"{self.name} is an incomplete run. Add {resume}--overwrite to replace it."
            )
        if self.place.exists():
            raise RlrecError(f"{self.name} exists. Add {resume}--overwrite to replace it.")

    def _check_folder(self) -> None:
        """Refuses to replace a folder with files that rlrec did not write."""
        if self.place.is_folder() and self.place.names():
            check_replaceable(self.place, self.name)

    def publish(self, progress: Progress = silent) -> None:
        """Checks the inputs, syncs what was built, and moves it to the output's name."""
        for contents in self._to_check:
            contents.view.check(progress)
        if self.building.is_folder() and not is_own_zarr(self.building):
            list_files(self.building)
        self.building.sync()
        self._check_folder()  # again, since a long job gives time to add a file
        self.work.whole.write(b"", self.scratch)
        self._move_into_place()

    def _move_into_place(self) -> None:
        """Moves the built output to its path if it is marked finished, even by a killed run."""
        if self.work.whole.exists():
            self.work.run.remove()
            if self.work.holds_whole_output():
                if IS_WINDOWS:  # Windows cannot replace an open file
                    release_tables_at(self.place)
                self.building.replace(self.place, trash=self.work.folder / "old")
            self.work.whole.remove()

    def _sweep(self) -> None:
        """Deletes everything in the work folder but the lock and the committed episodes."""
        keep = {_LOCK}
        if self.work.has_episodes():
            keep |= {"run.json", "parts", "failed"}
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
        with contextlib.suppress(OSError):  # the work folder stays if it holds episodes
            os.rmdir(self.work.folder.path)
        if isinstance(error, OSError) and (named := self._naming_the_output(error)):
            raise named from error

    def _naming_the_output(self, error: OSError) -> OSError | None:
        """Returns an error about a work file as one about the output. None for any other file."""
        if error.filename and not str(error.filename).replace(os.sep, "/").startswith(
            (self.work.folder.path, self.scratch)
        ):
            return None
        number = error_number(error)
        reason = os.strerror(number) if number else str(error)
        named = OSError(number, reason, str(self.name))
        for note in getattr(error, "__notes__", []):
            named.add_note(note)
        return named
