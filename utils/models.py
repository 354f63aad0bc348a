"""Questions about a model or its config, whether or not it is a fusion."""

from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..base_chat import Messages
from ..base_errors import InputError


def host_of(config: PreTrainedConfig) -> PreTrainedConfig:
    """A fusion's host, or any other model itself."""
    return getattr(config, "host_config", config)


def seams_of(config: PreTrainedConfig) -> list:
    """The config of each seam, if there are any."""
    return getattr(config, "seams", [])


def has_attached_towers(config: PreTrainedConfig) -> bool:
    """Whether its towers came from `oblivion attach`, and so are ours to train."""
    host = host_of(config)
    return host.model_type == "oblivion_attached" or (host.model_type == "oblivion_muse_spark" and not host.is_native)


def input_device(model: PreTrainedModel) -> torch.device:
    """Where to put a batch. An offloaded model moves it on by itself."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def on_device_of(model: PreTrainedModel, batch: dict[str, Any]) -> dict[str, Any]:
    """The batch, with its tensors where the model takes them."""
    return {key: x.to(input_device(model)) if isinstance(x, torch.Tensor) else x for key, x in batch.items()}


def context_length(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model can read, if it states a limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def modalities(config: PreTrainedConfig) -> set[str]:
    """The kinds of media that a model has towers for."""
    host, towers = host_of(config), {"image": "vision", "video": "vision", "audio": "audio"}
    return {kind for kind, tower in towers.items() if getattr(host, f"{tower}_config", None) is not None}


def require_towers(config: PreTrainedConfig, messages: Messages) -> set[str]:
    """The kinds of media in `messages`, all of which the model must take."""
    kinds = {part["type"] for x in messages if isinstance(x["content"], list) for part in x["content"]} - {"text"}
    if missing := kinds - modalities(config):
        raise InputError(f"This model takes no {min(missing)}. `oblivion attach` gives a text model towers.")
    return kinds


def require_known(largest_id: int, config: PreTrainedConfig) -> None:
    """Refuse a token that the tokenizer has and the model lacks."""
    if largest_id >= (known := config.get_text_config().vocab_size):
        raise InputError(
            f"The tokenizer makes token {largest_id:,}, and the model has only {known:,}. Its embeddings must grow "
            "with `resize_token_embeddings` when tokens are added."
        )
