"""Attention within windows, in one call, for the encoders of pictures and sound.

A window is a run of tokens that attend only among themselves. The base class makes an SDPA call for each length.
"""

from contextlib import suppress
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from ..omni_windows import Rotary, Windows
from .switch import flash_applies, hopper_kernels_apply, retry_without_kernels

with suppress(ImportError):  # without Triton, `hopper_kernels_apply` is never true
    from .kernel_rotate import rotate
    from .kernel_windows import HEAD_SIZES, attend_in_windows, window_tiles


class FastWindows(Windows):
    """Uses our Triton kernels on Hopper, and PyTorch's kernel for variable lengths from Ampere on."""

    @cached_property
    def tiles(self) -> Tensor:
        """The table of tiles that our kernel reads."""
        return window_tiles(self.lengths, self.device)

    @cached_property
    def bounds(self) -> Tensor:
        """Where each window starts, and where the last one ends."""
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=self.device)

    @retry_without_kernels
    def attend(self, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary | None = None) -> Tensor:
        """From [tokens, heads, head size] to [tokens, width]."""
        uses_triton = hopper_kernels_apply(query) and not torch.compiler.is_compiling()
        if rotary is not None:
            rotation = rotate if uses_triton else self.rotate
            query = rotation(query, *rotary)
            key = rotation(key, *rotary)

        needs_grad = query.requires_grad or key.requires_grad or value.requires_grad
        if uses_triton and query.shape[-1] in HEAD_SIZES and not needs_grad:
            return attend_in_windows(query, key, value, self.tiles.to(query.device)).flatten(1)
        if flash_applies(query):
            return self._attend_with_flash(query, key, value).flatten(1)
        return super().attend(query, key, value)

    def _attend_with_flash(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        bounds = self.bounds.to(query.device)
        longest = max(self.lengths)
        output, *_ = torch.ops.aten._flash_attention_forward(
            query,
            key,
            value,
            cum_seq_q=bounds,
            cum_seq_k=bounds,
            max_q=longest,
            max_k=longest,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
        )
        return output
