"""The config of Muse Spark's towers, its encoders for pictures, video and sound, on a text stack.

Its three parts are Transformers' own configs.
"""

import copy
from typing import Any

from transformers import AutoConfig, MuseSparkAudioConfig, MuseSparkVisionConfig
from transformers.configuration_utils import SubConfigSpec

from .base_config import NestedConfig
from .base_families import text_config_under_towers

PUBLISHED_MODEL_TYPE = "muse_spark"
NATIVE_TEXT_TYPE = "muse_spark_text"


class MuseSparkOmniConfig(NestedConfig):
    """Muse Spark's towers on any text stack. It reads Muse Spark's published config too.

    Args:
        text_config: Muse Spark's own, RNJ-1's, Step-3.5's, or that of any decoder in Transformers.
        vision_config: None for no vision tower.
        audio_config: None for no audio tower.
        media_scale: The RMS with which the towers' features enter the text stack. `oblivion attach` sets it to that
            of the text embeddings.
        head: The `scale` and `softcap` of the logits. By default, what the text config calls for.
    """

    model_type = "oblivion_muse_spark"
    title = "Muse Spark"
    sub_configs_defaults = {
        "text_config": SubConfigSpec(AutoConfig, model_type=NATIVE_TEXT_TYPE),
        "vision_config": SubConfigSpec(MuseSparkVisionConfig, optional=True),
        "audio_config": SubConfigSpec(MuseSparkAudioConfig, optional=True),
    }

    # Each part may be given as a dict or None, and `__post_init__` turns it into a config.
    text_config: Any = None
    vision_config: Any = None
    audio_config: Any = None
    projector_hidden_size: int = 4096
    projector_hidden_act: str = "gelu"
    image_token_id: int = 200_092
    video_token_id: int = 200_091
    audio_token_id: int = 200_038
    media_scale: float = 1.0
    head: dict | None = None
    tie_word_embeddings: bool | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if kwargs.get("model_type") == PUBLISHED_MODEL_TYPE:
            # In the published format, a tower that is left out has the released size. In ours, it is absent.
            self.vision_config = self.vision_config or {}
            self.audio_config = self.audio_config or {}
        text_config = self.text_config or {}
        if isinstance(text_config, dict):
            text_config = {"model_type": NATIVE_TEXT_TYPE, **text_config}
        text_config = text_config_under_towers(text_config)
        self.text_config = text_config
        kwargs.pop("out_hidden_size", None)  # it is a property here
        super().__post_init__(**kwargs)

        if self.audio_config is not None and self.audio_config.out_hidden_size != text_config.hidden_size:
            self.audio_config = copy.copy(self.audio_config)  # the caller's config may belong to a live model
            self.audio_config.out_hidden_size = text_config.hidden_size
        if self.head is None:
            self.head = {
                "scale": text_config.output_multiplier if self.is_native else 1.0,
                "softcap": getattr(text_config, "final_logit_softcapping", None),
            }
        if self.tie_word_embeddings is None:
            self.tie_word_embeddings = getattr(text_config, "tie_word_embeddings", False)

    @property
    def is_native(self) -> bool:
        """Whether the text stack is Muse Spark's own."""
        return self.text_config.model_type == NATIVE_TEXT_TYPE

    @property
    def out_hidden_size(self) -> int:
        """The width of the vision tower's output."""
        return self.vision_config.hidden_size * self.vision_config.merge_size**2

    @classmethod
    def reads(cls, fields: dict[str, Any]) -> bool:
        """Whether a config.json with these fields describes this architecture."""
        return fields.get("model_type") in (cls.model_type, PUBLISHED_MODEL_TYPE)

    def optional_parts(self) -> list[str]:
        """Also the kernels of the towers' windowed attention."""
        return [*super().optional_parts(), "FastWindows"]

    def published_fields(self) -> dict[str, Any]:
        """The config.json for Transformers' own Muse Spark, or ours if that cannot express this model."""
        fields = self.to_diff_dict()
        has_both_towers = self.vision_config is not None and self.audio_config is not None
        if self.is_native and has_both_towers and self.media_scale == 1:
            fields["model_type"] = PUBLISHED_MODEL_TYPE
            fields["architectures"] = ["MuseSparkForConditionalGeneration"]
            fields["out_hidden_size"] = self.out_hidden_size
            fields["text_config"].setdefault("num_shared_experts", 0)  # vLLM has no default for it
        return fields


MuseSparkOmniConfig.register_for_auto_class()
