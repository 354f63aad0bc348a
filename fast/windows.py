"""The towers' attention within windows, in one call."""

from contextlib import suppress
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from ..omni_windows import Rotary, Windows
from .switch import flash_applies, on_hopper, stepping_aside

with suppress(ImportError):  # then `on_hopper` is never true
    from .kernel_rotate import rotate
    from .kernel_windows import attend_in_windows, window_tiles


class FastWindows(Windows):
    """Our Triton kernels on Hopper, and PyTorch's variable-length kernel from Ampere on."""

    @cached_property
    def tiles(self) -> Tensor:
        return window_tiles(self.lengths, self.device)

    @cached_property
    def bounds(self) -> Tensor:
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=self.device)

    @stepping_aside
    def attend(self, query: Tensor, key: Tensor, value: Tensor, rotary: Rotary | None = None) -> Tensor:
        fast = on_hopper(query) and not torch.compiler.is_compiling()
        if rotary is not None:
            query, key = ((rotate if fast else self.rotate)(x, *rotary) for x in (query, key))
        if fast and query.shape[-1] in (72, 80, 88, 96) and not any(x.requires_grad for x in (query, key, value)):
            return attend_in_windows(query, key, value, self.tiles.to(query.device)).flatten(1)
        if not flash_applies(query):
            return super().attend(query, key, value)
        sizes = *[self.bounds.to(query.device)] * 2, *[max(self.lengths)] * 2
        return torch.ops.aten._flash_attention_forward(query, key, value, *sizes, 0.0, False, False)[0].flatten(1)
