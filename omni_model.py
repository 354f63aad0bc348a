"""The base of our models that read pictures, video and sound: Muse Spark, Qwen3-Omni, and attached encoders.

Such a model is a text stack with towers, which are encoders of media. A prompt holds markers: placeholder tokens, of
one id for each modality. A tower turns an item of media into one feature vector for each of its markers, and these
replace the markers' embeddings. `generate` runs the towers once, and hands the features to each step as Transformers'
`mm_encoder_outputs`.

In distributed training, every rank must run the same modules. So a tower without input runs on a blank, a dummy
input whose features join the autograd graph and change no value.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.utils import ModelOutput

from .base_attention import document_bounds, is_packed, text_positions
from .base_head import CausalLM
from .base_model import StrictPreTrainedModel
from .base_private import MediaGenerationMixin, has_recurrent_state

# Features from blanks are filed under these names, in place of a modality.
BLANK_IMAGE = "blank image"
BLANK_AUDIO = "blank audio"
BLANK_WEIGHTS = "blank weights"  # no tower ran: the feature is a zero that depends on the towers' weights
BLANKS = (BLANK_IMAGE, BLANK_AUDIO, BLANK_WEIGHTS)


@dataclass
class MediaFeatures(ModelOutput):
    """What a tower makes of one modality, under Transformers' names.

    Args:
        pooler_output: For each item, [its markers, text width].
        deepstack_features: More levels of that shape, which Qwen3-Omni adds to its lowest text layers, one to each.
    """

    pooler_output: Sequence[Tensor] = ()
    deepstack_features: list[list[Tensor]] | None = None


EncodedMedia = dict[str, MediaFeatures]  # by modality: "image", "video" or "audio"
MediaArguments = dict[str, Any]  # the arguments of a model's `encode`, such as `pixel_values`


class PackedPatches(NamedTuple):
    """The patches of several pictures or videos, laid end to end. A patch spans a pair of frames."""

    patches: Tensor  # [patches, values in a patch]
    grid: Tensor  # [items, 3]: each item's frame pairs, rows and columns


def join_patches(by_modality: dict[str, PackedPatches]) -> tuple[PackedPatches, dict[str, slice]]:
    """One batch for the vision tower, and which of its items belong to each modality.

    Pictures and videos share one pass so that all ranks make equally many passes, whatever media they have.
    """
    item_slices = {}
    start = 0
    for modality, packed in by_modality.items():
        item_slices[modality] = slice(start, start + len(packed.grid))
        start += len(packed.grid)
    patches = torch.cat([packed.patches for packed in by_modality.values()])
    grid = torch.cat([packed.grid for packed in by_modality.values()])
    return PackedPatches(patches, grid), item_slices


def deepstack_levels(features: MediaFeatures) -> list[list[Tensor]]:
    """The deepstack features, or no levels. A caller may pass a stock tower's output, which can lack the field."""
    return features.get("deepstack_features") or []


def _select_features(features: MediaFeatures, indices: Tensor) -> MediaFeatures:
    """The feature vectors at `indices`, which count through all items, as a single item."""

    def select(items: Sequence[Tensor]) -> list[Tensor]:
        joined = torch.cat(list(items))
        return [joined[indices.to(joined.device)]]

    deepstack = [select(level) for level in deepstack_levels(features)]
    return MediaFeatures(pooler_output=select(features.pooler_output), deepstack_features=deepstack or None)


def _feature_indices(is_marker: Tensor) -> Tensor:
    """At each marker in [rows, tokens], the index of its feature vector. Other entries mean nothing."""
    return is_marker.flatten().cumsum(0).view_as(is_marker) - 1


def _fills_all_markers(features: MediaFeatures, is_marker: Tensor) -> bool:
    return int(is_marker.sum()) == sum(len(item) for item in features.pooler_output)


