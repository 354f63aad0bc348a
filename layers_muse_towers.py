"""Muse Spark's towers as Transformers has them, run on packed inputs without waste."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import MuseSparkAudioModel, MuseSparkVisionModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.muse_spark.modeling_muse_spark import MuseSparkAudioLayer, MuseSparkVisionAttention
from transformers.vision_utils import get_vision_window_index

from .layers_windows import Windows


class WindowedVisionAttention(MuseSparkVisionAttention):
    def forward(self, hidden_states: Tensor, cu_seqlens: Windows, position_embeddings: Any, **kwargs: Any) -> Tensor:
        parts = (
            part(hidden_states).unflatten(1, (-1, self.head_dim)) for part in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key, value = parts
        return self.proj(cu_seqlens.attend(query, key, value, position_embeddings))


class MuseVisionTower(MuseSparkVisionModel):
    """Plans its windows once, on the host."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        for layer in self.layers:
            layer.attn.__class__ = WindowedVisionAttention

    def forward(self, pixel_values: Tensor, grid_thw: Tensor, **kwargs: Any) -> Any:
        """`pixel_values` is [patches, values], and `grid_thw` has each item's frame pairs, rows and columns."""
        grid, device = grid_thw.cpu(), pixel_values.device
        order, bounds = get_vision_window_index(grid, self.spatial_merge_size, self.window_size, self.patch_size)
        plan = {
            "cu_seqlens": Windows(grid[:, 1:].prod(1).repeat_interleave(grid[:, 0]).tolist(), device),
            "cu_window_seqlens": Windows(bounds.diff().tolist(), device),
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

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        for layer in self.layers:
            layer.__class__ = PackedAudioLayer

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


def encode_across_ranks(tower: Any, adapter: Any, patches: Tensor, grid: Tensor, group: Any) -> Tensor:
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
