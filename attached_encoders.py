"""Stock encoders, each run on one item at a time, with its states gathered into a row for each token.

Nothing here is learnt anew, so `oblivion train` can keep an item's rows for the next epoch.
"""

import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MODEL_MAPPING, PreTrainedConfig

WINDOW_FRAMES = 1500  # 30 s, for an encoder that states no limit


class Encoder(nn.Module):
    """A subclass gathers the `states` of an item into rows of `width`."""

    def __init__(self, model_class: Any, config: PreTrainedConfig, stacked: int) -> None:
        super().__init__()
        options = (
            {"add_pooling_layer": False} if "add_pooling_layer" in inspect.signature(model_class).parameters else {}
        )
        self.model = model_class._from_config(config, dtype=torch.get_default_dtype(), **options)
        self.model.requires_grad_()  # Whisper freezes its positions, and only a sharded load would keep them so
        self.width = stacked * config.hidden_size

    def states(self, values: Tensor) -> Tensor:
        """The stock encoder's last states for one input, [positions, its width]."""
        # In training, wav2vec2 asks for the gradient of its input even if it is frozen.
        with torch.set_grad_enabled(torch.is_grad_enabled() and any(x.requires_grad for x in self.parameters())):
            return self.model(values[None].to(self.model.dtype)).last_hidden_state[0]


class VisionEncoder(Encoder):
    """The grid of patches is averaged to twice the side of the tokens' grid, and each token takes 2 x 2 of those."""

    def __init__(self, config: PreTrainedConfig, tokens: int) -> None:
        super().__init__(MODEL_MAPPING[type(config)], config, 4)
        self.side, self.patch_size = math.isqrt(tokens), config.patch_size

    def forward(self, pixels: Tensor) -> Tensor:
        """[3, H, W] -> [tokens, width]. Class tokens and registers come before the patches, and are left out."""
        rows, columns = (size // self.patch_size for size in pixels.shape[1:])
        grid = self.states(pixels)[-rows * columns :].T.unflatten(1, (rows, columns))
        return F.pixel_unshuffle(F.adaptive_avg_pool2d(grid, 2 * self.side), 2).flatten(1).T


class AudioEncoder(Encoder):
    """A long clip is heard a window at a time. Whisper takes a whole one, and what lies past the clip is dropped."""

    def __init__(self, config: PreTrainedConfig, frames_per_token: int) -> None:
        self.is_whisper, stock = config.model_type == "whisper", MODEL_MAPPING[type(config)]
        family: Any = inspect.getmodule(stock)
        super().__init__(family.WhisperEncoder if self.is_whisper else stock, config, frames_per_token)
        stride = 2 if self.is_whisper else config.inputs_to_logits_ratio  # steps of the input in a frame
        self.frames_per_token, self.token_steps = frames_per_token, stride * frames_per_token
        self.window = stride * getattr(config, "max_source_positions", WINDOW_FRAMES)

    def forward(self, features: Tensor, length: int) -> Tensor:
        """[mel bins, steps] or [samples], of which the first `length` are the clip's -> [tokens, width]."""
        rows = []
        for start in range(0, length, self.window):
            real = min(self.window, length - start)
            piece = features[..., start : start + (self.window if self.is_whisper else real)]
            states = self.states(F.pad(piece, (0, max(0, self.token_steps - piece.shape[-1]))))
            frames = -(-real // self.token_steps) * self.frames_per_token
            rows.append(F.pad(states, (0, 0, 0, frames - len(states))).reshape(-1, self.width))
        return torch.cat(rows)
