"""Next-token loss, which holds only a piece of the logits at a time once they are many."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

IGNORED = -100
PIECE = 2**27  # logits in one piece: 512 MiB in fp32, or about 1,000 tokens of a 128k vocabulary


def cap_logits(logits: Tensor, scale: float = 1.0, softcap: float | None = None) -> Tensor:
    """Scale the output projection, then squash it into (-softcap, softcap)."""
    logits = logits if scale == 1 else logits * scale
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def tokens_in_a_piece(vocab_size: int) -> int:
    """How many tokens' logits are held at once."""
    return max(1, PIECE // vocab_size)


def _summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    # In fp32, because a bf16 log-softmax over a large vocabulary is off in the second digit.
    logits = logits.flatten(0, -2).float()
    return F.cross_entropy(logits, targets.flatten().to(logits.device), ignore_index=IGNORED, reduction="sum")


def _per_token(total: Tensor, targets: Tensor, count: Tensor | int | None) -> Tensor:
    count = (targets != IGNORED).sum() if count is None else count
    return total / torch.as_tensor(count, device=total.device).clamp_min(1)


def loss_in_pieces(
    head: Callable[[Tensor], Tensor],
    states: Tensor,
    targets: Tensor,
    vocab_size: int,
    count: Tensor | int | None = None,
) -> Tensor:
    """Cross-entropy per target of `head(states)`, making each piece of the logits again in the backward pass.

    `count` replaces the number of targets when a step spans several batches. `head` stays a black box, so it may be
    adapted, quantised, sharded or offloaded.
    """

    def piece_loss(piece: Tensor, piece_targets: Tensor) -> Tensor:
        return _summed_loss(head(piece), piece_targets)

    size = tokens_in_a_piece(vocab_size)
    pieces = zip(states.flatten(0, -2).split(size), targets.flatten().split(size), strict=True)
    total = torch.stack([checkpoint(piece_loss, *piece, use_reentrant=False) for piece in pieces]).sum()
    return _per_token(total, targets, count)


class LossPlan:
    """Which logits a call makes, and how its loss comes about. It takes the loss's own arguments out of `kwargs`.

    Attributes:
        targets: What each position should predict, or None without labels.
        logits_to_keep: As the caller asked. By default all, which is 0, or None if they would exceed a piece and a
            backward pass follows.
    """

    def __init__(
        self, labels: Tensor | None, logits_to_keep: int | Tensor | None, vocab_size: int, kwargs: dict[str, Any]
    ) -> None:
        self.targets, self.count = kwargs.pop("shift_labels", None), kwargs.pop("num_items_in_batch", None)
        if self.targets is None and labels is not None:
            self.targets = F.pad(labels[..., 1:], (0, 1), value=IGNORED)
        too_many = self.targets is not None and torch.is_grad_enabled() and self.targets.numel() * vocab_size > PIECE
        self.logits_to_keep = 0 if logits_to_keep is None and not too_many else logits_to_keep
        self.vocab_size = vocab_size

    def loss(self, logits: Tensor | None, head: Callable[[Tensor], Tensor], states: Tensor) -> Tensor | None:
        """The loss over every label: from the logits if they are all there, and else from `head(states)`."""
        if self.targets is None:
            return None
        if logits is not None and isinstance(self.logits_to_keep, int) and self.logits_to_keep == 0:
            return _per_token(_summed_loss(logits, self.targets), self.targets, self.count)
        return loss_in_pieces(head, states, self.targets, self.vocab_size, self.count)

    def share(self, batch_loss: Tensor) -> Tensor:
        """A loss that is a mean over this batch, such as a router's, as its part of a step that spans several."""
        if self.count is None or self.targets is None:
            return batch_loss
        return batch_loss * _per_token((self.targets != IGNORED).sum(), self.targets, self.count).to(batch_loss.device)
