"""Reads the rows of CSV, TSV and Excel files, under their header. `files.py` calls this.

Every cell is text, so that "007" and "NA" are read as they were written.
"""

import csv
import datetime
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ..base_errors import InputError, summarize_error, summarize_names
from ..utils.console import note
from .compression import format_suffix, open_bytes, open_text, refuse_nul
from .forms import FORM_COLUMNS, FORMS, list_columns

MAX_TITLE_LINES = 20  # the header is sought among so many first lines
MAX_HEADER_CHARACTERS = 2**18

TableRow = tuple[str, dict[str, str]]  # its place for error messages, and its cells


class _Line(NamedTuple):
    """One row of a table, before the header has given names to its cells."""

    number: int  # of the line in the file, or the row in the sheet, on which it ends
    cells: list[str]


# Headers


def column_names(header: Iterable[str], column: str | None, name: object) -> list[str]:
    """The names in the header of the table called `name`. `column` is the one that the user named, if any."""
    names = [_column_name(cell, column) for cell in header]
    filled = [name for name in names if name]  # spreadsheets save columns that have no name
    if len(set(filled)) < len(filled):
        raise InputError(f"{name} has two columns of one name: {list_columns(names)}.")
    return names


def _column_name(cell: str, column: str | None) -> str:
    """A table's columns are known whatever their case and padding. The one that the user named keeps that spelling."""
    name = cell.strip().lower()
    return column if column and name == column.lower() else name


def _is_header(cells: list[str], column: str | None) -> bool:
    """Whether the cells name a column that we read."""
    wanted = {column} if column else FORM_COLUMNS
    return any(_column_name(cell, column) in wanted for cell in cells)


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip() for cell in cells)


def _find_header(lines: Iterator[_Line], column: str | None, name: str) -> list[str]:
    """Read up to the header, past any title above it."""
    titles: list[_Line] = []
    for line in islice(lines, MAX_TITLE_LINES):
        if _is_header(line.cells, column):
            if titles:
                note(f"{name}: the header is on line {line.number}. What stands above it is not read.")
            return line.cells
        titles.append(line)
    if not titles:
        raise InputError(f"{name} is empty.")
    first_row = list_columns(titles[0].cells)
    if column:
        raise InputError(f"{name} has no column {column!r}. Its first row is {first_row}.")
    raise InputError(
        f"{name} needs a header with {FORMS}. Its first row is {first_row}. If that is data, add a row above it that "
        "names the columns. If it is the header, name a column with --column."
    )


def _name_cells(lines: Iterable[_Line], column: str | None, name: str, fills_short_rows: bool) -> Iterator[TableRow]:
    filled_lines = (line for line in lines if not _is_blank(line.cells))
    header = _find_header(filled_lines, column, name)
    names = column_names(header, column, name)
    for number, line in enumerate(filled_lines, 1):
        where = f"{name}, row {number}"
        if len(names) > 1 and line.cells == header:  # files that were joined each bring their header
            continue
        if len(line.cells) < len(names) and not fills_short_rows:
            raise InputError(f"{where} has fewer cells than the header has names. It ends on line {line.number}.")
        if not _is_blank(line.cells[len(names) :]):
            raise InputError(f"{where}, on line {line.number}, has more cells than the header has names.")
        cells = dict.fromkeys(names, "")
        cells.update(zip(names, line.cells, strict=False))
        yield where, cells


# CSV and TSV


class _Dialect(NamedTuple):
    separator: str
    pads_cells: bool = False  # with a space after each separator
    has_quoting: bool = True


def read_csv(path: Path, column: str | None) -> Iterator[TableRow]:
    """The rows of a CSV or TSV file."""
    dialect = _choose_separator(path, column)
    if dialect.separator == "\t":
        dialect = dialect._replace(has_quoting=_has_quoting(path, dialect, column))
    return _name_cells(_split_lines(path, dialect), column, str(path), fills_short_rows=False)


def _split_lines(path: Path, dialect: _Dialect) -> Iterator[_Line]:
    with open_text(path, newline="") as file:
        reader = csv.reader(
            file,
            delimiter=dialect.separator,
            skipinitialspace=dialect.pads_cells,
            quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
            strict=True,
        )
        try:
            for cells in reader:
                yield _Line(reader.line_num, cells)
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num} is not valid CSV: {error}.") from None


def _choose_separator(path: Path, column: str | None) -> _Dialect:
    """The separator by which the header names a column that we read. Of several, the one that gives most columns."""
    separators = "\t,;|" if format_suffix(path) == ".tsv" else ",;\t|"  # the first wins a tie
    lines = _first_lines(path)
    for line in lines:
        cells_by_separator = {separator: _split_line(line, separator) for separator in separators}
        fitting = [separator for separator, cells in cells_by_separator.items() if _is_header(cells, column)]
        if fitting:
            separator = max(fitting, key=lambda separator: len(cells_by_separator[separator]))
            return _Dialect(separator, pads_cells=f"{separator} " in line)
    # There is no header. The message that says so will show the first row's cells.
    return _Dialect(max(separators, key="".join(lines[:1]).count))


