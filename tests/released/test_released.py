"""What a release wrote still opens, and programs that follow its docs still run. record.py made the files."""

import inspect
import json
import re
import shutil
from operator import attrgetter
from pathlib import Path

import numpy as np
import omni
import pytest
import tiny
import torch
import typer
import yaml
from safetensors.torch import load_file
from transformers import AutoTokenizer
from writers import CUT_OFF_STEP, RUN, before_each_step, in_float32, last_logits, load, media_inputs, stitches_in

import oblivion
from oblivion.cli.main import app
from oblivion.training import schedule
from oblivion.training.held_out import HeldOut

HERE = Path(__file__).parent
FIRST = HERE / "082526c"
SECOND = HERE / "eeb53b5"
RUNS = {1: HERE / "8cafc01", 2: FIRST, 3: SECOND}  # by their format
DOCUMENTED = yaml.safe_load((SECOND / "documented.yaml").read_text())


def weights(folder):
    return load_file(folder / "model.safetensors")


def expected_logits(folder):
    return load_file(folder / "expected.tensors")["logits"]


@pytest.mark.parametrize("line", DOCUMENTED["commands"])
def test_a_documented_command_parses(line):
    name, *words = line.split()
    typer.main.get_command(app).commands[name].make_context(name, words)


@pytest.mark.parametrize("call", DOCUMENTED["calls"])
def test_a_documented_call_binds(call):
    name, *arguments = re.findall(r"\w+=?", call)
    positional = [argument for argument in arguments if not argument.endswith("=")]
    keywords = {argument[:-1]: None for argument in arguments if argument.endswith("=")}
    inspect.signature(getattr(oblivion, name)).bind(*positional, **keywords)


@pytest.mark.parametrize("name", DOCUMENTED["names"])
def test_a_documented_name_exists(name):
    assert attrgetter(name)(oblivion)


@pytest.mark.parametrize("name", tiny.FIVE)
def test_a_checkpoint_gives_the_same_logits(name):
    folder = FIRST / name
    model = load(folder)
    inputs = {"input_ids": tiny.ids(1, 12)}
    if "audio" in model.input_modalities:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=model.config)
        inputs = media_inputs(type(omni.processor_for(model))(tokenizer=tokenizer))
    tiny.close(model(**inputs).logits[:, -6:], expected_logits(folder))
    assert oblivion.generate(folder, "Hello", max_new_tokens=3)


@pytest.mark.parametrize(("name", "seam"), [("vote", "voter"), ("anchored_cut", "llama"), ("writer", "writer")])
def test_each_kind_of_seam_gives_the_same_logits(name, seam):
    folder = SECOND / name
    assert list(load(folder).seams) == [seam]
    tiny.close(last_logits(folder), expected_logits(folder))
    host_logits = last_logits(folder, gates=0.0)
    assert (host_logits.log_softmax(-1) - expected_logits(folder).log_softmax(-1)).abs().max() > 0.1


def test_a_model_with_encoders_and_its_processor_give_the_same_logits():
    tiny.close(last_logits(SECOND / "encoders"), expected_logits(SECOND / "encoders"))


@pytest.mark.parametrize("name", ["extracted_seams", "extracted_projectors"])
def test_an_extract_folder_rebuilds_its_model(name, tmp_path):
    rebuilt = oblivion.fuse(SECOND / name / "recipe.yaml", tmp_path / "rebuilt")
    tiny.close(last_logits(rebuilt), expected_logits(SECOND / name))


def test_a_recipe_gives_the_same_fusion(tmp_path):
    with in_float32():
        fused = oblivion.fuse(FIRST / "recipe.yaml", tmp_path / "fused", calibrate=FIRST / "data.jsonl")
    tiny.close(weights(fused), weights(FIRST / "fused") | load_file(FIRST / "calibrated.tensors"), 2e-3)
    now, then = (oblivion.OblivionConfig.from_pretrained(x).seams[0] for x in (fused, FIRST / "fused"))
    assert now.to_dict() == then.to_dict()


def resume(version, tmp_path):
    """Finish a copy of the cut-off run of that format, and return the trained folder."""
    release = RUNS[version]
    fused = shutil.copytree(release / "fused", tmp_path / "fused")
    settings = shutil.copytree(release / "trained.run", tmp_path / "trained.run") / "run.json"
    settings.write_text(settings.read_text().replace('"FUSED"', json.dumps(str(fused.resolve()))))
    assert json.loads(settings.read_text())["format_version"] == version
    return oblivion.train(fused, release / "data.jsonl", tmp_path / "trained", **RUN)


@pytest.mark.parametrize("version", RUNS)
def test_a_cut_off_run_takes_up_its_checkpoint_exactly_and_goes_on_learning(version, tmp_path):
    steps, taken_up = [], []

    def watch(step, optimizer):
        if not steps:
            for weight, state in optimizer.state.items():
                taken_up.append({kind: x.detach().clone() for kind, x in ({"weight": weight} | state).items()})
        steps.append(step)

    with before_each_step(watch):
        trained = resume(version, tmp_path)

    checkpoint = RUNS[version] / "trained.run" / f"checkpoint-{CUT_OFF_STEP}"
    steps_then = json.loads((checkpoint / "trainer_state.json").read_text())["max_steps"]
    steps_now = steps[-1] + 1  # other rows are held out now, which may pack into one step less
    assert steps_now in (steps_then, steps_then - 1)
    assert steps == list(range(CUT_OFF_STEP * steps_now // steps_then, steps_now))
    saved_weights = load_file(checkpoint / "trained-0.safetensors")
    saved_state = load_file(checkpoint / "optimizer-0.safetensors")
    for name, weight in saved_weights.items():
        saved = {kind: saved_state[f"{name}.{kind}"] for kind in ("step", "exp_avg", "exp_avg_sq")} | {"weight": weight}
        assert any(all(torch.equal(live[kind], saved[kind]) for kind in saved) for live in taken_up), name

    at_checkpoint = load(tmp_path / "fused")
    at_checkpoint.load_state_dict(saved_weights, strict=False)
    text = tiny.tokenizer()("the 7 thin tins make 49. the 7 thin tins", return_tensors="pt").input_ids
    assert load(trained)(text, labels=text).loss < at_checkpoint(text, labels=text).loss


def test_a_cut_off_run_of_format_3_ends_as_it_would_have_on_the_same_rows(tmp_path, capsys, monkeypatch):
    """That release held out row 24, a piece of a document. Today a whole one is held out, so the rows would differ."""
    monkeypatch.setattr(schedule, "choose_held_out", lambda *args: HeldOut(np.array([24])))
    ended = stitches_in(resume(3, tmp_path))
    said = capsys.readouterr().err
    assert "Resuming from" in said and "Could not verify" not in said
    assert any("gate_stitch" in name for name in ended)  # which the anchor adds
    tiny.close(ended, load_file(SECOND / "trained.tensors"))
