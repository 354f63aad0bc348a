"""The config of RNJ-1 and RNJ-1.5 (Essential AI). The defaults are those of rnj-1-instruct.

The published config.json files call these models `gemma3_text`, in spellings from several versions of Transformers.
This class reads all of them, and refuses settings that the model does not implement.
"""

from typing import Any

from .base_config import require
from .base_decoder import DEFAULT_ROPE_THETA, DecoderConfig, RotarySpec, normalize_rope_parameters

FULL = "full_attention"
CHUNKED = "chunked_attention"
DEFAULT_YARN: dict[str, Any] = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 8192,
    "beta_fast": 64.0,
    "beta_slow": 1.0,
}
IGNORED_FIELDS = (
    # Published files carry these, but neither Transformers nor vLLM acts on them.
    "layer_type",  # must never override `layer_types`
    "hidden_act",
    "cache_implementation",
    "rope_local_base_freq",
    "_sliding_window_pattern",
    # This one follows from `sliding_window`.
    "attention_chunk_size",
)


class Rnj1Config(DecoderConfig):
    """Gemma 3's text config, with chunked layers in place of sliding ones.

    In a chunked layer, a token sees its own chunk up to itself, and the whole chunk before that.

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
            self.layer_types = self._layer_types_from_pattern(pattern)
        self.layer_types = list(self.layer_types)
        self._check_layer_types((FULL, CHUNKED), self.layer_types, self.num_hidden_layers)
        self._check_settings()

        is_bidirectional = kwargs.pop("use_bidirectional_attention", False)
        require(not is_bidirectional, "use_bidirectional_attention must be false.")
        for name in IGNORED_FIELDS:
            kwargs.pop(name, None)
        super().__post_init__(**kwargs)

    def _layer_types_from_pattern(self, pattern: int) -> list[str]:
        require(isinstance(pattern, int) and pattern > 0, f"sliding_window_pattern must be above 0, not {pattern}.")
        return [FULL if (index + 1) % pattern == 0 else CHUNKED for index in range(self.num_hidden_layers)]

    def _check_settings(self) -> None:
        window = self.sliding_window
        require(isinstance(window, int) and window >= 2, f"sliding_window is two chunks, so at least 2, not {window}.")
        require(self.attn_logit_softcapping is None, "attn_logit_softcapping must be null: RNJ-1 never applies it.")
        require(self.hidden_activation == "gelu_pytorch_tanh", "hidden_activation must be 'gelu_pytorch_tanh'.")
        require(
            self.num_attention_heads % self.num_key_value_heads == 0,
            f"num_attention_heads, {self.num_attention_heads}, must be a multiple of num_key_value_heads, "
            f"{self.num_key_value_heads}.",
        )

    def convert_rope_params_to_dict(self, **kwargs: Any) -> dict[str, Any]:
        """Give each layer type its own entry in `rope_parameters`, from any spelling.

        Transformers calls this while it builds the config, and goes on with the `kwargs` that are returned.
        """
        is_stated = self.rope_parameters is not None or "rope_theta" in kwargs or "rope_scaling" in kwargs
        theta = kwargs.pop("rope_theta", DEFAULT_ROPE_THETA)
        scaling = kwargs.pop("rope_scaling", None) if is_stated else DEFAULT_YARN
        given = self.rope_parameters or scaling or {}
        is_by_layer_type = any(isinstance(value, dict) for value in given.values())

        self.rope_parameters = {}
        for layer_type in sorted(set(self.layer_types)):
            if is_by_layer_type:
                require(given.get(layer_type), f"rope_parameters has no settings for {layer_type}.")
                parameters = normalize_rope_parameters(given[layer_type], theta)
            else:
                parameters = normalize_rope_parameters(given, theta)
            for name in ("attn_factor", "extrapolation_factor"):  # published as 1, and not in Transformers' formula
                factor = parameters.pop(name, 1)
                require(factor == 1, f"The rotary setting {name} must be 1.")
            self.rope_parameters[layer_type] = parameters
        return kwargs

    @property
    def chunk_size(self) -> int:
        """The number of tokens in a chunk."""
        return self.sliding_window // 2

    @property
    def attention_chunk_size(self) -> int:
        """The window that Transformers' caches keep for a chunked layer.

        It is never saved, because Transformers' masks would take it for the size of one chunk.
        """
        return 2 * self.chunk_size

    @classmethod
    def reads(cls, fields: dict[str, Any]) -> bool:
        """Whether a config.json describes RNJ-1. The published ones say `gemma3_text`, as Gemma 3's own do.

        RNJ-1.5 is told from Gemma 3 by its chunked layers, and RNJ-1 by having YaRN and only global layers.
        """
        if fields.get("model_type") != "gemma3_text":
            return super().reads(fields)
        architectures = fields.get("architectures") or []
        layer_types = set(fields.get("layer_types") or [])
        if "Rnj1ForCausalLM" in architectures or CHUNKED in layer_types:
            return True
        is_all_global = layer_types == {FULL} if layer_types else fields.get("sliding_window_pattern") == 1
        # The settings may be flat or nested by layer type, so their text is searched.
        has_yarn = "yarn" in str(fields.get("rope_scaling")) or "yarn" in str(fields.get("rope_parameters"))
        return is_all_global and has_yarn

    def layer_rotary(self, index: int) -> RotarySpec:
        """A layer's rotary settings."""
        return RotarySpec(self.rope_parameters[self.layer_types[index]], self.head_dim)

    def optional_parts(self) -> list[str]:
        """Also the kernels of chunked attention."""
        return [*super().optional_parts(), "FastChunkedMask"]

    def published_fields(self) -> dict[str, Any]:
        """The config as Essential AI publishes it. With no chunked layer, Transformers' Gemma 3 can run the model."""
        rope_parameters = dict(self.rope_parameters)
        rope_parameters.setdefault(FULL, self.layer_rotary(0).rope_parameters)  # Gemma 3's config needs this entry

        fields = self.to_diff_dict()
        fields["model_type"] = "gemma3_text"
        fields["architectures"] = ["Rnj1ForCausalLM" if CHUNKED in self.layer_types else "Gemma3ForCausalLM"]
        fields["rope_parameters"] = rope_parameters
        return fields


Rnj1Config.register_for_auto_class()
