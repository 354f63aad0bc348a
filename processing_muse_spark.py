"""The processor for Muse Spark's towers, its encoders for pictures, video and sound.

A prompt has one marker, a placeholder token, for each item of media. It becomes a run of markers between delimiters:

    picture   <|image_start|> <|patch|>... <|image_end|>
    video     <|vid_start|> Time: 0.00s <|video|>... <|vid_frame_separator|> Time: 1.00s <|video|>... <|vid_end|>
    sound     <|soft_audio_start|> <|audio|>... <|soft_audio_end|>

A video has a timestamp for each pair of frames, and its sound follows it. `OmniProcessor` does the loading, the chat
template, padding and collating.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MuseGlimmerImageProcessor, MuseGlimmerVideoProcessor, MuseSparkFeatureExtractor
from transformers.models.muse_glimmer.image_processing_muse_glimmer import smart_resize

from .omni_arguments import ProcessorOptions
from .omni_media import Video
from .omni_processing import MediaTensors, OmniProcessor, SubProcessor, VideoTokens

# Muse Spark shares its video processor with Muse Glimmer, whose settings are the defaults in Transformers.
RELEASED_VIDEO = {"max_video_frame_tokens": 256, "num_frames": 600, "frame_timestamp_format": "Time: {timestamp:.2f}s"}

IMAGE_START = "<|image_start|>"
IMAGE_END = "<|image_end|>"
VIDEO_START = "<|vid_start|>"
FRAME_SEPARATOR = "<|vid_frame_separator|>"
VIDEO_END = "<|vid_end|>"
AUDIO_START = "<|soft_audio_start|>"
AUDIO_END = "<|soft_audio_end|>"


class MuseSparkProcessor(OmniProcessor):
    """Only the tokenizer is needed. A sub-processor that is left out gets the released model's settings."""

    image_token = "<|patch|>"
    video_token = "<|video|>"
    audio_token = "<|audio|>"
    other_tokens = (IMAGE_START, IMAGE_END, VIDEO_START, FRAME_SEPARATOR, VIDEO_END, AUDIO_START, AUDIO_END)
    audio_input_name = "input_values"
    audio_mask_name = "input_values_mask"

    def _default_sub_processor(self, name: str) -> SubProcessor:
        if name == "image_processor":
            return MuseGlimmerImageProcessor()
        if name == "video_processor":
            return MuseGlimmerVideoProcessor(**RELEASED_VIDEO)
        return MuseSparkFeatureExtractor()

    def _target_size(self, height: int, width: int, is_video: bool, options: ProcessorOptions) -> tuple[int, int]:
        """A size of whole tokens, close to the picture's own shape, and within the limit on tokens."""
        if is_video:
            settings = self.video_processor
            max_tokens = options.get("max_video_frame_tokens", settings.max_video_frame_tokens)
        else:
            settings = self.image_processor
            max_tokens = options.get("max_image_tokens", settings.max_image_tokens)
        token_side = settings.patch_size * settings.merge_size
        # This must be Transformers' own function, because how it chooses between equally good sizes follows no rule.
        height, width = smart_resize(height, width, token_side, max_tokens)
        # It lets a very thin picture exceed the limit.
        max_side = max_tokens * token_side
        return min(height, max_side), min(width, max_side)

    def _choose_frames(self, count: int, fps: float | None, options: ProcessorOptions) -> list[int]:
        """Whole pairs of frames, spread evenly from the first to the last. An unknown rate counts as 1 fps."""
        settings = self.video_processor
        group_size = settings.temporal_patch_size
        wanted = int(count * options.get("fps", settings.fps) / (fps or 1))
        wanted = min(wanted, options.get("num_frames", settings.num_frames), count)
        whole_groups = max(1, wanted // group_size)
        kept = min(count, whole_groups * group_size)
        return [index * (count - 1) // max(1, kept - 1) for index in range(kept)]

    def _audio_tensors(self, samples: np.ndarray) -> tuple[Tensor, Tensor]:
        """The waveform itself, padded to whole tokens, and its mask."""
        waveform = torch.from_numpy(samples)
        mask = torch.ones_like(waveform, dtype=torch.int32)
        padding = (0, -len(samples) % self.feature_extractor.samples_per_token)
        return F.pad(waveform, padding), F.pad(mask, padding)

    def _audio_tokens(self, sample_count: int) -> int:
        return math.ceil(sample_count / self.feature_extractor.samples_per_token)

    def _image_text(self, tokens: int) -> str:
        return IMAGE_START + self.image_token * tokens + IMAGE_END

    def _audio_text(self, tokens: int) -> str:
        return AUDIO_START + self.audio_token * tokens + AUDIO_END

    def _video_text(self, video: Video, tokens: VideoTokens, tensors: MediaTensors) -> str:
        settings = self.video_processor
        groups = []
        for first_frame in video.indices[:: settings.temporal_patch_size]:
            timestamp = settings.frame_timestamp_format.format(timestamp=first_frame / (video.fps or 1))
            groups.append(timestamp + self.video_token * tokens.per_group)
        text = VIDEO_START + FRAME_SEPARATOR.join(groups) + VIDEO_END
        if tokens.sound is not None:
            text += self._audio_text(tokens.sound)
        return text


MuseSparkProcessor.register_for_auto_class()
