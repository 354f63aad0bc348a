"""Decides which rows of tokens a run trains on, and in which order.

A pass takes each row once, except those that are held out to judge the run by. A window is as much of the data as is
tokenised at one time, and rows are packed and shuffled within it. Small data is a single window.
"""

import random
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from ..data.documents import Documents
from ..data.packing import keeps_documents_apart, pack
from ..data.rows import RowMaker, TokenRow, row_length
from .held_out import NOTHING, choose_held_out
from .settings import Settings
from .survey import Survey


def count_tokens(row: TokenRow) -> int:
    """How many tokens a row holds."""
    return len(row["input_ids"])


def take_rows(
    rows: Iterable[TokenRow], tokens: float, count: Callable[[TokenRow], int] = count_tokens
) -> list[TokenRow]:
    """The fewest leading rows that hold `tokens` tokens as `count` counts them, or all if they hold less."""
    taken = []
    for row in rows:
        if tokens <= 0:
            break
        taken.append(row)
        tokens -= count(row)
    return taken


class _Visit(NamedTuple):
    """One stay in a window, and the order in which its rows are taken. Only the run's last visit leaves any out."""

    window: int
    order: np.ndarray


class Schedule:
    """Shuffled passes over the data that add up to the run's tokens. No row is cut to fit, so the last may overshoot.

    Call `arrange` before reading any row.

    Attributes:
        survey: All rows of the data, before any are packed.
        held_out: Those on which the run never trains. There are none if it has `eval_data`, or too few rows.
        tokens: How many tokens the run trains on.
        row_length: The length to which text is cut and packed. A conversation may be longer.
        packs: Whether several short documents share a row.
    """

    def __init__(self, documents: Documents, maker: RowMaker, settings: Settings) -> None:
        self.documents = documents
        self.maker = maker
        self.settings = settings
        self.row_length = row_length(settings.seq_len, maker.source.config)
        self.survey = Survey(documents, maker)

        self._trains = np.ones(len(self.survey.facts), dtype=bool)  # for each row of the survey
        self.held_out = NOTHING
        if settings.eval_data is None:
            self.held_out = choose_held_out(self.survey, self._planned_tokens())
            self._trains[self.held_out.numbers] = False
        self.tokens = self._planned_tokens()

        self.packs = False
        self._rows_per_pass = 0
        self._visits: list[_Visit] = []
        self._visit_starts = [0]  # the index of each visit's first row, and then the number of rows
        self._window_rows = lru_cache(maxsize=1)(self._read_window)

    def _planned_tokens(self) -> float:
        if self.settings.tokens:
            return self.settings.tokens
        epochs = self.settings.epochs or 1
        return epochs * int(self.survey.facts["tokens"][self._trains].sum())

    @property
    def typical_length(self) -> int:
        """The length by which batches are sized: `row_length`, or the rows' mean length if that is more."""
        length = self.row_length
        if self.documents.has_media:  # nothing is packed then, and `seq_len` is only a limit
            length = row_length(None, self.maker.source.config)
        return max(length, round(self.survey.facts["tokens"].mean()))

    def sample(self, count: int) -> list[TokenRow]:
        """Up to `count` rows that are not held out, unpacked."""
        return self.survey.read(np.flatnonzero(self._trains)[:count])

    def arrange(self, model: PreTrainedModel) -> None:
        """Fix the order and the length. Short documents are packed together if `model` keeps them apart in a row."""
        may_pack = self.settings.packing and not self.documents.has_media
        self.packs = may_pack and keeps_documents_apart(model, self.sample(1)[0]["input_ids"])
        lengths = [self._row_lengths(window) for window in range(len(self.survey.windows))]
        self._rows_per_pass = sum(len(window_lengths) for window_lengths in lengths)

        tokens_left = self.tokens
        for window, order in self._endless_visits(lengths):
            row_ends = lengths[window][order].cumsum()
            taken = order[: row_ends.searchsorted(tokens_left) + 1]
            self._visits.append(_Visit(window, taken))
            self._visit_starts.append(len(self) + len(taken))
            tokens_left -= int(lengths[window].sum())
            if tokens_left <= 0:
                break

    def packed(self, rows: list[TokenRow]) -> list[TokenRow]:
        """The rows, packed if this run packs."""
        if not self.packs:
            return rows
        return pack(rows, self.row_length)

    def first_pass(self) -> Iterator[TokenRow]:
        """The rows of the first pass, or of the whole run if that is shorter, in the order of training."""
        for index in range(min(len(self), self._rows_per_pass)):
            yield self[index]

    def rows_in_memory(self) -> list[TokenRow]:
        """Every row of the run, repeats included, if the data is a single window. Otherwise none."""
        if len(self.survey.windows) > 1:
            return []
        return [self[index] for index in range(len(self))]

    def __len__(self) -> int:
        return self._visit_starts[-1]

    def __getitem__(self, index: int) -> TokenRow:
        visit_number = bisect_right(self._visit_starts, index) - 1
        visit = self._visits[visit_number]
        position = visit.order[index - self._visit_starts[visit_number]]
        rows = self._window_rows(visit.window)
        # A template that prints the date may make rows longer during a run, and so change how many packing gives.
        return rows[position % len(rows)]

    def _endless_visits(self, lengths: list[np.ndarray]) -> Iterator[_Visit]:
        """Each pass takes the first window first, and then the others in a random order."""
        shuffler = random.Random(self.settings.seed)

        def visit(window: int) -> _Visit:
            row_count = len(lengths[window])
            return _Visit(window, np.array(shuffler.sample(range(row_count), row_count), dtype=np.int32))

        later_windows = range(1, len(lengths))
        while True:
            yield visit(0)
            for window in shuffler.sample(later_windows, len(later_windows)):
                yield visit(window)

    def _training_numbers(self, window: int) -> np.ndarray:
        """The numbers in the survey of the window's rows that train."""
        numbers = self.survey.windows[window]
        return numbers.start + np.flatnonzero(self._trains[numbers.start : numbers.stop])

    def _read_window(self, window: int) -> list[TokenRow]:
        return self.packed(self.survey.read(self._training_numbers(window)))

    def _row_lengths(self, window: int) -> np.ndarray:
        """The length of each row of `_read_window`. Packing looks only at lengths, so blank rows can stand in."""
        blank_rows: list[TokenRow] = []
        for length in self.survey.facts["tokens"][self._training_numbers(window)].tolist():
            blank = torch.zeros(length, dtype=torch.int32)
            blank_rows.append({"input_ids": blank, "labels": blank})
        return np.array([count_tokens(row) for row in self.packed(blank_rows)], dtype=np.int64)
