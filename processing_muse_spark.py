"""Prompts for Muse Spark's towers: each marker becomes a run of markers between delimiters."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MuseGlimmerImageProcessor, MuseGlimmerVideoProcessor, MuseSparkFeatureExtractor
from transformers.models.muse_glimmer.image_processing_muse_glimmer import smart_resize

from .omni_media import Video
from .omni_processing import OmniProcessor, Options

# Transformers' class defaults are those of Muse Glimmer.
RELEASED_VIDEO = {"max_video_frame_tokens": 256, "num_frames": 600, "frame_timestamp_format": "Time: {timestamp:.2f}s"}
IMAGE = "<|image_start|>", "<|image_end|>"
VIDEO = "<|vid_start|>", "<|vid_frame_separator|>", "<|vid_end|>"
AUDIO = "<|soft_audio_start|>", "<|soft_audio_end|>"


class MuseSparkProcessor(OmniProcessor):
    """Only the tokenizer is needed. A sub-processor that is left out gets the released model's settings."""

    image_token, video_token, audio_token = "<|patch|>", "<|video|>", "<|audio|>"
    other_tokens = (*IMAGE, *VIDEO, *AUDIO)

    def _released(self, part: str) -> Any:
        if part == "video_processor":
            return MuseGlimmerVideoProcessor(**RELEASED_VIDEO)
        return MuseGlimmerImageProcessor() if part == "image_processor" else MuseSparkFeatureExtractor()

    def _size(self, height: int, width: int, video: bool, options: Options) -> tuple[int, int]:
        processor, name = (
            (self.video_processor, "max_video_frame_tokens") if video else (self.image_processor, "max_image_tokens")
        )
        side, most = processor.patch_size * processor.merge_size, options.get(name, getattr(processor, name))
        # Stock's own function, because its ties follow no rule. It lets a very thin picture pass the cap.
        height, width = smart_resize(height, width, side, most)
        return min(height, most * side), min(width, most * side)

    def _frames(self, count: int, fps: float | None, options: Options) -> list[int]:
        processor, pair = self.video_processor, self.video_processor.temporal_patch_size
        rate, most = options.get("fps", processor.fps), options.get("num_frames", processor.num_frames)
        kept = min(count, max(pair, min(int(count * rate / (fps or 1)), most, count) // pair * pair))
        return [index * (count - 1) // max(1, kept - 1) for index in range(kept)]

    def _audio_names(self) -> tuple[str, str]:
        return "input_values", "input_values_mask"

    def _audio_tensors(self, samples: np.ndarray) -> tuple[Tensor, Tensor]:
        values, padding = torch.from_numpy(samples), (0, -len(samples) % self.feature_extractor.samples_per_token)
        return F.pad(values, padding), F.pad(torch.ones_like(values, dtype=torch.int32), padding)

    def _audio_tokens(self, samples: int) -> int:
        return -(-samples // self.feature_extractor.samples_per_token)

    def _image_text(self, tokens: int) -> str:
        return super()._image_text(tokens).join(IMAGE)

    def _audio_text(self, tokens: int) -> str:
        return super()._audio_text(tokens).join(AUDIO)

    def _video_text(self, video: Video, groups: int, tokens: int, sound: int | None, tensors: dict[str, list]) -> str:
        processor, (start, between, end) = self.video_processor, VIDEO
        times = [index / (video.fps or 1) for index in video.indices[:: processor.temporal_patch_size]]
        texts = [processor.frame_timestamp_format.format(timestamp=time) + self.video_token * tokens for time in times]
        return start + between.join(texts) + end + ("" if sound is None else self._audio_text(sound))


MuseSparkProcessor.register_for_auto_class()
