"""The stack and the head that this repository's own text models share. A model supplies its layers and its masks."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, initialization
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.utils import CONFIG_NAME, can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.output_capturing import capture_outputs

from .configuration_decoder import DecoderConfig
from .generation_base import BaseGenerationMixin
from .layers_loss import cap_logits, loss_from_logits, loss_in_pieces, next_tokens, too_many_logits
from .layers_packing import is_packed
from .layers_rotary import Rotary
from .modeling_base import StrictPreTrainedModel


@dataclass
class StackOutput(BaseModelOutputWithPast):
    """`final_stream` is the last layer's output before the final norm."""

    final_stream: Tensor | None = None


@dataclass
class DecoderOutput(CausalLMOutputWithPast):
    """Models with draft layers add their `mtp_loss`, unweighted, and on request the `final_stream` that they read."""

    mtp_loss: Tensor | None = None
    final_stream: Tensor | None = None


class DecoderPreTrainedModel(StrictPreTrainedModel):
    """Initial values for the parts that the models share."""

    base_model_prefix = "model"
    _skip_keys_device_placement = ["cache"]

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Gemma3RMSNorm):
            initialization.zeros_(module.weight)  # it multiplies by 1 + weight
        elif isinstance(module, Rotary):
            initialization.copy_(module.inv_freq, module.frequencies()[0])
        else:
            super()._init_weights(module)


class DecoderStack(DecoderPreTrainedModel):
    """Embeddings, layers and the final norm."""

    def __init__(self, config: DecoderConfig, embed_tokens: nn.Module, layers: Sequence[nn.Module]) -> None:
        super().__init__(config)
        self.embed_tokens = embed_tokens
        self.layers = nn.ModuleList(layers)
        self.norm = Gemma3RMSNorm(config.hidden_size, config.rms_norm_eps)
        settings = [config.layer_rotary(index) for index in range(len(layers))]
        distinct = [x for index, x in enumerate(settings) if x is not None and x not in settings[:index]]
        self.rotaries = nn.ModuleList(Rotary(*x, config.max_position_embeddings) for x in distinct)
        self.rotary_of = [None if x is None else distinct.index(x) for x in settings]
        self.gradient_checkpointing = False
        self.post_init()

    def build_mask(self, layer_type: str, packed: bool, **inputs: Any) -> Any:
        """What attention layers of one type take as `attention_mask`. `inputs` are those of stock mask builders."""
        raise NotImplementedError

    def layer_inputs(
        self,
        indices: Iterable[int],
        inputs_embeds: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: Cache | None,
    ) -> list[dict[str, Any]]:
        """The keyword arguments for each of these layers: mask, rotary tables, positions and cache."""
        if attention_mask is not None and getattr(attention_mask, "ndim", None) != 2:
            raise ValueError("This model takes a 2D attention_mask, from which each type of layer builds its own.")
        rows, tokens = inputs_embeds.shape[:2]
        if packed := is_packed(position_ids, attention_mask, cache):
            attention_mask = None
        if position_ids is None and attention_mask is not None:
            position_ids = (attention_mask.long().cumsum(-1)[:, -tokens:] - 1).clamp_min(0)
        elif position_ids is None:
            position_ids = torch.arange(tokens, device=inputs_embeds.device) + (cache.get_seq_length() if cache else 0)
        position_ids = position_ids.to(inputs_embeds.device).expand(rows, -1)

        shared = {"position_ids": position_ids, "cache": cache}
        types = {index: self.config.attention_type(index) for index in indices}
        masks = {
            kind: self.build_mask(kind, packed, inputs_embeds=inputs_embeds, attention_mask=attention_mask, **shared)
            for kind in dict.fromkeys(types.values())
        }
        tables = {None: None} | {n: rotary(position_ids, inputs_embeds.dtype) for n, rotary in enumerate(self.rotaries)}
        return [
            shared | {"attention_mask": masks[kind], "position_embeddings": tables[self.rotary_of[index]]}
            for index, kind in types.items()
        ]

    @capture_outputs
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> StackOutput:
        """Run the layers. Packed rows, marked by restarts of `position_ids`, return no cache."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        stream = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        use_cache = self.config.use_cache if use_cache is None else use_cache
        if cache is None and use_cache and not (self.training and self.gradient_checkpointing):
            cache = None if is_packed(position_ids, attention_mask, None) else DynamicCache(config=self.config)
        elif cache is not None and not cache.layers:  # built without a config, it would keep every key for ever
            cache.layers = DynamicCache(config=self.config).layers

        indices = range(self.config.num_hidden_layers)
        for index, inputs in enumerate(self.layer_inputs(indices, stream, attention_mask, position_ids, cache)):
            stream = self.layers[index](stream, **inputs, **kwargs)
        return StackOutput(last_hidden_state=self.norm(stream), cache=cache, final_stream=stream)


class DecoderForCausalLM(DecoderPreTrainedModel, BaseGenerationMixin):
    """A stack with its head and its loss."""

    stack_class: Any
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.model = self.stack_class(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def save_pretrained(
        self, save_directory: Any, *args: Any, save_original_format: bool = False, **kwargs: Any
    ) -> None:
        """With `save_original_format`, write the tensors and the config as the model's authors publish them."""
        super().save_pretrained(save_directory, *args, save_original_format=save_original_format, **kwargs)
        config_file = Path(save_directory) / CONFIG_NAME
        if save_original_format and self.should_save_on_this_rank(kwargs.get("is_main_process", True)):
            config_file.write_text(json.dumps(self.config.published_fields(), indent=2, sort_keys=True) + "\n")

    @can_return_tuple
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor | None = None,
        **kwargs: Any,
    ) -> DecoderOutput:
        """Logits, and with `labels` the loss.

        Args:
            logits_to_keep: As in Transformers, but the loss always covers every label. By default all logits are
                returned, unless a backward pass would have to keep more than `layers_loss.PIECE` of them.
        """
        targets, count = next_tokens(labels, kwargs.pop("shift_labels", None)), kwargs.pop("num_items_in_batch", None)
        wants_stream = kwargs.pop("output_final_stream", False)
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids, "inputs_embeds": inputs_embeds}
        stack = self.model(input_ids, cache=cache, use_cache=use_cache, **inputs, **kwargs | {"return_dict": True})

        states, logits, losses = stack.last_hidden_state, None, {}
        if logits_to_keep is not None or not too_many_logits(targets, self.config.vocab_size):
            logits = self._head(slice_logits_to_keep(states, 0 if logits_to_keep is None else logits_to_keep))
        if targets is not None:
            if logits is not None and logits_to_keep is None:
                loss = loss_from_logits(logits, targets, count)
            else:
                loss = loss_in_pieces(self._head, states, targets, self.config.vocab_size, count)
            losses = self._losses(loss, stack.final_stream, targets, count, input_ids=input_ids, **inputs)
        return DecoderOutput(
            **losses,
            logits=logits,
            cache=stack.cache,
            hidden_states=stack.hidden_states,
            attentions=stack.attentions,
            final_stream=stack.final_stream if wants_stream else None,
        )

    def _head(self, states: Tensor) -> Tensor:
        return cap_logits(self.lm_head(states), softcap=getattr(self.config, "final_logit_softcapping", None))

    def _losses(self, loss: Tensor, stream: Tensor, targets: Tensor, count: Any, **inputs: Any) -> dict[str, Tensor]:
        """The output's loss fields, given the next-token loss."""
        return {"loss": loss}
