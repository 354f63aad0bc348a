"""Muse Spark (Meta): its towers, the encoders for pictures, video and sound, on its own text stack or on any other.

The towers have Transformers' weights and give its results, but run on items laid end to end, with no padding. Their
features replace the embeddings of markers, the placeholder tokens that the processor writes. omni_model.py does that.

The file has four parts: the forms in which media may be passed, the vision tower, the audio tower, and the model.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import (
    MuseSparkAudioConfig,
    MuseSparkAudioModel,
    MuseSparkVisionConfig,
    MuseSparkVisionModel,
    PreTrainedModel,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.muse_spark.modeling_muse_spark import (
    MuseSparkAudioLayer,
    MuseSparkVisionAdapter,
    MuseSparkVisionAttention,
)
from transformers.utils import ModelOutput
from transformers.vision_utils import get_vision_window_index

from .base_families import build_language_model, build_stack
from .configuration_muse_spark import MuseSparkOmniConfig
from .omni_model import (
    BLANK_AUDIO,
    BLANK_IMAGE,
    EncodedMedia,
    MediaFeatures,
    OmniForCausalLM,
    OmniModel,
    PackedPatches,
    declare_media_arguments,
    join_patches,
)
from .omni_windows import Rotary, Windows

CHANNELS = 3
DEFAULT_NORM_EPS = 1e-5  # for the features' norm, when the text stack is not Muse Spark's own

Tensors = Tensor | Sequence["Tensors"]  # one tensor, or lists of them at any depth
SizeTable = Tensor | Sequence[Sequence[int]]  # a row of numbers for each item


# The forms in which media may be passed


class VisualArguments(NamedTuple):
    """The names of one modality's arguments, for error messages, and whether its items have an axis of frames."""

    values: str
    grid: str
    sizes: str
    has_frames: bool


IMAGE_ARGUMENTS = VisualArguments("pixel_values", "image_grid_thw", "image_sizes", has_frames=False)
VIDEO_ARGUMENTS = VisualArguments("pixel_values_videos", "video_grid_thw", "video_sizes", has_frames=True)


def _split_items(
    values: Tensors, shapes: list[list[int]] | None, ndim: int, name: str, sizes_name: str
) -> list[Tensor]:
    """Items of `ndim` axes each, from lists and stacks of them, or from a flat buffer and their `shapes`."""
    if isinstance(values, Sequence):
        items = []
        for value in values:
            items += _split_items(value, None, ndim, name, sizes_name)
    elif values.ndim == 1 and shapes is not None:
        counts = [math.prod(shape) for shape in shapes]
        if sum(counts) != len(values) or any(min(shape) < 0 for shape in shapes):
            raise ValueError(f"{name} has {len(values):,} values, and {sizes_name} calls for {sum(counts):,}.")
        items = [part.view(shape) for part, shape in zip(values.split(counts), shapes, strict=True)]
    elif values.ndim < ndim:
        raise ValueError(f"{name} has the shape {list(values.shape)}. A flat buffer needs {sizes_name}.")
    else:
        items = list(values[None].flatten(0, -ndim - 1))  # any leading axes, or none, become one axis of items

    actual_shapes = [list(item.shape) for item in items]
    if shapes is not None and shapes != actual_shapes:
        raise ValueError(f"{name} has items of shapes {actual_shapes}, and {sizes_name} calls for {shapes}.")
    return items


def _read_table(sizes: SizeTable, columns: int, name: str) -> list[list[int]]:
    table = torch.as_tensor(sizes)
    if table.ndim != 2 or table.shape[1] != columns or len(table) == 0:
        raise ValueError(
            f"{name} needs a row of {columns} numbers for each item, and has the shape {list(table.shape)}."
        )
    return table.tolist()


