"""What the plugin cannot compute as Transformers does, it refuses."""

import pytest
import tiny
import transformers as tf
from engine import running, saved
from safetensors.torch import load_file, save_file

from oblivion.vllm_plugin.config import host_config_for_vllm

NEOX = tf.GPTNeoXConfig(**tiny.TOKENS, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8)
SLIDING = tf.Qwen3Config(**tiny.TOKENS | tiny.HEADS, hidden_size=16, use_sliding_window=True, max_window_layers=1)
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


def refused(folder, message, **options):
    with pytest.raises(ValueError, match=message), running(folder, **options):
        pass


@pytest.mark.parametrize(
    ("host", "seam", "message"),
    [
        (NEOX, tiny.seam("a", tiny.llama(), 0, 1, 0), "its host is of the family 'gpt_neox'.*llama"),
        (tiny.llama(rope_parameters=DYNAMIC), tiny.seam("a", tiny.llama(), 0, 1, 0), "its host has dynamic rotary"),
        (tiny.llama(), tiny.seam("a", SLIDING, 0, 1, 0), "a qwen3 with sliding layers"),
        (tiny.llama(), tiny.seam("a", NEOX, 0, 1, 0), "the donor of seam 'a' is of the family 'gpt_neox'"),
        (tiny.llama(), tiny.seam("a", tiny.llama(max_position_embeddings=40), 0, 1, 0), "--max-model-len 40"),
        (
            tiny.llama(),
            {"name": "a", "donor_config": tiny.llama(), "control": "no-donor"},
            "whole donor with no layers",
        ),
    ],
)
def test_fusions(host, seam, message, tmp_path):
    refused(saved(tiny.fusion(host, seam), tmp_path), message)


def test_a_donor_that_reads_text_before_any_config_is_built():
    seams = [{"name": "closed", "reads": "text", "gate": 0.0}, {"name": "open", "reads": "text"}]
    with pytest.raises(ValueError, match=r"seam 'open' reads the text.*`oblivion serve`.*`reads: tokens`"):
        host_config_for_vllm({"model_type": "oblivion", "seams": seams})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ({"enable_lora": True}, "LoRA"),
        ({"enable_prompt_embeds": True}, "prompt embeddings"),
        ({"compilation_config": {"mode": 3}}, "torch.compile"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative decoding"),
    ],
)
def test_settings(options, message, tmp_path):
    refused(saved(tiny.attention_only(), tmp_path), f"cannot run a fusion with {message}", **options)


@pytest.mark.parametrize(
    "name",
    [
        "host.transformer.h.1.mlp.c_fc.weight",
        "seams.voter.block.layers.2.mlp.down_proj.weight",
        "seams.voter.vote.head.weight",
        "seams.voter.vote.host_groups",
    ],
)
def test_a_missing_tensor(name, tmp_path):
    file = (
        saved(tiny.fusion(tiny.gpt2(), {"name": "voter", "donor_config": tiny.llama()}), tmp_path) / "model.safetensors"
    )
    save_file({key: x for key, x in load_file(file).items() if key != name}, file)
    refused(tmp_path, "lacks tensors.*" + ".".join(name.split(".")[-2:]))
