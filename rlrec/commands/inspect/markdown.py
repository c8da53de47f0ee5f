"""Building Markdown in which a dataset's own text is escaped."""

import re
from collections.abc import Iterable, Sequence

_MARKS = re.compile(r"[\\`*\[\]<>|~$&#]|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_STARTS = re.compile(r"^[-+=:]|(?<=\d)[.)](?= |$)")


def line(value: object) -> str:
    """Returns a value as escaped text on one line, as a heading or a table's cell needs."""
    text = _MARKS.sub(r"\\\g<0>", " ".join(str(value).split()))
    first, space, rest = text.partition(" ")
    return _BLOCK_STARTS.sub(r"\\\g<0>", first) + space + rest


def paragraphs(text: str) -> str:
    """Escapes text of several lines, and keeps its line breaks."""
    return "\n".join(map(line, text.strip().splitlines()))


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *(list(map(line, row)) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code(language: str, text: str) -> str:
    """Returns a code block, with a fence that is longer than any run of backticks in the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
