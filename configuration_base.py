"""The format version that every saved config carries."""

from typing import Any

from transformers import PreTrainedConfig

FORMAT_VERSION = 1


class VersionedConfig(PreTrainedConfig):
    """A config that refuses files written in a format that this code does not know."""

    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version != FORMAT_VERSION:
            raise ValueError(
                f"This config has format_version {self.format_version!r}, and this code reads {FORMAT_VERSION}. "
                "Upgrade Oblivion, or load the checkpoint's own code with trust_remote_code=True."
            )
        super().__post_init__(**kwargs)
