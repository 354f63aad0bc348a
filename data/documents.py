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
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, islice

import numpy as np

from ..base_errors import InputError, summarize_names
from ..utils.console import format_bytes, note
from .cells import Cells
from .files import PIECE_CHARACTERS, Record
from .forms import FORMS, Document, RecordReader, Skip
from .questions import Question, find_answer_styles, holds_question
from .sources import RecordSource, find_sources

SMALL_DATA_BYTES = 2**23  # data up to this size is one window
WINDOW_BYTES = 2**21  # the size of a window of larger data
MAX_UNREAD_COLUMNS = 99  # no more names are collected, in case each record has columns of its own
ANSWER_STYLE_RECORDS = 1000  # so many of a file's first records show how it names the right choice
CHARACTERS_PER_TOKEN = 8  # about twice what tokenizers reach, so that reading for `max_tokens` leaves some to spare
MIN_PARTIAL_BYTES = 2**25  # however few tokens are needed, so much is read, to be shuffled


@dataclass
class _Tally:
    """What the note to the user says besides the number of documents."""

    sources: int = 0
    skipped: Counter[Skip] = field(default_factory=Counter)
    unread_columns: set[str] = field(default_factory=set)


class Documents:
    """Reads `data`, and tells the user what it read and what it skipped.

    Args:
        data: A path or Hub id, an object from `datasets`, a list of dicts, or a list of any of these.
        column: The column to read, if it is not one of the usual ones.
        held_out: Whether the data is for scoring, and so is read from its test split if it has one.
        max_tokens: How many tokens will be used, if not all. Large data is then read only that far, with some to spare.
            Each data set is read from its start. Each file of a folder gives a part, in proportion to its size.
        reader: What makes a document of each record.

    Attributes:
        name: What to call the data in messages.
        count: The number of documents. The pieces of a long text count as one.
        has_media: Whether any document holds pictures, video or sound.
        is_partial: Whether reading stopped early, because of `max_tokens`.
    """

    def __init__(
        self,
        data: object,
        column: str | None = None,
        *,
        held_out: bool = False,
        max_tokens: int | None = None,
        reader: type[RecordReader] = RecordReader,
    ) -> None:
        self.name = _display_name(data)
        self.is_partial = False
        self._start_empty()
        tally = _Tally()
        for source in find_sources(data, column, held_out):
            tally.sources += 1
            self._add_source(source, _read_documents(source, column, reader, tally), max_tokens)
        if not self.count:
            raise InputError(" ".join([f"{self.name} holds no text.", *_describe_skipped(tally)]))
        note(self._summary(tally))

    @classmethod
    def of(cls, documents: Iterable[Document], name: str) -> "Documents":
        """Documents that are read or made already. They are numbered anew, and there may be none."""
        gathered = cls.__new__(cls)
        gathered.name = name
        gathered.is_partial = False
        gathered._start_empty()
        for document in documents:
            gathered._add(replace(document))
        return gathered

    @property
    def digest(self) -> str:
        """A hash of the documents, which the names and formats of their files do not change.

        An unfinished training run knows its data by this, so it must stay the same from release to release.
        """
        return self._hash.hexdigest()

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

    def overlap(self, other: "Documents") -> set[int]:
        """The numbers of the documents that are also in `other`. For a long text, one piece in common is enough."""
        is_shared = np.isin(self._fingerprints, other._fingerprints)
        return {self._read_entry(int(index)).number for index in np.flatnonzero(is_shared)}

    def without(self, numbers: Collection[int]) -> "Documents":
        """A copy without the documents of these numbers. The rest are numbered anew, and there may be none."""
        rest = Documents.of((document for document in self if document.number not in numbers), self.name)
        rest.is_partial = self.is_partial
        return rest

    @property
    def _total_bytes(self) -> int:
        return self._offsets[-1]

    def _entry_bytes(self, index: int) -> int:
        return self._offsets[index + 1] - self._offsets[index]

    def _start_empty(self) -> None:
        self.count = 0
        self.has_media = False
        # The file has an entry for each document or piece of one: its JSON, a NUL byte, and where it came from.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])  # entry i lies between offsets i and i + 1
        self._fingerprints = array("Q")  # of each entry
        self._hash = hashlib.sha256()

    def _add_source(self, source: RecordSource, documents: Iterator[Document], max_tokens: int | None) -> None:
        characters = 0
        stored_bytes = 0
        for document in documents:
            if max_tokens is not None:
                has_tokens = characters >= source.share * max_tokens * CHARACTERS_PER_TOKEN
                if characters and has_tokens and stored_bytes >= source.share * MIN_PARTIAL_BYTES:
                    self._add(replace(document, unfinished=False))  # a text file ends with this piece
                    self.is_partial = True
                    return
                characters += len(document.plain_text)
            stored_bytes += self._add(document)

    def _add(self, document: Document) -> int:
        """Store a document, and return the size of its JSON."""
        # Only a conversation can fail later, in a chat template, so only its place is worth keeping.
        place = document.where.encode(errors="replace") if document.messages else b""
        document.number = self.count
        size = 0
        for piece in _split_long_text(document):
            serialized = _serialize(piece)
            size += len(serialized)
            self._hash.update(serialized)
            self._fingerprints.append(_fingerprint(piece))
            written = self._file.write(serialized + b"\0" + place)
            self._offsets.append(self._total_bytes + written)
        if not document.unfinished:
            self.count += 1
        if document.has_media:
            self.has_media = True
        return size

    def _read_entry(self, index: int) -> Document:
        self._file.seek(self._offsets[index])
        serialized, _, place = self._file.read(self._entry_bytes(index)).partition(b"\0")
        fields = json.loads(serialized)
        if "question" in fields:
            fields["question"] = Question(**fields["question"])
        return Document(**fields, where=place.decode())

    def _summary(self, tally: _Tally) -> str:
        origin = f"{tally.sources:,} files of {self.name}" if tally.sources > 1 else self.name
        sentences = [f"Read {self.count:,} documents ({format_bytes(self._total_bytes)}) from {origin}."]
        if self.is_partial:
            sentences.append("That is enough for --tokens, so the rest was not read.")
        sentences += _describe_skipped(tally)
        if tally.unread_columns:
            sentences.append(f"Columns not read: {summarize_names(tally.unread_columns)}.")
        return " ".join(sentences)


