"""Tells the user whether a training run helped, from the loss on held-out data before and after it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel

from ..checkpoints.loading import uses_bfloat16
from ..data.documents import Documents
from ..evaluating.scoring import RowWindow, score, tokenize_windows
from ..utils.console import note
from ..utils.models import input_device
from .schedule import Schedule
from .settings import Settings

TRAINING_ROWS_SCORED = 20  # when nothing is held out


class Judge:
    """Scores `eval_data` if the run has any, or else the rows that were held out, or else some training rows."""

    def __init__(self, schedule: Schedule, settings: Settings) -> None:
        self.maker = schedule.maker
        self.rows = schedule.held_out or schedule.rows[:TRAINING_ROWS_SCORED]
        self.rows_are_unseen = bool(schedule.held_out)
        self.eval_documents: Documents | None = None
        if settings.eval_data is not None:
            self.eval_documents = Documents(settings.eval_data, settings.column, held_out=True)
        if schedule.held_out:
            note(f"Holding out {len(self.rows):,} of the rows, to judge the run by. With --eval-data, all train.")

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
        if self.eval_documents is not None:
            windows = tokenize_windows(self.eval_documents, self.maker)
        autocast = torch.autocast(input_device(model).type, torch.bfloat16, enabled=uses_bfloat16(self.maker.source))
        with _without_dropout(model), autocast:
            scores = score(model, self.maker, windows, label, batch_size=1)
        return scores.mean_loss().mean

    def conclude(self, before: float, after: float) -> None:
        """Print both losses, and warn if the loss rose."""
        if self.is_held_out:
            subject = "Held-out loss"
        else:
            subject = "Nothing was held out: pass --eval-data. Loss on training rows"
        note(f"{subject}: {before:.4f} before, {after:.4f} after.")
        if after > before:
            note("Warning: this run made the model worse. Try more data, fewer passes, or a lower learning rate.")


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
