"""A vote: a whole donor model predicts the next token too, and its prediction is mixed into the host model's.

    p = (1 - w) * p_host + w * q

The weight w is learnt, and differs from token to token. q is the donor's prediction, carried over to the host's
vocabulary. For that, host tokens are grouped by the donor token with which their text begins. The donor says how likely
each group is, and the host's own probabilities share that out within the group. The donor cannot spell the host's
special tokens, so those keep the probability that the host gave them.

Axes: N tokens, V the host's vocabulary, H the host's width, D the donor's width.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

from .base_loss import cap_logits, tokens_per_chunk
from .configuration_oblivion import SeamConfig
from .oblivion_text import MIN_PROBABILITY, DonorText

CONFIDENCE_FEATURES = 3  # how sure the host is, how sure the donor is, and how far they agree
LOGIT_COPIES = 8  # a vote holds about this many tensors as large as the logits at once
MIN_TOTAL = 1e-15  # a donor whose covers add up to less has no opinion, and repeats the host's


@dataclass
class VoteInputs:
    """All that the head of a voting fusion reads. Every tensor has the same leading axes, [rows, tokens] or [N].

    It can be indexed, flattened and split along those axes as a tensor can, so that a loss can work a chunk at a time.
    """

    host_states: Tensor  # [..., H], the host's final hidden states
    donor_states: dict[str, Tensor]  # [..., D] for each seam that votes, in the order of the seams
    gates: dict[str, Tensor]  # [..., 1] for each of those seams. A gate scales the weight w
    after_media: Tensor  # [..., 1], whether a picture, video or sound came before the token
    texts: dict[str, DonorText] = field(default_factory=dict)  # for those of the seams whose donors read text

    def map(self, change: Callable[[Tensor], Tensor]) -> "VoteInputs":
        """The inputs with `change` applied to each tensor."""
        return VoteInputs(
            host_states=change(self.host_states),
            donor_states={name: change(states) for name, states in self.donor_states.items()},
            gates={name: change(gate) for name, gate in self.gates.items()},
            after_media=change(self.after_media),
            texts={name: text.map(change) for name, text in self.texts.items()},
        )

    def flatten(self, start_dim: int, end_dim: int) -> "VoteInputs":
        """As `Tensor.flatten`."""
        return self.map(lambda tensor: tensor.flatten(start_dim, end_dim))

    def split(self, size: int) -> list["VoteInputs"]:
        """As `Tensor.split`, along the first axis."""
        host_states = self.host_states.split(size)
        donor_states = {name: states.split(size) for name, states in self.donor_states.items()}
        gates = {name: gate.split(size) for name, gate in self.gates.items()}
        after_media = self.after_media.split(size)
        text_indices = {name: text.index.split(size) for name, text in self.texts.items()}
        return [
            VoteInputs(
                host_states=host_states[index],
                donor_states={name: chunks[index] for name, chunks in donor_states.items()},
                gates={name: chunks[index] for name, chunks in gates.items()},
                after_media=after_media[index],
                texts={name: replace(self.texts[name], index=chunks[index]) for name, chunks in text_indices.items()},
            )
            for index in range(len(host_states))
        ]


class Ballot(NamedTuple):
    """One donor's vote on N tokens."""

    ratio: Tensor  # [N, V], q / p_host
    weight: Tensor  # [N, 1], w
    features: Tensor  # [N, H + D + CONFIDENCE_FEATURES], from which w was computed


