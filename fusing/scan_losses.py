"""Losses by passage of the user's data, and the paired comparisons of them on which `oblivion scan` decides.

It also makes the control that any use of a second model must beat: a model mixed with how often each token occurs in
the data. Mixing almost anything into an overconfident model lowers its loss, and the control shows how far that goes.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..utils.statistics import Estimate, mean_and_interval

MIN_PASSAGES = 6  # with fewer, even a win on every passage could be chance, though a bootstrap would call it certain
SHARES = torch.linspace(0, 0.98, 50)  # those that `best_share` tries
PSEUDOCOUNT = 0.01  # so that the control gives some probability to a token that it never saw


@dataclass(eq=False)
class Losses:
    """Each passage's summed loss, and its size: bits and bytes, or nats and tokens. Both are [passages]."""

    totals: Tensor
    sizes: Tensor
    # The advice asks the same question several times, and a bootstrap is slow.
    _gains: dict["Losses", Estimate] = field(default_factory=dict, init=False, repr=False)

    @property
    def mean(self) -> float:
        """The loss for each unit of size."""
        return (self.totals.sum() / self.sizes.sum()).item()

    def gain_over(self, other: "Losses") -> Estimate:
        """How far `mean` is below that of `other`, which was measured on the same passages."""
        if other not in self._gains:
            self._gains[other] = self._estimate_gain(other)
        return self._gains[other]

    def _estimate_gain(self, other: "Losses") -> Estimate:
        # Sizes can differ a little between models. For instance, one without BOS does not predict a text's first token.
        scaled_totals = self.totals * other.sizes.sum() / self.sizes.sum()
        gain = mean_and_interval(other.totals - scaled_totals, other.sizes)
        if len(self.totals) < MIN_PASSAGES:
            return Estimate(gain.mean, None)
        return gain

    def clearly_beats(self, other: "Losses") -> bool:
        """Whether the whole 95% interval of the gain is above zero."""
        if not self.is_ahead_of(other):
            return False
        interval = self.gain_over(other).interval
        return interval is not None and interval[0] > 0

    def is_ahead_of(self, other: "Losses") -> bool:
        """Whether the mean is lower, if only by chance."""
        return self.mean < other.mean


def mix(log_probs: Tensor, log_ratios: Tensor, share: Tensor) -> Tensor:
    """log((1 - share) p + share q) for each token, from log p and log(q / p)."""
    return log_probs + torch.logaddexp((1 - share).log(), share.log() + log_ratios)


def best_share(log_probs: Tensor, log_ratios: Tensor) -> Tensor:
    """The one share for all tokens at which `mix` is highest. It is chosen in hindsight, which flatters it a little."""
    return SHARES[mix(log_probs, log_ratios, SHARES[:, None]).sum(1).argmax()]


def control_log_probs(log_probs: Tensor, token_ids: Tensor, counts: Tensor) -> Tensor:
    """The control's log-probabilities of `token_ids`, from a model's, and each token's count elsewhere in the data."""
    frequencies = (counts + PSEUDOCOUNT) / (counts + PSEUDOCOUNT).sum()
    log_ratios = frequencies[token_ids].log() - log_probs
    return mix(log_probs, log_ratios, best_share(log_probs, log_ratios))
