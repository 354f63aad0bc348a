"""Running in 8 bits. These need torchao, so `make test-torchao` runs them apart from the rest."""

import json
import sys

import omni
import pytest
import tiny
import torch
import transformers as tf
from processes import blocks, run
from servers import chat, serving

import oblivion
from oblivion import InputError
from oblivion.checkpoints.loading import load_model
from oblivion.checkpoints.source import Source

SPARED = ("stitch", "weigh", "head", "gate", "router", "embed_tokens")


def quantized(folder):
    return load_model(Source(folder, quantize="8bit"))


def packed_weights(model):
    return {name: weight for name, weight in model.named_parameters() if hasattr(weight, "qdata")}


@torch.no_grad()
def rounded_like(small, folder):
    """The model with its usual layers and backends, holding the numbers for which the 8-bit weights stand."""
    model = load_model(Source(folder))
    for name, packed in packed_weights(small).items():
        assert packed.qdata.dtype == torch.int8
        weight = model.get_parameter(name)
        rounded = packed.qdata * packed.scale
        half_step = weight.abs().amax(-1, keepdim=True) / 254
        assert ((rounded - weight).abs() <= half_step).all()
        weight.copy_(rounded)
    return model


@pytest.mark.parametrize("name", tiny.MODELS)
@torch.no_grad()
def test_a_model_computes_what_its_rounded_weights_do_and_again_once_saved(name, saved, tmp_path):
    small = quantized(saved(name))
    rounded = rounded_like(small, saved(name))

    packed = packed_weights(small).keys()
    of_layers = {key for key in small.state_dict() if key.endswith(("q_proj.weight", "gate_up_proj", "down_proj"))}
    assert of_layers and of_layers <= packed
    assert not [key for key in packed if key.removesuffix(".weight").endswith((*SPARED, "bias"))]

    inputs = {"input_ids": tiny.ids(2, 11)}
    if "audio" in small.input_modalities:
        chats = omni.mixed_chats(reply=None)
        inputs = omni.processor_for(small).apply_chat_template(chats, padding=True, **omni.PROMPT)
    logits = small(**inputs).logits
    tiny.close(logits, rounded(**inputs).logits)

    small.save_pretrained(tmp_path)
    assert load_model(Source(tmp_path))(**inputs).logits.equal(logits)
    with pytest.raises(InputError, match="is quantised already"):
        Source(tmp_path, quantize="8bit")


@torch.no_grad()
def test_a_stock_mixture_of_experts_is_quantised_and_opens_again(parents, tmp_path):
    small = quantized(parents / "mixtral")
    assert "model.layers.0.mlp.experts.down_proj" in packed_weights(small)
    want = rounded_like(small, parents / "mixtral")(tiny.ids(2, 11)).logits
    tiny.close(small(tiny.ids(2, 11)).logits, want)
    small.save_pretrained(tmp_path, save_original_format=False)
    tiny.close(load_model(Source(tmp_path))(tiny.ids(2, 11)).logits, want)


def test_transposed_experts_are_left_with_a_warning(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_local_experts": 4, "num_hidden_layers": 2}
    config = tf.GptOssConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, head_dim=8, vocab_size=tiny.VOCAB)
    tiny.stock(config).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="stay unquantised"):
        small = quantized(tmp_path)
    tiny.close(small(tiny.ids(2, 11)).logits, rounded_like(small, tmp_path)(tiny.ids(2, 11)).logits)


def test_a_model_with_nothing_to_quantise_is_refused(parents):
    with pytest.raises(InputError, match="no linear layers"):
        quantized(parents / "gpt2")


@pytest.fixture(scope="module")
def vote(parents, tmp_path_factory):
    """Its donor reads text, and its host has experts."""
    recipe = {"host": str(parents / "mixtral"), "seams": [{"name": "llama", "donor": str(parents / "llama")}]}
    return oblivion.fuse(recipe, tmp_path_factory.mktemp("vote") / "model")


