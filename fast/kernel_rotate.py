# mypy: allow-untyped-defs
"""Rotary positions in Triton, as one pass over memory. It computes in fp32."""

from typing import Any

import torch
from torch import Tensor

from .kernel_launch import launch, tl, triton, try_backward_first


@triton.jit
def _rotate_kernel(
    inputs, cos, sin, outputs, token_stride,
    SIGN: tl.constexpr, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program rotates all heads of one token. Column i turns with column HALF + i, and the rest is copied."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, BLOCK_COLUMNS)
    sources = inputs + token * token_stride + heads * HEAD_SIZE + columns  # [BLOCK_HEADS, BLOCK_COLUMNS]
    targets = outputs + (token * HEADS + heads) * HEAD_SIZE + columns
    in_half = (heads < HEADS) & (columns < HALF)

    angles = token * 2 * HALF + columns
    cosines = tl.load(cos + angles, columns < HALF).to(tl.float32)
    sines = tl.load(sin + angles, columns < HALF).to(tl.float32) * SIGN
    first = tl.load(sources, in_half).to(tl.float32)
    second = tl.load(sources + HALF, in_half).to(tl.float32)
    tl.store(targets, first * cosines - second * sines, in_half)
    tl.store(targets + HALF, second * cosines + first * sines, in_half)

    for start in tl.static_range(2 * HALF, HEAD_SIZE, BLOCK_COLUMNS):
        in_head = (heads < HEADS) & (start + columns < HEAD_SIZE)
        tl.store(targets + start, tl.load(sources + start, in_head), in_head)


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is the opposite rotation, for which `sign` is -1."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
        ctx.opposite_rotation = cos, sin, -sign
        if not inputs[0].is_contiguous():  # tokens may lie apart, but each token's heads must lie together
            inputs = inputs.contiguous()
        tokens, heads, head_size = inputs.shape
        half = cos.shape[-1] // 2
        outputs = inputs.new_empty(inputs.shape)
        launch(
            _rotate_kernel, (tokens,), inputs, cos, sin, outputs, inputs.stride(0),
            SIGN=sign, HEADS=heads, HEAD_SIZE=head_size, HALF=half,
            BLOCK_HEADS=triton.next_power_of_2(heads), BLOCK_COLUMNS=triton.next_power_of_2(half),
        )  # fmt: skip
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Rotate.apply(grad, *ctx.opposite_rotation), None, None, None


@try_backward_first
def rotate(inputs: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first columns of [tokens, heads, head size], as many as `cos` and `sin` have.

    Those two are [tokens, rotated columns], and their second half repeats their first.
    """
    return _Rotate.apply(inputs, cos.contiguous(), sin.contiguous(), 1)