class Vote(nn.Module):
    """A voting donor's head, its tables to the host's vocabulary, and the small map that weighs its vote.

    The weight is `gate * share * sigmoid(weigh(features))`. `share` and `weigh` each have two outputs: the first for
    plain text, and the second for text that follows media, which the donor cannot see. `share` starts at 0, so a donor
    is silent on any kind of text that it was never fitted on. A `weight` in the config takes the place of all that.

    Attributes:
        host_groups: For each host token, its group: a donor token's id, or the donor's vocabulary size for no group.
        host_keeps: For each host token, 1 if it keeps the host's probability. Both tables have one more entry, which
            serves any token that is added to the host later.
        donor_groups: For each donor token, the group to which its probability goes.
    """

    host_groups: Tensor
    host_keeps: Tensor
    donor_groups: Tensor

    # As the model is built, fast/install.py sets this attribute to the same arithmetic on Triton kernels.
    fast_parts = {"kernel": "FastVote"}
    kernel: Any = None

    def __init__(self, config: SeamConfig, host_width: int) -> None:
        super().__init__()
        head = config.head or {}
        donor = config.donor_config
        self.fixed_weight = config.weight
        self.logit_scale = head.get("scale", 1.0)
        self.logit_softcap = head.get("softcap")
        self.head = nn.Linear(donor.hidden_size, donor.vocab_size, bias=head.get("bias", False))
        self.weigh = nn.Linear(host_width + donor.hidden_size + CONFIDENCE_FEATURES, 2)
        self.share = nn.Parameter(torch.empty(2))
        self.host_groups = nn.Buffer(torch.empty(config.known_tokens + 1, dtype=torch.int32))
        self.host_keeps = nn.Buffer(torch.empty(config.known_tokens + 1, dtype=torch.int32))
        self.donor_groups = nn.Buffer(torch.empty(donor.vocab_size, dtype=torch.int32))

    def reset_parameters(self) -> None:
        """Make the vote silent, and fill the tables as if host and donor had one tokenizer."""
        known_tokens = len(self.host_groups) - 1
        no_group = len(self.donor_groups)
        host_ids = torch.arange(known_tokens + 1)
        donor_ids = torch.arange(len(self.donor_groups))
        donor_has_token = host_ids < min(known_tokens, len(donor_ids))
        initialization.zeros_(self.share)
        initialization.copy_(self.host_groups, host_ids.where(donor_has_token, no_group))
        initialization.copy_(self.host_keeps, ~donor_has_token)
        initialization.copy_(self.donor_groups, donor_ids.where(donor_ids < known_tokens, no_group))

    def donor_logits(self, donor_states: Tensor) -> Tensor:
        """The donor's logits, over its own vocabulary."""
        return cap_logits(self.head(donor_states), self.logit_scale, self.logit_softcap)

    def ratio(self, host_probs: Tensor, donor_states: Tensor, text: DonorText | None = None) -> Tensor:
        """q / p_host as [N, V], from the host's probabilities in fp32 and the donor's final hidden states.

        A donor that reads text may predict each token from several states, which `text` holds.
        """
        device = host_probs.device
        tokens, vocab_size = host_probs.shape
        keeps = _resize_table(self.host_keeps, vocab_size).to(device)

        host_groups = _resize_table(self.host_groups, vocab_size).to(device, torch.long).expand(tokens, -1)
        host_by_group = self._sum_by_group(host_probs, host_groups)
        if text is None:
            donor_probs = self.donor_logits(donor_states).to(device).softmax(-1, torch.float32)
            donor_groups = self.donor_groups.to(device, torch.long).expand(tokens, -1)
            donor_by_group = self._sum_by_group(donor_probs, donor_groups)
        else:
            donor_by_group = text.group_probabilities(self.donor_logits, self.donor_groups).to(device)

        # The donor's groups share the probability that the host did not give to the tokens that it keeps.
        available = 1 - (host_probs * keeps).sum(1, keepdim=True)
        total = donor_by_group[:, :-1].sum(1, keepdim=True)
        normaliser = available.clamp_min(0) / total.clamp_min(MIN_TOTAL)
        group_ratio = _divide(donor_by_group, host_by_group)
        in_group = host_groups[:1] < len(self.donor_groups)
        ratio = keeps + group_ratio.gather(1, host_groups).where(in_group, 0.0) * normaliser
        return ratio if text is None else ratio.where(total > MIN_TOTAL, 1.0)

    def _sum_by_group(self, probs: Tensor, groups: Tensor) -> Tensor:
        """[N, groups + 1]. The last column collects what is in no group."""
        # `scatter_add` needs an index for each row. `index_add` does not, but takes a tenth of a token's time on a CPU.
        return probs.new_zeros(len(probs), len(self.donor_groups) + 1).scatter_add_(1, groups, probs)

    def _compare(self, host_logits: Tensor, donor_states: Tensor, text: DonorText | None) -> tuple[Tensor, Tensor]:
        """The ratio, and the [N, CONFIDENCE_FEATURES] confidences."""
        if self.kernel is not None and text is None:
            compared = self.kernel.compare(self, host_logits, donor_states)
            if compared is not None:
                return compared
        host_probs = host_logits.softmax(-1, torch.float32)
        ratio = self.ratio(host_probs, donor_states, text)
        donor_probs = host_probs * ratio
        confidences = [
            (host_probs * host_probs).sum(1),
            (donor_probs * donor_probs).sum(1),
            (host_probs * donor_probs).sum(1),
        ]
        return ratio, torch.stack(confidences, dim=1)

    def forward(
        self,
        host_logits: Tensor,
        host_states: Tensor,
        donor_states: Tensor,
        gate: Tensor,
        after_media: Tensor,
        text: DonorText | None = None,
    ) -> Ballot:
        """This donor's vote on N tokens. `gate` and `after_media` are [N, 1]."""
        ratio, confidences = self._compare(host_logits, donor_states, text)
        normed_states = _rms_norm(host_states.to(ratio)), _rms_norm(donor_states.to(ratio))
        features = torch.cat([*normed_states, _log(confidences)], dim=1)
        scores = self.weigh(features.to(self.weigh.weight.dtype)).to(ratio)  # [N, 2]
        weights = _clamp_to_unit(self.share.to(ratio)) * scores.sigmoid()
        if self.fixed_weight is not None:
            weights = 0 * weights + self.fixed_weight  # DDP expects a gradient for the map even so
        weight = torch.where(after_media.to(ratio.device), weights[:, 1:], weights[:, :1])
        return Ballot(ratio, _clamp_to_unit(gate.to(ratio) * weight), features)


