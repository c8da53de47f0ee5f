"""Reading a TOML file that a user wrote."""

import tomllib
from pathlib import Path

from rlrec.base.errors import UsageError
from rlrec.base.types import JsonObject, PathLike

_MAX_FILE_BYTES = 1 << 20


def read_toml(path: PathLike, kind: str) -> JsonObject:
    """Returns a file's table. `kind` says in messages what the file should be, such as "recipe"."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise UsageError(f"There is no {kind} {path}. Check the path.")
    if file.stat().st_size > _MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than 1 MiB, so it is not a {kind}.")
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}. Text goes in straight quotes, "
            "and a path with backslashes in 'single' ones."
        ) from None
