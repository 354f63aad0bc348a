"""The decoder that RNJ-1 and Step-3.5 share: attention, rotary positions, and the stack of layers.

A model derives its config from `DecoderConfig`, its stack from `DecoderStack` and its language model from
`DecoderForCausalLM`. It supplies its own layers, masks and rotary settings.

A stack is a model without its head: embeddings, layers and the final norm. The stream is the residual stream.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, LlamaConfig, PreTrainedModel, initialization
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
from .base_sharding import plan_for_sublayer

# The other types change their frequencies with the length of the input, which cached keys cannot follow.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
DEFAULT_ROPE_THETA = 10_000.0


def normalize_rope_parameters(given: dict[str, Any] | None, theta: float = DEFAULT_ROPE_THETA) -> dict[str, Any]:
    """One layer's rotary settings as Transformers' `rope_parameters`, from either that or an older `rope_scaling`.

    `theta` is used if `given` has no `rope_theta`.
    """
    parameters = dict(given or {})
    parameters.setdefault("rope_theta", theta)
    older_spelling_of_type = parameters.pop("type", "default")
    rope_type = parameters.setdefault("rope_type", older_spelling_of_type)
    require(rope_type in ROPE_TYPES, f"rope_type {rope_type!r} is not one of {ROPE_TYPES}.")
    return parameters


class RotarySpec(NamedTuple):
    """What decides a layer's rotary tables. Layers with equal specs share them."""

    rope_parameters: dict[str, Any]
    head_dim: int


class DecoderConfig(VersionedConfig):
    """The config of a stack whose layers may differ in their type of attention and in their rotary settings."""

    @property
    def head(self) -> dict[str, float | None]:
        """What is applied to the output of `lm_head`, as arguments of `base_loss.cap_logits`."""
        return {"softcap": getattr(self, "final_logit_softcapping", None)}

    def optional_parts(self) -> list[str]:
        """Also the fast paths of attention, norms and MLPs."""
        return [*super().optional_parts(), "prefer_backend", "FastAttention", "FastLayer", "REPLACEMENTS"]

    def attention_type(self, index: int) -> str:
        """The type of attention in a layer, such as "full_attention"."""
        return self.layer_types[index]

    def layer_rotary(self, index: int) -> RotarySpec | None:
        """A layer's rotary settings, or None if it has no rotary positions."""
        raise NotImplementedError

    def _check_layer_types(self, known: tuple[str, ...], layer_types: list[str], depth: int) -> None:
        require(len(layer_types) == depth, f"layer_types has {len(layer_types)} entries for {depth} layers.")
        for index, layer_type in enumerate(layer_types):
            require(layer_type in known, f"layer_types[{index}] is {layer_type!r}, which is not one of {known}.")


