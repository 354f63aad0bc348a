"""The fast paths against the plain ones. Without a GPU, kernels are interpreted and graphs are re-run."""

import copy
import pickle
import re
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers as tf
from processes import ROOT
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import oblivion
from oblivion.fast import graph_cache, graph_lookup, graph_pages, graphs, sdpa
from oblivion.fast.switch import KernelError
from oblivion.modeling_step3p5 import Drafter

pytest.importorskip("triton")

from oblivion.fast import (
    delta_net,
    install,
    kernel_attend,
    kernel_delta,
    kernel_delta_step,
    kernel_rows,
    layer,
)

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
TOLERANCE = 0.03 if GPU else 1e-3  # on a GPU, Triton multiplies fp32 as tf32
PROMPT = 70  # past one chunk of the delta rule
OPTIONS = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:triton", "error:This model runs without")


def padded(rows, tokens):
    mask = torch.arange(tokens) >= 2 * torch.arange(rows)[:, None]
    return {"input_ids": tiny.ids(rows, tokens).to(DEVICE), "attention_mask": mask.long().to(DEVICE)}


def test_replay_gives_the_same_logits_and_leaves_an_ordinary_cache(model, captures, monkeypatch):
    for module in (graphs, graph_cache):
        monkeypatch.setattr(module, "GRAPH_TOKENS", 6)
    if GPU:
        model.set_experts_implementation("batched_mm")  # in fp32 the others wait for the host
    outputs = [
        model.to(DEVICE).generate(**padded(2, 7), max_new_tokens=15, disable_compile=x, **OPTIONS)
        for x in (False, True)
    ]
    assert len(captures) in (2, 3)  # the slots run out
    tiny.close(*(output.logits for output in outputs), 1e-3)
    mask = torch.nn.functional.pad(padded(2, 7)["attention_mask"], (0, 17), value=1)
    tiny.close(*(model(padded(2, 3)["input_ids"], mask, cache=output.cache).logits for output in outputs), 1e-3)


def test_replay_stops_where_plain_decoding_does(captures):
    model, inputs = tiny.attention_only().to(DEVICE), padded(1, 7)
    options = OPTIONS | {"max_new_tokens": 30, "eos_token_id": model.generate(**inputs, max_new_tokens=5)[0, -1].item()}
    got, want = (model.generate(**inputs, **options, disable_compile=x) for x in (False, True))
    assert torch.equal(got.sequences, want.sequences)
    tiny.close([layer.keys for layer in got.cache.layers], [layer.keys for layer in want.cache.layers], 1e-3)


def test_a_second_call_reuses_the_graph_until_the_model_changes(captures):
    model = tiny.fusion(
        tiny.llama(), tiny.seam("cut", tiny.llama(), 1, 2, 1), {"name": "v", "donor_config": tiny.llama()}, head={}
    )
    model.to(DEVICE)

    def check(tokens, captured, **options):
        inputs = padded(2, tokens) | OPTIONS | options | {"max_new_tokens": 9}
        got, want = (model.generate(**inputs, disable_compile=x) for x in (False, True))
        tiny.close(got.logits, want.logits, 1e-3)
        assert len(captures) == captured
        return got.cache.layers[0].keys

    first = check(12, 1)
    held = first.clone()
    check(5, 1)
    assert torch.equal(first, held)
    check(5, 2, gates=0.5)
    model.config.seams[0].gate = 0.2
    check(5, 3)
    model.host.lm_head.weight = torch.nn.Parameter(-model.host.lm_head.weight)
    check(5, 4)


def drafts_and_plain(model, ids, **drafting):
    options = OPTIONS | {"max_new_tokens": 24, "attention_mask": torch.ones_like(ids)}
    got, want = model.generate(ids, **options, **drafting), model.generate(ids, **options, disable_compile=True)
    assert torch.equal(got.sequences, want.sequences)
    tiny.close(got.logits, want.logits, TOLERANCE)


