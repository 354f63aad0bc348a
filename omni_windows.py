"""Attention within windows, for the towers. Stock makes one call a window, and reads the device in every layer."""

from collections import defaultdict
from functools import cached_property
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from .base_attention import rotate

Rotary = tuple[Tensor, Tensor]  # cos and sin


class Windows:
    """Runs of tokens that attend only among themselves. A tower hands this to its layers in place of `cu_seqlens`."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self.device = lengths, device

    @cached_property
    def by_length(self) -> tuple[list[Tensor], Tensor]:
        """For each length the tokens of its windows, [windows, length], and the order that undoes their joining."""
        starts = defaultdict(list)
        for end, length in zip(accumulate(self.lengths), self.lengths, strict=True):
            starts[length].append(end - length)
        groups = [(torch.tensor(at)[:, None] + torch.arange(length)).to(self.device) for length, at in starts.items()]
        return groups, torch.cat([group.flatten() for group in groups]).argsort()

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """In fp32, as the stock towers do."""
        return rotate(x.float(), cos[:, None].float(), sin[:, None].float()).to(x.dtype)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary | None = None) -> Tensor:
        """From [tokens, heads, head size] to [tokens, width], in one call for each length."""
        query, key = (x if rotary is None else self.rotate(x, *rotary) for x in (query, key))
        groups, order = self.by_length
        stacked = ([x[group.to(x.device)].transpose(1, 2) for x in (query, key, value)] for group in groups)
        mixed = [F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1) for q, k, v in stacked]
        return torch.cat(mixed)[order.to(query.device)].flatten(1)
