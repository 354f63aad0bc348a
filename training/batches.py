"""Deals a schedule's rows into the batches that `Trainer` takes, one for each step and rank.

A batch's places hold rows, and at the end of a run on several ranks some are empty. Otherwise `Trainer` would fill the
last step with the run's first rows, and train on those twice.
"""

import math
from collections.abc import Sequence

import torch

from ..base_loss import IGNORED
from ..data.rows import TokenRow, document_numbers
from .objective import ModelInputs
from .ranks import world_size
from .schedule import Schedule
from .settings import MAX_STEP_TOKENS

Place = TokenRow | None


class Batches:
    """The places of all of a run's batches, as a data set for `Trainer` to read in order.

    Attributes:
        size: Places in a step, on each rank.
        steps: How many optimizer steps the whole run takes.
    """

    def __init__(self, schedule: Schedule, size: int) -> None:
        self.size = size
        self.steps = math.ceil(len(schedule) / (size * world_size()))
        self._schedule = schedule
        self._max_padded_tokens = max(MAX_STEP_TOKENS, size * schedule.typical_length)
        # `distill` cannot pack. A CPU gains little from a batch, and would spend a quarter of its time on padding.
        self._runs_rows_alone = schedule.settings.teaching is not None and not schedule.maker.source.on_gpu

    def __len__(self) -> int:
        if world_size() == 1:
            return len(self._schedule)
        return self.steps * self.size * world_size()

    def __getitem__(self, index: int) -> Place:
        return self._schedule[index] if index < len(self._schedule) else None

    def rows_at_once(self, longest: int) -> int:
        """How many rows may run together if all are padded to `longest`. An unusually long row lowers this."""
        if self._runs_rows_alone:
            return 1
        return max(1, min(self.size, self._max_padded_tokens // longest))

    def collate(self, places: Sequence[Place]) -> ModelInputs:
        """The model's inputs for the rows in these places."""
        schedule = self._schedule
        rows = [row for row in places if row is not None]
        is_empty = not rows
        if is_empty:  # every rank must run the same modules, so this one runs a row of the data and learns nothing
            rows = [schedule[len(schedule) - 1]]
        batch = schedule.maker.collate(rows)
        if is_empty:
            batch["labels"].fill_(IGNORED)

        teaching = schedule.settings.teaching
        if teaching is not None:
            weights = [teaching.label_weight(number) for number in document_numbers(rows)]
            batch["label_weights"] = torch.tensor(weights)
        # With a cache, stock attention masks would let packed documents see each other.
        return {**batch, "use_cache": False}

    def collate_in_parts(self, places: Sequence[Place], part_size: int) -> list[ModelInputs]:
        """The same rows as several batches of `part_size` places."""
        return [self.collate(places[start : start + part_size]) for start in range(0, len(places), part_size)]
