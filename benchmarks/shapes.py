"""Configs at the published sizes."""

from transformers import AutoConfig, LlamaConfig, Qwen3Config

from oblivion import Rnj1Config, Step3p5Config


def rnj1_5():
    """RNJ-1.5 as its authors describe it: 24 chunked layers and 8 global ones. Which are global is a guess."""
    types = ["chunked_attention"] * 12 + ["full_attention"] * 8 + ["chunked_attention"] * 12
    return Rnj1Config(layer_types=types, sliding_window=8192, max_position_embeddings=163_840)


def step3p5(layers, dense=3, drafts=0):
    """The first layers of Step-3.5-Flash, with both clamps on throughout."""
    full = [index % 4 == 0 for index in range(layers)]
    return Step3p5Config(
        num_hidden_layers=layers,
        num_nextn_predict_layers=drafts,
        layer_types=["full_attention" if flag else "sliding_attention" for flag in full],
        attention_other_setting={"attention_type": "sliding_attention", "num_attention_heads": 96},
        rope_theta=[5e6 if flag else 1e4 for flag in full],
        partial_rotary_factors=[0.5 if flag else 1.0 for flag in full],
        moe_layers_enum=list(range(dense, layers)),
        swiglu_limits=[7] * layers,
        swiglu_limits_shared=[16] * layers,
    )


def qwen3(size="4B"):
    width, inner, layers, heads = {"4B": (2560, 9728, 36, 32), "0.6B": (1024, 3072, 28, 16)}[size]
    sizes = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
    return Qwen3Config(
        **sizes, num_key_value_heads=8, head_dim=128, tie_word_embeddings=True, max_position_embeddings=40_960
    )


def llama3_3b():
    sizes = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "num_attention_heads": 24}
    return LlamaConfig(
        **sizes, vocab_size=128_256, num_key_value_heads=8, tie_word_embeddings=True, max_position_embeddings=131_072
    )


# What each family needs, beside the sizes that all share.
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "smollm3": {},
    "granite": {"residual_multiplier": 0.22, "embedding_multiplier": 12.0, "logits_scaling": 8.0},
    "granitemoehybrid": {
        "layer_types": ["full_attention"] * 24,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 9728,
        "position_embedding_type": "rope",
        "residual_multiplier": 0.22,
    },
    "phi3": {},
    "olmo2": {},
    "gemma3_text": {"head_dim": 128},
    "qwen3_moe": {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768, "norm_topk_prob": True},
}


def family(name):
    """Not a published size, but the same one for all families."""
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 24, "vocab_size": 100_352}
    heads = {"num_attention_heads": 20, "num_key_value_heads": 4}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": True}
    return AutoConfig.for_model(name, **sizes, **heads, **tokens, **FAMILIES[name])
