"""A block: the layers that a fusion takes from a donor model, run inside the donor's own stack.

The stack is Transformers' model without a head, such as `LlamaModel`. It still builds the masks and rotary tables for
each type of layer, which is why no family needs an adapter. When only some layers are taken, every other part of the
stack is replaced by a stand-in with no weights. The kept layers keep their numbers, in memory and in saved files.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel, initialization
from transformers.utils.output_capturing import _active_collector

from .base_families import build_stack, find_layers
from .configuration_oblivion import SeamConfig

# A decoder layer returns the residual stream, either bare or as the first item of a tuple.
LayerOutput = Tensor | tuple | list
LayerInputs = tuple[tuple, dict[str, Any]]  # positional and keyword arguments, as a forward pre-hook returns them


def stream_of(output: LayerOutput) -> Tensor:
    """The residual stream in what a layer returns."""
    return output[0] if isinstance(output, tuple | list) else output


def with_stream(output: LayerOutput, change: Callable[[Tensor], Tensor]) -> LayerOutput:
    """What a layer returns, with `change` applied to its residual stream."""
    if isinstance(output, tuple | list):
        return (change(output[0]), *output[1:])
    return change(output)


def with_input_stream(args: tuple, kwargs: dict[str, Any], stream: Tensor) -> LayerInputs:
    """A layer's arguments, with `stream` in place of the residual stream that it was given."""
    if args:
        return (stream, *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": stream}


class SkippedLayer(nn.Module):
    """Stands in for a layer outside the block, and passes the stream through.

    Args:
        layer: The layer that it replaces, on the meta device.
        outputs: The length of the tuple that such a layer returns, or 0 if it returns a bare tensor.
    """

    def __init__(self, layer: nn.Module, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        # The stack's loop may read a layer's plain attributes, such as its type of attention.
        for name, value in vars(layer).items():
            if not name.startswith("_"):
                setattr(self, name, value)
        # A stack may also fill buffers within its layers, as Falcon-H1's does. Such a part stays reachable, but is
        # not registered as a child, so that its weights are never allocated, loaded or saved.
        for name, child in layer.named_children():
            if child._non_persistent_buffers_set:
                self.__dict__[name] = child

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> LayerOutput:
        if not self.outputs:
            return hidden_states
        return (hidden_states,) + (None,) * (self.outputs - 1)


class SkippedEmbedding(nn.Module):
    """Stands in for a table of token or position embeddings, and adds nothing."""

    def forward(self, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return torch.zeros((), device=ids.device)


class SkippedModule(nn.Module):
    """Stands in for any other weights outside the layers, such as the final norm, and changes nothing."""

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden_states


class BlockStream:
    """Carries one call's residual stream into the first layer of a block, and out of the last.

    It travels through the stack as a keyword argument, so the hooks hold no state and threads can share a model. It is
    not a dataclass, because FSDP copies those.
    """

    def __init__(self, stream: Tensor) -> None:
        self.stream = stream
        self.finished = False


def _feed_first_layer(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> LayerInputs:
    """A stack may scale `inputs_embeds` or add to them, so the first layer gets the stream directly."""
    if "block_stream" not in kwargs:
        raise ValueError("the stack does not hand keyword arguments to its layers")
    return with_input_stream(args, kwargs, kwargs["block_stream"].stream)


def _catch_last_layer(layer: nn.Module, args: tuple, kwargs: dict[str, Any], output: LayerOutput) -> None:
    block_stream: BlockStream = kwargs["block_stream"]
    block_stream.stream = stream_of(output)
    block_stream.finished = True


def _drop_weights_outside(module: nn.Module, layers: nn.ModuleList) -> None:
    """Replace everything in `module` that has weights with a stand-in, except `layers`."""
    for name, child in module.named_children():
        if child is layers:
            continue
        if layers in child.modules():
            _drop_weights_outside(child, layers)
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
        _drop_weights_outside(block, layers)
        if config.layers:  # a "no-donor" control has none
            layers[config.first_layer].register_forward_pre_hook(_feed_first_layer, with_kwargs=True)
            layers[config.last_layer].register_forward_hook(_catch_last_layer, with_kwargs=True)

    if device.type == "meta":
        return block
    return block.to_empty(device=device)


def run_stack(block: PreTrainedModel, embeddings: Tensor, cache: Cache | None = None, **inputs: Any) -> Tensor:
    """The stack's final hidden states for `embeddings`. `inputs` are the stack's own, such as mask and positions."""
    collector = _active_collector.get()
    output = block(inputs_embeds=embeddings, cache=cache, use_cache=cache is not None, **inputs)
    if torch.compiler.is_compiling():
        # When compiled, an inner stack switches off the recording of the host's `hidden_states` as it returns.
        _active_collector.set(collector)
    return output[0]


def run_block(block: PreTrainedModel, stream: Tensor, **inputs: Any) -> Tensor:
    """Pass `stream` through the block's layers alone, with no scaling before them and no norm after."""
    block_stream = BlockStream(stream)
    run_stack(block, stream, block_stream=block_stream, **inputs)
    if not block_stream.finished:
        raise ValueError("the stack did not run the block's layers")
    return block_stream.stream
