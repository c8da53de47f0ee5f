"""The reversible escape that turns any dict key into one part of a column's path."""

import ast
import functools
import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any
from urllib.parse import quote, unquote

from rlrec.base.windows import IS_WINDOWS

MAX_NAME_BYTES = 200
NOT_TEXT = "%="
_EMPTY = "%"
# Zarr reserves `zarr.json`, a leading `__`, and names such as `.zattrs`.
_UNSAFE = re.compile(r"[%/\\\x00-\x1f\x7f\ud800-\udfff]|^\.|^_(?=_)|(?i:^z(?=arr\.json$))")
_NOT_ON_WINDOWS = re.compile(
    r'[<>:"|?*]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d) *(\.|$)', re.IGNORECASE
)


@functools.lru_cache(maxsize=4096, typed=True)
def escape(key: Hashable) -> str:
    """Returns a dict key as text that is safe as one part of a column's path."""
    if not isinstance(key, str):
        return NOT_TEXT + escape(repr(_plain(key)))
    return _UNSAFE.sub(_percent_encode, key) or _EMPTY


def _percent_encode(match: re.Match[str]) -> str:
    character = match.group()
    if character.isascii():
        return f"%{ord(character):02X}"
    return quote(character, errors="surrogatepass")


def _plain(key: Hashable) -> Hashable:
    """Returns a key with Python scalars in place of NumPy's, whose `repr` cannot be read back."""
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    return key.item() if hasattr(key, "item") else key


@functools.lru_cache(maxsize=4096)
def unescape(name: str) -> Any:
    """Returns the key that `escape` was given, or its `repr` if it was no Python literal."""
    if not name.startswith(NOT_TEXT):
        return "" if name == _EMPTY else unquote(name, errors="surrogatepass")
    text = unescape(name.removeprefix(NOT_TEXT))
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        return text


def stored_names(paths: Iterable[str]) -> dict[str, str]:
    """Maps each column's path to a name that the file system can hold.

    A part between slashes is shortened and given a hash if it is too long, if this system forbids
    it, or if it differs from a sibling only in case. The manifest keeps both the path and the name.
    """
    split = {path: path.split("/") for path in paths}
    lookalikes: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts in split.values():
        for depth, part in enumerate(parts):
            lookalikes[(*parts[:depth], _fold(part))].add(part)

    def stored(parents: list[str], part: str) -> str:
        encoded = part.encode()
        start = encoded[:64].decode(errors="ignore")
        if IS_WINDOWS and _NOT_ON_WINDOWS.search(part):
            start = re.sub(r"\W", "_", start)
        elif len(encoded) <= MAX_NAME_BYTES and part == max(lookalikes[(*parents, _fold(part))]):
            return part
        return f"{start}%~{hashlib.sha256(encoded).hexdigest()[:16]}"

    return {
        path: "/".join(stored(parts[:depth], part) for depth, part in enumerate(parts))
        for path, parts in split.items()
    }


def _fold(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()
