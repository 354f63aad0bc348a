"""Twins, bands and replay against the plain paths. Without a GPU, kernels are interpreted and graphs are re-run."""

import copy
import pickle

import pytest
import tiny
import torch
import transformers as tf

from oblivion import generation_replay, layers_bands

layers_twins = pytest.importorskip("oblivion.layers_twins", exc_type=ImportError)
kernels_decode = pytest.importorskip("oblivion.kernels_decode")

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
TOLERANCE = 0.03 if GPU else 1e-3  # on a GPU, Triton multiplies fp32 as tf32
PROMPT = 70 if GPU else 20  # the interpreter takes its time over each token
OPTIONS = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:triton", "error:This model decodes")


@pytest.fixture
def captures(monkeypatch):
    seen, capture = [], generation_replay.capture if GPU else lambda step, device: step
    monkeypatch.setattr(generation_replay, "capture", lambda *args: seen.append(1) or capture(*args))
    monkeypatch.setattr(generation_replay, "on_one_gpu", lambda model: True)
    return seen


def padded(rows, tokens):
    mask = torch.arange(tokens) >= 2 * torch.arange(rows)[:, None]
    return {"input_ids": tiny.ids(rows, tokens).to(DEVICE), "attention_mask": mask.long().to(DEVICE)}


def test_replay_gives_the_same_logits_and_leaves_an_ordinary_cache(model, captures, monkeypatch):
    monkeypatch.setattr(generation_replay, "ROOM", 6)
    if GPU:
        model.set_experts_implementation("batched_mm")  # in fp32 the others wait for the host
    outputs = [
        model.to(DEVICE).generate(**padded(2, 7), max_new_tokens=15, disable_compile=x, **OPTIONS)
        for x in (False, True)
    ]
    assert len(captures) == 2
    tiny.close(*(output.logits for output in outputs), 1e-3)
    mask = torch.nn.functional.pad(padded(2, 7)["attention_mask"], (0, 17), value=1)
    tiny.close(*(model(padded(2, 3)["input_ids"], mask, cache=output.cache).logits for output in outputs), 1e-3)


def test_replay_stops_where_plain_decoding_does(captures):
    model, inputs = tiny.attention_only().to(DEVICE), padded(1, 7)
    options = OPTIONS | {"max_new_tokens": 30, "eos_token_id": model.generate(**inputs, max_new_tokens=5)[0, -1].item()}
    got, want = (model.generate(**inputs, **options, disable_compile=x) for x in (False, True))
    assert torch.equal(got.sequences, want.sequences)
    tiny.close([layer.keys for layer in got.cache.layers], [layer.keys for layer in want.cache.layers], 1e-3)


def test_a_users_hook_still_sees_every_step(captures):
    model, calls = tiny.rnj1().to(DEVICE), []
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    model.generate(**padded(1, 4), max_new_tokens=10, **OPTIONS)
    assert (len(calls), captures) == (10, [])


