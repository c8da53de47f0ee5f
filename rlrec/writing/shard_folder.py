"""A folder of shards as one output, which one job holds at a time and replaces only as a whole."""

import contextlib
import os
import shutil
from typing import Self

from rlrec.datasets.journal.folder import PARTIAL, ShardsWork
from rlrec.datasets.members import SHARD_NAME, datasets_in, has_begun
from rlrec.datasets.table import release_tables_at
from rlrec.stores.place import Place
from rlrec.writing.output import hold
from rlrec.writing.ownership import check_replaceable


class ShardFolder:
    """An exclusive lock on a folder of shards, through which they are replaced all at once."""

    def __init__(self, place: Place) -> None:
        self.place, self.work = place, ShardsWork(place)

    def __enter__(self) -> Self:
        self._release = hold(self.work.folder, self.place)
        self._scratch = self.work.folder.scratch()
        try:
            self._move_into_place()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._move_into_place()  # a signal may have come in the middle of it
            if not shards_in(self.work.new):
                self.work.new.remove()
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._release()
        with contextlib.suppress(OSError):  # the work folder stays if it holds new shards
            os.rmdir(self.work.folder.path)

    def check_replaceable(self) -> None:
        """Raises if a shard that is a folder has files that rlrec did not write."""
        for shard in shards_in(self.place):
            if shard.is_folder() and shard.names():
                check_replaceable(shard, shard)

    def publish(self, names: list[str]) -> None:
        """Replaces the folder's shards with those of these names in `work.new`."""
        self.check_replaceable()  # again, since a long job gives time to add a file
        self.work.whole.write("\n".join(names).encode(), self._scratch)
        self._move_into_place()

    def _move_into_place(self) -> None:
        """Moves the new shards in, after deleting all old ones, so that no reader finds a mix."""
        if (new := self.work.replacements()) is None:
            return
        for name in self.place.names():
            shard = self.place / name
            if SHARD_NAME.fullmatch(name.removesuffix(PARTIAL)) and new.get(name) != shard:
                release_tables_at(shard.resolved())  # Windows cannot delete an open file
                shard.remove()
        for name, shard in new.items():
            if shard != self.place / name:
                release_tables_at(shard.resolved())
                shard.replace(self.place / name, trash=self.work.folder / "old")
        self.work.whole.remove()


def shards_in(folder: Place) -> list[Place]:
    """Returns the datasets directly in a folder, whether finished or only begun."""
    found = datasets_in(folder).items()
    return [place for place, is_partial in found if not is_partial or has_begun(place)]
