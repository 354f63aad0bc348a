"""Tokenises a run's data once before it trains, to learn exactly which rows it has.

A window is as much of the data as is tokenised at one time. Small data is a single window. Only a few numbers are kept
of each row, and a window is tokenised again when its rows are needed.
"""

import hashlib
import json
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..base_errors import InputError
from ..base_loss import IGNORED
from ..data.documents import Documents
from ..data.rows import RowMaker, TokenRow
from ..utils.console import progress

ROW_FACTS = np.dtype(
    [
        ("document", np.int64),  # the number of the document that the row comes from
        ("tokens", np.int32),
        ("labels", np.int32),  # how many of the tokens are learnt
        ("is_plain_text", np.bool_),  # neither a conversation, nor a prompt with its completion
        ("fingerprint", np.uint64),  # the same for rows that say the same
    ]
)


class _Window(NamedTuple):
    rows: list[TokenRow]
    plain_texts: set[int]  # by their numbers


def count_labels(row: TokenRow) -> int:
    """How many of a row's tokens are learnt."""
    return int((row["labels"] != IGNORED).sum())


class Survey:
    """All the rows of some data, numbered window after window.

    Attributes:
        facts: The `ROW_FACTS` of each row.
        windows: The numbers of each window's rows.
    """

    def __init__(self, documents: Documents, maker: RowMaker) -> None:
        self._documents = documents
        self._maker = maker
        self._entries = documents.windows(shuffled=True)
        self._tokenize = lru_cache(maxsize=1)(self._tokenize_afresh)  # so small data is tokenised only once

        self.windows: list[range] = []
        facts = []
        row_count = 0
        with progress("Counting tokens", len(self._entries)) as advance:
            for index in range(len(self._entries)):
                window = self._tokenize(index)
                facts.append(_facts_of(window))
                self.windows.append(range(row_count, row_count + len(window.rows)))
                row_count += len(window.rows)
                advance(1)
        if not row_count:
            raise InputError("The data has no token to predict.")
        self.facts = np.concatenate(facts)

    def read(self, numbers: Iterable[int]) -> list[TokenRow]:
        """The rows of these numbers, which must be in ascending order."""
        rows = []
        index = 0
        for number in numbers:
            while number >= self.windows[index].stop:
                index += 1
            rows.append(self._tokenize(index).rows[number - self.windows[index].start])
        return rows

    def _tokenize_afresh(self, index: int) -> _Window:
        documents = self._documents.read(self._entries[index])
        plain_texts = {document.number for document in documents if not (document.messages or document.prompt)}
        return _Window(self._maker.rows(documents, allow_none=True), plain_texts)


def _facts_of(window: _Window) -> np.ndarray:
    facts = []
    for row in window.rows:
        is_plain_text = row["document"] in window.plain_texts
        facts.append((row["document"], len(row["input_ids"]), count_labels(row), is_plain_text, _fingerprint(row)))
    return np.array(facts, dtype=ROW_FACTS)


def _fingerprint(row: TokenRow) -> int:
    digest = hashlib.blake2b(row["input_ids"].numpy().tobytes(), digest_size=8)
    if "messages" in row:  # the tokens that stand for media do not tell one picture from another
        digest.update(json.dumps(row["messages"]).encode())
    return int.from_bytes(digest.digest())
