"""Typed values as people write them at a shell."""

import ast
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from rlrec.base.errors import UsageError
from rlrec.base.types import Keywords

MAX_LENGTH = 100_000
MAX_SIDE = 4096
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBER = re.compile(r"[+-]?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?inf", re.IGNORECASE)


def parse_value(text: str) -> Any:
    """Returns the value of text such as `false`, `9.81` or `[3,4]`. Other text stays text."""
    if len(text) > MAX_LENGTH:
        raise UsageError(f"A value is longer than {MAX_LENGTH:,} characters. Shorten it.")
    word = text.strip()
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    if _NUMBER.fullmatch(word):
        return int(word) if word.lstrip("+-").isdigit() else float(word)
    if not word.startswith(("[", "(", "{", "'", '"')):
        return word
    try:
        return ast.literal_eval(_BareWords().visit(ast.parse(word, mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise UsageError(
            f"Cannot read the value {word[:80]!r}. Close its brackets, and put quotes around text."
        ) from error


class _BareWords(ast.NodeTransformer):
    """Reads bare words as text, as in `[SFF,FHG]` and `{a: true}`, since a shell strips quotes."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(parse_value(node.id))


def parse_pairs(pairs: Iterable[str], option: str) -> Keywords:
    """Returns a dict of the `KEY=VALUE` texts that were given to `option`."""
    parsed: Keywords = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        key = key.strip()
        if not equals or not key:
            raise UsageError(f"{option} takes KEY=VALUE, not {pair!r}.")
        if key in parsed:
            raise UsageError(f"{option} sets {key!r} twice. Keep one.")
        parsed[key] = parse_value(text)
    return parsed


def split_settings(text: str) -> list[str]:
    """Splits `a=1,b=[2,3]` at the commas that are outside brackets and quotes."""
    parts, depth, start = [], 0, 0
    for match in re.finditer(r"""'[^']*'|"[^"]*"|[\[({]|[\])}]|,""", text):
        token = match.group()
        if token in ("[", "(", "{"):
            depth += 1
        elif token in ("]", ")", "}"):
            depth -= 1
        elif token == "," and depth == 0:
            parts.append(text[start : match.start()])
            start = match.end()
    return [part.strip() for part in [*parts, text[start:]] if part.strip()]


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


def parse_size(text: object) -> Size:
    match = re.fullmatch(r"(\d{1,9})(?:[xX×](\d{1,9}))?", str(text).strip())
    if not match:
        raise UsageError(f"Write a size as WIDTHxHEIGHT, such as 64x64, not {text!r}.")
    size = Size(int(match[1]), int(match[2] or match[1]))
    if min(size) < 1 or max(size) > MAX_SIDE:
        raise UsageError(f"Each side of a size must be from 1 to {MAX_SIDE}, not {size}.")
    return size


def parse_weights(text: str, option: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise UsageError(f"{option} is numbers with commas between, not {text!r}.") from None
