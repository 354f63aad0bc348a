"""Divides a folder's files into splits, and chooses the split to read. `sources.py` calls this.

A folder is divided as `datasets` divides it: by the `configs` in its README, or else by the names of its shards, its
subfolders or its files, in that order. A shard is a file of records, or a compressed file.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub import metadata_load

from ..base_errors import InputError, summarize_error, summarize_names
from ..utils.console import note
from .compression import DAMAGE_ERRORS, compression_suffix, format_suffix, open_bytes, plain_name
from .files import DATA_SUFFIXES, RECORD_SUFFIXES
from .media import kind_of_file

FilesBySplit = dict[str, list[Path]]

# The words by which `datasets` knows each of the usual splits. If a name has several, the first here wins.
SPLIT_WORDS = {
    "test": {"test", "testing", "eval", "evaluation"},
    "validation": {"validation", "valid", "dev", "val"},
    "train": {"train", "training"},
}
NO_SPLIT = "other"
NUMBERED_SHARD = re.compile(r"(?P<split>\w+)-\d{5}-of-\d{5}.*")  # as `push_to_hub` names them
DESCRIPTION_FILE = re.compile(r"(readme|licen[cs]e|citation)(\..*)?|dataset_infos?\.json", re.IGNORECASE)
SNIFF_BYTES = 8192  # enough of a file to tell whether it is binary


def choose_split(splits: Iterable[str], name: str, wanted: str | None, held_out: bool, noun: str = "split") -> str:
    """The split to read of the data called `name`: `wanted`, or else the usual one for training or for scoring."""
    names = [str(split) for split in splits]
    candidates = [split for split in names if split == wanted] if wanted else _default_splits(names, held_out)
    if len(candidates) != 1:
        example = (candidates or names)[0]
        raise InputError(f"{name} has the {noun}s {names}. Name the one to read, as in {name}@{example}.")
    chosen = candidates[0]
    if len(names) > 1:
        others = summarize_names(split for split in names if split != chosen)
        note(f"{name}: reading the {noun} {chosen}, and not {others}.")
    return chosen


def _default_splits(names: list[str], held_out: bool) -> list[str]:
    """The splits with the best claim to be read. A test split has none for training, even if it is the only one."""
    preferred = ["test", "validation"] if held_out else ["train"]
    for usual in preferred:
        if usual in names:
            return [usual]
        variants = [name for name in names if _usual_split(name) == usual]  # such as "train_sft"
        if variants:
            return variants
    if len(names) == 1 and (held_out or _usual_split(names[0]) is None):
        return names
    return []


def _usual_split(name: str) -> str | None:
    """The split that a word in `name` stands for."""
    words = re.split(r"[-._ 0-9]+", name.lower())
    for split, split_words in SPLIT_WORDS.items():
        if split_words.intersection(words):
            return split
    return None


def split_files(folder: Path, config: str | None, wanted: str | None, held_out: bool) -> list[Path]:
    """The files of one split of a folder, in order. `config` is named in its README, or else is a subfolder."""
    declared = _declared_config(folder, config)
    subfolder = declared.get("data_dir") if declared else config
    root = folder / (subfolder or "")
    name = f"{folder}:{config}" if config else str(folder)

    if declared and declared.get("data_files"):
        splits = _declared_splits(root, declared["data_files"])
        files = splits[choose_split(splits, name, wanted, held_out)]
        if not files:
            raise InputError(f"{name} lacks the files that its README.md lists for this split.")
        return files
    splits = _splits_by_name(root)
    files = splits[choose_split(splits, name, wanted, held_out)]
    if declared is None:
        _refuse_several_configs(files, root, folder)
    return files


# What a README declares


def _declared_config(folder: Path, config: str | None) -> dict[str, Any] | None:
    """The entry of `configs` in the folder's README. None if there is none, or `config` is only a subfolder."""
    readme = folder / "README.md"
    try:
        metadata = metadata_load(readme) if readme.is_file() else None
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"The header of {readme} cannot be read: {summarize_error(error)}") from None
    entries = (metadata or {}).get("configs")
    if not isinstance(entries, list):
        return None
    configs = {str(entry.get("config_name", "default")): entry for entry in entries if isinstance(entry, dict)}
    if config in configs:
        return configs[config]
    if not configs or (config and (folder / config).is_dir()):
        return None

    defaults = [entry for name, entry in configs.items() if entry.get("default") or name == "default"]
    if config is None and (defaults or len(configs) == 1):
        return (defaults or list(configs.values()))[0]
    raise _several_configs(folder, list(configs))


