"""The thinker of Qwen3-Omni (Alibaba), which reads media and writes text. The talker, which speaks, is not loaded.

Two towers encode the media, and their features replace the embeddings of markers, the placeholder tokens that the
processor writes. omni_model.py does that. What is peculiar to this model:

- Deepstack: the vision tower also gives features from its middle layers, which are added to the lowest text layers.
- Rotary positions have three axes: time, row and column. Text has the same position on all three. A picture's tokens
  spread over rows and columns, so they use up fewer positions than they are tokens, and later text lags behind.

The file has three parts: the towers, the positions, and the model.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    Cache,
    Qwen3OmniMoeAudioEncoderConfig,
    Qwen3OmniMoeThinkerTextModel,
    Qwen3OmniMoeVisionEncoderConfig,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter, WeightTransform
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as stock
from transformers.utils import ModelOutput

from .base_attention import document_starts
from .base_loss import LossPlan
from .configuration_qwen3_omni import Qwen3OmniConfig
from .omni_model import (
    BLANK_AUDIO,
    BLANK_IMAGE,
    EncodedMedia,
    MediaArguments,
    MediaFeatures,
    OmniForCausalLM,
    OmniModel,
    PackedPatches,
    declare_media_arguments,
    deepstack_levels,
    join_patches,
)
from .omni_windows import Rotary, Windows
from .qwen3_omni_audio import CHUNK_FRAMES, CHUNK_TOKENS, count_audio_tokens

VISUAL_MODALITIES = ("image", "video")
STOCK_CLASS_NAME = "Qwen3OmniMoeThinkerForConditionalGeneration"


# The towers. They have Transformers' weights, and plan their windows of attention once for all layers, on the CPU.


class WindowedVisionAttention(stock.Qwen3OmniMoeVisionAttention):
    """Transformers' attention, with the tower's `Windows` in place of the tensor `cu_seqlens`."""

    def forward(self, hidden_states: Tensor, cu_seqlens: Windows, position_embeddings: Rotary, **kwargs: Any) -> Tensor:
        query, key, value = self.qkv(hidden_states).unflatten(1, (3, -1, self.head_dim)).unbind(1)
        return self.proj(cu_seqlens.attend(query, key, value, position_embeddings))


class WindowedAudioAttention(stock.Qwen3OmniMoeAudioAttention):
    """Transformers' attention, with the tower's `Windows` in place of the tensor `cu_seqlens`."""

    def forward(self, hidden_states: Tensor, cu_seqlens: Windows, **kwargs: Any) -> Tensor:
        by_head = (-1, self.head_dim)
        query = self.q_proj(hidden_states).unflatten(1, by_head)  # [tokens, heads, head size]
        key = self.k_proj(hidden_states).unflatten(1, by_head)
        value = self.v_proj(hidden_states).unflatten(1, by_head)
        return self.out_proj(cu_seqlens.attend(query, key, value))


class QwenVisionTower(stock.Qwen3OmniMoeVisionEncoder):
    """The encoder of pictures and video. Each picture or pair of frames is one window."""

    windows = Windows
    fast_parts = {"windows": "FastWindows"}  # which replaces `windows` when the fast paths are installed

    def __init__(self, config: Qwen3OmniMoeVisionEncoderConfig) -> None:
        super().__init__(config)
        for block in self.blocks:
            block.attn = WindowedVisionAttention(config)
        self.post_init()

    def forward(self, patches: Tensor, grid_thw: Tensor, **kwargs: Any) -> ModelOutput:
        """`patches` is [patches, values], and `grid_thw` has each item's frame pairs, rows and columns."""
        lengths = []
        for pairs, rows, columns in grid_thw.tolist():
            lengths += [rows * columns] * pairs
        windows = self.windows(lengths, patches.device)
        return super().forward(
            patches, grid_thw.to(patches.device), cu_seqlens=windows, max_seqlen=max(lengths), **kwargs
        )


