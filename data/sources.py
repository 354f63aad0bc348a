"""Finds the records in whatever a user names as data: files, folders, and data sets on the Hub or in memory.

A record is a line of JSON, a row of a table, or a piece of a text file. `Documents` calls `find_sources`. Where data
has splits, one is chosen here: "train", or for `held_out` data, which is to be scored, "test" or else "validation".
"""

import gzip
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..base_errors import InputError, summarize_error, summarize_names
from ..utils.console import note
from .files import RECORD_SUFFIXES, Record, format_suffix, is_gzipped, read_dataset, read_file

Split = TypeVar("Split")

# The words in a file's path that put it in each split.
SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
NO_SPLIT = "other"
DATA_SUFFIXES = (".txt", *RECORD_SUFFIXES)
DESCRIPTION_FILE = re.compile(r"(readme|licen[cs]e|citation)(\..*)?|dataset_infos?\.json", re.IGNORECASE)
SAVE_TO_DISK_FILES = ("dataset_dict.json", "state.json")
NAME_CONFIG_SPLIT = re.compile(r"(?P<name>.+?)(:(?P<config>[^:@/\\]+))?(@(?P<split>[\w.-]+))?")
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
SNIFF_BYTES = 8192  # enough of a file to tell whether it is binary


class RecordSource(NamedTuple):
    """One file, data set or list of records."""

    media_folder: Path  # paths of media in the records are relative to this
    records: Iterator[Record]
    share: float = 1.0  # of its folder's bytes, if it is one file of several


class DataName(NamedTuple):
    """The parts of NAME:CONFIG@SPLIT."""

    name: str
    config: str | None = None
    split: str | None = None


def find_sources(data: object, column: str | None, held_out: bool) -> Iterator[RecordSource]:
    """The sources in `data`: a path or Hub id, an object from `datasets`, a list of dicts, or a list of these."""
    if isinstance(data, str | os.PathLike):
        yield from _sources_by_name(os.fspath(data), column, held_out)
    elif isinstance(data, list | tuple) and any(isinstance(item, dict) for item in data):
        records = (Record(f"The data, row {number}", row) for number, row in enumerate(data, 1))
        yield RecordSource(Path(), records)
    elif isinstance(data, list | tuple):
        for item in data:
            yield from find_sources(item, column, held_out)
    elif type(data).__module__.startswith("datasets."):  # `isinstance` would need that slow import
        yield RecordSource(Path(), _read_split(data, DataName("The data"), held_out))
    else:
        raise InputError(f"Data is a path, a Hub id, a `Dataset` or a list of rows, not a {type(data).__name__}.")


def _sources_by_name(given: str, column: str | None, held_out: bool) -> Iterator[RecordSource]:
    wanted = _parse_name(given)
    path = Path(wanted.name).expanduser()
    if path.is_file() and not (wanted.config or wanted.split):
        yield RecordSource(path.parent, read_file(path, column))
    elif path.is_dir() and _is_saved_dataset(path) and not wanted.config:
        import datasets

        dataset = _load(wanted.name, lambda: datasets.load_from_disk(str(path)))
        yield RecordSource(path, _read_split(dataset, wanted, held_out))
    elif path.is_dir():
        splits = _files_by_split(path / (wanted.config or ""))
        files = _choose_split(splits, wanted, held_out)
        total_bytes = sum(file.stat().st_size for file in files)
        for file in files:
            yield RecordSource(file.parent, read_file(file, column), file.stat().st_size / max(total_bytes, 1))
    elif _is_hub_id(wanted.name):
        import datasets

        dataset = _load(wanted.name, lambda: datasets.load_dataset(wanted.name, wanted.config, streaming=True))
        yield RecordSource(Path(), _read_split(dataset, wanted, held_out))
    elif os.path.lexists(given):
        raise InputError(f"{given} is not a file.")
    else:
        raise InputError(f"{given} does not exist.")


