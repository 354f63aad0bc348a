"""The decoder that RNJ-1 and Step-3.5 share. A model supplies its layers, its masks and its rotary settings."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, LlamaConfig, PreTrainedConfig, PreTrainedModel, initialization
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm, eager_attention_forward
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.output_capturing import capture_outputs

from .base_attention import document_bounds, is_packed, rotate
from .base_config import VersionedConfig, require
from .base_head import CausalLM
from .base_masks import LazyMask
from .base_model import StrictPreTrainedModel
from .base_private import release_prompt
from .base_sharding import split_by_width

# The others change their frequencies with the length of the input, which a cache cannot follow.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def rope_settings(given: dict[str, Any] | None, theta: float) -> dict[str, Any]:
    """One layer's rotary settings in the current spelling, from either that or `rope_scaling` and `rope_theta`."""
    settings = {"rope_theta": theta, **(given or {})}
    settings.setdefault("rope_type", settings.pop("type", "default"))
    require(settings["rope_type"] in ROPE_TYPES, f"rope_type {settings['rope_type']!r} is not one of {ROPE_TYPES}.")
    return settings


class DecoderConfig(VersionedConfig):
    """A stack of layers that differ in type and rotary settings."""

    @property
    def head(self) -> dict[str, Any]:
        """What follows the output projection."""
        return {"softcap": getattr(self, "final_logit_softcapping", None)}

    def attention_type(self, index: int) -> str:
        """The kind of attention in a layer."""
        return self.layer_types[index]

    def layer_rotary(self, index: int) -> tuple[dict[str, Any], int] | None:
        """A layer's rotary settings and head size, or None if it rotates nothing."""
        raise NotImplementedError

    def _check_layer_types(self, known: tuple[str, ...], layer_types: list[str], depth: int) -> None:
        require(len(layer_types) == depth, f"layer_types has {len(layer_types)} entries for {depth} layers.")
        for index, layer_type in enumerate(layer_types):
            require(layer_type in known, f"layer_types[{index}] is {layer_type!r}, which is not one of {known}.")


class Attention(nn.Module):
    """With `gated`, each head's result is scaled by a sigmoid of the layer's input."""

    is_causal = True

    def __init__(
        self,
        config: PreTrainedConfig,
        layer_idx: int,
        *,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scaling: float,
        bias: bool = False,
        gated: bool = False,
    ) -> None:
        super().__init__()
        self.config, self.layer_idx, self.head_dim, self.scaling = config, layer_idx, head_dim, scaling
        self.num_key_value_groups = heads // kv_heads
        self.sliding_window = config.sliding_window if config.attention_type(layer_idx) == "sliding_attention" else None
        self.q_proj = nn.Linear(config.hidden_size, heads * head_dim, bias=bias)
        self.k_proj = nn.Linear(config.hidden_size, kv_heads * head_dim, bias=bias)
        self.v_proj = nn.Linear(config.hidden_size, kv_heads * head_dim, bias=bias)
        self.o_proj = nn.Linear(heads * head_dim, config.hidden_size, bias=bias)
        self.g_proj = nn.Linear(config.hidden_size, heads, bias=False) if gated else None
        self.q_norm = Gemma3RMSNorm(head_dim, config.rms_norm_eps)
        self.k_norm = Gemma3RMSNorm(head_dim, config.rms_norm_eps)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | None,
        attention_mask: Tensor | LazyMask | None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """`hidden_states` is [rows, tokens, width]. Without `position_embeddings` nothing is rotated."""
        by_head = (*hidden_states.shape[:-1], -1, self.head_dim)
        query = self.q_norm(self.q_proj(hidden_states).view(by_head)).transpose(1, 2)  # [rows, heads, tokens, dim]
        key = self.k_norm(self.k_proj(hidden_states).view(by_head)).transpose(1, 2)
        value = self.v_proj(hidden_states).view(by_head).transpose(1, 2)
        if position_embeddings is not None:
            query, key = (rotate(x, *(table[:, None] for table in position_embeddings)) for x in (query, key))
        query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, fp32 tables have widened them
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
            release_prompt(cache.layers[self.layer_idx], query.shape[2])

        backend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        options = {"scaling": self.scaling, "dropout": self.config.attention_dropout if self.training else 0.0}
        if isinstance(attention_mask, LazyMask):
            mixed, weights = attention_mask.attend(backend, self, query, key, value, **options)
        else:
            options |= kwargs | {"sliding_window": self.sliding_window}
            mixed, weights = backend(self, query, key, value, attention_mask, **options)
        if self.g_proj is not None:
            mixed = mixed * self.g_proj(hidden_states).sigmoid()[..., None]  # [rows, tokens, heads, dim]
        return self.o_proj(mixed.flatten(2)), weights


class Float32Module(nn.Module):
    """A module whose tensors named in `float32_names` follow it between devices, but ignore `.half()` and the like."""

    float32_names: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = [getattr(self, name) for name in self.float32_names]

        def spare(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            is_cast = changed.dtype != tensor.dtype and any(tensor is other for other in kept)
            return tensor.to(changed.device) if is_cast else changed

        return super()._apply(spare, recurse)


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

    def build_mask(self, layer_type: str, packed: bool, **inputs: Any) -> Tensor | LazyMask | None:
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
        shared |= document_bounds(self.config, position_ids, rows) if packed else {}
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
            stream = self.layers[index](stream, **inputs | kwargs)
        return StackOutput(last_hidden_state=self.norm(stream), cache=cache, final_stream=stream)


class DecoderForCausalLM(CausalLM):
    """One of our stacks under a linear head."""

    stack_class: type[PreTrainedModel]
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.model = self.stack_class(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()