class QwenAudioTower(stock.Qwen3OmniMoeAudioEncoder):
    """The encoder of sound. Each clip gets the features that it would get alone, whatever else is in the batch."""

    windows = Windows
    fast_parts = {"windows": "FastWindows"}

    def __init__(self, config: Qwen3OmniMoeAudioEncoderConfig) -> None:
        super().__init__(config)
        for layer in self.layers:
            layer.self_attn = WindowedAudioAttention(config)
        self.post_init()

    def forward(self, clips: list[Tensor]) -> tuple[Tensor, ...]:
        """From log-mel clips [bins, frames] to [tokens, width] for each."""
        hidden_states = self._embed_chunks(clips)

        # Drop the tokens that stand for the padding of each clip's last chunk.
        token_counts = [count_audio_tokens(clip.shape[1]) for clip in clips]
        is_real = []
        for count in token_counts:
            padding = -count % CHUNK_TOKENS
            is_real.append(torch.arange(count + padding) < count)
        real_indices = torch.cat(is_real).nonzero()[:, 0]
        hidden_states = hidden_states[real_indices.to(hidden_states.device)]

        window_tokens = self.n_window_infer // CHUNK_FRAMES * CHUNK_TOKENS
        lengths = []
        for count in token_counts:
            lengths += [min(window_tokens, count - start) for start in range(0, count, window_tokens)]
        windows = self.windows(lengths, clips[0].device)
        for layer in self.layers:
            hidden_states = layer(hidden_states, windows)[0]
        features = self.proj2(self.act(self.proj1(self.ln_post(hidden_states))))
        return features.split(token_counts)

    def _embed_chunks(self, clips: list[Tensor]) -> Tensor:
        """Pad each clip to whole chunks, and convolve each chunk by itself: [chunks * CHUNK_TOKENS, width]."""
        chunks = torch.cat([F.pad(clip, (0, -clip.shape[1] % CHUNK_FRAMES)) for clip in clips], dim=1).to(self.dtype)
        chunks = chunks.unflatten(1, (-1, 1, CHUNK_FRAMES)).permute(1, 2, 0, 3)  # [chunks, 1, bins, CHUNK_FRAMES]

        # Alone, a clip shorter than a chunk is convolved at its own width, but a longer clip's last chunk is padded.
        widths = []
        for clip in clips:
            frames = clip.shape[1]
            widths += [min(frames, CHUNK_FRAMES) for _ in range(0, frames, CHUNK_FRAMES)]
        has_short_clip = min(widths) < CHUNK_FRAMES

        # Only so many chunks are convolved at once, which bounds the memory.
        chunk_batches = chunks.split(self.conv_chunksize)
        width_batches = torch.tensor(widths, device=clips[0].device).split(self.conv_chunksize)
        batches = zip(chunk_batches, width_batches, strict=True)
        embedded = self.conv_out(torch.cat([self._convolve(*batch, has_short_clip) for batch in batches]))
        return (embedded + self.positional_embedding(CHUNK_TOKENS).to(embedded)).flatten(0, 1)

    def _convolve(self, chunks: Tensor, widths: Tensor, has_short_clip: bool) -> Tensor:
        """From [chunks, 1, bins, CHUNK_FRAMES] to [chunks, CHUNK_TOKENS, values], with zeros past each width."""
        for conv in (self.conv2d1, self.conv2d2, self.conv2d3):
            if chunks.shape[1] == 1:
                # cuDNN is faster with channels last. With one channel, `contiguous` would not change the strides.
                chunks = torch.empty_like(chunks, memory_format=torch.channels_last).copy_(chunks)
            chunks = F.gelu(conv(chunks))
            widths = (widths.to(chunks.device) + 1) // 2
            if has_short_clip:
                is_real = torch.arange(chunks.shape[-1], device=chunks.device) < widths[:, None, None, None]
                chunks = chunks * is_real
        return chunks.permute(0, 3, 1, 2).flatten(2)


# The positions. `position_ids` is [4, rows, tokens]: the plain text position, and then time, row and column.

POSITION_AXES = 4


class TextLag:
    """How far each row's rotary positions lag behind its text positions, [rows, 1], remembered between calls.

    A later call on the same cache has no other way to know, since the earlier pictures are no longer passed. The lag is
    kept as an attribute of the cache's first layer, and only this class touches it. The cache is a stock one that the
    caller may have built, so it has no field for this. It is also the wrong object: a fusion makes a new `Cache` around
    the same layers for each call. A table keyed by layer would lose the lag when a cache is copied.
    """

    ATTRIBUTE = "text_lag"

    def __init__(self, cache: Cache | None) -> None:
        self.layer = cache.layers[0] if cache is not None and cache.layers else None

    def cached_tokens(self) -> int:
        """How many tokens the cache has read."""
        return 0 if self.layer is None else int(self.layer.get_seq_length())

    def recall(self) -> Tensor | None:
        """The lag that was last remembered, if any."""
        return getattr(self.layer, self.ATTRIBUTE, None)

    def remember(self, position_ids: Tensor) -> None:
        """Keep the lag of the last token of each row, if there is a cache."""
        if self.layer is not None:
            setattr(self.layer, self.ATTRIBUTE, position_ids[0, :, -1:] - position_ids[1, :, -1:])