@pytest.mark.parametrize("slots", [16, 1024])
@pytest.mark.parametrize("name", ["attention_only", "voting", "rnj1", "step3p5", "qwen3_omni"])
def test_drafts_are_checked_in_graphs_and_change_nothing(name, slots, captures, monkeypatch):
    for module in (graphs, graph_cache):
        monkeypatch.setattr(module, "GRAPH_TOKENS", slots)
    model, ids = tiny.MODELS[name]().to(DEVICE), tiny.ids(1, 5).repeat(1, 3).to(DEVICE)
    model.set_experts_implementation("batched_mm")
    assistant = copy.deepcopy(model)
    for weight in assistant.parameters():
        weight.data += 0.01 * torch.randn_like(weight)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    stock = tiny.stock(tiny.llama()).to(DEVICE)
    ways = [{"prompt_lookup_num_tokens": 5}, {"assistant_model": assistant}, {"assistant_model": stock}]
    for drafting in ways + [{"use_mtp": True}] * (name == "step3p5"):
        captures.clear(), graphs.kept_workspaces.clear()
        drafts_and_plain(model, ids, **drafting)
        assert len(captures) >= 1 + ("assistant_model" in drafting)


@pytest.mark.parametrize("ending", ["length", "token", "embeddings", "second turn"])
@pytest.mark.parametrize("name", ["attention_only", "step3p5"])
def test_lookup_takes_turns_with_plain_decoding(name, ending, captures, monkeypatch):
    monkeypatch.setattr(graph_lookup, "PLAIN_TOKENS", 3)
    model, inputs, loops = tiny.MODELS[name]().to(DEVICE), padded(1, 9), []
    model.set_experts_implementation("batched_mm")
    options = OPTIONS | {"max_new_tokens": 24, "no_repeat_ngram_size": 1, "output_scores": True}  # so drafts all miss
    whole = model.generate(**inputs, **options, disable_compile=True).sequences
    options |= {"eos_token_id": whole[0, -5].item()} if ending == "token" else {}
    if ending == "embeddings":
        inputs["inputs_embeds"] = model.get_input_embeddings()(inputs["input_ids"])

    def run(**more):
        said = []
        more |= {
            "streamer": SimpleNamespace(put=lambda x: said.extend(x.flatten().tolist()), end=lambda: said.append(-1))
        }
        with torch.no_grad():
            more |= {"cache": model(inputs["input_ids"][:, :4]).cache} if ending == "second turn" else {}
        output = model.generate(**inputs, **options, **more)
        return said, output, model(output.sequences[:, -1:], cache=output.cache).logits

    wanted, want, after = run(disable_compile=True)
    account = graph_lookup.DraftCredit
    monkeypatch.setattr(graph_lookup, "DraftCredit", lambda *args: loops.append(1) or account(*args))
    said, got, following = run(prompt_lookup_num_tokens=3)
    assert len(loops) > 2
    assert (said, got.sequences.tolist()) == (wanted, want.sequences.tolist())
    tiny.close([got.logits, following], [want.logits, after], TOLERANCE)
    assert [x.isinf().tolist() for x in got.scores] == [x.isinf().tolist() for x in want.scores]


