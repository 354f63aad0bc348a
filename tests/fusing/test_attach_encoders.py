"""Pretrained encoders on a text model, against Transformers' own classes and preprocessing."""

import json
import shutil

import numpy as np
import omni
import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers as tf
from PIL import Image
from safetensors.torch import load_file

import oblivion
from oblivion import InputError
from oblivion.modeling_attached import Encoder

CROPPED = {"size": {"shortest_edge": 40}, "crop_size": omni.SIDE}
TEXT = omni.VIT | {"vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2}
WAV2VEC = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
WAV2VEC |= {"conv_dim": [4] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
SMOL = {"vision_config": omni.VIT, "text_config": tiny.llama().to_dict(), "image_token_id": 4, "pad_token_id": 0}
# Each one's model, preprocessing, and the way to its encoder.
ENCODERS = {
    "dinov2": lambda: (tf.Dinov2Model(tf.Dinov2Config(**omni.VIT)), tf.BitImageProcessor(**CROPPED), ""),
    "vit": lambda: (
        tf.ViTForImageClassification(tf.ViTConfig(**omni.VIT)),
        tf.ViTImageProcessor(size=omni.SIDE),
        "vit",
    ),
    "clip": lambda: (
        tf.CLIPModel(tf.CLIPConfig(text_config=TEXT, vision_config=omni.VIT)),
        tf.CLIPImageProcessor(**CROPPED),
        "vision_model",
    ),
    "siglip": lambda: (
        tf.SiglipModel(tf.SiglipConfig(text_config=TEXT, vision_config=omni.VIT)),
        tf.SiglipImageProcessor(size=omni.SIDE),
        "vision_model",
    ),
    "llava": lambda: (
        tiny.stock(tf.LlavaConfig(vision_config=tf.CLIPVisionConfig(**omni.VIT), text_config=tiny.llama())),
        tf.CLIPImageProcessor(**CROPPED),
        "model.vision_tower",
    ),
    "idefics3": lambda: (
        tiny.stock(tf.Idefics3Config(**SMOL)),
        tf.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32}),
        "model.vision_model",
    ),
    "whisper": lambda: (tf.WhisperForConditionalGeneration(omni.whisper()[0]), omni.whisper()[1], "model.encoder"),
    "wav2vec2": lambda: (tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config(**WAV2VEC)), tf.Wav2Vec2FeatureExtractor(), "wav2vec2"),
    "hubert": lambda: (tf.HubertModel(tf.HubertConfig(**WAV2VEC)), tf.Wav2Vec2FeatureExtractor(), ""),
    "wavlm": lambda: (tf.WavLMModel(tf.WavLMConfig(**WAV2VEC)), tf.Wav2Vec2FeatureExtractor(), ""),
}


def publish(name, folder):
    model, preprocess, path = ENCODERS[name]()
    for part in (tiny.scramble(model), preprocess):
        part.save_pretrained(folder / name)
    return model.get_submodule(path), preprocess


def load(folder):
    return (x.from_pretrained(folder, trust_remote_code=True) for x in (tf.AutoModelForCausalLM, tf.AutoProcessor))


def entering(model, processor, *part):
    """The rows that reach the projector."""
    seen, (projector,) = [], model.model.projectors.values()
    with projector.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(**processor.apply_chat_template(omni.chat(part, reply=None), **omni.PROMPT))
    return seen[0]


@pytest.mark.parametrize("name", list(ENCODERS)[:6])
def test_a_picture_reaches_the_projector_as_the_stock_encoder_sees_it(name, parents, tmp_path):
    stock, preprocess = publish(name, tmp_path)
    model, processor = load(
        oblivion.attach(parents / "llama", tmp_path / "out", vision_encoder=tmp_path / name, image_tokens=4)
    )
    picture, options = Image.fromarray(omni.pixels(50, 90)), {"do_image_splitting": False} if name == "idefics3" else {}
    pixels = preprocess(picture, return_tensors="pt", **options).pixel_values.view(1, 3, 32, 32)
    output = stock(pixels, output_hidden_states=True)
    patches = (output.hidden_states[-2] if name == "llava" else output.last_hidden_state)[0, -16:].view(4, 4, 16)
    want = torch.stack([patches[y : y + 2, x : x + 2].permute(2, 0, 1).flatten() for y in (0, 2) for x in (0, 2)])
    tiny.close(entering(model, processor, "image", picture), want)
    frames = [omni.pixels(50, 90, seed=n == 0) for n in range(8)]  # two seconds, of which frames 2 and 6 are kept
    tiny.close(entering(model, processor, "video", omni.media_file(frames)), want.repeat(2, 1))
    with pytest.raises(ValueError, match="no audio encoder"):
        processor(text=processor.audio_token, audio=omni.tone(1, 16_000))


