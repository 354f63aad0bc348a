"""The rows of a run in the order of training, and those that are held out from it."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice

from transformers import PreTrainedModel

from ..data.documents import Documents
from ..data.forms import Document
from ..data.packing import keeps_documents_apart, pack
from ..data.rows import Row, RowMaker, row_length
from .settings import Settings

HELD_OUT_SHARE = 20  # at most one row in this many is held out
HELD_OUT_TOKENS = 16_384


def _tokens(rows: list[Row]) -> int:
    return sum(len(row["input_ids"]) for row in rows)


def _joined(documents: Documents) -> list[Document]:
    pieces = (list(group) for _, group in groupby(documents, key=lambda document: document.number))
    return [replace(own[-1], text="".join(x.text for x in own)) for own in pieces]


class Schedule:
    """Shuffled passes over the data, until they add up to the run's tokens. It is a data set to be read in order.

    Large data is tokenised a window at a time, as training reaches it, and its length is judged by the first window.

    Args:
        at_once: As runs of formats 1 and 2 began: all the data as one window, and none of it held out.

    Attributes:
        held_out: Rows on which the run never trains. There are none if it has `eval_data`, or too few rows.
        known: The first rows of the order. For data of one window, that is all of them.
    """

    def __init__(self, documents: Documents, maker: RowMaker, settings: Settings, at_once: bool = False) -> None:
        self.documents, self.maker, self.settings = documents, maker, settings
        first, *others = documents.windows(shuffled=True)
        self.others, self.share = ([], 1.0) if at_once else (others, documents.share(first))
        self.rows = maker.rows(_joined(documents) if at_once else documents.read(first))
        self.held_out = [] if at_once or settings.eval_data is not None else self._hold_out()
        self.tokens = self._planned_tokens()

    def _planned_tokens(self) -> float:
        return self.settings.tokens or (self.settings.epochs or 1) * _tokens(self.rows) / self.share

    def _hold_out(self) -> list[Row]:
        left, chosen = min(HELD_OUT_TOKENS, self._planned_tokens() / HELD_OUT_SHARE), set()
        for index in random.Random(0).sample(range(len(self.rows)), len(self.rows) // HELD_OUT_SHARE):
            if left > 0:
                chosen.add(index)
                left -= len(self.rows[index]["input_ids"])
        held_out = [self.rows[index] for index in sorted(chosen)]
        self.rows = [row for index, row in enumerate(self.rows) if index not in chosen]
        return held_out

    def arrange(self, model: PreTrainedModel) -> None:
        """Settle the order, with short documents packed together if this model keeps them apart."""
        may_pack = self.settings.packing and not self.documents.has_media
        self.packs = may_pack and keeps_documents_apart(model, self.rows[0]["input_ids"])
        self.rows, self.known, left = self._packed(self.rows), list[Row](), self.tokens
        for row in islice(self._passes(), len(self.rows) if self.others else None):
            if left <= 0:
                break
            self.known.append(row)
            left -= len(row["input_ids"])
        self.length = len(self.known) + max(0, round(left * len(self.rows) / _tokens(self.rows)) * bool(self.others))
        self.following, self.at = self._passes(), 0

    def _packed(self, rows: list[Row]) -> list[Row]:
        return pack(rows, row_length(self.settings.seq_len, self.maker.source.config)) if self.packs else rows

    def _passes(self) -> Iterator[Row]:
        shuffler = random.Random(self.settings.seed)
        while True:
            yield from shuffler.sample(self.rows, len(self.rows))
            for window in shuffler.sample(self.others, len(self.others)):
                rows = self._packed(self.maker.rows(self.documents.read(window), allow_none=True))
                yield from shuffler.sample(rows, len(rows))

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Row:
        if index < len(self.known):
            return self.known[index]
        if index < self.at:
            self.following, self.at = self._passes(), 0
        row, self.at = next(islice(self.following, index - self.at, None)), index + 1
        return row