def _check_packed_patches(
    config: MuseSparkVisionConfig, patches: Tensor, grid: SizeTable | None, names: VisualArguments
) -> PackedPatches:
    """Patches as the processor makes them, once they are known to agree with their grid."""
    if grid is None:
        raise ValueError(f"{names.values} holds packed patches, which need {names.grid}.")
    grid = torch.tensor(_read_table(grid, 3, names.grid))
    shape = [int(grid.prod(1).sum()), config.patch_temporal * CHANNELS * config.patch_size**2]
    if list(patches.shape) != shape:
        raise ValueError(f"{names.values} has the shape {list(patches.shape)}, and {names.grid} calls for {shape}.")
    if (grid < 1).any() or (grid[:, 1:] % config.merge_size).any():
        raise ValueError(f"{names.grid} must be positive, with rows and columns in multiples of {config.merge_size}.")
    return PackedPatches(patches, grid)


def _cut_into_patches(config: MuseSparkVisionConfig, item: Tensor, names: VisualArguments) -> PackedPatches:
    """The patches of one picture [3, H, W] or one video [T, 3, H, W]."""
    frames = item if names.has_frames else item[None]
    count, channels, height, width = frames.shape
    side = config.patch_size
    token_side = side * config.merge_size
    if frames.numel() == 0 or channels != CHANNELS or height % token_side or width % token_side:
        raise ValueError(
            f"{names.values} has an item of shape {list(item.shape)}. It needs {CHANNELS} channels, and sides that "
            f"are multiples of {token_side}."
        )

    # A patch spans several frames, so the last frame is repeated to fill the last patches.
    depth = config.patch_temporal
    filler = [frames[-1:] for _ in range(-count % depth)]
    frames = torch.cat([frames, *filler])
    groups = len(frames) // depth
    rows = height // side
    columns = width // side
    patches = frames.view(groups, depth, CHANNELS, rows, side, columns, side)
    patches = patches.permute(0, 3, 5, 1, 2, 4, 6)  # [groups, rows, columns, depth, channels, side, side]
    return PackedPatches(patches.reshape(-1, depth * CHANNELS * side**2), torch.tensor([[groups, rows, columns]]))


def to_patches(
    config: MuseSparkVisionConfig,
    values: Tensors,
    grid: SizeTable | None,
    sizes: SizeTable | None,
    names: VisualArguments,
) -> PackedPatches:
    """Packed patches, from pictures or videos in any form that `MuseSparkOmniModel.encode` lists."""
    if isinstance(values, Tensor) and values.ndim == 2:
        return _check_packed_patches(config, values, grid, names)

    ndim = 4 if names.has_frames else 3
    shapes = None
    if sizes is not None:  # they leave out the channels
        table = _read_table(sizes, ndim - 1, names.sizes)
        shapes = [[*frames, CHANNELS, height, width] for *frames, height, width in table]
    items = _split_items(values, shapes, ndim, names.values, names.sizes)
    packed_items = [_cut_into_patches(config, item, names) for item in items]

    actual_grid = torch.cat([packed.grid for packed in packed_items])
    if grid is not None and _read_table(grid, 3, names.grid) != actual_grid.tolist():
        raise ValueError(f"{names.values} makes the grids {actual_grid.tolist()}, and {names.grid} disagrees.")
    return PackedPatches(torch.cat([packed.patches for packed in packed_items]), actual_grid)


def to_clips(values: Tensors, mask: Tensor | None, lengths: Tensor | Sequence[int] | None) -> list[Tensor]:
    """One waveform for each clip, from a list, a batch with or without a mask, or a flat buffer with `lengths`."""
    if mask is not None:
        if not isinstance(values, Tensor) or mask.shape != values.shape:
            raise ValueError(
                f"input_values_mask has the shape {list(mask.shape)}, and input_values must have the same."
            )
        values = [padded[is_real.bool()] for padded, is_real in zip(values, mask, strict=True)]
    shapes = None
    if lengths is not None:
        shapes = torch.as_tensor(lengths).reshape(-1, 1).tolist()
    clips = _split_items(values, shapes, 1, "input_values", "audio_lengths")
    if not all(len(clip) > 0 and clip.is_floating_point() for clip in clips):
        raise ValueError("input_values must hold waveforms of floats that are not empty. The processor makes those.")
    return clips


# The vision tower


