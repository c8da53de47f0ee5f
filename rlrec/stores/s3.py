"""Places on S3, through s3fs. An object appears whole or not at all, but nothing can be renamed."""

import contextlib
import functools
import json
import os
import socket
import tempfile
import time
import uuid
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from rlrec.base.errors import RlrecError, describe_error
from rlrec.base.optional import require
from rlrec.base.ticker import Ticker
from rlrec.stores.place import Place

LEASE_SECONDS = 15.0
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
    def receive(self, local_file: str) -> None:
        _filesystem().put_file(local_file, self.path)
        os.unlink(local_file)

    @_explained
    def remove(self) -> None:
        files = _filesystem()
        keys = files.find(self.path)
        # The root goes first, so that what is left is never taken for a dataset.
        if (root := f"{self.path.removeprefix('s3://')}/{_ROOT}") in keys:
            files.rm_file(root)
        # Key by key: a bulk delete would read an info named `a*` as a pattern.
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            list(pool.map(files.rm_file, keys))

    @_explained
    def replace(self, target: Self, trash: Self) -> None:
        """Copy, with the root last: until it is there, no reader sees a dataset."""
        files = _filesystem()
        target.remove()
        start = len(self.path.removeprefix("s3://")) + 1
        names = [key[start:] for key in files.find(self.path) if key[start:] != _ROOT]
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            for batch in (names, [_ROOT]):
                sources, targets = ([str(each / name) for name in batch] for each in (self, target))
                list(pool.map(files.cp_file, sources, targets))
        self.remove()

    @_explained
    def lock(self) -> Callable[[], None] | None:
        """A lease that its holder renews. One that is not renewed was a killed job's."""
        files, holder = _filesystem(), {"host": _this_host(), "process": os.getpid()}

        def claim(**condition: str) -> None:
            bucket, key, _ = files.split_path(self.path)
            body = json.dumps(holder | {"nonce": uuid.uuid4().hex}).encode()
            files.call_s3("put_object", Bucket=bucket, Key=key, Body=body, **condition)

        held = self._info().get("ETag")
        if held and not self._is_abandoned(held):
            return None
        try:
            claim(**({"IfMatch": held} if held and self.exists() else {"IfNoneMatch": "*"}))
        except FileNotFoundError as error:
            raise RlrecError(f"The bucket of {self} does not exist. Create it first.") from error
        except OSError:
            if self._info().get("ETag") != held:  # someone else was quicker
                return None
            raise

        def renew() -> None:
            with contextlib.suppress(OSError):  # the next try may get through
                claim()

        ticker = Ticker(LEASE_SECONDS / 10, renew)

        def release() -> None:
            ticker.stop()
            files.rm_file(self.path)

        return release

    def _is_abandoned(self, tag: str) -> bool:
        with contextlib.suppress(FileNotFoundError):
            holder = json.loads(self.read())
            if holder["host"] == _this_host():
                try:
                    os.kill(holder["process"], 0)
                except ProcessLookupError:
                    return True
                except PermissionError:
                    pass
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline:
            if (now := self._info().get("ETag")) != tag:
                return now is None
            time.sleep(0.5)
        return True

    def scratch(self) -> str:
        return tempfile.mkdtemp(prefix="rlrec-")

    def zarr_store(self, read_only: bool) -> Any:
        from zarr.storage import FsspecStore

        path = self.path.removeprefix("s3://")
        return FsspecStore(_filesystem(asynchronous=True), read_only=read_only, path=path)


def _this_host() -> str:
    """Containers can share a host's name, but then not the namespace of their process ids."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.islink(namespace) else ''}"
