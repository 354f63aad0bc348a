# mypy: allow-untyped-defs
"""The products of one step of decoding, in Triton. They are bound by reading weights, and each launch costs 2 µs."""

import math
from typing import NamedTuple

from torch import Tensor

from .kernel_launch import await_inputs, early, launch, tl, triton
from .kernel_rows import activate

PRODUCT = {"ROWS": 1, "SPAN": 2048, "num_warps": 4}
WIDE = {"ROWS": 2, "SPAN": 2048, "num_warps": 8}  # for rows of more than 8,192 values
GATED = {"ROWS": 2, "SPAN": 512, "num_warps": 2}


@triton.jit
def _product_kernel(
    x, out, W0, W1, W2, W3, limit, END0: tl.constexpr, END1: tl.constexpr, END2: tl.constexpr,
    WIDTH: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS
    matrix = W0 + row * WIDTH
    if row >= END2:
        matrix = W3 + (row - END2) * WIDTH
    elif row >= END1:
        matrix = W2 + (row - END1) * WIDTH
    elif row >= END0:
        matrix = W1 + (row - END0) * WIDTH
    rows = tl.arange(0, ROWS)
    totals, ups = tl.zeros([ROWS, SPAN], tl.float32), tl.zeros([ROWS, SPAN], tl.float32)
    for start in tl.static_range(0, WIDTH, SPAN):
        columns = start + tl.arange(0, SPAN)
        at, inside = rows[:, None] * WIDTH + columns, columns < WIDTH
        weights = tl.load(matrix + at, inside, 0, eviction_policy="evict_first")
        if KIND is not None:
            up_weights = tl.load(W1 + row * WIDTH + at, inside, 0, eviction_policy="evict_first")
        if start == 0:
            await_inputs(EARLY)
        inputs = tl.load(x + columns, inside, 0).to(tl.float32)
        totals += weights.to(tl.float32) * inputs
        if KIND is not None:
            ups += up_weights.to(tl.float32) * inputs
    total = tl.sum(totals, 1)
    if KIND is not None:
        gate, _ = activate(total, KIND)
        total = tl.where(gate > limit, limit, gate) * tl.clamp(tl.sum(ups, 1), -limit, limit)
    tl.store(out + row + rows, total)


def project(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """One token times up to four matrices. Their heights must be multiples of 8."""
    heights = [len(weight) for weight in weights]
    out, ends = x.new_empty(*x.shape[:-1], sum(heights)), [sum(heights[: n + 1]) for n in range(3)]
    tile = WIDE if x.shape[-1] > 8192 else PRODUCT
    grid, four = (sum(heights) // tile["ROWS"],), (weights * 4)[:4]
    launch(_product_kernel, grid, x.contiguous(), out, *four, 0.0, *ends, x.shape[-1], None, **tile, **early(x))
    return out.split(heights, dim=-1)


def project_gated(x: Tensor, gate: Tensor, up: Tensor, kind: str, limit: float) -> Tensor:
    """`kernel_rows.glu` of one token's two projections."""
    out, sizes = x.new_empty(*x.shape[:-1], len(gate)), (*[len(gate)] * 3, x.shape[-1], kind)
    grid, four = (len(gate) // GATED["ROWS"],), (gate, up, up, up)
    launch(_product_kernel, grid, x.contiguous(), out, *four, limit or math.inf, *sizes, **GATED, **early(x))
    return out


class Norm(NamedTuple):
    """An RMS norm over each head, times `offset + weight`. Without `eps` there is none."""

    weight: Tensor | None = None
    eps: float | None = None
    offset: float = 0.0
