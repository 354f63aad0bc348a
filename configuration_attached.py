"""The config of a text model to which `oblivion attach` has added pretrained encoders for pictures or sound.

Its three parts are Transformers' own configs. A projector is the small learnt map from an encoder to the text model.
"""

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
        vision_layers: Indices into the vision encoder's `hidden_states`, which are read side by side, as LLaVA reads
            them. With None, the encoder's final output is read.
        image_tokens: How many tokens stand for a picture or a frame. A square number.
        frames_per_token: How many of the audio encoder's frames, usually of 20 ms, make a token.
        projector_hidden_size: By default, twice the width of the text.
        media_scale: The RMS with which media enters the text stack. `attach` sets it to that of the text embeddings.
        head: The `scale` and `softcap` of the logits.
        origins: The `name`, `revision` and `fingerprint` of the text model and of each encoder, for `extract`.
    """

    model_type = "oblivion_attached"
    newest_format = 2
    sub_configs_defaults = {
        "text_config": SubConfigSpec(AutoConfig, model_type="llama"),
        "vision_config": SubConfigSpec(AutoConfig, model_type="dinov2", optional=True),
        "audio_config": SubConfigSpec(AutoConfig, model_type="whisper", optional=True),
    }

    # Each part may be given as a dict or None, and `__post_init__` turns it into a config.
    text_config: Any = None
    vision_config: Any = None
    audio_config: Any = None
    vision_layers: list[int] | None = None
    image_tokens: int = 64
    frames_per_token: int = 5
    projector_hidden_size: int | None = None
    image_token_id: int | None = None
    video_token_id: int | None = None
    audio_token_id: int | None = None
    media_scale: float = 1.0
    head: dict | None = None
    origins: dict | None = None
    tie_word_embeddings: bool | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        # All three are copied, since the caller's configs may belong to live models.
        self.text_config = text_config_under_towers(self.text_config or {"model_type": "llama"})
        if self.vision_config:
            self.vision_config = copy.deepcopy(build_config(self.vision_config))
        if self.audio_config:
            self.audio_config = copy.deepcopy(build_config(self.audio_config))

        if self.vision_layers:
            depth = getattr(self.vision_config, "num_hidden_layers", 0)
            require(
                all(-depth - 1 <= index <= depth for index in self.vision_layers),
                f"vision_layers is {self.vision_layers}, and the vision encoder has {depth} layers.",
            )
            self.format_version = max(self.format_version, 2)  # code that reads only 1 would read the wrong layer
        is_square = self.image_tokens > 0 and math.isqrt(self.image_tokens) ** 2 == self.image_tokens
        require(is_square, f"image_tokens must be a square number, such as 16 or 64, not {self.image_tokens}.")
        window_frames = getattr(self.audio_config, "max_source_positions", 0)  # only Whisper has a fixed window
        require(
            window_frames % self.frames_per_token == 0,
            f"The audio encoder's frames do not divide into tokens of {self.frames_per_token}.",
        )

        if not self.projector_hidden_size:
            self.projector_hidden_size = 2 * self.text_config.hidden_size
        if not self.head:
            self.head = {"scale": 1.0, "softcap": getattr(self.text_config, "final_logit_softcapping", None)}
        if self.tie_word_embeddings is None:
            self.tie_word_embeddings = getattr(self.text_config, "tie_word_embeddings", False)
        super().__post_init__(**kwargs)


AttachedConfig.register_for_auto_class()
