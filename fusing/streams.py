"""Runs a stock model on one text, for its logits or for its residual stream between layers.

The fits of `fuse` and `scan` use this. Streams are read with hooks, because `output_hidden_states` runs every layer,
and its last entry has been through the final norm.
"""

from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from transformers import PreTrainedModel

from ..base_families import find_layers
from ..fast.switch import WITHOUT_CUDNN
from ..oblivion_block import stream_of
from ..utils.models import input_device


class _StopForwardError(Exception):
    """Ends a forward pass once the deepest stream that is wanted has been read."""


def decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    """The model's own list of text layers."""
    _, layers = find_layers(model)
    return layers


def layer_input(args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """The residual stream among a layer's arguments. Some families pass it by position, and others by name."""
    return args[0] if args else kwargs["hidden_states"]


def text_logits(model: PreTrainedModel, ids: list[int]) -> Tensor:
    """The logits for one text, [tokens, vocabulary]."""
    input_ids = torch.tensor([ids], device=input_device(model))
    with sdpa_kernel(WITHOUT_CUDNN):
        return model(input_ids=input_ids, use_cache=False).logits[0]


def read_streams(model: PreTrainedModel, ids: list[int], depths: Collection[int]) -> dict[int, Tensor]:
    """The residual stream at each depth, [tokens, width] in fp32 on the CPU. No deeper layer runs.

    A depth is a number of layers passed: depth 0 is the input of layer 0, and depth n is the output of layer n - 1.
    """
    streams = {}

    def record(depth: int, stream: Tensor) -> None:
        streams[depth] = stream[0].to("cpu", torch.float32, copy=True)
        if depth == max(depths):
            raise _StopForwardError

    def record_input(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        record(0, layer_input(args, kwargs))

    def record_output(depth: int, layer: nn.Module, args: tuple, output: Tensor | tuple) -> None:
        record(depth, stream_of(output))

    layers = decoder_layers(model)
    with ExitStack() as hooks, suppress(_StopForwardError):
        for depth in depths:
            if depth == 0:
                hook = layers[0].register_forward_pre_hook(record_input, with_kwargs=True)
            else:
                hook = layers[depth - 1].register_forward_hook(partial(record_output, depth))
            hooks.enter_context(hook)
        text_logits(model, ids)
    return streams


def read_stream(model: PreTrainedModel, ids: list[int], depth: int) -> Tensor:
    """The residual stream after `depth` layers, [tokens, width]."""
    return read_streams(model, ids, [depth])[depth]


def read_last_stream(model: PreTrainedModel, ids: list[int]) -> Tensor:
    """The residual stream after the last layer and before the final norm, [tokens, width]."""
    return read_stream(model, ids, model.config.get_text_config().num_hidden_layers)
