"""Reads the records of one data file, in memory that does not grow with the file. `sources.py` calls this.

A record is a line or an item of JSON, a row of a table, or a piece of a text file.

Only Parquet is left to `datasets`. It would give each column of JSON one Arrow type, which turns text that looks like a
date into a timestamp, and fills one tool call's arguments with the keys of all others.
"""

import csv
import gzip
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from ..base_errors import InputError, summarize_error
from ..utils.files import link, parse_json
from .forms import FORM_COLUMNS, Document, list_columns
from .json_stream import JsonStream

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet")  # a file with any other suffix is one text
PIECE_CHARACTERS = 2**18  # a long text is read and tokenised in pieces of this length, or up to twice that
MAX_RECORD_CHARACTERS = 100_000_000
SNIFF_CHARACTERS = 4096  # enough of a JSON file to tell its layout


class Record(NamedTuple):
    """One unit of data, as yet unchecked."""

    where: str  # its file and line, for error messages
    value: Any  # a dict of cells, unless the data is faulty. For a text file, a `Document`


def format_suffix(path: Path) -> str:
    """The suffix that tells the file's format: in lower case, and before any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_gzipped(path: Path) -> bool:
    """Whether the file's name ends in `.gz`."""
    return path.suffix.lower() == ".gz"


def read_file(path: Path, column: str | None) -> Iterator[Record]:
    """The records of a file of any format. `column` is the one that the user named, if any."""
    suffix = format_suffix(path)
    try:
        if suffix == ".parquet":
            yield from _read_parquet(path, column)
        elif suffix in CSV_SUFFIXES:
            yield from _read_csv(path, column)
        elif suffix in JSON_SUFFIXES:
            yield from _read_json(path)
        else:
            yield from _read_text(path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is cut off or damaged: {summarize_error(error)}.") from None


def read_dataset(dataset: "Dataset | IterableDataset", name: object) -> Iterator[Record]:
    """The records of an object from `datasets`. Media is left as it is stored, and not decoded."""
    import datasets

    if not isinstance(dataset, datasets.IterableDataset):
        dataset = dataset.to_iterable_dataset()
    rows = dataset.with_format()  # plain Python values, whichever format the user set
    number = 0
    try:
        if rows.features:
            rows = rows.decode(False)
        for number, row in enumerate(rows, 1):
            yield Record(f"{name}, row {number}", {key: _without_nulls(cell) for key, cell in row.items()})
    except (UnicodeDecodeError, EOFError):
        raise  # `read_file` explains these
    except Exception as error:  # each format's library has errors of its own
        place = f" past row {number}" if number else ""
        raise InputError(f"{name} cannot be read{place}: {summarize_error(error.__cause__ or error)}") from None


def _without_nulls(value: Any) -> Any:
    """Drop null entries at every depth. Arrow adds them, to give each object the keys of all others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def _open_text(path: Path, newline: str | None = None) -> IO[str]:
    """Open a UTF-8 file, which may be gzipped and may begin with a byte order mark."""
    if is_gzipped(path):
        return gzip.open(path, "rt", encoding="utf-8-sig", newline=newline)
    return path.open(encoding="utf-8-sig", newline=newline)


def _refuse_nul(text: str, path: Path) -> None:
    """UTF-16 text and binary files can be valid UTF-8, but they hold NUL bytes."""
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")


def _read_text(path: Path) -> Iterator[Record]:
    """The file in pieces that end with a line, without the blank lines at its start and its end."""
    with _open_text(path) as file:
        piece = file.read(PIECE_CHARACTERS).lstrip("\n")
        while piece:
            piece += file.readline(PIECE_CHARACTERS)
            next_piece = file.read(PIECE_CHARACTERS)
            if not next_piece.strip("\n"):
                piece = piece.rstrip("\n")
                next_piece = ""
            _refuse_nul(piece, path)
            yield Record(str(path), Document(piece, unfinished=bool(next_piece)))
            piece = next_piece


def _read_json(path: Path) -> Iterator[Record]:
    """The layout is told from the contents, since people save JSON Lines as `.json`, and arrays as `.jsonl`."""
    with _open_text(path) as file:
        start = file.read(SNIFF_CHARACTERS).lstrip()
        _refuse_nul(start, path)
        file.seek(0)
        has_indented_objects = re.match(r"\{\s*\n", start) is not None
        if start.startswith("[") or has_indented_objects:
            for where, value in JsonStream(file, path, MAX_RECORD_CHARACTERS):
                yield Record(where, value)
        else:
            yield from _read_json_lines(file, path)


def _read_json_lines(file: IO[str], path: Path) -> Iterator[Record]:
    number = 0
    while line := file.readline(MAX_RECORD_CHARACTERS):
        number += 1
        where = f"{path}, line {number}"
        if len(line) == MAX_RECORD_CHARACTERS:
            raise InputError(f"{where} is past the limit of {MAX_RECORD_CHARACTERS:,} characters.")
        if line.strip():
            yield Record(where, parse_json(line, where))


def _read_csv(path: Path, column: str | None) -> Iterator[Record]:
    """The rows below the header. Every cell stays text, so that "007" and "NA" are read as they were written."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    header_line = _first_line(path)
    separator = _choose_separator(path, header_line, column)
    pads_cells = f"{separator} " in header_line
    with _open_text(path, newline="") as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=pads_cells, strict=True)
        rows = (cells for cells in reader if not _is_blank_line(cells))
        try:
            names = _column_names(next(rows, []), column, path)
            for number, cells in enumerate(rows, 1):
                where = f"{path}, row {number}"
                if len(cells) < len(names):
                    raise InputError(f"{where} has fewer cells than the header has names.")
                if len(cells) > len(names):
                    raise InputError(f"{where}, on line {reader.line_num}, has more cells than the header has names.")
                yield Record(where, dict(zip(names, cells, strict=True)))
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num} is not valid CSV: {error}.") from None


