"""The config of RNJ-1 and RNJ-1.5. The defaults are those of rnj-1-instruct."""

from typing import Any

from .base_config import require
from .base_decoder import DecoderConfig, rope_settings

LAYER_TYPES = ("full_attention", "chunked_attention")
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 8192,
    "beta_fast": 64.0,
    "beta_slow": 1.0,
}
# Published files carry these, and no reader acts on them. `layer_type` must never override `layer_types`.
UNREAD = ("layer_type", "hidden_act", "cache_implementation", "rope_local_base_freq", "_sliding_window_pattern")


class Rnj1Config(DecoderConfig):
    """Gemma 3's text config, with chunked layers in place of sliding ones.

    Args:
        layer_types: `full_attention` or `chunked_attention` for each layer. Without it, every
            `sliding_window_pattern`-th layer is full.
        sliding_window: The longest span of a chunked layer, which is **two** chunks.
        rope_parameters: One dict for all layers, or one for each layer type. `rope_theta` and `rope_scaling` are read
            too, and unlike in Gemma 3 they apply to every layer.
    """

    model_type = "rnj1"
    title = "RNJ-1"

    vocab_size: int = 128_256
    hidden_size: int = 4096
    intermediate_size: int = 16_384
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128
    query_pre_attn_scalar: int = 128
    rms_norm_eps: float = 1e-6
    hidden_activation: str = "gelu_pytorch_tanh"
    layer_types: Any = None
    sliding_window: int = 32_768
    rope_parameters: Any = None
    max_position_embeddings: int = 32_768
    final_logit_softcapping: float | None = 30.0
    attn_logit_softcapping: None = None
    attention_bias: bool = False
    attention_dropout: float = 0.0
    tie_word_embeddings: bool = True
    bos_token_id: int | None = 2
    eos_token_id: int | list[int] | None = 1
    pad_token_id: int | None = 0
    initializer_range: float = 0.02
    use_cache: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        pattern = kwargs.pop("sliding_window_pattern", 1)
        if self.layer_types is None:
            require(isinstance(pattern, int) and pattern > 0, f"sliding_window_pattern must be above 0, not {pattern}.")
            self.layer_types = [LAYER_TYPES[(index + 1) % pattern > 0] for index in range(self.num_hidden_layers)]
        self.layer_types = list(self.layer_types)
        self._check_layer_types(LAYER_TYPES, self.layer_types, self.num_hidden_layers)
        window = self.sliding_window
        require(isinstance(window, int) and window >= 2, f"sliding_window is two chunks, so at least 2, not {window}.")
        require(self.attn_logit_softcapping is None, "attn_logit_softcapping must be null: RNJ-1 never applies it.")
        require(self.hidden_activation == "gelu_pytorch_tanh", "hidden_activation must be 'gelu_pytorch_tanh'.")
        require(not kwargs.pop("use_bidirectional_attention", None), "use_bidirectional_attention must be false.")
        heads = self.num_attention_heads, self.num_key_value_heads
        require(heads[0] % heads[1] == 0, f"num_attention_heads must be a multiple of num_key_value_heads: {heads}.")
        kwargs.pop("attention_chunk_size", None)
        super().__post_init__(**{key: value for key, value in kwargs.items() if key not in UNREAD})

    def convert_rope_params_to_dict(self, **kwargs: Any) -> dict[str, Any]:
        """Give each layer type its own rotary settings, from any spelling."""
        unstated = self.rope_parameters is None and not {"rope_theta", "rope_scaling"} & kwargs.keys()
        scaling, theta = kwargs.pop("rope_scaling", YARN if unstated else None), kwargs.pop("rope_theta", 10_000.0)
        given = self.rope_parameters or scaling or {}
        by_type = any(isinstance(value, dict) for value in given.values())
        self.rope_parameters = {}
        for layer_type in sorted(set(self.layer_types)):
            require(not by_type or given.get(layer_type), f"rope_parameters has no settings for {layer_type}.")
            settings = rope_settings(given[layer_type] if by_type else given, theta)
            for unread in ("attn_factor", "extrapolation_factor"):
                require(settings.pop(unread, 1) == 1, f"The rotary setting {unread} must be 1.")
            self.rope_parameters[layer_type] = settings
        return kwargs

    @property
    def chunk_size(self) -> int:
        """Tokens in a chunk."""
        return self.sliding_window // 2

    @property
    def attention_chunk_size(self) -> int:
        """The window that stock caches give a chunked layer. Never saved: stock masks would misread it."""
        return 2 * self.chunk_size

    @classmethod
    def reads(cls, fields: dict[str, Any]) -> bool:
        """Published files say `gemma3_text`. RNJ-1.5 has chunked layers, and RNJ-1 has YaRN and only global ones."""
        if fields.get("model_type") != "gemma3_text":
            return super().reads(fields)
        types = set(fields.get("layer_types") or [])
        all_global = types == {"full_attention"} if types else fields.get("sliding_window_pattern") == 1
        has_yarn = "yarn" in str([fields.get("rope_scaling"), fields.get("rope_parameters")])
        named = "Rnj1ForCausalLM" in (fields.get("architectures") or [])
        return named or "chunked_attention" in types or (all_global and has_yarn)

    def layer_rotary(self, index: int) -> tuple[dict[str, Any], int]:
        """A layer's rotary settings and head size."""
        return self.rope_parameters[self.layer_types[index]], self.head_dim

    def published_fields(self) -> dict[str, Any]:
        """As Essential AI publishes it. With no chunked layer, that is a stock Gemma 3."""
        architecture = "Rnj1ForCausalLM" if "chunked_attention" in self.layer_types else "Gemma3ForCausalLM"
        rope = {"full_attention": self.layer_rotary(0)[0]} | self.rope_parameters  # stock's config needs that entry
        return self.to_diff_dict() | {
            "model_type": "gemma3_text",
            "architectures": [architecture],
            "rope_parameters": rope,
        }


Rnj1Config.register_for_auto_class()
