"""The processor for Qwen3-Omni.

A prompt has one marker, a placeholder token, for each item of media, and the chat template writes delimiters around
it. Each marker becomes a run of markers. For a video with sound, the markers of the two are interleaved by time.
`OmniProcessor` does the loading, the chat template, padding and collating.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Qwen2VLImageProcessor, Qwen2VLVideoProcessor, WhisperFeatureExtractor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from .base_errors import InputError
from .omni_arguments import ProcessorOptions
from .omni_media import Video
from .omni_processing import MediaTensors, OmniProcessor, SubProcessor, VideoTokens
from .qwen3_omni_audio import CHUNK_TOKENS, count_audio_tokens

MIN_FRAME_TOKENS = 128
MAX_FRAME_TOKENS = 768
DEFAULT_FPS = 2.0
MAX_ASPECT_RATIO = 200
AUDIO_TOKENS_PER_SECOND = CHUNK_TOKENS  # the audio encoder's chunks last one second

AUDIO_START = "<|audio_start|>"
AUDIO_END = "<|audio_end|>"


class TimedText(NamedTuple):
    """The markers for one moment of a video or of its sound."""

    time: float  # counted in audio tokens
    text: str


class Qwen3OmniProcessor(OmniProcessor):
    """Only the tokenizer is needed. A sub-processor that is left out gets the released model's settings."""

    image_token = "<|image_pad|>"
    video_token = "<|video_pad|>"
    audio_token = "<|audio_pad|>"
    other_tokens = ("<|vision_start|>", "<|vision_end|>", AUDIO_START, AUDIO_END)
    audio_input_name = "input_features"
    audio_mask_name = "feature_attention_mask"

    @property
    def model_input_names(self) -> list[str]:
        """The keys of a batch."""
        return [*super().model_input_names, self.audio_mask_name, "video_second_per_grid"]

    def _default_padding_side(self) -> str:
        return "left"

    def _default_sub_processor(self, name: str) -> SubProcessor:
        if name == "feature_extractor":
            return WhisperFeatureExtractor(feature_size=128)
        processor_class = Qwen2VLImageProcessor if name == "image_processor" else Qwen2VLVideoProcessor
        return processor_class(
            patch_size=16,
            image_mean=[0.5, 0.5, 0.5],
            image_std=[0.5, 0.5, 0.5],
            size={"shortest_edge": 3136, "longest_edge": 12_845_056},
        )

    def _target_size(self, height: int, width: int, is_video: bool, options: ProcessorOptions) -> tuple[int, int]:
        """A size of whole tokens, close to the picture's own shape, and within the limits on its area."""
        if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
            raise InputError(
                f"A picture of {width} x {height} pixels is more than {MAX_ASPECT_RATIO} times as long as wide."
            )
        settings = self.video_processor if is_video else self.image_processor
        token_side = settings.patch_size * settings.merge_size
        if is_video:
            min_pixels = MIN_FRAME_TOKENS * token_side**2
            max_pixels = options.get("max_video_frame_tokens", MAX_FRAME_TOKENS) * token_side**2
        else:
            min_pixels = settings.size.shortest_edge  # despite their names, these two are areas
            max_pixels = settings.size.longest_edge
            if "max_image_tokens" in options:
                max_pixels = options["max_image_tokens"] * token_side**2
        return smart_resize(height, width, token_side, min(min_pixels, max_pixels), max_pixels)

    def _choose_frames(self, count: int, fps: float | None, options: ProcessorOptions) -> list[int]:
        """All frames, or else whole pairs of them, evenly spaced from the first."""
        settings = self.video_processor
        if "num_frames" in options:
            wanted = options["num_frames"]
        elif fps is None:
            wanted = min(count, settings.max_frames)
        else:
            at_wanted_rate = int(count / fps * options.get("fps", DEFAULT_FPS))
            wanted = min(max(at_wanted_rate, settings.min_frames), settings.max_frames)
        if wanted >= count:
            return list(range(count))
        whole_groups = max(1, wanted // settings.temporal_patch_size)
        kept = whole_groups * settings.temporal_patch_size
        return [index * count // kept for index in range(kept)]

    def _audio_tensors(self, samples: np.ndarray) -> tuple[Tensor, Tensor]:
        """The log-mel spectrogram and its mask. Each clip is done alone: in a batch, padding leaks into its end."""
        extractor = self.feature_extractor
        min_samples = extractor.n_fft // 2 + 1  # the Fourier transform needs more than half a window
        samples = np.pad(samples, (0, max(0, min_samples - len(samples))))
        outputs = extractor(
            samples, sampling_rate=extractor.sampling_rate, padding="longest", truncation=False, return_tensors="pt"
        )
        features = outputs.input_features[0]
        return features, torch.ones(features.shape[1], dtype=torch.int32)

    def _audio_tokens(self, sample_count: int) -> int:
        frames = max(1, sample_count // self.feature_extractor.hop_length)
        return count_audio_tokens(frames)

    def _video_text(self, video: Video, tokens: VideoTokens, tensors: MediaTensors) -> str:
        kept_frames_per_second = len(video.frames) * (video.fps or 1) / video.count
        seconds_per_group = torch.tensor([self.video_processor.temporal_patch_size / kept_frames_per_second])
        tensors["video_second_per_grid"].append(seconds_per_group)
        group_text = self.video_token * tokens.per_group
        if tokens.sound is None:
            return group_text * tokens.groups

        # The sort is stable, so the frames go before the sound of the same moment.
        group_times = torch.arange(tokens.groups) * seconds_per_group * AUDIO_TOKENS_PER_SECOND
        moments = [TimedText(time, group_text) for time in group_times.tolist()]
        moments += [TimedText(time, self.audio_token) for time in range(tokens.sound)]
        moments.sort(key=lambda moment: moment.time)
        return AUDIO_START + "".join(moment.text for moment in moments) + AUDIO_END


Qwen3OmniProcessor.register_for_auto_class()
