"""What all our configs share: a format version, and a way in from and out to their published form."""

import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from .base_parts import find

FORMAT_VERSION = 1
# What other libraries read from the top of a config, though it may belong to a config within.
TOP_FIELDS = re.compile(r"vocab_size|hidden_size|num_hidden_layers|max_position_embeddings|[a-z]+_token_id")


def require(holds: object, problem: str) -> None:
    """Refuse a config, naming the problem."""
    if not holds:
        raise ValueError(problem)


def save_code(folder: str | Path) -> None:
    """Complete the code that Transformers has copied. A checkpoint's own copy is complete already."""
    if export_code := find("export_code"):
        export_code(Path(folder))


class VersionedConfig(PreTrainedConfig):
    """A config that refuses files written in a format that this code does not know.

    One from `adopt` or `attach` also has `parents`: where its weights came from, each with its commit if on the Hub.
    """

    keys_to_ignore_at_inference = ["cache", "final_stream", "mtp_loss", "aux_loss", "router_logits"]

    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version != FORMAT_VERSION:
            raise ValueError(
                f"This config has format_version {self.format_version!r}, and this code reads {FORMAT_VERSION}. "
                "Upgrade Oblivion, or load the checkpoint's own code with trust_remote_code=True."
            )
        kwargs.pop("model_type", None)  # a published file may carry that of a stock class
        super().__post_init__(**kwargs)

    def save_pretrained(self, save_directory: str | Path, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Write config.json, and beside it the code that this model runs."""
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
