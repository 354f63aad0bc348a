"""What the models with towers share: tower rows take the place of marker tokens, also throughout `generate`.

Encoded media travels as Transformers' `mm_encoder_outputs`: for each modality, rows in the order of its markers.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.utils import ModelOutput

from .base_attention import document_bounds, is_packed, text_positions
from .base_head import CausalLM
from .base_model import StrictPreTrainedModel
from .base_private import MediaGenerationMixin, has_recurrent_state


@dataclass
class Rows(ModelOutput):
    """A tower's rows for each item, under Transformers' names. Deepstack features join the lowest text layers."""

    pooler_output: Sequence[Tensor] = ()
    deepstack_features: list[list[Tensor]] | None = None


Encoded = dict[str, Rows]


def _select(rows: Rows, index: Tensor) -> Rows:
    def pick(items: Sequence[Tensor]) -> list[Tensor]:
        joined = torch.cat(list(items))
        return [joined[index.to(joined.device)]]

    deeper = [pick(level) for level in rows.get("deepstack_features") or []]
    return Rows(pooler_output=pick(rows.pooler_output), deepstack_features=deeper or None)


def _row_of(markers: Tensor) -> Tensor:
    return markers.flatten().cumsum(0).view_as(markers) - 1


class OmniModel(StrictPreTrainedModel):
    """Towers and a text stack, `language_model`. A subclass names its media arguments in `encode`."""

    base_model_prefix = "model"
    _skip_keys_device_placement = ["cache"]

    def post_init(self) -> None:
        """Note what the text stack and `encode` are like, and then go on as usual."""
        self.is_recurrent = has_recurrent_state(DynamicCache(config=self.config))
        self.media_names = list(inspect.signature(self.encode).parameters)
        super().post_init()

    def encode(self) -> Encoded:
        """The rows of each modality that is given."""
        raise NotImplementedError

    def take_media(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Remove the media from a call's arguments, and return what was given."""
        kwargs.pop("mm_token_type_ids", None)  # stock processors add it, and the markers say the same
        taken = {name: kwargs.pop(name, None) for name in self.media_names}
        return {name: value for name, value in taken.items() if value is not None}

    def place(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None,
        attention_mask: Tensor | None,
        cache: Cache | None,
        media: dict,
    ) -> Tensor | None:
        """The positions of these tokens, if media changes them."""
        return position_ids

    def _more_inputs(self, input_ids: Any, encoded: Encoded) -> dict[str, Any]:
        """What else the text stack takes from the towers."""
        return {}

    def keeps_pace(self, tower: nn.Module | None) -> bool:
        """Whether a tower must run on a blank when it has no input, because other ranks wait for it."""
        if tower is None or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return False
        sharded = any(hasattr(module, "unshard") for module in tower.modules())
        return sharded or (self.training and any(weight.requires_grad for weight in tower.parameters()))

    def markers(self, input_ids: Tensor, modality: str) -> Tensor:
        """Where the rows of a modality go."""
        return input_ids == getattr(self.config, f"{modality}_token_id")

    def get_input_embeddings(self) -> nn.Module:
        """The text stack's."""
        return self.language_model.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        """Replace the text stack's."""
        self.language_model.set_input_embeddings(value)

    def embed(self, input_ids: Any) -> Tensor:
        """The text embeddings."""
        return self.get_input_embeddings()(input_ids)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        mm_encoder_outputs: Encoded | None = None,
        **kwargs: Any,
    ) -> ModelOutput:
        """The text stack's output. Media needs `input_ids`, which hold its markers."""
        media = self.take_media(kwargs)
        if input_ids is None and (media or inputs_embeds is None):
            raise ValueError("Pass input_ids. Without media, inputs_embeds will do.")
        if media and mm_encoder_outputs:
            raise ValueError("Pass media or mm_encoder_outputs, not both.")
        encoded = mm_encoder_outputs if mm_encoder_outputs is not None and not media else self.encode(**media)
        stream = self.embed(input_ids) if inputs_embeds is None else inputs_embeds
        for modality, rows in encoded.items():
            stream = self._merge(stream, input_ids, modality, rows)

        use_cache = self.config.get_text_config().use_cache if use_cache is None else use_cache
        if packed := is_packed(text_positions(position_ids), attention_mask, cache, self.is_recurrent):
            use_cache = False
            kwargs |= document_bounds(self.language_model.config, text_positions(position_ids), len(stream))
        if cache is None and use_cache and not (self.training and self.is_activation_checkpointing):
            cache = DynamicCache(config=self.config)
        elif cache is not None and not cache.layers:
            cache.layers = DynamicCache(config=self.config).layers
        if position_ids is None and attention_mask is not None and attention_mask.ndim == 2:
            position_ids = (attention_mask.long().cumsum(-1)[:, -stream.shape[1] :] - 1).clamp_min(0)
        return self.language_model(
            inputs_embeds=stream,
            attention_mask=None if packed else attention_mask,
            position_ids=self.place(
                stream[..., 0] if input_ids is None else input_ids, position_ids, attention_mask, cache, media
            ),
            cache=cache,
            use_cache=cache is not None,
            **self._more_inputs(input_ids, encoded),
            **kwargs,
        )

    def _merge(self, stream: Tensor, input_ids: Any, modality: str, rows: Rows) -> Tensor:
        levels = [rows.pooler_output, *(rows.get("deepstack_features") or [])]
        if modality.startswith("blank"):
            return stream + sum(level[0][:0].sum().to(stream) for level in levels)
        features, markers = torch.cat(list(levels[0])), self.markers(input_ids, modality).to(stream.device)
        if (count := int(markers.sum())) != len(features):
            raise ValueError(
                f"The prompt has {count} {modality} markers, and its {modality} makes {len(features)} rows."
            )
        return stream.masked_scatter(markers[..., None], features.to(stream))


