"""Qwen3-Omni's towers as Transformers has them, with their windows planned once, on the host."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as stock

from .omni_windows import Rotary, Windows

CHUNK, CHUNK_TOKENS = 100, 13  # mel frames that are convolved together, and the tokens that they make


def audio_tokens(frames: int) -> int:
    """How many tokens a clip of so many mel frames makes."""
    return frames // CHUNK * CHUNK_TOKENS + -(-(frames % CHUNK) // 8)


class WindowedVisionAttention(stock.Qwen3OmniMoeVisionAttention):
    def forward(self, hidden_states: Tensor, cu_seqlens: Windows, position_embeddings: Rotary, **kwargs: Any) -> Tensor:
        query, key, value = self.qkv(hidden_states).unflatten(1, (3, -1, self.head_dim)).unbind(1)
        return self.proj(cu_seqlens.attend(query, key, value, position_embeddings))


class WindowedAudioAttention(stock.Qwen3OmniMoeAudioAttention):
    def forward(self, hidden_states: Tensor, cu_seqlens: Windows, **kwargs: Any) -> Tensor:
        parts = (
            part(hidden_states).unflatten(1, (-1, self.head_dim)) for part in (self.q_proj, self.k_proj, self.v_proj)
        )
        return self.out_proj(cu_seqlens.attend(*parts))


class QwenVisionTower(stock.Qwen3OmniMoeVisionEncoder):
    """Attends within each picture or pair of frames."""

    fast_parts = {"windows": "FastWindows"}
    windows = Windows

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        for block in self.blocks:
            block.attn = WindowedVisionAttention(config)
        self.post_init()

    def forward(self, patches: Tensor, grid_thw: Tensor, **kwargs: Any) -> Any:
        """`patches` is [patches, values], and `grid_thw` has each item's frame pairs, rows and columns."""
        lengths = [rows * columns for pairs, rows, columns in grid_thw.tolist() for _ in range(pairs)]
        plan = {"cu_seqlens": self.windows(lengths, patches.device), "max_seqlen": max(lengths)}
        return super().forward(patches, grid_thw.to(patches.device), **plan, **kwargs)


class QwenAudioTower(stock.Qwen3OmniMoeAudioEncoder):
    """Gives each clip the rows that it would get alone."""

    fast_parts = {"windows": "FastWindows"}
    windows = Windows

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        for layer in self.layers:
            layer.self_attn = WindowedAudioAttention(config)
        self.post_init()

    def forward(self, clips: list[Tensor]) -> tuple[Tensor, ...]:
        """From log-mel clips [bins, frames] to [tokens, width] for each."""
        frames, device = [clip.shape[1] for clip in clips], clips[0].device
        chunks = torch.cat([F.pad(clip, (0, -clip.shape[1] % CHUNK)) for clip in clips], dim=1).to(self.dtype)
        chunks = chunks.unflatten(1, (-1, 1, CHUNK)).permute(1, 2, 0, 3)  # [chunks, 1, bins, CHUNK]
        # Alone, a clip shorter than a chunk is convolved at its own width. A longer one's last chunk is padded.
        widths = torch.tensor([min(length, CHUNK) for length in frames for _ in range(0, length, CHUNK)], device=device)
        pieces = zip(chunks.split(self.conv_chunksize), widths.split(self.conv_chunksize), strict=True)
        x = self.conv_out(torch.cat([self._convolve(*piece, min(frames) < CHUNK) for piece in pieces]))
        x = (x + self.positional_embedding(CHUNK_TOKENS).to(x)).flatten(0, 1)

        tokens, window = [audio_tokens(length) for length in frames], self.n_window_infer // CHUNK * CHUNK_TOKENS
        real = torch.cat([torch.arange(count + -count % CHUNK_TOKENS) < count for count in tokens])
        windows = self.windows([min(window, count - at) for count in tokens for at in range(0, count, window)], device)
        x = x[real.nonzero()[:, 0].to(x.device)]
        for layer in self.layers:
            x = layer(x, windows)[0]
        return self.proj2(self.act(self.proj1(self.ln_post(x)))).split(tokens)

    def _convolve(self, x: Tensor, widths: Tensor, any_short: bool) -> Tensor:
        for conv in (self.conv2d1, self.conv2d2, self.conv2d3):
            # Channels go last, as cuDNN wants them. With a single channel, only these strides say so.
            x = F.gelu(conv(torch.empty_like(x, memory_format=torch.channels_last).copy_(x) if x.shape[1] == 1 else x))
            widths = (widths.to(x.device) + 1) // 2
            if any_short:
                x = x * (torch.arange(x.shape[-1], device=x.device) < widths[:, None, None, None])
        return x.permute(0, 3, 1, 2).flatten(2)
