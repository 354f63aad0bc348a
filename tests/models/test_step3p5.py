import copy
import itertools
import json

import published
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers as tf
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from step3p5_formulas import Formulas

import oblivion
from oblivion import Step3p5Config, Step3p5ForCausalLM, modeling_step3p5


def formulas(model, folder, **changes):
    model.save_pretrained(folder, save_original_format=True)
    return Formulas(tiny.step3p5_fields(**changes), load_file(folder / "model.safetensors"))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"norm_expert_weight": False},
        {"moe_router_activation": "softmax"},
        {"use_moe_router_bias": False},
        {"use_head_wise_attn_gate": False},
        {"use_rope_layers": [True, False, True, True, True, True]},
        {"yarn_only_types": ["sliding_attention"]},
        {"rope_theta": [500.0, 50.0, 9.0, 50.0, 50.0, 50.0], "partial_rotary_factors": [0.5, 1, 0.25, 1, 1, 1]},
        {"attention_other_setting": {"attention_type": "full_attention", "num_attention_groups": 1, "head_dim": 8}},
    ],
    ids=lambda changes: next(iter(changes), "published"),
)
def test_every_switch_follows_the_formulas_and_survives_both_saves(changes, tmp_path):
    model, ids = tiny.step3p5(**changes), tiny.ids(1, 14)
    want = formulas(model, tmp_path / "original", **changes).logits(ids[0])[0][None]
    model.save_pretrained(tmp_path / "own")
    for loaded in (model, *(Step3p5ForCausalLM.from_pretrained(tmp_path / name) for name in ("original", "own"))):
        tiny.close(loaded(ids).logits, want)
    options = {"cache_implementation": "static", "prefill_chunk_size": 4, "return_dict_in_generate": True}
    tiny.close(model.generate(ids, max_new_tokens=1, output_logits=True, **options).logits[0], want[:, -1])


def test_logits_and_gradients_equal_stocks_multimodal_model(tmp_path):
    model, ids = tiny.step3p5(), tiny.ids(2, 14)
    model.save_pretrained(tmp_path, save_original_format=True)
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    text = json.loads((tmp_path / "config.json").read_text())
    config = tf.Step3p7Config(text_config=text, vision_config=vision, image_token_id=4)
    stock = tf.Step3p7ForConditionalGeneration.from_pretrained(tmp_path, config=config)
    tiny.close(model(ids).logits, stock(ids).logits)
    ours, theirs = (tiny.gradients(x, input_ids=ids, labels=ids) for x in (model, stock))
    names = {"model.language_model": "model", "mlp.shared_experts": "share_expert", "mlp.experts": "moe.experts"}
    for old, new in (names | {"mlp.gate.": "moe.gate."}).items():
        theirs = {name.replace(old, new): gradient for name, gradient in theirs.items()}
    tiny.close(ours, theirs)


def test_the_published_config_has_the_published_size_and_saves_back_unchanged():
    config = Step3p5Config(**copy.deepcopy(published.STEP3P5))
    with torch.device("meta"):
        assert sum(x.numel() for x in Step3p5ForCausalLM(config).parameters()) == 199_384_301_376
    respelt = {"torch_dtype", "use_rope_layers"}
    saved = config.published_fields()
    assert tf.Step3p7TextConfig.from_dict(copy.deepcopy(saved)).num_sliding_attention_heads == 96
    assert {k: saved[k] for k in published.STEP3P5.keys() - respelt} == {
        k: v for k, v in published.STEP3P5.items() if k not in respelt
    }


@pytest.mark.parametrize("spelling", ["stock", "short lists"])
def test_other_spellings_give_the_same_model(spelling):
    fields = tiny.step3p5_fields(swiglu_limits_shared=[0.8, 0, 1, 0, 0, 0])
    if spelling == "stock":
        other = tf.Step3p7TextConfig.from_dict(copy.deepcopy(fields)).to_dict()
    else:
        other = {name: x[:3] if isinstance(x, list) else x for name, x in fields.items()}
    models = [tiny.scramble(Step3p5ForCausalLM(Step3p5Config(**x, mtp_loss_weight=1.0))) for x in (fields, other)]
    tiny.close(*(model(tiny.ids(1, 14), labels=tiny.ids(1, 14)).loss for model in models), 0)


