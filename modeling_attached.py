"""A text model that sees or hears through pretrained encoders. Only a small projector joins each to it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization

from .attached_encoders import AudioEncoder, VisionEncoder
from .base_families import build_language_model
from .base_model import zero_from
from .configuration_attached import AttachedConfig
from .omni_model import Encoded, OmniForCausalLM, OmniModel, Rows, name_media


class Projector(nn.Module):
    """From an encoder's rows to ones of the size of the text embeddings."""

    def __init__(self, width: int, config: AttachedConfig) -> None:
        super().__init__()
        self.scale, hidden = config.media_scale, config.projector_hidden_size or 0
        self.linear_1, self.linear_2 = nn.Linear(width, hidden), nn.Linear(hidden, config.hidden_size)

    def forward(self, rows: Tensor) -> Tensor:
        # The norms are in fp32, as squares of real activations overflow fp16.
        normed = F.layer_norm(rows.float(), rows.shape[-1:]).to(self.linear_1.bias.dtype)
        projected = self.linear_2(F.gelu(self.linear_1(normed))).float()
        return self.scale * F.rms_norm(projected, projected.shape[-1:], eps=1e-6)


class AttachedModel(OmniModel):
    """The `encoders`, their `projectors` and the text stack."""

    config: AttachedConfig
    _no_split_modules = ["VisionEncoder", "AudioEncoder"]

    def __init__(self, config: AttachedConfig, language_model: nn.Module) -> None:
        super().__init__(config)
        self.language_model, encoders = language_model, dict[str, Any]()
        if config.vision_config is not None:
            encoders["vision"] = VisionEncoder(config.vision_config, config.image_tokens)
        if config.audio_config is not None:
            encoders["audio"] = AudioEncoder(config.audio_config, config.frames_per_token)
        self.encoders = nn.ModuleDict(encoders)
        self.projectors = nn.ModuleDict({name: Projector(x.width, config) for name, x in encoders.items()})
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            initialization.normal_(module.weight, std=module.in_features**-0.5)
            initialization.zeros_(module.bias)

    def _sometimes_idle(self) -> list[nn.Module]:
        return [self.encoders, self.projectors]

    def encode(
        self,
        pixel_values: Any = None,
        pixel_values_videos: Any = None,
        input_features: Any = None,
        feature_attention_mask: Any = None,
    ) -> Encoded:
        """Takes media as each encoder's own preprocessing leaves it, in the order of its markers.

        Args:
            pixel_values: [pictures, 3, H, W].
            pixel_values_videos: [the frames of all videos, 3, H, W].
            input_features: [clips, mel bins, steps] for Whisper, and else [clips, samples].
            feature_attention_mask: [clips, steps], with 1 where a clip lasts.
        """
        encoded = {}
        for modality, pictures in (("image", pixel_values), ("video", pixel_values_videos)):
            if pictures is not None:
                encoded[modality] = self._rows("vision", [(x,) for x in pictures])
        if input_features is not None:
            mask, whole = feature_attention_mask, [input_features.shape[-1]] * len(input_features)
            lengths = whole if mask is None else mask.sum(1).tolist()
            encoded["audio"] = self._rows("audio", list(zip(input_features, lengths, strict=True)))
        if isinstance(zero := zero_from(self._sometimes_idle()), Tensor):  # other ranks may have other media
            encoded["blank"] = Rows(pooler_output=[zero[None]])
        return encoded

    def _rows(self, sense: str, items: Sequence[tuple]) -> Rows:
        if sense not in self.encoders:
            raise ValueError(f"This model has no {sense} encoder.")
        rows = [self.encoders[sense](*item) for item in items]
        return Rows(pooler_output=self.projectors[sense](torch.cat(rows)).split(list(map(len, rows))))


class AttachedForCausalLM(OmniForCausalLM):
    """A language model that reads pictures, video or sound through the encoders that `oblivion attach` gave it."""

    config: AttachedConfig

    def __init__(self, config: AttachedConfig) -> None:
        super().__init__(config)
        whole = build_language_model(config.text_config)
        self.assemble(AttachedModel(config, whole.base_model), whole.get_output_embeddings())

    def _sometimes_idle(self) -> list[nn.Module]:
        return self.model._sometimes_idle()


name_media(AttachedForCausalLM, AttachedModel.encode)
AttachedForCausalLM.register_for_auto_class("AutoModelForCausalLM")
