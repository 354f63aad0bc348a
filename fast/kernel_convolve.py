# mypy: allow-untyped-defs
"""Gated DeltaNet's convolution in Triton: each channel is mixed with its own last few tokens, and goes through SiLU.

The weight is [channels, 1, taps], as in `nn.Conv1d`. Its last tap multiplies the current token.
"""

from typing import Any

import torch
from torch import Tensor

from .kernel_launch import ceil_div, launch, tl, triton, try_backward_first
from .kernel_rows import activate

BLOCK_TOKENS = 16
BLOCK_CHANNELS = 256


@triton.jit(do_not_specialize=["token_count"])
def _convolve_kernel(
    inputs, weight, output_grad, results, token_count,
    JOB: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """A program takes a block of tokens and channels in one row. What it stores depends on the JOB:

    - "forward": SiLU of the convolution.
    - "silu backward": the gradient of the convolution's result, from `output_grad`.
    - "convolution backward": the convolution with time reversed, which turns that gradient into the inputs'.
    """
    tokens = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    row = tl.program_id(2).to(tl.int64)
    offsets = (row * token_count + tokens) * CHANNELS + channels
    is_channel = channels < CHANNELS

    convolved = tl.zeros([BLOCK_TOKENS, BLOCK_CHANNELS], tl.float32)
    for tap in tl.static_range(TAPS):
        shift = TAPS - 1 - tap if JOB == "convolution backward" else tap + 1 - TAPS
        in_row = is_channel & (tokens + shift >= 0) & (tokens + shift < token_count)
        values = tl.load(inputs + offsets + shift * CHANNELS, in_row, 0).to(tl.float32)
        convolved += values * tl.load(weight + channels * TAPS + tap, is_channel).to(tl.float32)

    activated, slope = activate(convolved, "silu")
    in_bounds = is_channel & (tokens < token_count)
    if JOB == "forward":
        tl.store(results + offsets, activated, in_bounds)
    elif JOB == "silu backward":
        tl.store(results + offsets, slope * tl.load(output_grad + offsets, in_bounds), in_bounds)
    else:
        tl.store(results + offsets, convolved, in_bounds)


def _launch_convolution(job: str, inputs: Tensor, weight: Tensor, output_grad: Tensor | None = None) -> Tensor:
    rows, tokens, channels = inputs.shape
    results = torch.empty_like(inputs)
    grid = ceil_div(tokens, BLOCK_TOKENS), ceil_div(channels, BLOCK_CHANNELS), rows
    launch(
        _convolve_kernel, grid, inputs, weight, output_grad, results, tokens,
        JOB=job, CHANNELS=channels, TAPS=weight.shape[2], BLOCK_TOKENS=BLOCK_TOKENS, BLOCK_CHANNELS=BLOCK_CHANNELS,
    )  # fmt: skip
    return results


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return _launch_convolution("forward", inputs, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        convolved_grad = _launch_convolution("silu backward", inputs, weight, grad.contiguous())
        weight_grad = None
        if ctx.needs_input_grad[1]:
            tap_grads = []
            for lag in reversed(range(weight.shape[2])):
                lagged_inputs = inputs[:, : max(0, inputs.shape[1] - lag)]
                tap_grads.append((convolved_grad[:, lag:].float() * lagged_inputs).sum((0, 1)))
            weight_grad = torch.stack(tap_grads, dim=1)[:, None].to(weight.dtype)
        return _launch_convolution("convolution backward", convolved_grad, weight), weight_grad


@try_backward_first
def convolve(inputs: Tensor, weight: Tensor) -> Tensor:
    """SiLU of the causal convolution of [rows, tokens, channels]."""
    return _Convolve.apply(inputs.contiguous(), weight)


@triton.jit
def _convolve_step_kernel(
    inputs, window, weight, outputs, CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr
):
    """A program takes a block of channels in one row. It shifts the new token into their window, and convolves that."""
    channels = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[:, None]
    taps = tl.arange(0, TAPS)
    offsets = tl.program_id(1) * CHANNELS + channels
    is_channel = channels < CHANNELS
    is_earlier = taps < TAPS - 1
    earlier = tl.load(window + offsets * TAPS + taps + 1, is_channel & is_earlier)
    shifted = tl.where(is_earlier, earlier, tl.load(inputs + offsets, is_channel))
    tl.debug_barrier()  # every thread must have read the window before any overwrites it
    tl.store(window + offsets * TAPS + taps, shifted, is_channel)
    weights = tl.load(weight + channels * TAPS + taps, is_channel).to(tl.float32)
    convolved = tl.sum(shifted.to(tl.float32) * weights, 1, keep_dims=True)
    tl.store(outputs + offsets, convolved * tl.sigmoid(convolved), is_channel)


def convolve_step(inputs: Tensor, window: Tensor, weight: Tensor) -> Tensor:
    """`convolve` for one token a row. `window` holds the last inputs, [rows, channels, taps], and is updated."""
    rows, channels, taps = window.shape
    outputs = torch.empty_like(inputs)
    launch(
        _convolve_step_kernel, (ceil_div(channels, BLOCK_CHANNELS), rows), inputs, window, weight, outputs,
        CHANNELS=channels, TAPS=taps, BLOCK_CHANNELS=BLOCK_CHANNELS,
    )  # fmt: skip
    return outputs
