"""The lease by which one writer at a time holds an output on S3."""

import contextlib
import json
import math
import os
import socket
import threading
import time
import uuid
from http import HTTPStatus
from typing import Any, cast

from rlrec.base import windows
from rlrec.base.errors import RlrecError, UnresumableError
from rlrec.base.threads import Ticker
from rlrec.base.types import JsonObject

LEASE_SECONDS = 30.0
# A client of its own, which gives up on a stalled request long before the lease runs out.
LEASE_CLIENT = {"connect_timeout": 4, "read_timeout": 4}
_held: dict[str, "Lease"] = {}
"""The leases that this process holds, by the folder that each lies in."""


class Lease:
    """A lock on S3: an object that its holder keeps rewriting, unless another has changed it.

    Each write is conditional on the object's ETag (tag). A lease that stays the same for
    `LEASE_SECONDS` belonged to a killed job, and may be taken.
    """

    def __init__(self, files: Any, path: str) -> None:
        self._files, self._path, self._folder = files, path, path.rpartition("/")[0]
        self._holder = {"host": _this_host(), "process": os.getpid(), "lease": uuid.uuid4().hex}
        self._sets_conditions = not os.environ.get("RLREC_NO_LOCK")
        self._lock = threading.Lock()
        """Guards `_tag`, `_renewed_at`, `_is_lost` and `_strips_quotes`."""
        self._tag, self._renewed_at, self._is_lost = "", -math.inf, False
        self._strips_quotes = False

    def take(self) -> bool:
        """Takes the lease and keeps renewing it. Returns False if someone else holds it."""
        tag = self._current_tag()
        # s3fs drops an argument that botocore does not know.
        write = self._files.s3.meta.service_model.operation_model("PutObject")
        if self._sets_conditions and "IfMatch" not in write.input_shape.members:
            raise RlrecError(
                "This botocore has no conditional writes, so two jobs could write one output. "
                "Upgrade it with: pip install -U s3fs 'aiobotocore>=2.16'"
            )
        if tag and not self._is_abandoned(tag):
            return False
        try:
            if tag and self._current_tag():
                self._write_over(tag)
            else:
                self._write(IfNoneMatch="*")
        except FileNotFoundError as error:
            raise RlrecError(
                f"The bucket of {self._path} does not exist. Create it first."
            ) from error
        except OSError:
            if self._current_tag() != tag:  # someone else was quicker
                return False
            raise
        try:
            self._check_conditions()
        except RlrecError:
            if self._is_ours():
                self._files.rm_file(self._path)
            raise
        _held[self._folder] = self
        self._ticker = Ticker(LEASE_SECONDS / 10, self.renew)  # a failure shows at the next write
        return True

    def _check_conditions(self) -> None:
        """Refuses an S3 service that accepts a conditional write whose condition is false."""
        if not self._sets_conditions:
            return
        stale = self._tag
        self.renew()  # this also finds out how the store wants a tag spelled
        for condition in ({"IfMatch": self._spelled(stale)}, {"IfNoneMatch": "*"}):
            try:
                self._write(**condition)
            except OSError as error:
                if _status(error) != HTTPStatus.PRECONDITION_FAILED:
                    raise
            else:
                raise self._lacks_conditions()

    def _lacks_conditions(self) -> RlrecError:
        return RlrecError(
            f"The store of {self._folder.removesuffix('.partial')} has no conditional writes, so "
            "two jobs could write one output. Write elsewhere, or set RLREC_NO_LOCK=1 if only one "
            "job will."
        )

    def renew(self, unless_within: float = 0.0) -> None:
        """Renews the lease, unless it is newer than `unless_within` seconds.

        Raises if it is lost.
        """
        with self._lock:
            if not self._is_lost and time.monotonic() >= self._renewed_at + unless_within:
                try:
                    self._write_over(self._tag)
                except OSError:
                    # It is still ours if the last write got through and only its answer did not.
                    tag = self._current_tag()
                    if tag and self._is_ours():
                        self._write_over(tag)
                    else:
                        self._is_lost = True
            if self._is_lost:
                raise UnresumableError(
                    f"This job lost its hold on {self._folder.removesuffix('.partial')}, and has "
                    "stopped writing. Another job took it over, or its lock was deleted."
                )

    def release(self) -> None:
        self._ticker.stop()
        del _held[self._folder]
        with contextlib.suppress(UnresumableError):  # another job has the lease now
            self.renew()
            self._files.rm_file(self._path)

    def _write_over(self, tag: str) -> None:
        """Writes the lease, on the condition that the stored one still has this ETag."""
        try:
            self._write(IfMatch=self._spelled(tag))
        except OSError as error:
            # Ceph and DigitalOcean Spaces give a tag in quotes, but match it only without them.
            is_refused = _status(error) == HTTPStatus.PRECONDITION_FAILED
            if self._strips_quotes or not is_refused or self._current_tag() != tag:
                raise
            self._write(IfMatch=tag.strip('"'))
            self._strips_quotes = True

    def _spelled(self, tag: str) -> str:
        """Returns an ETag as this S3 service matches it: with or without its quotes."""
        return tag.strip('"') if self._strips_quotes else tag

    def _write(self, **condition: str) -> None:
        """Writes the lock object on an ETag `condition`, and notes its new ETag and the time."""
        bucket, key, _ = self._files.split_path(self._path)
        body = json.dumps(self._holder | {"nonce": uuid.uuid4().hex}).encode()
        started = time.monotonic()
        request = {"Bucket": bucket, "Key": key, "Body": body}
        if self._sets_conditions:
            request |= condition
        try:
            answer = self._files.call_s3("put_object", **request)
        except OSError as error:
            if self._sets_conditions and _status(error) == HTTPStatus.NOT_IMPLEMENTED:
                raise self._lacks_conditions() from error
            raise
        self._tag, self._renewed_at = answer["ETag"], started

    def _current_tag(self) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return cast(str | None, self._files.info(self._path).get("ETag"))
        return None

    def _current_holder(self) -> JsonObject:
        with contextlib.suppress(FileNotFoundError):
            return dict(json.loads(self._files.cat_file(self._path)))
        return {}

    def _is_ours(self) -> bool:
        return self._current_holder().get("lease") == self._holder["lease"]

    def _is_abandoned(self, tag: str) -> bool:
        """Returns whether the holder has ended, or leaves the lease unrenewed until it runs out."""
        holder = self._current_holder()
        if holder.get("host") == _this_host() and _has_ended(holder["process"]):
            return True
        deadline = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline:
            if (now := self._current_tag()) != tag:
                return now is None
            time.sleep(0.5)
        return True


def confirm_lease(path: str, in_a_batch: bool = False) -> None:
    """Raises if this process has lost its S3 lock on `path`. Call it before each change there.

    The changes of a batch follow each other closely, so a recent renewal will do for them.
    """
    for folder, lease in list(_held.items()):
        if path.startswith(f"{folder}/"):
            lease.renew(LEASE_SECONDS / 5 if in_a_batch else 0)


def _status(error: OSError) -> int | None:
    """Returns the HTTP status of the store's answer, which s3fs keeps in the cause of its error."""
    response = getattr(error.__cause__, "response", None) or {}
    status: int | None = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status


def _has_ended(process: int) -> bool:
    if windows.IS_WINDOWS:
        return windows.has_ended(process)
    try:
        os.kill(process, 0)
    except (ProcessLookupError, PermissionError) as error:
        return isinstance(error, ProcessLookupError)
    return False


def _this_host() -> str:
    """Returns the host's name and its namespace of process ids, in which containers differ."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.islink(namespace) else ''}"
