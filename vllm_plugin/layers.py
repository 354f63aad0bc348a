"""vLLM's text layers: where a model keeps them, and how each takes and returns the stream."""

from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from .families import Family


def find_layers(model: nn.Module) -> nn.ModuleList:
    """The layers of the text stack, which is the one part that notes a range for pipeline parallelism."""
    stack = next(part for part in model.modules() if "start_layer" in vars(part))
    return next(child for child in stack.children() if isinstance(child, nn.ModuleList))


@cache
def _arguments(forward: Callable) -> list[str]:
    return list(signature(forward).parameters)[1:]


def stream_of(family: Family, output: Any) -> Tensor:
    """The residual stream in what a layer returns."""
    hidden, residual = output if isinstance(output, tuple) else (output, None)
    return hidden + residual if family.defers and residual is not None else hidden


def with_stream(family: Family, output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """What a layer returns, with its stream changed."""
    stream = change(stream_of(family, output))
    if not isinstance(output, tuple):
        return stream
    return (torch.zeros_like(stream), stream) if family.defers and output[1] is not None else (stream, output[1])


def with_input(layer: nn.Module, args: tuple, kwargs: dict, change: Callable[[Tensor], Tensor]) -> tuple[tuple, dict]:
    """The arguments of a stack's first layer, with the stream changed."""
    named = dict(zip(_arguments(type(layer).forward), args, strict=False)) | kwargs
    return (), named | {"hidden_states": change(named["hidden_states"])}


def run_layers(family: Family, layers: list[nn.Module], stream: Tensor, positions: Tensor) -> Tensor:
    """Pass `stream`, [tokens, width], through some of a stack's layers."""
    output: Any = stream
    for layer in layers:
        hidden, residual = output if isinstance(output, tuple) else (output, None)
        offered = {"positions": positions, "hidden_states": hidden, "residual": residual}
        output = layer(**{name: x for name, x in offered.items() if name in _arguments(type(layer).forward)})
    return stream_of(family, output)
