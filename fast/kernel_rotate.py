# mypy: allow-untyped-defs
"""Rotary positions in Triton, as one pass over memory. It computes in fp32."""

from typing import Any

import torch
from torch import Tensor

from .kernel_launch import launch, rehearsed, tl, triton


@triton.jit
def _rotate_kernel(
    x, cos, sin, out, stride, SIGN: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    token, heads, columns = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None], tl.arange(0, SPAN)
    x, out = x + token * stride + heads * SIZE + columns, out + (token * HEADS + heads) * SIZE + columns
    inside, angles = (heads < HEADS) & (columns < HALF), token * 2 * HALF + columns
    c = tl.load(cos + angles, columns < HALF).to(tl.float32)
    s = tl.load(sin + angles, columns < HALF).to(tl.float32) * SIGN
    a, b = tl.load(x, inside).to(tl.float32), tl.load(x + HALF, inside).to(tl.float32)
    tl.store(out, a * c - b * s, inside)
    tl.store(out + HALF, b * c + a * s, inside)
    for rest in tl.static_range(2 * HALF, SIZE, SPAN):
        inside = (heads < HEADS) & (rest + columns < SIZE)
        tl.store(out + rest, tl.load(x + rest, inside), inside)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
        x, ctx.rest = x if x[0].is_contiguous() else x.contiguous(), (cos, sin, -sign)
        out, (tokens, heads, size) = x.new_empty(x.shape), x.shape
        spans = map(triton.next_power_of_2, (heads, half := cos.shape[-1] // 2))
        launch(_rotate_kernel, (tokens,), x, cos, sin, out, x.stride(0), sign, heads, size, half, *spans)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return _Rotate.apply(grad, *ctx.rest), None, None, None


@rehearsed
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates the first dimensions of [tokens, heads, size] by tables [tokens, those] whose two halves are alike."""
    return _Rotate.apply(x, cos.contiguous(), sin.contiguous(), 1)
