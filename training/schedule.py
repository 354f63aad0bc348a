"""Decides which rows of tokens a run trains on, in which order, and which are held out to judge it by.

A window is as much of the data as is tokenised at one time. Small data is a single window.
"""

import random
from collections.abc import Iterable, Iterator
from itertools import islice

from transformers import PreTrainedModel

from ..data.documents import Documents
from ..data.packing import keeps_documents_apart, pack
from ..data.rows import RowMaker, TokenRow, row_length
from .settings import Settings

HELD_OUT_ONE_IN = 20  # at most one row in this many is held out, and one token for this many that train
MAX_HELD_OUT_TOKENS = 16_384


def count_tokens(rows: Iterable[TokenRow]) -> int:
    """How many tokens the rows hold."""
    return sum(len(row["input_ids"]) for row in rows)


def take_rows(rows: Iterable[TokenRow], tokens: float) -> list[TokenRow]:
    """The fewest leading rows that hold `tokens` tokens, or all of them if they hold less."""
    taken = []
    for row in rows:
        if tokens <= 0:
            break
        taken.append(row)
        tokens -= len(row["input_ids"])
    return taken


class Schedule:
    """Shuffled passes over the data that add up to the run's tokens, as a data set for `Trainer` to read in order.

    Only the first window is tokenised at once, and the length of the rest is estimated from it. Later windows are
    tokenised as training reaches them. Call `arrange` before reading any row.

    Attributes:
        rows: The rows of the first window that train.
        held_out: Rows on which the run never trains. There are none if it has `eval_data`, or too few rows.
        tokens: How many tokens the run trains on.
        leading_rows: The first rows in the order of training. For data of one window, that is all of them.
        packs: Whether several short documents share a row.
    """

    def __init__(self, documents: Documents, maker: RowMaker, settings: Settings) -> None:
        self.documents = documents
        self.maker = maker
        self.settings = settings

        first_window, *self._later_windows = documents.windows(shuffled=True)
        self._first_window_share = documents.share(first_window)
        self.rows = maker.rows(documents.read(first_window))
        self.held_out: list[TokenRow] = []
        if settings.eval_data is None:
            self._hold_out()
        self.tokens = self._planned_tokens()

        self.packs = False
        self.leading_rows: list[TokenRow] = []
        self._length = 0
        self._rewind()

    def _planned_tokens(self) -> float:
        if self.settings.tokens:
            return self.settings.tokens
        epochs = self.settings.epochs or 1
        return epochs * count_tokens(self.rows) / self._first_window_share

    def _hold_out(self) -> None:
        """Move a few rows from `rows` to `held_out`. The choice does not depend on the run's seed."""
        tokens_left = min(MAX_HELD_OUT_TOKENS, self._planned_tokens() / HELD_OUT_ONE_IN)
        candidates = random.Random(0).sample(range(len(self.rows)), len(self.rows) // HELD_OUT_ONE_IN)
        chosen = set()
        for index in candidates:
            if tokens_left <= 0:
                break
            chosen.add(index)
            tokens_left -= len(self.rows[index]["input_ids"])
        self.held_out = [self.rows[index] for index in sorted(chosen)]
        self.rows = [row for index, row in enumerate(self.rows) if index not in chosen]

    def arrange(self, model: PreTrainedModel) -> None:
        """Fix the order and the length. Short documents are packed together if `model` keeps them apart in a row."""
        may_pack = self.settings.packing and not self.documents.has_media
        self.packs = may_pack and keeps_documents_apart(model, self.rows[0]["input_ids"])
        self.rows = self.packed(self.rows)

        if not self._later_windows:
            self.leading_rows = take_rows(self._endless_passes(), self.tokens)
            self._length = len(self.leading_rows)
            return
        first_window = islice(self._endless_passes(), len(self.rows))
        self.leading_rows = take_rows(first_window, self.tokens)
        tokens_left = self.tokens - count_tokens(self.leading_rows)
        rows_left = round(tokens_left * len(self.rows) / count_tokens(self.rows))
        self._length = len(self.leading_rows) + max(0, rows_left)

    def packed(self, rows: list[TokenRow]) -> list[TokenRow]:
        """The rows, packed if this run packs."""
        if not self.packs:
            return rows
        return pack(rows, row_length(self.settings.seq_len, self.maker.source.config))

    def _endless_passes(self) -> Iterator[TokenRow]:
        """Each pass takes the first window first, and then the others in a random order."""
        shuffler = random.Random(self.settings.seed)
        while True:
            yield from shuffler.sample(self.rows, len(self.rows))
            for window in shuffler.sample(self._later_windows, len(self._later_windows)):
                rows = self.maker.rows(self.documents.read(window), allow_none=True)
                rows = self.packed(rows)
                yield from shuffler.sample(rows, len(rows))

    def _rewind(self) -> None:
        self._stream = self._endless_passes()
        self._stream_position = 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> TokenRow:
        if index < len(self.leading_rows):
            return self.leading_rows[index]
        if index < self._stream_position:
            self._rewind()
        skipped = index - self._stream_position
        row = next(islice(self._stream, skipped, None))
        self._stream_position = index + 1
        return row