def test_draft_layers_say_in_graphs_what_they_say_without(captures, monkeypatch):
    model, said, drafts = tiny.step3p5(experts_implementation="batched_mm").to(DEVICE), [], Drafter.get_candidates
    monkeypatch.setattr(Drafter, "get_candidates", lambda *args, **more: said.append(drafts(*args, **more)) or said[-1])
    for plain in (False, True):
        model.generate(**padded(1, 9), max_new_tokens=20, use_mtp=True, disable_compile=plain, **OPTIONS)
    tiny.close(said[: len(said) // 2], said[len(said) // 2 :])
    assert len(captures) >= 1 + 3


def test_a_users_hook_still_sees_every_step(captures):
    model, calls = tiny.rnj1().to(DEVICE), []
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    model.generate(**padded(1, 4), max_new_tokens=10, **OPTIONS)
    assert (len(calls), captures) == (10, [])


def families():
    """One layer of each family that has a replacement for its attention."""
    sizes = tiny.TOKENS | tiny.HEADS | {"hidden_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    configs = [tf.MistralConfig(**sizes, sliding_window=3), tf.Qwen2Config(**sizes), tf.Qwen3Config(**sizes)]
    configs += [tf.Gemma3TextConfig(**sizes, sliding_window=3), tf.LlamaConfig(**sizes)]
    return tiny.fusion(configs[-1], *(tiny.seam(x.model_type, x, 0, 0, 0) for x in configs[:-1]))


def flagship():
    host = tiny.glimmer()
    host.text_config.head_dim, qwen = 16, tiny.qwen()
    qwen.text_config.linear_key_head_dim, qwen.text_config.linear_value_head_dim = 16, 32
    return tiny.fusion(host, tiny.seam("qwen", qwen, 2, 3, 1), tiny.seam("gemma", tiny.gemma(head_dim=16), 1, 2, 2))


@pytest.mark.parametrize(
    ("build", "rows"), [(flagship, 1), (flagship, 2), (families, 1), (families, 2), (tiny.rnj1, 2), (tiny.step3p5, 1)]
)
def test_replacements_decode_like_their_modules(build, rows, kernels, captures, monkeypatch):
    monkeypatch.setattr(graphs, "MIN_NEW_TOKENS", 2)
    model = build().to(DEVICE)
    model.set_experts_implementation("batched_mm")
    want = model.generate(**padded(rows, PROMPT), max_new_tokens=4, disable_compile=True, **OPTIONS)
    kernels.add("on")
    got = model.generate(**padded(rows, PROMPT), max_new_tokens=4, **OPTIONS)
    tiny.close(got.logits, want.logits, TOLERANCE)
    assert kernels >= {
        "attend_step",
        "glu",
        "rms_norm",
        *["delta_step"] * (build is flagship),
        *["project_gated"] * (rows == 1),
        *["layer"] * (rows == 1 and build is families),
    }


def alone(model, prompts, new):
    options = OPTIONS | {"max_new_tokens": new, "disable_compile": True}
    return [model.generate(torch.tensor([x], device=DEVICE), **options) for x in prompts]


def assert_batched(model, prompts, alone, **settings):
    new = len(alone[0].logits)
    config = tf.GenerationConfig(max_new_tokens=new, eos_token_id=-1)
    results = model.generate_batch(prompts, config, tf.ContinuousBatchingConfig(return_logprobs=True, **settings))
    for got, want in zip(results.values(), alone, strict=True):
        assert got.generated_tokens == want.sequences[0, -new:].tolist()
        tiny.close(torch.tensor(got.logprobs), torch.cat(want.logits).log_softmax(-1).amax(-1).cpu(), TOLERANCE)


@pytest.mark.parametrize("name", sorted(tiny.MODELS.keys() - {"flagship"}))
def test_a_batch_replays_its_steps_as_requests_come_and_go(name, captures, monkeypatch):
    monkeypatch.setattr(graph_pages, "GRAPH_TOKENS", 16)
    model, ids = tiny.MODELS[name]().to(DEVICE), tiny.ids(1, 30)[0].tolist()
    model.set_experts_implementation("batched_mm")
    prompts = [ids[-n:] for n in (30, 1, 12, 2, 13)]
    assert_batched(model, prompts, alone(model, prompts, 10), page_size=4, num_blocks=20, max_batch_tokens=11)
    assert len(captures) > 2
    captures.clear()
    assert_batched(model, prompts, alone(model, prompts, 3), use_cuda_graph=False)
    assert not captures


@pytest.mark.parametrize("build", [families, tiny.rnj1, tiny.step3p5])
def test_the_kernel_reads_a_batchs_pages_where_they_lie(build, kernels, captures, monkeypatch):
    monkeypatch.setattr(graph_pages, "GRAPH_TOKENS", 16)
    model, ids = build().to(DEVICE), tiny.ids(1, PROMPT)[0].tolist()
    model.set_experts_implementation("batched_mm")
    want = alone(model, prompts := [ids, ids[-3:], ids[-30:]], 4)
    kernels.add("on")
    assert_batched(model, prompts, want, page_size=4)
    assert "attend_step" in kernels


@pytest.mark.parametrize("programs", [1, 8])
def test_a_program_loops_over_a_share_of_several_tiles(programs, kernels, captures, monkeypatch):
    """As for long prompts and large batches, in a cache's slots and in a batch's pages."""
    monkeypatch.setattr(kernel_attend, "TARGET_PROGRAMS", programs)
    monkeypatch.setattr(graphs, "MIN_NEW_TOKENS", 2)
    model, ids = tiny.fusion(tiny.llama(head_dim=16)).to(DEVICE), tiny.ids(1, 300)[0].tolist()
    inputs = padded(2, 300) | OPTIONS | {"max_new_tokens": 3}
    want, singly = model.generate(**inputs, disable_compile=True), alone(model, prompts := [ids, ids[-70:]], 3)
    kernels.add("on")
    tiny.close(model.generate(**inputs).logits, want.logits, TOLERANCE)
    assert "attend_step" in kernels
    kernels.remove("attend_step")
    assert_batched(model, prompts, singly, page_size=4)
    assert "attend_step" in kernels


@pytest.mark.parametrize("build", [families, tiny.step3p5])
def test_the_kernels_check_several_drafts_in_a_step(build, kernels, captures):
    model, ids = build().to(DEVICE), tiny.ids(1, 9).to(DEVICE)
    model.set_experts_implementation("batched_mm")
    (assistant := copy.deepcopy(model)).generation_config.update(
        num_assistant_tokens=2, assistant_confidence_threshold=0
    )
    assistant.set_attn_implementation("eager")
    want = model.generate(ids, max_new_tokens=8, disable_compile=True, **OPTIONS)
    kernels.add("on")
    tiny.close(
        model.generate(ids, max_new_tokens=8, assistant_model=assistant, **OPTIONS).logits, want.logits, TOLERANCE
    )
    assert "attend_step" in kernels


@pytest.mark.parametrize("build", [flagship, tiny.step3p5])
def test_replacements_learn_like_their_modules(build, kernels):
    model, inputs = build().to(DEVICE), padded(2, PROMPT)
    inputs |= {
        "labels": inputs["input_ids"].masked_fill(inputs["attention_mask"].cumsum(1) < 2, -100),
        "use_cache": False,
    }
    want = tiny.gradients(model, **inputs)
    kernels.add("on")
    tiny.close(tiny.gradients(model, **inputs), want, TOLERANCE)
    assert kernels >= {"glu", "rms_norm", "rotate", *["delta_rule"] * (build is flagship)}


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (kernel_rows, "_norm_kernel"),
        (kernel_attend, "_join_kernel"),
        (kernel_delta, "_scan_kernel"),
        (kernel_delta_step, "_delta_step_kernel"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_kernel_that_fails_steps_aside_with_one_warning(module, name, kernels, captures, monkeypatch):
    model, options = flagship().to(DEVICE), OPTIONS | padded(1, 9) | {"max_new_tokens": 8}
    want = model.generate(**options, disable_compile=True)
    monkeypatch.setattr(KernelError, "has_occurred", False)
    monkeypatch.setattr(delta_net, "_kernels_tried", set())
    monkeypatch.setattr(module, name, None)
    kernels.add("on")
    with pytest.warns(UserWarning, match="plain, slower paths") as said:
        tiny.close(model.generate(**options).logits, want.logits, TOLERANCE)
    assert sum("Triton" in str(x.message) for x in said) == 1


def test_a_backward_kernel_that_fails_steps_aside_in_time(kernels, monkeypatch):
    model, ids = tiny.fusion(tiny.llama(intermediate_size=56)).to(DEVICE), padded(1, 9)["input_ids"]
    want = tiny.gradients(model, input_ids=ids, labels=ids)
    monkeypatch.setattr(KernelError, "has_occurred", False)
    monkeypatch.setattr(kernel_rows._Glu, "backward", lambda ctx, grad: kernel_rows.launch(None, (1,), grad))
    kernels.add("on")
    with pytest.warns(UserWarning, match="plain, slower paths"):
        tiny.close(tiny.gradients(model, input_ids=ids, labels=ids), want, TOLERANCE)


@torch.no_grad()
def test_replacements_read_a_prompt_in_pieces(kernels):
    model, ids, cache = flagship().to(DEVICE), padded(1, 2 * PROMPT)["input_ids"], tf.DynamicCache()
    want = model(ids).logits
    kernels.add("on")
    tiny.close(
        torch.cat([model(x, cache=cache).logits for x in ids.split([2, PROMPT, 1, PROMPT - 3], 1)], 1), want, TOLERANCE
    )


class ShiftedNorm(llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class ClampedMLP(llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-30, 30))


class LlamaAttention(llama.LlamaAttention):
    """It has the stock name, and doubles its queries at far positions."""

    def forward(self, hidden_states, position_embeddings, position_ids, **kwargs):
        factor = 1 + (position_ids[..., None] > 8192)
        return super().forward(hidden_states, [table * factor for table in position_embeddings], **kwargs)


class UngatedDeltaNet(qwen.Qwen3_5GatedDeltaNet):
    def forward(self, hidden_states, **kwargs):
        return super().forward(hidden_states, **kwargs) / 2


def test_only_what_computes_the_same_is_replaced():
    config, delta = tiny.llama(), flagship().seams["qwen"].block.config
    config._attn_implementation_internal = sdpa.SDPA_BACKEND
    stock = [llama.LlamaRMSNorm(24), llama.LlamaMLP(config), llama.LlamaAttention(config, 0)]
    stock += [qwen.Qwen3_5GatedDeltaNet(delta, 0), torch.nn.LayerNorm(1024)]
    alike = [ShiftedNorm(24), ClampedMLP(config), LlamaAttention(config, 0), UngatedDeltaNet(delta, 0)]
    alike += [llama.LlamaMLP(tiny.llama(hidden_act="gelu"))]
    state, held = torch.get_rng_state(), torch.nn.Sequential(*stock, *alike)
    install.replace_modules(held)
    assert [type(x).__name__ for x in held[:5]] == [f"Fast{type(x).__name__}" for x in stock]
    assert list(held[5:]) == alike
    assert torch.equal(torch.get_rng_state(), state)


class DampedLayer(llama.LlamaDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        return super().forward(hidden_states, **kwargs) * 0.999


class UnmaskedLayer(llama.LlamaDecoderLayer):
    def forward(self, hidden_states, attention_mask, **kwargs):
        return super().forward(hidden_states, **kwargs)


class TupleLayer(llama.LlamaDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        return (super().forward(hidden_states, **kwargs),)


def test_only_a_layer_of_llamas_form_is_replaced_and_it_keeps_its_name():
    (config := tiny.llama())._attn_implementation_internal = sdpa.SDPA_BACKEND
    kinds = llama.LlamaDecoderLayer, DampedLayer, UnmaskedLayer, TupleLayer
    install.replace_modules(held := torch.nn.Sequential(*(kind(config, 0) for kind in kinds)))
    assert [isinstance(x, layer.FastLayer) for x in held] == [True, False, False, False]
    assert [type(x).__name__ for x in held] == [kind.__name__ for kind in kinds]


def test_the_flagship_at_its_true_shapes_gets_every_replacement():
    with torch.device("meta"):
        model = oblivion.OblivionForCausalLM._from_config(oblivion.OblivionConfig.from_pretrained(ROOT))
    counts = {path.name: len(path.modules) for path in model.fast_paths()}
    assert (counts["FastAttention"], counts["FastDeltaNet"], counts["FastMLP"]) == (52 + 4 + 12, 12, 52 + 16 + 12)
    assert not [name for name, x in model.named_modules() if re.fullmatch("(?!Fast).*RMSNorm", type(x).__name__)]
    assert not any(path.on for path in model.fast_paths())


def test_fast_paths_say_why_a_module_was_left_out(monkeypatch):
    def reasons(model):
        return {path.name: path.reason for path in model.fast_paths()}

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    donors = tf.CohereConfig(**sizes, **tiny.TOKENS), tf.GPTNeoXConfig(**sizes, **tiny.TOKENS)
    model = tiny.fusion(tiny.llama(), *(tiny.seam(donor.model_type, donor, 0, 1, 1) for donor in donors))
    told = reasons(model)
    assert "something else than FastAttention" in told["CohereAttention"]  # it rotates neighbouring columns
    assert told["CohereDecoderLayer"].endswith(": self_attn, input_layernorm.")
    assert "dense_h_to_4h, dense_4h_to_h" in told["GPTNeoXMLP"]
    assert "torch.float32 on this cpu" in told["FastAttention"] and "LlamaAttention" not in told

    (config := tiny.llama())._attn_implementation_internal = sdpa.SDPA_BACKEND
    model.host.model.layers[0] = DampedLayer(config, 0)
    install.replace_modules(model)
    [damped] = [path for path in model.fast_paths() if path.name == "DampedLayer"]
    assert damped.modules == ["host.model.layers.0"] and "something else than FastLayer" in damped.reason

    monkeypatch.setenv("OBLIVION_PLAIN", "1")
    assert "OBLIVION_PLAIN" in reasons(model)["FastMLP"]


def test_a_model_with_replacements_can_be_copied_and_pickled():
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
def test_lazy_masks_equal_dense_ones(build, rows, monkeypatch):
    model, inputs, made = build().to(DEVICE), padded(rows, 300), []
    real, ids = inputs["attention_mask"].bool(), inputs["input_ids"]

    def run():
        with torch.no_grad():
            first = model(ids[:, :160], real[:, :160])
            logits = torch.cat([first.logits, model(ids[:, 160:], real, cache=first.cache).logits], dim=1)
        return logits[real], tiny.gradients(model, **inputs, labels=ids.masked_fill(real.cumsum(1) < 2, -100))

    want, lazy = run(), sdpa.FastMask
    monkeypatch.setattr(sdpa, "kernels_apply", lambda *_: True)
    monkeypatch.setattr(sdpa, "FastMask", lambda **rule: made.append(1) or lazy(**rule))
    tiny.close(run(), want, 2e-3)
    assert made
