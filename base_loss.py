"""The next-token loss of all our models.

With a large vocabulary, the logits of a batch can take more memory than the rest of a training step. The loss is then
computed in chunks: the head runs on a few tokens at a time, and runs on them again in the backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

IGNORED = -100  # the label of a token that is not learnt
LOGITS_PER_CHUNK = 2**27  # 512 MiB in fp32, or about 1,000 tokens of a 128k vocabulary
ALL_LOGITS = 0  # the value of Transformers' `logits_to_keep` that keeps every position


class HeadInputs(Protocol):
    """What a head turns into logits: a tensor of final hidden states, or a record of several that splits like one."""

    def flatten(self, start_dim: int, end_dim: int, /) -> "HeadInputs": ...

    def split(self, size: int, /) -> Sequence["HeadInputs"]: ...


Head = Callable[[Any], Tensor]  # from some `HeadInputs` to logits


def cap_logits(logits: Tensor, scale: float = 1.0, softcap: float | None = None) -> Tensor:
    """Scale the logits, then squash them into (-softcap, softcap)."""
    if scale != 1:
        logits = logits * scale
    if softcap is not None:
        logits = torch.tanh(logits / softcap) * softcap
    return logits


def tokens_per_chunk(vocab_size: int) -> int:
    """How many tokens' logits are held at once."""
    return max(1, LOGITS_PER_CHUNK // vocab_size)


def shift_left(labels: Tensor) -> Tensor:
    """Give each position the label of the next one. The last position has nothing to predict."""
    return F.pad(labels[..., 1:], (0, 1), value=IGNORED)


def _summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    # In fp32, because a bf16 log-softmax over a large vocabulary is off in the second digit.
    logits = logits.flatten(0, -2).float()
    targets = targets.flatten().to(logits.device)
    return F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")


def _divide_by_count(total: Tensor, targets: Tensor, count: Tensor | int | None) -> Tensor:
    """Divide by `count`, or without one by the number of targets. With no target at all the result is 0, not NaN."""
    if count is None:
        count = (targets != IGNORED).sum()
    return total / torch.as_tensor(count, device=total.device).clamp_min(1)


def chunked_loss(
    head: Head, states: HeadInputs, targets: Tensor, vocab_size: int, count: Tensor | int | None = None
) -> Tensor:
    """The mean cross-entropy of `head(states)`, with only one chunk of the logits in memory at a time.

    `head` is only ever called, so it may be adapted, quantised, sharded or offloaded. `count` replaces the number of
    targets when an optimizer step spans several batches.
    """

    def chunk_loss(chunk_states: HeadInputs, chunk_targets: Tensor) -> Tensor:
        return _summed_cross_entropy(head(chunk_states), chunk_targets)

    chunk_size = tokens_per_chunk(vocab_size)
    state_chunks = states.flatten(0, -2).split(chunk_size)
    target_chunks = targets.flatten().split(chunk_size)
    losses = [
        checkpoint(chunk_loss, chunk_states, chunk_targets, use_reentrant=False)
        for chunk_states, chunk_targets in zip(state_chunks, target_chunks, strict=True)
    ]
    return _divide_by_count(torch.stack(losses).sum(), targets, count)


class LossPlan:
    """Decides, for one forward call, which logits are returned and how the loss is computed.

    It removes the loss's own arguments, `shift_labels` and `num_items_in_batch`, from the call's `kwargs`.

    Attributes:
        targets: The token that each position should predict, or None without labels.
        count: The number of targets in the whole optimizer step, if the caller gave it.
        logits_to_keep: What the caller asked for. By default that is `ALL_LOGITS`, but None, for no logits, if they
            would exceed one chunk and a backward pass may follow.
    """

    def __init__(
        self, labels: Tensor | None, logits_to_keep: int | Tensor | None, vocab_size: int, kwargs: dict[str, Any]
    ) -> None:
        self.vocab_size = vocab_size
        self.count = kwargs.pop("num_items_in_batch", None)
        self.targets = kwargs.pop("shift_labels", None)
        if self.targets is None and labels is not None:
            self.targets = shift_left(labels)

        self.logits_to_keep = logits_to_keep
        if logits_to_keep is None and not self._needs_chunks():
            self.logits_to_keep = ALL_LOGITS

    def _needs_chunks(self) -> bool:
        if self.targets is None or not torch.is_grad_enabled():
            return False
        return self.targets.numel() * self.vocab_size > LOGITS_PER_CHUNK

    def loss(self, logits: Tensor | None, head: Head, states: HeadInputs) -> Tensor | None:
        """The loss over every target: from `logits` if they cover all positions, and otherwise from `head(states)`."""
        if self.targets is None:
            return None
        keeps_all = isinstance(self.logits_to_keep, int) and self.logits_to_keep == ALL_LOGITS
        if logits is not None and keeps_all:
            return _divide_by_count(_summed_cross_entropy(logits, self.targets), self.targets, self.count)
        return chunked_loss(head, states, self.targets, self.vocab_size, self.count)

    def share(self, batch_loss: Tensor) -> Tensor:
        """Weight a mean over this batch, such as a router's loss, by the batch's share of the step's targets."""
        if self.count is None or self.targets is None:
            return batch_loss
        batch_count = (self.targets != IGNORED).sum()
        fraction = _divide_by_count(batch_count, self.targets, self.count)
        return batch_loss * fraction.to(batch_loss.device)
