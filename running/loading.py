"""Loads a checkpoint with the installed classes. The code that a checkpoint carries is never run."""

import tempfile
import weakref
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from ..configuration_oblivion import OblivionConfig
from ..modeling_base import name_some
from ..modeling_families import language_model_class
from ..modeling_oblivion import OblivionForCausalLM
from ..modeling_rnj1 import Rnj1ForCausalLM
from ..support.errors import InputError, blaming
from ..support.source import Source


def register() -> None:
    """Make the Auto classes load fusions and RNJ-1 with the installed code, in place of each checkpoint's copy.

    The other models' types are Transformers' own, and stay so. Load those through their classes here.
    """
    for model in (OblivionForCausalLM, Rnj1ForCausalLM):
        AutoConfig.register(model.config_class.model_type, model.config_class, exist_ok=True)
        AutoModelForCausalLM.register(model.config_class, model, exist_ok=True)


def model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The installed class for a fusion, or for any model that could be a parent."""
    return OblivionForCausalLM if config.model_type == OblivionConfig.model_type else language_model_class(config)


def load_model(source: Source, *, offload: bool = True) -> PreTrainedModel:
    """The model, on the GPUs if there are any. With `offload`, what does not fit goes to the CPU and the disk."""
    source.fetch_weights()
    placement: dict[str, Any] = {"device_map": "auto"} if offload or torch.cuda.is_available() else {}
    spill = tempfile.TemporaryDirectory(prefix="oblivion-offload-")
    with blaming(source.name):
        model, report = model_class(source.config).from_pretrained(
            source.name,
            revision=source.revision,
            config=source.config,
            use_safetensors=True,
            offload_folder=spill.name,
            output_loading_info=True,
            **placement,
        )
    if report["missing_keys"]:
        raise InputError(f"{source.name} lacks tensors that its config calls for: {name_some(report['missing_keys'])}.")
    if not offload and any(weight.is_meta for weight in model.parameters()):
        raise InputError(f"{source.name} does not fit in GPU memory, and offloaded weights cannot be trained.")
    weakref.finalize(model, spill.cleanup)
    return model


def input_device(model: PreTrainedModel) -> torch.device:
    """Where to put a batch. An offloaded model moves it on by itself."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def context_length(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model can read, if it states a limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)
