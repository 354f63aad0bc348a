# mypy: allow-untyped-defs
"""Routed experts on many tokens, in Triton: the fast twin of `step3p5_experts.PlainExperts.forward`.

Each (token, choice) pair is a slot. Slots are sorted by expert into rows, and each expert's rows are padded with zeros
to whole tiles, so that no matrix product needs a mask and nothing waits for the host. A slot's routing weight is
applied before the down projection, which spares the backward pass the widest activation.

Axes: T tokens, K choices, E experts, R padded rows, D the model's width, I an expert's width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernel_launch import Tiled, launch, opaque, rehearsed, tl, triton
from .switch import card_for

ROWS = 128
# The tile of a product, and its step along the summed axis. The small one fits in 99 KiB of shared memory.
TILE = {"ROWS": ROWS, "COLUMNS": 256, "STEP": 64, "num_warps": 8, "num_stages": 3}
SMALL_TILE = {"ROWS": ROWS, "COLUMNS": 128, "STEP": 32, "num_warps": 8, "num_stages": 3}
SPAN = 2048  # the part of a row that one program copies or sums


@triton.jit
def _spread_kernel(x, out, row_of, starts, counts, experts, K: tl.constexpr, D: tl.constexpr, SPAN: tl.constexpr):
    program, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    if program < experts:  # the first programs write the padding
        for row in range(tl.load(starts + program) + tl.load(counts + program), tl.load(starts + program + 1)):
            tl.store(out + tl.cast(row, tl.int64) * D + columns, 0, columns < D)
    else:
        token = tl.load(x + (program - experts) * D + columns, columns < D)
        for choice in tl.static_range(K):
            tl.store(out + tl.load(row_of + (program - experts) * K + choice) * D + columns, token, columns < D)


@triton.jit
def _collect_kernel(rows, out, row_of, used, K: tl.constexpr, D: tl.constexpr, SPAN: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    total, end = tl.zeros([SPAN], tl.float32), tl.load(used)
    for choice in tl.static_range(K):
        row = tl.load(row_of + token * K + choice)
        total += tl.load(rows + row * D + columns, (columns < D) & (row < end), 0).to(tl.float32)
    tl.store(out + token * D + columns, total.to(out.dtype.element_ty), columns < D)


@triton.jit
def _halves(x):
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _glu_backward(grad, Gate, Up, GateGrad, UpGrad, row, column, weight, limit):
    """Stores the gradients of one piece of gate and up. Returns its share of the routing weights' gradient."""
    gate, up = Gate.load([row, column]).to(tl.float32), Up.load([row, column]).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    low_gate, low_up = tl.minimum(gate * sigmoid, limit), tl.clamp(up, -limit, limit)
    slope = tl.where(gate * sigmoid <= limit, sigmoid * (1 + gate * (1 - sigmoid)), 0)
    GateGrad.store([row, column], (grad * weight * low_up * slope).to(Gate.dtype))
    UpGrad.store([row, column], tl.where(tl.abs(up) <= limit, grad * weight * low_gate, 0).to(Up.dtype))
    return tl.sum(grad * low_gate * low_up, 1)


