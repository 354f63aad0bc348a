"""Builds a language model of any family, ours or Transformers' own, from its config.

A fusion's host and donors, and the text model under attached towers, may be of any family. These functions choose the
classes for such a model, without running any code that its checkpoint points to.
"""

import copy
from typing import Any

import torch
import transformers
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
)

from .base_parts import MODEL_CLASS_NAMES, find_model

# RNJ-1 is published under Gemma 3's model type. So a config of this type may be either, and `reads` tells which.
SHARED_MODEL_TYPE = "gemma3_text"


def build_config(fields: PreTrainedConfig | dict[str, Any]) -> PreTrainedConfig:
    """Build a config from the contents of its config.json. A config is returned as it is."""
    if isinstance(fields, PreTrainedConfig):
        return fields
    fields = {key: value for key, value in fields.items() if key != "auto_map"}
    model_type = str(fields.get("model_type"))

    if model_type in MODEL_CLASS_NAMES:
        model_class = find_model(MODEL_CLASS_NAMES[model_type])
        if model_class is not None and model_class.config_class.reads(fields):
            return model_class.config_class.from_dict(fields)
        if model_type != SHARED_MODEL_TYPE:
            raise ValueError(f"This copy of the code has no {model_type!r} model. Use the `oblivion` package.")
    if model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"Neither Transformers nor Oblivion implements the model type {model_type!r}, and a parent's own code "
            "cannot travel with a fusion. A newer Transformers may know it."
        )
    return CONFIG_MAPPING[model_type].from_dict(fields)


def text_config_under_towers(given: PreTrainedConfig | dict[str, Any]) -> PreTrainedConfig:
    """The config of a text model that is to get vision or audio towers. It is a copy, as `given` may be in use."""
    model_type = given["model_type"] if isinstance(given, dict) else given.model_type
    if model_type == "oblivion":
        raise ValueError("Towers join a fusion through its host. `oblivion attach` arranges that.")
    config = copy.deepcopy(build_config(given))
    if config.get_text_config() is not config:
        raise ValueError(f"text_config is a {config.model_type!r}, which has towers of its own.")
    return config


def is_own_config(config: PreTrainedConfig) -> bool:
    """Whether `config` is one of this repository's. Each loaded folder has its own classes, so `isinstance` fails."""
    return hasattr(type(config), "newest_format")


def own_model_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """This repository's class for `config`, or None if the config is one of Transformers' own."""
    if not is_own_config(config):
        return None
    return find_model(MODEL_CLASS_NAMES[config.model_type])


def language_model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class that predicts tokens for `config`, with its towers if it has any."""
    own_class = own_model_class(config)
    if own_class is not None:
        return own_class
    if not config.is_encoder_decoder:
        for mapping in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):
            if type(config) in mapping:
                return mapping[type(config)]
    raise ValueError(f"The model type {config.model_type!r} is not a decoder-only language model.")


def build_language_model(config: PreTrainedConfig) -> PreTrainedModel:
    """A whole language model in the default dtype, on the default device."""
    return _build(language_model_class(config), config)


def build_stack(config: PreTrainedConfig) -> PreTrainedModel:
    """The text stack for a text config: embeddings, layers and final norm, but no head."""
    own_class = own_model_class(config)
    if own_class is not None:
        return _build(own_class.stack_class, config)
    if type(config) in MODEL_MAPPING:
        return _build(MODEL_MAPPING[type(config)], config)
    if config.model_type == "qwen3_omni_moe_text":  # which no Auto class knows
        return _build(transformers.Qwen3OmniMoeThinkerTextModel, config)
    return build_language_model(config).base_model


def _build(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    # A user's choice of experts backend reaches every model in a fusion. One that would refuse it keeps its default.
    if config._experts_implementation == "grouped_mm" and not model_class._can_set_experts_implementation():
        config._experts_implementation = None
    if config._experts_implementation == "oblivion" and not is_own_config(config):
        config._experts_implementation = None
    return model_class._from_config(config, dtype=torch.get_default_dtype())


def find_layers(model: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    """The path within `model` of its text layers, and their list: the one in its decoder of the right length."""
    config = model.config.get_text_config(decoder=True)
    depth = config.num_hidden_layers
    draft_layers = getattr(config, "num_nextn_predict_layers", 0) or 0  # these may follow in the same list
    decoder_modules = set(model.get_decoder().modules())
    for path, module in model.named_modules():
        is_list = module in decoder_modules and isinstance(module, nn.ModuleList)
        if is_list and len(module) in (depth, depth + draft_layers):
            return path, module
    raise ValueError(f"{type(model).__name__} does not keep its {depth} layers in one list.")
