"""Questions about a model or its config, which work whether or not the model is a fusion.

A fusion is a host, a whole model that keeps its tokenizer and head, joined by seams to layers of other models. A tower
is a model's encoder for pictures, video or sound.

This file ships in checkpoints that have an endpoint, so it must not import the config of any one model.
"""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..base_conversation import Messages
from ..base_errors import InputError

# The part of a config that describes the tower for each kind of media.
TOWER_CONFIGS = {"image": "vision_config", "video": "vision_config", "audio": "audio_config"}


def host_of(config: PreTrainedConfig) -> PreTrainedConfig:
    """The config of a fusion's host. For any other model, its own config."""
    return getattr(config, "host_config", config)


def seams_of(config: PreTrainedConfig) -> list[Any]:
    """The `SeamConfig` of each of a fusion's seams. Any other model has none."""
    return getattr(config, "seams", [])


def has_attached_towers(config: PreTrainedConfig) -> bool:
    """Whether the towers came from `oblivion attach`, so that their maps into the text model are yet to be trained."""
    host = host_of(config)
    if host.model_type == "oblivion_muse_spark":
        return not host.is_native
    return host.model_type == "oblivion_attached"


def input_device(model: PreTrainedModel) -> torch.device:
    """Where to put a batch. An offloaded model is on the meta device, and moves its inputs from the CPU by itself."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def on_device_of(model: PreTrainedModel, batch: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the batch, with its tensors where the model takes them."""
    device = input_device(model)
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in batch.items()}


def context_length(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model can read, if it states a limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def modalities(config: PreTrainedConfig) -> set[str]:
    """The kinds of media that a model has towers for."""
    host = host_of(config)
    return {kind for kind, tower in TOWER_CONFIGS.items() if getattr(host, tower, None) is not None}


def require_towers(config: PreTrainedConfig, messages: Messages) -> set[str]:
    """Refuse messages that hold media for which the model has no tower. Returns the kinds of media that they hold."""
    kinds: set[str] = set()
    for message in messages:
        if isinstance(message["content"], list):
            kinds.update(part["type"] for part in message["content"] if part["type"] != "text")
    unsupported = kinds - modalities(config)
    if unsupported:
        raise InputError(f"This model takes no {min(unsupported)}. `oblivion attach` gives a text model towers.")
    return kinds


def require_in_vocabulary(largest_id: int, config: PreTrainedConfig) -> None:
    """Refuse a token that the tokenizer has and the model lacks."""
    vocab_size = config.get_text_config().vocab_size
    if largest_id >= vocab_size:
        raise InputError(
            f"The tokenizer makes token {largest_id:,}, and the model has only {vocab_size:,}. Its embeddings must "
            "grow with `resize_token_embeddings` when tokens are added."
        )
