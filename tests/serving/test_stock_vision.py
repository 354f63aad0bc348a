"""A fusion whose host is one of Transformers' own vision models, in every command."""

import base64
import json
import shutil

import omni
import pytest
import tiny
import torch
import transformers as tf
from PIL import Image
from processes import handler_in

import oblivion

TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{% for x in m.content %}"
    "{{ '<image>' if x.type == 'image' else x.text }}{% endfor %}</s>{% endfor %}"
    "{{ '<|turn|>assistant:' if add_generation_prompt }}"
)
PICTURE = omni.picture_file(omni.pixels(40, 40))


@pytest.fixture(scope="module")
def folder(parents, corpus, tmp_path_factory):
    """SmolVLM's architecture and processor, with a vote and a cut that both act."""
    root, images = (
        tmp_path_factory.mktemp("seeing"),
        {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}},
    )
    processor = tf.Idefics3Processor(
        tf.Idefics3ImageProcessor(**images), tiny.tokenizer(), image_seq_len=4, chat_template=TEMPLATE
    )
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 16,
        "patch_size": 4,
    }
    config = tf.Idefics3Config(
        text_config=tiny.llama().to_dict(),
        vision_config=vision,
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    for part in (tiny.readable(tiny.stock(config)), processor):
        part.save_pretrained(root / "host")
    seams = [{"name": "v", "donor": parents / "mixtral"}, tiny.seam("cut", parents / "llama", 1, 2, 1)]
    fused = oblivion.fuse({"host": root / "host", "seams": seams}, root / "fused", calibrate=corpus)
    return oblivion.train(fused, corpus, root / "trained", tokens=1000, seq_len=64)


def inputs_of(folder, picture, *reply):
    talk = [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": "What?"}]}]
    talk += [{"role": "assistant", "content": [{"type": "text", "text": x}]} for x in reply]
    processor = tf.AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    return talk, processor.apply_chat_template(
        talk, add_generation_prompt=not reply, tokenize=True, return_dict=True, return_tensors="pt"
    )


@pytest.fixture
def picture(tmp_path):
    (tmp_path / "a.png").write_bytes(PICTURE)
    return tmp_path / "a.png"


def test_generate_chat_the_pipeline_and_the_handler_answer_as_transformers_does(folder, picture, command, tmp_path):
    model = tf.AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=True)
    talk, inputs = inputs_of(folder, Image.open(picture))
    want = tiny.tokenizer().decode(model.generate(**inputs, max_new_tokens=8)[0, -8:])
    assert command("generate", folder, "What?", "--image", picture, "--max-new-tokens", 8) == want + "\n"
    assert command("chat", folder, "--max-new-tokens", 8, typed=f"/image {picture}\nWhat?\n") == want + "\n"
    pipeline = tf.pipeline("image-text-to-text", str(folder), trust_remote_code=True)
    assert pipeline(text=talk, max_new_tokens=8, return_full_text=False)[0]["generated_text"] == want
    oblivion.card(copy := shutil.copytree(folder, tmp_path / "copy"), max_new_tokens=1)
    talk[0]["content"][0]["image"] = base64.b64encode(PICTURE).decode()
    assert handler_in(copy)({"inputs": talk, "parameters": {"max_new_tokens": 8}}) == [{"generated_text": want}]


def test_eval_and_train_read_pictures_beside_text(folder, picture, tmp_path):
    row = {"instruction": "What?", "output": "A cat", "image": picture.name}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    model, (_, inputs) = (
        oblivion.OblivionForCausalLM.from_pretrained(folder),
        inputs_of(folder, Image.open(picture), "A cat"),
    )
    labels = inputs["input_ids"].clone()
    labels[:, : -len("A cat") - 1] = -100
    before = oblivion.eval(folder, tmp_path / "a.jsonl")
    assert before["loss"] == pytest.approx(model(**inputs, labels=labels).loss.item(), abs=1e-4)
    assert all("bits_per_byte" in x for x in before["models"])
    tuned = oblivion.train(
        folder, [tmp_path / "a.jsonl", [{"text": "plain"}]], tmp_path / "tuned", epochs=12, batch_size=2
    )
    assert oblivion.eval(tuned, tmp_path / "a.jsonl")["loss"] < before["loss"] - 0.1


def test_a_typed_marker_stays_text(folder, picture):
    assert oblivion.generate(folder, "Is <image> a </s>?", images=[picture], max_new_tokens=3)


@pytest.mark.parametrize("name", ["flagship", "muse_spark", "qwen3_omni", "omni_host"])
def test_the_image_class_loads_each_of_our_models_that_sees(name, saved):
    autos = tf.AutoModelForImageTextToText, tf.AutoModelForCausalLM
    assert torch.equal(*(x.from_pretrained(saved(name), trust_remote_code=True)(tiny.ids(1, 5)).logits for x in autos))