class WindowedVisionAttention(MuseSparkVisionAttention):
    """Transformers' attention, with the tower's `Windows` in place of the tensor `cu_seqlens`."""

    def forward(self, hidden_states: Tensor, cu_seqlens: Windows, position_embeddings: Rotary, **kwargs: Any) -> Tensor:
        by_head = (-1, self.head_dim)
        query = self.q_proj(hidden_states).unflatten(1, by_head)  # [patches, heads, head size]
        key = self.k_proj(hidden_states).unflatten(1, by_head)
        value = self.v_proj(hidden_states).unflatten(1, by_head)
        return self.proj(cu_seqlens.attend(query, key, value, position_embeddings))


class MuseVisionTower(MuseSparkVisionModel):
    """Transformers' vision tower, with its windows of attention planned once for all layers, on the CPU."""

    windows = Windows
    fast_parts = {"windows": "FastWindows"}  # which replaces `windows` when the fast paths are installed

    def __init__(self, config: MuseSparkVisionConfig) -> None:
        super().__init__(config)
        for layer in self.layers:
            layer.attn = WindowedVisionAttention(config)
        self.post_init()

    def forward(self, pixel_values: Tensor, grid_thw: Tensor, **kwargs: Any) -> ModelOutput:
        """`pixel_values` is [patches, values], and `grid_thw` has each item's frame pairs, rows and columns."""
        grid = grid_thw.cpu()
        device = pixel_values.device
        # Some layers attend within a whole picture or pair of frames, and the others within square windows of it.
        frame_lengths = grid[:, 1:].prod(1).repeat_interleave(grid[:, 0])
        window_index, window_bounds = get_vision_window_index(
            grid, self.spatial_merge_size, self.window_size, self.patch_size
        )
        return super().forward(
            pixel_values,
            grid_thw.to(device),
            cu_seqlens=self.windows(frame_lengths.tolist(), device),
            cu_window_seqlens=self.windows(window_bounds.diff().tolist(), device),
            window_index=window_index.to(device),
            **kwargs,
        )