def test_the_commands_answer_as_the_rounded_model_does(vote, command):
    rounded = rounded_like(quantized(vote), vote)
    want = oblivion.generate(rounded, "the thin thing", max_new_tokens=40)
    assert want != oblivion.generate(vote, "the thin thing", max_new_tokens=40)
    options = ["--quantize", "8bit", "--max-new-tokens", 40]
    assert command("generate", vote, "the thin thing", *options) == f"{want}\n"
    assert want in command("chat", vote, *options, typed="the thin thing\n")


def test_the_server_answers_as_the_rounded_model_does(saved):
    small = quantized(saved("step3p5"))
    texts = []
    for model in (small, rounded_like(small, saved("step3p5"))):
        with serving(model) as served:
            texts.append(chat(served, temperature=0).choices[0].message.content)
    assert texts[0] and texts[0] == texts[1]


def test_eval_quantises_the_parents_too_and_keeps_their_results_apart(vote, parents, tmp_path, command):
    corpus = tmp_path / "short.txt"  # one row, so that a parent alone reads it as it does in the comparison
    corpus.write_text("a thin thing in the tin")

    def losses(*options):
        result = json.loads(command("eval", vote, "--data", corpus, "--json", *options))
        return {model["role"]: model["bits_per_byte"] for model in result["models"]}

    whole = losses()
    small = losses("--quantize", "8bit")
    for role, folder in (("host", parents / "mixtral"), ("donor", parents / "llama"), ("fusion", vote)):
        want = oblivion.eval(rounded_like(quantized(folder), folder), corpus)["bits_per_byte"]
        assert small[role] == pytest.approx(want, abs=1e-5)
        assert small[role] != pytest.approx(whole[role], abs=1e-5)


def test_a_space_asks_for_torchao(vote, tmp_path):
    space = oblivion.app(vote, space=tmp_path / "space", with_weights=True, quantize="8bit")
    assert "torchao" in (space / "requirements.txt").read_text().split()
    assert "quantize='8bit'" in (space / "app.py").read_text()


def test_the_manuals_example_saves_a_folder_that_runs_without_the_package(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fused").symlink_to(saved("own_parents"))
    [example] = blocks("quantizing.md", "python")
    exec(example, {})
    script = (
        "import sys, torch, transformers; sys.modules['oblivion'] = None;"
        "model = transformers.AutoModelForCausalLM.from_pretrained('small', trust_remote_code=True);"
        "torch.save(model(torch.arange(20, 30)[None]).logits, 'logits.pt')"
    )
    run(sys.executable, "-c", script)
    want = quantized(saved("own_parents"))(torch.arange(20, 30)[None]).logits
    tiny.close(torch.load("logits.pt", weights_only=True), want)


KERNEL_SIZES = tiny.TOKENS | tiny.HEADS | {"hidden_size": 64, "num_hidden_layers": 1}
KERNEL_MODELS = {
    "biases": lambda: tiny.fusion(tf.LlamaConfig(**KERNEL_SIZES, attention_bias=True, mlp_bias=True)),
    "fused projections": lambda: tiny.fusion(tf.Phi3Config(**KERNEL_SIZES)),
    "stock experts": lambda: tiny.fusion(
        tf.Qwen3MoeConfig(**KERNEL_SIZES, num_experts=8, moe_intermediate_size=16, num_experts_per_tok=2)
    ),
    "our experts": tiny.step3p5,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning:triton", "error:This model runs without")
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("name", KERNEL_MODELS)
def test_our_kernels_decode_in_graphs_what_torchao_does(name, rows, kernels, captures, monkeypatch, tmp_path):
    monkeypatch.setattr("oblivion.fast.graphs.MIN_NEW_TOKENS", 2)
    KERNEL_MODELS[name]().save_pretrained(tmp_path)
    model = quantized(tmp_path)
    ids = tiny.ids(rows, 4).to(model.device)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    want = model.generate(ids, attention_mask=torch.ones_like(ids), disable_compile=True, **options)

    kernels.add("on")
    monkeypatch.setattr("oblivion.fast.experts.triton_applies", lambda tensor: tensor.ndim == 2)
    got = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    tiny.close(got.logits, want.logits, 0.03 if ids.is_cuda else 1e-3)
    assert captures and "int8_linear" in kernels
    assert ("few_token_experts" in kernels) == ("experts" in name)
    assert rows > 1 or kernels & {"project_gated", "choose_by_softmax"}
