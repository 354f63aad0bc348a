"""Attention over segments by the fastest kernel that takes them."""

from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..base_masks import LazyMask, Segments, attend_by_segment
from .switch import flash_applies, on_hopper, stepping_aside

with suppress(ImportError):  # then `on_hopper` is never true
    from .kernel_segments import attend_in_tiles, tiles_apply, tiles_of


def attend_by_varlen(query: Tensor, key: Tensor, value: Tensor, segments: Segments, **options: Any) -> Tensor:
    """`attend_by_segment` in one call of PyTorch's own variable-length kernel."""
    if sum(segments.key_lengths) != len(key) or segments.key_starts != [0, *accumulate(segments.key_lengths)][:-1]:
        key, value = (x.index_select(0, segments.seen_keys) for x in (key, value))
    bounds = [segments.varlen[f"{name}_{side}"] for name in ("cu_seq_lens", "max_length") for side in "qk"]
    window = {"window_size_left": segments.window - 1, "window_size_right": 0} if segments.window else {}
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *bounds, options["dropout"], True, False, scale=options["scaling"], **window
    )[0]


class FastMask(LazyMask):
    """Our Triton kernels on Hopper, and PyTorch's variable-length kernel from Ampere on."""

    @stepping_aside
    def attend_in_place(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor | None:
        if not (on_hopper(q) and tiles_apply(q, k)):
            return None
        if (entry := ("tiles", id(segments))) not in self.plans:
            self.plans[entry] = tiles_of(segments)
        return None if self.plans[entry] is None else attend_in_tiles(q, k, v, self.plans[entry], scale)

    @staticmethod
    def attend_to_real(query: Tensor, key: Tensor, value: Tensor, segments: Segments, **options: Any) -> Tensor:
        attend = attend_by_varlen if flash_applies(query) else attend_by_segment
        return attend(query, key, value, segments, **options)
