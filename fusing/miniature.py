"""A stand-in for a parent that is cheap to run: the same code and the same layers, narrower, with random weights."""

import contextlib
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..base_families import build_config, language_model_class
from ..checkpoints.loading import on_meta

VOCAB = 256
WINDOW = 4
VOCABS = ("vocab_size", "vocab_size_per_layer_input")
SPANS = ("sliding_window", "chunk_size", "mamba_chunk_size")
INNER_WIDTHS = (
    *("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim", "n_inner"),
    *("q_lora_rank", "kv_lora_rank", "share_expert_dim"),
)


def _shrink(config: PreTrainedConfig, level: int) -> PreTrainedConfig:
    """Level 0 changes nothing, 1 cuts the vocabulary, windows and inner widths, and 2 the residual stream."""
    text, fields = config.get_text_config(decoder=True), config.to_dict()
    key = next((key for key in config.sub_configs if getattr(config, key) is text), None)
    changes: dict[str, Any] = {}
    if level >= 1:
        changes = dict.fromkeys(INNER_WIDTHS, 32) | dict.fromkeys(SPANS, WINDOW) | dict.fromkeys(VOCABS, VOCAB)
        changes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if level >= 2:
        changes["hidden_size"] = 8 * text.per_layer_config[0].num_attention_heads
    text_fields = fields if key is None else fields[key]
    for name, value in changes.items():
        name = text.attribute_map.get(name, name)
        if isinstance(text_fields.get(name), int) and text_fields[name] > 0:
            text_fields[name] = value
    return build_config(fields)


def adopt_weight(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Put `tensor` in place of a parameter or buffer, without a copy, and keep initialisation away from it."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    value: Any = nn.Parameter(tensor, requires_grad=False) if attribute in module._parameters else tensor
    value._is_hf_initialized = True
    setattr(module, attribute, value)


def initialise_rest(model: PreTrainedModel) -> PreTrainedModel:
    """Give whatever is still on the meta device the family's own initial values."""
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and tensor.is_meta:
                    zeros = torch.zeros_like(tensor, device="cpu")
                    tensors[name] = nn.Parameter(zeros, False) if tensors is module._parameters else zeros
    model.init_weights()
    return model.eval()


def randomise(model: PreTrainedModel) -> PreTrainedModel:
    """Give a meta model weights large enough to show a fault, as overlapping views of one pool of numbers."""
    shapes = {name: weight.shape for name, weight in model.named_parameters(remove_duplicate=False) if weight.ndim > 1}
    pool = torch.randn(max(shape.numel() for shape in shapes.values()) + 16 * len(shapes))
    pool *= model.config.get_text_config().hidden_size ** -0.5
    for index, (name, shape) in enumerate(shapes.items()):
        adopt_weight(model, name, pool[16 * index :][: shape.numel()].view(shape))
    return initialise_rest(model)


def _build(config: PreTrainedConfig) -> PreTrainedModel:
    model = randomise(on_meta(language_model_class(config), config, dtype=torch.float32))
    model(input_ids=torch.arange(3, 6)[None], use_cache=False)
    return model


def miniature(config: PreTrainedConfig) -> PreTrainedModel:
    """The narrowest version of the model that its own code still runs. Some families tie one width to another."""
    for level in (2, 1):
        with contextlib.suppress(Exception):
            return _build(_shrink(config, level))
    return _build(_shrink(config, 0))
