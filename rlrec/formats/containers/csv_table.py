"""CSV files, as programs and spreadsheets save them."""

import contextlib
import csv
import gzip
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

from rlrec.base.errors import RlrecError, warn
from rlrec.formats.containers.csv_cells import CellError, NumberStyle, choose_style, parse_column
from rlrec.formats.containers.tables import check_names, copied, join_numbered
from rlrec.formats.importing.file import ArrayFile
from rlrec.formats.importing.layouts import TABLE
from rlrec.formats.importing.source import Request
from rlrec.values.columns import Block

CONTAINER = "CSV"
SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz")
MAX_LINE = 1 << 24
"""In characters."""
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50
_BATCH_CELLS = 1 << 17
_LIKE_A_NAME = re.compile(r"\s*[^\W\d]")
_Batch = tuple[list[int], list[tuple[str, ...]]]
"""The line of each row, and the cells of each column."""


@contextlib.contextmanager
def open_csv(request: Request) -> Iterator[ArrayFile]:
    limit = csv.field_size_limit(MAX_LINE)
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
    def __init__(self, request: Request) -> None:
        self._request = request
        self._delimiter, self._title_lines, header = self._find_header()
        self._names = [name.strip() or f"column {i + 1}" for i, name in enumerate(header)]
        check_names(self._names, request.name)
        self.named = {name.strip() for name in header} - {""}
        self.filled: set[str] = set()
        self._flaws: dict[tuple[str, bool], str] = {}
        """For a column, its first cell that is empty, and its first that is text."""
        self._style = self._find_style()

    def flaw_of(self, name: str, is_numbers: bool) -> str:
        shapes = f"In {self._request.name}, {name} holds lists of several lengths"
        return self._flaws.get((name, not is_numbers), "" if is_numbers else shapes)

    def _lines(self, file: IO[str]) -> Iterator[str]:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise RlrecError(
                        f"Line {number} of {self._request.name} is past the limit of "
                        f"{MAX_LINE:,} characters. Save such arrays as HDF5 or Parquet."
                    )
                if "\0" in line:
                    raise UnicodeError("it holds NUL")
                yield line
        except UnicodeError as error:
            raise RlrecError(
                f'{self._request.name} is not UTF-8 text ({error}). Save it as "CSV UTF-8".'
            ) from error

    def _open(self) -> IO[str]:
        opener: Any = gzip.open if self._request.path.lower().endswith(".gz") else open
        return opener(self._request.path, "rt", encoding="utf-8-sig", newline="")

    def _find_header(self) -> tuple[str, int, list[str]]:
        """The delimiter and the line that give the most names, and those names."""
        with self._open() as file:
            lines = list(itertools.islice(self._lines(file), _MOST_TITLE_LINES))
        splits = [
            (
                delimiter,
                number,
                next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)),
            )
            for number, line in enumerate(lines)
            for delimiter in _DELIMITERS
            if delimiter in line and not line.startswith("#")
        ]
        # NumPy's savetxt puts "# " before the names.
        commented = [(n, line[1:]) for n, line in enumerate(lines) if line.startswith("#")]
        splits += [(d, n, line.split(d)) for n, line in commented for d in _DELIMITERS]

        def names(split: tuple[str, int, list[str]]) -> int:
            return len({cell for cell in split[2] if _LIKE_A_NAME.match(cell)})

        best = max(splits, key=names, default=None)
        if best is None or names(best) < 2:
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

    def _batches(self) -> Iterator[_Batch]:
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
        width = len(self._names)
        if "".join(row[width:]).strip():
            raise RlrecError(
                f"Line {line} of {self._request.name} has {len(row)} cells, but there are {width} "
                f"names. Put quotes around a value that holds {self._delimiter!r}."
            )
        return (row + [""] * width)[:width]

    def _find_style(self) -> NumberStyle:
        with contextlib.closing(self._batches()) as batches:  # type: ignore[type-var]
            lines, columns = next(batches, ([], []))
        if not lines:
            raise RlrecError(f"{self._request.name} holds no steps.")
        try:
            return choose_style(columns, self._delimiter)
        except CellError as error:
            raise RlrecError(
                f"{self._cell(lines[error.row], error.column, columns[error.column][error.row])}, "
                "which may have a decimal mark or a thousands separator. Save the file without "
                "separators, and with commas between its cells."
            ) from None

    def _cell(self, line: int, column: int, text: str) -> str:
        found = f"{text.strip()!r:.60}" if text.strip() else "empty"
        return f"In line {line} of {self._request.name}, {self._names[column]} is {found}"

    def blocks(self) -> Iterator[Block]:
        for lines, columns in self._batches():
            block = {}
            for number, (name, cells) in enumerate(zip(self._names, columns)):
                column, text_row = parse_column(cells, self._style)
                empty_row = None if column.mask is None else int(column.mask.argmin())
                for is_text, row in ((True, text_row), (False, empty_row)):
                    if row is not None:
                        flaw = self._cell(lines[row], number, cells[row])
                        self._flaws.setdefault((name, is_text), flaw)
                if column.mask is None or column.mask.any():
                    self.filled.add(name)
                block[name] = column
            yield block
