"""Sharing and editing a trained fusion."""

import pytest
import tiny
import torch
import transformers as tf
import yaml
from safetensors.torch import load_file

import oblivion
from oblivion import InputError
from oblivion.modeling_oblivion import HEAD_MAPS


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def trained(parents, corpus, tmp_path_factory):
    root = tmp_path_factory.mktemp("shared")
    seams = [
        tiny.seam("cut", str(parents / "llama"), 1, 2, 1, gate=0.7),
        {"name": "vote", "donor": parents / "mixtral"},
    ]
    fused = oblivion.fuse({"host": parents / "gpt2", "seams": seams}, root / "fused", calibrate=corpus)
    return oblivion.train(fused, corpus, root / "trained", tokens=600, seq_len=64)


@pytest.fixture
def small(trained, tmp_path, command):
    command("extract", trained, tmp_path / "small")
    return tmp_path / "small"


def edit(small, change):
    recipe = yaml.safe_load((small / "recipe.yaml").read_text())
    change(recipe)
    (small / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return small / "recipe.yaml"


def test_the_small_folder_rebuilds_the_model_bit_for_bit(trained, small, tmp_path):
    full = oblivion.fuse(small / "recipe.yaml", tmp_path / "full")
    tiny.close(weights(full), weights(trained), 0)
    for name in ("config.json", HEAD_MAPS, "generation_config.json"):
        assert (full / name).read_bytes() == (trained / name).read_bytes()
    assert sum(x.stat().st_size for x in small.iterdir()) < (trained / "model.safetensors").stat().st_size / 10
    assert len({x.stat().st_mode for x in (*small.iterdir(), full / "model.safetensors")}) == 1


def test_editing_the_recipe_keeps_the_other_seams_training(trained, small, parents, tmp_path):
    def change(recipe):
        recipe["seams"] = [recipe["seams"][0] | {"gate": 0.3}, tiny.seam("new", str(parents / "gemma"), 0, 1, 0)]

    folders = oblivion.fuse(edit(small, change), tmp_path / "edited"), trained
    edited, whole = map(oblivion.OblivionForCausalLM.from_pretrained, folders)
    ids = tiny.ids(1, 12)
    tiny.close(edited(ids).logits, whole(ids, gates={"cut": 0.3, "vote": 0}).logits)
    assert not torch.allclose(edited(ids).logits, edited(ids, gates=0).logits, atol=0.01)


def test_other_parents_another_place_and_trained_parents_are_refused(trained, small, parents, corpus, tmp_path):
    for part in (tiny.stock(tiny.gpt2(), seed=9), tiny.tokenizer()):
        part.save_pretrained(other := tmp_path / "other")
    with pytest.raises(InputError, match="another host"):
        oblivion.fuse(edit(small, lambda x: x.update(host=str(other))), tmp_path / "out")
    with pytest.raises(InputError, match="trained with after_layer 1"):
        oblivion.fuse(edit(small, lambda x: x["seams"][0].update(after_layer=0)), tmp_path / "out")
    with pytest.raises(InputError, match="own weights were trained"):
        oblivion.extract(oblivion.train(trained, corpus, tmp_path / "lora", lora=True, tokens=300), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_saving_and_attaching_keep_the_calibration(trained, tmp_path):
    tf.AutoModelForCausalLM.from_pretrained(trained, trust_remote_code=True).save_pretrained(tmp_path / "saved")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    oblivion.attach(trained, tmp_path / "seeing", vision=sizes | {"projector_hidden_size": 8}, audio=False)
    assert all(
        (tmp_path / x / HEAD_MAPS).read_bytes() == (trained / HEAD_MAPS).read_bytes() for x in ("saved", "seeing")
    )


def test_a_mergekit_file_is_told_how_to_become_a_recipe(tmp_path):
    (tmp_path / "merge.yaml").write_text("merge_method: passthrough\nslices:\n  - sources: []\n")
    with pytest.raises(InputError, match=r"mergekit.*first_layer"):
        oblivion.fuse(tmp_path / "merge.yaml", tmp_path / "out")
