"""Towers on text models, and the commands with media."""

import io
import json

import omni
import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoProcessor

import oblivion
from oblivion import InputError

SIZES = {"vision": omni.MUSE_VISION | {"projector_hidden_size": 16}, "audio": omni.MUSE_AUDIO}
TEXT_MODELS = {
    "llama": lambda: tiny.stock(tiny.llama(vocab_size=267)),  # no spare rows for the new tokens
    "gpt2": lambda: tiny.stock(tiny.gpt2()),
    "rnj1": tiny.rnj1,
    "step3p5": lambda: tiny.step3p5(vocab_size=267),
    "fusion": tiny.attention_only,
}


def attached(name, folder, **options):
    model = TEXT_MODELS[name]()
    model.save_pretrained(folder / "text")
    tiny.tokenizer(chat_template=None if name == "gpt2" else tiny.TEMPLATE).save_pretrained(folder / "text")
    return model, oblivion.attach(folder / "text", folder / "omni", **options or SIZES)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_text_model_keeps_its_logits_and_gains_media(name, tmp_path):
    text, out = attached(name, tmp_path)
    model, ids = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True), tiny.ids(2, 12)
    tiny.close(model(ids).logits[..., : text.config.vocab_size], text(ids).logits)
    scale = getattr(model.config, "host_config", model.config).media_scale
    assert scale == pytest.approx(text.get_input_embeddings()(ids).square().mean().sqrt().item(), rel=0.1)

    processor = AutoProcessor.from_pretrained(out, trust_remote_code=True)
    chats = [
        omni.chat(("image", omni.pixels(40, 40, seed=n)), ("audio", omni.tone(0.3, 24_000)), reply=None) for n in (0, 1)
    ]
    inputs = processor.apply_chat_template(chats, **omni.PROMPT)
    first, second = model(**inputs).logits[:, -1]
    assert (first - second).abs().max() > 1e-3
    assert torch.equal(model.generate(**inputs, max_new_tokens=1)[:, -1], torch.stack([first, second]).argmax(-1))


def test_towers_can_be_copied_from_muse_spark(tmp_path):
    donor = tiny.muse_spark()
    donor.save_pretrained(tmp_path / "spark")
    omni.muse_processor().save_pretrained(tmp_path / "spark")
    _, out = attached("llama", tmp_path, towers=tmp_path / "spark", audio=False)
    model = oblivion.MuseSparkForCausalLM.from_pretrained(out).model
    tiny.close(model.vision_tower.state_dict(), donor.model.vision_tower.state_dict(), 0)
    assert model.audio_tower is None
    assert model.vision_projection.weight.std() > 0


@pytest.mark.parametrize(
    ("parent", "options", "message"),
    [
        ("glimmer", {}, "has towers already"),
        ("llama", {"vision": False, "audio": False}, "no tower"),
        ("llama", {"vision": {"hiden_size": 8}}, "hiden_size"),
    ],
)
def test_bad_requests_are_refused(parents, parent, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        oblivion.attach(parents / parent, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_the_commands_take_media(tmp_path, monkeypatch):
    _, model = attached("llama", tmp_path)
    (tmp_path / "a.png").write_bytes(omni.picture_file(omni.pixels(30, 30)))
    (tmp_path / "b.mov").write_bytes(omni.media_file(omni.pixels(2, 28, 28), sound=omni.tone(0.2, 16_000)[None]))
    samples = [
        {"messages": omni.chat((kind, file), reply=kind)} for kind, file in (("image", "a.png"), ("video", "b.mov"))
    ]
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, [*samples, {"text": "words"}])))

    out = oblivion.train(model, data, tmp_path / "trained", tokens=1500, batch_size=3)
    assert oblivion.eval(out, data)["loss"] < oblivion.eval(model, data)["loss"] - 0.05
    before, after = (load_file(folder / "model.safetensors") for folder in (model, out))
    moved = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"vision_tower", "vision_adapter", "vision_projection", "audio_tower"}

    said = oblivion.generate(out, "What?", images=[tmp_path / "a.png"], max_new_tokens=6)
    monkeypatch.setattr(
        "sys.stdin", io.StringIO(f"/image {tmp_path / 'a.png'}\nWhat?\n/audio nowhere.wav\nAnd?\nSo?\n")
    )
    assert [message["content"] for message in oblivion.chat(out, max_new_tokens=6)][1:3] == [said, "So?"]
    with pytest.raises(InputError, match="takes no image"):
        oblivion.generate(tmp_path / "text", "What?", images=[tmp_path / "a.png"])
    with pytest.raises(InputError, match=r"line 2, has \d+ tokens"):
        oblivion.eval(out, data, seq_len=30)


def test_a_glimmer_fusion_takes_pictures_on_the_command_line(tmp_path):
    tiny.flagship().save_pretrained(tmp_path)
    processor = tiny.glimmer_processor()
    processor.chat_template = omni.muse_processor().chat_template
    processor.save_pretrained(tmp_path)
    assert (
        len(
            {oblivion.generate(tmp_path, "?", images=[omni.pixels(56, 56, seed=n)], max_new_tokens=9) for n in range(3)}
        )
        > 1
    )