def _parse_name(given: str) -> DataName:
    """A path that exists is taken whole, even if it holds a ":" or an "@"."""
    match = NAME_CONFIG_SPLIT.fullmatch(given)
    if match is None or os.path.lexists(Path(given).expanduser()):
        return DataName(given)
    return DataName(match["name"], match["config"], match["split"])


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


def _read_split(dataset: Any, wanted: DataName, held_out: bool) -> Iterator[Record]:
    """The records of one split of an object from `datasets`. One that has no splits counts as "train"."""
    splits = dataset if isinstance(dataset, Mapping) else {"train": dataset}
    return read_dataset(_choose_split(splits, wanted, held_out), wanted.name)


def _choose_split(splits: Mapping[str, Split], wanted: DataName, held_out: bool) -> Split:
    if wanted.split:
        preferred = [wanted.split]
    elif len(splits) == 1:
        preferred = list(splits)
    elif held_out:
        preferred = ["test", "validation"]
    else:
        preferred = ["train"]

    present = [split for split in preferred if split in splits]
    if not present:
        names = list(splits)
        raise InputError(f"{wanted.name} has the splits {names}. Name one, as in {wanted.name}@{names[0]}.")
    chosen = present[0]
    if len(splits) > 1:
        others = summarize_names(str(split) for split in splits if split != chosen)
        note(f"{wanted.name}: reading the split {chosen}, and not {others}.")
    return splits[chosen]


def _files_by_split(folder: Path) -> dict[str, list[Path]]:
    """The data files in a folder. They are divided only if their paths name at least two splits."""
    files = _data_files(folder)
    splits = defaultdict(list)
    for path in files:
        splits[_split_of(path.relative_to(folder))].append(path)
    named_splits = [split for split in splits if split != NO_SPLIT]
    if len(named_splits) > 1:
        return splits
    return {named_splits[0] if named_splits else "train": files}


def _split_of(relative_path: Path) -> str:
    """The split that a file's path names. Only shards and `.txt` files count: "test_x.py" is no test split."""
    if _is_shard(relative_path) or format_suffix(relative_path) == ".txt":
        words = re.split(r"[-._ 0-9/]+", relative_path.as_posix().lower())
        for split, split_words in SPLIT_WORDS.items():
            if split_words.intersection(words):
                return split
    return NO_SPLIT


def _data_files(folder: Path) -> list[Path]:
    """The files to read, in order. A folder that holds shards is a data set, whose README and licence are not data."""
    files = _visible_files(folder)
    is_dataset = any(_is_shard(path) for path in files)
    skipped = set()
    for path in files:
        if (is_dataset and DESCRIPTION_FILE.fullmatch(path.name)) or _is_binary(path):
            skipped.add(path)
    if skipped:
        note(f"Skipped {summarize_names(path.name for path in skipped)} in {folder}, as binary or as about the data.")
    return [path for path in files if path not in skipped]


def _visible_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    paths = sorted(folder.rglob("*"), key=lambda path: path.parts)
    links = [path for path in paths if path.is_symlink() and not path.name.startswith(".")]
    unfollowed = [path for path in links if not path.is_file()]
    if unfollowed:
        note(f"Skipped {len(unfollowed)} links to folders or to nothing in {folder}, such as {unfollowed[0].name}.")
    return [path for path in paths if path.is_file() and not _is_hidden(path.relative_to(folder))]


def _is_hidden(relative_path: Path) -> bool:
    return any(part.startswith(".") for part in relative_path.parts)


def _is_shard(path: Path) -> bool:
    """Whether it looks like a part of a data set: JSON, a table, or anything gzipped."""
    if DESCRIPTION_FILE.fullmatch(path.name):
        return False
    return format_suffix(path) in RECORD_SUFFIXES or path.suffix == ".gz"


def _is_binary(path: Path) -> bool:
    """A file with a data suffix is never skipped as binary. If it is not text, reading it gives an error."""
    if format_suffix(path) in DATA_SUFFIXES:
        return False
    with gzip.open(path, "rb") if is_gzipped(path) else path.open("rb") as file:
        return b"\0" in file.read(SNIFF_BYTES)
