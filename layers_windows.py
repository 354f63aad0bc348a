"""Attention within windows, for the towers. Stock makes one call a window, and reads the device in every layer."""

from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.muse_spark.modeling_muse_spark import apply_rotary_pos_emb_vision

from .kernels_switch import flash_applies, on_hopper

with suppress(ImportError):  # then `on_hopper` is never true
    from .kernels_rows import rotate
    from .kernels_windows import attend_in_windows, window_tiles


class Windows:
    """Runs of tokens that attend only among themselves. A tower hands this to its layers in place of `cu_seqlens`."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self.device = lengths, device
        self.bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)

    @cached_property
    def by_length(self) -> tuple[list[Tensor], Tensor]:
        """For each length the tokens of its windows, [windows, length], and the order that undoes their joining."""
        starts = defaultdict(list)
        for end, length in zip(accumulate(self.lengths), self.lengths, strict=True):
            starts[length].append(end - length)
        groups = [(torch.tensor(at)[:, None] + torch.arange(length)).to(self.device) for length, at in starts.items()]
        return groups, torch.cat([group.flatten() for group in groups]).argsort()

    @cached_property
    def tiles(self) -> Tensor:
        """The windows as the Triton kernel reads them."""
        return window_tiles(self.lengths, self.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rotary: Any = None) -> Tensor:
        """From [tokens, heads, head size] to [tokens, width]: one call on a GPU, and else one for each length."""
        fast = on_hopper(query) and not torch.compiler.is_compiling()
        if rotary is not None and fast:
            query, key = rotate(query, *rotary), rotate(key, *rotary)
        elif rotary is not None:
            query, key = apply_rotary_pos_emb_vision(query, key, *rotary)
        if fast and query.shape[-1] in (72, 80, 88, 96) and not any(x.requires_grad for x in (query, key, value)):
            return attend_in_windows(query, key, value, self.tiles.to(query.device)).flatten(1)
        if flash_applies(query):
            bounds, longest = self.bounds.to(query.device), max(self.lengths)
            sizes = bounds, bounds, longest, longest
            return torch.ops.aten._flash_attention_forward(query, key, value, *sizes, 0.0, False, False)[0].flatten(1)
        groups, order = self.by_length
        stacked = ([x[group.to(x.device)].transpose(1, 2) for x in (query, key, value)] for group in groups)
        mixed = [F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1) for q, k, v in stacked]
        return torch.cat(mixed)[order.to(query.device)].flatten(1)