@pytest.mark.parametrize(
    ("tower", "layers", "strategy"),
    [
        (tf.CLIPVisionConfig, -2, "default"),
        (tf.CLIPVisionConfig, [-2, 0], "default"),
        (tf.SiglipVisionConfig, -1, "full"),
    ],
)
def test_a_llava_tower_gives_our_projector_what_it_gives_llavas(tower, layers, strategy, parents, tmp_path):
    selection = {"vision_feature_layer": layers, "vision_feature_select_strategy": strategy}
    llava = tiny.stock(tf.LlavaConfig(vision_config=tower(**omni.VIT), text_config=tiny.llama(), **selection))
    preprocess, picture = tf.CLIPImageProcessor(**CROPPED), Image.fromarray(omni.pixels(50, 90))
    for part in (llava, preprocess):
        part.save_pretrained(tmp_path / "llava")
    pixels, seen = preprocess(picture, return_tensors="pt").pixel_values, []
    llava.model.multi_modal_projector.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    llava.model.get_image_features(pixels)

    def tokens(states):
        patches = states.view(4, 4, -1)
        return torch.stack([patches[y : y + 2, x : x + 2].permute(2, 0, 1).flatten() for y in (0, 2) for x in (0, 2)])

    out = oblivion.attach(parents / "llama", tmp_path / "out", vision_encoder=tmp_path / "llava", image_tokens=4)
    rebuilt = oblivion.fuse(oblivion.extract(out, tmp_path / "small") / "recipe.yaml", tmp_path / "rebuilt")
    for folder in (out, rebuilt):
        tiny.close(entering(*load(folder), "image", picture), tokens(seen[0]))

    if layers == -2:  # a config that was stored without the key was trained on the final output
        fields = json.loads((out / "config.json").read_text())
        del fields["vision_layers"]
        (out / "config.json").write_text(json.dumps(fields | {"format_version": 1}))
        final = llava.model.vision_tower(pixels).last_hidden_state[:, 1:]
        rebuilt = oblivion.fuse(oblivion.extract(out, tmp_path / "older") / "recipe.yaml", tmp_path / "older_rebuilt")
        for folder in (out, rebuilt):
            tiny.close(entering(*load(folder), "image", picture), tokens(final))


@pytest.mark.parametrize(("name", "window"), [("whisper", 1), ("wav2vec2", 30), ("hubert", 30), ("wavlm", 30)])
def test_a_short_clip_costs_few_tokens_and_a_long_one_is_heard_to_its_end(name, window, parents, tmp_path):
    stock, preprocess = publish(name, tmp_path)
    model, processor = load(oblivion.attach(parents / "llama", tmp_path / "out", audio_encoder=tmp_path / name))
    sound = omni.tone(window + 0.25, 16_000)
    rows = entering(model, processor, "audio", sound)
    assert len(rows) == 10 * window + 3
    assert len(entering(model, processor, "audio", sound[:100])) == 1
    if name == "whisper":
        last = preprocess(sound[16_000:], sampling_rate=16_000, return_tensors="pt").input_features
    else:  # which is normalised as a whole
        last = preprocess(sound, sampling_rate=16_000, return_tensors="pt").input_values[:, 480_000:]
    want = stock(last).last_hidden_state[0, :15]
    tiny.close(rows[-3:].view(15, 16), F.pad(want, (0, 0, 0, 15 - len(want))))


def test_what_cannot_be_taken_is_refused_by_name(parents, tmp_path, monkeypatch):
    publish("vit", tmp_path)
    vit = tmp_path / "vit"
    for options, message in [
        ({"audio_encoder": vit}, r"vit \(vit\) cannot be an audio encoder"),
        ({"vision_encoder": parents / "gpt2"}, r"gpt2 \(gpt2\) cannot be a vision encoder"),
        ({"vision_encoder": parents / "glimmer"}, "glimmer.* cannot be a vision encoder"),
        ({"vision_encoder": vit, "image_tokens": 5}, "square number"),
        ({"vision_encoder": vit, "vision": False}, "leave out"),
        ({"image_tokens": 4}, "there is none"),
    ]:
        with pytest.raises(InputError, match=message):
            oblivion.attach(parents / "llama", tmp_path / "out", **options)
    monkeypatch.setattr(Encoder, "states", lambda self, x: self.model(x[None] * 1.1).last_hidden_state[0])
    with pytest.raises(InputError, match="computes something else"):
        oblivion.attach(parents / "llama", tmp_path / "out", vision_encoder=vit)
    assert list(tmp_path.iterdir()) == [vit]


