"""Chunked attention over whole chunks as two cuDNN passes: each chunk on itself, and on the chunk before.

The passes are joined by their log-sum-exps. Given the joined output and log-sum-exp, the backward pass of each gives
exactly its share of the gradients. Axes: n chunks, H heads, C tokens in a chunk, d head size.
"""

from typing import Any

import torch
from torch import Tensor

from ..base_masks import Segments
from .masks import FastMask
from .switch import card_for

SHORTEST = 512  # cuDNN takes 0.1 s to plan each new shape, which small chunks would not repay


def two_passes_apply(query: Tensor, lengths: list[int]) -> bool:
    """Whether cuDNN is the fastest way through segments of these lengths. It is on Hopper, if they are all alike."""
    alike = len(set(lengths)) == 1 and lengths[0] >= SHORTEST and lengths[0] % 128 == 0
    return card_for(query) == 9 and query.shape[-1] in (64, 128) and alike and torch.backends.cuda.cudnn_sdp_enabled()


def _forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, scale=scale)[:2]


def _backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> Any:
    seed, size = q.new_empty((), dtype=torch.long), q.shape[2]  # without dropout, the seed is not read
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        grad, q, k, v, out, lse, seed, seed, None, None, None, size, size, 0.0, causal, scale=scale
    )


class _TwoPasses(torch.autograd.Function):
    """On [n, H, C, d]. Each of `pairs` is a run of chunks that look back, and the run that they look at."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, pairs: list[tuple[slice, slice]], scale: float) -> Tensor:
        out, lse = _forward(q, k, v, True, scale)
        for later, earlier in pairs:
            far_out, far_lse = _forward(q[later], k[earlier], v[earlier], False, scale)
            out[later].lerp_(far_out, torch.sigmoid(far_lse - lse[later]).to(out.dtype))
            lse[later] = torch.logaddexp(lse[later], far_lse)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.pairs, ctx.scale = pairs, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        q, k, v, out, lse = ctx.saved_tensors
        grad = grad if grad.stride() == out.stride() else torch.empty_like(out).copy_(grad)
        dq, dk, dv = _backward(grad, q, k, v, out, lse, True, ctx.scale)
        for later, earlier in ctx.pairs:
            far = _backward(grad[later], q[later], k[earlier], v[earlier], out[later], lse[later], False, ctx.scale)
            for total, share in zip((dq[later], dk[earlier], dv[earlier]), far, strict=True):
                total += share
        return dq, dk, dv, None, None


def attend_in_two_passes(query: Tensor, key: Tensor, value: Tensor, lookbacks: list[int], scale: float) -> Tensor:
    """Attention on [tokens, H, d], cut into one equal chunk for each of `lookbacks`. A document begins at each 0."""
    starts = [index for index, lookback in enumerate(lookbacks) if not lookback]
    documents = zip(starts, [*starts[1:], len(lookbacks)], strict=True)
    pairs = [(slice(start + 1, end), slice(start, end - 1)) for start, end in documents if end - start > 1]
    q, k, v = (x.contiguous().unflatten(0, (len(lookbacks), -1)).transpose(1, 2) for x in (query, key, value))
    return _TwoPasses.apply(q, k, v, pairs, scale).transpose(1, 2).flatten(0, 1)


class FastChunkedMask(FastMask):
    """RNJ-1's mask, which tries the two passes first."""

    def attend_in_place(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor | None:
        if segments.keys is None and len(k) == len(q) and two_passes_apply(q, segments.lengths):
            return attend_in_two_passes(q, k, v, segments.lookbacks, scale)
        return super().attend_in_place(q, k, v, segments, scale)