def _declared_splits(root: Path, data_files: Any) -> FilesBySplit:
    """`data_files` is one pattern, a list of them, or a list of objects with a "split" and a "path" of patterns."""
    visible = _visible_files(root)
    splits: FilesBySplit = defaultdict(list)
    for entry in _as_list(data_files):
        declared = entry if isinstance(entry, dict) else {"path": entry}
        matches: set[Path] = set()
        for pattern in _as_list(declared.get("path", [])):
            try:
                matches.update(root.glob(re.sub(r"\*\*$", "**/*", str(pattern))))
            except (ValueError, NotImplementedError) as error:
                raise InputError(f"The README.md of {root} has the unusable pattern {pattern!r}: {error}.") from None
        files = [path for path in visible if path in matches and not DESCRIPTION_FILE.fullmatch(path.name)]
        splits[str(declared.get("split", "train"))] += _without_described_media(files)
    return splits


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _several_configs(folder: Path, names: list[str]) -> InputError:
    return InputError(
        f"{folder} has the configurations {summarize_names(names)}. Name one, as in {folder}:{names[0]}. "
        "To read several, give each by itself."
    )


# What names tell


class _Place(NamedTuple):
    """Where a file's path puts it."""

    split: str
    config: Path  # the folder that holds the shard, folder or file whose name gives the split


def _splits_by_name(root: Path) -> FilesBySplit:
    splits: FilesBySplit = defaultdict(list)
    for path in _data_files(root):
        place = _place_of(path.relative_to(root))
        splits[place.split if place else NO_SPLIT].append(path)
    has_train = any(_usual_split(split) == "train" for split in splits)
    if not has_train and (NO_SPLIT in splits or not splits):  # as with "data.jsonl" beside "test.jsonl"
        splits["train"] = splits.pop(NO_SPLIT, [])
    return splits


def _place_of(path: Path) -> _Place | None:
    """`path` is relative to the data's folder. None if it names no split."""
    is_shard = _is_shard(path)
    if not is_shard and format_suffix(path) != ".txt":
        return None  # "test/test_x.py" is no test split
    numbered = NUMBERED_SHARD.fullmatch(path.name)
    if numbered and (path.parent == Path("data") or _usual_split(numbered["split"])):
        return _Place(numbered["split"], path.parent)

    for depth, part in enumerate([*path.parent.parts, plain_name(path).stem]):
        # An ordinary text is named for its subject, like "blood test.txt", so all of its name must be the split's word.
        # Corpora put theirs after a dot, as in "wiki.train.txt".
        name = part if is_shard else part.rpartition(".")[2].rstrip("-_0123456789")
        split = _usual_split(name)
        if split and (is_shard or name.lower() in SPLIT_WORDS[split]):
            return _Place(split, Path(*path.parts[:depth]))
    return None


def _refuse_several_configs(files: list[Path], root: Path, folder: Path) -> None:
    """Subfolders that each have splits of their own are configurations, which may hold the same rows in other forms."""
    places = [_place_of(path.relative_to(root)) for path in files]
    configs = {(root / place.config).relative_to(folder).as_posix() for place in places if place}
    if len(configs) > 1:
        raise _several_configs(folder, sorted(configs))


# The files of a folder


def _data_files(folder: Path) -> list[Path]:
    """The files to read, in order. A folder that holds shards is a data set, whose README and licence are not data."""
    files = _without_described_media(_visible_files(folder))
    is_dataset = any(_is_shard(path) for path in files)
    skipped = set()
    for path in files:
        if (is_dataset and DESCRIPTION_FILE.fullmatch(path.name)) or _is_binary(path):
            skipped.add(path)
    if skipped:
        note(f"Skipped {summarize_names(path.name for path in skipped)} in {folder}, as binary or as about the data.")
    return [path for path in files if path not in skipped]


def _without_described_media(files: list[Path]) -> list[Path]:
    """Media that lies under a `metadata` file is read through the rows of that file."""
    described = {path.parent for path in files if plain_name(path).stem == "metadata" and _is_shard(path)}
    return [path for path in files if not (kind_of_file(path.name) and described.intersection(path.parents))]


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
    """Excel keeps a lock file, "~$NAME", beside a workbook that is open."""
    return any(part.startswith((".", "~$")) for part in relative_path.parts)


def _is_shard(path: Path) -> bool:
    if DESCRIPTION_FILE.fullmatch(path.name):
        return False
    return format_suffix(path) in RECORD_SUFFIXES or bool(compression_suffix(path))


def _is_binary(path: Path) -> bool:
    """A file with a data suffix is never skipped as binary. If it is not text, reading it gives an error."""
    if format_suffix(path) in DATA_SUFFIXES:
        return False
    try:
        with open_bytes(path) as file:
            return b"\0" in file.read(SNIFF_BYTES)
    except DAMAGE_ERRORS:
        return False  # reading it will say what is wrong
