"""What all our configs share: a format version, and a way in from and out to their published form."""

import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from .base_parts import find

# What other libraries read from the top of a config, though it may belong to a config within.
TOP_FIELDS = re.compile(r"vocab_size|hidden_size|num_hidden_layers|max_position_embeddings|[a-z]+_token_id")


def require(holds: object, problem: str) -> None:
    """Refuse a config, naming the problem."""
    if not holds:
        raise ValueError(problem)


def with_image_class(auto_map: dict[str, str], vision_config: object) -> dict[str, str]:
    """A model that sees loads through two Auto classes, whichever of them it was last loaded through."""
    names = "AutoModelForCausalLM", "AutoModelForImageTextToText"
    known = [auto_map[name] for name in names if name in auto_map]
    return auto_map | dict.fromkeys(names, known[0]) if known and vision_config is not None else auto_map


def save_code(folder: str | Path) -> None:
    """Complete the code that Transformers has copied. A checkpoint's own copy is complete already."""
    if export_code := find("export_code"):
        export_code(Path(folder))


class VersionedConfig(PreTrainedConfig):
    """A config that refuses files written in a format that this code does not know.

    One from `adopt` or `attach` also has `parents`: where its weights came from, each with its commit if on the Hub.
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
        kwargs.pop("model_type", None)  # a published file may carry that of a stock class
        super().__post_init__(**kwargs)

    def save_pretrained(self, save_directory: str | Path, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Write config.json, and beside it the code that this model runs."""
        if auto_map := getattr(self, "auto_map", None):
            host = getattr(self, "host_config", self)
            self.auto_map = with_image_class(auto_map, getattr(host, "vision_config", None))
        super().save_pretrained(save_directory)
        save_code(save_directory)
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).name), **kwargs)

    @classmethod
    def reads(cls, fields: dict[str, Any]) -> bool:
        """Whether a config.json with these fields describes this architecture."""
        return fields.get("model_type") == cls.model_type

    def published_fields(self) -> dict[str, Any]:
        """The config.json that readers of the published format take."""
        return self.to_diff_dict()


class NestedConfig(VersionedConfig):
    """A config that answers for the one within it, whose name is `inner`."""

    inner = "text_config"

    def __getattr__(self, name: str) -> Any:
        inner = self.__dict__.get(self.inner)
        if isinstance(inner, PreTrainedConfig) and TOP_FIELDS.fullmatch(name):
            return getattr(inner if hasattr(inner, name) else inner.get_text_config(), name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
