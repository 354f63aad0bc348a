"""Builds a miniature of a model: its own code and all of its layers, but narrower, and with random weights.

A miniature needs only a config and is cheap to run, so the checks that precede `fuse` and `attach` run on miniatures.
The helpers that fill a model on the meta device with weights are here too.
"""

from contextlib import suppress

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..base_families import build_config, language_model_class
from ..checkpoints.loading import build_on_meta

VOCAB_SIZE = 256
WINDOW = 4  # of sliding or chunked layers, in tokens. A short input then crosses its edge
INNER_WIDTH = 32
WIDTH_PER_HEAD = 8
POOL_STRIDE = 16  # how far apart two random weights start in the numbers that they share

# What families call these sizes in their configs.
VOCAB_FIELDS = ("vocab_size", "vocab_size_per_layer_input")
WINDOW_FIELDS = ("sliding_window", "chunk_size", "mamba_chunk_size")
INNER_WIDTH_FIELDS = (
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "ffn_dim",
    "n_inner",
    "q_lora_rank",
    "kv_lora_rank",
    "share_expert_dim",
)
SMALL_SIZES = {
    **dict.fromkeys(INNER_WIDTH_FIELDS, INNER_WIDTH),
    **dict.fromkeys(WINDOW_FIELDS, WINDOW),
    **dict.fromkeys(VOCAB_FIELDS, VOCAB_SIZE),
    # The special tokens must lie within the smaller vocabulary.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FIRST_PLAIN_TOKEN = 3


def build_miniature(config: PreTrainedConfig) -> PreTrainedModel:
    """The narrowest version of the model that its own code still runs.

    Some families tie one width to another, and fail in any way when those disagree. So this first shrinks everything,
    then all but the residual stream, and at last nothing.
    """
    with suppress(Exception):
        heads = config.get_text_config(decoder=True).per_layer_config[0].num_attention_heads
        return _build_and_try(_resize(config, {**SMALL_SIZES, "hidden_size": WIDTH_PER_HEAD * heads}))
    with suppress(Exception):
        return _build_and_try(_resize(config, SMALL_SIZES))
    return _build_and_try(_resize(config, {}))


def _resize(config: PreTrainedConfig, sizes: dict[str, int]) -> PreTrainedConfig:
    """A copy whose text config has these sizes. A field that is absent, unset or 0 is left so."""
    text_config = config.get_text_config(decoder=True)
    fields = config.to_dict()
    text_fields = fields
    for key in config.sub_configs:
        if getattr(config, key) is text_config:
            text_fields = fields[key]
            break
    for name, size in sizes.items():
        stored_name = text_config.attribute_map.get(name, name)
        current = text_fields.get(stored_name)
        if isinstance(current, int) and current > 0:
            text_fields[stored_name] = size
    return build_config(fields)


def _build_and_try(config: PreTrainedConfig) -> PreTrainedModel:
    """A random model, which has run on three tokens without an error."""
    model = randomise(build_on_meta(language_model_class(config), config, dtype=torch.float32))
    model(input_ids=torch.arange(FIRST_PLAIN_TOKEN, FIRST_PLAIN_TOKEN + 3)[None], use_cache=False)
    return model


def randomise(model: PreTrainedModel) -> PreTrainedModel:
    """Give a model on the meta device random weights, large enough for a fault to show in its output.

    All matrices are overlapping views of one pool of numbers, so together they take the memory of the largest.
    """
    parameters = model.named_parameters(remove_duplicate=False)
    shapes = {name: weight.shape for name, weight in parameters if weight.ndim > 1}
    largest = max(shape.numel() for shape in shapes.values())
    pool = torch.randn(largest + POOL_STRIDE * len(shapes))
    pool *= model.config.get_text_config().hidden_size ** -0.5
    for index, (name, shape) in enumerate(shapes.items()):
        start = POOL_STRIDE * index
        assign_weight(model, name, pool[start : start + shape.numel()].view(shape))
    return initialise_rest(model)


def assign_weight(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Put `tensor` in place of a parameter or buffer without a copy, and mark it so that `init_weights` skips it."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if attribute in module._parameters:
        tensor = nn.Parameter(tensor, requires_grad=False)
    tensor._is_hf_initialized = True  # type: ignore[attr-defined]
    setattr(module, attribute, tensor)


def initialise_rest(model: PreTrainedModel) -> PreTrainedModel:
    """Give whatever is still on the meta device its family's own initial values, on the CPU."""
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter.is_meta:
                zeros = torch.zeros_like(parameter, device="cpu")
                module._parameters[name] = nn.Parameter(zeros, requires_grad=False)
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_meta:
                module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    model.init_weights()
    return model.eval()