class MarkerRun(NamedTuple):
    """Markers that follow each other in a row: one picture, one sound, or one video with its sound mixed in."""

    row: int
    start: int
    end: int


def _marker_runs(is_marker: Tensor) -> Iterator[MarkerRun]:
    edges = F.pad(is_marker.int(), (1, 1)).diff().nonzero().tolist()  # the start and the end of each run in turn
    for (row, start), (_, end) in zip(edges[::2], edges[1::2], strict=True):
        yield MarkerRun(row, start, end)


def _visual_offsets(config: Qwen3OmniConfig, modality: str, media: MediaArguments) -> list[Tensor]:
    """For each picture or video, the time, row and column of its tokens, [3, tokens], counted from its start."""
    grids = media.get(f"{modality}_grid_thw", torch.empty(0)).tolist()
    seconds_per_pair = media.get("video_second_per_grid", []) if modality == "video" else [1] * len(grids)
    if len(seconds_per_pair) != len(grids):
        raise ValueError(f"video_second_per_grid needs a number for each of the {len(grids)} videos.")

    merge = config.vision_config.spatial_merge_size
    offsets = []
    for (pairs, rows, columns), seconds in zip(grids, seconds_per_pair, strict=True):
        times = torch.arange(pairs) * float(seconds) * config.position_id_per_seconds
        offsets.append(torch.cartesian_prod(times, torch.arange(rows / merge), torch.arange(columns / merge)).T)
    return offsets


def _place_visual_item(axes: Tensor, run: MarkerRun, is_visual: Tensor, offsets: Tensor, is_boundary: Tensor) -> None:
    """Write the positions of one picture or video into `axes`, and move the rest of its document to follow it.

    Args:
        axes: [3, rows, tokens].
        is_visual: For each token of the run, whether it is the item's. The others are its sound.
        is_boundary: [rows, tokens + 1], true where a packed document begins and past the end of the row.
    """
    origin = axes[0, run.row, run.start].item()
    sound_tokens = int((~is_visual).sum())
    run_axes = axes[:, run.row, run.start : run.end]
    run_axes[:, is_visual] = origin + offsets
    run_axes[:, ~is_visual] = origin + torch.arange(float(sound_tokens))

    # Text resumes one past whichever ends the run: the frames or their sound.
    positions_used = offsets.max() + 1 if is_visual[-1] else sound_tokens
    document_end = run.end + int(is_boundary[run.row, run.end :].int().argmax())
    axes[:, run.row, run.end : document_end] += positions_used - (run.end - run.start)


# The model