def assign_to_ranks(sizes: list[int], ranks: int) -> list[list[int]]:
    """The indices of each rank's items. From the largest down, each goes to the rank with the least work so far."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        rank = loads.index(min(loads))
        shares[rank].append(item)
        loads[rank] += sizes[item]
    return shares


def encode_across_ranks(
    tower: MuseVisionTower, adapter: MuseSparkVisionAdapter, packed: PackedPatches, group: ProcessGroup
) -> Tensor:
    """`adapter(tower(...))` for a batch that every rank holds. Each encodes a share, and one gather joins them."""
    if torch.is_grad_enabled() and any(weight.requires_grad for weight in (*tower.parameters(), *adapter.parameters())):
        raise ValueError("Balanced vision carries no gradients. Freeze the tower and its adapter, or use no_grad.")
    patch_counts = packed.grid.prod(1).tolist()
    token_counts = [count // tower.merge_size**2 for count in patch_counts]
    shares = assign_to_ranks(patch_counts, torch.distributed.get_world_size(group))

    # A gather takes tensors of one shape, so each rank pads its features to the longest share.
    longest_share = max(sum(token_counts[item] for item in share) for share in shares)
    padded = adapter.fc2.weight.new_zeros(longest_share, adapter.fc2.out_features)
    local_share = shares[torch.distributed.get_rank(group)]
    if local_share:
        patches_by_item = packed.patches.split(patch_counts)
        local_patches = torch.cat([patches_by_item[item] for item in local_share])
        features = adapter(tower(local_patches, packed.grid[local_share]).last_hidden_state)
        padded[: len(features)] = features
    gathered = [torch.empty_like(padded) for _ in shares]
    torch.distributed.all_gather(gathered, padded, group)

    features_by_item = {}
    for share, features in zip(shares, gathered, strict=True):
        start = 0
        for item in share:
            features_by_item[item] = features[start : start + token_counts[item]]
            start += token_counts[item]
    return torch.cat([features_by_item[item] for item in range(len(patch_counts))])


# The audio tower


class PackedAudioLayer(GradientCheckpointingLayer, MuseSparkAudioLayer):
    """Transformers' layer of causal convolutions, for clips laid end to end."""

    def forward(self, hidden_states: Tensor, clip_of_token: Tensor, clip_count: int) -> Tensor:
        """`hidden_states` is [1, steps, channels]. `clip_of_token` has the clip's index for each final token."""
        hidden_states = self.patch_embedder(hidden_states)
        steps = hidden_states.shape[1]
        device = hidden_states.device

        # Alone, a clip is padded with zeros on the left. So the convolutions get a gap of zeros between the clips.
        gap = self.conv_blocks[0].conv.left_pad if self.conv_blocks else 0
        clip_of_step = clip_of_token.to(device).repeat_interleave(steps // len(clip_of_token))
        spaced_indices = torch.arange(steps, device=device) + gap * clip_of_step
        for block in self.conv_blocks:
            spaced = hidden_states.new_zeros(1, steps + gap * clip_count, hidden_states.shape[2])
            spaced = spaced.index_copy(1, spaced_indices, hidden_states)
            convolved = block.conv(spaced.mT).mT.index_select(1, spaced_indices)
            del spaced  # long clips make it large, and the MLP needs room
            hidden_states = hidden_states + block.mlp(block.norm(convolved))
        return hidden_states


class MuseAudioTower(MuseSparkAudioModel):
    """Transformers' audio tower. It pads no clip to the length of another, and supports activation checkpointing."""

    _no_split_modules = ["PackedAudioLayer"]

    def __init__(self, config: MuseSparkAudioConfig) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(PackedAudioLayer(config, index) for index in range(config.num_hidden_layers))
        self.post_init()

    def forward(self, clips: list[Tensor]) -> tuple[Tensor, ...]:
        """From waveforms to [tokens, width] for each."""
        samples_per_token = self.config.samples_per_token
        token_counts = [math.ceil(len(clip) / samples_per_token) for clip in clips]
        hidden_states = torch.cat([F.pad(clip, (0, -len(clip) % samples_per_token)) for clip in clips])
        hidden_states = hidden_states.to(self.dtype)[None, :, None]  # [1, samples, 1]
        clip_of_token = torch.repeat_interleave(torch.tensor(token_counts)).to(hidden_states.device)
        for layer in self.layers:
            hidden_states = layer(hidden_states, clip_of_token, len(clips))
        features = self.post_proj_norm(self.proj(self.norm(hidden_states)))
        return features[0].split(token_counts)


# The model


class MuseSparkOmniModel(OmniModel):
    """The towers and the text stack, under Transformers' names for them. Either tower may be absent."""

    config: MuseSparkOmniConfig

    def __init__(self, config: MuseSparkOmniConfig, language_model: PreTrainedModel) -> None:
        super().__init__(config)
        dtype = torch.get_default_dtype()
        self.language_model = language_model
        self.vision_group: ProcessGroup | None = None  # set by `balance_vision`
        self.vision_tower: MuseVisionTower | None = None
        self.audio_tower: MuseAudioTower | None = None
        if config.vision_config is not None:
            self.vision_tower = MuseVisionTower._from_config(config.vision_config, dtype=dtype)
            self.vision_adapter = MuseSparkVisionAdapter(config)
            self.vision_projection = nn.Linear(config.projector_hidden_size, config.hidden_size, bias=False)
        if config.audio_config is not None:
            self.audio_tower = MuseAudioTower._from_config(config.audio_config, dtype=dtype)
        self.post_init()

    def encode(
        self,
        pixel_values: Tensors | None = None,
        image_grid_thw: SizeTable | None = None,
        image_sizes: SizeTable | None = None,
        pixel_values_videos: Tensors | None = None,
        video_grid_thw: SizeTable | None = None,
        video_sizes: SizeTable | None = None,
        input_values: Tensors | None = None,
        input_values_mask: Tensor | None = None,
        audio_lengths: Tensor | Sequence[int] | None = None,
    ) -> EncodedMedia:
        """Media must be resized and normalised already, and come in the order of its markers.

        Args:
            pixel_values: Packed patches with `image_grid_thw`, as the processor makes them. Or a list or stack of
                [3, H, W], or a flat buffer with (H, W) for each picture in `image_sizes`.
            pixel_values_videos: Likewise, for [T, 3, H, W] and with (T, H, W) in `video_sizes`.
            input_values: [clips, samples], with or without `input_values_mask`. Or a list of waveforms, or a flat
                buffer with `audio_lengths`.
        """
        if self.vision_tower is None and (pixel_values is not None or pixel_values_videos is not None):
            raise ValueError("This model has no vision tower.")
        if self.audio_tower is None and input_values is not None:
            raise ValueError("This model has no audio tower.")

        encoded = {}
        if self.vision_tower is not None:
            vision = self.config.vision_config
            visual = {}
            if pixel_values is not None:
                visual["image"] = to_patches(vision, pixel_values, image_grid_thw, image_sizes, IMAGE_ARGUMENTS)
            if pixel_values_videos is not None:
                visual["video"] = to_patches(vision, pixel_values_videos, video_grid_thw, video_sizes, VIDEO_ARGUMENTS)
            if not visual and self.must_run_on_blank(self.vision_tower):
                side = vision.patch_size * vision.merge_size
                blank = torch.zeros(CHANNELS, side, side, device=self.device)
                visual[BLANK_IMAGE] = _cut_into_patches(vision, blank, IMAGE_ARGUMENTS)
            if visual:
                encoded = self._encode_visual(self.vision_tower, visual)

        if self.audio_tower is not None:
            if input_values is not None:
                clips = to_clips(input_values, input_values_mask, audio_lengths)
                encoded["audio"] = self._encode_audio(self.audio_tower, clips)
            elif self.must_run_on_blank(self.audio_tower):
                encoded[BLANK_AUDIO] = self._encode_audio(self.audio_tower, [torch.zeros(1, device=self.device)])
        return encoded

    def _encode_visual(self, tower: MuseVisionTower, by_modality: dict[str, PackedPatches]) -> EncodedMedia:
        packed, item_slices = join_patches(by_modality)
        if self.vision_group is None:
            features = self.vision_adapter(tower(packed.patches, packed.grid).last_hidden_state)
        else:
            features = encode_across_ranks(tower, self.vision_adapter, packed, self.vision_group)
        features = self._normalise(self.vision_projection(features))
        token_counts = packed.grid.prod(1) // tower.merge_size**2
        items = list(features.split(token_counts.tolist()))
        return {modality: MediaFeatures(pooler_output=items[span]) for modality, span in item_slices.items()}

    def _encode_audio(self, tower: MuseAudioTower, clips: list[Tensor]) -> MediaFeatures:
        return MediaFeatures(pooler_output=[self._normalise(features) for features in tower(clips)])

    def _normalise(self, features: Tensor) -> Tensor:
        """Bring each feature vector to the RMS `media_scale`. The norm is taken in fp32."""
        eps = self.config.text_config.rms_norm_eps if self.config.is_native else DEFAULT_NORM_EPS
        normed = F.rms_norm(features.float(), features.shape[-1:], eps=eps)
        return (normed * self.config.media_scale).to(features.dtype)

    def embed(self, input_ids: Tensor) -> Tensor:
        """As in Transformers, a marker that no tower fills has the embedding of token 0."""
        is_visual = self.marker_mask(input_ids, "image") | self.marker_mask(input_ids, "video")
        is_marker = is_visual | self.marker_mask(input_ids, "audio")
        return super().embed(input_ids.masked_fill(is_marker, 0))


class MuseSparkForCausalLM(OmniForCausalLM):
    """A language model that reads pictures, video and sound through Muse Spark's towers."""

    config: MuseSparkOmniConfig

    def __init__(self, config: MuseSparkOmniConfig) -> None:
        super().__init__(config)
        if config.is_native:
            stack = build_stack(config.text_config)
            head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        else:
            text_model = build_language_model(config.text_config)
            stack = text_model.base_model
            head = text_model.get_output_embeddings()
        self.assemble(MuseSparkOmniModel(config, stack), head)

    def balance_vision(self, group: ProcessGroup | None = None, *, enabled: bool = True) -> None:
        """Share the vision tower's work between the ranks of `group`, by default all. Each must get the same batch."""
        self.model.vision_group = (group or torch.distributed.group.WORLD) if enabled else None


declare_media_arguments(MuseSparkForCausalLM, MuseSparkOmniModel.encode)
MuseSparkForCausalLM.register_for_auto_class("AutoModelForCausalLM")
