"""The cells of a CSV column as flags, numbers, lists of numbers or text."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlrec.values.columns import Column, has_big_integers, spread, text_array
from rlrec.values.numbers import narrowed

_TRUE = {"true", "yes", "wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro"}
_FALSE = {"false", "no", "falsch", "faux", "falso", "onwaar"}
_SPACES = " '’\u00a0\u202f"
_MAX_NESTING = 32


class CellError(Exception):
    def __init__(self, column: int, row: int) -> None:
        self.column, self.row = column, row


class NumberStyle(NamedTuple):
    decimal: str
    thousands: str

    def numbers(self, cells: Sequence[str]) -> np.ndarray | None:
        """None unless each cell is a number."""
        text = "\n".join(cells).replace("−", "-")
        if "_" in text or text.count("\n") >= len(cells):  # Python reads 1_0 as ten
            return None
        if any(mark in text for mark in self.thousands):
            grouped = (
                rf"(?m)^([+-]?[1-9]\d{{0,2}}(?:[{self.thousands}]\d{{3}})+)(?![^{self.decimal}\n])"
            )
            text = re.sub(grouped, lambda match: re.sub(r"[^\d+-]", "", match[1]), text)
            if self.thousands[0] in text:
                return None
        plain = text.replace(self.decimal, ".").split("\n")
        for kind in (np.int64, np.float64):
            try:
                return np.array(plain, kind)
            except OverflowError:  # an id or a seed, which a float would round
                return None
            except ValueError:
                continue
        return None


POINT, COMMA = NumberStyle(".", "," + _SPACES), NumberStyle(",", "." + _SPACES)


def choose_style(columns: Sequence[Sequence[str]], delimiter: str) -> NumberStyle:
    """The one that reads the most cells. If both read all, and differently, that is an error."""
    counts = dict.fromkeys((POINT, COMMA), 0)
    doubtful = None
    for number, cells in enumerate(columns):
        for row, cell in enumerate(cells[:1000]):
            if "," in cell or "." in cell:
                read = [each for each in counts if each.numbers([cell.strip()]) is not None]
                if len(read) == 1:
                    counts[read[0]] += 1
                elif read and ("," in cell or delimiter == ";"):
                    doubtful = doubtful or CellError(number, row)
    if doubtful and not any(counts.values()) and delimiter != ",":
        raise doubtful
    return max(counts, key=counts.__getitem__)


def parse_column(cells: Sequence[str], style: NumberStyle) -> tuple[Column, int | None]:
    """The column, masked where a cell is empty. For text, also the first cell that makes it so."""
    stripped = list(map(str.strip, cells))
    filled = list(filter(None, stripped))
    values = _values(filled, style)
    column, first = Column(text_array(filled) if values is None else values), None
    if values is None:
        low, high = (
            0,
            len(filled),
        )  # the cells before `low` are numbers, and not those before `high`
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if _values(filled[:middle], style) is None else (middle, high)
        first = stripped.index(filled[low])
    if len(filled) < len(cells):
        column = spread(column, np.array(list(map(bool, stripped))))
    return column, first


def _values(cells: list[str], style: NumberStyle) -> np.ndarray | None:
    if not cells:
        return np.zeros(0, bool)
    if cells[0].startswith(("[", "(")):
        return _lists(cells)
    if (numbers := style.numbers(cells)) is not None:
        # A spreadsheet saves 1.0 as 1, so the values decide the type, and not their spelling.
        whole = narrowed(numbers, np.dtype(np.int64))
        if whole is None or has_big_integers(whole):
            return numbers
        return whole if (np.signbit(whole) == np.signbit(numbers)).all() else numbers  # -0.0
    words = [cell.casefold() for cell in cells]
    if not set(words) <= _TRUE | _FALSE | {"0", "1"}:
        return None
    return np.array([word in _TRUE or word == "1" for word in words])


def _lists(cells: list[str]) -> np.ndarray | None:
    """As Python writes a list, a tuple or a NumPy array."""
    text = re.sub(r"np\.\w+\(([^()]*)\)|np\.(True|False)_", r"\1\2", ",".join(cells))
    text = text.replace("(", "[").replace(")", "]")
    if "[" * _MAX_NESTING in text.replace(" ", ""):
        return None
    text = re.sub(r"(?<=\d)\.(?!\d)", ".0", text)
    text = re.sub(r"(?<=[\w\]])\s+(?=[\w\[+-])", ",", text)
    for word, in_json in {
        "True": "true",
        "False": "false",
        "nan": "NaN",
        "inf": "Infinity",
    }.items():
        text = text.replace(word, in_json)
    try:
        values = np.array(json.loads(f"[{text.replace(',]', ']')}]"))
    except (ValueError, RecursionError):
        return None
    return values if values.dtype.kind in "biuf" and len(values) == len(cells) else None
