"""CSV files, as programs and spreadsheets save them."""

import bisect
import contextlib
import csv
import gzip
import itertools
import json
import re
from collections.abc import Generator, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from rlrec.base.errors import RlrecError, warn
from rlrec.formats.containers.tables import check_names, copied, join_numbered
from rlrec.formats.importing.file import ArrayFile
from rlrec.formats.importing.layouts import TABLE
from rlrec.formats.importing.source import Request
from rlrec.values.columns import Block, Column, has_big_integers, spread, text_array
from rlrec.values.numbers import narrowed

_TRUE = {"true", "yes", "wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro"}
_FALSE = {"false", "no", "falsch", "faux", "falso", "onwaar"}
_SPACES = " '’\u00a0\u202f"
_MAX_NESTING = 32
_JSON_WORDS = {"True": "true", "False": "false", "nan": "NaN", "inf": "Infinity"}

CONTAINER = "CSV"
SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz")
MAX_LINE_CHARACTERS = 1 << 24
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 50
_BATCH_CELLS = 1 << 17
_LIKE_A_NAME = re.compile(r"\s*[^\W\d]")
_Batch = tuple[list[int], list[tuple[str, ...]]]
"""Some rows of a CSV file: the line number of each row, and the cells of each column."""


class _NumberStyle(NamedTuple):
    """The decimal mark of a CSV file's numbers, and the marks that may separate thousands."""

    decimal: str
    thousands: str

    def numbers(self, cells: Sequence[str]) -> np.ndarray | None:
        """Returns the cells as an array of numbers, or None if any cell is not a number."""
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


POINT, COMMA = _NumberStyle(".", "," + _SPACES), _NumberStyle(",", "." + _SPACES)


def _parse_column(cells: Sequence[str], style: _NumberStyle) -> tuple[Column, int | None]:
    """Returns cells as a column, and the first row that is text, or None if none is."""
    stripped = list(map(str.strip, cells))
    filled = list(filter(None, stripped))
    values = _parse_values(filled, style)
    column, first = Column(text_array(filled) if values is None else values), None
    if values is None:
        at = bisect.bisect_left(
            range(len(filled)), True, key=lambda i: _parse_values(filled[: i + 1], style) is None
        )
        first = stripped.index(filled[at])
    if len(filled) < len(cells):
        column = spread(column, np.array(list(map(bool, stripped))))
    return column, first


def _parse_values(cells: list[str], style: _NumberStyle) -> np.ndarray | None:
    """Returns cells as an array of lists, numbers or flags, or None if they are other text."""
    if not cells:
        return np.zeros(0, bool)
    if cells[0].startswith(("[", "(")):
        return _parse_lists(cells)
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


def _parse_lists(cells: list[str]) -> np.ndarray | None:
    """Parses cells that are printed lists, tuples or arrays. Returns None if shapes differ."""
    text = re.sub(r"np\.\w+\(([^()]*)\)|np\.(True|False)_", r"\1\2", ",".join(cells))
    text = text.replace("(", "[").replace(")", "]")
    if "[" * _MAX_NESTING in text.replace(" ", ""):
        return None
    text = re.sub(r"(?<=\d)\.(?!\d)", ".0", text)
    text = re.sub(r"(?<=[\w\]])\s+(?=[\w\[+-])", ",", text)
    for word, in_json in _JSON_WORDS.items():
        text = text.replace(word, in_json)
    try:
        values = np.array(json.loads(f"[{text.replace(',]', ']')}]"))
    except (ValueError, RecursionError):
        return None
    return values if values.dtype.kind in "biuf" and len(values) == len(cells) else None


@contextlib.contextmanager
def open_csv(request: Request) -> Iterator[ArrayFile]:
    limit = csv.field_size_limit(MAX_LINE_CHARACTERS)
    with contextlib.ExitStack() as stack:
        try:
            table = _Table(request)
            arrays = stack.enter_context(copied(table.blocks, request))
        finally:
            csv.field_size_limit(limit)
        flawed = {
            name: array._replace(flaw=table.flaw_of(name, array.is_numbers))
            for name, array in arrays.items()
            if name in table.filled
        }
        file = ArrayFile(request.name, CONTAINER, flawed, TABLE)
        file.uses = dict.fromkeys(table.named - table.filled, "not needed: it is empty")
        join_numbered(file, request.keys)
        yield file


