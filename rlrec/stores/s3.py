"""Places on S3, through s3fs. An object appears whole or not at all, but nothing can be renamed."""

import functools
import os
import tempfile
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.optional import require
from rlrec.stores.place import Place
from rlrec.stores.s3_lease import Lease, confirm_lease

_CONNECTIONS = 10
_ROOT = "zarr.json"
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _filesystem(**options: Any) -> Any:
    # Another machine may be writing, so listings must not be remembered.
    return require("s3fs", "S3", "s3fs>=2025.1").S3FileSystem(use_listings_cache=False, **options)


def _explained(method: _Method) -> _Method:
    @functools.wraps(method)
    def explained(place: "S3Place", *arguments: Any, **options: Any) -> Any:
        try:
            return method(place, *arguments, **options)
        except (RlrecError, FileNotFoundError):
            raise
        except Exception as error:
            raise RlrecError(
                f"Cannot use {place}: {describe_error(error).rstrip('.')}. "
                "Check the bucket, the AWS credentials and AWS_ENDPOINT_URL."
            ) from error

    return explained  # type: ignore[return-value]


class S3Place(Place):
    def resolved(self) -> Self:
        return self

    @_explained
    def _info(self) -> dict[str, Any]:
        try:
            return _filesystem().info(self.path)
        except FileNotFoundError:
            return {}

    def exists(self) -> bool:
        return bool(self._info())

    def is_folder(self) -> bool:
        return self._info().get("type") == "directory"

    @_explained
    def names(self) -> list[str]:
        if not self.is_folder():
            return []
        return sorted({key.rpartition("/")[2] for key in _filesystem().ls(self.path)} - {""})

    @_explained
    def size(self) -> int:
        if (info := self._info()).get("type") == "file":
            return info["size"]
        return sum(each["size"] for each in _filesystem().find(self.path, detail=True).values())

    def version(self) -> Hashable:
        return (self / _ROOT)._info().get("ETag")

    @_explained
    def read(self, offset: int = 0, size: int = -1) -> bytes:
        if size < 0:
            return _filesystem().cat_file(self.path)[offset:]
        return _filesystem().cat_file(self.path, start=offset, end=offset + size)

    @_explained
    def receive(self, local_file: str, durable: bool = True) -> None:
        confirm_lease(self.path)
        _filesystem().put_file(local_file, self.path)
        os.unlink(local_file)

    def sync(self) -> None:
        """An object is durable once it is there."""

    @_explained
    def remove(self) -> None:
        self._remove_under_lease_of(self)

    def _remove_under_lease_of(self, holder: "S3Place") -> None:
        files = _filesystem()
        keys, root = files.find(self.path), f"{self.path.removeprefix('s3://')}/{_ROOT}"
        # The root goes first, so that what is left is never taken for a dataset.
        # Key by key: a bulk delete would read an info named `a*` as a pattern.
        for batch in ([root] if root in keys else [], [key for key in keys if key != root]):
            holder._change_each(files.rm_file, batch)

    @_explained
    def replace(self, target: Self, trash: Self) -> None:
        """Copy, with the root last: until it is there, no reader sees a dataset."""
        files = _filesystem()
        target._remove_under_lease_of(self)
        start = len(self.path.removeprefix("s3://")) + 1
        names = [key[start:] for key in files.find(self.path) if key[start:] != _ROOT]
        for batch in (names, [_ROOT]):
            self._change_each(
                lambda name: files.cp_file(str(self / name), str(target / name)), batch
            )
        self.remove()

    def _change_each(self, change: Callable[[str], object], keys: list[str]) -> None:
        """Side by side, and only while the lease on this place holds."""

        def confirmed(key: str) -> None:
            confirm_lease(self.path, in_a_batch=True)
            change(key)

        if keys:
            confirm_lease(self.path)
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            list(pool.map(confirmed, keys))

    @_explained
    def lock(self) -> Callable[[], None] | None:
        lease = Lease(_filesystem(), self.path)
        return lease.release if lease.take() else None

    def scratch(self) -> str:
        return tempfile.mkdtemp(prefix="rlrec-")

    def zarr_store(self) -> Any:
        from zarr.storage import FsspecStore

        path = self.path.removeprefix("s3://")
        return FsspecStore(_filesystem(asynchronous=True), read_only=True, path=path)
