# mypy: allow-untyped-defs
"""Norms and activations in Triton, each as one pass over memory. They compute in fp32, and round once at the end."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernel_launch import ceil_div, early_launch_options, launch, tl, triton, try_backward_first, wait_for_inputs

BLOCK = 2048  # how many values one program takes


class Norm(NamedTuple):
    """An RMS norm for a kernel to apply, times `weight_offset + weight` if there is a weight. Without `eps`, none."""

    weight: Tensor | None = None
    eps: float | None = None
    weight_offset: float = 0.0


class Residual(NamedTuple):
    """Makes a kernel give `stream + multiplier * result` in place of its result. The stream must be contiguous."""

    stream: Tensor | None = None
    multiplier: float = 1.0


NO_NORM = Norm()
NO_RESIDUAL = Residual()


@triton.jit(do_not_specialize=["row_count"])
def _norm_kernel(
    inputs, weight, bias, residual, multiplier, output_grad, results, inverse_rms, row_count, eps,
    WIDTH: tl.constexpr, WEIGHT_OFFSET: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """A program norms BLOCK_ROWS whole rows. It is a layer norm if there is a `bias`, and else an RMS norm.

    Given `output_grad`, it runs an RMS norm backwards. It then stores the inputs' gradient, and each row's 1 / RMS.
    """
    wait_for_inputs(EARLY)
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_COLUMNS)
    offsets = rows * WIDTH + columns
    in_bounds = (rows < row_count) & (columns < WIDTH)
    values = tl.load(inputs + offsets, in_bounds, 0).to(tl.float32)
    addend = 0.0 if residual is None else tl.load(residual + offsets, in_bounds, 0).to(tl.float32)
    if bias is not None:
        mean = tl.sum(values, 1, keep_dims=True) / WIDTH
        values = tl.where(in_bounds, values - mean, 0)
    shift = 0.0 if bias is None else tl.load(bias + columns, columns < WIDTH, 0).to(tl.float32)
    gain = 1.0 if weight is None else tl.load(weight + columns, columns < WIDTH, 0).to(tl.float32) + WEIGHT_OFFSET
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    normed = values * scale

    if output_grad is None:
        tl.store(results + offsets, (normed * gain + shift) * multiplier + addend, in_bounds)
    else:
        normed_grad = tl.load(output_grad + offsets, in_bounds, 0).to(tl.float32) * gain
        along_normed = normed * tl.sum(normed_grad * normed, 1, keep_dims=True) / WIDTH
        tl.store(results + offsets, scale * (normed_grad - along_normed), in_bounds)
        tl.store(inverse_rms + rows, scale, rows < row_count)


def _launch_norm(
    inputs: Tensor,
    weight: Tensor | None,
    eps: float,
    weight_offset: float,
    bias: Tensor | None = None,
    residual: Residual = NO_RESIDUAL,
    output_grad: Tensor | None = None,
    inverse_rms: Tensor | None = None,
) -> Tensor:
    width = inputs.shape[-1]
    row_count = inputs.numel() // width
    block_columns = triton.next_power_of_2(width)
    block_rows = max(1, BLOCK // block_columns)
    results = torch.empty_like(inputs)
    launch(
        _norm_kernel, (ceil_div(row_count, block_rows),),
        inputs, weight, bias, *residual, output_grad, results, inverse_rms, row_count, eps,
        WIDTH=width, WEIGHT_OFFSET=weight_offset, BLOCK_ROWS=block_rows, BLOCK_COLUMNS=block_columns,
        num_warps=4 if block_columns <= BLOCK else 8, **early_launch_options(inputs),
    )  # fmt: skip
    return results


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.eps = eps
        ctx.weight_offset = weight_offset
        return _launch_norm(inputs, weight, eps, weight_offset)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        inputs, weight = ctx.saved_tensors
        inverse_rms = inputs.new_empty(*inputs.shape[:-1], 1, dtype=torch.float32)
        inputs_grad = _launch_norm(
            inputs, weight, ctx.eps, ctx.weight_offset, output_grad=grad.contiguous(), inverse_rms=inverse_rms
        )
        weight_grad = None
        if ctx.needs_input_grad[1]:
            grad_by_row = (inputs * inverse_rms).mul_(grad).view(-1, inputs.shape[-1])
            weight_grad = grad_by_row.sum(0).to(weight.dtype)
        return inputs_grad, weight_grad, None, None


@try_backward_first
def rms_norm(inputs: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    """RMS norm over the last axis, times `weight_offset + weight` if there is a weight."""
    return _RMSNorm.apply(inputs.contiguous(), weight, eps, weight_offset)


def add_normed(inputs: Tensor, norm: Norm, residual: Residual) -> Tensor:
    """The RMS norm of `inputs`, added to a residual stream. It has no backward pass."""
    assert norm.eps is not None
    return _launch_norm(inputs.contiguous(), norm.weight, norm.eps, norm.weight_offset, residual=residual)


def layer_norm(inputs: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Layer norm over the last axis. It has no backward pass."""
    return _launch_norm(inputs.contiguous(), weight, eps, weight_offset=0.0, bias=bias)


