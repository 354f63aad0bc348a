"""Finds and runs the decoder layers of vLLM's models, and edits the residual stream between them.

A fusion's hooks use this to add to the stream of its main model, and to run the layers that it took from another.

vLLM's layers pass the stream on in one of three ways, depending on the family:
- as one tensor;
- as `(hidden_states, residual)`, whose sum is the stream, and which the next layer's norm adds up;
- as such a pair in which `hidden_states` is already the whole stream.
"""

from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from .families import Family

LayerOutput = Tensor | tuple[Tensor, Tensor | None]
StreamEdit = Callable[[Tensor], Tensor]


def find_layers(model: nn.Module) -> nn.ModuleList:
    """The layers of the text decoder, which is the only module with a `start_layer` for pipeline parallelism."""
    for module in model.modules():
        if "start_layer" not in vars(module):
            continue
        for child in module.children():
            if isinstance(child, nn.ModuleList):
                return child
    raise ValueError(f"{type(model).__name__} has no list of decoder layers.")


@cache
def _parameter_names(forward: Callable) -> list[str]:
    """The names of a method's parameters after `self`."""
    return list(signature(forward).parameters)[1:]


def _as_pair(output: LayerOutput) -> tuple[Tensor, Tensor | None]:
    if isinstance(output, tuple):
        return output
    return output, None


def _read_stream(family: Family, output: LayerOutput) -> Tensor:
    hidden_states, residual = _as_pair(output)
    if family.defers_residual and residual is not None:
        return hidden_states + residual
    return hidden_states


def edit_output_stream(family: Family, output: LayerOutput, change: StreamEdit) -> LayerOutput:
    """Apply `change` to the stream in a layer's output, and return it in the form that the next layer expects."""
    stream = change(_read_stream(family, output))
    if not isinstance(output, tuple):
        return stream
    _, residual = output
    if family.defers_residual and residual is not None:
        return torch.zeros_like(stream), stream
    return stream, residual


def edit_input_stream(
    layer: nn.Module, args: tuple, kwargs: dict[str, Any], change: StreamEdit
) -> tuple[tuple, dict[str, Any]]:
    """A forward pre-hook that applies `change` to the stream. It suits only a first layer, which gets no residual."""
    arguments = dict(zip(_parameter_names(type(layer).forward), args, strict=False))
    arguments.update(kwargs)
    arguments["hidden_states"] = change(arguments["hidden_states"])
    return (), arguments


def run_layers(family: Family, layers: list[nn.Module], stream: Tensor, positions: Tensor) -> Tensor:
    """Pass `stream`, [tokens, width], through some of a decoder's layers."""
    output: LayerOutput = stream
    for layer in layers:
        hidden_states, residual = _as_pair(output)
        offered = {"positions": positions, "hidden_states": hidden_states, "residual": residual}
        accepted = _parameter_names(type(layer).forward)
        output = layer(**{name: value for name, value in offered.items() if name in accepted})
    return _read_stream(family, output)