class OmniModel(StrictPreTrainedModel):
    """Towers and a text stack, without a head. A subclass builds them, and implements `encode`."""

    base_model_prefix = "model"
    _skip_keys_device_placement = ["cache"]

    language_model: PreTrainedModel  # the text stack

    def post_init(self) -> None:
        """Also note whether the text stack is recurrent, and which arguments of a call are media."""
        self.is_recurrent = has_recurrent_state(DynamicCache(config=self.config))
        self.media_names = list(inspect.signature(self.encode).parameters)
        super().post_init()

    def encode(self) -> EncodedMedia:
        """Run the towers. The parameters that a subclass gives this method are the model's media arguments."""
        raise NotImplementedError

    def pop_media(self, kwargs: dict[str, Any]) -> MediaArguments:
        """Remove the media arguments from those of a call, and return the ones that are not None."""
        kwargs.pop("mm_token_type_ids", None)  # stock processors add it, but it only repeats where the markers are
        media = {name: kwargs.pop(name, None) for name in self.media_names}
        return {name: value for name, value in media.items() if value is not None}

    def positions_with_media(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None,
        attention_mask: Tensor | None,
        cache: Cache | None,
        media: MediaArguments,
    ) -> Tensor | None:
        """The `position_ids` for the text stack. By default, media does not change them."""
        return position_ids

    def _extra_stack_inputs(self, input_ids: Tensor, encoded: EncodedMedia) -> dict[str, Any]:
        """Further arguments that the text stack takes from the towers. By default there are none."""
        return {}

    def must_run_on_blank(self, tower: nn.Module | None) -> bool:
        """Whether other ranks wait for this tower: to gather its sharded weights, or to average its gradients."""
        if tower is None or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return False
        is_sharded = any(hasattr(module, "unshard") for module in tower.modules())  # FSDP adds that method
        return is_sharded or (self.training and any(weight.requires_grad for weight in tower.parameters()))

    def marker_mask(self, input_ids: Tensor, modality: str) -> Tensor:
        """True at each marker of this modality."""
        return input_ids == getattr(self.config, f"{modality}_token_id")

    def get_input_embeddings(self) -> nn.Module:
        """The embeddings of the text stack."""
        return self.language_model.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        """Replace the embeddings of the text stack."""
        self.language_model.set_input_embeddings(value)

    def embed(self, input_ids: Tensor) -> Tensor:
        """The embeddings of the tokens, before any media is put in."""
        return self.get_input_embeddings()(input_ids)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        mm_encoder_outputs: EncodedMedia | None = None,
        **kwargs: Any,
    ) -> ModelOutput:
        """Run the towers and then the text stack. Media needs `input_ids`, because those hold its markers."""
        media = self.pop_media(kwargs)
        if input_ids is None:
            if media or inputs_embeds is None:
                raise ValueError("Pass input_ids. Without media, inputs_embeds will do.")
            input_ids = inputs_embeds[..., 0]  # a stand-in of the right shape and device
        if media and mm_encoder_outputs:
            raise ValueError("Pass media or mm_encoder_outputs, not both.")

        encoded = self.encode(**media) if media or mm_encoder_outputs is None else mm_encoder_outputs
        if inputs_embeds is None:
            inputs_embeds = self.embed(input_ids)
        for modality, features in encoded.items():
            inputs_embeds = self._insert_features(inputs_embeds, input_ids, modality, features)
        rows, tokens = inputs_embeds.shape[:2]

        # In a packed row, several documents lie end to end. Stock masks keep them apart only without a mask or a cache.
        plain_positions = text_positions(position_ids)
        packed = is_packed(plain_positions, attention_mask, cache, self.is_recurrent)
        if packed:
            use_cache = False
            kwargs.update(document_bounds(self.language_model.config, plain_positions, rows))
        cache = self._prepare_cache(cache, use_cache)

        if position_ids is None and attention_mask is not None and attention_mask.ndim == 2:
            position_ids = (attention_mask.long().cumsum(-1)[:, -tokens:] - 1).clamp_min(0)
        return self.language_model(
            inputs_embeds=inputs_embeds,
            attention_mask=None if packed else attention_mask,
            position_ids=self.positions_with_media(input_ids, position_ids, attention_mask, cache, media),
            cache=cache,
            use_cache=cache is not None,
            **self._extra_stack_inputs(input_ids, encoded),
            **kwargs,
        )

    def _prepare_cache(self, cache: Cache | None, use_cache: bool | None) -> Cache | None:
        """The cache for this call, with all its layers, so that `positions_with_media` can already use it."""
        if cache is not None:
            if not cache.layers:  # it was built without a config
                cache.layers = DynamicCache(config=self.config).layers
            return cache
        if use_cache is None:
            use_cache = self.config.get_text_config().use_cache
        if use_cache and not (self.training and self.is_activation_checkpointing):
            return DynamicCache(config=self.config)
        return None

    def _insert_features(self, embeddings: Tensor, input_ids: Tensor, modality: str, features: MediaFeatures) -> Tensor:
        """Replace the embeddings of a modality's markers by its features."""
        if modality in BLANKS:
            # The sum of an empty slice is a zero through which the backward pass still reaches the tower.
            levels = [features.pooler_output, *deepstack_levels(features)]
            return embeddings + sum(items[0][:0].sum().to(embeddings) for items in levels)

        vectors = torch.cat(list(features.pooler_output))
        is_marker = self.marker_mask(input_ids, modality).to(embeddings.device)
        markers = int(is_marker.sum())
        if markers != len(vectors):
            raise ValueError(
                f"The prompt has {markers} {modality} markers, and its {modality} makes {len(vectors)} rows."
            )
        return embeddings.masked_scatter(is_marker[..., None], vectors.to(embeddings))