def _split_line(line: str, separator: str) -> list[str]:
    (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return cells


def _first_lines(path: Path) -> list[str]:
    """The lines among which the header may be."""
    lines: list[str] = []
    with open_text(path) as file:
        while len(lines) < MAX_TITLE_LINES:
            line = file.readline(MAX_HEADER_CHARACTERS)
            refuse_nul(line, path)
            if not line:
                break
            if line.strip():
                lines.append(line)
    return lines


@dataclass
class _Trial:
    """How far a file can be read in one dialect."""

    first_fault: float = math.inf  # the number of a line
    first_long_row: int | None = None  # the line on which the first row of several lines ends
    width: int = 0


def _has_quoting(path: Path, dialect: _Dialect, column: str | None) -> bool:
    """Whether quotation marks enclose cells, as spreadsheets write TSV, or are text, as most programs write it.

    The reading that gets further is right. If both fit the whole file, a mark that would join lines is text: each of
    those lines has just the header's number of tabs, which is no accident.
    """
    quoted = _try_dialect(path, dialect, column)
    plain = _try_dialect(path, dialect._replace(has_quoting=False), column)
    if quoted.first_fault != plain.first_fault:
        return quoted.first_fault > plain.first_fault
    if quoted.first_long_row is not None and quoted.width == 1:
        raise InputError(
            f"{path}, line {quoted.first_long_row}: a quotation mark may end a cell of several lines, or be part of "
            "the text. If cells are quoted, name the file .csv. If each line is a row, add a second column."
        )
    return quoted.first_long_row is None


def _try_dialect(path: Path, dialect: _Dialect, column: str | None) -> _Trial:
    trial = _Trial()
    last_line = 0
    try:
        for line in _split_lines(path, dialect):
            if not trial.width:
                trial.width = len(line.cells) if _is_header(line.cells, column) else 0
            elif len(line.cells) != trial.width and not _is_blank(line.cells):
                trial.first_fault = last_line + 1
                break
            if line.number > last_line + 1 and trial.first_long_row is None:
                trial.first_long_row = line.number
            last_line = line.number
    except InputError:
        trial.first_fault = last_line + 1
    return trial


# Excel


def sheet_names(path: Path, column: str | None) -> list[str]:
    """The visible sheets that hold a table of data. If none does, the first that holds anything, which will say why."""
    filled = []
    tables = []
    with _open_workbook(path) as workbook:
        for sheet in workbook.worksheets:
            lines = (line for line in _sheet_lines(sheet) if not _is_blank(line.cells))
            first_lines = list(islice(lines, MAX_TITLE_LINES))
            if sheet.sheet_state != "visible" or not first_lines:
                continue
            filled.append(sheet.title)
            if any(_is_header(line.cells, column) for line in first_lines):
                tables.append(sheet.title)
    if not filled:
        raise InputError(f"{path} is empty.")
    if 0 < len(tables) < len(filled):
        others = summarize_names(name for name in filled if name not in tables)
        note(f"{path}: these sheets have no header of data, and are not read: {others}.")
    return tables or filled[:1]


def read_sheet(path: Path, sheet_name: str, column: str | None) -> Iterator[TableRow]:
    """The rows of one sheet. A formula gives the value that was last saved for it."""
    with _open_workbook(path) as workbook:
        yield from _name_cells(_sheet_lines(workbook[sheet_name]), column, str(path), fills_short_rows=True)


@contextmanager
def _open_workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    try:
        with open_bytes(path) as file:
            yield openpyxl.load_workbook(file, read_only=True, data_only=True)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on the errors of its readers of ZIP and XML
        raise InputError(f"{path} cannot be read as an Excel workbook: {summarize_error(error)}") from None


def _sheet_lines(sheet: Any) -> Iterator[_Line]:
    sheet.reset_dimensions()  # some programs state too small a size, and the rows beyond it would be lost
    for number, row in enumerate(sheet.iter_rows(), 1):
        yield _Line(number, [_cell_text(cell.value, cell.number_format) for cell in row])


def _cell_text(value: object, number_format: str | None) -> str:
    """Excel stores what looks like a number or a date as one, so it is spelt out again."""
    if value is None:
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, int | float) and (number_format or "").endswith("%"):
        return f"{value * 100:.15g}%"
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel shows 15 digits
    return _unescape(str(value))


def _unescape(text: str) -> str:
    """A workbook holds control characters as escapes, such as `_x000D_` for a carriage return."""
    from openpyxl.utils import escape

    return escape.unescape(text)