class Attention(nn.Module):
    """Grouped-query attention with a norm on each query and key head.

    With `gated`, each head's output is scaled by a sigmoid of a projection of the layer's input.
    """

    is_causal = True

    def __init__(
        self,
        config: DecoderConfig,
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
        self.config = config
        self.layer_idx = layer_idx
        self.head_dim = head_dim
        self.scaling = scaling
        self.num_key_value_groups = heads // kv_heads
        is_sliding = config.attention_type(layer_idx) == "sliding_attention"
        self.sliding_window = config.sliding_window if is_sliding else None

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
        """Return the output, [rows, tokens, width], and the attention weights if the backend gives them.

        Without `position_embeddings`, which are cos and sin, nothing is rotated.
        """
        by_head = (*hidden_states.shape[:-1], -1, self.head_dim)
        query = self.q_norm(self.q_proj(hidden_states).view(by_head)).transpose(1, 2)  # [rows, heads, tokens, dim]
        key = self.k_norm(self.k_proj(hidden_states).view(by_head)).transpose(1, 2)
        value = self.v_proj(hidden_states).view(by_head).transpose(1, 2)

        if position_embeddings is not None:
            cos, sin = position_embeddings
            query = rotate(query, cos[:, None], sin[:, None])
            key = rotate(key, cos[:, None], sin[:, None])
        # Under autocast, fp32 rotary tables have promoted these two to fp32.
        query = query.to(value.dtype)
        key = key.to(value.dtype)

        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
            release_prompt(cache.layers[self.layer_idx], query.shape[2])

        backend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        options = {"scaling": self.scaling, "dropout": self.config.attention_dropout if self.training else 0.0}
        if isinstance(attention_mask, LazyMask):
            output, weights = attention_mask.attend(backend, self, query, key, value, **options)
        else:
            options = {**options, **kwargs, "sliding_window": self.sliding_window}
            output, weights = backend(self, query, key, value, attention_mask, **options)

        if self.g_proj is not None:
            output = output * self.g_proj(hidden_states).sigmoid()[..., None]  # [rows, tokens, heads, dim]
        return self.o_proj(output.flatten(2)), weights


class Float32Module(nn.Module):
    """A module whose tensors named in `float32_names` follow it between devices, but ignore `.half()` and the like."""

    float32_names: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """PyTorch implements `.to()`, `.cuda()` and `.half()` by calling this with a function for each tensor."""
        protected = [getattr(self, name) for name in self.float32_names]

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            is_protected = any(tensor is other for other in protected)
            if is_protected and converted.dtype != tensor.dtype:
                return tensor.to(converted.device)
            return converted

        return super()._apply(convert, recurse)


class Rotary(Float32Module):
    """Makes rotary tables. The angles are always in fp32: in bf16, far positions would be off by whole turns."""

    float32_names = ("inv_freq",)

    def __init__(self, spec: RotarySpec, max_positions: int) -> None:
        super().__init__()
        parameters = dict(spec.rope_parameters)
        if parameters["rope_type"] == "default":  # Transformers has no shared formula for it, and this is the same
            parameters.update(rope_type="linear", factor=1.0)
        # Transformers' formulas read their arguments from a config.
        self.rope_config = LlamaConfig(head_dim=spec.head_dim, max_position_embeddings=max_positions)
        self.rope_config.rope_parameters = parameters
        inv_freq, self.amplitude = self.frequencies()
        self.inv_freq = nn.Buffer(inv_freq, persistent=False)

    def frequencies(self) -> tuple[Tensor, float]:
        """The angle per position for each pair of dimensions, and the factor on cos and sin."""
        formula = ROPE_INIT_FUNCTIONS[self.rope_config.rope_parameters["rope_type"]]
        return formula(self.rope_config)

    def forward(self, position_ids: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """cos and sin, each [rows, tokens, rotated dimensions]."""
        angles = position_ids[..., None].float() * self.inv_freq.to(position_ids.device)
        angles = torch.cat([angles, angles], dim=-1)
        cos = (angles.cos() * self.amplitude).to(dtype)
        sin = (angles.sin() * self.amplitude).to(dtype)
        return cos, sin


@dataclass
class StackOutput(BaseModelOutputWithPast):
    """`final_stream` is the last layer's output before the final norm."""

    final_stream: Tensor | None = None


class MaskInputs(NamedTuple):
    """What a mask is built from. `is_packed` says whether a row may hold several documents."""

    inputs_embeds: Tensor
    attention_mask: Tensor | None
    position_ids: Tensor
    cache: Cache | None
    is_packed: bool


def _default_positions(inputs_embeds: Tensor, attention_mask: Tensor | None, cache: Cache | None) -> Tensor:
    """The positions of the new tokens, which go on from the cache and do not count padding."""
    num_tokens = inputs_embeds.shape[1]
    if attention_mask is not None:
        tokens_so_far = attention_mask.long().cumsum(-1)[:, -num_tokens:]
        return (tokens_so_far - 1).clamp_min(0)
    past = cache.get_seq_length() if cache else 0
    return torch.arange(num_tokens, device=inputs_embeds.device) + past


class DecoderStack(StrictPreTrainedModel):
    """Embeddings, layers and the final norm. A subclass builds the first two, and implements `build_mask`."""

    base_model_prefix = "model"
    _skip_keys_device_placement = ["cache"]
    _tp_plan = {
        "embed_tokens": "embedding_rowwise",
        **plan_for_sublayer("self_attn", inputs=["q_proj", "k_proj", "v_proj", "g_proj"], output="o_proj"),
        **plan_for_sublayer("mlp", inputs=["gate_proj", "up_proj"], output="down_proj"),
        **plan_for_sublayer("share_expert", inputs=["gate_proj", "up_proj"], output="down_proj"),
    }

    def __init__(self, config: DecoderConfig, embed_tokens: nn.Module, layers: Sequence[nn.Module]) -> None:
        super().__init__(config)
        self.embed_tokens = embed_tokens
        self.layers = nn.ModuleList(layers)
        self.norm = Gemma3RMSNorm(config.hidden_size, config.rms_norm_eps)

        specs: list[RotarySpec] = []
        self.rotary_index_of_layer: list[int | None] = []  # into `rotaries`, or None for a layer that does not rotate
        for index in range(len(layers)):
            spec = config.layer_rotary(index)
            if spec is not None and spec not in specs:
                specs.append(spec)
            self.rotary_index_of_layer.append(None if spec is None else specs.index(spec))
        self.rotaries = nn.ModuleList(Rotary(spec, config.max_position_embeddings) for spec in specs)

        self.gradient_checkpointing = False
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Gemma3RMSNorm):
            initialization.zeros_(module.weight)  # it multiplies by 1 + weight
        elif isinstance(module, Rotary):
            inv_freq, _ = module.frequencies()
            initialization.copy_(module.inv_freq, inv_freq)
        else:
            super()._init_weights(module)

    def build_mask(self, layer_type: str, inputs: MaskInputs) -> Tensor | LazyMask | None:
        """What the attention layers of one type take as their `attention_mask`."""
        raise NotImplementedError

    def layer_inputs(
        self,
        indices: Iterable[int],
        inputs_embeds: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: Cache | None,
    ) -> list[dict[str, Any]]:
        """The keyword arguments for each of the layers at `indices`: its mask, rotary tables, positions and cache."""
        if attention_mask is not None and getattr(attention_mask, "ndim", None) != 2:  # it may be a dict of masks
            raise ValueError("This model takes a 2D attention_mask, from which each type of layer builds its own.")
        rows = inputs_embeds.shape[0]
        packed = is_packed(position_ids, attention_mask, cache)
        if packed:
            attention_mask = None  # with a mask, Transformers would let the documents see each other
        if position_ids is None:
            position_ids = _default_positions(inputs_embeds, attention_mask, cache)
        position_ids = position_ids.to(inputs_embeds.device).expand(rows, -1)

        mask_inputs = MaskInputs(inputs_embeds, attention_mask, position_ids, cache, packed)
        tables = [rotary(position_ids, inputs_embeds.dtype) for rotary in self.rotaries]
        flash_arguments = document_bounds(self.config, position_ids, rows) if packed else {}

        masks = {}
        arguments = []
        for index in indices:
            layer_type = self.config.attention_type(index)
            if layer_type not in masks:
                masks[layer_type] = self.build_mask(layer_type, mask_inputs)
            rotary_index = self.rotary_index_of_layer[index]
            arguments.append(
                {
                    "attention_mask": masks[layer_type],
                    "position_embeddings": None if rotary_index is None else tables[rotary_index],
                    "position_ids": position_ids,
                    "cache": cache,
                    **flash_arguments,
                }
            )
        return arguments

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
        """Run the layers. Rows that pack several documents, marked by restarts of `position_ids`, return no cache."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        stream = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds

        if use_cache is None:
            use_cache = self.config.use_cache
        if cache is None:
            recomputes_layers = self.training and self.gradient_checkpointing
            if use_cache and not recomputes_layers and not is_packed(position_ids, attention_mask, cache=None):
                cache = DynamicCache(config=self.config)
        elif not cache.layers:
            # The caller built it without a config, so its windowed layers would keep every key for ever.
            cache.layers = DynamicCache(config=self.config).layers

        indices = range(self.config.num_hidden_layers)
        for index, arguments in enumerate(self.layer_inputs(indices, stream, attention_mask, position_ids, cache)):
            arguments.update(kwargs)
            stream = self.layers[index](stream, **arguments)
        return StackOutput(last_hidden_state=self.norm(stream), cache=cache, final_stream=stream)


class DecoderForCausalLM(CausalLM):
    """A stack of the class `stack_class`, under a linear head."""

    stack_class: type[PreTrainedModel]
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.model = self.stack_class(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()
