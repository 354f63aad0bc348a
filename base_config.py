"""The base classes of all our configs.

They add three things to Transformers' config: a format version, saving the model's code beside config.json, and a way
to read and write the published form, which is the config.json as the model's authors released it.
"""

import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from .base_parts import find

# Other libraries read these from the top level of a config, even when they belong to a nested one.
TOP_LEVEL_FIELDS = re.compile(r"vocab_size|hidden_size|num_hidden_layers|max_position_embeddings|[a-z]+_token_id")
VISION_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText")


def require(condition: object, message: str) -> None:
    """Raise a `ValueError` with `message` unless `condition` is true."""
    if not condition:
        raise ValueError(message)


def complete_auto_map(auto_map: dict[str, str], vision_config: object) -> dict[str, str]:
    """Let a model with a vision tower load through both of its Auto classes.

    Transformers would save only the one through which the model was last loaded.
    """
    if vision_config is None:
        return auto_map
    for auto_class in VISION_AUTO_CLASSES:
        if auto_class in auto_map:
            return auto_map | dict.fromkeys(VISION_AUTO_CLASSES, auto_map[auto_class])
    return auto_map


def save_code(folder: str | Path) -> None:
    """Write all the code that the model in `folder` runs, of which Transformers copies only a part.

    Code that was loaded from a checkpoint has no exporter and needs none: Transformers' copy of it is complete.
    """
    export_code = find("export_code")
    if export_code is not None:
        export_code(Path(folder))


class VersionedConfig(PreTrainedConfig):
    """A config that refuses files written in a newer format than this code knows.

    One written by `oblivion adopt` or `oblivion attach` also has `parents`: the models that its weights came from, each
    with its commit if it is on the Hub.
    """

    keys_to_ignore_at_inference = ["cache", "final_stream", "mtp_loss", "aux_loss", "router_logits"]

    newest_format = 1

    format_version: int = 1

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version not in range(1, self.newest_format + 1):
            raise ValueError(
                f"This config has format_version {self.format_version!r}, and this code reads up to "
                f"{self.newest_format}. Upgrade Oblivion, or load the model's own code with trust_remote_code=True."
            )
        kwargs.pop("model_type", None)  # a published file may carry the type of one of Transformers' classes
        super().__post_init__(**kwargs)

    def save_pretrained(self, save_directory: str | Path, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Write config.json, and beside it the code that this model runs."""
        auto_map = getattr(self, "auto_map", None)
        if auto_map:
            # A fusion's vision tower is that of its host, the model into which the others are fused.
            tower_owner = getattr(self, "host_config", self)
            self.auto_map = complete_auto_map(auto_map, getattr(tower_owner, "vision_config", None))
        super().save_pretrained(save_directory)
        save_code(save_directory)
        if push_to_hub:
            repo_id = kwargs.pop("repo_id", Path(save_directory).name)
            self.push_to_hub(repo_id, **kwargs)

    @classmethod
    def reads(cls, fields: dict[str, Any]) -> bool:
        """Whether a config.json with these fields describes this architecture."""
        return fields.get("model_type") == cls.model_type

    def optional_parts(self) -> list[str]:
        """The names, as in base_parts.py, of the optional code that a checkpoint of this model carries.

        A subclass adds what its own layers use. Each nested config is asked for its own.
        """
        return ["install_fast_paths", "list_fast_paths", "GraphDecoder", "batching_manager", "BatchGraphs"]

    def published_fields(self) -> dict[str, Any]:
        """The contents of config.json in the published form, for programs that do not run our code."""
        return self.to_diff_dict()


class NestedConfig(VersionedConfig):
    """A config that wraps a language model's, and offers that one's sizes and token ids as its own."""

    inner = "text_config"  # the name of the attribute that holds the wrapped config

    def __getattr__(self, name: str) -> Any:
        wrapped = self.__dict__.get(self.inner)  # `getattr` would recurse while the attribute is not yet set
        if not isinstance(wrapped, PreTrainedConfig) or not TOP_LEVEL_FIELDS.fullmatch(name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        if hasattr(wrapped, name):
            return getattr(wrapped, name)
        return getattr(wrapped.get_text_config(), name)
