"""The config of Qwen3-Omni's thinker. Its parts are Transformers' own configs."""

import math
from typing import Any

from transformers import Qwen3OmniMoeAudioEncoderConfig, Qwen3OmniMoeTextConfig, Qwen3OmniMoeVisionEncoderConfig

from .base_config import NestedConfig, require


class Qwen3OmniConfig(NestedConfig):
    """The thinker of Qwen3-Omni. It reads the thinker's published config, or the whole model's."""

    model_type = "oblivion_qwen3_omni"
    title = "Qwen3-Omni"
    head = {"softcap": None}
    sub_configs_defaults = {
        "text_config": Qwen3OmniMoeTextConfig,
        "vision_config": Qwen3OmniMoeVisionEncoderConfig,
        "audio_config": Qwen3OmniMoeAudioEncoderConfig,
    }

    text_config: Any = None
    vision_config: Any = None
    audio_config: Any = None
    image_token_id: int = 151_655
    video_token_id: int = 151_656
    audio_token_id: int = 151_675
    vision_start_token_id: int = 151_652
    audio_start_token_id: int = 151_669
    position_id_per_seconds: int = 13
    tie_word_embeddings: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        if thinker := kwargs.pop("thinker_config", None):
            kwargs = {key: value for key, value in kwargs.items() if not key.startswith(("talker", "code2wav"))}
            for name in vars(self).keys() & {name for name, value in thinker.items() if value is not None}:
                setattr(self, name, thinker[name])
        super().__post_init__(**kwargs)
        require(self.audio_config.n_window == 50, "audio_config.n_window must be 50: token counts rest on it.")

    @classmethod
    def reads(cls, fields: dict[str, Any]) -> bool:
        """Whether a config.json with these fields describes this architecture."""
        return fields.get("model_type") in (cls.model_type, "qwen3_omni_moe", "qwen3_omni_moe_thinker")

    def published_fields(self) -> dict[str, Any]:
        """As Transformers' own thinker reads it. vLLM needs two more of the published fields."""
        fields, vision = self.to_diff_dict(), self.vision_config
        side = math.isqrt(vision.num_position_embeddings) * vision.patch_size
        fields["vision_config"] |= {"image_size": side, "apply_vit_abs_pos_embed": True}
        architectures = ["Qwen3OmniMoeThinkerForConditionalGeneration"]
        return fields | {"model_type": "qwen3_omni_moe_thinker", "architectures": architectures}


Qwen3OmniConfig.register_for_auto_class()
