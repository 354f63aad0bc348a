"""Prompts for Qwen3-Omni. The chat template writes the delimiters, and each marker becomes a run of markers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Qwen2VLImageProcessor, Qwen2VLVideoProcessor, WhisperFeatureExtractor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from .base_errors import InputError
from .omni_media import Video
from .omni_processing import OmniProcessor, Options
from .configuration_qwen3_omni import CHUNK_TOKENS, count_audio_tokens

FRAME_TOKENS = 128, 768  # the fewest and most for a frame
FPS = 2.0
MAX_ASPECT = 200
AUDIO = "<|audio_start|>", "<|audio_end|>"


class Qwen3OmniProcessor(OmniProcessor):
    """Only the tokenizer is needed. A sub-processor that is left out gets the released model's settings."""

    image_token, video_token, audio_token = "<|image_pad|>", "<|video_pad|>", "<|audio_pad|>"
    other_tokens = ("<|vision_start|>", "<|vision_end|>", *AUDIO)

    @property
    def model_input_names(self) -> list[str]:
        """The keys of a batch."""
        return [*super().model_input_names, "feature_attention_mask", "video_second_per_grid"]

    def _padding_side(self) -> str:
        return "left"

    def _released(self, part: str) -> Any:
        if part == "feature_extractor":
            return WhisperFeatureExtractor(feature_size=128)
        settings = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        settings["size"] = {"shortest_edge": 3136, "longest_edge": 12_845_056}
        return (Qwen2VLImageProcessor if part == "image_processor" else Qwen2VLVideoProcessor)(**settings)

    def _size(self, height: int, width: int, video: bool, options: Options) -> tuple[int, int]:
        if max(height, width) > MAX_ASPECT * min(height, width):
            raise InputError(f"A picture of {width} x {height} pixels is more than {MAX_ASPECT} times as long as wide.")
        processor = self.video_processor if video else self.image_processor
        side = processor.patch_size * processor.merge_size
        least, most = (
            (side**2 * x for x in FRAME_TOKENS)
            if video
            else (processor.size.shortest_edge, processor.size.longest_edge)
        )
        most = side**2 * options.get("max_video_frame_tokens" if video else "max_image_tokens", 0) or most
        return smart_resize(height, width, side, min(least, most), most)

    def _frames(self, count: int, fps: float | None, options: Options) -> list[int]:
        processor, pair = self.video_processor, self.video_processor.temporal_patch_size
        wanted = count if fps is None else max(processor.min_frames, int(count / fps * options.get("fps", FPS)))
        wanted = options.get("num_frames", min(wanted, processor.max_frames))
        kept = count if wanted >= count else max(pair, wanted // pair * pair)
        return [index * count // kept for index in range(kept)]

    def _audio_names(self) -> tuple[str, str]:
        return "input_features", "feature_attention_mask"

    def _audio_tensors(self, samples: np.ndarray) -> tuple[Tensor, Tensor]:
        # One clip at a time: in a batch, the padding leaks into the last frames. The STFT needs over half a window.
        extractor = self.feature_extractor
        samples = np.pad(samples, (0, max(0, extractor.n_fft // 2 + 1 - len(samples))))
        options = {"sampling_rate": extractor.sampling_rate, "padding": "longest", "truncation": False}
        features = extractor(samples, return_tensors="pt", **options).input_features[0]
        return features, torch.ones(features.shape[1], dtype=torch.int32)

    def _audio_tokens(self, samples: int) -> int:
        return count_audio_tokens(max(1, samples // self.feature_extractor.hop_length))

    def _video_text(self, video: Video, groups: int, tokens: int, sound: int | None, tensors: dict[str, list]) -> str:
        kept_per_second = len(video.frames) * (video.fps or 1) / video.count
        seconds = torch.tensor([self.video_processor.temporal_patch_size / kept_per_second])
        tensors["video_second_per_grid"].append(seconds)
        if sound is None:
            return self.video_token * groups * tokens
        # Both count time in audio tokens, and the video goes first on a tie.
        times = (torch.arange(groups) * seconds * CHUNK_TOKENS).tolist()
        timed = [(time, self.video_token * tokens) for time in times] + [
            (time, self.audio_token) for time in range(sound)
        ]
        return "".join(text for _, text in sorted(timed, key=lambda pair: pair[0])).join(AUDIO)


Qwen3OmniProcessor.register_for_auto_class()
