"""Muse Spark's vision and audio towers (Meta), on its own text stack or on any other."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers.models.muse_spark.modeling_muse_spark import MuseSparkVisionAdapter

from .base_families import build_language_model, build_stack
from .configuration_muse_spark import MuseSparkOmniConfig
from .muse_spark_towers import MuseAudioTower, MuseVisionTower, as_clips, as_patches, encode_across_ranks
from .omni_model import Encoded, OmniForCausalLM, OmniModel, Rows, name_media


class MuseSparkOmniModel(OmniModel):
    """The towers and the text stack, under Transformers' names for them."""

    config: MuseSparkOmniConfig

    def __init__(self, config: MuseSparkOmniConfig, language_model: nn.Module) -> None:
        super().__init__(config)
        self.language_model = language_model
        self.vision_group: ProcessGroup | None = None
        self.vision_tower = self.audio_tower = None
        if config.vision_config is not None:
            self.vision_tower = MuseVisionTower._from_config(config.vision_config, dtype=torch.get_default_dtype())
            self.vision_adapter = MuseSparkVisionAdapter(config)
            self.vision_projection = nn.Linear(config.projector_hidden_size, config.hidden_size, bias=False)
        if config.audio_config is not None:
            self.audio_tower = MuseAudioTower._from_config(config.audio_config, dtype=torch.get_default_dtype())
        self.post_init()

    def encode(
        self,
        pixel_values: Any = None,
        image_grid_thw: Any = None,
        image_sizes: Any = None,
        pixel_values_videos: Any = None,
        video_grid_thw: Any = None,
        video_sizes: Any = None,
        input_values: Any = None,
        input_values_mask: Tensor | None = None,
        audio_lengths: Any = None,
    ) -> Encoded:
        """Takes media that is already resized and normalised, in the order of its markers.

        Args:
            pixel_values: Packed patches with `image_grid_thw`, as the processor makes them. Or a list or stack of
                [3, H, W], or a flat buffer with (H, W) for each picture in `image_sizes`.
            pixel_values_videos: Likewise, for [T, 3, H, W] and with (T, H, W) in `video_sizes`.
            input_values: [clips, samples], with or without `input_values_mask`. Or a list of waveforms, or a flat
                buffer with `audio_lengths`.
        """
        config, encoded = self.config, {}
        given = {
            "image": (pixel_values, image_grid_thw, image_sizes),
            "video": (pixel_values_videos, video_grid_thw, video_sizes),
        }
        given = {modality: inputs for modality, inputs in given.items() if inputs[0] is not None}
        if (given and self.vision_tower is None) or (input_values is not None and self.audio_tower is None):
            raise ValueError(f"This model has no {'vision' if given and self.vision_tower is None else 'audio'} tower.")
        if not given and self.keeps_pace(self.vision_tower):
            side = config.vision_config.patch_size * config.vision_config.merge_size
            given["blank image"] = torch.zeros(3, side, side, device=self.device), None, None
        if given:  # in one pass, so that all ranks make equally many
            packed = [
                as_patches(config.vision_config, *inputs, modality == "video") for modality, inputs in given.items()
            ]
            items = iter(self._see(*(torch.cat(parts) for parts in zip(*packed, strict=True))))
            for modality, (_, grid) in zip(given, packed, strict=True):
                encoded[modality] = Rows(pooler_output=[next(items) for _ in grid])
        if input_values is not None:
            encoded["audio"] = self._hear(as_clips(input_values, input_values_mask, audio_lengths))
        elif self.keeps_pace(self.audio_tower):
            encoded["blank audio"] = self._hear([torch.zeros(1, device=self.device)])
        return encoded

    def _see(self, patches: Tensor, grid: Tensor) -> tuple[Tensor, ...]:
        tower: Any = self.vision_tower
        if self.vision_group is None:
            rows = self.vision_adapter(tower(patches, grid).last_hidden_state)
        else:
            rows = encode_across_ranks(tower, self.vision_adapter, patches, grid, self.vision_group)
        return self._as_embeddings(self.vision_projection(rows)).split((grid.prod(1) // tower.merge_size**2).tolist())

    def _hear(self, clips: list[Tensor]) -> Rows:
        tower: Any = self.audio_tower
        return Rows(pooler_output=[self._as_embeddings(rows) for rows in tower(clips)])

    def _as_embeddings(self, rows: Tensor) -> Tensor:
        eps = self.config.text_config.rms_norm_eps if self.config.is_native else 1e-5
        return (F.rms_norm(rows.float(), rows.shape[-1:], eps=eps) * self.config.media_scale).to(rows.dtype)

    def embed(self, input_ids: Tensor) -> Tensor:
        """As in Transformers, a marker that no tower fills reads as token 0."""
        image, video, audio = (self.markers(input_ids, modality) for modality in ("image", "video", "audio"))
        return super().embed(input_ids.masked_fill(image | video | audio, 0))


class MuseSparkForCausalLM(OmniForCausalLM):
    """A language model that reads pictures, video and sound through Muse Spark's towers."""

    config: MuseSparkOmniConfig

    def __init__(self, config: MuseSparkOmniConfig) -> None:
        super().__init__(config)
        if config.is_native:
            stack, head = build_stack(config.text_config), nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        else:
            whole = build_language_model(config.text_config)
            stack, head = whole.base_model, whole.get_output_embeddings()
        self.assemble(MuseSparkOmniModel(config, stack), head)

    def balance_vision(self, group: ProcessGroup | None = None, *, enabled: bool = True) -> None:
        """Share the vision tower's work between the ranks of `group`, by default all. Each must get the same batch."""
        self.model.vision_group = (group or torch.distributed.group.WORLD) if enabled else None


name_media(MuseSparkForCausalLM, MuseSparkOmniModel.encode)
MuseSparkForCausalLM.register_for_auto_class("AutoModelForCausalLM")
