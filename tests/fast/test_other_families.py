"""Families that differ from Llama, with the fast paths against the stock model. No table of ours names them."""

import copy

import pytest
import tiny
import torch
import transformers as tf
from transformers.models.llama import modeling_llama as llama

from oblivion.fast import graphs, sdpa

pytest.importorskip("triton")

from oblivion.fast import install

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = 0.03 if DEVICE == "cuda" else 1e-3  # on a GPU, Triton multiplies fp32 as tf32
OPTIONS = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None, "max_new_tokens": 4}
SIZES = tiny.TOKENS | tiny.HEADS | {"hidden_size": 64, "num_hidden_layers": 2}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
FAMILIES = {
    "biases": tf.LlamaConfig(**SIZES, attention_bias=True, mlp_bias=True),
    "qwen2": tf.Qwen2Config(**SIZES),
    "granite 3": tf.GraniteConfig(**SIZES, residual_multiplier=0.3, attention_multiplier=0.1, embedding_multiplier=2.0),
    "granite 4": tf.GraniteMoeHybridConfig(
        **SIZES,
        layer_types=["full_attention"] * 2,
        num_local_experts=0,
        shared_intermediate_size=48,
        position_embedding_type="rope",
        residual_multiplier=0.3,
    ),
    # Its heads are 48 wide, which like the published 96 is no power of two.
    "phi3": tf.Phi3Config(**SIZES | {"hidden_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}),
    "olmo2": tf.Olmo2Config(**SIZES),
    "smollm3": tf.SmolLM3Config(**SIZES, no_rope_layers=[1, 0]),
    "gemma3": tf.Gemma3TextConfig(**SIZES, head_dim=16, sliding_window=5),
    "qwen3_moe": tf.Qwen3MoeConfig(**SIZES, **EXPERTS, norm_topk_prob=True),
    "olmoe": tf.OlmoeConfig(**SIZES | {"intermediate_size": 16}, num_experts=8, num_experts_per_tok=2),
}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:triton", "error:This model runs without")


def with_stock_twin(config):
    ours = tiny.fusion(copy.deepcopy(config))
    stock = tf.AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager").eval()
    stock.load_state_dict(ours.host.state_dict())
    return ours.to(DEVICE), stock.to(DEVICE)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_decodes_as_its_stock_model_does(family, rows, kernels, captures, monkeypatch):
    monkeypatch.setattr(graphs, "MIN_NEW_TOKENS", 2)
    ours, stock = with_stock_twin(FAMILIES[family])
    ids = tiny.ids(rows, 11).to(DEVICE)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    kernels.add("on")
    with monkeypatch.context() as patch:
        if DEVICE == "cuda":  # the kernel for many tokens has room only for tiles in half precision
            patch.setattr("oblivion.fast.moe.MAX_FEW_TOKENS", 100)
        got = ours.generate(**inputs, **OPTIONS)
    tiny.close(got.logits, stock.generate(**inputs, **OPTIONS).logits, TOLERANCE)
    assert "attend_step" in kernels
    assert ("layer" in kernels) == (rows == 1)
    assert ("few_token_experts" in kernels) == ("moe" in family)
    assert ("choose_by_softmax" in kernels) == ("moe" in family and rows == 1)


@pytest.mark.parametrize("family", ["granite 4", "phi3", "olmo2", "smollm3"])
def test_a_family_learns_as_its_stock_model_does_on_a_long_padded_batch(family, kernels, monkeypatch):
    ours, stock = with_stock_twin(FAMILIES[family])
    ids = tiny.ids(2, 140).to(DEVICE)
    mask = torch.ones_like(ids)
    mask[1, :9] = 0
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask.cumsum(1) < 2, -100)}
    monkeypatch.setattr(sdpa, "kernels_apply", lambda *_: True)
    kernels.add("on")
    tiny.close(tiny.gradients(ours.host, **inputs), tiny.gradients(stock, **inputs), TOLERANCE)
    assert kernels >= {"glu", "rotate"}


def replaced(model):
    return {path.name for path in model.fast_paths()}


@pytest.mark.parametrize(
    ("config", "left_out"),
    [
        (tf.OlmoConfig(**SIZES, clip_qkv=30.0), "FastAttention"),
        (tf.Starcoder2Config(**SIZES, residual_dropout=0.1), "FastAttention"),  # which acts only in training
        (tf.DogeConfig(**SIZES), "FastSDPA"),  # its attention reads the mask
        (tf.Llama4TextConfig(**SIZES, intermediate_size_mlp=48, num_local_experts=2, head_dim=16), "FastSDPA"),
        (tf.Qwen3MoeConfig(**SIZES, **EXPERTS, hidden_act="gelu"), "FastExperts"),
        (tf.Qwen2MoeConfig(**SIZES, **EXPERTS, shared_expert_intermediate_size=16), "FastMoE"),
    ],
    ids=lambda value: getattr(value, "model_type", value),
)
def test_what_computes_something_else_is_left_out(config, left_out):
    assert left_out in replaced(tiny.fusion(copy.deepcopy(FAMILIES["qwen3_moe"])))
    assert left_out not in replaced(tiny.fusion(config))


class ScaledLayer(llama.LlamaDecoderLayer):
    """Its scale is 1 until a checkpoint is loaded."""

    def __init__(self, config, index):
        super().__init__(config, index)
        self.scale = torch.nn.Buffer(torch.ones(()))

    def forward(self, hidden_states, **kwargs):
        return super().forward(hidden_states, **kwargs) * self.scale


def test_a_layer_with_a_tensor_of_its_own_is_left_out():
    config = tiny.llama()
    config._attn_implementation_internal = sdpa.SDPA_BACKEND
    held = torch.nn.Sequential(ScaledLayer(config, 0))
    install.replace_modules(held)
    assert "tensors of its own" in held[0].why_not_replaced


@pytest.mark.parametrize(
    "config",
    [
        # Its window would count back from the last of the slots, and not from the last token.
        tf.GPTNeoConfig(**tiny.TOKENS, hidden_size=32, num_layers=2, attention_types=[[["local"], 2]], window_size=4),
        tf.Mamba2Config(**SIZES, num_heads=8, head_dim=16, n_groups=1, chunk_size=8),  # it has no keys at all
    ],
    ids=lambda config: config.model_type,
)
def test_a_family_without_the_usual_attention_decodes_eagerly(config, captures):
    ours, stock = with_stock_twin(config)
    options = OPTIONS | {"input_ids": tiny.ids(1, 9).to(DEVICE), "max_new_tokens": 9}
    tiny.close(ours.generate(**options).logits, stock.generate(**options).logits, TOLERANCE)
    assert not captures
