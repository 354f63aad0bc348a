"""Muse Spark's towers as Transformers has them, run on packed inputs without waste, and the forms of those inputs."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import MuseSparkAudioModel, MuseSparkVisionModel, PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.muse_spark.modeling_muse_spark import (
    MuseSparkAudioLayer,
    MuseSparkVisionAdapter,
    MuseSparkVisionAttention,
)
from transformers.vision_utils import get_vision_window_index

from .omni_windows import Rotary, Windows


def _items(values: Any, shapes: list[list[int]] | None, axes: int, name: str, sizes_name: str) -> list[Tensor]:
    """Tensors of `axes` axes, from lists and stacks of them, or from a flat buffer with their `shapes`."""
    if isinstance(values, list | tuple):
        items = [item for value in values for item in _items(value, None, axes, name, sizes_name)]
    elif values.ndim == 1 and shapes is not None:
        counts = [math.prod(shape) for shape in shapes]
        if sum(counts) != len(values) or min(min(shape) for shape in shapes) < 0:
            raise ValueError(f"{name} has {len(values):,} values, and {sizes_name} calls for {sum(counts):,}.")
        items = [part.view(shape) for part, shape in zip(values.split(counts), shapes, strict=True)]
    elif values.ndim < axes:
        raise ValueError(f"{name} has the shape {list(values.shape)}. A flat buffer needs {sizes_name}.")
    else:
        items = list(values[None].flatten(0, -axes - 1))
    if shapes is not None and shapes != (found := [list(item.shape) for item in items]):
        raise ValueError(f"{name} has items of shapes {found}, and {sizes_name} calls for {shapes}.")
    return items


def _table(sizes: Any, columns: int, name: str) -> list[list[int]]:
    table = torch.as_tensor(sizes)
    if table.ndim != 2 or table.shape[1] != columns or not len(table):
        raise ValueError(
            f"{name} needs a row of {columns} numbers for each item, and has the shape {list(table.shape)}."
        )
    return table.tolist()


def as_patches(config: PreTrainedConfig, values: Any, grid: Any, sizes: Any, video: bool) -> tuple[Tensor, Tensor]:
    """Packed patches and their grid, from pictures [3, H, W] or videos [T, 3, H, W] in any of the accepted forms."""
    kind, name = ("video", "pixel_values_videos") if video else ("image", "pixel_values")
    patch, pair, merge = config.patch_size, config.patch_temporal, config.merge_size
    if isinstance(values, Tensor) and values.ndim == 2:
        if grid is None:
            raise ValueError(f"{name} holds packed patches, which need {kind}_grid_thw.")
        grid = torch.tensor(_table(grid, 3, f"{kind}_grid_thw"))
        if list(values.shape) != (shape := [int(grid.prod(1).sum()), pair * 3 * patch**2]):
            raise ValueError(f"{name} has the shape {list(values.shape)}, and {kind}_grid_thw calls for {shape}.")
        if (grid < 1).any() or (grid[:, 1:] % merge).any():
            raise ValueError(f"{kind}_grid_thw must be positive, with rows and columns in multiples of {merge}.")
        return values, grid

    shapes = None if sizes is None else [[*row[:-2], 3, *row[-2:]] for row in _table(sizes, 2 + video, f"{kind}_sizes")]
    patches, grids = [], []
    for item in _items(values, shapes, 3 + video, name, f"{kind}_sizes"):
        frames = item if video else item[None]
        if not frames.numel() or frames.shape[1] != 3 or any(side % (patch * merge) for side in frames.shape[2:]):
            raise ValueError(
                f"{name} has an item of shape {list(item.shape)}. It needs 3 channels, and sides that are multiples "
                f"of {patch * merge}."
            )
        frames = torch.cat([frames, *[frames[-1:]] * (-len(frames) % pair)])
        grids.append([len(frames) // pair, frames.shape[2] // patch, frames.shape[3] // patch])
        cut = frames.view(grids[-1][0], pair, 3, grids[-1][1], patch, grids[-1][2], patch)
        patches.append(cut.permute(0, 3, 5, 1, 2, 4, 6).reshape(-1, pair * 3 * patch**2))
    if grid is not None and _table(grid, 3, f"{kind}_grid_thw") != grids:
        raise ValueError(f"{name} makes the grids {grids}, and {kind}_grid_thw disagrees.")
    return torch.cat(patches), torch.tensor(grids)


def as_clips(values: Any, mask: Tensor | None, lengths: Any) -> list[Tensor]:
    """Waveforms, from a list, a batch with or without a mask, or a flat buffer with `lengths`."""
    if mask is not None and (not isinstance(values, Tensor) or mask.shape != values.shape):
        raise ValueError(f"input_values_mask has the shape {list(mask.shape)}, and input_values must have the same.")
    shapes = None if lengths is None else [[length] for length in torch.as_tensor(lengths).flatten().tolist()]
    if mask is not None:
        values = [row[real.bool()] for row, real in zip(values, mask, strict=True)]
    clips = _items(values, shapes, 1, "input_values", "audio_lengths")
    if not all(len(clip) and clip.is_floating_point() for clip in clips):
        raise ValueError("input_values must hold waveforms of floats that are not empty. The processor makes those.")
    return clips


class WindowedVisionAttention(MuseSparkVisionAttention):
    def forward(self, hidden_states: Tensor, cu_seqlens: Windows, position_embeddings: Rotary, **kwargs: Any) -> Tensor:
        parts = (
            part(hidden_states).unflatten(1, (-1, self.head_dim)) for part in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key, value = parts
        return self.proj(cu_seqlens.attend(query, key, value, position_embeddings))


class MuseVisionTower(MuseSparkVisionModel):
    """Plans its windows once, on the host."""

    fast_parts = {"windows": "FastWindows"}
    windows = Windows

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        for layer in self.layers:
            layer.attn = WindowedVisionAttention(config)
        self.post_init()

    def forward(self, pixel_values: Tensor, grid_thw: Tensor, **kwargs: Any) -> Any:
        """`pixel_values` is [patches, values], and `grid_thw` has each item's frame pairs, rows and columns."""
        grid, device = grid_thw.cpu(), pixel_values.device
        order, bounds = get_vision_window_index(grid, self.spatial_merge_size, self.window_size, self.patch_size)
        plan = {
            "cu_seqlens": self.windows(grid[:, 1:].prod(1).repeat_interleave(grid[:, 0]).tolist(), device),
            "cu_window_seqlens": self.windows(bounds.diff().tolist(), device),
            "window_index": order.to(device),
        }
        return super().forward(pixel_values, grid_thw.to(device), **plan, **kwargs)


