"""The stack that RNJ-1 and Step-3.5 share. A model supplies its layers and its masks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, initialization
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.output_capturing import capture_outputs

from .configuration_decoder import DecoderConfig
from .layers_packing import is_packed
from .layers_rotary import Rotary
from .layers_sharding import split_by_width
from .modeling_base import StrictPreTrainedModel
from .modeling_head import CausalLM


@dataclass
class StackOutput(BaseModelOutputWithPast):
    """`final_stream` is the last layer's output before the final norm."""

    final_stream: Tensor | None = None


class DecoderStack(StrictPreTrainedModel):
    """Embeddings, layers and the final norm."""

    base_model_prefix = "model"
    _skip_keys_device_placement = ["cache"]
    _tp_plan = {
        "embed_tokens": "embedding_rowwise",
        **split_by_width("self_attn", "q_proj k_proj v_proj g_proj", "o_proj"),
        **split_by_width("mlp", "gate_proj up_proj", "down_proj"),
        **split_by_width("share_expert", "gate_proj up_proj", "down_proj"),
    }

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

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Gemma3RMSNorm):
            initialization.zeros_(module.weight)  # it multiplies by 1 + weight
        elif isinstance(module, Rotary):
            initialization.copy_(module.inv_freq, module.frequencies()[0])
        else:
            super()._init_weights(module)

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


class DecoderForCausalLM(CausalLM):
    """One of our stacks under a linear head."""

    stack_class: Any
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.model = self.stack_class(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()
