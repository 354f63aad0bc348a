"""How the fast modules run their linear layers, and the checks that they make before they call a kernel.

A kernel reads a layer's weight without calling the layer. That is right only if the call would do nothing else, so
anything with hooks, adapters, shards or quantised weights is called as usual.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn

from .kernel_decode import ROW_MULTIPLE, project
from .switch import retry_without_kernels, triton_applies

MAX_LINEARS = 4  # on one input: attention has query, key, value and a gate


def kernels_take(value: object) -> bool:
    """Whether `value` is a tensor that our kernels take.

    They take no subclass of Tensor, which is sharded or fake, and nothing under `torch.compile`, which fuses by itself.
    """
    if torch.compiler.is_compiling() or type(value) is not Tensor:
        return False
    return triton_applies(value) and value.numel() > 0


def can_bypass(module: nn.Module, inputs: Tensor) -> bool:
    """Whether a kernel may use the module's weights in place of a call: it has no hooks, shards or offloaded parts."""
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return False
    return all(
        type(weight) is nn.Parameter and weight.device == inputs.device and weight.is_contiguous()
        for weight in module.parameters(recurse=False)
    )


def can_project(inputs: Tensor, *linears: nn.Module) -> bool:
    """Whether `inputs` is a single token, without gradients, that the `project` kernel can take through `linears`."""
    is_one_token = inputs.numel() == inputs.shape[-1]
    if not is_one_token or torch.is_grad_enabled() or not kernels_take(inputs):
        return False
    return all(
        type(linear) is nn.Linear  # adapters and quantisers change the class
        and linear.bias is None
        and linear.weight.dtype == inputs.dtype
        and len(linear.weight) % ROW_MULTIPLE == 0
        and can_bypass(linear, inputs)
        for linear in linears
    )


@retry_without_kernels
def apply_linears(inputs: Tensor, *linears: nn.Linear) -> Sequence[Tensor]:
    """The output of each of these layers for the same inputs."""
    if can_project(inputs, *linears):
        return project(inputs, *(linear.weight for linear in linears))
    if len(linears) > 1 and inputs.is_cuda and torch.cuda.is_current_stream_capturing() and not torch.is_grad_enabled():
        return _apply_side_by_side(inputs, linears)
    return [linear(inputs) for linear in linears]


def _apply_side_by_side(inputs: Tensor, linears: Sequence[nn.Linear]) -> list[Tensor]:
    """Give each layer its own branch of the CUDA graph being captured, so that the small ones add no time."""
    main_stream = torch.cuda.current_stream(inputs.device)
    side_streams = _side_streams(inputs.device)[: len(linears)]
    outputs = []
    for linear, stream in zip(linears, side_streams, strict=True):
        stream.wait_stream(main_stream)
        with torch.cuda.stream(stream):
            outputs.append(linear(inputs))
    for stream in side_streams:
        main_stream.wait_stream(stream)
    return outputs


@cache
def _side_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(MAX_LINEARS)]
