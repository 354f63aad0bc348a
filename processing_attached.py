"""Prompts for attached encoders. Media goes through each encoder's own preprocessing, and its marker is repeated."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import ViTImageProcessor, Wav2Vec2FeatureExtractor
from transformers.processing_utils import MultiModalData

from .base_errors import InputError
from .omni_media import load_image
from .omni_processing import OmniProcessor, Options

FPS, FRAMES = 1.0, 16  # of a video: so many a second are kept, and at most so many, from its start to its end


class AttachedProcessor(OmniProcessor):
    """`image_tokens` and `samples_per_token` follow from the model's config. Each is 0 if it has no such encoder."""

    image_token, video_token, audio_token = "<|patch|>", "<|video|>", "<|audio|>"
    other_tokens = ()

    def __init__(
        self,
        image_processor: Any = None,
        tokenizer: Any = None,
        feature_extractor: Any = None,
        chat_template: str | None = None,
        image_tokens: int = 0,
        samples_per_token: int = 0,
    ) -> None:
        self.image_tokens, self.samples_per_token = image_tokens, samples_per_token
        super().__init__(image_processor, None, tokenizer, feature_extractor, chat_template)

    @property
    def model_input_names(self) -> list[str]:
        """The keys of a batch."""
        return [*self.tokenizer.model_input_names, "pixel_values", "pixel_values_videos", *self._audio_names()]

    def _released(self, part: str) -> Any:
        """Transformers saves no processor with a part missing. These are never called."""
        return ViTImageProcessor() if part == "image_processor" else Wav2Vec2FeatureExtractor()

    def _resized(self, picture: Any, video: bool, options: Options) -> Any:
        if not self.image_tokens:
            raise InputError("This model has no vision encoder.")
        if options.get(name := "max_video_frame_tokens" if video else "max_image_tokens", np.inf) < self.image_tokens:
            raise InputError(f"{name} cannot be met: this model's pictures always have {self.image_tokens} tokens.")
        return picture

    def _pixels(self, picture: Any) -> Tensor:
        pixels = self.image_processor(picture, return_tensors="pt")["pixel_values"]
        return pixels.reshape(-1, *pixels.shape[-3:])

    def _read_image(self, source: Any, tensors: dict[str, list], options: Options) -> str:
        tensors["pixel_values"].append(self._pixels(self._resized(load_image(source), False, options)))
        return self._image_text(self.image_tokens)

    def _frames(self, count: int, fps: float | None, options: Options) -> list[int]:
        wanted = count if fps is None else round(count / fps * options.get("fps", FPS))
        kept = max(1, min(count, wanted, options.get("num_frames", FRAMES)))
        return [(2 * index + 1) * count // (2 * kept) for index in range(kept)]

    def _read_video(self, source: Any, tensors: dict[str, list], options: Options) -> str:
        frames = self._load_video(source, options).frames
        tensors["pixel_values_videos"] += map(self._pixels, frames)
        sound = self._audio_text(self._sound_of(source, tensors, options) or 0)
        return "\n".join([self.video_token * self.image_tokens] * len(frames)) + sound

    def _audio_names(self) -> tuple[str, str]:
        return "input_features", "feature_attention_mask"

    def _audio_tensors(self, samples: np.ndarray) -> tuple[Tensor, Tensor]:
        if not self.samples_per_token:
            raise InputError("This model has no audio encoder.")
        extractor = self.feature_extractor
        # Whisper's would drop all past its first window, so it gets one at a time.
        window, hop = getattr(extractor, "n_samples", len(samples)), getattr(extractor, "hop_length", 1)
        options = {"sampling_rate": extractor.sampling_rate, "return_tensors": "pt"}
        pieces = (extractor(samples[at : at + window], **options) for at in range(0, len(samples), window))
        features = torch.cat([piece[extractor.model_input_names[0]][0] for piece in pieces], dim=-1)
        return features, (hop * torch.arange(features.shape[-1]) < len(samples)).int()

    def _audio_tokens(self, samples: int) -> int:
        return -(-samples // self.samples_per_token)

    def _get_num_multimodal_tokens(
        self, image_sizes: Any = (), video_sizes: Any = (), audio_lengths: Any = (), **kwargs: Any
    ) -> MultiModalData:
        """Markers for pictures (H, W), for videos (kept frames, H, W), and for sound of so many samples."""
        return MultiModalData(
            num_image_tokens=[self.image_tokens for _ in image_sizes or ()],
            num_image_patches=[1 for _ in image_sizes or ()],
            num_video_tokens=[frames * self.image_tokens for frames, *_ in video_sizes or ()],
            num_audio_tokens=[self._audio_tokens(length) for length in audio_lengths or ()],
        )


AttachedProcessor.register_for_auto_class()
