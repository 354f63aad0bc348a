"""A lazy mask that attends with the fastest kernel that applies. sdpa.py and chunks.py create it.

A `LazyMask` keeps the rule of a mask in place of a tensor. For a long call it cuts the tokens into segments: runs that
see themselves causally, and a number of keys before them. The base class makes one SDPA call for each segment.
"""

from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..base_masks import LazyMask, Segments, attend_by_segment
from .switch import flash_applies, hopper_kernels_apply, retry_without_kernels

with suppress(ImportError):  # without Triton, `hopper_kernels_apply` is never true
    from .kernel_segments import attend_in_tiles, plan_tiles, tiles_apply


def attend_by_varlen(query: Tensor, key: Tensor, value: Tensor, segments: Segments, **options: Any) -> Tensor:
    """`attend_by_segment` in one call of PyTorch's own FlashAttention kernel for variable lengths."""
    *packed_starts, packed_length = accumulate(segments.key_lengths, initial=0)
    keys_lie_end_to_end = packed_length == len(key) and packed_starts == segments.key_starts
    if not keys_lie_end_to_end:
        key = key.index_select(0, segments.seen_keys)
        value = value.index_select(0, segments.seen_keys)
    window = {}
    if segments.window:
        window = {"window_size_left": segments.window - 1, "window_size_right": 0}
    output, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cum_seq_q=segments.varlen["cu_seq_lens_q"],
        cum_seq_k=segments.varlen["cu_seq_lens_k"],
        max_q=segments.varlen["max_length_q"],
        max_k=segments.varlen["max_length_k"],
        dropout_p=options["dropout"],
        is_causal=True,
        return_debug_mask=False,
        scale=options["scaling"],
        **window,
    )
    return output


class FastMask(LazyMask):
    """Uses our Triton kernels on Hopper, and PyTorch's kernel for variable lengths from Ampere on."""

    @retry_without_kernels
    def attend_in_place(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
    ) -> Tensor | None:
        """Attention on [tokens, heads, head size] with the padding left where it is, or None if no kernel can."""
        if not (hopper_kernels_apply(query) and tiles_apply(query, key)):
            return None
        plan_key = "tiles", id(segments)  # all layers that share this mask share the plan
        if plan_key not in self.plans:
            self.plans[plan_key] = plan_tiles(segments)
        tiles = self.plans[plan_key]
        if tiles is None:
            return None
        return attend_in_tiles(query, key, value, tiles, scale)

    @staticmethod
    def attend_to_real(query: Tensor, key: Tensor, value: Tensor, segments: Segments, **options: Any) -> Tensor:
        """Attention on [tokens, heads, head size], from which the padding has been taken out."""
        attend = attend_by_varlen if flash_applies(query) else attend_by_segment
        return attend(query, key, value, segments, **options)
