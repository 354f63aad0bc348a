# mypy: allow-untyped-defs
"""Routed experts on many tokens, in Triton: the fast twin of `layers_moe.Experts.forward`.

Each (token, choice) pair is a slot. Slots are sorted by expert into rows, and each expert's rows are padded with zeros
to whole tiles, so that no matrix product needs a mask and nothing waits for the host. A slot's routing weight is
applied before the down projection, which spares the backward pass the widest activation.

Axes: T tokens, K choices, E experts, R padded rows, D the model's width, I an expert's width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels_launch import Tiled, launch, opaque

try:
    import triton
    import triton.language as tl
except ImportError:
    raise ImportError("Oblivion's kernels need Triton.") from None

ROWS, COLUMNS, STEP = 128, 256, 64  # the tile of a product, and its step along the summed axis
TILE = {"ROWS": ROWS, "COLUMNS": COLUMNS, "STEP": STEP, "num_warps": 8, "num_stages": 3}
SPAN = 2048  # the part of a row that one program copies or sums


@triton.jit
def _spread_kernel(x, out, slot_of, used, K: tl.constexpr, D: tl.constexpr, SPAN: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    if row < tl.load(used):
        slot = tl.load(slot_of + row)
        tl.store(
            out + row * D + columns, tl.load(x + slot // K * D + columns, (columns < D) & (slot >= 0), 0), columns < D
        )


@triton.jit
def _collect_kernel(rows, out, row_of, used, K: tl.constexpr, D: tl.constexpr, SPAN: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    total, end = tl.zeros([SPAN], tl.float32), tl.load(used)
    for choice in tl.static_range(K):
        row = tl.load(row_of + token * K + choice)
        total += tl.load(rows + row * D + columns, (columns < D) & (row < end), 0).to(tl.float32)
    tl.store(out + token * D + columns, total.to(out.dtype.element_ty), columns < D)


@triton.jit
def _product_kernel(
    X, W, Out, expert_of, used, INNER: tl.constexpr, OUTER: tl.constexpr, TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    across: tl.constexpr = (OUTER + COLUMNS - 1) // COLUMNS
    for tile in tl.range(tl.program_id(0), tl.load(used) // ROWS * across, tl.num_programs(0), flatten=True):
        row, column, expert = tile // across * ROWS, tile % across * COLUMNS, tl.load(expert_of + tile // across)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for at in range(0, INNER, STEP):
            if TRANSPOSED:
                weight = W.load([expert, column, at]).reshape(COLUMNS, STEP).T
            else:
                weight = W.load([expert, at, column]).reshape(STEP, COLUMNS)
            total = tl.dot(X.load([row, at]), weight, total)
        Out.store([row, column], total.to(Out.dtype))


@triton.jit
def _weight_grad_kernel(
    Grad, X, Out, starts, counts, INNER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr
):
    # A program takes a whole strip of one expert, because a single tile has too few steps to hide its loads behind.
    row, expert = tl.program_id(0) * ROWS, tl.program_id(1)
    start, count = tl.load(starts + expert), tl.load(counts + expert)
    start = tl.where(count > 0, start, -STEP)  # an idle expert takes one step, on the zeros outside the tensors
    steps = tl.maximum(tl.cdiv(count, STEP), 1)
    for column in tl.range(0, INNER, COLUMNS, flatten=True):
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for step in range(steps):
            total = tl.dot(Grad.load([start + step * STEP, row]).T, X.load([start + step * STEP, column]), total)
        Out.store([expert, row, column], total.to(Out.dtype).reshape(1, ROWS, COLUMNS))


@triton.jit
def _glu_kernel(
    gate_up, out, weights, slot_of, used, grad, grad_weights, limit,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    if row < tl.load(used):
        slot, inside, at = tl.load(slot_of + row), columns < WIDTH, row * 2 * WIDTH + columns
        weight, read = tl.load(weights + slot, slot >= 0, 0), inside & (slot >= 0)
        gate, up = tl.load(gate_up + at, read, 0).to(tl.float32), tl.load(gate_up + at + WIDTH, read, 0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        low_gate, low_up = tl.minimum(gate * sigmoid, limit), tl.clamp(up, -limit, limit)
        if BACKWARD:
            incoming = tl.load(grad + row * WIDTH + columns, read, 0).to(tl.float32)
            tl.store(grad_weights + slot, tl.sum(incoming * low_gate * low_up), slot >= 0)
            slope = tl.where(gate * sigmoid <= limit, sigmoid * (1 + gate * (1 - sigmoid)), 0)
            tl.store(out + at, incoming * weight * low_up * slope, inside)
            tl.store(out + at + WIDTH, tl.where(tl.abs(up) <= limit, incoming * weight * low_gate, 0), inside)
        else:
            tl.store(out + row * WIDTH + columns, weight * low_gate * low_up, inside)


def _sort(chosen: Tensor, experts: int) -> list[Tensor]:
    """Where the slots go. A slot whose expert is E, as one on another rank is, lands past the rows in use."""
    slots, device = chosen.numel(), chosen.device
    rows = (slots + min(slots, experts) * (ROWS - 1) + ROWS - 1) // ROWS * ROWS
    expert, order = chosen.flatten().short().sort(stable=True)
    bounds = torch.searchsorted(expert, torch.arange(experts + 1, dtype=torch.short, device=device), out_int32=True)
    counts = bounds.diff()
    starts = F.pad((counts + -counts % ROWS).cumsum(0, dtype=torch.int32), (1, 0))
    row = torch.arange(slots, device=device) + (starts - bounds)[expert.int()]
    row_of = torch.empty_like(order).scatter_(0, order, row)
    slot_of = order.new_full((rows,), -1).scatter_(0, row, order)
    tiles = torch.arange(0, rows, ROWS, dtype=torch.int32, device=device)
    return [row_of, slot_of, torch.searchsorted(starts[1:], tiles, right=True, out_int32=True), starts, counts]


class _Layout:
    """The operations on sorted rows, given the tensors of `_sort`."""

    def __init__(self, tensors: list[Tensor], weights: Tensor, limit: float) -> None:
        self.row_of, self.slot_of, self.expert_of, self.starts, self.counts = tensors
        self.weights, self.limit, self.used = weights, limit or float("inf"), self.starts[-1:]
        self.rows, (self.tokens, self.choices) = self.slot_of.shape[0], weights.shape

    def spread(self, x: Tensor) -> Tensor:
        """[T, D] to [R, D]."""
        out, width = x.new_empty(self.rows, x.shape[1]), x.shape[1]
        grid = self.rows, -(-width // SPAN)
        launch(_spread_kernel, grid, x.contiguous(), out, self.slot_of, self.used, self.choices, width, SPAN)
        return out

    def collect(self, rows: Tensor) -> Tensor:
        """[R, D] to [T, D], summed in fp32."""
        out, width = rows.new_empty(self.tokens, rows.shape[1]), rows.shape[1]
        grid = self.tokens, -(-width // SPAN)
        launch(_collect_kernel, grid, rows, out, self.row_of, self.used, self.choices, width, SPAN)
        return out

    def product(self, x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        """Each row times its expert's matrix."""
        out = x.new_empty(self.rows, weight.shape[1 if transposed else 2])
        block = [1, COLUMNS, STEP] if transposed else [1, STEP, COLUMNS]
        tiled = Tiled(x, [ROWS, STEP]), Tiled(weight, block), Tiled(out, [ROWS, COLUMNS])
        programs = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
        launch(
            _product_kernel,
            (programs,),
            *tiled,
            self.expert_of,
            self.used,
            x.shape[1],
            out.shape[1],
            transposed,
            **TILE,
        )
        return out

    def weight_grad(self, grad: Tensor, x: Tensor) -> Tensor:
        """For each expert, its rows of `grad`, transposed, times its rows of `x`."""
        out = x.new_empty(self.counts.shape[0], grad.shape[1], x.shape[1])
        tiled = Tiled(grad, [STEP, ROWS]), Tiled(x, [STEP, COLUMNS]), Tiled(out, [1, ROWS, COLUMNS])
        grid = -(-grad.shape[1] // ROWS), out.shape[0]
        launch(_weight_grad_kernel, grid, *tiled, self.starts, self.counts, x.shape[1], **TILE)
        return out

    def glu(self, gate_up: Tensor, grad: Tensor | None = None, grad_weights: Tensor | None = None) -> Tensor:
        """The weighted activation [R, I]. Given its gradient, that of `gate_up`, and `grad_weights` is filled."""
        width, backward = gate_up.shape[1] // 2, grad is not None
        out = gate_up.new_empty(self.rows, width * (1 + backward))
        tensors = gate_up, out, self.weights, self.slot_of, self.used, grad, grad_weights
        launch(_glu_kernel, (self.rows,), *tensors, self.limit, width, 1 << (int(width) - 1).bit_length(), backward)
        return out


@opaque
def _forward(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, limit: float) -> list[Tensor]:
    order = _sort(chosen, down.shape[0])
    layout = _Layout(order, weights, limit)
    inner = layout.product(layout.spread(x), gate_up, True)
    activation = layout.glu(inner)
    return [layout.collect(layout.product(activation, down, True)), inner, activation, *order]


@opaque
def _backward(grad: Tensor, saved: list[Tensor], limit: float, experts_learn: bool) -> list[Tensor]:
    x, weights, gate_up, down, inner, activation, *order = saved
    layout, grad_weights = _Layout(order, weights, limit), torch.zeros_like(weights)
    grad = layout.spread(grad)
    grads = [layout.weight_grad(grad, activation)] if experts_learn else []
    grad = layout.glu(inner, layout.product(grad, down, False), grad_weights)
    grad_x = layout.collect(layout.product(grad, gate_up, False))
    return [grad_x, grad_weights, *([layout.weight_grad(grad, layout.spread(x))] if experts_learn else []), *grads]


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor, limit: float
    ) -> Tensor:
        out, *kept = _forward(x, chosen, weights, gate_up, down, limit)
        ctx.save_for_backward(x, weights, gate_up, down, *kept)
        ctx.limit, ctx.experts_learn = limit, gate_up.requires_grad or down.requires_grad
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        grads = _backward(grad, list(ctx.saved_tensors), ctx.limit, ctx.experts_learn)
        return *grads, *[None] * (6 - len(grads))


def sorted_experts(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, limit: float) -> Tensor:
    """For each token of [T, D], the sum over its `chosen` experts, by `weights`. Both of those are [T, K]."""
    return _Experts.apply(
        x, weights.float().contiguous(), gate_up.contiguous(), down.contiguous(), chosen, float(limit)
    )
