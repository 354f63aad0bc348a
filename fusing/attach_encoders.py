"""Pretrained vision and audio encoders, such as SigLIP or Whisper, for `oblivion attach` to give to a text model.

No family of encoders has code of its own here. So each is checked as it is attached: through our processor and our
wrapper, it must give the same hidden states as it does when Transformers loads and runs it alone.
"""

import copy
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    MODEL_MAPPING,
    AutoFeatureExtractor,
    AutoImageProcessor,
    AutoModel,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ..base_config import require
from ..base_errors import InputError, as_input_error, summarize_names
from ..checkpoints.source import Source, processor_class
from ..configuration_attached import AttachedConfig
from ..modeling_attached import WHISPER_STRIDE, AudioEncoder, VisionEncoder
from .miniature import assign_weight, initialise_rest
from .selfcheck import checking_as, is_close

if TYPE_CHECKING:  # importing it needs the `media` extra
    from ..processing_attached import AttachedProcessor

ROLES = {"vision": "a vision encoder", "audio": "an audio encoder"}  # by modality, for messages
AUDIO_MODEL_TYPES = ("whisper", "wav2vec2", "hubert", "wavlm")
# These settings served the encoder's own training or its own checkpoint, and are turned off.
CONFIG_OVERRIDES = {
    "mask_time_prob": 0.0,
    "mask_feature_prob": 0.0,
    "layerdrop": 0.0,
    "encoder_layerdrop": 0.0,
    "apply_spec_augment": False,
    "architectures": None,
    "dtype": None,
}


