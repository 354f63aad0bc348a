"""Means over tokens with confidence intervals, for the reports of `eval` and `scan`."""

from typing import NamedTuple

import torch
from torch import Tensor

BOOTSTRAP_RESAMPLES = 2000
INTERVAL_QUANTILES = (0.025, 0.975)


class Estimate(NamedTuple):
    """A mean, and how far it can be trusted."""

    mean: float
    interval: list[float] | None  # the ends of the 95% interval, or None if there is only one passage


def mean_and_interval(totals: Tensor, counts: Tensor) -> Estimate:
    """The mean per token, from each passage's sum of some quantity and its number of tokens. Both are [passages].

    The interval is a bootstrap over whole passages, since the tokens within one are not independent. Its seed is fixed.
    """
    mean = (totals.sum() / counts.sum()).item()
    if len(totals) < 2:
        return Estimate(mean, None)
    generator = torch.Generator().manual_seed(0)
    resampled_means = []
    for _ in range(BOOTSTRAP_RESAMPLES):
        passages = torch.randint(len(totals), totals.shape, generator=generator)
        resampled_means.append(totals[passages].sum() / counts[passages].sum())
    means = torch.stack(resampled_means)
    return Estimate(mean, means.quantile(means.new_tensor(INTERVAL_QUANTILES)).tolist())
