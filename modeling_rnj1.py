"""RNJ-1 and RNJ-1.5 (Essential AI): Gemma 3's text layers, with YaRN in every layer, and chunked attention.

In a chunked layer, a token sees its own chunk up to itself, and the whole chunk before that. RNJ-1.5 mixes such layers
with global ones, and RNJ-1 has only global ones. The attention and the loop over layers are in `base_decoder`.
"""

from typing import Any

from torch import Tensor, nn
from transformers import initialization
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.gemma3.modeling_gemma3 import Gemma3MLP, Gemma3RMSNorm, Gemma3TextScaledWordEmbedding

from .base_decoder import Attention, DecoderForCausalLM, DecoderStack, MaskInputs
from .base_masks import LazyMask
from .configuration_rnj1 import Rnj1Config


class Rnj1DecoderLayer(GradientCheckpointingLayer):
    """Attention and an MLP, each with a norm before and after it."""

    def __init__(self, config: Rnj1Config, layer_idx: int) -> None:
        super().__init__()
        self.self_attn = Attention(
            config,
            layer_idx,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            scaling=config.query_pre_attn_scalar**-0.5,
            bias=config.attention_bias,
        )
        self.mlp = Gemma3MLP(config)
        self.input_layernorm = Gemma3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = Gemma3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.pre_feedforward_layernorm = Gemma3RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_feedforward_layernorm = Gemma3RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        """`kwargs` go to the attention."""
        hidden_states = hidden_states + self._attend(hidden_states, **kwargs)
        return hidden_states + self._feed_forward(hidden_states)

    def _attend(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        output, _ = self.self_attn(self.input_layernorm(hidden_states), **kwargs)
        return self.post_attention_layernorm(output)

    def _feed_forward(self, hidden_states: Tensor) -> Tensor:
        output = self.mlp(self.pre_feedforward_layernorm(hidden_states))
        return self.post_feedforward_layernorm(output)


class Rnj1Model(DecoderStack):
    """RNJ-1 without its head."""

    config: Rnj1Config
    _no_split_modules = ["Rnj1DecoderLayer"]
    _can_record_outputs = {"hidden_states": Rnj1DecoderLayer, "attentions": Attention}

    mask_class = LazyMask
    fast_parts = {"mask_class": "FastChunkedMask"}  # installing the fast paths replaces that attribute with this part

    def __init__(self, config: Rnj1Config) -> None:
        # No padding index: the published pad id is an ordinary token, whose embedding must learn.
        embeddings = Gemma3TextScaledWordEmbedding(
            config.vocab_size, config.hidden_size, padding_idx=None, embed_scale=config.hidden_size**0.5
        )
        layers = [Rnj1DecoderLayer(config, index) for index in range(config.num_hidden_layers)]
        super().__init__(config, embeddings, layers)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Gemma3TextScaledWordEmbedding):
            initialization.constant_(module.embed_scale, module.scalar_embed_scale)

    def build_mask(self, layer_type: str, inputs: MaskInputs) -> LazyMask:
        """Global layers get a `LazyMask` too, so that a long padded or packed batch needs no dense mask at all."""
        chunk = self.config.chunk_size if layer_type == "chunked_attention" else None
        past = 0 if inputs.cache is None else inputs.cache.get_seq_length()
        return self.mask_class(chunk, inputs.position_ids, inputs.attention_mask, past, inputs.is_packed)


class Rnj1ForCausalLM(DecoderForCausalLM):
    """RNJ-1, with tied embeddings and soft-capped logits."""

    config: Rnj1Config
    stack_class = Rnj1Model


Rnj1ForCausalLM.register_for_auto_class("AutoModelForCausalLM")
