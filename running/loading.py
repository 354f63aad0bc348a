"""Loads a checkpoint with the installed classes. The code that a checkpoint carries is never run."""

import tempfile
import weakref
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from ..configuration_oblivion import OblivionConfig
from ..errors import InputError, blaming
from ..modeling_base import name_some
from ..modeling_families import language_model_class
from ..modeling_muse_spark import MuseSparkForCausalLM
from ..modeling_oblivion import OblivionForCausalLM
from ..modeling_qwen3_omni import Qwen3OmniForCausalLM
from ..modeling_rnj1 import Rnj1ForCausalLM
from ..support.source import Source


def register() -> None:
    """Make the Auto classes load our models with the installed code, in place of each checkpoint's copy.

    Step-3.5's model type is Transformers' own, and stays so. Load that one through `Step3p5ForCausalLM`.
    """
    for model in (OblivionForCausalLM, Rnj1ForCausalLM, MuseSparkForCausalLM, Qwen3OmniForCausalLM):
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


def modalities(config: PreTrainedConfig) -> set[str]:
    """The kinds of media that a model has towers for."""
    host, towers = getattr(config, "host_config", config), {"image": "vision", "video": "vision", "audio": "audio"}
    return {kind for kind, tower in towers.items() if getattr(host, f"{tower}_config", None) is not None}


def media_processor(source: Source, conversations: list) -> Any:
    """The processor for these conversations, which hold media."""
    parts = (part for chat in conversations for x in chat if isinstance(x["content"], list) for part in x["content"])
    if missing := {part["type"] for part in parts} - modalities(source.config) - {"text"}:
        raise InputError(f"{source.name} takes no {min(missing)}. `oblivion attach` gives a text model towers.")
    if (processor := source.processor()) is None:
        raise InputError(f"The commands read media for Muse and Qwen3-Omni models. For {source.name}, use Python.")
    return processor
