"""Every family that the plugin lists, in every role."""

import pytest
import tiny
import transformers as tf
from engine import agree, ask, every_seam_counts, running, saved

from oblivion.vllm_plugin.families import TEXT_FAMILIES, WITHOUT_TOWERS

SIZES = tiny.TOKENS | tiny.HEADS | {"hidden_size": 32, "num_hidden_layers": 4, "head_dim": 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MIXED = {"sliding_window": tiny.WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def qwen(config_class=tf.Qwen3_5Config, **changes):
    """Shallow, and with wider heads than `tiny.qwen`, in which rounding alone can grow to 1e-3."""
    fields = tiny.qwen().to_dict()
    text = fields["text_config"] | {"hidden_size": 32, "linear_key_head_dim": 32, "num_hidden_layers": 4} | changes
    del fields["model_type"], fields["vision_config"]["model_type"], text["model_type"], text["layer_types"]
    return config_class(**fields | {"text_config": text})


def qwen_moe():
    return qwen(tf.Qwen3_5MoeConfig, **EXPERTS, shared_expert_intermediate_size=32)


CONFIGS = {
    "gemma2": lambda: tf.Gemma2Config(**SIZES, **MIXED, attn_logit_softcapping=2.0, query_pre_attn_scalar=9),
    "gemma3_text": lambda: tf.Gemma3TextConfig(**SIZES, **MIXED, query_pre_attn_scalar=9),
    "gemma4_text": tiny.gemma,
    "gpt2": tiny.gpt2,
    "granite": lambda: tf.GraniteConfig(**SIZES, embedding_multiplier=3.0, residual_multiplier=0.7, logits_scaling=0.6),
    "llama": tiny.llama,
    "mistral": lambda: tf.MistralConfig(**SIZES, sliding_window=tiny.WINDOW),
    "mixtral": tiny.mixtral,
    "muse_glimmer_text": lambda: tiny.glimmer().text_config,
    "qwen3": lambda: tf.Qwen3Config(**SIZES),
    "qwen3_moe": lambda: tf.Qwen3MoeConfig(**SIZES, **EXPERTS),
    "qwen3_5_text": lambda: qwen().text_config,
    "qwen3_5_moe_text": lambda: qwen_moe().text_config,
}
WITH_TOWERS = {
    "gemma3": lambda: tf.Gemma3Config(text_config=CONFIGS["gemma3_text"](), vision_config=VISION, image_token_index=4),
    "gemma4": lambda: tf.Gemma4Config(
        text_config=tiny.gemma(hidden_size_per_layer_input=8, vocab_size_per_layer_input=288, num_kv_shared_layers=3),
        vision_config=VISION,
        image_token_id=4,
    ),
    "qwen3_5": qwen,
    "qwen3_5_moe": qwen_moe,
}


def compare(model, folder, prompts=()):
    with running(saved(model, folder)) as llm:
        replies = ask(llm) + (ask(llm, prompts) if prompts else [])
    agree(model, replies)
    every_seam_counts(model, replies)


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_a_family_as_host_as_a_cut_and_as_a_whole_donor(family, tmp_path):
    """Beside a Llama, which must take on nothing of the family's, such as its window."""
    config = CONFIGS[family]()
    host = tiny.glimmer() if family == "muse_glimmer_text" else config
    whole = {"name": "whole", "donor_config": config, "after_layer": 0, "votes": True}
    whole["head"] = {"tied": config.tie_word_embeddings, "scale": 1.3}
    last = config.num_hidden_layers - 1
    cuts = tiny.seam("cut", config, 1, 2, last), tiny.seam("llama", tiny.llama(), 1, 1, -1)
    model = tiny.fusion(host, whole, *cuts)
    if host is not config:
        tiny.glimmer_processor().save_pretrained(tmp_path)
    compare(model, tmp_path)


@pytest.mark.parametrize("family", WITHOUT_TOWERS)
def test_a_host_without_its_towers(family, tmp_path):
    seams = tiny.seam("cut", tiny.llama(), 1, 2, 1), {"name": "voter", "donor_config": tiny.llama()}
    compare(tiny.fusion(WITH_TOWERS[family](), *seams), tmp_path, [[20, 30, 4, 40]])


def test_a_recurrent_donor_in_a_host_whose_layers_are_all_alike(tmp_path):
    compare(tiny.fusion(CONFIGS["qwen3"](), tiny.seam("qwen", tiny.qwen(), 0, 1, 1)), tmp_path)
