"""Reads the records of one data file, in memory that does not grow with the file. `sources.py` calls this.

A record is a line or an item of JSON, a row of a table, or a piece of a text file.

Only Parquet is left to `datasets`. It would give each column of JSON one Arrow type, which turns text that looks like a
date into a timestamp, and fills one tool call's arguments with the keys of all others.
"""

import csv
import re
import tempfile
from collections.abc import Iterator
from itertools import starmap
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from ..base_errors import InputError, summarize_error
from ..utils.files import link, parse_json
from .compression import DAMAGE_ERRORS, compression_suffix, format_suffix, open_text, refuse_nul
from .forms import Document
from .json_stream import JsonStream
from .tables import column_names, read_csv, read_sheet, sheet_names

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
EXCEL_SUFFIX = ".xlsx"
RECORD_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, EXCEL_SUFFIX, ".parquet")  # a file with any other suffix is one text
DATA_SUFFIXES = (".txt", *RECORD_SUFFIXES)
# What to do with files that people take for data, and that are not text.
UNREAD_FORMATS = {
    ".xls": "Save it as .xlsx or .csv.",
    ".ods": "Save it as .xlsx or .csv.",
    ".doc": "Save it as plain text.",
    ".docx": "Save it as plain text.",
    ".pdf": "Save it as plain text.",
    ".zip": "Unpack it, and name its folder.",
    ".tar": "Unpack it, and name its folder.",
    ".tgz": "Unpack it, and name its folder.",
    ".arrow": "Name the folder that `save_to_disk` wrote.",
}
HUB_FILE = re.compile(r"(zip://[^:]*::)?hf://datasets/[^:]*")  # in a data set's repository, perhaps within an archive
PIECE_CHARACTERS = 2**18  # a long text is read and tokenised in pieces of this length, or up to twice that
MAX_RECORD_CHARACTERS = 100_000_000
SNIFF_CHARACTERS = 4096  # enough of a JSON file to tell its layout


class Record(NamedTuple):
    """One unit of data, as yet unchecked."""

    where: str  # its file and line, for error messages
    value: Any  # a dict of cells, unless the data is faulty. For a text file, a `Document`


def read_file(path: Path, column: str | None, sheet: str | None = None) -> Iterator[Record]:
    """The records of a file of any format. `column` and a workbook's `sheet` are those that the user named, if any."""
    suffix = format_suffix(path)
    if suffix in UNREAD_FORMATS:
        raise InputError(f"{path} is a {suffix} file, which is not read as data. {UNREAD_FORMATS[suffix]}")
    try:
        if suffix == ".parquet":
            yield from _read_parquet(path, column)
        elif suffix == EXCEL_SUFFIX:
            yield from starmap(Record, read_sheet(path, sheet or _only_sheet(path, column), column))
        elif suffix in CSV_SUFFIXES:
            csv.field_size_limit(MAX_RECORD_CHARACTERS)
            yield from starmap(Record, read_csv(path, column))
        elif suffix in JSON_SUFFIXES:
            yield from _read_json(path)
        else:
            yield from _read_text(path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except PermissionError:
        raise InputError(f"You have no permission to read {path}.") from None
    except DAMAGE_ERRORS as error:
        raise InputError(f"{path} is cut off or damaged: {summarize_error(error)}.") from None


def _only_sheet(path: Path, column: str | None) -> str:
    sheets = sheet_names(path, column)
    if len(sheets) > 1:
        raise InputError(f"{path} has the sheets {sheets}. Name the one to read, as in {path}@{sheets[0]}.")
    return sheets[0]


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
            yield Record(f"{name}, row {number}", {key: _plain_value(cell) for key, cell in row.items()})
    except (UnicodeDecodeError, EOFError):
        raise  # `read_file` explains these
    except Exception as error:  # each format's library has errors of its own
        place = f" past row {number}" if number else ""
        raise InputError(f"{name} cannot be read{place}: {summarize_error(error.__cause__ or error)}") from None


def _plain_value(value: Any) -> Any:
    """A value from `datasets`, as a file of JSON would hold it.

    Null entries are dropped at every depth. Arrow adds them, to give each object the keys of all others in its column.
    A streamed folder of media gives only the places of its files on the Hub, so those are downloaded.
    """
    if isinstance(value, list):
        return [_plain_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    entries = {key: _plain_value(item) for key, item in value.items() if item is not None}
    if list(entries) == ["path"] and HUB_FILE.fullmatch(str(entries["path"])):
        from datasets.utils.file_utils import xopen

        with xopen(entries["path"], "rb") as file:
            return {"bytes": file.read()}
    return entries


def _read_text(path: Path) -> Iterator[Record]:
    """The file in pieces that end with a line, without the blank lines at its start and its end."""
    with open_text(path) as file:
        piece = file.read(PIECE_CHARACTERS).lstrip("\n")
        while piece:
            piece += file.readline(PIECE_CHARACTERS)
            next_piece = file.read(PIECE_CHARACTERS)
            if not next_piece.strip("\n"):
                piece = piece.rstrip("\n")
                next_piece = ""
            refuse_nul(piece, path)
            yield Record(str(path), Document(piece, unfinished=bool(next_piece)))
            piece = next_piece


def _read_json(path: Path) -> Iterator[Record]:
    """The layout is told from the contents, since people save JSON Lines as `.json`, and arrays as `.jsonl`."""
    with open_text(path) as file:
        start = file.read(SNIFF_CHARACTERS).lstrip()
    refuse_nul(start, path)
    has_indented_objects = re.match(r"\{\s*\n", start) is not None
    with open_text(path) as file:
        if start.startswith("[") or has_indented_objects:
            yield from starmap(Record, JsonStream(file, path, MAX_RECORD_CHARACTERS))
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


def _read_parquet(path: Path, column: str | None) -> Iterator[Record]:
    import datasets

    with tempfile.TemporaryDirectory() as scratch:
        # `datasets` takes a name such as "data[1].parquet" for a pattern, so it is given a link with a plain name.
        plain_path = Path(scratch, f"data.parquet{compression_suffix(path)}")
        link(path.resolve(), plain_path)
        try:  # streaming keeps no cached copy, which could go stale
            splits = datasets.load_dataset("parquet", data_files=str(plain_path), streaming=True)
        except Exception as error:
            raise InputError(f"{path} cannot be read: {summarize_error(error.__cause__ or error)}") from None
        names: list[str] = []
        for where, row in read_dataset(splits["train"], path):
            if not names:
                names = column_names(row.keys(), column, path)
            yield Record(where, dict(zip(names, row.values(), strict=True)))