def families():
    """One layer of each family that has a twin for its attention."""
    sizes = tiny.TOKENS | tiny.HEADS | {"hidden_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    configs = [tf.MistralConfig(**sizes, sliding_window=3), tf.Qwen2Config(**sizes), tf.Qwen3Config(**sizes)]
    configs += [tf.Gemma3TextConfig(**sizes, sliding_window=3), tf.LlamaConfig(**sizes)]
    return tiny.fusion(configs[-1], *(tiny.seam(x.model_type, x, 0, 0, 0) for x in configs[:-1]))


def flagship():
    host = tiny.glimmer()
    host.text_config.head_dim, qwen = 16, tiny.qwen()
    qwen.text_config.linear_key_head_dim, qwen.text_config.linear_value_head_dim = 16, 32
    return tiny.fusion(host, tiny.seam("qwen", qwen, 2, 3, 1), tiny.seam("gemma", tiny.gemma(head_dim=16), 1, 2, 2))


@pytest.fixture
def twins(monkeypatch):
    """The names of the kernels that ran. They run in fp32 too."""
    ran = set()
    for tile in (kernels_decode.PRODUCT, kernels_decode.GATED):
        monkeypatch.setitem(tile, "ROWS", 8)  # fewer programs to interpret
    monkeypatch.setattr(layers_twins, "on_hopper", lambda x: "on" in ran)
    for name in ("attend", "delta_rule", "delta_step", "project", "project_gated", "glu", "rms_norm", "rotate"):
        kernel = getattr(layers_twins, name)
        monkeypatch.setattr(layers_twins, name, lambda *args, name=name, kernel=kernel: ran.add(name) or kernel(*args))
    return ran


@pytest.mark.parametrize(
    ("build", "rows"), [(flagship, 1), (flagship, 2), (families, 2), (tiny.rnj1, 2), (tiny.step3p5, 1)]
)
def test_twins_decode_like_their_modules(build, rows, twins, captures, monkeypatch):
    monkeypatch.setattr(generation_replay, "FEWEST", 2)
    model = build().to(DEVICE)
    model.set_experts_implementation("batched_mm")
    want = model.generate(**padded(rows, PROMPT), max_new_tokens=4, disable_compile=True, **OPTIONS)
    twins.add("on")
    got = model.generate(**padded(rows, PROMPT), max_new_tokens=4, **OPTIONS)
    tiny.close(got.logits, want.logits, TOLERANCE)
    assert twins >= {
        "attend",
        "glu",
        "rms_norm",
        *["delta_step"] * (build is flagship),
        *["project_gated"] * (rows == 1),
    }


@pytest.mark.parametrize("build", [flagship, tiny.step3p5])
def test_twins_learn_like_their_modules(build, twins):
    model, inputs = build().to(DEVICE), padded(2, PROMPT)
    inputs |= {
        "labels": inputs["input_ids"].masked_fill(inputs["attention_mask"].cumsum(1) < 2, -100),
        "use_cache": False,
    }
    want = tiny.gradients(model, **inputs)
    twins.add("on")
    tiny.close(tiny.gradients(model, **inputs), want, TOLERANCE)
    assert twins >= {"glu", "rms_norm", "rotate", *["delta_rule"] * (build is flagship)}


@torch.no_grad()
def test_twins_read_a_prompt_in_pieces(twins):
    model, ids, cache = flagship().to(DEVICE), padded(1, 2 * PROMPT)["input_ids"], tf.DynamicCache()
    want = model(ids).logits
    twins.add("on")
    tiny.close(
        torch.cat([model(x, cache=cache).logits for x in ids.split([2, PROMPT, 1, PROMPT - 3], 1)], 1), want, TOLERANCE
    )


def test_lookalikes_keep_their_own_maths(twins):
    class ShiftedRMSNorm(tf.models.llama.modeling_llama.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x - x.mean(-1, keepdim=True))

    modules = torch.nn.Sequential(
        ShiftedRMSNorm(24), tf.models.llama.modeling_llama.LlamaMLP(tiny.llama(hidden_act="gelu"))
    )
    layers_twins.install_twins(modules)
    twins.add("on")
    modules(torch.randn(2, 24))
    assert twins == {"on"}


def test_a_model_with_twins_can_be_copied_and_pickled():
    model, ids = tiny.rnj1(), tiny.ids(1, 5)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(other.model.norm) is type(model.model.norm)
        assert torch.equal(other(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    "build",
    [
        flagship,
        families,
        tiny.step3p5,
        tiny.muse_spark,
        tiny.qwen3_omni,
        lambda: tiny.fusion(tiny.gemma(global_head_dim=512)),
    ],
)
@pytest.mark.parametrize("rows", [1, 3])
def test_bands_equal_masks(build, rows, monkeypatch):
    model, inputs, made = build().to(DEVICE), padded(rows, 300), []
    real, ids = inputs["attention_mask"].bool(), inputs["input_ids"]

    def run():
        with torch.no_grad():
            first = model(ids[:, :160], real[:, :160])
            logits = torch.cat([first.logits, model(ids[:, 160:], real, cache=first.cache).logits], dim=1)
        return logits[real], tiny.gradients(model, **inputs, labels=ids.masked_fill(real.cumsum(1) < 2, -100))

    tf.AttentionMaskInterface.register(layers_bands.BACKEND, layers_bands._mask)  # over that of any loaded checkpoint
    want, visibility = run(), layers_bands.Visibility
    monkeypatch.setattr(layers_bands, "bands_apply", lambda *_: True)
    monkeypatch.setattr(layers_bands, "Visibility", lambda *args: made.append(1) or visibility(*args))
    tiny.close(run(), want, 2e-3)
    assert made
