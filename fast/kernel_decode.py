# mypy: allow-untyped-defs
"""Linear layers on a single token, as in decoding, in Triton.

Such products are bound by reading the weights, and each launch costs 2 µs besides. So one launch takes up to four
matrices, and can also do the RMS norm before them, and the GLU or the residual addition after them.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from .kernel_launch import early_launch_options, launch, tl, triton, wait_for_inputs, weight_columns, widen
from .kernel_rows import NO_NORM, NO_RESIDUAL, Norm, Residual, activate


class Matrix(NamedTuple):
    """A linear layer as a kernel reads it, or a stack of experts with one more axis in front."""

    weight: Tensor  # [outputs, inputs], in the dtype of the inputs or in int8
    scales: Tensor | None = None  # [outputs], by which the rows of an int8 weight are multiplied
    bias: Tensor | None = None

    def halves(self) -> tuple["Matrix", "Matrix"]:
        """The first half of the outputs, and the second."""
        first_weight, second_weight = self.weight.chunk(2)
        first_scales, second_scales = _halves_of(self.scales)
        first_bias, second_bias = _halves_of(self.bias)
        return Matrix(first_weight, first_scales, first_bias), Matrix(second_weight, second_scales, second_bias)


def _halves_of(tensor: Tensor | None) -> Sequence[Tensor | None]:
    return (None, None) if tensor is None else tensor.chunk(2)


class Tile(NamedTuple):
    """A program takes so many `rows` of a matrix, and reads them in blocks of so many `columns`."""

    rows: int
    columns: int
    early_blocks: int  # how many blocks it loads while the previous kernel still runs
    warps: int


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
INT8_TILES = {
    "plain": Tile(rows=4, columns=1024, early_blocks=4, warps=4),
    "plain, wide": Tile(rows=2, columns=1024, early_blocks=5, warps=4),
    "gated": Tile(rows=2, columns=512, early_blocks=5, warps=2),
    "normed": Tile(rows=4, columns=256, early_blocks=6, warps=1),
    "normed, gated": Tile(rows=2, columns=512, early_blocks=5, warps=2),
    "residual": Tile(rows=4, columns=1024, early_blocks=4, warps=4),
    "residual, wide": Tile(rows=2, columns=1024, early_blocks=5, warps=4),
}
# Rows with more values than these count as wide.
WIDE_PLAIN = 8192
WIDE_RESIDUAL = 4096


@triton.jit
def _find_row(tensors, row, ROW_SIZE: tl.constexpr, END0: tl.constexpr, END1: tl.constexpr, END2: tl.constexpr):
    """A pointer to a row of four tensors that count as stacked. Tensor n ends at row ENDn."""
    pointer = tensors[0] + row * ROW_SIZE
    if row >= END2:
        pointer = tensors[3] + (row - END2) * ROW_SIZE
    elif row >= END1:
        pointer = tensors[2] + (row - END1) * ROW_SIZE
    elif row >= END0:
        pointer = tensors[1] + (row - END0) * ROW_SIZE
    return pointer


@triton.jit
def _load_per_row(
    tensors, first_row, default,
    END0: tl.constexpr, END1: tl.constexpr, END2: tl.constexpr, BLOCK_ROWS: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    """The scales or the biases of a program's rows, and those of its rows of the up projection."""
    values = default
    up_values = default
    if tensors is not None:
        rows = tl.arange(0, BLOCK_ROWS)
        values = tl.load(_find_row(tensors, first_row, 1, END0, END1, END2) + rows).to(tl.float32)
        if GATED:
            up_values = tl.load(tensors[1] + first_row + rows).to(tl.float32)
    return values, up_values


@triton.jit
def _load_block(
    matrix, up_matrix, START: tl.constexpr, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
):
    """One block of `matrix` and of `up_matrix`, from column START on. Without the second, the first comes twice."""
    columns = weight_columns(START, BLOCK_COLUMNS)
    offsets = tl.arange(0, BLOCK_ROWS)[:, None] * WIDTH + columns
    # Each weight is read only once, so it should not push anything else out of the cache.
    weights = tl.load(matrix + offsets, columns < WIDTH, 0, eviction_policy="evict_first")
    up_weights = weights
    if up_matrix is not None:
        up_weights = tl.load(up_matrix + offsets, columns < WIDTH, 0, eviction_policy="evict_first")
    return weights, up_weights


