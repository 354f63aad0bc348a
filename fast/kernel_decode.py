# mypy: allow-untyped-defs
"""The products of one step of decoding, in Triton. They are bound by reading weights, and each launch costs 2 µs."""

import math
from typing import NamedTuple

from torch import Tensor

from .kernel_launch import await_inputs, early, launch, tl, triton
from .kernel_rows import activate

# A program's rows, the span of its pieces, how many of those it loads while the kernel before runs, and its warps.
PRODUCT, GATED, WIDE = [1, 2048, 1, 4], [2, 512, 1, 2], [2, 2048, 1, 8]  # wide rows have more than 8,192 values
# Where no small kernels lie between the products, other tiles are faster.
FUSED = {"in": [8, 1024, 1, 4], "out": [4, 1024, 4, 4], "gated": [2, 1024, 3, 4], "down": [1, 1024, 3, 2]}


class Norm(NamedTuple):
    """An RMS norm, times `offset + weight`. Without `eps` there is none."""

    weight: Tensor | None = None
    eps: float | None = None
    offset: float = 0.0


NO_NORM = Norm()


@triton.jit
def _pieces(matrix, ups, start: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr):
    columns = start + tl.arange(0, SPAN)
    at = tl.arange(0, ROWS)[:, None] * WIDTH + columns
    weights = tl.load(matrix + at, columns < WIDTH, 0, eviction_policy="evict_first")
    return weights, weights if ups is None else tl.load(ups + at, columns < WIDTH, 0, eviction_policy="evict_first")


@triton.jit
def _product_kernel(
    x, out, added, gain, eps, OFFSET: tl.constexpr, W0, W1, W2, W3, limit,
    END0: tl.constexpr, END1: tl.constexpr, END2: tl.constexpr,
    WIDTH: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, AHEAD: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS
    matrix, up_matrix = W0 + row * WIDTH, None if KIND is None else W1 + row * WIDTH
    if row >= END2:
        matrix = W3 + (row - END2) * WIDTH
    elif row >= END1:
        matrix = W2 + (row - END1) * WIDTH
    elif row >= END0:
        matrix = W1 + (row - END0) * WIDTH
    pieces, rows = (), row + tl.arange(0, ROWS)
    for start in tl.static_range(0, min(WIDTH, AHEAD * SPAN), SPAN):
        pieces += (_pieces(matrix, up_matrix, start, WIDTH, ROWS, SPAN),)  # type: ignore[assignment]
    await_inputs(EARLY)
    residual = 0.0 if added is None else tl.load(added + rows).to(tl.float32)
    totals = tl.zeros([ROWS, SPAN], tl.float32)
    ups, squares = totals, totals
    for n in tl.static_range((WIDTH + SPAN - 1) // SPAN):
        weights, up_weights = pieces[n] if n < AHEAD else _pieces(matrix, up_matrix, n * SPAN, WIDTH, ROWS, SPAN)
        columns = n * SPAN + tl.arange(0, SPAN)[None, :]
        inputs = tl.load(x + columns, columns < WIDTH, 0).to(tl.float32)
        squares += inputs * inputs
        if gain is not None:
            gains = tl.load(gain + columns, columns < WIDTH, 0).to(tl.float32)
            inputs *= gains if OFFSET == 0 else gains + OFFSET
        totals += weights.to(tl.float32) * inputs
        ups += up_weights.to(tl.float32) * inputs
    if eps is None:
        total, up = tl.sum(totals, 1), tl.sum(ups, 1)
    elif KIND is None:  # as one sum, since each makes the warps wait for each other
        total, square = tl.sum(tl.join(totals, squares), 1).split()
    else:
        sums, square = tl.sum(tl.join(tl.join(totals, ups), tl.join(squares, squares)), 1).split()
        total, up = sums.split()
        square, _ = square.split()
    scale = 1.0 if eps is None else tl.rsqrt(square / WIDTH + eps)
    total *= scale
    if KIND is not None:
        gate, _ = activate(total, KIND)
        total = tl.where(gate > limit, limit, gate) * tl.clamp(up * scale, -limit, limit)
    tl.store(out + rows, total + residual)


def _product(x: Tensor, height: int, tile: list[int], *arguments: object) -> Tensor:
    out, grid = x.new_empty(*x.shape[:-1], height), (height // tile[0],)
    launch(_product_kernel, grid, x.contiguous(), out, *arguments, *tile[:3], num_warps=tile[3], **early(x))
    return out


def project(x: Tensor, *weights: Tensor, norm: Norm = NO_NORM, added: Tensor | None = None) -> tuple[Tensor, ...]:
    """One token, after a norm, times up to four matrices, plus what is `added`. Heights must be multiples of 8."""
    heights, width = [len(weight) for weight in weights], x.shape[-1]
    tile = FUSED["in"] if norm.eps else WIDE if width > 8192 else PRODUCT
    if added is not None:
        tile, added = FUSED["down" if width > 4096 else "out"], added.contiguous()
    ends = (sum(heights[: n + 1]) for n in range(3))
    return _product(x, sum(heights), tile, added, *norm, *(weights * 4)[:4], 0.0, *ends, width, None).split(heights, -1)


def project_gated(x: Tensor, gate: Tensor, up: Tensor, kind: str, limit: float, norm: Norm = NO_NORM) -> Tensor:
    """`kernel_rows.glu` of one token's two projections, after a norm."""
    tile, sizes = FUSED["gated"] if norm.eps else GATED, (*[len(gate)] * 3, x.shape[-1])
    return _product(x, len(gate), tile, None, *norm, gate, up, up, up, limit or math.inf, *sizes, kind)
