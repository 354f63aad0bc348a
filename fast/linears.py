"""How the fast modules run their linear layers, and the checks that they make before they call a kernel.

A kernel reads a layer's weight without calling the layer. That is right only if the call would do nothing else, so
anything with hooks, adapters or shards is called as usual. So are quantised weights, except for torchao's int8.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .branches import Branch
from .kernel_decode import ROW_MULTIPLE, Matrix, project
from .kernel_int8 import MAX_TOKENS, int8_linear
from .switch import is_plain_int8, retry_without_kernels, triton_applies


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
    return all(can_read(weight, inputs.device) for weight in module.parameters(recurse=False))


def can_read(weight: Tensor, device: torch.device) -> bool:
    """Whether a kernel on `device` can read this weight."""
    if type(weight) is nn.Parameter:
        return weight.device == device and weight.is_contiguous()
    return is_plain_int8(weight) and weight.device == device


def as_matrix(weight: Tensor, bias: Tensor | None = None) -> Matrix:
    """A weight that `can_read` has passed, as a kernel reads it."""
    if type(weight) is nn.Parameter:
        return Matrix(weight, None, bias)
    return Matrix(weight.qdata, weight.scale.squeeze(-1), bias)  # type: ignore[attr-defined]


def matrix_of(linear: nn.Linear) -> Matrix:
    """The same for a whole linear layer."""
    return as_matrix(linear.weight, linear.bias)


def is_one_token(inputs: Tensor) -> bool:
    """Whether `inputs` is a single token, without gradients, that our kernels take."""
    return inputs.numel() == inputs.shape[-1] and not torch.is_grad_enabled() and kernels_take(inputs)


def fits_int8_kernels(inputs: Tensor) -> bool:
    """Whether `inputs` is few enough tokens, without gradients, for our kernels on int8 weights."""
    return not torch.is_grad_enabled() and kernels_take(inputs) and inputs.numel() <= MAX_TOKENS * inputs.shape[-1]


def can_project(inputs: Tensor, *linears: nn.Linear) -> bool:
    """Whether one launch of the `project` kernel can take `inputs` through all of `linears`."""
    if not is_one_token(inputs) or not all(_is_plain_linear(linear, inputs) for linear in linears):
        return False
    kinds = {(type(linear.weight), linear.bias is None) for linear in linears}
    return len(kinds) == 1 and all(linear.out_features % ROW_MULTIPLE == 0 for linear in linears)


def _is_plain_linear(linear: nn.Module, inputs: Tensor) -> bool:
    # Adapters and most quantisers change the class.
    return type(linear) is nn.Linear and linear.weight.dtype == inputs.dtype and can_bypass(linear, inputs)


@retry_without_kernels
def apply_linears(inputs: Tensor, *linears: nn.Linear) -> Sequence[Tensor]:
    """The output of each of these layers for the same inputs."""
    if can_project(inputs, *linears):
        return project(inputs, *map(matrix_of, linears))
    if len(linears) == 1 or not Branch.applies(inputs):
        return [_apply_linear(inputs, linear) for linear in linears]

    # Each layer gets its own branch of the CUDA graph, so that the small ones add no time.
    branches = [Branch(inputs.device, f"linear {index}") for index in range(len(linears))]
    outputs = []
    for linear, branch in zip(linears, branches, strict=True):
        with branch.running():
            outputs.append(_apply_linear(inputs, linear))
    for branch in branches:
        branch.join()
    return outputs


def _apply_linear(inputs: Tensor, linear: nn.Linear) -> Tensor:
    if type(linear) is not nn.Linear or not is_plain_int8(linear.weight):  # the usual case, and the quickest to tell
        return linear(inputs)
    if fits_int8_kernels(inputs) and _is_plain_linear(linear, inputs):
        return int8_linear(inputs, matrix_of(linear))
    return linear(inputs)
