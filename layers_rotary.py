"""Rotary tables for one choice of settings. A stack whose layers differ has several."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .modeling_base import Float32Module


class Rotary(Float32Module):
    """Angles are made in fp32 whatever the model's dtype: in bf16, far positions would be off by whole turns."""

    float32_names = ("inv_freq",)

    def __init__(self, settings: dict[str, Any], head_dim: int, max_positions: int) -> None:
        super().__init__()
        if settings["rope_type"] == "default":
            settings = settings | {"rope_type": "linear", "factor": 1.0}
        # Transformers' formulas read their arguments from a config.
        self.settings = LlamaConfig(head_dim=head_dim, max_position_embeddings=max_positions)
        self.settings.rope_parameters = dict(settings)
        inv_freq, self.amplitude = self.frequencies()
        self.inv_freq = nn.Buffer(inv_freq, persistent=False)

    def frequencies(self) -> tuple[Tensor, float]:
        """The angle per position for each pair of dimensions, and the factor on cos and sin."""
        return ROPE_INIT_FUNCTIONS[self.settings.rope_parameters["rope_type"]](self.settings)

    def forward(self, position_ids: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """cos and sin, [rows, tokens, rotated dimensions]."""
        angles = position_ids[..., None].float() * self.inv_freq.to(position_ids.device)
        angles = torch.cat([angles, angles], dim=-1)
        return (angles.cos() * self.amplitude).to(dtype), (angles.sin() * self.amplitude).to(dtype)
