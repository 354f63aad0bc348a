"""Next-token loss that holds only a piece of the logits at a time."""

from collections.abc import Callable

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


def next_tokens(labels: Tensor | None, shift_labels: Tensor | None = None) -> Tensor | None:
    """What each position should predict, from either of the two arguments that Transformers' models take."""
    if shift_labels is not None or labels is None:
        return shift_labels
    return F.pad(labels[..., 1:], (0, 1), value=IGNORED)


def too_many_logits(targets: Tensor | None, vocab_size: int) -> bool:
    """Whether a call with labels should leave out its logits: they exceed a piece, and a backward pass follows."""
    return targets is not None and torch.is_grad_enabled() and targets.numel() * vocab_size > PIECE


def _summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    # In fp32, because a bf16 log-softmax over a large vocabulary is off in the second digit.
    logits = logits.flatten(0, -2).float()
    return F.cross_entropy(logits, targets.flatten().to(logits.device), ignore_index=IGNORED, reduction="sum")


def _per_token(total: Tensor, targets: Tensor, count: Tensor | int | None) -> Tensor:
    count = (targets != IGNORED).sum() if count is None else count
    return total / torch.as_tensor(count, device=total.device).clamp_min(1)


def loss_from_logits(logits: Tensor, targets: Tensor, count: Tensor | int | None = None) -> Tensor:
    """Cross-entropy per target. `count` replaces the number of targets when a step spans several batches."""
    return _per_token(_summed_loss(logits, targets), targets, count)


def loss_in_pieces(
    head: Callable[[Tensor], Tensor],
    states: Tensor,
    targets: Tensor,
    vocab_size: int,
    count: Tensor | int | None = None,
) -> Tensor:
    """`loss_from_logits(head(states), targets)`, making each piece of the logits again in the backward pass.

    `head` stays a black box, so it may be adapted, quantised, sharded or offloaded.
    """

    def piece_loss(piece: Tensor, piece_targets: Tensor) -> Tensor:
        return _summed_loss(head(piece), piece_targets)

    size = max(1, PIECE // vocab_size)
    pieces = zip(states.flatten(0, -2).split(size), targets.flatten().split(size), strict=True)
    total = torch.stack([checkpoint(piece_loss, *piece, use_reentrant=False) for piece in pieces]).sum()
    return _per_token(total, targets, count)