def test_plain_attach_says_how_large_its_random_towers_are(parents, tmp_path, capsys):
    out = oblivion.attach(parents / "llama", tmp_path / "out", vision=False, audio=omni.MUSE_AUDIO)
    count = oblivion.MuseSparkForCausalLM.from_pretrained(out).model.audio_tower.num_parameters()
    assert f"random towers of {count:,} parameters" in (said := capsys.readouterr().err)
    assert "--audio-encoder" in said


@pytest.fixture(scope="module")
def root(parents, tmp_path_factory):
    """With `fresh`, which sees and hears, and data that names each of two pictures and two tones."""
    root = tmp_path_factory.mktemp("encoders")
    publish("dinov2", root), publish("wav2vec2", root)
    oblivion.attach(
        parents / "llama",
        root / "fresh",
        vision_encoder=root / "dinov2",
        audio_encoder=root / "wav2vec2",
        image_tokens=4,
    )
    rows = []
    for n in (0, 1):
        (root / f"{n}.png").write_bytes(omni.picture_file(np.full((20, 20, 3), 255 * n, np.uint8)))
        (root / f"{n}.mov").write_bytes(omni.media_file(sound=omni.tone(0.2 + 0.1 * n, 16_000, 200 + 900 * n)[None]))
        rows += [{"image": f"{n}.png", "text": "ab"[n]}, {"audio": f"{n}.mov", "text": "cd"[n]}]
    (root / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return root


@pytest.fixture(scope="module")
def trained(root):
    calls, states = [], Encoder.states
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Encoder, "states", lambda *args: calls.append(1) or states(*args))
        oblivion.train(root / "fresh", root / "data.jsonl", root / "trained", epochs=20, batch_size=3)
    assert len(calls) == 4  # once for each file
    return root / "trained"


def test_training_fits_the_projectors_alone_and_text_is_answered_as_before(root, trained, parents):
    before, after = (load_file(folder / "model.safetensors") for folder in (root / "fresh", trained))
    assert {x for x in before if not torch.equal(before[x], after[x])} == {x for x in before if "projectors" in x}
    assert (
        oblivion.eval(trained, root / "data.jsonl")["loss"]
        < oblivion.eval(root / "fresh", root / "data.jsonl")["loss"] - 0.2
    )
    (model, _), ids = load(trained), tiny.ids(2, 9)
    tiny.close(model(ids).logits, tf.AutoModelForCausalLM.from_pretrained(parents / "llama")(ids).logits)
    assert set(oblivion.freeze_pretrained(model)) == {x for x in before if "projectors" in x}


def test_extract_shares_the_projectors_alone(root, trained, tmp_path, command):
    small = oblivion.extract(trained, tmp_path / "small")
    assert all("projectors" in name for name in load_file(small / "projectors.safetensors"))
    command("fuse", small / "recipe.yaml", tmp_path / "again")
    tiny.close(*(load_file(x / "model.safetensors") for x in (tmp_path / "again", trained)), 0)
    assert "oblivion.fuse" in oblivion.card(small, max_new_tokens=2).read_text()

    tiny.scramble(ENCODERS["dinov2"]()[0], seed=1).save_pretrained(shutil.copytree(root / "dinov2", tmp_path / "other"))
    (small / "recipe.yaml").write_text((small / "recipe.yaml").read_text().replace(str(root / "dinov2"), "../other"))
    with pytest.raises(InputError, match="weights are not the same"):
        oblivion.fuse(small / "recipe.yaml", tmp_path / "no")
    tuned = oblivion.train(trained, root / "data.jsonl", tmp_path / "tuned", full=True, learning_rate=0.01)
    with pytest.raises(InputError, match="Share the model whole"):
        oblivion.extract(tuned, tmp_path / "no")
    assert not (tmp_path / "no").exists()


def test_it_hosts_a_fusion_and_a_fusion_takes_encoders(root, trained, fused, parents, tmp_path):
    recipe = {"host": trained, "seams": [tiny.seam("cut", str(parents / "gpt2"), 0, 1, 1)]}
    asked = {"audio": [root / "0.mov"], "images": [root / "1.png"], "max_new_tokens": 6}
    fusion = oblivion.fuse(recipe, tmp_path / "fusion")
    assert oblivion.generate(fusion, "?", **asked) == oblivion.generate(trained, "?", **asked)
    assert "vision tower + audio tower" in str(oblivion.inspect(fusion))
    hearing = oblivion.attach(fused, tmp_path / "hearing", audio_encoder=root / "wav2vec2")
    data = [{"audio": root / "0.mov", "text": "c"}]
    out = oblivion.train(hearing, data, tmp_path / "out", epochs=8)
    assert oblivion.eval(out, data)["loss"] < oblivion.eval(hearing, data)["loss"]
