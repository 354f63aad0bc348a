"""The config of Qwen3-Omni's thinker, the part of that model that reads media and writes text.

Its three parts are Transformers' own configs.
"""

import math
from typing import Any

from transformers import Qwen3OmniMoeAudioEncoderConfig, Qwen3OmniMoeTextConfig, Qwen3OmniMoeVisionEncoderConfig

from .base_config import NestedConfig, require
from .qwen3_omni_audio import CHUNK_FRAMES


class Qwen3OmniConfig(NestedConfig):
    """The thinker of Qwen3-Omni. It reads the thinker's published config, or the whole model's."""

    model_type = "oblivion_qwen3_omni"
    title = "Qwen3-Omni"
    head = {"softcap": None}  # the logits are neither scaled nor capped
    sub_configs_defaults = {
        "text_config": Qwen3OmniMoeTextConfig,
        "vision_config": Qwen3OmniMoeVisionEncoderConfig,
        "audio_config": Qwen3OmniMoeAudioEncoderConfig,
    }

    # Each part may be given as a dict or None, and `__post_init__` turns it into a config.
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
        thinker_fields = kwargs.pop("thinker_config", None)
        if thinker_fields:
            # This is the whole model's config. Take the thinker's fields, and drop the parts that make speech.
            kwargs = {key: value for key, value in kwargs.items() if not key.startswith(("talker", "code2wav"))}
            for name, value in thinker_fields.items():
                if name in vars(self) and value is not None:
                    setattr(self, name, value)
        super().__post_init__(**kwargs)
        require(
            self.audio_config.n_window == CHUNK_FRAMES // 2,
            f"audio_config.n_window must be {CHUNK_FRAMES // 2}: the number of tokens for a sound depends on it.",
        )

    @classmethod
    def reads(cls, fields: dict[str, Any]) -> bool:
        """Whether a config.json with these fields describes this architecture."""
        return fields.get("model_type") in (cls.model_type, "qwen3_omni_moe", "qwen3_omni_moe_thinker")

    def optional_parts(self) -> list[str]:
        """Also the kernels of the towers' windowed attention."""
        return [*super().optional_parts(), "FastWindows"]

    def published_fields(self) -> dict[str, Any]:
        """The config.json for Transformers' own thinker."""
        fields = self.to_diff_dict()
        fields["model_type"] = "qwen3_omni_moe_thinker"
        fields["architectures"] = ["Qwen3OmniMoeThinkerForConditionalGeneration"]
        # The published file has two fields that Transformers ignores, and that vLLM needs.
        patches_per_side = math.isqrt(self.vision_config.num_position_embeddings)
        fields["vision_config"]["image_size"] = patches_per_side * self.vision_config.patch_size
        fields["vision_config"]["apply_vit_abs_pos_embed"] = True
        return fields


Qwen3OmniConfig.register_for_auto_class()