class _Table:
    """A CSV file, whose header and number style are found before its rows are read."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._delimiter, self._title_lines, header = self._find_header()
        self._names = [name.strip() or f"column {i + 1}" for i, name in enumerate(header)]
        check_names(self._names, request.name)
        self.named = {name.strip() for name in header} - {""}
        self.filled: set[str] = set()
        self._flaws: dict[tuple[str, bool], str] = {}
        """Maps `(column, is_text)` to a description of the column's first text or empty cell."""
        self._style = self._find_style()

    def flaw_of(self, name: str, is_numbers: bool) -> str:
        """Returns a description of why a column is not all numbers, or "" if it is."""
        shapes = f"In {self._request.name}, {name} holds lists of several lengths"
        return self._flaws.get((name, not is_numbers), "" if is_numbers else shapes)

    def _lines(self, file: IO[str]) -> Iterator[str]:
        """Yields the file's lines, and raises if one is too long or is not UTF-8 text."""
        try:
            for number, line in enumerate(
                iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1
            ):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise RlrecError(
                        f"Line {number} of {self._request.name} is past the limit of "
                        f"{MAX_LINE_CHARACTERS:,} characters. Save such arrays as HDF5 or Parquet."
                    )
                if "\0" in line:
                    raise UnicodeError("it holds NUL")
                yield line
        except UnicodeError as error:
            raise RlrecError(
                f'{self._request.name} is not UTF-8 text ({error}). Save it as "CSV UTF-8".'
            ) from error

    def _open(self) -> IO[str]:
        opener = gzip.open if self._request.path.lower().endswith(".gz") else open
        return opener(self._request.path, "rt", encoding="utf-8-sig", newline="")

    def _find_header(self) -> tuple[str, int, list[str]]:
        """Returns the delimiter, index and cells of the line with the most column names."""
        with self._open() as file:
            lines = list(itertools.islice(self._lines(file), _MAX_TITLE_LINES))
        candidates = [
            (each, number, next(csv.reader([line], delimiter=each, skipinitialspace=True)))
            for number, line in enumerate(lines)
            for each in _DELIMITERS
            if each in line and not line.startswith("#")
        ]
        # NumPy's savetxt puts "# " before the names.
        commented = [(n, line[1:]) for n, line in enumerate(lines) if line.startswith("#")]
        candidates += [(d, n, line.split(d)) for n, line in commented for d in _DELIMITERS]

        def count_names(split: tuple[str, int, list[str]]) -> int:
            return len({cell for cell in split[2] if _LIKE_A_NAME.match(cell)})

        best = max(candidates, key=count_names, default=None)
        if best is None or count_names(best) < 2:
            raise RlrecError(
                f"{self._request.name} has no line of column names, with commas, semicolons or "
                "tabs between them. Add one, such as episode,obs_0,obs_1,action,reward,terminated."
            )
        above = (line.strip(f"{best[0]} \r\n") for line in lines[: best[1]])
        if any(line and not line.startswith(("sep=", "#")) for line in above):
            warn(
                f"The column names of {self._request.name} are on line {best[1] + 1}, and the "
                "lines above it are skipped."
            )
        return best

    def _batches(self) -> Generator[_Batch, None, None]:
        """Yields the rows below the header in batches, as `(line numbers, cells by column)`."""
        width, first = len(self._names), self._title_lines + 1
        with self._open() as file:
            lines = itertools.islice(self._lines(file), first, None)
            reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
            numbers, rows, size = [], [], 0
            for row in reader:
                if not (text := "".join(row).strip()):
                    continue
                if len(row) != width:
                    row = self._fitted(row, first + reader.line_num)
                numbers.append(first + reader.line_num)
                rows.append(row)
                if (size := size + width + len(text) // 16) >= _BATCH_CELLS:
                    yield numbers, list(zip(*rows))
                    numbers, rows, size = [], [], 0
            if rows:
                yield numbers, list(zip(*rows))

    def _fitted(self, row: list[str], line: int) -> list[str]:
        """Pads or trims a row to the header's width, and raises if that would lose a value."""
        width = len(self._names)
        if "".join(row[width:]).strip():
            raise RlrecError(
                f"Line {line} of {self._request.name} has {len(row)} cells, but there are {width} "
                f"names. Put quotes around a value that holds {self._delimiter!r}."
            )
        return (row + [""] * width)[:width]

    def _find_style(self) -> _NumberStyle:
        """Returns whether a point or a comma is the decimal mark, by which reads more cells.

        It raises if the only evidence is a cell such as 1,234, which can be read both ways.
        """
        with contextlib.closing(self._batches()) as batches:
            lines, columns = next(batches, ([], []))
        if not lines:
            raise RlrecError(f"{self._request.name} holds no steps.")
        counts = dict.fromkeys((POINT, COMMA), 0)
        ambiguous = ""  # the first cell, such as 1,234, that reads as two different numbers
        for number, cells in enumerate(columns):
            for line, cell in zip(lines, cells[:1000]):
                if "," in cell or "." in cell:
                    read = [each for each in counts if each.numbers([cell.strip()]) is not None]
                    if len(read) == 1:
                        counts[read[0]] += 1
                    elif read and ("," in cell or self._delimiter == ";"):
                        ambiguous = ambiguous or self._in_words(line, number, cell)
        if ambiguous and not any(counts.values()) and self._delimiter != ",":
            raise RlrecError(
                f"{ambiguous}, which may have a decimal mark or a thousands separator. Save the "
                "file without separators, and with commas between its cells."
            )
        return max(counts, key=counts.__getitem__)

    def _in_words(self, line: int, column: int, text: str) -> str:
        """Returns a clause for a message that says where a cell is and what it holds."""
        found = f"{text.strip()!r:.60}" if text.strip() else "empty"
        return f"In line {line} of {self._request.name}, {self._names[column]} is {found}"

    def blocks(self) -> Iterator[Block]:
        """Yields the parsed columns in blocks.

        It notes which columns have any value, and each column's first text cell and empty cell.
        """
        for lines, columns in self._batches():
            block = {}
            for number, (name, cells) in enumerate(zip(self._names, columns)):
                column, text_row = _parse_column(cells, self._style)
                empty_row = None if column.mask is None else int(column.mask.argmin())
                for is_text, row in ((True, text_row), (False, empty_row)):
                    if row is not None:
                        flaw = self._in_words(lines[row], number, cells[row])
                        self._flaws.setdefault((name, is_text), flaw)
                if column.mask is None or column.mask.any():
                    self.filled.add(name)
                block[name] = column
            yield block
