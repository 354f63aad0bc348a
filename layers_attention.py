"""Grouped-query attention with normed queries and keys, as RNJ-1 and Step-3.5 both have it."""

from typing import Any

from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.step3p7.modeling_step3p7 import apply_rotary_pos_emb, eager_attention_forward


def release_prompt(layer: Any, tokens: int) -> None:
    """Stock's windowed cache keeps a view of its last keys, which holds a whole long prompt in memory."""
    if (
        isinstance(layer, DynamicSlidingWindowLayer)
        and tokens > layer.sliding_window
        and not layer.record_past
        and layer.keys._base is not None
    ):
        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()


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
        attention_mask: Any,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """`hidden_states` is [rows, tokens, width]. Without `position_embeddings` nothing is rotated."""
        by_head = (*hidden_states.shape[:-1], -1, self.head_dim)
        query = self.q_norm(self.q_proj(hidden_states).view(by_head)).transpose(1, 2)  # [rows, heads, tokens, dim]
        key = self.k_norm(self.k_proj(hidden_states).view(by_head)).transpose(1, 2)
        value = self.v_proj(hidden_states).view(by_head).transpose(1, 2)
        if position_embeddings is not None:
            query, key = apply_rotary_pos_emb(query, key, *position_embeddings)
        query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, fp32 tables have widened them
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
            release_prompt(cache.layers[self.layer_idx], query.shape[2])

        backend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        options = {"scaling": self.scaling, "dropout": self.config.attention_dropout if self.training else 0.0}
        if hasattr(attention_mask, "dense"):  # a `Visibility`, perhaps from another checkpoint's copy of this code
            mixed, weights = attention_mask.attend(backend, self, query, key, value, **options)
        else:
            options |= kwargs | {"sliding_window": self.sliding_window}
            mixed, weights = backend(self, query, key, value, attention_mask, **options)
        if self.g_proj is not None:
            mixed = mixed * self.g_proj(hidden_states).sigmoid()[..., None]  # [rows, tokens, heads, dim]
        return self.o_proj(mixed.flatten(2)), weights