@pytest.mark.parametrize(
    "change",
    [
        *({"use_qk_norm": False}, {"zero_centered": False}, {"use_moe": False}, {"sink": True}),
        *({"att_impl_type": "MFA"}, {"moe_every_n_layer": 2}, {"moe_layer_offset": 1}, {"need_fp32_gate": False}),
        *({"moe_router_activation": "relu"}, {"moe_top_k": 7}, {"moe_layers_enum": "1,3"}, {"moe_layers_enum": "x"}),
        *({"layer_types": ["full_attention"] * 4}, {"layer_types": ["chunked_attention"] * 3}, {"sliding_window": 0}),
        *({"swiglu_limits": [1.0]}, {"rope_theta": [1.0] * 5}, {"yarn_only_types": []}, {"mtp_loss_weight": -1}),
        *({"partial_rotary_factors": [0.2] * 6}, {"per_layer_config": {0: {"head_dim": 4}}}),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        Step3p5Config(**tiny.step3p5_fields(**change))


@pytest.mark.parametrize("backend", ["grouped_mm", "batched_mm", "oblivion"])
def test_experts_backends_agree_with_the_plain_loop(backend):
    inputs = {"input_ids": tiny.ids(2, 9), "labels": tiny.ids(2, 9)}
    want, model = tiny.gradients(tiny.step3p5(experts_implementation="eager"), **inputs), tiny.step3p5()
    model.set_experts_implementation(backend)
    assert model.model.layers[1].moe.experts.config._experts_implementation == backend
    tiny.close(tiny.gradients(model, **inputs), want)


def test_routing_is_in_fp32_under_autocast_and_in_a_bf16_model():
    moe, x = tiny.step3p5().bfloat16().model.layers[1].moe, torch.randn(4000, 32).bfloat16()
    scores = (x.double() @ moe.gate.weight.double().T).sigmoid()
    with torch.autocast("cpu", torch.bfloat16):
        chosen, weights = moe.gate(x, moe.router_bias)
    assert torch.equal(chosen.sort().values, (scores + moe.router_bias).topk(2).indices.sort().values)
    tiny.close(weights.double(), 3 * F.normalize(scores.gather(1, chosen), p=1), 1e-6)


def test_the_router_bias_stays_fp32_and_frozen(tmp_path):
    model = tiny.step3p5()
    want = model.model.layers[1].moe.router_bias.clone()
    model.to(torch.bfloat16).save_pretrained(tmp_path, save_original_format=True)
    bias = Step3p5ForCausalLM.from_pretrained(tmp_path).half().model.layers[1].moe.router_bias
    assert torch.equal(bias, want)
    assert not bias.requires_grad


def test_lora_on_the_experts_trains_and_merges(tmp_path):
    base, ids = tiny.step3p5(), tiny.ids(2, 12)
    config = LoraConfig(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    adapted = get_peft_model(copy.deepcopy(base), config)
    optimizer = torch.optim.SGD([x for x in adapted.parameters() if x.requires_grad], lr=5.0)
    adapted(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    assert adapted(input_ids=ids, labels=ids).loss < base(ids, labels=ids).loss - 0.01
    adapted.save_pretrained(tmp_path)
    tiny.close(PeftModel.from_pretrained(base, tmp_path).merge_and_unload()(ids).logits, adapted(ids).logits, 1e-3)


@pytest.mark.parametrize("layout", ["left", "right", "packed"])
def test_the_mtp_loss_follows_the_formulas_within_each_document(layout, tmp_path):
    model, documents = tiny.step3p5(mtp_loss_weight=0.3), [tiny.ids(n, seed=n) for n in (13, 2, 7)]
    reference, sums = formulas(model, tmp_path), torch.zeros(4)
    for ids in documents:
        for depth, logits in enumerate(reference.logits(ids)):
            sums[depth] += F.cross_entropy(logits[:-1], ids[depth + 1 :], reduction="sum")
    sums /= sum(len(ids) - 1 for ids in documents)

    rows = [{"input_ids": ids.tolist()} for ids in documents]
    if layout == "packed":
        inputs = tf.DataCollatorWithFlattening()(rows)
    else:
        inputs = dict(tiny.tokenizer().pad(rows, padding_side=layout, return_tensors="pt"))
        inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        inputs["labels"].masked_fill_(inputs["attention_mask"].cumsum(-1) == 1, -100)
    output = model(**inputs)
    tiny.close(output.mtp_loss, sums[1:].mean())
    tiny.close(output.loss, sums[0] + 0.3 * sums[1:].mean())
    output.loss.backward()
    assert all(x.grad is not None for x in model.parameters() if x.requires_grad)


@pytest.fixture
def rounds(monkeypatch):
    """The ids before and after each round of drafting."""
    seen, draft = [], modeling_step3p5.Drafter.get_candidates

    def recording(self, ids, **kwargs):
        seen.append((ids[0], (result := draft(self, ids, **kwargs))[0][0]))
        return result

    monkeypatch.setattr(modeling_step3p5.Drafter, "get_candidates", recording)
    return seen


def counting_model():
    """Trained briefly to count, so that some drafts pass and some fail."""
    model = tiny.step3p5(mtp_loss_weight=1.0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(25):
        ids = 20 + (torch.randint(12, (8, 1)) + torch.arange(10)) % 12
        model(ids.where(torch.rand(ids.shape) > 0.2, 40), labels=ids.where(ids % 5 > 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("prompt", [1, 9])
def test_drafts_follow_the_formulas_and_leave_greedy_output_unchanged(prompt, rounds, tmp_path):
    model, ids = counting_model(), 20 + torch.arange(prompt)[None]
    assert torch.equal(model.generate(ids, max_new_tokens=30, use_mtp=True), model.generate(ids, max_new_tokens=30))
    accepted = {len(after[0]) - len(before[0]) - 1 for before, after in itertools.pairwise(rounds[1:])}
    assert len(accepted) > 1
    reference = formulas(model, tmp_path)
    for known, drafted in rounds[1:]:
        for depth in range(1, len(drafted) - len(known) + 1):
            logits = reference.logits(drafted[: len(known) + depth - 1])[depth][-1]
            assert logits[drafted[len(known) + depth - 1]] > logits.max() - 1e-3


def test_drafting_works_after_padding_embeddings_a_first_turn_and_in_a_fusion(rounds):
    model, ids = tiny.step3p5(), tiny.ids(1, 9)
    calls = [
        (model, lambda: {"input_ids": ids, "attention_mask": (torch.arange(9) > 2).long()[None]}),
        (model, lambda: {"inputs_embeds": model.get_input_embeddings()(ids)}),
        (model, lambda: {"input_ids": ids, "cache": model(ids[:, :6]).cache}),
        (tiny.own_parents(), lambda: {"input_ids": ids}),
    ]
    for target, inputs in calls:
        rounds.clear()
        drafted, plain = (target.generate(**inputs(), max_new_tokens=9, use_mtp=flag) for flag in (True, False))
        assert torch.equal(drafted, plain)
        assert max(len(after) - len(before) for before, after in rounds) == 3


def test_drafting_without_draft_layers_is_refused():
    fields = {name: x[:3] if isinstance(x, list) else x for name, x in tiny.step3p5_fields().items()}
    with pytest.raises(ValueError, match="num_nextn_predict_layers"):
        tiny.step3p5(**fields | {"num_nextn_predict_layers": 0}).generate(
            tiny.ids(1, 3), use_mtp=True, max_new_tokens=2
        )


def test_swa_heads_are_read_and_unknown_mathematics_is_refused():
    fields = tiny.step3p5_fields(attention_other_setting=None, swa_num_attention_heads=6, max_seq_len=9, made_by="x")
    assert [Step3p5Config(**fields).layer_heads(n)[0] for n in range(3)] == [4, 6, 4]
    for unknown in ({"use_attention_sinks": True}, {"final_logit_softcapping": 30.0}, {"moe_n_group": 2}):
        with pytest.raises(ValueError, match=next(iter(unknown))):
            Step3p5Config(**fields | unknown)


@pytest.mark.parametrize("shard", ["20kB", "1GB"])
def test_the_tensors_say_which_layers_have_experts_if_the_config_does_not(tmp_path, shard):
    model, ids = tiny.step3p5(moe_layers_enum="0,2"), tiny.ids(1, 9)
    model.save_pretrained(tmp_path, save_original_format=True, max_shard_size=shard)
    fields = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({key: x for key, x in fields.items() if key != "moe_layers_enum"}))
    for folder in (tmp_path, oblivion.adopt(tmp_path, tmp_path / "adopted")):
        tiny.close(type(model).from_pretrained(folder)(ids).logits, model(ids).logits)
