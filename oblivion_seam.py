"""A seam: a way in, a block, and a way out.

It reads the host's stream through an input stitch, or the tokens through the donor's own embeddings. It writes to the
stream through an output stitch, a cap and a gate, or it votes, or both.

Axes: B rows, T tokens, H the host's width, D the donor's width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base_parts import find
from .configuration_oblivion import OblivionConfig, SeamConfig
from .oblivion_block import build_block, run_block, run_stack

RMS_EPS = 1e-6


def rms_norm(x: Tensor) -> Tensor:
    """RMS norm with no weight, in fp32: squares of real activations overflow fp16."""
    return F.rms_norm(x.float(), x.shape[-1:], eps=RMS_EPS)


def cap(update: Tensor, stream: Tensor, max_relative_rms: float) -> Tensor:
    """Scale each token's update down to at most `max_relative_rms` times the RMS of its stream.

    Comparing mean squares keeps the gradient finite at a zero update, where a fresh seam starts.
    """
    allowed = (max_relative_rms**2 * stream.square().mean(-1, keepdim=True)).clamp_min(1e-12)
    return update * (update.square().mean(-1, keepdim=True) / allowed).clamp_min(1).rsqrt()


def _through(stitch: Any, x: Tensor) -> Tensor:
    """Stitches may be wider than the model, as they are in training."""
    return stitch(x.to(stitch.weight.dtype))


class Seam(nn.Module):
    """Adds a donor block's reading to the host's residual stream. A part that the config does not call for is None."""

    def __init__(self, config: SeamConfig, fusion: OblivionConfig) -> None:
        super().__init__()
        self.config, writes = config, config.after_layer is not None
        host_width, donor_width = fusion.hidden_size, config.donor_config.hidden_size
        features, stitched = donor_width + host_width * config.bypass, not config.is_whole or fusion.media_token_ids
        self.input_stitch: Any = nn.Linear(host_width, donor_width, bias=False) if writes and stitched else None
        self.tokens: Any = find("TokenMap")(config) if config.is_whole else None
        self.block = build_block(config, torch.empty(0).device)
        self.hidden_stitch = nn.Linear(features, config.stitch_width) if config.stitch_width else None
        self.output_stitch: Any = nn.Linear(config.stitch_width or features, host_width) if writes else None
        self.gate_stitch = nn.Linear(features, 1) if config.learned_gate else None
        self.vote: Any = find("Vote")(config, host_width) if config.votes else None

    def read_tokens(self, ids: Tensor, media: Tensor, embeddings: Tensor | None, **block_inputs: Any) -> Tensor:
        """The whole donor's final states, [B, T, D]. At `media` a stitch brings it the host's `embeddings`."""
        entering = self.tokens(ids, block_inputs["position_ids"], self.block.get_input_embeddings().__call__)
        if self.input_stitch is not None and embeddings is not None:
            size = entering.float().square().mean(-1, keepdim=True).clamp_min(RMS_EPS).sqrt()
            stitched = size * _through(self.input_stitch, rms_norm(embeddings)).to(size.device)
            entering = torch.where(media[..., None].to(size.device), stitched.to(entering.dtype), entering)
        return run_stack(self.block, entering, **block_inputs)

    def read_block(self, entering: Tensor, **block_inputs: Any) -> Tensor:
        """The block's output for [B, T, D]. A control with no donor has no layers to run."""
        return run_block(self.block, entering, **block_inputs) if self.config.layers else entering

    def forward(self, stream: Tensor, gate: float | Tensor, read: Tensor | None = None, **block_inputs: Any) -> Tensor:
        """`stream` is [B, T, H], and `gate` broadcasts against it. A whole donor has `read` the tokens already."""
        normed = rms_norm(stream)
        if read is None:
            read = self.read_block(_through(self.input_stitch, normed).to(stream.dtype), **block_inputs)  # [B, T, D]
        features = rms_norm(read).to(stream.device)
        if self.config.bypass:
            features = torch.cat([features, normed], dim=-1)  # [B, T, D + H]
        if isinstance(gate, Tensor):
            gate = gate.to(stream.device)
        if self.gate_stitch is not None:
            gate = gate * 2 * _through(self.gate_stitch, features).to(normed).sigmoid()
        if self.hidden_stitch is not None:
            features = F.gelu(_through(self.hidden_stitch, features))
        update = _through(self.output_stitch, features).to(normed)
        return stream + (gate * cap(update, stream.float(), self.config.max_relative_rms)).to(stream.dtype)
