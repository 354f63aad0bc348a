"""Means with confidence intervals, for the reports of `eval` and `scan`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BOOTSTRAP_RESAMPLES = 2000
INTERVAL_QUANTILES = (0.025, 0.975)
Z_95 = 1.96  # 95% of a normal distribution lies within so many standard deviations
Z_POWER = 0.84  # and 80% of it lies below so many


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


def accuracy_and_interval(credits: Sequence[float]) -> Estimate:
    """The mean of each question's credit, which lies from 0 to 1, with Wilson's interval."""
    count = len(credits)
    mean = sum(credits) / count
    centre = (count * mean + Z_95**2 / 2) / (count + Z_95**2)
    half_width = Z_95 * math.sqrt(count * mean * (1 - mean) + Z_95**2 / 4) / (count + Z_95**2)
    return Estimate(mean, [max(0.0, centre - half_width), min(1.0, centre + half_width)])


def accuracy_lead(credits: Sequence[float], other_credits: Sequence[float]) -> Estimate:
    """How far one accuracy lies above another on the same questions, with the interval of Bonett and Price.

    That adds one win and one loss to the counts. A bootstrap would be certain of a tie after a few equal answers.
    """
    differences = [credit - other for credit, other in zip(credits, other_credits, strict=True)]
    wins = sum(difference for difference in differences if difference > 0)
    losses = -sum(difference for difference in differences if difference < 0)
    count = len(differences) + 2
    win_rate = (wins + 1) / count
    loss_rate = (losses + 1) / count
    centre = win_rate - loss_rate
    half_width = Z_95 * math.sqrt((win_rate + loss_rate - centre**2) / count)
    interval = [max(-1.0, centre - half_width), min(1.0, centre + half_width)]
    return Estimate((wins - losses) / len(differences), interval)


def rows_to_detect(gap: float, interval: Sequence[float], rows: int) -> int:
    """How many rows would show a true `gap` four times in five, if so many `rows` gave this interval."""
    low, high = interval
    standard_error = (high - low) / (2 * Z_95)
    return math.ceil(rows * ((Z_95 + Z_POWER) * standard_error / gap) ** 2)
