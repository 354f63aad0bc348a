"""A text model that sees or hears through pretrained encoders, such as DINOv2 and Whisper. `oblivion attach` makes it.

A stock encoder runs on one item at a time, and its states are pooled into one vector for each token. A projector, a
small MLP, maps those to the width of the text. They then replace the embeddings of markers, the placeholder tokens that
the processor writes. omni_model.py does that.

Only the projectors are new. The pooling has no weights, so `oblivion train` can reuse an encoder's output each epoch.
"""

import inspect
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MODEL_MAPPING, PreTrainedConfig, PreTrainedModel, initialization

from .base_families import build_language_model
from .base_model import zero_depending_on
from .configuration_attached import AttachedConfig
from .omni_model import (
    BLANK_WEIGHTS,
    EncodedMedia,
    MediaFeatures,
    OmniForCausalLM,
    OmniModel,
    declare_media_arguments,
)

CELLS_PER_SIDE = 2  # a token of a picture joins a square of 2 x 2 cells, each the mean of some patches
WHISPER_STRIDE = 2  # steps of the spectrogram in one frame of Whisper's encoder
DEFAULT_WINDOW_FRAMES = 1500  # 30 s, for an audio encoder that states no limit


class Encoder(nn.Module):
    """A stock encoder. A subclass joins `states_per_token` of its states into each token's vector, of size `width`.

    The states are the encoder's final output or, with `layer_indices`, those entries of its `hidden_states`.
    """

    def __init__(
        self,
        model_class: type[PreTrainedModel],
        config: PreTrainedConfig,
        states_per_token: int,
        layer_indices: list[int] | None = None,
    ) -> None:
        super().__init__()
        self.layer_indices = layer_indices
        options = {}
        if "add_pooling_layer" in inspect.signature(model_class).parameters:
            options["add_pooling_layer"] = False
        self.model = model_class._from_config(config, dtype=torch.get_default_dtype(), **options)
        # Whisper freezes its position embeddings, but only a sharded load keeps them so. This makes all loads agree.
        self.model.requires_grad_()
        layers_read = len(layer_indices) if layer_indices else 1
        self.width = states_per_token * layers_read * config.hidden_size

    def states(self, values: Tensor) -> Tensor:
        """The stock encoder's states for one input, [positions, hidden size], with several layers' side by side."""
        batch = values[None].to(self.model.dtype)
        # In training mode, wav2vec2 asks for the gradient of its input even if it is frozen.
        needs_gradients = torch.is_grad_enabled() and any(weight.requires_grad for weight in self.parameters())
        with torch.set_grad_enabled(needs_gradients):
            if not self.layer_indices:
                return self.model(batch).last_hidden_state[0]
            hidden_states = self.model(batch, output_hidden_states=True).hidden_states
            return torch.cat([hidden_states[index][0] for index in self.layer_indices], dim=-1)


class VisionEncoder(Encoder):
    """Makes a square grid of `tokens` tokens from a picture, however many patches the stock encoder cuts it into."""

    def __init__(self, config: PreTrainedConfig, tokens: int, layer_indices: list[int] | None) -> None:
        super().__init__(MODEL_MAPPING[type(config)], config, CELLS_PER_SIDE**2, layer_indices)
        self.tokens_per_side = math.isqrt(tokens)
        self.patch_size = config.patch_size

    def forward(self, pixels: Tensor) -> Tensor:
        """From [3, H, W] to [tokens, width]."""
        rows = pixels.shape[1] // self.patch_size
        columns = pixels.shape[2] // self.patch_size
        patch_states = self.states(pixels)[-rows * columns :]  # class tokens and registers come first, and are dropped
        grid = patch_states.T.unflatten(1, (rows, columns))  # [hidden size, rows, columns]
        cells = F.adaptive_avg_pool2d(grid, CELLS_PER_SIDE * self.tokens_per_side)
        return F.pixel_unshuffle(cells, CELLS_PER_SIDE).flatten(1).T


class AudioEncoder(Encoder):
    """Makes a token from every `frames_per_token` frames of a clip. A long clip is encoded one window at a time.

    A step is one position of the input: a column of the spectrogram for Whisper, and otherwise a sample. A frame is one
    position of the stock encoder's output.
    """

    def __init__(self, config: PreTrainedConfig, frames_per_token: int) -> None:
        is_whisper = config.model_type == "whisper"
        if is_whisper:
            from transformers.models.whisper.modeling_whisper import WhisperEncoder  # `WhisperModel` has a decoder too

            model_class = WhisperEncoder
            steps_per_frame = WHISPER_STRIDE
        else:
            model_class = MODEL_MAPPING[type(config)]
            steps_per_frame = config.inputs_to_logits_ratio
        super().__init__(model_class, config, frames_per_token)
        self.needs_whole_windows = is_whisper
        self.frames_per_token = frames_per_token
        self.steps_per_token = steps_per_frame * frames_per_token
        self.steps_per_window = steps_per_frame * getattr(config, "max_source_positions", DEFAULT_WINDOW_FRAMES)

    def forward(self, features: Tensor, length: int) -> Tensor:
        """From [mel bins, steps] or [samples] to [tokens, width]. The steps after the first `length` are padding."""
        tokens = []
        for start in range(0, length, self.steps_per_window):
            real_steps = min(self.steps_per_window, length - start)
            steps = self.steps_per_window if self.needs_whole_windows else real_steps
            window = features[..., start : start + steps]
            missing_steps = max(0, self.steps_per_token - window.shape[-1])  # a window must make at least one token
            states = self.states(F.pad(window, (0, missing_steps)))

            # Pad the frames to whole tokens. The padding is negative for Whisper, which drops what lies past the clip.
            frames = math.ceil(real_steps / self.steps_per_token) * self.frames_per_token
            states = F.pad(states, (0, 0, 0, frames - len(states)))
            tokens.append(states.reshape(-1, self.width))
        return torch.cat(tokens)