class OmniForCausalLM(CausalLM, MediaGenerationMixin):
    """Encodes media once for all of `generate`, and keeps each row with its prompt."""

    def assemble(self, model: OmniModel, head: nn.Module) -> None:
        """Take these as `model` and `lm_head`, whatever the family of the text stack and the towers."""
        self.model, self.lm_head, stack, config = model, head, model.language_model, self.config
        embeddings = next(name for name, module in stack.named_modules() if module is stack.get_input_embeddings())
        self._tied_weights_keys = {"lm_head.weight": f"model.language_model.{embeddings}.weight"}
        towers = {"image": config.vision_config, "video": config.vision_config, "audio": config.audio_config}
        self.input_modalities = (*(modality for modality, tower in towers.items() if tower is not None), "text")
        self.post_init()

    def encode_prompt(self, ids: Tensor, model_kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of `generate`, with rows in place of the media, and with the positions that these give."""
        media = self.model.take_media(model_kwargs)
        if media and (ids.ndim != 2 or model_kwargs.get("mm_encoder_outputs")):
            raise ValueError("Media needs input_ids, and cannot be joined with mm_encoder_outputs.")
        if model_kwargs.get("mm_encoder_outputs") is None:
            encoded = self.model.encode(**media)
            model_kwargs["mm_encoder_outputs"] = {key: x for key, x in encoded.items() if not key.startswith("blank")}
        if ids.ndim == 2:
            mask, positions = model_kwargs.get("attention_mask"), model_kwargs.get("position_ids")
            model_kwargs["position_ids"] = self.model.place(ids, positions, mask, model_kwargs.get("cache"), media)
        return model_kwargs

    def repeat_media(self, input_ids: Tensor, encoded: Encoded, expand_size: int) -> Encoded:
        """The rows for prompts that are each repeated so many times."""
        expanded = {}
        for modality, rows in encoded.items():
            markers = self.model.markers(input_ids, modality)
            order, repeated = (x.repeat_interleave(expand_size, dim=0) for x in (_row_of(markers), markers))
            expanded[modality] = (
                _select(rows, order[repeated]) if markers.sum() == sum(map(len, rows.pooler_output)) else rows
            )
        return expanded

    def step_inputs(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        inputs = super().step_inputs(input_ids, **kwargs)
        if (encoded := inputs.get("mm_encoder_outputs")) and inputs["input_ids"] is not None:
            # A second turn may bring all the conversation's media, though the cache has already read some.
            inputs["mm_encoder_outputs"], new = dict(encoded), inputs["input_ids"].shape[1]
            for modality, rows in encoded.items():
                markers = self.model.markers(input_ids, modality)
                if new < input_ids.shape[1] and markers.sum() == sum(map(len, rows.pooler_output)):
                    inputs["mm_encoder_outputs"][modality] = _select(
                        rows, _row_of(markers)[:, -new:][markers[:, -new:]]
                    )
        return inputs


def name_media(model_class: type, encode: Callable) -> None:
    """Put the arguments of `encode` in the signature of `forward`, where `Trainer` and `generate` look for them."""

    def forward(self: CausalLM, *args: Any, **kwargs: Any) -> Any:
        return CausalLM.forward(self, *args, **kwargs)

    *plain, rest = inspect.signature(CausalLM.forward).parameters.values()
    names = [*list(inspect.signature(encode).parameters)[1:], "mm_encoder_outputs"]
    media = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in names]
    forward.__signature__, forward.__doc__ = inspect.Signature([*plain, *media, rest]), encode.__doc__  # type: ignore[attr-defined]
    model_class.forward = forward  # type: ignore[attr-defined]