class Encoders:
    """A vision encoder, an audio encoder, or both.

    Args:
        image_tokens, vision_layers: As in `AttachedConfig`, or None for its defaults.

    Attributes:
        sources: The checkpoint of each, under "vision" or "audio".
        config_fields: What the encoders add to the config of the multimodal model.
    """

    config_class = AttachedConfig

    def __init__(
        self, sources: dict[str, Source], image_tokens: int | None, vision_layers: list[int] | None = None
    ) -> None:
        self.sources = sources
        self.config_fields: dict[str, Any] = {}
        for modality, source in sources.items():
            self.config_fields[f"{modality}_config"] = _encoder_config(source, modality)
        if image_tokens is not None:
            self.config_fields["image_tokens"] = image_tokens
        if vision_layers is not None:
            self.config_fields["vision_layers"] = vision_layers

    def processor(self, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> "AttachedProcessor":
        """A processor that gives each encoder its own preprocessing."""
        parts = {}
        if "vision" in self.sources:
            image_processor = self.sources["vision"].preprocessor(AutoImageProcessor)
            if hasattr(image_processor, "do_image_splitting"):  # we encode a picture whole, and not in tiles
                image_processor.do_image_splitting = False
            parts["image_processor"] = image_processor
            parts["image_tokens"] = config.image_tokens
        if "audio" in self.sources:
            extractor = self.sources["audio"].preprocessor(AutoFeatureExtractor)
            if config.audio_config.model_type == "whisper":
                samples_per_frame = WHISPER_STRIDE * extractor.hop_length
            else:
                samples_per_frame = config.audio_config.inputs_to_logits_ratio
            parts["feature_extractor"] = extractor
            parts["samples_per_token"] = samples_per_frame * config.frames_per_token
        return processor_class(config.model_type)(tokenizer=tokenizer, **parts)

    def pretrained_weights(self, model: PreTrainedModel, processor: "AttachedProcessor") -> dict[str, Tensor]:
        """Load and check each encoder. Returns their tensors by their names in `model`, which is on the meta device."""
        weights = {}
        for modality, source in self.sources.items():
            wrapper = copy.deepcopy(model.model.encoders[modality]).float()
            stock = _load_stock_encoder(source, modality, like=wrapper.model)
            stock_weights = stock.state_dict()
            with checking_as(ROLES[modality], source.name, source.config):
                for name in wrapper.model.state_dict():
                    assign_weight(wrapper.model, name, stock_weights[name])
                    weights[f"model.encoders.{modality}.model.{name}"] = stock_weights[name]
                initialise_rest(wrapper.model)
                if modality == "vision":
                    _check_vision(wrapper, stock, processor)
                else:
                    _check_audio(wrapper, stock, processor)
        return weights


def vision_layers_of(source: Source) -> list[int] | None:
    """The layers at which the model in `source` reads its own vision tower, or None if it reads the final output.

    LLaVA reads the layer before the last, and VipLLaVA several. Transformers' models of that kind all name them in
    `vision_feature_layer`.
    """
    layers = getattr(source.config, "vision_feature_layer", None)
    if layers is None:
        layers = getattr(source.config, "vision_feature_layers", None)  # VipLLaVA's published spelling
    if layers is None:
        return None
    return [layers] if isinstance(layers, int) else list(layers)


def _encoder_config(source: Source, modality: str) -> PreTrainedConfig:
    """The config of the encoder, which may be the whole checkpoint or one part of it, as in CLIP."""
    config = getattr(source.config, f"{modality}_config", None) or source.config
    with checking_as(ROLES[modality], source.name, source.config):
        require(not source.fields.get("quantization_config"), "it is quantised")
        if modality == "audio":
            require(config.model_type in AUDIO_MODEL_TYPES, f"the kinds that hear are {', '.join(AUDIO_MODEL_TYPES)}")
        else:
            require(isinstance(getattr(config, "patch_size", None), int), "it does not read pictures as square patches")
            require(type(config) in MODEL_MAPPING, "its tower cannot be built alone")
    config = copy.deepcopy(config)
    config.update({name: value for name, value in CONFIG_OVERRIDES.items() if hasattr(config, name)})
    return config


def _load_stock_encoder(source: Source, modality: str, like: PreTrainedModel) -> PreTrainedModel:
    """The part of the checkpoint that has the class of `like`, as Transformers loads it, in fp32.

    The files are mapped into memory, so the rest of the checkpoint stays on the disk.
    """
    source.fetch_weights()
    with as_input_error(source.name):
        whole_model, loading_info = AutoModel.from_pretrained(
            source.name,
            revision=source.revision,
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=False,
            output_loading_info=True,
        )
    class_name = type(like).__name__
    paths = [path for path, module in whole_model.named_modules() if type(module).__name__ == class_name]
    with checking_as(ROLES[modality], source.name, source.config):
        require(bool(paths), f"it holds no {class_name}")

    path = paths[0]
    prefix = f"{path}." if path else ""
    needed = {prefix + name for name in like.state_dict()}
    missing = needed.intersection(loading_info["missing_keys"])
    if missing:
        raise InputError(f"{source.name} lacks tensors that its config calls for: {summarize_names(missing)}.")
    return whole_model.get_submodule(path).float()


def _check_vision(wrapper: VisionEncoder, stock: PreTrainedModel, processor: "AttachedProcessor") -> None:
    """Compare our path with the stock one on a picture of noise."""
    wide_pixels, _ = _preprocess_noise(processor, height=90, width=700)
    pixels, stock_pixels = _preprocess_noise(processor, height=260, width=200)
    require(wide_pixels.shape == pixels.shape, "the size of its input depends on the picture")

    output = stock(stock_pixels.view(1, *pixels.shape), output_hidden_states=bool(wrapper.layer_indices))
    if wrapper.layer_indices:
        expected = torch.cat([output.hidden_states[index][0] for index in wrapper.layer_indices], dim=-1)
    else:
        expected = output.last_hidden_state[0]
    _, height, width = pixels.shape
    patches = (height // wrapper.patch_size) * (width // wrapper.patch_size)
    require(expected.ndim == 2 and len(expected) >= patches, "it does not give a state for each patch")
    require(is_close(wrapper.states(pixels), expected), "it computes something else outside its model")
    expected_shape = (processor.image_tokens, wrapper.width)
    require(wrapper(pixels).shape == expected_shape, "its states are not as wide as its config says")


def _preprocess_noise(processor: "AttachedProcessor", height: int, width: int) -> tuple[Tensor, Tensor]:
    """The pixels of a random picture: from our processor, as [3, height, width], and from the encoder's own."""
    from PIL import Image  # from the `media` extra, which the processor has needed already

    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
    stock_pixels = processor.image_processor(picture, return_tensors="pt")["pixel_values"]
    is_one_tile = stock_pixels.ndim > 3 and stock_pixels.shape[:-3].numel() == 1
    require(is_one_tile, "it takes a picture as several tiles, or packed")
    tensors: dict[str, list] = defaultdict(list)
    processor._read_image(picture, tensors, {})
    [[pixels]] = tensors["pixel_values"]  # one picture, of one tile
    return pixels, stock_pixels


def _check_audio(wrapper: AudioEncoder, stock: PreTrainedModel, processor: "AttachedProcessor") -> None:
    """Compare our path with the stock one on half a second of noise."""
    extractor = processor.feature_extractor
    samples = np.random.default_rng(0).normal(0, 0.1, extractor.sampling_rate // 2).astype(np.float32)
    stock_inputs = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    expected = stock(stock_inputs[extractor.model_input_names[0]]).last_hidden_state[0]  # [frames, width]

    features, mask = processor._audio_tensors(samples)
    tokens = wrapper(features, int(mask.sum()))  # each holds several frames side by side
    require(len(tokens) == processor._audio_tokens(len(samples)), "its frames do not follow from a clip's length")
    frames = tokens.view(-1, expected.shape[1])
    # Either may have more frames: we pad the last token, and Whisper pads the clip to its whole window.
    length = min(len(frames), len(expected))
    require(is_close(frames[:length], expected[:length]), "it computes something else outside its model")
