"""What all our configs share: a format version, and a way in from and out to their published form."""

import re
from typing import Any

from transformers import PreTrainedConfig

FORMAT_VERSION = 1
# What other libraries read from the top of a config, though it may belong to a config within.
TOP_FIELDS = re.compile(r"vocab_size|hidden_size|num_hidden_layers|max_position_embeddings|[a-z]+_token_id")


def require(holds: object, problem: str) -> None:
    """Refuse a config, naming the problem."""
    if not holds:
        raise ValueError(problem)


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

    @classmethod
    def reads(cls, fields: dict[str, Any]) -> bool:
        """Whether a config.json with these fields describes this architecture."""
        return fields.get("model_type") == cls.model_type

    def published_fields(self) -> dict[str, Any]:
        """The config.json that readers of the published format take."""
        return self.to_diff_dict()
