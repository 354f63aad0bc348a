"""RNJ-1 and RNJ-1.5 (Essential AI): the Gemma 3 text block, with YaRN throughout and chunked attention."""

from typing import Any

from torch import Tensor, nn
from transformers import initialization
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.gemma3.modeling_gemma3 import Gemma3MLP, Gemma3RMSNorm, Gemma3TextScaledWordEmbedding

from .base_decoder import Attention, DecoderForCausalLM, DecoderStack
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
        """`kwargs` are the attention's."""
        x = hidden_states
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), **kwargs)[0])
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Rnj1Model(DecoderStack):
    """RNJ-1 without its head."""

    config: Rnj1Config
    _no_split_modules = ["Rnj1DecoderLayer"]
    _can_record_outputs = {"hidden_states": Rnj1DecoderLayer, "attentions": Attention}
    fast_parts = {"mask_class": "FastChunkedMask"}
    mask_class = LazyMask

    def __init__(self, config: Rnj1Config) -> None:
        # No padding index: the published pad id is an ordinary token, whose embedding must learn.
        embeddings = Gemma3TextScaledWordEmbedding(config.vocab_size, config.hidden_size, None, config.hidden_size**0.5)
        super().__init__(config, embeddings, [Rnj1DecoderLayer(config, n) for n in range(config.num_hidden_layers)])

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Gemma3TextScaledWordEmbedding):
            initialization.constant_(module.embed_scale, module.scalar_embed_scale)

    def build_mask(self, layer_type: str, packed: bool, **inputs: Any) -> LazyMask:
        """Global layers get a `LazyMask` too, so that padding and packing cost them no mask either."""
        chunk = self.config.chunk_size if layer_type == "chunked_attention" else None
        past = 0 if inputs["cache"] is None else inputs["cache"].get_seq_length()
        return self.mask_class(chunk, inputs["position_ids"], inputs["attention_mask"], past, packed)


class Rnj1ForCausalLM(DecoderForCausalLM):
    """RNJ-1, with tied embeddings and soft-capped logits."""

    config: Rnj1Config
    stack_class = Rnj1Model


Rnj1ForCausalLM.register_for_auto_class("AutoModelForCausalLM")