def cast_ballots(votes: Mapping[str, Vote], host_logits: Tensor, inputs: VoteInputs) -> dict[str, Ballot]:
    """The ballot of each donor in `inputs`, by seam name, for `host_logits` of [N, V]."""
    ballots = {}
    for name, donor_states in inputs.donor_states.items():
        gate = inputs.gates[name]
        text = inputs.texts.get(name)
        ballots[name] = votes[name](host_logits, inputs.host_states, donor_states, gate, inputs.after_media, text)
    return ballots


def mix_votes(votes: Mapping[str, Vote], host_logits: Tensor, inputs: VoteInputs) -> Tensor:
    """The host's logits with each vote mixed in, one after another.

    The mix is applied as a factor on the host's probabilities. With every weight at 0 that factor is exactly 1, so the
    logits are the host's, bit for bit.
    """
    chunk_size = tokens_per_vote_chunk(host_logits.shape[-1])
    logit_chunks = host_logits.flatten(0, -2).split(chunk_size)
    input_chunks = inputs.flatten(0, -2).split(chunk_size)
    mixed = [_mix_chunk(votes, logits, chunk) for logits, chunk in zip(logit_chunks, input_chunks, strict=True)]
    if len(mixed) == 1:  # as in each step of decoding, which is so spared a copy
        return mixed[0].view_as(host_logits)
    return torch.cat(mixed).view_as(host_logits)


def _mix_chunk(votes: Mapping[str, Vote], host_logits: Tensor, inputs: VoteInputs) -> Tensor:
    ballots = cast_ballots(votes, host_logits, inputs)
    if len(ballots) == 1:
        [(name, ballot)] = ballots.items()
        kernel = votes[name].kernel
        mixed = None if kernel is None else kernel.mix(host_logits, ballot)
        if mixed is not None:
            return mixed
    device = host_logits.device
    factor = host_logits.new_ones((), dtype=torch.float32)
    for ballot in ballots.values():
        factor = (1 - ballot.weight.to(device)) * factor + (ballot.weight * ballot.ratio).to(device)
    return (host_logits + _log(factor)).to(host_logits.dtype)


def tokens_per_vote_chunk(vocab_size: int) -> int:
    """How many tokens are voted on at once, so that memory stays bounded."""
    return tokens_per_chunk(LOGIT_COPIES * vocab_size)


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(MIN_PROBABILITY).log()


def _divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """The quotient of two probabilities."""
    if numerator.requires_grad or denominator.requires_grad:
        # In logarithms, since the gradient of a quotient would overflow where the host is sure.
        return (_log(numerator) - _log(denominator)).exp()
    return numerator / denominator.clamp_min(MIN_PROBABILITY)


def _rms_norm(states: Tensor) -> Tensor:
    return F.rms_norm(states, states.shape[-1:], eps=1e-6)


def _clamp_to_unit(value: Tensor) -> Tensor:
    """Clamp to [0, 1], with the gradient of the identity, so that training can bring a value back from either end."""
    return value.detach().clamp(0, 1) + (value - value.detach())


def _resize_table(table: Tensor, vocab_size: int) -> Tensor:
    """Fit a table by host token to a vocabulary that may have been resized. New tokens take the last entry."""
    if vocab_size <= len(table):
        return table[:vocab_size]
    return torch.cat([table, table[-1:].expand(vocab_size - len(table))])