@triton.jit
def _product_kernel(
    inputs, outputs, residual, multiplier, norm_weight, eps, matrices, scales, biases, limit,
    END0: tl.constexpr, END1: tl.constexpr, END2: tl.constexpr, WIDTH: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, EARLY_BLOCKS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A program computes BLOCK_ROWS outputs of four matrices that count as stacked.

    With an ACTIVATION, the first matrix is the gate of a GLU and the second its up projection.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    first_row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    matrix = _find_row(matrices, first_row, WIDTH, END0, END1, END2)
    up_matrix = matrices[1] + first_row * WIDTH if GATED else None

    # The weights do not depend on the previous kernel, so their first blocks are loaded while it runs.
    early_blocks = ()
    for start in tl.static_range(0, min(WIDTH, EARLY_BLOCKS * BLOCK_COLUMNS), BLOCK_COLUMNS):
        early_blocks += (_load_block(matrix, up_matrix, start, WIDTH, BLOCK_ROWS, BLOCK_COLUMNS),)  # type: ignore[assignment]
    row_scale, up_row_scale = _load_per_row(scales, first_row, 1.0, END0, END1, END2, BLOCK_ROWS, GATED)
    bias, up_bias = _load_per_row(biases, first_row, 0.0, END0, END1, END2, BLOCK_ROWS, GATED)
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
        products += widen(weights) * values
        up_products += widen(up_weights) * values

    # Each sum makes the warps wait for each other. So with a norm, the tensors are joined and summed at once.
    if eps is None:
        result = tl.sum(products, 1)
        up = tl.sum(up_products, 1)
    elif not GATED:
        result, sum_of_squares = tl.sum(tl.join(products, squares), 1).split()
    else:
        joined = tl.join(tl.join(products, up_products), tl.join(squares, squares))
        result_and_up, sum_of_squares_twice = tl.sum(joined, 1).split()
        result, up = result_and_up.split()
        sum_of_squares, _ = sum_of_squares_twice.split()

    # The norm's scale is one number, so it can be applied after the product.
    scale = 1.0 if eps is None else tl.rsqrt(sum_of_squares / WIDTH + eps)
    result = result * scale * row_scale + bias
    if GATED:
        gate, _ = activate(result, ACTIVATION)
        result = tl.where(gate > limit, limit, gate) * tl.clamp(up * scale * up_row_scale + up_bias, -limit, limit)
    tl.store(outputs + rows, result * multiplier + addend)


def _launch_product(
    inputs: Tensor,
    matrices: Sequence[Matrix],
    heights: Sequence[int],
    tile_name: str,
    norm: Norm,
    residual: Residual = NO_RESIDUAL,
    activation: str | None = None,
    limit: float = 0.0,
) -> Tensor:
    """`heights` says how many outputs each matrix gives. The kernel wants four, so the rest are given as empty."""
    first = matrices[0]
    tile = INT8_TILES[tile_name] if first.weight.dtype == torch.int8 else TILES[tile_name]
    spare = MAX_MATRICES - len(matrices)
    weights, scales, biases = zip(*matrices, *[first] * spare, strict=True)
    end0, end1, end2, height = accumulate([*heights, *[0] * spare])
    outputs = inputs.new_empty(*inputs.shape[:-1], height)
    launch(
        _product_kernel, (height // tile.rows,),
        inputs.contiguous(), outputs, *residual, norm.weight, norm.eps,
        weights, None if first.scales is None else scales, None if first.bias is None else biases, limit,
        END0=end0, END1=end1, END2=end2, WIDTH=inputs.shape[-1],
        WEIGHT_OFFSET=norm.weight_offset, ACTIVATION=activation,
        BLOCK_ROWS=tile.rows, BLOCK_COLUMNS=tile.columns, EARLY_BLOCKS=tile.early_blocks,
        num_warps=tile.warps, **early_launch_options(inputs),
    )  # fmt: skip
    return outputs


def project(
    inputs: Tensor, *matrices: Matrix, norm: Norm = NO_NORM, residual: Residual = NO_RESIDUAL
) -> Sequence[Tensor]:
    """One token's outputs of up to four linear layers, after a `norm`, and added to a `residual`.

    Either all the matrices have scales or none has, and the same goes for biases.
    """
    width = inputs.shape[-1]
    if residual.stream is not None:
        tile_name = "residual, wide" if width > WIDE_RESIDUAL else "residual"
    elif norm.eps:
        tile_name = "normed"
    else:
        tile_name = "plain, wide" if width > WIDE_PLAIN else "plain"
    heights = [len(matrix.weight) for matrix in matrices]
    return _launch_product(inputs, matrices, heights, tile_name, norm, residual).split(heights, dim=-1)


def project_gated(
    inputs: Tensor, gate: Matrix, up: Matrix, activation: str, limit: float, norm: Norm = NO_NORM
) -> Tensor:
    """`activation(gate) * up` for one token's two projections, after a norm. A `limit` other than 0 clamps both."""
    tile_name = "normed, gated" if norm.eps else "gated"
    heights = [len(gate.weight), 0]  # the up projection gives no outputs of its own
    return _launch_product(inputs, [gate, up], heights, tile_name, norm, activation=activation, limit=limit or math.inf)