class OmniForCausalLM(CausalLM, MediaGenerationMixin):
    """An `OmniModel` under a head. It encodes media once for all of `generate`, and keeps it with its prompt."""

    def assemble(self, model: OmniModel, head: nn.Module) -> None:
        """Finish `__init__` for a model whose text stack may be of any family, and whose towers may be absent."""
        self.model = model
        self.lm_head = head

        # Each family has its own name for the embeddings.
        names = {module: name for name, module in model.language_model.named_modules()}
        embeddings_name = names[model.get_input_embeddings()]
        self._tied_weights_keys = {"lm_head.weight": f"model.language_model.{embeddings_name}.weight"}

        modalities = []
        if self.config.vision_config is not None:
            modalities += ["image", "video"]
        if self.config.audio_config is not None:
            modalities.append("audio")
        self.input_modalities = (*modalities, "text")
        self.post_init()

    def encode_prompt(self, input_ids: Tensor, model_kwargs: dict[str, Any]) -> dict[str, Any]:
        """Before `generate` starts: replace the media in its arguments by features, and work out the positions."""
        has_ids = input_ids.ndim == 2  # otherwise, `generate` was given embeddings
        media = self.model.pop_media(model_kwargs)
        if media and (not has_ids or model_kwargs.get("mm_encoder_outputs")):
            raise ValueError("Media needs input_ids, and cannot be joined with mm_encoder_outputs.")

        if model_kwargs.get("mm_encoder_outputs") is None:
            encoded = self.model.encode(**media)
            model_kwargs["mm_encoder_outputs"] = {name: encoded[name] for name in encoded if name not in BLANKS}
        if has_ids:
            model_kwargs["position_ids"] = self.model.positions_with_media(
                input_ids,
                model_kwargs.get("position_ids"),
                model_kwargs.get("attention_mask"),
                model_kwargs.get("cache"),
                media,
            )
        return model_kwargs

    def repeat_media(self, input_ids: Tensor, encoded: EncodedMedia, expand_size: int) -> EncodedMedia:
        """The features for a batch in which each prompt is repeated `expand_size` times, as for beams."""
        expanded = dict(encoded)
        for modality, features in encoded.items():
            is_marker = self.model.marker_mask(input_ids, modality)
            if _fills_all_markers(features, is_marker):
                indices = _feature_indices(is_marker).repeat_interleave(expand_size, dim=0)
                is_marker = is_marker.repeat_interleave(expand_size, dim=0)
                expanded[modality] = _select_features(features, indices[is_marker])
        return expanded

    def step_inputs(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        """The inputs for one step of `generate`, without the features of markers that the cache has already read.

        A second turn may bring all of the conversation's media, or only what is new.
        """
        inputs = super().step_inputs(input_ids, **kwargs)
        encoded = inputs.get("mm_encoder_outputs")
        if not encoded or inputs["input_ids"] is None:
            return inputs

        new_tokens = inputs["input_ids"].shape[1]
        unread = dict(encoded)
        for modality, features in encoded.items():
            is_marker = self.model.marker_mask(input_ids, modality)
            if new_tokens < input_ids.shape[1] and _fills_all_markers(features, is_marker):
                indices = _feature_indices(is_marker)[:, -new_tokens:]
                unread[modality] = _select_features(features, indices[is_marker[:, -new_tokens:]])
        inputs["mm_encoder_outputs"] = unread
        return inputs


def declare_media_arguments(model_class: type[OmniForCausalLM], encode: Callable[..., EncodedMedia]) -> None:
    """Give `model_class` a `forward` whose signature names the arguments of `encode`.

    They reach `encode` through `**kwargs` anyway. But `Trainer` drops, and `generate` refuses, any argument that the
    signature does not name.
    """

    def forward(self: CausalLM, *args: Any, **kwargs: Any) -> ModelOutput:
        return CausalLM.forward(self, *args, **kwargs)

    *text_parameters, other_keywords = inspect.signature(CausalLM.forward).parameters.values()
    _self, *media_names = inspect.signature(encode).parameters
    media_parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
        for name in (*media_names, "mm_encoder_outputs")
    ]
    signature = inspect.Signature([*text_parameters, *media_parameters, other_keywords])
    forward.__signature__ = signature  # type: ignore[attr-defined]
    forward.__doc__ = encode.__doc__
    model_class.forward = forward  # type: ignore[method-assign]