class Projector(nn.Module):
    """Maps an encoder's vectors to the width of the text embeddings, and to the RMS `media_scale`."""

    def __init__(self, width: int, config: AttachedConfig) -> None:
        super().__init__()
        assert config.projector_hidden_size is not None  # the config has filled in its default
        self.scale = config.media_scale
        self.linear_1 = nn.Linear(width, config.projector_hidden_size)
        self.linear_2 = nn.Linear(config.projector_hidden_size, config.hidden_size)

    def forward(self, features: Tensor) -> Tensor:
        # The norms are in fp32, because the squares of real activations overflow fp16.
        normed = F.layer_norm(features.float(), features.shape[-1:]).to(self.linear_1.bias.dtype)
        projected = self.linear_2(F.gelu(self.linear_1(normed))).float()
        return self.scale * F.rms_norm(projected, projected.shape[-1:], eps=1e-6)


class AttachedModel(OmniModel):
    """The text stack, and `encoders` and `projectors` by sense: "vision", "audio" or both."""

    config: AttachedConfig
    _no_split_modules = ["VisionEncoder", "AudioEncoder"]

    def __init__(self, config: AttachedConfig, language_model: PreTrainedModel) -> None:
        super().__init__(config)
        self.language_model = language_model
        encoders: dict[str, Encoder] = {}
        if config.vision_config is not None:
            encoders["vision"] = VisionEncoder(config.vision_config, config.image_tokens, config.vision_layers)
        if config.audio_config is not None:
            encoders["audio"] = AudioEncoder(config.audio_config, config.frames_per_token)
        self.encoders = nn.ModuleDict(encoders)
        self.projectors = nn.ModuleDict({sense: Projector(encoders[sense].width, config) for sense in encoders})
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """This reaches only the projectors. The stock models within initialise themselves."""
        if isinstance(module, nn.Linear):
            initialization.normal_(module.weight, std=module.in_features**-0.5)
            initialization.zeros_(module.bias)

    def _sometimes_idle(self) -> list[nn.Module]:
        """Modules that may run on some ranks and not on others, as the ranks may have different media."""
        return [self.encoders, self.projectors]

    def encode(
        self,
        pixel_values: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        input_features: Tensor | None = None,
        feature_attention_mask: Tensor | None = None,
    ) -> EncodedMedia:
        """Media must be as each encoder's own preprocessing leaves it, and come in the order of its markers.

        Args:
            pixel_values: [pictures, 3, H, W].
            pixel_values_videos: [the frames of all videos, 3, H, W].
            input_features: [clips, mel bins, steps] for Whisper, and otherwise [clips, samples].
            feature_attention_mask: [clips, steps], with 0 for padding.
        """
        encoded = {}
        if pixel_values is not None:
            encoded["image"] = self._encode_pictures(pixel_values)
        if pixel_values_videos is not None:
            encoded["video"] = self._encode_pictures(pixel_values_videos)
        if input_features is not None:
            encoded["audio"] = self._encode_clips(input_features, feature_attention_mask)

        # DDP waits for a gradient for every weight, even of an encoder that this rank did not need.
        zero = zero_depending_on(self._sometimes_idle())
        if isinstance(zero, Tensor):
            encoded[BLANK_WEIGHTS] = MediaFeatures(pooler_output=[zero[None]])
        return encoded

    def _encode_pictures(self, pictures: Tensor) -> MediaFeatures:
        encoder = self._encoder("vision")
        return self._project("vision", [encoder(pixels) for pixels in pictures])

    def _encode_clips(self, clips: Tensor, mask: Tensor | None) -> MediaFeatures:
        encoder = self._encoder("audio")
        lengths = [clips.shape[-1]] * len(clips) if mask is None else mask.sum(1).tolist()
        return self._project("audio", [encoder(clip, length) for clip, length in zip(clips, lengths, strict=True)])

    def _encoder(self, sense: str) -> nn.Module:
        if sense not in self.encoders:
            raise ValueError(f"This model has no {sense} encoder.")
        return self.encoders[sense]

    def _project(self, sense: str, items: Sequence[Tensor]) -> MediaFeatures:
        projected = self.projectors[sense](torch.cat(list(items)))
        return MediaFeatures(pooler_output=projected.split([len(item) for item in items]))


class AttachedForCausalLM(OmniForCausalLM):
    """A language model that reads pictures, video or sound through the encoders that `oblivion attach` gave it."""

    config: AttachedConfig

    def __init__(self, config: AttachedConfig) -> None:
        super().__init__(config)
        text_model = build_language_model(config.text_config)
        self.assemble(AttachedModel(config, text_model.base_model), text_model.get_output_embeddings())

    def _sometimes_idle(self) -> list[nn.Module]:
        return self.model._sometimes_idle()


declare_media_arguments(AttachedForCausalLM, AttachedModel.encode)
AttachedForCausalLM.register_for_auto_class("AutoModelForCausalLM")
