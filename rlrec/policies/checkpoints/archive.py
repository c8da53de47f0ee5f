"""Reading zip archives within limits."""

import io
import zipfile
import zlib
from pathlib import Path

from rlrec.base.errors import DamagedError, RlrecError, describe_error

MAX_UNPACKED_BYTES = 2**30
MAX_MEMBERS = 100_000
MAGIC = b"PK\x03\x04"
_BROKEN = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError)


class Archive:
    """A zip file, which is refused unless it is whole and unpacks to a bounded size."""

    def __init__(self, source: Path | bytes, name: str) -> None:
        self._name = name
        try:
            self._zip = zipfile.ZipFile(source if isinstance(source, Path) else io.BytesIO(source))
        except _BROKEN as error:
            raise self._damaged(error) from error
        members = self._zip.infolist()
        # Checkpoints hold other zips, and in a cut-off one Python takes the last of those for it.
        if members and min(member.header_offset for member in members) != 0:
            self._zip.close()
            raise self._damaged(zipfile.BadZipFile("its index is missing"))
        self.names = self._zip.namelist()
        size = sum(member.file_size for member in members)
        # Python unpacks the other methods without a bound, whatever size the archive declares.
        methods = {member.compress_type for member in members}
        problem = None
        if size > MAX_UNPACKED_BYTES:
            problem = f"unpacks to {size:,} bytes, past the limit of 1 GiB"
        elif len(members) > MAX_MEMBERS:
            problem = f"holds {len(members):,} files, past the limit of {MAX_MEMBERS:,}"
        elif not methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            problem = "is compressed by a method other than deflate"
        if problem:
            self._zip.close()
            raise RlrecError(f"{name} {problem}. Save the policy alone, as its library does.")

    def __enter__(self) -> "Archive":
        return self

    def __exit__(self, *_: object) -> None:
        self._zip.close()

    def read(self, member: str, limit: int = MAX_UNPACKED_BYTES) -> bytes:
        size = self._zip.getinfo(member).file_size
        if size > limit:
            raise RlrecError(
                f"The member {member} of {self._name} unpacks to {size:,} bytes, past its limit "
                f"of {limit:,}. Save the policy alone, as its library does."
            )
        try:
            with self._zip.open(member) as file:
                return file.read(size + 1)  # bounded, and far enough to check the checksum
        except _BROKEN as error:
            raise self._damaged(error) from error

    def _damaged(self, error: Exception) -> DamagedError:
        return DamagedError(
            f"{self._name} is cut off or damaged ({describe_error(error)}). "
            "Copy or download it again."
        )
