"""All the documents of some data. They are checked once, and then kept on disk, so that memory stays flat."""

import hashlib
import json
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..base_errors import InputError
from ..base_private import name_some
from ..utils.console import note, size
from .files import PIECE
from .forms import Document, RowReader
from .sources import sources_of

SMALL = 2**23  # bytes of data that are handled all at once
WINDOW = 2**21  # and of larger data, at a time


class Documents:
    """Reads `data`, and says what it read and what it skipped.

    Attributes:
        digest: A hash of the documents, which their names and formats do not change.
    """

    def __init__(self, data: Any, column: str | None = None, *, held_out: bool = False) -> None:
        self.spool, self.bounds, self.hash = tempfile.TemporaryFile(), array("q", [0]), hashlib.sha256()  # noqa: SIM115
        weakref.finalize(self, self.spool.close)
        self.count, self.has_media = 0, False
        blank, files, unread = 0, 0, set[str]()
        self.name = _name(data)
        for folder, rows in sources_of(data, column, held_out):
            files += 1
            for where, row in rows:
                if isinstance(row, Document) and column is not None:
                    raise InputError(f"{where} is plain text, and has no column {column!r}.")
                reader = None if isinstance(row, Document) else RowReader(row, where, folder)
                document = reader.document(column) if reader else row if row.text.strip() else None
                unread |= (
                    {str(name) for name, x in reader.left.items() if x != ""} if reader and len(unread) < 99 else set()
                )
                if document is None:
                    blank += 1
                else:
                    self._add(document, where)
        if not self.count:
            raise InputError(f"{self.name} holds no text.")
        skipped = f" Skipped {blank:,} blank." * bool(blank) + f" Columns not read: {name_some(unread)}." * bool(unread)
        within = f"{files:,} files of " * (files > 1)
        note(f"Read {self.count:,} documents ({size(self.bounds[-1])}) from {within}{self.name}.{skipped}")
        self.digest = self.hash.hexdigest()

    def _add(self, document: Document, where: str) -> None:
        starts = range(0, len(document.text), 2 * PIECE) if document.text and not document.prompt else [0]
        for start in starts:
            fields = vars(document) | {"number": self.count, "where": None}
            if len(starts) > 1:
                fields |= {"text": document.text[start : start + 2 * PIECE], "unfinished": start != starts[-1]}
            try:
                line = json.dumps({key: x for key, x in fields.items() if x}, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise InputError(f"{where} holds half of a surrogate pair, which is not a character.") from None
            except TypeError as error:
                raise InputError(f"{where} holds something that a chat template cannot take: {error}.") from None
            self.hash.update(line)
            place = where.encode(errors="replace") if document.messages else b""  # only a conversation can fail later
            self.bounds.append(self.bounds[-1] + self.spool.write(line + b"\0" + place))
        self.count += not document.unfinished
        self.has_media |= document.has_media

    def _read(self, index: int) -> Document:
        self.spool.seek(self.bounds[index])
        line, _, where = self.spool.read(self.bounds[index + 1] - self.bounds[index]).partition(b"\0")
        return Document(**json.loads(line), where=where.decode())

    def windows(self, shuffled: bool = False) -> list[np.ndarray]:
        """The documents' places, in groups that fit in memory. Small data is one group, in the order of its files."""
        sizes = np.diff(self.bounds)
        if self.bounds[-1] <= SMALL:
            return [np.arange(len(sizes))]
        order = np.random.default_rng(0).permutation(len(sizes)) if shuffled else np.arange(len(sizes))
        starts = (sizes[order].cumsum() - sizes[order]) // WINDOW
        return np.split(order, np.flatnonzero(np.diff(starts)) + 1)

    def read(self, window: np.ndarray) -> list[Document]:
        """The documents of one group."""
        return [self._read(index) for index in np.sort(window)]

    def share(self, window: np.ndarray) -> float:
        """How much of all the data one group holds."""
        return sum(self.bounds[index + 1] - self.bounds[index] for index in window) / self.bounds[-1]

    def sample(self) -> list[Document]:
        """Documents from all over the data: all, if it is small."""
        return self.read(self.windows(shuffled=True)[0])

    def __iter__(self) -> Iterator[Document]:
        return map(self._read, range(len(self.bounds) - 1))


def _name(data: Any) -> str:
    if isinstance(data, list | tuple) and data and not any(isinstance(x, dict) for x in data):
        return ", ".join(map(_name, data))
    return str(data) if isinstance(data, str) or hasattr(data, "__fspath__") else "the data"
