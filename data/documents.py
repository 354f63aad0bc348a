"""All the documents of some data, for every command that takes `--data`. A document is a text or a conversation.

The data is read and checked once, and kept in a temporary file, so that memory stays flat. It is then read back a
window at a time. A window is a group of documents that fits in memory.
"""

import hashlib
import json
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ..base_errors import InputError, summarize_names
from ..utils.console import format_bytes, note
from .files import PIECE_CHARACTERS, Record
from .forms import Document, RecordReader
from .sources import find_sources

SMALL_DATA_BYTES = 2**23  # data up to this size is one window
WINDOW_BYTES = 2**21  # the size of a window of larger data
MAX_UNREAD_COLUMNS = 99  # no more names are collected, in case each record has columns of its own


@dataclass
class _Tally:
    """What the note to the user says besides the number of documents."""

    sources: int = 0
    blank_records: int = 0
    unread_columns: set[str] = field(default_factory=set)


class Documents:
    """Reads `data`, and tells the user what it read and what it skipped.

    Args:
        data: A path or Hub id, an object from `datasets`, a list of dicts, or a list of any of these.
        column: The column to read, if it is not one of the usual ones.
        held_out: Whether the data is for scoring, and so is read from its test split if it has one.

    Attributes:
        name: What to call the data in messages.
        count: The number of documents. The pieces of a long text count as one.
        has_media: Whether any document holds pictures, video or sound.
        digest: A hash of the documents, which the names and formats of their files do not change. An unfinished
            training run knows its data by this, so it must stay the same from release to release.
    """

    def __init__(self, data: object, column: str | None = None, *, held_out: bool = False) -> None:
        self.name = _display_name(data)
        self.count = 0
        self.has_media = False
        # The file has an entry for each document or piece of one: its JSON, a NUL byte, and where it came from.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])  # entry i lies between offsets i and i + 1
        self._hash = hashlib.sha256()

        tally = _Tally()
        for source in find_sources(data, column, held_out):
            tally.sources += 1
            for record in source.records:
                document = _read_record(record, column, source.media_folder, tally)
                if document is None:
                    tally.blank_records += 1
                else:
                    self._add(document, record.where)
        if not self.count:
            raise InputError(f"{self.name} holds no text.")
        self.digest = self._hash.hexdigest()
        note(self._summary(tally))

    def __iter__(self) -> Iterator[Document]:
        return map(self._read_entry, range(len(self._offsets) - 1))

    def windows(self, shuffled: bool = False) -> list[np.ndarray]:
        """Divide the data into windows, each an array of indices for `read`. Small data is one, and is not shuffled."""
        sizes = np.diff(self._offsets)
        order = np.arange(len(sizes))
        if self._total_bytes <= SMALL_DATA_BYTES:
            return [order]
        if shuffled:
            order = np.random.default_rng(0).permutation(len(sizes))
        bytes_before = sizes[order].cumsum() - sizes[order]
        window_numbers = bytes_before // WINDOW_BYTES
        window_starts = np.flatnonzero(np.diff(window_numbers)) + 1
        return np.split(order, window_starts)

    def read(self, window: np.ndarray) -> list[Document]:
        """The documents of one window, in the order of their files."""
        return [self._read_entry(index) for index in np.sort(window)]

    def share(self, window: np.ndarray) -> float:
        """The fraction of the data's bytes that one window holds."""
        return sum(self._entry_bytes(index) for index in window) / self._total_bytes

    def sample(self) -> list[Document]:
        """One window of documents from all over the data. If the data is small, that is all of it."""
        return self.read(self.windows(shuffled=True)[0])

    @property
    def _total_bytes(self) -> int:
        return self._offsets[-1]

    def _entry_bytes(self, index: int) -> int:
        return self._offsets[index + 1] - self._offsets[index]

    def _add(self, document: Document, where: str) -> None:
        # Only a conversation can fail later, in a chat template, so only its place is worth keeping.
        place = where.encode(errors="replace") if document.messages else b""
        document.number = self.count
        for piece in _split_long_text(document):
            serialized = _serialize(piece, where)
            self._hash.update(serialized)
            written = self._file.write(serialized + b"\0" + place)
            self._offsets.append(self._total_bytes + written)
        if not document.unfinished:
            self.count += 1
        if document.has_media:
            self.has_media = True

    def _read_entry(self, index: int) -> Document:
        self._file.seek(self._offsets[index])
        serialized, _, place = self._file.read(self._entry_bytes(index)).partition(b"\0")
        return Document(**json.loads(serialized), where=place.decode())

    def _summary(self, tally: _Tally) -> str:
        origin = f"{tally.sources:,} files of {self.name}" if tally.sources > 1 else self.name
        sentences = [f"Read {self.count:,} documents ({format_bytes(self._total_bytes)}) from {origin}."]
        if tally.blank_records:
            sentences.append(f"Skipped {tally.blank_records:,} blank.")
        if tally.unread_columns:
            sentences.append(f"Columns not read: {summarize_names(tally.unread_columns)}.")
        return " ".join(sentences)


def _read_record(record: Record, column: str | None, media_folder: Path, tally: _Tally) -> Document | None:
    """The record's document, or None if it is blank. Columns that hold something and were not read go in `tally`."""
    if isinstance(record.value, Document):  # a piece of a text file
        if column is not None:
            raise InputError(f"{record.where} is plain text, and has no column {column!r}.")
        return record.value if record.value.text.strip() else None

    reader = RecordReader(record.value, record.where, media_folder)
    document = reader.read(column)
    if len(tally.unread_columns) < MAX_UNREAD_COLUMNS:
        tally.unread_columns.update(str(name) for name, cell in reader.unread.items() if cell != "")
    return document


def _split_long_text(document: Document) -> Iterator[Document]:
    """Cut a text into pieces no longer than those of a text file. A text with a prompt stays whole."""
    max_length = 2 * PIECE_CHARACTERS
    if len(document.text) <= max_length or document.prompt:
        yield document
        return
    for start in range(0, len(document.text), max_length):
        end = start + max_length
        yield replace(document, text=document.text[start:end], unfinished=end < len(document.text))


def _serialize(document: Document, where: str) -> bytes:
    """The document as JSON, without its empty fields and its place. The digest is the hash of exactly these bytes."""
    fields = {name: value for name, value in vars(document).items() if value and name != "where"}
    try:
        return json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError(f"{where} holds half of a surrogate pair, which is not a character.") from None
    except TypeError as error:
        raise InputError(f"{where} holds something that a chat template cannot take: {error}.") from None


def _display_name(data: object) -> str:
    if isinstance(data, str | os.PathLike):
        return str(data)
    if isinstance(data, list | tuple) and data and not any(isinstance(item, dict) for item in data):
        return ", ".join(_display_name(item) for item in data)
    return "the data"
