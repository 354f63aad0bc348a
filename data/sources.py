"""From what a user names as data to its rows: files, folders, data sets on the Hub or in memory."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..base_errors import InputError, brief
from ..base_private import name_some
from ..utils.console import note
from .files import JSON, TABLES, Rows, dataset_rows, kind_of, opened, rows_of

SPLITS = {"train": "train|training", "validation": "validation|valid|dev|val", "test": "test|testing|eval|evaluation"}
ABOUT = re.compile(r"(readme|licen[cs]e|citation)(\..*)?|dataset_infos?\.json", re.IGNORECASE)
NAMED = re.compile(r"(?P<name>.+?)(:(?P<config>[^:@/\\]+))?(@(?P<split>[\w.-]+))?")


def sources_of(data: Any, column: str | None, held_out: bool) -> Iterator[tuple[Path, Rows]]:
    """Each run of rows, with the folder in which its media lie. Of several splits, `held_out` prefers the test."""
    if isinstance(data, str | os.PathLike):
        yield from _named(os.fspath(data), column, held_out)
    elif isinstance(data, list | tuple) and any(isinstance(x, dict) for x in data):
        yield Path(), ((f"The data, row {number}", row) for number, row in enumerate(data, 1))
    elif isinstance(data, list | tuple):
        for one in data:
            yield from sources_of(one, column, held_out)
    elif type(data).__module__.startswith("datasets."):
        yield Path(), dataset_rows(_split(data, "The data", None, held_out), "The data")
    else:
        raise InputError(f"Data is a path, a Hub id, a `Dataset` or a list of rows, not a {type(data).__name__}.")


def _split(splits: Any, name: object, asked: str | None, held_out: bool) -> Any:
    if not isinstance(splits, Mapping):
        splits = {"train": splits}
    usual = list(splits) if len(splits) == 1 else ["test", "validation"] if held_out else ["train"]
    if not (found := [x for x in ([asked] if asked else usual) if x in splits]):
        raise InputError(f"{name} has the splits {list(splits)}. Name one, as in {name}@{next(iter(splits))}.")
    if len(splits) > 1:
        note(f"{name}: reading the split {found[0]}, and not {name_some(map(str, splits.keys() - found[:1]))}.")
    return splits[found[0]]


def _named(given: str, column: str | None, held_out: bool) -> Iterator[tuple[Path, Rows]]:
    parsed = None if os.path.lexists(Path(given).expanduser()) else NAMED.fullmatch(given)
    name, config, split = parsed.group("name", "config", "split") if parsed else (given, None, None)
    path = Path(name).expanduser()
    if path.is_file() and not (config or split):
        yield path.parent, rows_of(path, column)
    elif path.is_dir() and any((path / x).exists() for x in ("dataset_dict.json", "state.json")) and not config:
        yield path, dataset_rows(_split(_loaded("load_from_disk", name, str(path)), name, split, held_out), name)
    elif path.is_dir():
        for file in _split(_files_by_split(path / (config or "")), name, split, held_out):
            yield file.parent, rows_of(file, column)
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not (
        path.parent.exists() or kind_of(path) in (".txt", *JSON, *TABLES)
    ):
        splits = _loaded("load_dataset", name, name, config, streaming=True)
        yield Path(), dataset_rows(_split(splits, name, split, held_out), name)
    else:
        raise InputError(f"{given} is not a file." if os.path.lexists(given) else f"{given} does not exist.")


def _loaded(function: str, name: str, *args: Any, **options: Any) -> Any:
    import datasets

    try:
        return getattr(datasets, function)(*args, **options)
    except Exception as error:
        raise InputError(f"{name} cannot be read as a data set: {brief(error)}") from None


def _is_binary(path: Path) -> bool:
    if kind_of(path) in (".txt", *JSON, *TABLES):
        return False
    with opened(path, "rb") as file:
        return b"\0" in file.read(8192)


def _files_by_split(folder: Path) -> dict[str, list[Path]]:
    """A folder that holds tables or shards is a data set, whose description is no part of it."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    paths = sorted(folder.rglob("*"), key=lambda path: path.parts)
    files = [x for x in paths if not x.is_dir() and not any(y.startswith(".") for y in x.relative_to(folder).parts)]
    if linked := [x for x in paths if x.is_symlink() and not x.is_file() and not x.name.startswith(".")]:
        note(f"Skipped {len(linked)} links to folders or to nothing in {folder}, such as {linked[0].name}.")
    files = [path for path in files if path.is_file()]
    shards = [x for x in files if (kind_of(x) in (*JSON, *TABLES) or x.suffix == ".gz") and not ABOUT.fullmatch(x.name)]
    skipped = {x for x in files if (shards and ABOUT.fullmatch(x.name)) or _is_binary(x)}
    if skipped:
        note(f"Skipped {name_some(x.name for x in skipped)} in {folder}, as binary or as about the data.")
    files, splits = [path for path in files if path not in skipped], defaultdict(list)
    for path in files:
        words = re.split(r"[-._ 0-9/]+", path.relative_to(folder).as_posix().lower())
        named = (split for split, names in SPLITS.items() if set(names.split("|")) & set(words))
        splits[next(named, "other") if path in shards or kind_of(path) == ".txt" else "other"].append(path)
    return splits if len(splits.keys() - {"other"}) > 1 else {next(iter(splits.keys() - {"other"}), "train"): files}