@triton.jit
def _product_kernel(
    X, W, expert_of, used, Out, Gate, Up, UpGrad, weights, weight_grads, limit, JOB: tl.constexpr,
    INNER: tl.constexpr, ACROSS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Each row times its expert's matrix. The `up` job ends with the GLU, and `down backward` with its gradient."""
    for tile in tl.range(tl.program_id(0), tl.load(used) // ROWS * ACROSS, tl.num_programs(0), flatten=True):
        row, expert = tile // ACROSS * ROWS, tl.load(expert_of + tile // ACROSS)
        column = tile % ACROSS * (COLUMNS // 2 if JOB == "up" else COLUMNS)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for at in range(0, INNER, STEP):
            if JOB == "up" or JOB == "down":
                matrix = W.load([2 * expert if JOB == "up" else expert, column, at]).reshape(COLUMNS, STEP).T
            else:
                matrix = W.load([expert, at, column]).reshape(STEP, COLUMNS)
            total = tl.dot(X.load([row, at]), matrix, total)
        if JOB == "up":
            gate, up = _halves(total)
            Gate.store([row, column], gate.to(Out.dtype))
            Up.store([row, column], up.to(Out.dtype))
            activation = tl.minimum(gate * tl.sigmoid(gate), limit) * tl.clamp(up, -limit, limit)
            Out.store([row, column], (activation * tl.load(weights + row + tl.arange(0, ROWS))[:, None]).to(Out.dtype))
        elif JOB == "down backward":
            weight, summed = tl.load(weights + row + tl.arange(0, ROWS))[:, None], tl.zeros([ROWS], tl.float32)
            left, right = _halves(total)
            quarters = _halves(left) + _halves(right)  # a whole tile's operands would not fit in registers
            for n in tl.static_range(4):
                summed += _glu_backward(
                    quarters[n], Gate, Up, Out, UpGrad, row, column + n * COLUMNS // 4, weight, limit
                )
            tl.store(weight_grads + (row + tl.arange(0, ROWS)) * ACROSS + tile % ACROSS, summed)
        else:
            Out.store([row, column], total.to(Out.dtype))


@triton.jit
def _matrix_grad_kernel(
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


def _sort(chosen: Tensor, weights: Tensor, experts: int) -> list[Tensor]:
    """Where the slots go. A slot whose expert is E, as one on another rank is, lands past the rows in use."""
    slots, device = chosen.numel(), chosen.device
    rows = (slots + min(slots, experts) * (ROWS - 1) + ROWS - 1) // ROWS * ROWS
    expert, order = chosen.flatten().short().sort(stable=True)
    bounds = torch.searchsorted(expert, torch.arange(experts + 1, dtype=torch.short, device=device), out_int32=True)
    counts = bounds.diff()
    starts = F.pad((counts + -counts % ROWS).cumsum(0, dtype=torch.int32), (1, 0))
    row = torch.arange(slots, device=device) + (starts - bounds)[expert.int()]
    row_of = torch.empty_like(order).scatter_(0, order, row)
    tiles = torch.arange(0, rows, ROWS, dtype=torch.int32, device=device)
    expert_of = torch.searchsorted(starts[1:], tiles, right=True, out_int32=True)
    return [
        row_of.view_as(chosen),
        weights.new_zeros(rows).scatter_(0, row_of, weights.flatten()),
        expert_of,
        starts,
        counts,
    ]


class _Rows:
    """The operations on sorted rows, given the tensors of `_sort`."""

    def __init__(self, order: list[Tensor], limit: float, x: Tensor) -> None:
        self.tile = SMALL_TILE if card_for(x) == 8 else TILE
        self.columns, self.step = self.tile["COLUMNS"], self.tile["STEP"]
        self.row_of, self.weights, self.expert_of, self.starts, self.counts = order
        self.limit, self.used = limit or float("inf"), self.starts[-1:]
        self.rows = len(self.weights)
        self.experts = len(self.counts)
        self.tokens, self.choices = self.row_of.shape

    def spread(self, x: Tensor) -> Tensor:
        """[T, D] to [R, D]."""
        out, sizes = x.new_empty(self.rows, x.shape[1]), (self.experts, self.choices, x.shape[1], SPAN)
        grid = self.experts + self.tokens, -(-x.shape[1] // SPAN)
        launch(_spread_kernel, grid, x.contiguous(), out, self.row_of, self.starts, self.counts, *sizes)
        return out

    def collect(self, rows: Tensor) -> Tensor:
        """[R, D] to [T, D], summed in fp32."""
        out, width = rows.new_empty(self.tokens, rows.shape[1]), rows.shape[1]
        grid = self.tokens, -(-width // SPAN)
        launch(_collect_kernel, grid, rows, out, self.row_of, self.used, self.choices, width, SPAN)
        return out

    def _product(
        self, job: str, x: Tensor, matrix: Tiled, across: int, *results: Tiled, weight_grads: Any = None
    ) -> None:
        programs = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
        tensors = Tiled(x, [ROWS, self.step]), matrix, self.expert_of, self.used, *(*results, None, None, None)[:4]
        launch(
            _product_kernel,
            (programs,),
            *tensors,
            self.weights,
            weight_grads,
            self.limit,
            job,
            x.shape[1],
            across,
            **self.tile,
        )

    def up(self, x: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        """Gate and up [R, 2 I], and the weighted activation [R, I]."""
        width, half = gate_up.shape[1] // 2, self.columns // 2
        inner, activation = x.new_empty(self.rows, 2 * width), x.new_empty(self.rows, width)
        results = (Tiled(tensor, [ROWS, half]) for tensor in (activation, *inner.chunk(2, dim=1)))
        self._product(
            "up", x, Tiled(gate_up.view(-1, width, x.shape[1]), [2, half, self.step]), -(-width // half), *results
        )
        return inner, activation

    def down_backward(self, grad: Tensor, down: Tensor, inner: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `inner`, and of the routing weights [T, K]."""
        inner_grad, across = torch.empty_like(inner), -(-down.shape[2] // self.columns)
        (gate_grad, up_grad), shares = inner_grad.chunk(2, dim=1), self.weights.new_zeros(self.rows, across)
        results = (Tiled(tensor, [ROWS, self.columns // 4]) for tensor in (gate_grad, *inner.chunk(2, dim=1), up_grad))
        self._product(
            "down backward", grad, Tiled(down, [1, self.step, self.columns]), across, *results, weight_grads=shares
        )
        return inner_grad, shares.sum(1)[self.row_of]

    def to_tokens(self, job: str, x: Tensor, matrix: Tensor) -> Tensor:
        """The `down` or the `up backward` product, collected to [T, D]."""
        width, block = (
            (matrix.shape[1], [1, self.columns, self.step])
            if job == "down"
            else (matrix.shape[2], [1, self.step, self.columns])
        )
        out = x.new_empty(self.rows, width)
        self._product(job, x, Tiled(matrix, block), -(-width // self.columns), Tiled(out, [ROWS, self.columns]))
        return self.collect(out)

    def matrix_grad(self, grad: Tensor, x: Tensor) -> Tensor:
        """For each expert, its rows of `grad`, transposed, times its rows of `x`."""
        out = x.new_empty(self.experts, grad.shape[1], x.shape[1])
        tiled = Tiled(grad, [self.step, ROWS]), Tiled(x, [self.step, self.columns]), Tiled(out, [1, ROWS, self.columns])
        grid = -(-grad.shape[1] // ROWS), self.experts
        launch(_matrix_grad_kernel, grid, *tiled, self.starts, self.counts, x.shape[1], **self.tile)
        return out


@opaque
def _forward(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, limit: float) -> list[Tensor]:
    rows = _Rows(order := _sort(chosen, weights, down.shape[0]), limit, x)
    inner, activation = rows.up(x := rows.spread(x), gate_up)
    return [rows.to_tokens("down", activation, down), *order, inner, activation, x]


@opaque
def _backward(grad: Tensor, saved: list[Tensor], limit: float) -> list[Tensor]:
    """Takes tensors off `saved` as it goes, and makes the smaller matrix gradient last. Both lower the peak."""
    gate_up, down, rows = saved[0], saved[1], _Rows(saved[2:7], limit, grad)
    inner_grad, weights_grad = rows.down_backward(grad := rows.spread(grad), down, saved.pop(7))
    grads = [rows.to_tokens("up backward", inner_grad, gate_up), weights_grad]
    if len(saved) > 7:
        grads.append(rows.matrix_grad(inner_grad, saved.pop()))
        del inner_grad
        grads.append(rows.matrix_grad(grad, saved.pop()))
    return grads


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor, limit: float
    ) -> Tensor:
        out, *kept = _forward(x, chosen, weights, gate_up, down, limit)
        ctx.save_for_backward(gate_up, down, *(kept if gate_up.requires_grad or down.requires_grad else kept[:-2]))
        ctx.limit = limit
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        saved = list(ctx.saved_tensors)
        if not torch.compiler.is_compiling():
            ctx.maybe_clear_saved_tensors()
        grads = _backward(grad, saved, ctx.limit)
        return *grads, *[None] * (6 - len(grads))


@rehearsed
def sorted_experts(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, limit: float) -> Tensor:
    """For each token of [T, D], the sum over its `chosen` experts, by `weights`. Both of those are [T, K]."""
    return _Experts.apply(x, weights.float(), gate_up.contiguous(), down.contiguous(), chosen.contiguous(), limit)
