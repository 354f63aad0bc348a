"""Finds the records in whatever a user names as data: files, folders, and data sets on the Hub or in memory.

A record is a line of JSON, a row of a table, or a piece of a text file. `Documents` calls `find_sources`. Where data
has splits, one is read: "train", or for `held_out` data, which is to be scored, "test" or else "validation".
"""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..base_errors import InputError, summarize_error
from .compression import format_suffix
from .files import DATA_SUFFIXES, EXCEL_SUFFIX, Record, read_dataset, read_file
from .forms import Document
from .splits import choose_split, split_files
from .tables import sheet_names

SAVE_TO_DISK_FILES = ("dataset_dict.json", "state.json")
DATA_NAME = re.compile(r"(?P<name>.+?)(:(?P<config>[^:@/\\\[]+))?(@(?P<split>[\w. -]+)(\[(?P<rows>[^\]]*)\])?)?")
ROW_RANGE = re.compile(r"(?P<start>-?\d[\d_]*%?)?:(?P<stop>-?\d[\d_]*%?)?")
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


class RecordSource(NamedTuple):
    """One file, data set or list of records."""

    media_folder: Path  # paths of media in the records are relative to this
    records: Iterator[Record]
    share: float = 1.0  # of its folder's bytes, if it is one file of several


class DataName(NamedTuple):
    """The parts of NAME:CONFIG@SPLIT[ROWS]."""

    name: str
    config: str | None = None
    split: str | None = None
    rows: str | None = None


class _Split(NamedTuple):
    """The split that was chosen."""

    open: Callable[[], list[RecordSource]]  # each call starts again at the first record
    row_count: int | None = None  # if that is known without reading


def find_sources(data: object, column: str | None, held_out: bool) -> Iterator[RecordSource]:
    """The sources in `data`: a path or Hub id, an object from `datasets`, a list of dicts, or a list of these."""
    if isinstance(data, str | os.PathLike):
        wanted = _parse_name(os.fspath(data))
        split = _find_split(wanted, column, held_out)
        yield from split.open() if wanted.rows is None else _slice_rows(split, wanted.rows)
    elif isinstance(data, list | tuple) and any(isinstance(item, dict) for item in data):
        records = (Record(f"The data, row {number}", row) for number, row in enumerate(data, 1))
        yield RecordSource(Path(), records)
    elif isinstance(data, list | tuple):
        for item in data:
            yield from find_sources(item, column, held_out)
    elif type(data).__module__.startswith("datasets."):  # `isinstance` would need that slow import
        yield from _dataset_split(data, Path(), DataName("The data"), held_out).open()
    else:
        raise InputError(f"Data is a path, a Hub id, a `Dataset` or a list of rows, not a {type(data).__name__}.")


def _parse_name(given: str) -> DataName:
    """A path that exists is taken whole, even if it holds a ":" or an "@"."""
    match = DATA_NAME.fullmatch(given)
    if match is None or os.path.lexists(Path(given).expanduser()):
        return DataName(given)
    return DataName(**match.groupdict())


def _find_split(wanted: DataName, column: str | None, held_out: bool) -> _Split:
    path = Path(wanted.name).expanduser()
    if path.is_file() and not wanted.config:
        return _file_split(path, wanted, column, held_out)
    if path.is_dir() and _is_saved_dataset(path) and not wanted.config:
        import datasets

        dataset = _load(wanted.name, lambda: datasets.load_from_disk(str(path)))
        return _dataset_split(dataset, path, wanted, held_out)
    if path.is_dir():
        files = split_files(path, wanted.config, wanted.split, held_out)
        return _Split(partial(_open_files, files, column))
    if _is_hub_id(wanted.name):
        import datasets

        dataset = _load(wanted.name, lambda: datasets.load_dataset(wanted.name, wanted.config, streaming=True))
        return _dataset_split(dataset, Path(), wanted, held_out)
    if path.is_file():
        raise InputError(f"{wanted.name} is one file, and has no configuration {wanted.config!r}.")
    if os.path.lexists(path):
        raise InputError(f"{wanted.name} is not a file.")
    raise InputError(f"{wanted.name} does not exist.")


