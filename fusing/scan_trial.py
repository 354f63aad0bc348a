"""The two models and the texts on which `oblivion scan` measures cuts.

A cut runs some layers of one model, the donor, inside another, the host. Their tokenizers may differ, so
losses are taken only on the "shared targets" of a text: the next tokens that cover the same characters in both.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from ..checkpoints.loading import fast_precision
from .alignment import AlignedText, Targets
from .streams import text_logits


@dataclass
class Trial:
    """Whatever is fitted sees only `fit_texts`, and is scored on `held_out`. Losses are in nats."""

    host: PreTrainedModel
    donor: PreTrainedModel
    fit_texts: list[AlignedText]
    held_out: list[AlignedText]

    @cached_property
    def target_count(self) -> int:
        """The number of shared targets in the held-out texts."""
        return sum(len(text.shared_targets().host.positions) for text in self.held_out)

    def precision(self) -> torch.autocast:
        """The context in which to run either model, so that both are scored in the same precision."""
        return fast_precision(self.host)

    def token_losses(self, model: PreTrainedModel, ids: list[int], targets: Targets) -> Tensor:
        """The model's loss on each of the targets, when it reads `ids`."""
        with self.precision():
            logits = text_logits(model, ids)[targets.positions].float()
        next_ids = torch.tensor(targets.next_ids, dtype=torch.long, device=logits.device)
        return F.cross_entropy(logits, next_ids, reduction="none").cpu()

    def host_loss_from(self, text: AlignedText) -> float:
        """What one held-out text contributes to the host's mean loss."""
        losses = self.token_losses(self.host, text.host_ids, text.shared_targets().host)
        return losses.sum().item() / self.target_count

    def host_losses(self) -> Tensor:
        """The host's loss on each held-out target."""
        losses = [self.token_losses(self.host, text.host_ids, text.shared_targets().host) for text in self.held_out]
        return torch.cat(losses)

    def donor_losses(self) -> Tensor:
        """The donor's loss on each held-out target, when it reads its own tokens."""
        losses = [self.token_losses(self.donor, text.donor_ids, text.shared_targets().donor) for text in self.held_out]
        return torch.cat(losses)
