"""What a seam must not forget."""

import omni
import pytest
import tiny
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import oblivion
from oblivion.training import anchor
from oblivion.training.replay import LossGraphs
from oblivion.training.trainable import add_lora


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


@torch.no_grad()
def divergence(model, ids, host=None):
    p, q = (x.log_softmax(-1) for x in ((host or model)(ids, gates=0.0).logits, model(ids).logits))
    return (p.exp() * (p - q)).sum(-1).mean(-1)


def test_by_default_a_seam_learns_the_data_and_leaves_other_text_to_the_host(fused, parents, corpus, tmp_path, command):
    """The other text is sampled afresh from the stock host, so training has met none of it."""
    for name, flags in (("held", []), ("free", ["--no-anchor"])):
        command("train", fused, "--data", corpus, "--out", tmp_path / name, "--tokens=12000", "--seq-len=64", *flags)
    host = load(parents / "gpt2")
    torch.manual_seed(1)
    other = tiny.ids(64, 2)
    with torch.no_grad():
        while other.shape[1] < 64:
            other = torch.cat([other, host(other).logits[:, -1].softmax(-1).multinomial(1)], dim=1)

    @torch.no_grad()
    def drift(name):
        """The KL divergence from the host, and the rise in loss above the host's, in nats per token."""
        theirs, ours = (model(other, labels=other) for model in (host, load(tmp_path / name)))
        p, q = theirs.logits.log_softmax(-1), ours.logits.log_softmax(-1)
        return (p.exp() * (p - q)).sum(-1).mean().item(), (ours.loss - theirs.loss).item()

    held_gain, free_gain = (oblivion.eval(tmp_path / x, corpus)["seams"]["llama"]["share"] for x in ("held", "free"))
    assert max(drift("held")) < 0.12
    assert min(drift("free")) > 0.6  # so there was something to prevent
    assert held_gain > max(2.5, 0.95 * free_gain)


def test_the_rows_are_the_hosts_own_text_and_chats_whatever_its_settings():
    model, tokenizer = tiny.attention_only(), tiny.tokenizer()
    model.host.transformer.ln_f.weight.data *= 3
    model.generation_config.update(top_k=1, do_sample=True, repetition_penalty=9.0)
    ids = anchor.Anchor(model, tokenizer, 64 * 64 * anchor.MIN_USES / anchor.TOKEN_SHARE, 64, 10, 0).ids
    assert model.generation_config.top_k == 1
    chats = torch.tensor([x.startswith("<s><|turn|>user") and "<|turn|>assistant" in x for x in tokenizer.decode(ids)])
    assert chats.sum() == len(ids) / 2 == 32
    log_p = model(ids[~chats], gates=0.0).logits[:, :-1].log_softmax(-1)
    surprise, entropy = F.nll_loss(log_p.mT, ids[~chats, 1:]), -(log_p.exp() * log_p).sum(-1).mean()
    assert surprise.item() == pytest.approx(entropy.item(), abs=0.1)


@pytest.mark.parametrize(("steps", "tokens"), [(12, 12 * 32), (2, 30 * 32)])
def test_the_penalty_is_the_mean_kl_from_the_host_without_its_adapters(steps, tokens):
    model, host = tiny.attention_only(), tiny.attention_only()
    add_lora(model, 2, 0)
    for name, weight in model.named_parameters():
        weight.data += 0.3 * torch.randn_like(weight) * ("lora_B" in name)
    held = anchor.Anchor(model, tiny.tokenizer(), tokens, 32, steps, 0)
    total = sum(piece for step in range(steps) for piece in held.penalties(step, LossGraphs(model, [], enabled=False)))
    rows = held.ids[torch.arange(held.total_rows) % len(held.ids)]
    tiny.close(total / steps, anchor.PENALTY_WEIGHT * divergence(model, rows, host).mean())
    assert all(weight.requires_grad for name, weight in model.named_parameters() if "lora_" in name)


def test_a_long_row_is_compared_at_a_sample_of_all_its_positions(monkeypatch):
    monkeypatch.setattr(anchor, "MAX_COMPARED_TOKENS", 8)
    model = tiny.attention_only()
    held = anchor.Anchor(model, tiny.tokenizer(), 32 / anchor.TOKEN_SHARE, 32, 1, 0)
    p, q = (model(held.ids, gates=gates).logits.log_softmax(-1) for gates in (0.0, None))
    positions = held._compared_positions(0)
    tiny.close(
        sum(held.penalties(0, LossGraphs(model, [], enabled=False))),
        anchor.PENALTY_WEIGHT * (p.exp() * (p - q)).sum(-1)[0, positions].mean(),
    )
    assert len(positions) == 8
    assert len(torch.cat([held._compared_positions(step) for step in range(40)]).unique()) == 32


def test_trained_on_text_a_seam_leaves_pictures_to_the_host_until_it_meets_some(parents, corpus, tmp_path):
    recipe = {"host": parents / "glimmer", "seams": [tiny.seam("cut", parents / "llama", 1, 2, 1)]}
    fused = oblivion.fuse(recipe, tmp_path / "fused")
    (stock := tiny.glimmer_processor()).chat_template = omni.muse_processor().chat_template
    stock.save_pretrained(fused)
    inputs = stock(text="see <|patch|> now", images=omni.pixels(28, 56), return_tensors="pt")
    before = torch.arange(inputs.input_ids.shape[1]) < (inputs.input_ids[0] == 4).int().argmax()

    def changed(folder):
        """Where the seam writes."""
        model = load(folder)
        own, host = (model(**inputs, gates=x, output_hidden_states=True).hidden_states[2] for x in (1.0, 0.0))
        return (own != host).any(-1)[0]

    text = oblivion.train(fused, corpus, tmp_path / "text", tokens=500, seq_len=64)
    assert torch.equal(changed(text), before)
    model, options = load(text), {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    first = {name: x[:, int(before.sum()) :] if x.shape == inputs.input_ids.shape else x for name, x in inputs.items()}
    tiny.close(*(model.generate(**first, **options, gates=gate).logits for gate in (1.0, 0.0)), 0)
    assert model.config.format_version == 3
    assert torch.equal(
        changed(oblivion.fuse(oblivion.extract(text, tmp_path / "small") / "recipe.yaml", tmp_path / "again")), before
    )
    assert changed(oblivion.train(fused, corpus, tmp_path / "free", tokens=500, seq_len=64, anchor=False)).all()

    (tmp_path / "a.png").write_bytes(omni.picture_file(omni.pixels(28, 28)))
    seeing = oblivion.train(text, [{"image": tmp_path / "a.png", "text": "noise"}], tmp_path / "seeing")
    assert changed(seeing).all()
    assert changed(oblivion.train(seeing, corpus, tmp_path / "last", tokens=100, seq_len=64)).all()
