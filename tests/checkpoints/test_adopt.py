import json
import os
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    Step3p7Config,
    Step3p7ForConditionalGeneration,
    Step3p7TextModel,
)

import oblivion
from oblivion.checkpoints.source import Source


def publish(name, folder, **options):
    """A checkpoint as its authors would publish it: their config, their tensor names, and code of their own."""
    model = getattr(tiny, name)()
    model.save_pretrained(folder, save_original_format=True, **options)
    for path in (*folder.glob("*.py"), folder / "generation_config.json"):
        path.unlink()
    fields = getattr(tiny, f"{name}_fields")() | {"auto_map": {"AutoConfig": "theirs.Config"}}
    (folder / "config.json").write_text(json.dumps(fields))
    (folder / "theirs.py").write_text("raise SystemExit('their code ran')")
    tiny.tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("name", ["rnj1", "step3p5"])
def test_an_adopted_checkpoint_shares_its_weights_and_loads_through_our_code(name, tmp_path):
    model, ids = publish(name, tmp_path / "theirs", max_shard_size="50kB"), tiny.ids(1, 15)
    out = oblivion.adopt(tmp_path / "theirs", tmp_path / "ours")
    shards = list(out.glob("*.safetensors"))
    assert len(shards) > 1
    assert all(shard.samefile(tmp_path / "theirs" / shard.name) for shard in shards)
    loaded = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert type(loaded).__name__ == type(model).__name__
    tiny.close(loaded(ids).logits, model(ids).logits, 1e-6)
    assert AutoTokenizer.from_pretrained(out, trust_remote_code=True)("a").input_ids == tiny.tokenizer()("a").input_ids


@pytest.mark.parametrize("name", ["rnj1", "step3p5"])
def test_saving_over_an_adopted_folder_spares_the_original(name, tmp_path):
    publish(name, tmp_path / "theirs")
    before = (tmp_path / "theirs" / "model.safetensors").read_bytes()
    out = oblivion.adopt(tmp_path / "theirs", tmp_path / "ours")
    tiny.scramble(getattr(tiny, name)(), seed=3).save_pretrained(out)
    assert (tmp_path / "theirs" / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("host", ["rnj1", "step3p5"])
def test_published_checkpoints_fuse_as_host_and_donor(host, tmp_path):
    models = {name: publish(name, tmp_path / name) for name in ("rnj1", "step3p5")}
    seams = [tiny.seam(name, str(tmp_path / name), 1, 2, 1) for name in models]
    out = oblivion.fuse({"host": str(tmp_path / host), "seams": seams}, tmp_path / "fused")
    fused, ids = AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True), tiny.ids(1, 15)
    tiny.close(fused(ids).logits, models[host](ids).logits, 1e-6)
    for name, model in models.items():
        tiny.close(fused.seams[name].block.layers[2].state_dict(), model.model.layers[2].state_dict(), 0)
    assert oblivion.inspect(out).cache_bytes


def test_an_adopted_model_outlives_an_original_on_another_disk(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("Invalid cross-device link")

    publish("rnj1", tmp_path / "theirs")
    weights = (tmp_path / "theirs" / "model.safetensors").read_bytes()
    monkeypatch.setattr(os, "link", refuse)
    out = oblivion.adopt(tmp_path / "theirs", tmp_path / "ours")
    shutil.rmtree(tmp_path / "theirs")
    assert (out / "model.safetensors").read_bytes() == weights


def test_step3p5_never_loads_with_random_experts(saved, tmp_path):
    model = publish("step3p5", tmp_path / "theirs")
    adopted = oblivion.adopt(tmp_path / "theirs", tmp_path / "ours")
    for folder in (adopted, saved("step3p5")):
        for options in ({}, {"trust_remote_code": True}, {"experts_implementation": "eager"}):
            with pytest.raises(ZeroDivisionError):
                Step3p7TextModel.from_pretrained(folder, **options)
        for auto_class in (AutoModel, AutoModelForCausalLM):
            with pytest.raises(ValueError, match=r"custom code|Unrecognized configuration"):
                auto_class.from_pretrained(folder, trust_remote_code=False)
        assert AutoTokenizer.from_pretrained(folder)("a").input_ids == tiny.tokenizer()("a").input_ids

    # vLLM reads the file with Transformers' config class, and the tensors by their published names, as this does.
    text = AutoConfig.from_pretrained(adopted, trust_remote_code=False)
    text.query_pre_attn_scalar = text.head_dim  # vLLM scales by the head's size
    vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    config = Step3p7Config(text_config=text, vision_config=vision, image_token_id=4)
    stock, ids = Step3p7ForConditionalGeneration.from_pretrained(adopted, config=config), tiny.ids(1, 15)
    tiny.close(stock(ids).logits, model(ids).logits)


def test_rnj1_stops_on_its_tokenizers_end_token_and_takes_a_stored_head(tmp_path):
    model = publish("rnj1", tmp_path / "theirs")
    generation = {"eos_token_id": 77, "pad_token_id": 78, "cache_implementation": "hybrid", "_from_model_config": True}
    (tmp_path / "theirs" / "generation_config.json").write_text(json.dumps(generation))
    weights = load_file(file := tmp_path / "theirs" / "model.safetensors")
    save_file(
        {name: x.clone() for name, x in weights.items()} | {"lm_head.weight": model.lm_head.weight.detach()}, file
    )
    loaded = AutoModelForCausalLM.from_pretrained(
        oblivion.adopt(file.parent, tmp_path / "ours"), trust_remote_code=True
    )
    settings = loaded.generation_config
    assert (settings.eos_token_id, settings.pad_token_id, settings.cache_implementation) == (2, 0, None)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)


def test_an_unknown_architecture_is_refused_with_the_known_ones(parents, tmp_path):
    with pytest.raises(oblivion.InputError, match=r"'llama'.*RNJ-1, Step-3\.5"):
        oblivion.adopt(parents / "llama", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_without_its_draft_layers_is_refused(tmp_path):
    publish("step3p5", tmp_path / "theirs")
    weights = load_file(file := tmp_path / "theirs" / "model.safetensors")
    save_file({name: x.clone() for name, x in weights.items() if ".layers.5." not in name}, file)
    with pytest.raises(oblivion.InputError, match=r"lacks tensors.*layers\.5\."):
        oblivion.adopt(file.parent, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_published_model_with_no_end_token_and_a_template_in_json_chats_and_stops(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3_omni"), tmp_path / "published")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (folder / "generation_config.json").write_text('{"eos_token_id": null}')
    tokenizer = Source(folder).tokenizer()
    adopted = oblivion.Qwen3OmniForCausalLM.from_pretrained(oblivion.adopt(folder, tmp_path / "adopted"))
    assert tokenizer.chat_template == template
    assert adopted.generation_config.eos_token_id == tokenizer.eos_token_id is not None
