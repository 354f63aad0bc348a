"""The processor for a text model to which `oblivion attach` has added pretrained encoders for pictures or sound.

Media goes through each encoder's own preprocessing. A prompt has one marker, a placeholder token, for each item, and it
is repeated for each token that the encoder makes. There are no delimiters. A video is a few pictures, one to a line.
`OmniProcessor` does the loading, the chat template, padding and collating.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    BaseImageProcessor,
    FeatureExtractionMixin,
    PreTrainedTokenizerBase,
    ViTImageProcessor,
    Wav2Vec2FeatureExtractor,
)
from transformers.processing_utils import MultiModalData

from .base_errors import InputError
from .omni_arguments import ProcessorOptions
from .omni_media import MediaSource, Picture, load_image
from .omni_processing import MediaTensors, OmniProcessor, SubProcessor

DEFAULT_FPS = 1.0
DEFAULT_MAX_FRAMES = 16


class AttachedProcessor(OmniProcessor):
    """`image_tokens` and `samples_per_token` follow from the model's config. Each is 0 if it has no such encoder."""

    image_token = "<|patch|>"
    video_token = "<|video|>"
    audio_token = "<|audio|>"
    other_tokens = ()
    audio_input_name = "input_features"
    audio_mask_name = "feature_attention_mask"

    def __init__(
        self,
        image_processor: BaseImageProcessor | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        feature_extractor: FeatureExtractionMixin | None = None,
        chat_template: str | None = None,
        image_tokens: int = 0,
        samples_per_token: int = 0,
    ) -> None:
        self.image_tokens = image_tokens
        self.samples_per_token = samples_per_token
        super().__init__(
            image_processor=image_processor,
            tokenizer=tokenizer,
            feature_extractor=feature_extractor,
            chat_template=chat_template,
        )

    @property
    def model_input_names(self) -> list[str]:
        """The keys of a batch."""
        media_names = ["pixel_values", "pixel_values_videos", self.audio_input_name, self.audio_mask_name]
        return [*self.tokenizer.model_input_names, *media_names]

    def _default_sub_processor(self, name: str) -> SubProcessor:
        """A stand-in for an absent encoder's, because Transformers saves no processor that lacks a part."""
        return ViTImageProcessor() if name == "image_processor" else Wav2Vec2FeatureExtractor()

    def _resize(self, picture: Picture, is_video: bool, options: ProcessorOptions) -> Picture:
        """The encoder's own preprocessing resizes the picture later. This only checks that it can be taken."""
        if not self.image_tokens:
            raise InputError("This model has no vision encoder.")
        limit = options.get("max_video_frame_tokens") if is_video else options.get("max_image_tokens")
        if limit is not None and limit < self.image_tokens:
            name = "max_video_frame_tokens" if is_video else "max_image_tokens"
            raise InputError(f"{name} cannot be met: this model's pictures always have {self.image_tokens} tokens.")
        return picture

    def _pixel_values(self, picture: Picture) -> Tensor:
        """[1, 3, H, W]. Some image processors add an axis for tiles, of which there is only one."""
        pixels = self.image_processor(picture, return_tensors="pt")["pixel_values"]
        return pixels.reshape(-1, *pixels.shape[-3:])

    def _read_image(self, source: MediaSource, tensors: MediaTensors, options: ProcessorOptions) -> str:
        picture = self._resize(load_image(source), is_video=False, options=options)
        tensors["pixel_values"].append(self._pixel_values(picture))
        return self._image_text(self.image_tokens)

    def _choose_frames(self, count: int, fps: float | None, options: ProcessorOptions) -> list[int]:
        """Divide the video into equal stretches, and keep the middle frame of each."""
        wanted = count if fps is None else round(count / fps * options.get("fps", DEFAULT_FPS))
        kept = max(1, min(count, wanted, options.get("num_frames", DEFAULT_MAX_FRAMES)))
        return [(2 * index + 1) * count // (2 * kept) for index in range(kept)]

    def _read_video(
        self, source: MediaSource, tensors: MediaTensors, options: ProcessorOptions, stated_fps: float | None
    ) -> str:
        frames = self._load_video(source, options, stated_fps).frames
        tensors["pixel_values_videos"] += [self._pixel_values(frame) for frame in frames]
        text = "\n".join(self.video_token * self.image_tokens for _ in frames)
        sound_tokens = self._add_soundtrack(source, tensors, options)
        if sound_tokens is not None:
            text += self._audio_text(sound_tokens)
        return text

    def _audio_tensors(self, samples: np.ndarray) -> tuple[Tensor, Tensor]:
        """Whisper's spectrogram or wav2vec2's waveform, and a mask that is 0 past the end of the clip."""
        if not self.samples_per_token:
            raise InputError("This model has no audio encoder.")
        extractor = self.feature_extractor
        # Whisper's extractor drops all that follows its first window, so it gets one window at a time. That of
        # wav2vec2 has neither of these attributes: it takes a whole clip, and gives a step for each sample.
        window_samples = getattr(extractor, "n_samples", len(samples))
        samples_per_step = getattr(extractor, "hop_length", 1)
        windows = []
        for start in range(0, len(samples), window_samples):
            window = samples[start : start + window_samples]
            outputs = extractor(window, sampling_rate=extractor.sampling_rate, return_tensors="pt")
            windows.append(outputs[extractor.model_input_names[0]][0])
        features = torch.cat(windows, dim=-1)
        is_real = samples_per_step * torch.arange(features.shape[-1]) < len(samples)
        return features, is_real.int()

    def _audio_tokens(self, sample_count: int) -> int:
        return math.ceil(sample_count / self.samples_per_token)

    def _get_num_multimodal_tokens(
        self,
        image_sizes: Sequence[Sequence[int]] | None = None,
        video_sizes: Sequence[Sequence[int]] | None = None,
        audio_lengths: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> MultiModalData:
        """For serving engines: the markers for pictures (H, W), videos (kept frames, H, W) and sounds (samples)."""
        pictures = len(image_sizes or ())
        return MultiModalData(
            num_image_tokens=[self.image_tokens] * pictures,
            num_image_patches=[1] * pictures,
            num_video_tokens=[frames * self.image_tokens for frames, *_size in video_sizes or ()],
            num_audio_tokens=[self._audio_tokens(length) for length in audio_lengths or ()],
        )


AttachedProcessor.register_for_auto_class()
