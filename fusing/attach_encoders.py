"""Pretrained encoders for `attach`. Each must give, through our processor and our model, what it gives by itself."""

import copy
from collections import defaultdict
from typing import Any

import numpy as np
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
from ..base_errors import InputError, blaming
from ..base_private import name_some
from ..checkpoints.source import Source, processor_class
from ..configuration_attached import AttachedConfig
from .miniature import adopt_weight, initialise_rest
from .selfcheck import agree, refusing

HEARING = ("whisper", "wav2vec2", "hubert", "wavlm")
# What served the encoder's own training, or its own outputs.
UNUSED: dict[str, Any] = dict.fromkeys(("mask_time_prob", "mask_feature_prob", "layerdrop", "encoder_layerdrop"), 0.0)
UNUSED |= {"apply_spec_augment": False, "architectures": None, "dtype": None}


def _encoder_config(source: Source, sense: str) -> PreTrainedConfig:
    config = getattr(source.config, f"{sense}_config", None) or source.config
    with refusing(source.name, source.config, f"{sense} encoder"):
        require(not source.fields.get("quantization_config"), "it is quantised")
        if sense == "audio":
            require(config.model_type in HEARING, f"the kinds that hear are {', '.join(HEARING)}")
        else:
            require(isinstance(getattr(config, "patch_size", None), int), "it does not read pictures as square patches")
            require(type(config) in MODEL_MAPPING, "its tower cannot be built alone")
    config = copy.deepcopy(config)
    config.update({name: x for name, x in UNUSED.items() if hasattr(config, name)})
    return config


class Encoders:
    """`sources` has a checkpoint for "vision", "audio" or both. `fields` are their part of the config."""

    config_class = AttachedConfig

    def __init__(self, sources: dict[str, Source], image_tokens: int | None) -> None:
        self.sources = sources
        self.fields: dict[str, Any] = {f"{sense}_config": _encoder_config(x, sense) for sense, x in sources.items()}
        self.fields |= {} if image_tokens is None else {"image_tokens": image_tokens}

    def processor(self, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> Any:
        """With each encoder's own preprocessing."""
        parts: dict[str, Any] = {}
        if source := self.sources.get("vision"):
            parts |= {"image_processor": (own := source.preprocessor(AutoImageProcessor))}
            parts |= {"image_tokens": config.image_tokens}
            if hasattr(own, "do_image_splitting"):
                own.do_image_splitting = False
        if source := self.sources.get("audio"):
            own = source.preprocessor(AutoFeatureExtractor)
            frame = getattr(config.audio_config, "inputs_to_logits_ratio", None) or 2 * own.hop_length
            parts |= {"feature_extractor": own, "samples_per_token": frame * config.frames_per_token}
        return processor_class(config.model_type)(tokenizer=tokenizer, **parts)

    def weights(self, omni: PreTrainedModel, processor: Any) -> dict[str, Tensor]:
        """By their names in `omni`, a model without weights."""
        found = {}
        for sense, source in self.sources.items():
            ours = copy.deepcopy(omni.model.encoders[sense]).float()
            stock = _stock_encoder(source, sense, ours.model)
            weights = stock.state_dict()
            with refusing(source.name, source.config, f"{sense} encoder"):
                for name in ours.model.state_dict():
                    adopt_weight(ours.model, name, weights[name])
                    found[f"model.encoders.{sense}.model.{name}"] = weights[name]
                initialise_rest(ours.model)
                (_check_vision if sense == "vision" else _check_audio)(ours, stock, processor)
        return found


def _stock_encoder(source: Source, sense: str, like: PreTrainedModel) -> PreTrainedModel:
    """As Transformers loads it, in fp32. The rest of its checkpoint stays on the disk."""
    source.fetch_weights()
    options = {"revision": source.revision, "use_safetensors": True, "use_kernels": False, "trust_remote_code": False}
    with blaming(source.name):
        whole, report = AutoModel.from_pretrained(source.name, output_loading_info=True, **options)
    with refusing(source.name, source.config, f"{sense} encoder"):
        found = [(path, x) for path, x in whole.named_modules() if type(x).__name__ == type(like).__name__]
        require(bool(found), f"it holds no {type(like).__name__}")
    (path, stock), *_ = found
    if missing := {f"{path}.{name}".lstrip(".") for name in like.state_dict()} & set(report["missing_keys"]):
        raise InputError(f"{source.name} lacks tensors that its config calls for: {name_some(missing)}.")
    return stock.float()


def _check_vision(ours: Any, stock: PreTrainedModel, processor: Any) -> None:
    from PIL import Image  # of the `media` extra, which the processor has needed already

    tensors: dict[str, list] = defaultdict(list)
    for size in ((90, 700), (260, 200)):
        picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
        theirs = processor.image_processor(picture, return_tensors="pt")["pixel_values"]
        require(theirs.ndim > 3 and theirs.shape[:-3].numel() == 1, "it takes a picture as several tiles, or packed")
        processor._read_image(picture, tensors, {})
    (wide,), (pixels,) = tensors["pixel_values"]
    require(wide.shape == pixels.shape, "the size of its input depends on the picture")
    want = stock(theirs.view(1, *pixels.shape)).last_hidden_state[0]
    patches = (pixels.shape[1] // ours.patch_size) * (pixels.shape[2] // ours.patch_size)
    require(want.ndim == 2 and len(want) >= patches, "it does not give a state for each patch")
    require(agree(ours.states(pixels), want), "it computes something else outside its model")
    require(ours(pixels).shape == (processor.image_tokens, ours.width), "its states are not as wide as its config says")


def _check_audio(ours: Any, stock: PreTrainedModel, processor: Any) -> None:
    extractor = processor.feature_extractor
    samples = np.random.default_rng(0).normal(0, 0.1, extractor.sampling_rate // 2).astype(np.float32)
    theirs = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    want = stock(theirs[extractor.model_input_names[0]]).last_hidden_state[0]
    features, mask = processor._audio_tensors(samples)
    rows = ours(features, int(mask.sum()))
    require(len(rows) == processor._audio_tokens(len(samples)), "its frames do not follow from a clip's length")
    got = rows.view(-1, want.shape[1])[: len(want)]
    require(agree(got, want[: len(got)]), "it computes something else outside its model")
