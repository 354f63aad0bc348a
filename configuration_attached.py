"""The config of a text model to which pretrained encoders are attached. Its parts are Transformers' own configs."""

import copy
import math
from typing import Any

from transformers import AutoConfig
from transformers.configuration_utils import SubConfigSpec

from .base_config import NestedConfig, require
from .base_families import build_config, text_config_under_towers


class AttachedConfig(NestedConfig):
    """Any text stack, with a stock encoder for pictures, for sound, or for both.

    Args:
        text_config: RNJ-1's, Step-3.5's, or that of any decoder in Transformers.
        vision_config: That of an encoder which takes one tile of pixels, or None.
        audio_config: Whisper's or wav2vec2's, or None.
        image_tokens: How many tokens stand for a picture or a frame. A square number.
        frames_per_token: How many of the audio encoder's frames, usually of 20 ms, make a token.
        projector_hidden_size: By default, twice the width of the text.
        media_scale: Media enters the stack with this RMS. `attach` sets it to that of the text embeddings.
        head: The `scale` and `softcap` of the logits.
        origins: The `name`, `revision` and `fingerprint` of the text model and of each encoder, for `extract`.
    """

    model_type = "oblivion_attached"
    sub_configs_defaults = {
        "text_config": SubConfigSpec(AutoConfig, model_type="llama"),
        "vision_config": SubConfigSpec(AutoConfig, model_type="dinov2", optional=True),
        "audio_config": SubConfigSpec(AutoConfig, model_type="whisper", optional=True),
    }

    text_config: Any = None
    vision_config: Any = None
    audio_config: Any = None
    image_tokens: int = 64
    frames_per_token: int = 5
    projector_hidden_size: int | None = None
    image_token_id: int | None = None
    video_token_id: int | None = None
    audio_token_id: int | None = None
    media_scale: float = 1.0
    head: Any = None
    origins: Any = None
    tie_word_embeddings: bool | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        self.text_config = text = text_config_under_towers(self.text_config or {"model_type": "llama"})
        self.vision_config, self.audio_config = (
            x and copy.deepcopy(build_config(x)) for x in (self.vision_config, self.audio_config)
        )
        is_square = self.image_tokens > 0 and math.isqrt(self.image_tokens) ** 2 == self.image_tokens
        require(is_square, f"image_tokens must be a square number, such as 16 or 64, not {self.image_tokens}.")
        whole = getattr(self.audio_config, "max_source_positions", 0) % self.frames_per_token == 0
        require(whole, f"The audio encoder's frames do not divide into tokens of {self.frames_per_token}.")
        self.projector_hidden_size = self.projector_hidden_size or 2 * text.hidden_size
        self.head = self.head or {"scale": 1.0, "softcap": getattr(text, "final_logit_softcapping", None)}
        if self.tie_word_embeddings is None:
            self.tie_word_embeddings = getattr(text, "tie_word_embeddings", False)
        super().__post_init__(**kwargs)


AttachedConfig.register_for_auto_class()
