"""A seam: input stitch, block, output stitch, cap and gate.

Axes: B rows, T tokens, H the host's width, D the donor's width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .configuration_oblivion import SeamConfig
from .oblivion_block import build_block, run_block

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


class Seam(nn.Module):
    """Adds a donor block's reading of the host's residual stream back to that stream."""

    def __init__(self, config: SeamConfig, host_width: int) -> None:
        super().__init__()
        self.config = config
        donor_width = config.donor_config.hidden_size
        self.input_stitch = nn.Linear(host_width, donor_width, bias=False)
        self.block = build_block(config, self.input_stitch.weight.device)
        self.output_stitch = nn.Linear(donor_width + host_width * config.bypass, host_width)

    def read_block(self, entering: Tensor, **block_inputs: Any) -> Tensor:
        """The block's output for [B, T, D]. A control with no donor has no layers to run."""
        return run_block(self.block, entering, **block_inputs) if self.config.layers else entering

    def forward(self, stream: Tensor, gate: float | Tensor, **block_inputs: Any) -> Tensor:
        """`stream` is [B, T, H], and `gate` broadcasts against it."""
        # Stitches may be wider than the model, as they are in training, so each step names its dtype.
        normed = rms_norm(stream)
        entering = self.input_stitch(normed.to(self.input_stitch.weight.dtype)).to(stream.dtype)  # [B, T, D]
        features = rms_norm(self.read_block(entering, **block_inputs)).to(stream.device)
        if self.config.bypass:
            features = torch.cat([features, normed], dim=-1)  # [B, T, D + H]
        update = self.output_stitch(features.to(self.output_stitch.weight.dtype)).to(stream.device, torch.float32)
        if isinstance(gate, Tensor):
            gate = gate.to(stream.device)
        return stream + (gate * cap(update, stream.float(), self.config.max_relative_rms)).to(stream.dtype)