def _file_split(path: Path, wanted: DataName, column: str | None, held_out: bool) -> _Split:
    """A file that the user names is read whatever it is called. It is the split "train", as in `datasets`."""
    sheets = sheet_names(path, column) if format_suffix(path) == EXCEL_SUFFIX else []
    sheet = sheets[0] if sheets else None
    if len(sheets) > 1 or wanted.split in sheets:
        sheet = choose_split(sheets, wanted.name, wanted.split, held_out, noun="sheet")
    else:
        choose_split(["train"], wanted.name, wanted.split, held_out)  # this refuses any other split
    return _Split(lambda: [RecordSource(path.parent, read_file(path, column, sheet))])


def _open_files(files: list[Path], column: str | None) -> list[RecordSource]:
    total_bytes = max(1, sum(file.stat().st_size for file in files))
    return [RecordSource(file.parent, read_file(file, column), file.stat().st_size / total_bytes) for file in files]


def _dataset_split(dataset: Any, media_folder: Path, wanted: DataName, held_out: bool) -> _Split:
    """One split of an object from `datasets`. One that has no splits counts as "train"."""
    splits = dataset if isinstance(dataset, Mapping) else {"train": dataset}
    name = choose_split(splits, wanted.name, wanted.split, held_out)
    rows = splits[name]
    row_count = None
    if isinstance(rows, Sized):
        row_count = len(rows)
    elif name in (rows.info.splits or {}):
        row_count = rows.info.splits[name].num_examples or None
    return _Split(lambda: [RecordSource(media_folder, read_dataset(rows, wanted.name))], row_count)


def _is_saved_dataset(folder: Path) -> bool:
    return any((folder / filename).exists() for filename in SAVE_TO_DISK_FILES)


def _is_hub_id(name: str) -> bool:
    """A name such as "data/train" is a mistyped path instead if its folder exists, or it has a data file's suffix."""
    path = Path(name)
    return HUB_ID.fullmatch(name) is not None and not path.parent.exists() and format_suffix(path) not in DATA_SUFFIXES


def _load(name: str, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except Exception as error:  # `datasets` passes on the errors of many libraries
        raise InputError(f"{name} cannot be read as a data set: {summarize_error(error)}") from None


# Slices


def _slice_rows(split: _Split, rows: str) -> Iterator[RecordSource]:
    """Only these rows of a split, counted across its files. Nothing after the last of them is read."""
    start, stop = _row_bounds(split, rows)
    position = 0

    def select(records: Iterator[Record]) -> Iterator[Record]:
        nonlocal position
        for record in records:
            if position >= start:
                yield record
            if _ends_row(record):
                position += 1
            if position >= stop:
                return

    for source in split.open():
        if position < stop and start < stop:
            yield RecordSource(source.media_folder, select(source.records))


def _row_bounds(split: _Split, rows: str) -> tuple[int, int]:
    """The first row of a slice such as ":1000", "-100:" or "10%:20%", and the one after its last."""
    match = ROW_RANGE.fullmatch(rows.replace(" ", ""))
    if match is None:
        raise InputError(f"[{rows}] is no slice of rows. Write it like [:1000], [100:200], [-100:] or [:10%].")
    row_count = sys.maxsize
    if "%" in rows or "-" in rows:
        row_count = split.row_count or _count_rows(split)

    def row_number(bound: str | None) -> int | None:
        if bound is None:
            return None
        number = int(bound.removesuffix("%").replace("_", ""))
        return round(number * row_count / 100) if bound.endswith("%") else number

    start, stop, _ = slice(row_number(match["start"]), row_number(match["stop"])).indices(row_count)
    return start, stop


def _count_rows(split: _Split) -> int:
    return sum(_ends_row(record) for source in split.open() for record in source.records)


def _ends_row(record: Record) -> bool:
    """A text file is one row, however many pieces it comes in."""
    return not (isinstance(record.value, Document) and record.value.unfinished)