class PackedAudioLayer(GradientCheckpointingLayer, MuseSparkAudioLayer):
    def forward(self, hidden_states: Tensor, clip_of_token: Tensor, clips: int) -> Tensor:
        """[1, steps, channels], for clips laid end to end."""
        x = self.patch_embedder(hidden_states)
        steps, gap = x.shape[1], self.conv_blocks[0].conv.left_pad if self.conv_blocks else 0
        # Convolutions see zeros between the clips, as each clip alone has zeros before it.
        clip = clip_of_token.to(x.device).repeat_interleave(steps // len(clip_of_token))
        spots = torch.arange(steps, device=x.device) + gap * clip
        for block in self.conv_blocks:
            spaced = x.new_zeros(1, steps + gap * clips, x.shape[2]).index_copy(1, spots, x)
            x = x + block.mlp(block.norm(block.conv(spaced.mT).mT.index_select(1, spots)))
        return x


class MuseAudioTower(MuseSparkAudioModel):
    """Runs each clip at its own length, and can recompute its layers."""

    _no_split_modules = ["PackedAudioLayer"]

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(PackedAudioLayer(config, index) for index in range(config.num_hidden_layers))
        self.post_init()

    def forward(self, clips: list[Tensor]) -> tuple[Tensor, ...]:
        """From waveforms to [tokens, width] for each."""
        step = self.config.samples_per_token
        tokens = [-(-len(clip) // step) for clip in clips]
        x = torch.cat([F.pad(clip, (0, -len(clip) % step)) for clip in clips]).to(self.dtype)[None, :, None]
        clip_of_token = torch.repeat_interleave(torch.tensor(tokens)).to(x.device)
        for layer in self.layers:
            x = layer(x, clip_of_token, len(clips))
        return self.post_proj_norm(self.proj(self.norm(x)))[0].split(tokens)


def share_out(sizes: list[int], ranks: int) -> list[list[int]]:
    """The items for each rank: by falling size, each goes to the rank with the least so far."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        min(shares, key=lambda share: sum(sizes[other] for other in share)).append(item)
    return shares


def encode_across_ranks(
    tower: MuseVisionTower, adapter: MuseSparkVisionAdapter, patches: Tensor, grid: Tensor, group: ProcessGroup
) -> Tensor:
    """`adapter(tower(...))` for a batch that every rank holds. Each encodes a share, and one gather joins them."""
    if torch.is_grad_enabled() and any(x.requires_grad for part in (tower, adapter) for x in part.parameters()):
        raise ValueError("Balanced vision carries no gradients. Freeze the tower and its adapter, or use no_grad.")
    sizes, merge = grid.prod(1).tolist(), tower.merge_size**2
    shares = share_out(sizes, torch.distributed.get_world_size(group))
    tokens = [[sizes[item] // merge for item in share] for share in shares]
    own = adapter.fc2.weight.new_zeros(max(map(sum, tokens)), adapter.fc2.out_features)
    if share := shares[torch.distributed.get_rank(group)]:
        items = patches.split(sizes)
        rows = adapter(tower(torch.cat([items[item] for item in share]), grid[share]).last_hidden_state)
        own[: len(rows)] = rows
    gathered = [torch.empty_like(own) for _ in shares]
    torch.distributed.all_gather(gathered, own, group)
    encoded: dict[int, Tensor] = {}
    for share, counts, rows in zip(shares, tokens, gathered, strict=True):
        encoded |= dict(zip(share, rows[: sum(counts)].split(counts), strict=True))
    return torch.cat([encoded[item] for item in range(len(sizes))])
