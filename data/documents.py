"""Reads a file or folder of data as a list of documents: texts, or conversations."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..base_errors import InputError, brief
from ..utils.console import note, size
from ..utils.files import PathLike, parse_json, read_text

Document = str | list[dict[str, Any]]

MAX_BYTES = 2_000_000_000  # documents are held in memory
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_READERS = {".parquet": "from_parquet", ".csv": "from_csv"}


def read_documents(data: PathLike) -> list[Document]:
    """Every document that is not blank. A folder's files are read in the order of their paths."""
    path = Path(data).expanduser()
    files = list(_files_in(path)) if path.is_dir() else [path]
    if (total := sum(file.stat().st_size for file in files if file.exists())) > MAX_BYTES:
        raise InputError(f"{data} is {size(total)}, and the limit is {size(MAX_BYTES)}.")
    documents = [document for file in files for document in _read_file(file) if as_text(document).strip()]
    if not documents:
        raise InputError(f"{data} holds no text.")
    return documents


def as_text(document: Document) -> str:
    """The words of a document, without any chat markup."""
    if isinstance(document, str):
        return document
    contents = (message["content"] for message in document)
    return "\n\n".join(x if isinstance(x, str) else "".join(part.get("text", "") for part in x) for x in contents)


def has_media(document: Document) -> bool:
    """Whether a document holds pictures, video or sound. Contents without any are plain strings."""
    return not isinstance(document, str) and any(not isinstance(message["content"], str) for message in document)


def _files_in(folder: Path) -> Iterator[Path]:
    skipped = []
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(folder).parts):
            with path.open("rb") as file:
                binary = b"\0" in file.read(8192)
            if binary and path.suffix.lower() not in (".txt", *JSON_SUFFIXES, *TABLE_READERS):
                skipped.append(path)
            else:
                yield path
    if skipped:
        note(f"Skipped {len(skipped)} binary files in {folder}, such as {skipped[0].name}.")


def _read_file(path: Path) -> Iterable[Document]:
    suffix = path.suffix.lower()
    if suffix in TABLE_READERS and path.is_file():
        return (_document(row, f"{path}, row {n}", path.parent) for n, row in enumerate(_read_table(path), 1))
    text = read_text(path, MAX_BYTES)
    if suffix not in JSON_SUFFIXES:
        return [text.strip("\n")]
    if text.lstrip().startswith("["):
        return (_document(row, f"{path}, item {n}", path.parent) for n, row in enumerate(parse_json(text, path), 1))
    lines = ((f"{path}, line {n}", line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
    return (_document(parse_json(line, where), where, path.parent) for where, line in lines)


def _read_table(path: Path) -> Iterable[dict[str, Any]]:
    try:
        import datasets
        import pandas
    except ImportError:
        raise InputError(f"Reading {path} needs the `data` extra, or `pip install datasets`.") from None
    csv, options = path.suffix.lower() == ".csv", {}
    try:
        if csv:  # cells stay text: left to guess, the reader makes "007" a number and "NA" a gap
            options = {"converters": dict.fromkeys(pandas.read_csv(path, nrows=0), str), "na_filter": False}
        table = getattr(datasets.Dataset, TABLE_READERS[path.suffix.lower()])(str(path), **options)
        return table.rename_columns({name: name.rstrip().lower() for name in table.column_names})
    except Exception as error:
        hint = " A CSV file needs commas between its columns, and their names in its first row." * csv
        raise InputError(f"{path} cannot be read: {brief(error.__cause__ or error).rstrip('.')}.{hint}") from None


def _document(row: Any, where: str, folder: Path) -> Document:
    if not isinstance(row, dict):
        raise InputError(f'{where} should be an object with "text" or "messages".')
    text, messages = row.get("text"), row.get("messages")
    if text is not None and messages is not None:
        raise InputError(f'{where} has both "text" and "messages". Keep the one to learn from.')
    if text is None and messages is None:
        raise InputError(f'{where} needs "text" or "messages", and has {brief(Exception(list(row)), 100)}.')
    if messages is None:
        return _string(text, f'{where}: "text"')
    if not isinstance(messages, list) or not all(isinstance(m, dict) and "role" in m for m in messages):
        raise InputError(f'{where}: "messages" should be a list of objects with "role" and "content".')
    messages = [m | {"content": _content(m.get("content"), where, folder)} for m in messages]
    roles = [_string(m["role"], f'{where}: "role"') for m in messages]
    if "assistant" not in roles[1:]:
        raise InputError(f'{where} has no "assistant" reply to learn from. Its roles are {roles[:5]}.')
    return messages


def _content(content: Any, where: str, folder: Path) -> str | list[dict[str, str]]:
    if not isinstance(content, list):
        return _string(content, f'{where}: "content"')
    parts = [_part(part, where, folder) for part in content]
    return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _part(part: Any, where: str, folder: Path) -> dict[str, str]:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text":
        return {"type": kind, "text": _string(part.get("text"), f'{where}: "text"')}
    if kind not in ("image", "video", "audio"):
        raise InputError(f'{where}: each part of "content" needs the "type" text, image, video or audio.')
    path = _string(part.get("path") or part.get(kind) or part.get("url"), f'{where}: the "path" of the {kind}')
    return {"type": kind, "path": path if path.startswith("data:") or "://" in path else str(folder / path)}


def _string(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{what} should be a string, not {type(value).__name__}.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{what} holds half of a surrogate pair, which is not a character.") from None
    return value.replace("\r\n", "\n")
