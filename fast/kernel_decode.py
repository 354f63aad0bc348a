# mypy: allow-untyped-defs
"""Linear layers on a single token, as in decoding, in Triton.

Such products are bound by reading the weights, and each launch costs 2 µs besides. So one launch takes up to four
matrices, and can also do the RMS norm before them, and the GLU or the residual addition after them.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from .kernel_launch import early_launch_options, launch, tl, triton, wait_for_inputs
from .kernel_rows import activate


class Norm(NamedTuple):
    """An RMS norm for a kernel to apply, times `weight_offset + weight` if there is a weight. Without `eps`, none."""

    weight: Tensor | None = None
    eps: float | None = None
    weight_offset: float = 0.0


class Tile(NamedTuple):
    """A program takes so many `rows` of a matrix, and reads them in blocks of so many `columns`."""

    rows: int
    columns: int
    early_blocks: int  # how many blocks it loads while the previous kernel still runs
    warps: int


NO_NORM = Norm()
MAX_MATRICES = 4
ROW_MULTIPLE = 8  # a matrix must have a multiple of this many rows, so that no tile lies across two matrices

TILES = {
    "plain": Tile(rows=1, columns=2048, early_blocks=1, warps=4),
    "plain, wide": Tile(rows=2, columns=2048, early_blocks=1, warps=8),
    "gated": Tile(rows=2, columns=512, early_blocks=1, warps=2),
    # With the norms and additions fused in, no small kernels lie between the products, and other tiles are faster.
    "normed": Tile(rows=8, columns=1024, early_blocks=1, warps=4),
    "normed, gated": Tile(rows=2, columns=1024, early_blocks=3, warps=4),
    "residual": Tile(rows=4, columns=1024, early_blocks=4, warps=4),
    "residual, wide": Tile(rows=1, columns=1024, early_blocks=3, warps=2),
}
# Rows with more values than these count as wide.
WIDE_PLAIN = 8192
WIDE_RESIDUAL = 4096


@triton.jit
def _load_block(
    matrix, up_matrix, START: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
):
    """One block of `matrix` and of `up_matrix`, from column START on. Without the second, the first comes twice."""
    columns = START + tl.arange(0, BLOCK_COLUMNS)
    offsets = tl.arange(0, BLOCK_ROWS)[:, None] * WIDTH + columns
    # Each weight is read only once, so it should not push anything else out of the cache.
    weights = tl.load(matrix + offsets, columns < WIDTH, 0, eviction_policy="evict_first")
    up_weights = weights
    if up_matrix is not None:
        up_weights = tl.load(up_matrix + offsets, columns < WIDTH, 0, eviction_policy="evict_first")
    return weights, up_weights


@triton.jit
def _product_kernel(
    inputs, outputs, residual, norm_weight, eps, matrix0, matrix1, matrix2, matrix3, limit,
    END0: tl.constexpr, END1: tl.constexpr, END2: tl.constexpr, WIDTH: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, EARLY_BLOCKS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A program computes BLOCK_ROWS outputs. The four matrices count as stacked, and matrix n ends at row ENDn.

    With an ACTIVATION, `matrix0` is the gate of a GLU and `matrix1` its up projection.
    """
    first_row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS
    matrix = matrix0 + first_row * WIDTH
    up_matrix = None if ACTIVATION is None else matrix1 + first_row * WIDTH
    if first_row >= END2:
        matrix = matrix3 + (first_row - END2) * WIDTH
    elif first_row >= END1:
        matrix = matrix2 + (first_row - END1) * WIDTH
    elif first_row >= END0:
        matrix = matrix1 + (first_row - END0) * WIDTH
    rows = first_row + tl.arange(0, BLOCK_ROWS)

    # The weights do not depend on the previous kernel, so their first blocks are loaded while it runs.
    early_blocks = ()
    for start in tl.static_range(0, min(WIDTH, EARLY_BLOCKS * BLOCK_COLUMNS), BLOCK_COLUMNS):
        early_blocks += (_load_block(matrix, up_matrix, start, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS),)  # type: ignore[assignment]
    wait_for_inputs(EARLY)
    addend = 0.0 if residual is None else tl.load(residual + rows).to(tl.float32)

    # These three are summed over their columns only after the loop.
    products = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    up_products = products
    squares = products
    for block in tl.static_range((WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS):
        if block < EARLY_BLOCKS:
            weights, up_weights = early_blocks[block]  # type: ignore[var-annotated]
        else:
            weights, up_weights = _load_block(
                matrix, up_matrix, block * BLOCK_COLUMNS, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS
            )
        columns = block * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
        values = tl.load(inputs + columns, columns < WIDTH, 0).to(tl.float32)
        squares += values * values
        if norm_weight is not None:
            gains = tl.load(norm_weight + columns, columns < WIDTH, 0).to(tl.float32)
            values *= gains if WEIGHT_OFFSET == 0 else gains + WEIGHT_OFFSET
        products += weights.to(tl.float32) * values
        up_products += up_weights.to(tl.float32) * values

    # Each sum makes the warps wait for each other. So with a norm, the tensors are joined and summed at once.
    if eps is None:
        result = tl.sum(products, 1)
        up = tl.sum(up_products, 1)
    elif ACTIVATION is None:
        result, sum_of_squares = tl.sum(tl.join(products, squares), 1).split()
    else:
        joined = tl.join(tl.join(products, up_products), tl.join(squares, squares))
        result_and_up, sum_of_squares_twice = tl.sum(joined, 1).split()
        result, up = result_and_up.split()
        sum_of_squares, _ = sum_of_squares_twice.split()

    # The norm's scale is one number, so it can be applied after the product.
    scale = 1.0 if eps is None else tl.rsqrt(sum_of_squares / WIDTH + eps)
    result *= scale
    if ACTIVATION is not None:
        gate, _ = activate(result, ACTIVATION)
        result = tl.where(gate > limit, limit, gate) * tl.clamp(up * scale, -limit, limit)
    tl.store(outputs + rows, result + addend)


def _launch_product(
    inputs: Tensor,
    matrices: Sequence[Tensor],
    heights: Sequence[int],
    tile: Tile,
    norm: Norm,
    residual: Tensor | None = None,
    activation: str | None = None,
    limit: float = 0.0,
) -> Tensor:
    """`heights` says how many outputs each matrix gives. The kernel wants four, so the rest are given as empty."""
    spare = MAX_MATRICES - len(matrices)
    matrices = [*matrices, *[matrices[0]] * spare]
    end0, end1, end2, height = accumulate([*heights, *[0] * spare])
    outputs = inputs.new_empty(*inputs.shape[:-1], height)
    launch(
        _product_kernel, (height // tile.rows,),
        inputs.contiguous(), outputs, residual, norm.weight, norm.eps, *matrices, limit,
        END0=end0, END1=end1, END2=end2, WIDTH=inputs.shape[-1],
        WEIGHT_OFFSET=norm.weight_offset, ACTIVATION=activation,
        BLOCK_ROWS=tile.rows, BLOCK_COLUMNS=tile.columns, EARLY_BLOCKS=tile.early_blocks,
        num_warps=tile.warps, **early_launch_options(inputs),
    )  # fmt: skip
    return outputs


def project(inputs: Tensor, *weights: Tensor, norm: Norm = NO_NORM, residual: Tensor | None = None) -> Sequence[Tensor]:
    """`F.linear(norm(inputs), weight) + residual` for one token, and each of up to four weights."""
    width = inputs.shape[-1]
    if residual is not None:
        residual = residual.contiguous()
        tile = TILES["residual, wide" if width > WIDE_RESIDUAL else "residual"]
    elif norm.eps:
        tile = TILES["normed"]
    else:
        tile = TILES["plain, wide" if width > WIDE_PLAIN else "plain"]
    heights = [len(weight) for weight in weights]
    return _launch_product(inputs, weights, heights, tile, norm, residual).split(heights, dim=-1)


def project_gated(
    inputs: Tensor, gate_weight: Tensor, up_weight: Tensor, activation: str, limit: float, norm: Norm = NO_NORM
) -> Tensor:
    """`activation(gate) * up` for one token's two projections, after a norm. A `limit` other than 0 clamps both."""
    tile = TILES["normed, gated" if norm.eps else "gated"]
    heights = [len(gate_weight), 0]  # the up projection gives no outputs of its own
    matrices = gate_weight, up_weight
    return _launch_product(inputs, matrices, heights, tile, norm, activation=activation, limit=limit or math.inf)
