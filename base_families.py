"""Which classes run a host or donor, and where a model keeps its layers."""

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

from .base_parts import find

# By each model type under which one of our models is saved or published: the names of its config and its model.
OWN = {
    **dict.fromkeys(("rnj1", "gemma3_text"), ("Rnj1Config", "Rnj1ForCausalLM")),
    "step3p5": ("Step3p5Config", "Step3p5ForCausalLM"),
    **dict.fromkeys(("oblivion_muse_spark", "muse_spark"), ("MuseSparkOmniConfig", "MuseSparkForCausalLM")),
    **dict.fromkeys(
        ("oblivion_qwen3_omni", "qwen3_omni_moe", "qwen3_omni_moe_thinker"), ("Qwen3OmniConfig", "Qwen3OmniForCausalLM")
    ),
    "oblivion_attached": ("AttachedConfig", "AttachedForCausalLM"),
    "oblivion": ("OblivionConfig", "OblivionForCausalLM"),
}


def build_config(fields: PreTrainedConfig | dict[str, Any]) -> PreTrainedConfig:
    """Build a config from the contents of its config.json, without running any code that the file points to."""
    if isinstance(fields, PreTrainedConfig):
        return fields
    fields = {key: value for key, value in fields.items() if key != "auto_map"}
    model_type = str(fields.get("model_type"))
    if model_type in OWN:
        if (own := find(OWN[model_type][0])) and own.reads(fields):
            return own.from_dict(fields)
        if model_type != "gemma3_text":  # which is RNJ-1 only at times
            raise ValueError(f"This copy of the code has no {model_type!r} model. Use the `oblivion` package.")
    if model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"Neither Transformers nor Oblivion implements the model type {model_type!r}, and a parent's own code "
            "cannot travel with a fusion. A newer Transformers may know it."
        )
    return CONFIG_MAPPING[model_type].from_dict(fields)


def text_config_under_towers(given: PreTrainedConfig | dict[str, Any]) -> PreTrainedConfig:
    """A copy, since the config may belong to a live model."""
    if (given["model_type"] if isinstance(given, dict) else given.model_type) == "oblivion":
        raise ValueError("Towers join a fusion through its host. `oblivion attach` arranges that.")
    text = copy.deepcopy(build_config(given))
    if text.get_text_config() is not text:
        raise ValueError(f"text_config is a {text.model_type!r}, which has towers of its own.")
    return text


def own_model_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """This repository's class for `config`, if it has one. By name, as each loaded folder has classes of its own."""
    config_name, model_name = OWN.get(config.model_type, (None, None))
    return find(model_name) if model_name and type(config).__name__ == config_name else None


def language_model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class that predicts tokens for `config`, with its towers if it has any."""
    if own := own_model_class(config):
        return own
    if not config.is_encoder_decoder:
        for mapping in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING):
            if type(config) in mapping:
                return mapping[type(config)]
    raise ValueError(f"The model type {config.model_type!r} is not a decoder-only language model.")


def _build(model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    takes = {"grouped_mm": model_class._can_set_experts_implementation(), "oblivion": own_model_class(config)}
    if not takes.get(config._experts_implementation, True):
        config._experts_implementation = None  # meant for another parent, and this one would refuse it
    return model_class._from_config(config, dtype=torch.get_default_dtype())


def build_language_model(config: PreTrainedConfig) -> PreTrainedModel:
    """A whole language model in the default dtype, on the default device."""
    return _build(language_model_class(config), config)


def build_stack(config: PreTrainedConfig) -> PreTrainedModel:
    """The text stack for a text config: embeddings, layers and final norm, but no head."""
    own = own_model_class(config)
    unmapped = transformers.Qwen3OmniMoeThinkerTextModel if config.model_type == "qwen3_omni_moe_text" else None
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
