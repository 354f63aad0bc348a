"""Which classes run a host or donor, and where a model keeps its layers."""

from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
    Qwen3OmniMoeThinkerTextModel,
)

from .modeling_head import CausalLM
from .modeling_muse_spark import MuseSparkForCausalLM
from .modeling_qwen3_omni import Qwen3OmniForCausalLM
from .modeling_rnj1 import Rnj1ForCausalLM
from .modeling_step3p5 import Step3p5ForCausalLM

OWN_MODELS = (Rnj1ForCausalLM, Step3p5ForCausalLM, MuseSparkForCausalLM, Qwen3OmniForCausalLM)


def own_model_class(config: PreTrainedConfig) -> type[CausalLM] | None:
    """This repository's class for `config`, if it has one. By name, as each loaded folder has classes of its own."""
    return next((model for model in OWN_MODELS if model.config_class.__name__ == type(config).__name__), None)


def language_model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class that predicts tokens for `config`, with its towers if it has any."""
    if own := own_model_class(config):
        return own
    if not config.is_encoder_decoder:
        for mapping in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):
            if type(config) in mapping:
                return mapping[type(config)]
    raise ValueError(f"The model type {config.model_type!r} is not a decoder-only language model.")


def _build(model_class: Any, config: PreTrainedConfig) -> PreTrainedModel:
    if config._experts_implementation == "grouped_mm" and not model_class._can_set_experts_implementation():
        config._experts_implementation = None  # meant for another parent, and a dense one would refuse it
    return model_class._from_config(config, dtype=torch.get_default_dtype())


def build_language_model(config: PreTrainedConfig) -> PreTrainedModel:
    """A whole language model in the default dtype, on the default device."""
    return _build(language_model_class(config), config)


def build_stack(config: PreTrainedConfig) -> PreTrainedModel:
    """The text stack for a text config: embeddings, layers and final norm, but no head."""
    own = own_model_class(config)
    unmapped = Qwen3OmniMoeThinkerTextModel if config.model_type == "qwen3_omni_moe_text" else None
    if stack_class := own.stack_class if own else MODEL_MAPPING.get(type(config), unmapped):
        return _build(stack_class, config)
    return build_language_model(config).base_model


def find_layers(model: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    """The text layers of `model`, and their path in it."""
    config = model.config.get_text_config(decoder=True)
    depth = config.num_hidden_layers
    with_drafts = depth + (getattr(config, "num_nextn_predict_layers", 0) or 0)  # those may follow in the same list
    in_decoder = set(model.get_decoder().modules())
    for path, module in model.named_modules():
        if module in in_decoder and isinstance(module, nn.ModuleList) and len(module) in (depth, with_drafts):
            return path, module
    raise ValueError(f"{type(model).__name__} does not keep its {depth} layers in one list.")
