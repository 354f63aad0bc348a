"""Says whether a run helped, from the loss on held-out data before and after."""

import torch
from transformers import PreTrainedModel

from ..checkpoints.loading import uses_bfloat16
from ..data.documents import Documents
from ..evaluating.scoring import parts_of, score
from ..utils.console import note
from ..utils.models import input_device
from .schedule import HELD_OUT_SHARE, Schedule
from .settings import Settings


class Judge:
    """Scores `eval_data`, or else the rows that were held out, or for want of both some that are trained on."""

    def __init__(self, schedule: Schedule, settings: Settings) -> None:
        self.maker, self.rows = schedule.maker, schedule.held_out or schedule.rows[:HELD_OUT_SHARE]
        given = settings.eval_data
        self.documents = None if given is None else Documents(given, settings.column, held_out=True)
        self.is_held_out = bool(self.documents or schedule.held_out)
        self.key = "eval_loss" if self.is_held_out else "seen_loss"
        if schedule.held_out:
            note(f"Holding out {len(self.rows):,} of the rows, to judge the run by. With --eval-data, all train.")

    def loss(self, model: PreTrainedModel, label: str) -> float:
        """In nats per token. Every rank scores all of it, as a sharded model needs."""
        parts = parts_of(self.documents, self.maker) if self.documents else [(self.rows, 1.0)]
        modes = {module: module.training for module in model.modules()}
        for module in modes:  # not `eval`, in which bitsandbytes would repack its weights for inference
            module.training = module.training and isinstance(module, torch.nn.Linear)
        with torch.autocast(input_device(model).type, torch.bfloat16, uses_bfloat16(self.maker.source)):
            loss = score(model, self.maker, parts, label, 1).per_token()[0]
        for module, mode in modes.items():
            module.training = mode
        return loss

    def conclude(self, before: float, after: float) -> None:
        """Tell the user."""
        what = "Held-out loss" if self.is_held_out else "Nothing was held out: pass --eval-data. Loss on training rows"
        note(f"{what}: {before:.4f} before, {after:.4f} after.")
        if after > before:
            note("Warning: this run made the model worse. Try more data, fewer passes, or a lower learning rate.")
