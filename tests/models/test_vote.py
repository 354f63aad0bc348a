"""Votes, against their formula written out over stock parents."""

import types

import peft
import pytest
import tiny
import torch
import transformers as tf
import trl
from datasets import Dataset

import oblivion
from oblivion import base_loss

HOST_MERGES = [("t", "h"), ("th", "e"), ("a", "n")]
DONOR_MERGES = [("i", "n"), ("t", "h"), ("in", "g")]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two parents with different tokenizers, and their fresh fusion."""
    root = tmp_path_factory.mktemp("pair")
    for name, config, merges in (("host", tiny.gpt2(), HOST_MERGES), ("donor", tiny.llama(), DONOR_MERGES)):
        for part in (tiny.stock(config), tiny.tokenizer(merges)):
            part.save_pretrained(root / name)
    oblivion.fuse(
        {"host": root / "host", "seams": [{"name": "v", "donor": root / "donor", "reads": "tokens"}]}, root / "fused"
    )
    return root


def load(folder):
    return tf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


@torch.no_grad()
def test_a_vote_with_no_share_is_its_host_bit_for_bit(pair):
    model, ids = load(pair / "fused"), tiny.ids(2, 9)
    assert model.seams["v"].vote.share.tolist() == [1, 0]  # an even mix on text, and silent after media
    model.seams["v"].vote.share.zero_()
    assert torch.equal(model(ids).logits, load(pair / "host")(ids).logits)


@torch.no_grad()
def test_a_vote_across_two_tokenizers_is_the_mix_that_the_formula_gives(pair):
    model, host, donor = (load(pair / name) for name in ("fused", "host", "donor"))
    ours, theirs = tiny.tokenizer(HOST_MERGES), tiny.tokenizer(DONOR_MERGES)
    ids, table = ours("the thing and</s>in", return_tensors="pt").input_ids, theirs.get_vocab()

    def pieces(token):
        return [table[token]] if token in table else theirs(ours.convert_tokens_to_string([token])).input_ids

    entering = [donor.get_input_embeddings().weight[pieces(x)].mean(0) for x in ours.convert_ids_to_tokens(ids[0])]
    p, said = host(ids).logits[0].softmax(-1), donor(inputs_embeds=torch.stack(entering)[None]).logits[0].softmax(-1)

    groups = {}  # the host's tokens, by the donor's token with which they begin
    for token, id in ours.get_vocab().items():
        if token not in tiny.SPECIAL:
            groups.setdefault(pieces(token)[0], []).append(id)
    groups[table["</s>"]] = [2]
    for longer in ("in", "ing"):  # the host spells these from "i" on
        said[:, table["i"]] += said[:, table[longer]]
    kept = [id for id in range(tiny.VOCAB) if id < len(tiny.SPECIAL) or id >= len(ours)]
    kept = [id for id in kept if id not in map(tiny.SPECIAL.index, ("<|video|>", "<|image_start|>", "<|image_end|>"))]
    q, scale = torch.zeros_like(p), (1 - p[:, kept].sum(1)) / said[:, list(groups)].sum(1)
    q[:, kept] = p[:, kept]
    for first, members in groups.items():
        q[:, members] += (scale * said[:, first])[:, None] * p[:, members] / p[:, members].sum(1, keepdim=True)

    vote = model.seams["v"].vote
    vote.share.fill_(1), vote.weigh.bias.fill_(0.8)
    weight = 0.5 * torch.tensor(0.8).sigmoid()
    logits = model(ids, gates=0.5).logits[0]
    tiny.close(logits.log_softmax(-1), ((1 - weight) * p + weight * q).log())
    tiny.close(logits.logsumexp(-1), host(ids).logits[0].logsumexp(-1))  # the mix adds up to 1 by itself
    assert (logits.log_softmax(-1) - p.log()).abs().max() > 0.5


def test_closed_gates_give_the_host_and_skip_the_donors():
    model, ids = tiny.voting(), tiny.ids(2, 9)
    for seam in model.seams.values():
        seam.block.register_forward_pre_hook(lambda *_: pytest.fail("a donor ran"))
    assert torch.equal(model(ids, gates=0, use_cache=False).logits, model.host(ids).logits)
    assert torch.equal(model.generate(ids, gates=0, max_new_tokens=4), model.host.generate(ids, max_new_tokens=4))
    ids = ids[:1, :3].repeat(1, 3)
    for options in ({"prompt_lookup_num_tokens": 2}, {"num_beams": 2}, {"cache_implementation": "static"}):
        assert torch.equal(
            *(
                x.generate(ids, max_new_tokens=6, **options, **more)
                for x, more in ((model, {"gates": 0}), (model.host, {}))
            )
        )


def test_a_cache_that_a_closed_donor_did_not_fill_cannot_serve_it():
    model, ids = tiny.voting(), tiny.ids(1, 9)
    with pytest.raises(ValueError, match="cannot open now"):
        model(ids, cache=model(ids, gates={"voter": 0}).cache)


@torch.no_grad()
def test_a_vote_that_never_met_media_is_silent_after_it_also_with_a_cache():
    model = tiny.voting()
    model.seams["voter"].vote.share[1] = 0
    inputs, gates = tiny.rank_batch(model, 0), {"writer": 0, "cut": 0}
    del inputs["labels"]
    at = inputs["input_ids"][0].tolist().index(model.config.image_token_id)
    got, want = model(**inputs, gates=gates).logits, model.host(**inputs).logits
    assert torch.equal(got[:, at:], want[:, at:]) and not torch.allclose(got[:, :at], want[:, :at], atol=0.01)
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    tiny.close(model.generate(**inputs, **options, gates=gates).logits, model.host.generate(**inputs, **options).logits)


@torch.no_grad()
def test_a_vote_holds_only_a_piece_of_its_logits_at_a_time(monkeypatch):
    model, ids, rows = tiny.voting(), tiny.ids(2, 20), []
    want = model(ids).logits
    monkeypatch.setattr(base_loss, "LOGITS_PER_CHUNK", 8 * 3 * tiny.VOCAB)
    model.seams["voter"].vote.head.register_forward_hook(lambda _, args, out: rows.append(len(out)))
    tiny.close(model(ids).logits, want)
    assert max(rows) == 3


@pytest.mark.parametrize("adapted", [False, True])
def test_trls_own_loss_goes_through_the_vote(adapted, tmp_path):
    model = tiny.fusion(tiny.llama(), {"name": "v", "donor_config": tiny.llama()}, head={"scale": 1.0})
    ids = tiny.ids(2, 12)
    want, bypassed = (model(ids, labels=ids, gates=gate).loss.item() for gate in (1, 0))
    settings = trl.SFTConfig(
        tmp_path, max_steps=1, logging_steps=1, bf16=False, use_cpu=True, report_to="none", save_strategy="no"
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]) if adapted else None
    data = Dataset.from_dict({"input_ids": ids.tolist()})
    trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tiny.tokenizer(), peft_config=lora)
    assert trainer.train().training_loss == pytest.approx(want, abs=1e-4)
    assert abs(want - bypassed) > 0.01


def test_a_trl_that_hides_its_settings_is_refused():
    model = tiny.fusion(tiny.llama(), {"name": "v", "donor_config": tiny.llama()}, head={"scale": 1.0})
    with pytest.raises(NotImplementedError, match="votes out"):
        model.forward = types.MethodType(lambda self, fused_lm_head=False: None, model)


def test_a_library_that_applies_the_head_itself_finds_no_states_to_apply_it_to():
    model, ids = tiny.voting(), tiny.ids(1, 9)
    body = model.base_model(ids)
    assert body.last_hidden_state is None
    tiny.close(model.apply_head(body.head_inputs), model(ids).logits)
