"""A vote on our Triton kernels.

`Vote` calls these functions first. Each returns None where its kernels do not apply, and the vote then does the work in
plain PyTorch.
"""

from contextlib import suppress

import torch
from torch import Tensor

from ..oblivion_vote import MIN_TOTAL, Ballot, Vote
from .switch import retry_without_kernels, triton_applies

with suppress(ImportError):  # without Triton, `triton_applies` is never true
    from .kernel_vote import compare_predictions, mix_ballot


def _kernels_take(host_logits: Tensor, *others: Tensor) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or type(host_logits) is not Tensor:
        return False
    if not triton_applies(host_logits) or not host_logits.is_contiguous() or len(host_logits) == 0:
        return False
    return all(tensor.device == host_logits.device and tensor.is_contiguous() for tensor in others)


class FastVote:
    """The two steps of a vote that go over the whole vocabulary."""

    @staticmethod
    @retry_without_kernels
    def compare(vote: Vote, host_logits: Tensor, donor_states: Tensor) -> tuple[Tensor, Tensor] | None:
        """The ratio and the confidences of a donor that reads the host's tokens."""
        tables = vote.host_groups, vote.host_keeps, vote.donor_groups
        if not _kernels_take(host_logits, *tables) or host_logits.shape[1] > len(vote.host_groups):
            return None
        if torch.are_deterministic_algorithms_enabled():  # the kernel adds up a group in no fixed order
            return None
        donor_logits = vote.donor_logits(donor_states).to(host_logits.device).contiguous()
        return compare_predictions(host_logits, donor_logits, *tables, MIN_TOTAL)

    @staticmethod
    @retry_without_kernels
    def mix(host_logits: Tensor, ballot: Ballot) -> Tensor | None:
        """The host's logits with one vote mixed in."""
        if not _kernels_take(host_logits, ballot.ratio, ballot.weight):
            return None
        return mix_ballot(host_logits, ballot.ratio, ballot.weight)
