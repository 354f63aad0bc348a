"""Means over tokens, with intervals."""

import torch
from torch import Tensor

RESAMPLES = 2000


def mean_and_interval(totals: Tensor, counts: Tensor) -> tuple[float, list[float] | None]:
    """Each entry is one passage. The interval holds 95% of resamples of those, and with one passage it is None."""
    mean, generator = (totals.sum() / counts.sum()).item(), torch.Generator().manual_seed(0)
    if len(totals) < 2:
        return mean, None
    draws = (torch.randint(len(totals), totals.shape, generator=generator) for _ in range(RESAMPLES))
    means = torch.stack([totals[drawn].sum() / counts[drawn].sum() for drawn in draws])
    return mean, means.quantile(means.new_tensor([0.025, 0.975])).tolist()