class Qwen3OmniModel(OmniModel):
    """The towers and the text stack, under Transformers' names for them."""

    config: Qwen3OmniConfig

    def __init__(self, config: Qwen3OmniConfig) -> None:
        super().__init__(config)
        dtype = torch.get_default_dtype()
        self.audio_tower = QwenAudioTower._from_config(config.audio_config, dtype=dtype)
        self.visual = QwenVisionTower._from_config(config.vision_config, dtype=dtype)
        self.language_model = Qwen3OmniMoeThinkerTextModel._from_config(config.text_config, dtype=dtype)
        self.post_init()

    def encode(
        self,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        video_second_per_grid: Tensor | list[float] | None = None,
        input_features: Tensor | None = None,
        feature_attention_mask: Tensor | None = None,
        use_audio_in_video: bool | None = None,
    ) -> EncodedMedia:
        """Media must be as the processor makes it.

        `video_second_per_grid` matters only to the positions. `use_audio_in_video` is accepted, as in Transformers, but
        is not needed: the markers of each prompt show whether a video has sound.
        """
        visual = {}
        if pixel_values is not None:
            visual["image"] = self._check_patches("image", pixel_values, image_grid_thw)
        if pixel_values_videos is not None:
            visual["video"] = self._check_patches("video", pixel_values_videos, video_grid_thw)
        if not visual and self.must_run_on_blank(self.visual):
            merge = self.config.vision_config.spatial_merge_size
            blank = torch.zeros(merge**2, self._values_per_patch(), device=self.device)
            visual[BLANK_IMAGE] = PackedPatches(blank, torch.tensor([[1, merge, merge]]))
        encoded = self._encode_visual(visual) if visual else {}

        if input_features is not None:
            clips = list(input_features)
            if feature_attention_mask is not None:
                lengths = feature_attention_mask.sum(1).tolist()
                clips = [clip[:, :length] for clip, length in zip(clips, lengths, strict=True)]
            encoded["audio"] = MediaFeatures(pooler_output=list(self.audio_tower(clips)))
        elif self.must_run_on_blank(self.audio_tower):
            blank = torch.zeros(self.config.audio_config.num_mel_bins, 1, device=self.device)
            encoded[BLANK_AUDIO] = MediaFeatures(pooler_output=list(self.audio_tower([blank])))
        return encoded

    def _values_per_patch(self) -> int:
        vision = self.config.vision_config
        return 3 * vision.temporal_patch_size * vision.patch_size**2

    def _check_patches(self, modality: str, patches: Tensor, grid: Tensor | None) -> PackedPatches:
        if grid is None or patches.shape != (grid.prod(1).sum(), self._values_per_patch()):
            raise ValueError(f"{modality}_grid_thw does not describe patches of the shape {list(patches.shape)}.")
        return PackedPatches(patches, grid)

    def _encode_visual(self, by_modality: dict[str, PackedPatches]) -> EncodedMedia:
        packed, item_slices = join_patches(by_modality)
        output = self.visual(packed.patches, packed.grid)
        token_counts = (packed.grid.prod(1) // self.config.vision_config.spatial_merge_size**2).tolist()
        items = list(output.pooler_output.split(token_counts))
        levels = [list(level.split(token_counts)) for level in output.deepstack_features]

        encoded = {}
        for modality, span in item_slices.items():
            deepstack = [level[span] for level in levels]
            encoded[modality] = MediaFeatures(pooler_output=items[span], deepstack_features=deepstack or None)
        return encoded

    def _extra_stack_inputs(self, input_ids: Tensor, encoded: EncodedMedia) -> dict[str, Any]:
        """The deepstack features. The text stack takes those of pictures and videos together, in the markers' order."""
        modalities = [name for name in VISUAL_MODALITIES if name in encoded and deepstack_levels(encoded[name])]
        if not modalities:
            return {}
        masks = [self.marker_mask(input_ids, modality) for modality in modalities]
        marker_order = torch.cat([mask.flatten().nonzero()[:, 0] for mask in masks]).argsort()

        embeds = []
        for level in zip(*(deepstack_levels(encoded[modality]) for modality in modalities), strict=True):
            joined = torch.cat([item for items in level for item in items])
            embeds.append(joined[marker_order.to(joined.device)])
        return {"visual_pos_masks": torch.stack(masks).any(0), "deepstack_visual_embeds": embeds}

    def positions_with_media(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None,
        attention_mask: Tensor | None,
        cache: Cache | None,
        media: MediaArguments,
    ) -> Tensor:
        """[4, rows, tokens], or just the text positions if neither this call nor the cache has seen any media."""
        rows, tokens = input_ids.shape
        if position_ids is None:
            position_ids = torch.arange(tokens, device=input_ids.device) + (cache.get_seq_length() if cache else 0)

        text_lag = TextLag(cache)
        if position_ids.ndim < 3:
            position_ids = position_ids.expand(rows, -1)
            if not media and text_lag.recall() is None:
                return position_ids
            position_ids = self._add_rotary_axes(input_ids.cpu(), position_ids.cpu(), attention_mask, text_lag, media)
            position_ids = position_ids.to(input_ids.device)

        # One token cannot change the lag. So a step of decoding, which a CUDA graph may replay, writes nothing.
        if len(position_ids) == POSITION_AXES and tokens > 1 and not torch.compiler.is_compiling():
            text_lag.remember(position_ids)
        return position_ids

    def _add_rotary_axes(
        self,
        input_ids: Tensor,
        text_positions: Tensor,
        attention_mask: Tensor | None,
        text_lag: TextLag,
        media: MediaArguments,
    ) -> Tensor:
        """From text positions [rows, tokens] to all four axes. This runs on the CPU, as it reads many single values."""
        rows, tokens = text_positions.shape
        input_ids = F.pad(input_ids, (tokens - input_ids.shape[1], 0), value=-1)  # `generate` may hold more positions
        offsets = {modality: _visual_offsets(self.config, modality, media) for modality in VISUAL_MODALITIES}
        masks = {modality: self.marker_mask(input_ids, modality) for modality in (*VISUAL_MODALITIES, "audio")}

        cached = text_lag.cached_tokens()
        lag = text_lag.recall()
        lag = torch.zeros(rows, 1) if lag is None or cached == 0 else lag.cpu()
        if 0 < cached < tokens and any(masks[modality][:, :cached].any() for modality in VISUAL_MODALITIES):
            # A second turn of `generate`: the ids begin with a part that is cached, and that has pictures or video.
            marker_counts = [int(masks[modality].sum()) for modality in VISUAL_MODALITIES]
            token_counts = [sum(item.shape[1] for item in offsets[modality]) for modality in VISUAL_MODALITIES]
            if marker_counts == token_counts:  # their media is passed again, so all is placed from the start
                lag = torch.zeros_like(lag)
            else:  # only the new media is passed, and the lag accounts for the rest
                for modality in VISUAL_MODALITIES:
                    masks[modality][:, :cached] = False

        axes = (text_positions - lag).expand(3, -1, -1).clone()
        is_boundary = F.pad(document_starts(text_positions, attention_mask), (0, 1), value=True)
        for run in _marker_runs(torch.stack(list(masks.values())).any(0)):
            for modality in VISUAL_MODALITIES:
                is_visual = masks[modality][run.row, run.start : run.end]
                markers = int(is_visual.sum())
                if markers == 0:
                    continue
                if not offsets[modality] or offsets[modality][0].shape[1] != markers:
                    raise ValueError(f"A run of {markers} {modality} markers does not match its {modality}.")
                _place_visual_item(axes, run, is_visual, offsets[modality].pop(0), is_boundary)
        return torch.cat([text_positions[None].float(), axes])


class TransposeExpertsIfNeeded(Transpose):
    """Loads fused experts that were saved in either orientation. Only their shapes tell which one it is."""

    def convert(self, input_dict: dict[str, Tensor | list[Tensor]], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        model = kwargs["model"]
        (stored,) = input_dict.values()
        if isinstance(stored, list):
            stored = stored[0]
        parameter = model.get_parameter(kwargs["full_layer_name"])
        if stored.shape[1:] != parameter.shape[1:]:  # not the first axis, since a rank may get only some experts
            text = model.config.get_text_config()
            if text.hidden_size in (text.moe_intermediate_size, 2 * text.moe_intermediate_size):
                raise ValueError(
                    "These experts are transposed. One of their two matrices is square, so its shape does not tell "
                    "whether it is transposed too."
                )
            stored = stored.mT.contiguous()
        return {kwargs["target_patterns"][0]: stored}


class Qwen3OmniForCausalLM(OmniForCausalLM):
    """Qwen3-Omni's thinker, which reads pictures, video and sound, and answers in text."""

    config: Qwen3OmniConfig
    input_modalities = ("image", "video", "audio", "text")
    _tied_weights_keys = {"lm_head.weight": "model.language_model.embed_tokens.weight"}
    _keys_to_ignore_on_load_unexpected = [r"^talker\.", r"^code2wav\."]

    def __init__(self, config: Qwen3OmniConfig) -> None:
        super().__init__(config)
        self.model = Qwen3OmniModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def _conversions(self) -> list[WeightTransform]:
        """How published tensors are loaded: as by Transformers' thinker, and with fused experts either way round."""
        conversions = list(get_checkpoint_conversion_mapping(STOCK_CLASS_NAME))
        for name in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"):
            conversions.append(WeightConverter(name, name, [TransposeExpertsIfNeeded(1, 2, check_dims=True)]))
        return conversions

    def _published_conversions(self) -> list[WeightTransform]:
        """What `save_original_format` undoes, so that names begin with `thinker.` and each expert is a tensor."""
        renamings = get_checkpoint_conversion_mapping(STOCK_CLASS_NAME)
        expert_merges = get_checkpoint_conversion_mapping(self.config.text_config.model_type)
        return [*renamings, *expert_merges]

    def _losses(self, loss: Tensor | None, stack: ModelOutput, plan: LossPlan, **inputs: Any) -> dict[str, Any]:
        """Add the routers' load-balancing loss, if the call asked for their logits."""
        if not stack.get("router_logits"):
            return {"loss": loss}
        text = self.config.text_config
        aux_loss = stock.load_balancing_loss_func(
            stack.router_logits, text.num_experts, text.num_experts_per_tok, inputs["attention_mask"]
        )
        if loss is not None:
            loss = loss + text.router_aux_loss_coef * plan.share(aux_loss).to(loss.device)
        return {"loss": loss, "aux_loss": aux_loss}


declare_media_arguments(Qwen3OmniForCausalLM, Qwen3OmniModel.encode)
Qwen3OmniForCausalLM.register_for_auto_class("AutoModelForCausalLM")
