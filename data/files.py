"""The rows of one file, each with its place in it, in memory that does not grow with the file.

Tables are read by `datasets`. JSON is parsed row by row, since Arrow would give all rows one type: it turns text that
looks like a date into a timestamp, and fills one tool call's arguments with the keys of all others.
"""

import csv
import gzip
import itertools
import json
import re
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ..base_errors import InputError, brief
from ..utils.files import link, parse_json
from .forms import COLUMNS, Document

JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv", ".parquet")
PIECE = 2**18  # characters of a long text that are tokenised together
MAX_ROW = 100_000_000  # characters
BLANK = re.compile(r"\s*")
Rows = Iterator[tuple[str, Any]]


def kind_of(path: Path) -> str:
    """The file's suffix, under any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def opened(path: Path, mode: str = "rt", **options: Any) -> IO:
    """The file's contents, gzipped or not."""
    return (gzip.open if path.suffix.lower() == ".gz" else open)(path, mode, **options)  # type: ignore[return-value]


def rows_of(path: Path, column: str | None) -> Rows:
    """A text file's rows are its pieces, as documents."""
    try:
        if kind_of(path) in TABLES:
            yield from _table(path, column)
        else:
            with opened(path, encoding="utf-8-sig") as file:
                yield from (_json if kind_of(path) in JSON else _text)(path, file)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is cut off or damaged: {brief(error)}.") from None


def _without_nul(text: str, path: Path) -> str:
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it holds NUL bytes). Save it as UTF-8.")
    return text


def _text(path: Path, file: IO[str]) -> Rows:
    piece = file.read(PIECE).lstrip("\n")
    while piece:
        piece += file.readline(PIECE)
        following = file.read(PIECE)
        if not following.strip("\n"):
            piece, following = piece.rstrip("\n"), ""
        yield str(path), Document(_without_nul(piece, path), unfinished=bool(following))
        piece = following


def _json(path: Path, file: IO[str]) -> Rows:
    start = _without_nul(file.read(4096), path).lstrip()
    if start.startswith("["):
        yield from _values(path, file, start[1:], in_array=True)
    elif re.match(r"\{\s*\n", start):  # objects that each take several lines
        yield from _values(path, file, start, in_array=False)
    else:
        file.seek(0)
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW), ""), 1):
            if len(line) == MAX_ROW:
                raise InputError(f"{path}, line {number} is past the limit of {MAX_ROW:,} characters.")
            if line.strip():
                yield f"{path}, line {number}", parse_json(line, f"{path}, line {number}")


def _values(path: Path, file: IO[str], text: str, in_array: bool) -> Rows:
    decoder, at = json.JSONDecoder(), 0

    def following() -> str:
        """The next character that is not blank."""
        nonlocal text, at
        while (at := BLANK.match(text, at).end()) == len(text) and (more := file.read(PIECE)):  # type: ignore[union-attr]
            text, at = more, 0
        return text[at : at + 1]

    for number in itertools.count(1):
        where = f"{path}, item {number}"
        if following() == ("]" if in_array else ""):
            break
        if in_array and number > 1:
            if following() != ",":
                raise InputError(f"{where} is not valid JSON: a comma or the closing bracket is missing before it.")
            at += 1
        following()
        while True:
            try:
                value, at = decoder.raw_decode(text, at)
                break
            except (ValueError, RecursionError):
                if len(text) - at > MAX_ROW or not (more := file.read(PIECE + len(text) - at)):
                    parse_json(text[at:], where)  # which says what is wrong
                text, at = text[at:] + more, 0
        yield where, value
    at += in_array
    if following():
        raise InputError(f"{path} goes on after its closing bracket.")


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all others in its column."""
    if isinstance(value, dict):
        return {key: without_nulls(x) for key, x in value.items() if x is not None}
    return [without_nulls(x) for x in value] if isinstance(value, list) else value


def dataset_rows(dataset: Any, name: object) -> Rows:
    """The rows of one of `datasets`' own objects, with media left as it is stored."""
    import datasets

    rows = (dataset if isinstance(dataset, datasets.IterableDataset) else dataset.to_iterable_dataset()).with_format()
    number = 0
    try:
        for number, row in enumerate(rows.decode(False) if rows.features else rows, 1):
            yield f"{name}, row {number}", {key: without_nulls(x) for key, x in row.items()}
    except (UnicodeDecodeError, EOFError):
        raise
    except Exception as error:  # each format's library has errors of its own
        raise InputError(
            f"{name} cannot be read{f' past row {number}' * bool(number)}: {brief(error.__cause__ or error)}"
        ) from None


def _table(path: Path, column: str | None) -> Rows:
    import datasets

    options = {} if kind_of(path) == ".parquet" else _csv_options(path, column)
    with tempfile.TemporaryDirectory() as scratch:
        # Under a plain name, which `datasets` cannot take for a pattern. Streaming keeps no copy that could go stale.
        link(path.resolve(), plain := Path(scratch, f"data{kind_of(path)}{'.gz' * (path.suffix.lower() == '.gz')}"))
        try:
            table = datasets.load_dataset(
                "csv" if options else "parquet", data_files=str(plain), streaming=True, **options
            )
        except Exception as error:
            raise InputError(f"{path} cannot be read: {brief(error.__cause__ or error)}") from None
        rows = dataset_rows(table["train"], path)
        names = [_header(x, column) for x in next(rows)[1].values()] if options else []
        for number, (where, row) in enumerate(rows, 1):
            names = names or [_header(name, column) for name in row]
            if len(set(names) - {""}) < len(names) - names.count(""):
                raise InputError(f"{path} has two columns of one name: {brief(Exception(names), 100)}.")
            if options and None in row.values():
                raise InputError(f"{path}, row {number} has fewer cells than the header has names.")
            yield f"{path}, row {number}" if options else where, dict(zip(names, row.values(), strict=True))


def _header(name: str, column: str | None) -> str:
    return column if column and name.strip().lower() == column.lower() else name.strip().lower()


def _csv_options(path: Path, column: str | None) -> dict[str, Any]:
    """The separator is the one by which the header names a column that we read. Every cell stays text."""
    with opened(path, encoding="utf-8-sig") as file:
        header = _without_nul(next((line for line in iter(lambda: file.readline(PIECE), "") if line.strip()), ""), path)
    if not header:
        raise InputError(f"{path} is empty.")
    separators = "\t" if kind_of(path) == ".tsv" else ",;\t"
    splits = {x: next(csv.reader([header], delimiter=x, skipinitialspace=True)) for x in separators}
    wanted = {column} if column else COLUMNS
    separator = max(splits, key=lambda x: (any(_header(y, column) in wanted for y in splits[x]), len(splits[x])))
    options = {"sep": separator, "header": None, "skipinitialspace": f"{separator} " in header, "engine": "python"}
    csv.field_size_limit(MAX_ROW)
    return (
        options
        | {"converters": dict.fromkeys(range(len(splits[separator])), _cell), "na_filter": False}
        | {
            "encoding": "utf-8-sig",
            "chunksize": 1000,
        }
    )


def _cell(text: str | None) -> str | None:
    return text
