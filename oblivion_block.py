"""A block: a run of a donor's layers, left inside the donor's own stack so that it runs as it did there.

The stack still builds the masks and rotary tables for each layer type, which is why no family needs an adapter.
Everything else in it is hollowed out, and the kept layers keep their numbers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel, initialization
from transformers.utils.output_capturing import _active_collector

from .base_families import build_stack, find_layers
from .configuration_oblivion import SeamConfig


def stream_of(output: Any) -> Tensor:
    """The residual stream in what a layer returns."""
    return output[0] if isinstance(output, tuple | list) else output


def with_stream(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """What a layer returns, with its stream changed."""
    return (change(output[0]), *output[1:]) if isinstance(output, tuple | list) else change(output)


class SkippedLayer(nn.Module):
    """Stands in for a layer outside the block, with the plain attributes that the stack's loop may read."""

    def __init__(self, layer: nn.Module, outputs: int) -> None:
        super().__init__()
        vars(self).update({key: value for key, value in vars(layer).items() if not key.startswith("_")})
        # A stack may set its layers' constants itself, as Falcon-H1 does. These parts stay on the meta device.
        vars(self).update({name: x for name, x in layer.named_children() if x._non_persistent_buffers_set})
        self.outputs = outputs

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (hidden_states, *[None] * (self.outputs - 1)) if self.outputs else hidden_states


class SkippedEmbedding(nn.Module):
    """Stands in for a table of token or position embeddings."""

    def forward(self, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return torch.zeros((), device=ids.device)


class SkippedModule(nn.Module):
    """Stands in for any other weights outside the layers, such as the final norm."""

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return x


class BlockStream:
    """Carries one call's stream into the first layer of a block and out of the last.

    It travels as a keyword argument, so the hooks hold no state and threads can share a model. It is not a
    dataclass, because FSDP copies those.
    """

    def __init__(self, stream: Tensor) -> None:
        self.stream = stream
        self.finished = False


def _enter(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    # A stack may scale `inputs_embeds` or add to them, so the stream goes in here instead.
    if "block_stream" not in kwargs:
        raise ValueError("the stack does not hand keyword arguments to its layers")
    stream = kwargs["block_stream"].stream
    return ((stream, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": stream})


def _leave(layer: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
    kwargs["block_stream"].stream, kwargs["block_stream"].finished = stream_of(output), True


def _hollow(module: nn.Module, layers: nn.ModuleList) -> None:
    for name, child in module.named_children():
        if layers in child.modules():
            if child is not layers:
                _hollow(child, layers)
        elif isinstance(child, nn.Embedding):
            setattr(module, name, SkippedEmbedding())
        elif child.state_dict():
            setattr(module, name, SkippedModule())
    for name, _ in list(module.named_parameters(recurse=False)):
        setattr(module, name, None)


def build_block(config: SeamConfig, device: torch.device) -> PreTrainedModel:
    """The donor's stack with only the block's weights, allocated on `device` but not initialised."""
    with torch.device("meta"), initialization.meta_device_safe_creation_ops():
        block = build_stack(config.donor_config)
    _, layers = find_layers(block)
    for index, layer in enumerate(layers):
        if index not in config.layers:
            layers[index] = SkippedLayer(layer, config.layer_outputs)
    if not config.is_whole:
        _hollow(block, layers)
    if config.layers and not config.is_whole:
        layers[config.first_layer].register_forward_pre_hook(_enter, with_kwargs=True)
        layers[config.last_layer].register_forward_hook(_leave, with_kwargs=True)
    return block if device.type == "meta" else block.to_empty(device=device)


def run_stack(block: PreTrainedModel, stream: Tensor, cache: Cache | None = None, **inputs: Any) -> Tensor:
    """The stack's final states for these embeddings. `inputs` are the stack's own: the mask and the positions."""
    collector = _active_collector.get()
    output = block(inputs_embeds=stream, cache=cache, use_cache=cache is not None, **inputs)
    if torch.compiler.is_compiling():
        _active_collector.set(collector)  # when compiled, an inner stack ends the host's capture of hidden states
    return output[0]


def run_block(block: PreTrainedModel, stream: Tensor, **inputs: Any) -> Tensor:
    """Pass `stream` through the block's layers alone."""
    run_stack(block, stream, block_stream=(block_stream := BlockStream(stream)), **inputs)
    if not block_stream.finished:
        raise ValueError("the stack did not run the block's layers")
    return block_stream.stream