def _is_blank_line(cells: list[str]) -> bool:
    return not cells or (len(cells) == 1 and not cells[0].strip())


def _first_line(path: Path) -> str:
    """The first line that is not blank."""
    with _open_text(path) as file:
        while line := file.readline(PIECE_CHARACTERS):
            if line.strip():
                _refuse_nul(line, path)
                return line
    raise InputError(f"{path} is empty.")


def _choose_separator(path: Path, header_line: str, column: str | None) -> str:
    """The separator by which the header names a column that we read. Of several, the one that gives most columns."""
    if format_suffix(path) == ".tsv":
        return "\t"
    wanted = {column} if column else FORM_COLUMNS

    def merit(separator: str) -> tuple[bool, int]:
        (cells,) = csv.reader([header_line], delimiter=separator, skipinitialspace=True)
        names_wanted_column = any(_column_name(cell, column) in wanted for cell in cells)
        return names_wanted_column, len(cells)

    return max(",;\t", key=merit)


def _read_parquet(path: Path, column: str | None) -> Iterator[Record]:
    import datasets

    with tempfile.TemporaryDirectory() as scratch:
        # `datasets` takes a name such as "data[1].parquet" for a pattern, so it is given a link with a plain name.
        plain_path = Path(scratch, "data.parquet.gz" if is_gzipped(path) else "data.parquet")
        link(path.resolve(), plain_path)
        try:  # streaming keeps no cached copy, which could go stale
            splits = datasets.load_dataset("parquet", data_files=str(plain_path), streaming=True)
        except Exception as error:
            raise InputError(f"{path} cannot be read: {summarize_error(error.__cause__ or error)}") from None
        names: list[str] = []
        for where, row in read_dataset(splits["train"], path):
            if not names:
                names = _column_names(row.keys(), column, path)
            yield Record(where, dict(zip(names, row.values(), strict=True)))


def _column_names(header: Iterable[str], column: str | None, path: Path) -> list[str]:
    names = [_column_name(cell, column) for cell in header]
    filled = [name for name in names if name]  # spreadsheets save columns that have no name
    if len(set(filled)) < len(filled):
        raise InputError(f"{path} has two columns of one name: {list_columns(names)}.")
    return names


def _column_name(cell: str, column: str | None) -> str:
    """A table's columns are known whatever their case and padding. The one that the user named keeps that spelling."""
    name = cell.strip().lower()
    return column if column and name == column.lower() else name
