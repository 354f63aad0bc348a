"""Attention within windows, for the towers: the encoders of pictures, video and sound in Muse Spark and Qwen3-Omni.

A tower lays the tokens of all its inputs end to end, and a window is a run of them that attend only to each other.
Transformers' towers make one attention call for each window, and read the windows' bounds back from the device in
every layer. Ours plan the windows once, on the CPU. fast/windows.py subclasses `Windows` with kernels for the GPU.
"""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .base_attention import rotate

Rotary = tuple[Tensor, Tensor]  # cos and sin, each [tokens, head size], as Transformers passes them


class WindowGroups(NamedTuple):
    """The windows, grouped by length, so that each group is an ordinary batch."""

    token_indices: list[Tensor]  # for each group, [windows, length]
    original_order: Tensor  # puts the groups' tokens, laid end to end, back in the order of the input


class Windows:
    """The lengths of the windows, in order. A tower hands this to its layers in place of `cu_seqlens`."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self.device = device

    @cached_property
    def groups(self) -> WindowGroups:
        """Worked out in the first layer, and reused by the others."""
        starts_by_length = defaultdict(list)
        start = 0
        for length in self.lengths:
            starts_by_length[length].append(start)
            start += length

        token_indices = []
        for length, starts in starts_by_length.items():
            indices = torch.tensor(starts)[:, None] + torch.arange(length)
            token_indices.append(indices.to(self.device))
        grouped_order = torch.cat([indices.flatten() for indices in token_indices])
        return WindowGroups(token_indices, grouped_order.argsort())

    def rotate(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Apply rotary positions to [tokens, heads, head size]. This is done in fp32, as in Transformers' towers."""
        return rotate(states.float(), cos[:, None].float(), sin[:, None].float()).to(states.dtype)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary | None = None) -> Tensor:
        """From [tokens, heads, head size] to [tokens, width], with one attention call for each length of window."""
        if rotary is not None:
            query = self.rotate(query, *rotary)
            key = self.rotate(key, *rotary)

        outputs = []
        for indices in self.groups.token_indices:
            indices = indices.to(query.device)
            output = F.scaled_dot_product_attention(  # [windows, heads, length, head size]
                query[indices].transpose(1, 2), key[indices].transpose(1, 2), value[indices].transpose(1, 2)
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs)[self.groups.original_order.to(query.device)].flatten(1)
