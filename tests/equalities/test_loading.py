import json
import re
import shutil
import sys

import pytest
import tiny
import torch
from processes import SCRIPTS, run
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

import oblivion


def tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def test_a_folder_loads_alone_as_a_hub_snapshot_and_after_a_second_save(tmp_path):
    ids, commit = tiny.ids(1, 20), "c0ffee" * 6 + "abcd"
    for name, build in tiny.MODELS.items():
        model = build()
        model.save_pretrained(tmp_path / name)
        save_file({"ids": ids, "logits": model(ids).logits.detach()}, tmp_path / f"{name}.safetensors")
        repo = tmp_path / "hub" / f"models--someone--{name}"
        shutil.copytree(tmp_path / name, repo / "snapshots" / commit)
        (repo / "refs").mkdir()
        (repo / "refs" / "main").write_text(commit)
    hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_MODULES_CACHE": str(tmp_path / "code")}
    said = run(sys.executable, SCRIPTS / "load_alone.py", tmp_path, *tiny.MODELS, cwd=tmp_path, **hub)
    assert said.count("loaded") == len(tiny.MODELS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_tensor_comes_back_bit_for_bit(model, dtype, tmp_path):
    model = tiny.scramble(type(model)._from_config(model.config, dtype=dtype))
    model.save_pretrained(tmp_path, max_shard_size="100kB")
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.dtype == dtype
    torch.testing.assert_close(tensors(loaded), tensors(model), atol=0, rtol=0)
    assert {x.dtype for name, x in tensors(loaded).items() if "inv_freq" in name} == {torch.float32}


@pytest.mark.parametrize("fault", ["missing", "misshapen"])
def test_a_bad_tensor_is_named(model, fault, tmp_path):
    model.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    name = [name for name in weights if "down_proj" in name][-1]
    if fault == "missing":
        del weights[name]
    else:
        weights[name] = weights[name][1:]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=re.escape(name)):
        type(model).from_pretrained(tmp_path)


def test_a_later_format_is_refused(model, tmp_path):
    model.save_pretrained(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    assert fields["format_version"] == (3 if fields["model_type"] == "oblivion" else 1)
    later = {"oblivion": 4, "oblivion_attached": 3}.get(fields["model_type"], 2)
    (tmp_path / "config.json").write_text(json.dumps(fields | {"format_version": later}))
    with pytest.raises(ValueError, match=f"format_version {later}"):
        type(model).from_pretrained(tmp_path)


def unsplittable_parts(module, whole_classes, prefix=""):
    for name, child in module.named_children():
        has_own_weights = list(child.parameters(recurse=False)) or list(child.buffers(recurse=False))
        if type(child).__name__ in whole_classes or has_own_weights:
            yield prefix + name
        else:
            yield from unsplittable_parts(child, whole_classes, f"{prefix}{name}.")


@pytest.mark.parametrize("split", ["even", "odd", "auto"])
def test_disk_offload_gives_the_unsplit_logits(model, split, tmp_path):
    model.save_pretrained(tmp_path / "model")
    parts = unsplittable_parts(model, model._no_split_modules)
    places = {name: "disk" if n % 2 == (split == "odd") else "cpu" for n, name in enumerate(parts)}
    for head, table in model.all_tied_weights_keys.items():
        places[next(part for part in places if head.startswith(f"{part}."))] = places[table.removesuffix(".weight")]
    budget = {"cpu": model.get_memory_footprint() * 2 // 3}
    options = {"device_map": "auto", "max_memory": budget} if split == "auto" else {"device_map": places}
    loaded = type(model).from_pretrained(tmp_path / "model", offload_folder=tmp_path / "offload", **options)
    assert "disk" in loaded.hf_device_map.values()
    ids = tiny.ids(2, 14)
    tiny.close(loaded(ids).logits, model(ids).logits)
    assert torch.equal(loaded.generate(ids, max_new_tokens=3), model.generate(ids, max_new_tokens=3))


def test_kernels_come_from_the_hub_only_when_asked(saved, parents, corpus, monkeypatch):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda model, wanted, *rest: asked.append(wanted))
    oblivion.Rnj1ForCausalLM.from_pretrained(saved("rnj1"))
    oblivion.eval(parents / "llama", corpus)
    oblivion.Rnj1ForCausalLM.from_pretrained(saved("rnj1"), use_kernels=True)
    assert asked == [False, False, True]


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("rnj1", "model.layers.0.self_attn.q_proj.weight"),
        ("step3p5", "model.layers.2.moe.gate_proj.weight"),
        ("muse_spark", "lm_head.weight"),
        ("qwen3_omni", "thinker.model.layers.0.mlp.experts.0.gate_proj.weight"),
    ],
)
def test_the_original_format_is_the_same_for_a_model_that_was_loaded_from_ours(name, published, tmp_path):
    (model := tiny.MODELS[name]()).save_pretrained(tmp_path / "ours")
    model.save_pretrained(tmp_path / "built", save_original_format=True)
    type(model).from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "loaded", save_original_format=True)
    built, loaded = (load_file(tmp_path / x / "model.safetensors") for x in ("built", "loaded"))
    assert published in loaded
    torch.testing.assert_close(loaded, built, atol=0, rtol=0)
