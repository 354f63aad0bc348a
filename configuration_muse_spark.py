"""The config of Muse Spark's towers on a text stack. Its parts are Transformers' own configs."""

import copy
from typing import Any

from transformers import AutoConfig, MuseSparkAudioConfig, MuseSparkVisionConfig
from transformers.configuration_utils import SubConfigSpec

from .base_config import NestedConfig
from .base_families import text_config_under_towers


class MuseSparkOmniConfig(NestedConfig):
    """Muse Spark's towers on any text stack. It reads Muse Spark's published config too.

    Args:
        text_config: Muse Spark's own, RNJ-1's, Step-3.5's, or that of any decoder in Transformers.
        vision_config: None for no vision tower.
        audio_config: None for no audio tower.
        media_scale: Tower rows enter the stack with this RMS. `attach` sets it to that of the text embeddings.
        head: The `scale` and `softcap` of the logits. By default, those of Muse Spark and RNJ-1, and else none.
    """

    model_type = "oblivion_muse_spark"
    title = "Muse Spark"
    sub_configs_defaults = {
        "text_config": SubConfigSpec(AutoConfig, model_type="muse_spark_text"),
        "vision_config": SubConfigSpec(MuseSparkVisionConfig, optional=True),
        "audio_config": SubConfigSpec(MuseSparkAudioConfig, optional=True),
    }

    text_config: Any = None
    vision_config: Any = None
    audio_config: Any = None
    projector_hidden_size: int = 4096
    projector_hidden_act: str = "gelu"
    image_token_id: int = 200_092
    video_token_id: int = 200_091
    audio_token_id: int = 200_038
    media_scale: float = 1.0
    head: Any = None
    tie_word_embeddings: bool | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if kwargs.get("model_type") == "muse_spark":  # there, a tower that is left out has the released size
            self.vision_config, self.audio_config = self.vision_config or {}, self.audio_config or {}
        text = self.text_config or {}
        text = {"model_type": "muse_spark_text"} | text if isinstance(text, dict) else text
        self.text_config = text = text_config_under_towers(text)
        kwargs.pop("out_hidden_size", None)  # it follows from the vision tower
        super().__post_init__(**kwargs)
        if self.audio_config is not None and self.audio_config.out_hidden_size != text.hidden_size:
            self.audio_config = copy.copy(self.audio_config)
            self.audio_config.out_hidden_size = text.hidden_size
        if self.head is None:
            scale = text.output_multiplier if self.is_native else 1.0
            self.head = {"scale": scale, "softcap": getattr(text, "final_logit_softcapping", None)}
        if self.tie_word_embeddings is None:
            self.tie_word_embeddings = getattr(text, "tie_word_embeddings", False)

    @property
    def is_native(self) -> bool:
        """Whether the text stack is Muse Spark's own."""
        return self.text_config.model_type == "muse_spark_text"

    @property
    def out_hidden_size(self) -> int:
        """The width of the vision tower's output."""
        return self.vision_config.hidden_size * self.vision_config.merge_size**2

    @classmethod
    def reads(cls, fields: dict[str, Any]) -> bool:
        """Whether a config.json with these fields describes this architecture."""
        return fields.get("model_type") in (cls.model_type, "muse_spark")

    def published_fields(self) -> dict[str, Any]:
        """As Transformers' own classes read it. They have no form for other text stacks, or for a missing tower."""
        if not self.is_native or None in (self.vision_config, self.audio_config) or self.media_scale != 1:
            return self.to_diff_dict()
        stock = {"model_type": "muse_spark", "architectures": ["MuseSparkForConditionalGeneration"]}
        fields = self.to_diff_dict() | stock | {"out_hidden_size": self.out_hidden_size}
        return fields | {"text_config": {"num_shared_experts": 0} | fields["text_config"]}  # vLLM has no default


MuseSparkOmniConfig.register_for_auto_class()
