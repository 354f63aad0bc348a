# mypy: allow-untyped-defs
"""Norms and gated activations in Triton, each as one pass over memory. They compute in fp32."""

from typing import Any

import torch
from torch import Tensor

from .kernel_launch import await_inputs, early, launch, rehearsed, tl, triton

BLOCK = 2048  # values for one program


@triton.jit(do_not_specialize=["rows"])
def _norm_kernel(
    x, weight, bias, grad, out, scales, rows, eps,
    WIDTH: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    row, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, SPAN)
    at, inside = row * WIDTH + columns, (row < rows) & (columns < WIDTH)
    values = tl.load(x + at, inside, 0).to(tl.float32)
    if bias is not None:  # a layer norm
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0)
    shift = 0.0 if bias is None else tl.load(bias + columns, columns < WIDTH, 0).to(tl.float32)
    gain = 1.0 if weight is None else tl.load(weight + columns, columns < WIDTH, 0).to(tl.float32) + OFFSET
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    if grad is None:
        tl.store(out + at, values * scale * gain + shift, inside)
    else:
        normed, incoming = values * scale, tl.load(grad + at, inside, 0).to(tl.float32) * gain
        tl.store(out + at, scale * (incoming - normed * tl.sum(incoming * normed, 1, keep_dims=True) / WIDTH), inside)
        tl.store(scales + row, scale, row < rows)


@triton.jit
def activate(x, KIND: tl.constexpr):
    """SiLU or the tanh form of GELU, and its slope. Both are x times a sigmoid."""
    if KIND == "silu":
        inner, inner_slope = x, 1.0
    else:
        inner = 1.5957691216057308 * (x + 0.044715 * x * x * x)
        inner_slope = 1.5957691216057308 * (1 + 0.134145 * x * x)
    sigmoid = tl.sigmoid(inner)
    return x * sigmoid, sigmoid * (1 + x * (1 - sigmoid) * inner_slope)


@triton.jit
def _glu_kernel(gates, ups, grads, out, up_out, count, limit, KIND: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate, slope = activate(tl.load(gates + at, at < count).to(tl.float32), KIND)
    up = tl.load(ups + at, at < count).to(tl.float32)
    # Written with `where`, so that a NaN stays one.
    low_gate = tl.where(gate > limit, limit, gate)
    low_up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if grads is None:
        tl.store(out + at, low_gate * low_up, at < count)
    else:
        grad = tl.load(grads + at, at < count).to(tl.float32)
        tl.store(out + at, tl.where(gate > limit, 0, grad * low_up * slope), at < count)
        tl.store(up_out + at, tl.where(tl.abs(up) > limit, 0, grad * low_gate), at < count)


@triton.jit
def _gelu_kernel(x, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count).to(tl.float32)
    # The normal tail by Abramowitz and Stegun's 7.1.26, good to 1e-7. The library's erf is slower than memory.
    t = 1 / (1 + 0.231641888 * tl.abs(value))
    series = t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    tail = series * tl.exp(-0.5 * value * value)
    tl.store(out + at, value * tl.where(value < 0, tail, 1 - tail), at < count)


def _norm(
    x: Tensor, weight: Tensor | None, eps: float, offset: float, grad: Any = None, scales: Any = None, bias: Any = None
) -> Tensor:
    out, width = torch.empty_like(x), x.shape[-1]
    rows, span = x.numel() // width, triton.next_power_of_2(width)
    together, warps = max(1, BLOCK // span), 4 if span <= BLOCK else 8
    sizes = rows, eps, width, offset, together, span
    launch(
        _norm_kernel, (-(-rows // together),), x, weight, bias, grad, out, scales, *sizes, num_warps=warps, **early(x)
    )
    return out


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.settings = eps, offset
        return _norm(x, weight, eps, offset)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        (x, weight), (eps, offset), weight_grad = ctx.saved_tensors, ctx.settings, None
        scales = x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
        x_grad = _norm(x, weight, eps, offset, grad.contiguous(), scales)
        if ctx.needs_input_grad[1]:
            weight_grad = (x * scales).mul_(grad).view(-1, x.shape[-1]).sum(0).to(weight.dtype)
        return x_grad, weight_grad, None, None


@rehearsed
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    """RMS norm over the last axis, times `offset + weight`."""
    return _Norm.apply(x.contiguous(), weight, eps, offset)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Layer norm over the last axis. It has no backward pass."""
    return _norm(x.contiguous(), weight, eps, 0.0, bias=bias)


def gelu(x: Tensor) -> Tensor:
    """The exact form of GELU. It has no backward pass."""
    launch(_gelu_kernel, (-(-x.numel() // BLOCK),), x.contiguous(), out := x.new_empty(x.shape), x.numel(), BLOCK)
    return out


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, kind: str, limit: float) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.grid, ctx.settings = (-(-gate.numel() // BLOCK),), (gate.numel(), limit or float("inf"), kind, BLOCK)
        launch(_glu_kernel, ctx.grid, gate, up, None, out := torch.empty_like(gate), None, *ctx.settings)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        grad = grad.contiguous()
        grads = torch.empty_like(grad), torch.empty_like(grad)
        launch(_glu_kernel, ctx.grid, *ctx.saved_tensors, grad, *grads, *ctx.settings)
        return *grads, None, None


@rehearsed
def glu(gate: Tensor, up: Tensor, kind: str, limit: float = 0.0) -> Tensor:
    """The activated gate times `up`, each clamped by `limit` as Step-3.5 does. `kind` is "silu" or "gelu"."""
    return _Glu.apply(gate.contiguous(), up.contiguous(), kind, float(limit))
