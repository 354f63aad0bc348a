"""What a release wrote still opens, and programs written against it still run. record.py made the files."""

import json
import shutil
from pathlib import Path

import interface
import omni
import pytest
import tiny
import torch
from record import RUN, calibrated
from safetensors.torch import load_file
from transformers import AutoTokenizer

import oblivion

RELEASE = Path(__file__).with_name("082526c")
THEN = json.loads((RELEASE / "interface.json").read_text())


def weights(folder):
    return load_file(folder / "model.safetensors")


def takes_the_same_calls(now, then):
    positional = [name for name, (kind, _) in then.items() if kind.startswith("POSITIONAL")]
    assert list(now)[: len(positional)] == positional
    assert {name: now.get(name) for name in then} == then
    assert all(
        default is not None or kind.startswith("VAR") for kind, default in map(now.get, now.keys() - then.keys())
    )


@pytest.mark.parametrize("name", THEN["functions"])
def test_a_function_takes_the_same_calls(name):
    takes_the_same_calls(interface.arguments(getattr(oblivion, name)), THEN["functions"][name])


@pytest.mark.parametrize("name", THEN["classes"])
def test_a_class_keeps_its_members(name):
    cls = getattr(oblivion, name)
    assert set(THEN["fields"].get(name, [])) <= set(getattr(cls, "__dataclass_fields__", []))
    for member, then in THEN["classes"][name].items():
        assert hasattr(cls, member)
        if then is not None:
            takes_the_same_calls(interface.arguments(getattr(cls, member)), then)


@pytest.mark.parametrize("name", THEN["commands"])
def test_a_command_keeps_its_flags(name):
    now, then = interface.describe()["commands"][name], THEN["commands"][name]
    assert {flag: now.get(flag) for flag in then} == then
    assert not [flag for flag in now.keys() - then.keys() if now[flag][0]]


@pytest.mark.parametrize("name", tiny.FIVE)
def test_a_checkpoint_gives_the_same_logits(name):
    folder = RELEASE / name
    model_class = getattr(oblivion, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, report = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    inputs = {"input_ids": tiny.ids(1, 12)}
    if "audio" in model.input_modalities:
        chat = omni.chat(("image", omni.pixels(30, 30)), ("audio", omni.tone(0.2, 16_000)))
        tokenizer = AutoTokenizer.from_pretrained(folder, config=model.config)
        inputs = type(omni.processor_for(model))(tokenizer=tokenizer).apply_chat_template(chat, **omni.PROMPT)
    tiny.close(model(**inputs).logits[:, -6:], load_file(folder / "expected.tensors")["logits"])
    assert oblivion.generate(folder, "Hello", max_new_tokens=3)


def test_a_recipe_gives_the_same_fusion(tmp_path):
    fused = calibrated(RELEASE, tmp_path / "fused")
    tiny.close(weights(fused), weights(RELEASE / "fused") | load_file(RELEASE / "calibrated.tensors"), 2e-3)
    now, then = (oblivion.OblivionConfig.from_pretrained(x).seams[0] for x in (fused, RELEASE / "fused"))
    assert now.to_dict() == then.to_dict()


def test_a_cut_off_run_ends_as_it_would_have(tmp_path, capsys):
    fused = shutil.copytree(RELEASE / "fused", tmp_path / "fused")
    settings = shutil.copytree(RELEASE / "trained.run", tmp_path / "trained.run") / "run.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"model": str(fused.resolve())}))
    ended = weights(oblivion.train(fused, RELEASE / "data.jsonl", tmp_path / "trained", **RUN))
    assert "Resuming from" in capsys.readouterr().err
    want = load_file(RELEASE / "trained.tensors")
    tiny.close({name: ended[name] for name in want}, want)