def _describe_skipped(tally: _Tally) -> list[str]:
    return [f"Skipped {count:,} {reason.value}." for reason, count in tally.skipped.items()]


def _read_documents(
    source: RecordSource, column: str | None, reader: type[RecordReader], tally: _Tally
) -> Iterator[Document]:
    """The documents of one source. Records that give none, and filled columns that were not read, go in `tally`."""
    first_records = list(islice(source.records, 1))
    starts_with_question = any(holds_question(cells) for cells in _cells_of(first_records))
    if column is None and starts_with_question:
        first_records += islice(source.records, ANSWER_STYLE_RECORDS - 1)
    answer_styles = find_answer_styles(_cells_of(first_records) if column is None else [])

    for record in chain(first_records, source.records):
        if isinstance(record.value, Document):  # a piece of a text file
            if column is not None:
                raise InputError(f"{record.where} is plain text, and has no column {column!r}.")
            result = record.value if record.value.text.strip() else Skip.BLANK
        elif isinstance(record.value, dict):
            cells = Cells(record.value, record.where)
            result = reader(cells, source.media_folder, answer_styles).read(column)
            if isinstance(result, Document) and len(tally.unread_columns) < MAX_UNREAD_COLUMNS:
                tally.unread_columns.update(cells.filled_columns())
        else:
            raise InputError(f"{record.where} should be an object with {FORMS}.")

        if isinstance(result, Skip):
            tally.skipped[result] += 1
        else:
            result.where = record.where
            yield result


def _cells_of(records: list[Record]) -> list[Cells]:
    return [Cells(record.value, record.where) for record in records if isinstance(record.value, dict)]


def _split_long_text(document: Document) -> Iterator[Document]:
    """Cut a text into pieces no longer than those of a text file. A text with a prompt stays whole."""
    max_length = 2 * PIECE_CHARACTERS
    if len(document.text) <= max_length or document.prompt:
        yield document
        return
    for start in range(0, len(document.text), max_length):
        end = start + max_length
        yield replace(document, text=document.text[start:end], unfinished=end < len(document.text))


def _serialize(document: Document) -> bytes:
    """The document as JSON, without its empty fields and its place. The digest is the hash of exactly these bytes."""
    fields = {name: value for name, value in vars(document).items() if value and name != "where"}
    if document.question:
        fields["question"] = asdict(document.question)
    try:
        return json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError(f"{document.where} holds half of a surrogate pair, which is not a character.") from None
    except TypeError as error:
        raise InputError(f"{document.where} holds something that a chat template cannot take: {error}.") from None


def _fingerprint(document: Document) -> int:
    """A 64-bit hash of what the document says, which is the same in any form of record and at any place in the data."""
    said = [[message["role"], message["content"], message.get("tool_calls")] for message in document.messages]
    content = json.dumps(said) if said else document.text.strip()
    return int.from_bytes(hashlib.blake2b(content.encode(), digest_size=8).digest())


def _display_name(data: object) -> str:
    if isinstance(data, str | os.PathLike):
        return str(data)
    if isinstance(data, list | tuple) and data and not any(isinstance(item, dict) for item in data):
        return ", ".join(_display_name(item) for item in data)
    return "the data"
