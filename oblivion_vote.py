"""A whole donor that reads the host's tokens and votes: p = (1 - w) p_host + w q, with a learnt w for each token.

q is the donor's prediction, over the host's vocabulary. The host's tokens are grouped by the donor's token with which
they begin. The donor says how likely each group is, and the host shares that out within the group. The host keeps what
it gave to its own special tokens, which the donor cannot spell.

Axes: N tokens, V the host's vocabulary, G groups: the donor's vocabulary, and one more for what belongs to none.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

from .base_loss import cap_logits, tokens_in_a_piece
from .configuration_oblivion import SeamConfig

CONFIDENCES = 3
TINY = 1e-30


class Ballot(NamedTuple):
    """One donor's say on N tokens: q / p_host, [N, V], the weight w, [N, 1], and what that was made from."""

    ratio: Tensor
    weight: Tensor
    features: Tensor


class Vote(nn.Module):
    """The donor's head, and the weight of its say.

    `weigh` and `share` have one entry for plain text, and one for text that follows media, which the donor cannot see.
    A share starts at 0, so a donor is silent wherever it was never fitted.
    """

    host_groups: Tensor
    host_keeps: Tensor
    donor_groups: Tensor

    def __init__(self, config: SeamConfig, host_width: int) -> None:
        super().__init__()
        head, donor = config.head or {}, config.donor_config
        self.cap = {name: head[name] for name in ("scale", "softcap") if name in head}
        self.head = nn.Linear(donor.hidden_size, donor.vocab_size, bias=head.get("bias", False))
        self.weigh = nn.Linear(host_width + donor.hidden_size + CONFIDENCES, 2)
        self.share = nn.Parameter(torch.empty(2))
        self.host_groups = nn.Buffer(torch.empty(config.known_tokens + 1, dtype=torch.int32))
        self.host_keeps = nn.Buffer(torch.empty(config.known_tokens + 1, dtype=torch.int32))
        self.donor_groups = nn.Buffer(torch.empty(donor.vocab_size, dtype=torch.int32))
        self.width = donor.hidden_size

    def reset_parameters(self) -> None:
        """Silent, and as if both parents had one tokenizer."""
        known, none = len(self.host_groups) - 1, len(self.donor_groups)
        host, donor = torch.arange(known + 1), torch.arange(none)
        shared = host < min(known, none)
        initialization.zeros_(self.share)
        initialization.copy_(self.host_groups, host.where(shared, none))
        initialization.copy_(self.host_keeps, ~shared)
        initialization.copy_(self.donor_groups, donor.where(donor < known, none))

    def ratio(self, p: Tensor, states: Tensor) -> Tensor:
        """q / p, where `p` is the host's prediction in fp32, and `states` are the donor's final ones."""
        logits = cap_logits(self.head(states), **self.cap).to(p.device)
        groups, keeps = (_fitted(x, p.shape[1]).to(p.device) for x in (self.host_groups, self.host_keeps))
        # With an index for each row. On a CPU, `index_add` would take a tenth of a token's time.
        groups, own = (x.to(p.device, torch.long).expand(len(p), -1) for x in (groups, self.donor_groups))
        empty = p.new_zeros(len(p), len(self.donor_groups) + 1)
        hosts = empty.scatter_add(1, groups, p)
        donors = empty.scatter_add(1, own, logits.softmax(-1, torch.float32))[:, :-1]
        left = (1 - (p * keeps).sum(1, keepdim=True)) / donors.sum(1, keepdim=True).clamp_min(TINY)
        # In logarithms, since a quotient's gradient would overflow where the host is sure.
        raised = (donors.clamp_min(TINY).log() - hosts[:, :-1].clamp_min(TINY).log()).exp() * left.clamp_min(0)
        return keeps + F.pad(raised, (0, 1)).gather(1, groups)

    def forward(self, p: Tensor, host_states: Tensor, states: Tensor, gate: Tensor, after_media: Tensor) -> Ballot:
        """`gate` and `after_media` are [N, 1]."""
        q = p * (ratio := self.ratio(p, states))
        overlaps = torch.stack([(p * p).sum(1), (q * q).sum(1), (p * q).sum(1)], dim=1).clamp_min(TINY).log()
        normed = (F.rms_norm(x.to(p), x.shape[1:], eps=1e-6) for x in (host_states, states))
        features = torch.cat([*normed, overlaps], dim=1)
        both = _within_range(self.share.to(p)) * self.weigh(features.to(self.weigh.weight.dtype)).to(p).sigmoid()
        weight = gate.to(p) * torch.where(after_media.to(p.device) > 0, both[:, 1:], both[:, :1])
        return Ballot(ratio, _within_range(weight), features)

    @staticmethod
    def ballots(votes: Sequence["Vote"], logits: Tensor, states: Tensor) -> list[Ballot]:
        """`states` holds side by side: the host's states, each donor's with its gate, and whether media came before."""
        widths = [width for vote in votes for width in (vote.width, 1)]
        host, *own, after_media = states.split([states.shape[1] - sum(widths) - 1, *widths, 1], dim=1)
        p = logits.softmax(-1, torch.float32)
        return [Ballot(*vote(p, host, *own[2 * n : 2 * n + 2], after_media)) for n, vote in enumerate(votes)]

    @staticmethod
    def mix(votes: Sequence["Vote"], logits: Tensor, states: Tensor) -> Tensor:
        """The host's logits, moved by each vote in turn. With every weight at 0 they are unchanged, bit for bit."""
        size, mixed = tokens_in_a_piece(8 * logits.shape[-1]), []  # a vote holds some 8 tensors of that size
        for piece, own in zip(logits.flatten(0, -2).split(size), states.flatten(0, -2).split(size), strict=True):
            factor = piece.new_ones((), dtype=torch.float32)
            for ratio, weight, _ in Vote.ballots(votes, piece, own):
                factor = (1 - weight.to(piece.device)) * factor + (weight * ratio).to(piece.device)
            mixed.append((piece + factor.clamp_min(TINY).log()).to(piece.dtype))
        return (torch.cat(mixed) if len(mixed) > 1 else mixed[0]).view_as(logits)


def _within_range(x: Tensor) -> Tensor:
    """From 0 to 1, with a gradient that can bring it back from the edge."""
    return x.detach().clamp(0, 1) + (x - x.detach())


def _fitted(table: Tensor, size: int) -> Tensor:
    """A table by host token, for a vocabulary that may have been resized since."""
    return table[:size] if size <= len(table) else torch.cat([table, table[-1:].expand(size - len(table))])
