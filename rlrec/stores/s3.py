"""Places on S3, through s3fs. An object appears whole or not at all, but nothing can be renamed."""

import functools
import os
import re
import tempfile
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.optional import require
from rlrec.base.types import JsonObject
from rlrec.stores.place import Place
from rlrec.stores.s3_lease import LEASE_CLIENT, Lease, confirm_lease

RETRY_SECONDS = 60.0
_CONNECTIONS = 32
_reached: set[str] = set()
_ROOT = "zarr.json"
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _filesystem(**config: Any) -> Any:
    s3fs = require("s3fs", "S3", "s3fs>=2025.1")
    # Another machine may be writing, so listings must not be remembered.
    config = {"max_pool_connections": _CONNECTIONS} | config
    return s3fs.S3FileSystem(use_listings_cache=False, config_kwargs=config)


def _explained(method: _Method) -> _Method:
    """Decorates a method so that any error of S3 becomes a message with advice."""

    @functools.wraps(method)
    def explained(place: "S3Place", *arguments: Any, **options: Any) -> Any:
        try:
            return method(place, *arguments, **options)
        except (RlrecError, FileNotFoundError):
            raise
        except Exception as error:
            way_out = "Check the bucket, the AWS credentials and AWS_ENDPOINT_URL."
            if _is_temporary(error, place):
                cause = "renew the AWS credentials" if _is_expiry(error) else "wait for the store"
                way_out = f"That is no fault of the data: {cause}, and run this again."
            reason = describe_error(error).rstrip(".")
            raise RlrecError(f"Cannot use {place}: {reason}. {way_out}") from error

    return explained  # type: ignore[return-value]


def _retried(method: _Method) -> _Method:
    """Decorates a method so that it retries temporary errors, with the credentials read again."""

    @functools.wraps(method)
    def retried(place: "S3Place", *arguments: Any, **options: Any) -> Any:
        deadline, pause = time.monotonic() + RETRY_SECONDS, 0.5
        while True:
            try:
                result = method(place, *arguments, **options)
            except (RlrecError, FileNotFoundError):
                raise
            except Exception as error:
                if not _is_temporary(error, place) or time.monotonic() + pause > deadline:
                    raise
                time.sleep(pause := min(2 * pause, 10))
                type(_filesystem()).clear_instance_cache()
            else:
                _reached.add(place.bucket)
                return result

    return _explained(retried)  # type: ignore[return-value]


def _is_expiry(error: Exception) -> bool:
    """Returns whether credentials may have expired, which a HEAD reports only as a bad request."""
    return bool(re.search("expired|bad request", str(error), re.IGNORECASE))


def _is_temporary(error: Exception, place: "S3Place") -> bool:
    """Returns whether an S3 error may pass, so that the request is worth retrying.

    A refusal will not, unless credentials expired. A bucket that has never answered is more likely
    misnamed than down.
    """
    is_refusal = isinstance(error, PermissionError) and not _is_expiry(error)
    return place.bucket in _reached and not is_refusal


class S3Place(Place):
    """A file or folder on S3. The root of a dataset is its `zarr.json`, which marks it as whole.

    A lease is the lock by which one job at a time may write to an output.
    """

    reads_at_once = _CONNECTIONS

    @property
    def bucket(self) -> str:
        return self.path.split("/")[2]

    def resolved(self) -> Self:
        return self

    @_retried
    def _info(self) -> JsonObject:
        try:
            return dict(_filesystem().info(self.path))
        except FileNotFoundError:
            return {}

    def exists(self) -> bool:
        return bool(self._info())

    def is_folder(self) -> bool:
        return self._info().get("type") == "directory"

    @_retried
    def names(self) -> list[str]:
        if not self.is_folder():
            return []
        return sorted({key.rpartition("/")[2] for key in _filesystem().ls(self.path)} - {""})

    @_retried
    def size(self) -> int:
        if (info := self._info()).get("type") == "file":
            return int(info["size"])
        return sum(each["size"] for each in _filesystem().find(self.path, detail=True).values())

    def version(self) -> Hashable:
        return (self / _ROOT)._info().get("ETag")

    @_retried
    def read(self, offset: int = 0, size: int = -1) -> bytes:
        if size < 0:
            return bytes(_filesystem().cat_file(self.path)[offset:])
        return bytes(_filesystem().cat_file(self.path, start=offset, end=offset + size))

    @_retried
    def receive(self, local_file: str, durable: bool = True) -> None:
        confirm_lease(self.path)
        _filesystem().put_file(local_file, self.path)
        os.unlink(local_file)

    def sync(self) -> None:
        """Does nothing, since an object on S3 is durable once it is there."""

    @_explained
    def remove(self) -> None:
        self._remove_under_lease_of(self)

    def _remove_under_lease_of(self, holder: "S3Place") -> None:
        """Deletes everything under this path, while the lease that covers `holder` holds."""
        files = _filesystem()
        keys, root = files.find(self.path), f"{self.path.removeprefix('s3://')}/{_ROOT}"
        # The root goes first, so that what is left is never taken for a dataset.
        # Key by key: a bulk delete would read an info named `a*` as a pattern.
        for batch in ([root] if root in keys else [], [key for key in keys if key != root]):
            holder._change_each(files.rm_file, batch)

    @_explained
    def replace(self, target: Self, trash: Self) -> None:
        """Copies this over `target`, with the root last, so that no reader sees half a dataset."""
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
        """Calls `change` on the keys in parallel, and only while the lease on this place holds."""

        def confirmed(key: str) -> None:
            confirm_lease(self.path, in_a_batch=True)
            change(key)

        if keys:
            confirm_lease(self.path)
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            list(pool.map(confirmed, keys))

    @_explained
    def lock(self) -> Callable[[], None] | None:
        lease = Lease(_filesystem(**LEASE_CLIENT), self.path)
        return lease.release if lease.take() else None

    def scratch(self) -> str:
        return tempfile.mkdtemp(prefix="rlrec-")