@triton.jit
def _gelu_kernel(inputs, outputs, count, BLOCK: tl.constexpr):
    """A program takes BLOCK values."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(inputs + offsets, offsets < count).to(tl.float32)
    # The normal distribution's tail beyond |value|, by Abramowitz and Stegun's formula 7.1.26, which is good to 1e-7.
    # With the library's erf, this kernel would be slower than memory.
    t = 1 / (1 + 0.231641888 * tl.abs(values))
    series = t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    tail = series * tl.exp(-0.5 * values * values)
    tl.store(outputs + offsets, values * tl.where(values < 0, tail, 1 - tail), offsets < count)


def gelu(inputs: Tensor) -> Tensor:
    """The exact form of GELU. It has no backward pass."""
    count = inputs.numel()
    outputs = inputs.new_empty(inputs.shape)
    launch(_gelu_kernel, (ceil_div(count, BLOCK),), inputs.contiguous(), outputs, count, BLOCK=BLOCK)
    return outputs


@triton.jit
def activate(values, ACTIVATION: tl.constexpr):
    """SiLU or the tanh form of GELU, and its derivative. Both have the form `x * sigmoid(inner(x))`."""
    if ACTIVATION == "silu":
        inner = values
        inner_slope = 1.0
    else:  # the first constant is 2 sqrt(2 / pi)
        inner = 1.5957691216057308 * (values + 0.044715 * values * values * values)
        inner_slope = 1.5957691216057308 * (1 + 0.134145 * values * values)
    sigmoid = tl.sigmoid(inner)
    return values * sigmoid, sigmoid * (1 + values * (1 - sigmoid) * inner_slope)


@triton.jit
def _glu_kernel(
    gates, ups, output_grads, results, up_grads, count, limit,
    WIDTH: tl.constexpr, INPUT_STRIDE: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK values. Given `output_grads` it runs backwards, and `results` are the gates' gradients."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    in_bounds = offsets < count
    input_offsets = offsets
    if INPUT_STRIDE != WIDTH:  # the gates and the ups are the two halves of one projection
        input_offsets = offsets // WIDTH * INPUT_STRIDE + offsets % WIDTH
    gate, slope = activate(tl.load(gates + input_offsets, in_bounds).to(tl.float32), ACTIVATION)
    up = tl.load(ups + input_offsets, in_bounds).to(tl.float32)
    # The clamps are written with `where`, so that a NaN stays one.
    clamped_gate = tl.where(gate > limit, limit, gate)
    clamped_up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if output_grads is None:
        tl.store(results + offsets, clamped_gate * clamped_up, in_bounds)
    else:
        grad = tl.load(output_grads + offsets, in_bounds).to(tl.float32)
        tl.store(results + offsets, tl.where(gate > limit, 0, grad * clamped_up * slope), in_bounds)
        tl.store(up_grads + offsets, tl.where(tl.abs(up) > limit, 0, grad * clamped_gate), in_bounds)


def _launch_glu(
    gate: Tensor,
    up: Tensor,
    activation: str,
    limit: float,
    results: Tensor,
    output_grad: Tensor | None = None,
    up_grad: Tensor | None = None,
) -> None:
    count = gate.numel()
    launch(
        _glu_kernel, (ceil_div(count, BLOCK),), gate, up, output_grad, results, up_grad, count, limit or math.inf,
        WIDTH=gate.shape[1], INPUT_STRIDE=gate.stride(0), ACTIVATION=activation, BLOCK=BLOCK,
    )  # fmt: skip


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str, limit: float) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        ctx.limit = limit
        output = gate.new_empty(gate.shape)
        _launch_glu(gate, up, activation, limit, results=output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        gate, up = ctx.saved_tensors
        grad = grad.contiguous()
        gate_grad = torch.empty_like(grad)
        up_grad = torch.empty_like(grad)
        _launch_glu(gate, up, ctx.activation, ctx.limit, results=gate_grad, output_grad=grad, up_grad=up_grad)
        return gate_grad, up_grad, None, None


@try_backward_first
def glu(gate: Tensor, up: Tensor, activation: str, limit: float = 0.0) -> Tensor:
    """`activation(gate) * up`, where the activation is "silu", or "gelu" for the tanh form of GELU.

    A `limit` other than 0 clamps as Step-3.5 does: the activated gate from above, and `up` from both sides.
    """
    gate_rows = gate.reshape(-1, gate.shape[-1])
    up_rows = up.reshape(gate_rows.shape)
    if gate_rows.stride() != up_rows.stride() or gate_rows.stride(1) != 1:
        gate_rows = gate_rows.contiguous()
        up_rows = up_rows.contiguous()
    return _Glu.apply(gate_rows, up_rows, activation, float(limit)).view(gate.shape)
