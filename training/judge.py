"""Tells the user whether a training run helped, from the loss on held-out data before and after it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel

from ..checkpoints.loading import uses_bfloat16
from ..data.documents import Documents
from ..data.rows import TokenRow
from ..evaluating.scoring import RowWindow, score, tokenize_windows
from ..utils.console import note
from ..utils.models import input_device
from .held_out import ENOUGH_LABELS
from .schedule import Schedule, take_rows
from .settings import GPU_FORWARD_TOKENS, Settings
from .survey import count_labels

TRAINING_ROWS_SCORED = 20  # when nothing is held out


class Judge:
    """Scores `eval_data` if the run has any, or else the rows that were held out, or else some training rows.

    Whatever is wrong with `eval_data` is found as the judge is made, before the model is loaded.
    """

    def __init__(self, schedule: Schedule, settings: Settings) -> None:
        self.maker = schedule.maker
        self.eval_documents: Documents | None = None
        self.rows: list[TokenRow] = []
        self.holds_rows_out = len(schedule.held_out.numbers) > 0
        self.rows_are_unseen = self.holds_rows_out

        if settings.eval_data is not None:
            self.eval_documents = _unseen_eval_documents(schedule, settings)
        if self.holds_rows_out:
            self.rows = _held_out_rows(schedule)
        elif self.eval_documents is None:
            self.rows = schedule.sample(TRAINING_ROWS_SCORED)

    @property
    def is_held_out(self) -> bool:
        """Whether the run never trained on what is scored."""
        return self.eval_documents is not None or self.rows_are_unseen

    @property
    def log_key(self) -> str:
        """The name of the score in the run's log."""
        return "eval_loss" if self.is_held_out else "seen_loss"

    def loss(self, model: PreTrainedModel, label: str) -> float:
        """The loss in nats per token. Every rank scores all of the data, as a sharded model needs."""
        windows: Iterable[RowWindow] = [RowWindow(self.rows, share=1.0)]
        batch_size = 1
        if self.eval_documents is not None:
            windows = tokenize_windows(self.eval_documents, self.maker)
        elif self.maker.source.on_gpu and not any("messages" in row for row in self.rows):  # which have media
            batch_size = max(1, GPU_FORWARD_TOKENS // max(len(row["input_ids"]) for row in self.rows))
        autocast = torch.autocast(input_device(model).type, torch.bfloat16, enabled=uses_bfloat16(self.maker.source))
        with _without_dropout(model), autocast:
            scores = score(model, self.maker, windows, label, batch_size=batch_size)
        return scores.mean_loss().mean

    def conclude(self, before: float, after: float) -> None:
        """Print both losses, and warn if the loss rose."""
        if self.is_held_out:
            subject = "Held-out loss"
        elif self.holds_rows_out:
            subject = "Loss on rows that the run's first steps may have trained on"
        else:
            subject = "Nothing was held out: pass other documents as --eval-data. Loss on training rows"
        note(f"{subject}: {before:.4f} before, {after:.4f} after.")
        if after > before:
            note("Warning: this run made the model worse. Try more data, fewer passes, or a lower learning rate.")


def _unseen_eval_documents(schedule: Schedule, settings: Settings) -> Documents | None:
    """The documents of `eval_data` that are not in the training data too, or None if there are no such."""
    documents = settings.eval_data
    if not isinstance(documents, Documents):
        documents = Documents(documents, settings.column, held_out=True)
    overlap = documents.overlap(schedule.documents)
    if overlap:
        note(
            f"{len(overlap):,} of the {documents.count:,} documents of --eval-data are also in the training data, so "
            "they are left out of the held-out loss."
        )
    if len(overlap) >= documents.count:
        return None
    schedule.maker.check(documents)  # while their numbers are still those of the user's files
    return documents.without(overlap) if overlap else documents


def _held_out_rows(schedule: Schedule) -> list[TokenRow]:
    """As many of the held-out rows as a score needs. A long text that is held out whole may have far more."""
    numbers = schedule.held_out.numbers
    if schedule.held_out.is_passage:
        subject = f"a passage of {len(numbers):,} rows, since no whole document can be spared"
    else:
        subject = f"{len(numbers):,} of the rows, in whole documents"
    note(f"Holding out {subject}, to judge the run by. With --eval-data, all train.")
    return take_rows(schedule.survey.read(numbers), ENOUGH_LABELS, count_labels)


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Like `model.eval()`, but spares linear layers, whose weights bitsandbytes would repack for inference."""
    was_training = {module: module.training for module in model.modules()}
    for module in was_training:
        if not isinstance(module, nn.Linear):
            module.training = False
    yield
    for module, mode in was_training.items():
        module.training = mode
