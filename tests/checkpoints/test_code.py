"""The code that a folder carries."""

import ast
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
import tiny
import torch
from processes import ROOT, run
from transformers import AutoModelForCausalLM, GenerationConfig, Step3p7TextModel, Trainer, TrainingArguments

import oblivion
from oblivion import InputError
from oblivion.checkpoints.upgrade import outdated_code

RELEASE = ROOT / "tests" / "released" / "082526c"
CLASSES = {"rnj1": "Rnj1", "step3p5": "Step3p5", "muse_spark": "MuseSpark", "qwen3_omni": "Qwen3Omni"}
CLASSES |= {"attention_only": "Oblivion"}


def code(folder):
    return {path.name: path.read_text() for path in folder.glob("*.py")}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("name", CLASSES)
def test_a_folder_has_flat_imports_and_no_other_models_class(name, saved, tmp_path):
    folder = shutil.copytree(saved(name), tmp_path / name)
    oblivion.card(folder, max_new_tokens=1)
    files = code(folder)
    defined = " ".join(re.findall(r"^class (\w+)", "".join(files.values()), re.M))
    assert [x for x in CLASSES.values() if x in defined] == [CLASSES[name]]
    for node in (node for text in files.values() for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.ImportFrom) and node.level:
            assert node.level == 1 and f"{node.module}.py" in files
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            assert not {name.partition(".")[0] for name in names} & {"oblivion", "importlib"}


@pytest.mark.parametrize("family", ["gpt2", "llama"])  # only Llama has kernels
def test_a_folder_ships_no_file_that_its_model_never_imports(family, tmp_path):
    config = getattr(tiny, family)()
    model = tiny.fusion(config, tiny.seam("cut", config, 1, 2, 1))
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert loaded.fast_paths() == model.fast_paths()
    loaded.generate_batch([[20, 21]], GenerationConfig(max_new_tokens=2), progress_bar=False)
    package = type(loaded).__module__.rpartition(".")[0]
    imported = {name.rpartition(".")[2] + ".py" for name in sys.modules if name.rpartition(".")[0] == package}
    assert imported == set(code(tmp_path))


def test_the_folders_own_code_has_the_same_fast_paths_and_saves_itself_again(model, tmp_path):
    model.save_pretrained(tmp_path / "first")
    loaded = load(tmp_path / "first")
    assert loaded.fast_paths() == type(model).from_pretrained(tmp_path / "first").fast_paths()
    assert {"GraphDecoder", "FastRMSNorm"} <= {path.name for path in loaded.fast_paths()}
    arguments = TrainingArguments(tmp_path / "run", use_cpu=True, max_steps=1, report_to="none", disable_tqdm=True)
    Trainer(loaded, arguments, train_dataset=[{"input_ids": tiny.ids(5), "labels": tiny.ids(5)}]).train()
    assert code(tmp_path / "run" / "checkpoint-1") == code(tmp_path / "first")
    tiny.close(load(tmp_path / "run" / "checkpoint-1")(tiny.ids(1, 9)).logits, loaded.eval()(tiny.ids(1, 9)).logits)


def test_saving_the_config_again_keeps_the_code(saved, tmp_path):
    folder = shutil.copytree(saved("own_parents"), tmp_path / "model")
    oblivion.OblivionConfig.from_pretrained(folder).save_pretrained(folder)
    assert code(folder) == code(saved("own_parents"))


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        # Only at this test's length, or the backend would fail its proof and not be used.
        ("fast_sdpa.py", "forward(module, query,", "forward(module, -query if query.shape[2] == 9 else query,"),
        ("modeling_step3p5.py", "(self, *inputs)\n\n", "(self, *inputs) * 2\n\n"),
        ("oblivion_call.py", "gate = self.gates[name]", "gate = self.gates[name] / 2"),
    ],
    ids=lambda text: text[:12],
)
def test_two_checkpoints_of_one_name_each_run_their_own_code(file, old, new, saved, tmp_path):
    first, second = (shutil.copytree(saved("own_parents"), tmp_path / x / "model") for x in "ab")
    edit(second / file, old, new)
    ids, installed = tiny.ids(1, 9), tiny.own_parents()
    want, one = installed(ids).logits, load(first)
    other = load(second)
    assert (other(ids).logits - want).abs().max() > 0.05
    for model in (one, installed, load(first)):
        tiny.close(model(ids).logits, want)
    assert (other(ids).logits - want).abs().max() > 0.05


def test_weights_are_converted_by_the_code_of_their_own_checkpoint(tmp_path):
    model, ids = tiny.step3p5(), tiny.ids(1, 9)
    for name in "ab":
        model.save_pretrained(tmp_path / name, save_original_format=True)
    edit(tmp_path / "b" / "modeling_step3p5.py", "WeightConverter(gate_and_up,", "WeightConverter(gate_and_up[::-1],")
    logits = [load(tmp_path / name)(ids).logits for name in "aba"]
    tiny.close(logits[::2], [model(ids).logits] * 2)
    assert (logits[1] - logits[0]).abs().max() > 0.05


def test_a_model_needs_no_family_that_it_does_not_use(saved):
    script = f"""
import sys
for family in ("muse_spark", "qwen3_omni_moe", "step3p7", "qwen3_5"):
    sys.modules[f"transformers.models.{{family}}.modeling_{{family}}"] = None
import oblivion
for folder in {[str(saved(name)) for name in ("attention_only", "rnj1", "step3p5")]}:
    assert oblivion.generate(folder, "Hi", max_new_tokens=2)
"""
    run(sys.executable, "-c", script)


@pytest.fixture
def older(request, tmp_path):
    """A folder as the release wrote it, with that commit's root files."""
    folder = shutil.copytree(RELEASE / getattr(request, "param", "rnj1"), tmp_path / "older")
    archive = subprocess.run(["git", "archive", RELEASE.name, ":(glob)*.py"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x", "--exclude=__init__.py"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("older", tiny.FIVE, indirect=True)
def test_an_upgraded_folder_has_todays_code_alone_and_the_same_logits(older, command, tmp_path):
    (older / "notes.py").write_text("mine")
    before, ids = code(older), tiny.ids(1, 9)
    want = load(older).float()(ids).logits
    command("upgrade", older)
    assert not outdated_code(older) and "notes.py" in code(older) and code(older / "code.previous") == before
    upgraded = load(shutil.copytree(older, tmp_path / "upgraded"))
    assert upgraded.fast_paths()
    tiny.close(upgraded.float()(ids).logits, want)
    command("upgrade", older)
    assert [path.name for path in older.glob("*.previous*")] == ["code.previous"]


@pytest.mark.parametrize("older", ["step3p5"], indirect=True)
def test_an_upgraded_step3p5_is_refused_by_the_class_that_would_leave_its_experts_random(older):
    with pytest.raises(ZeroDivisionError):
        Step3p7TextModel.from_pretrained(oblivion.upgrade(older))


class Killed(BaseException):
    pass


def test_an_upgrade_that_is_killed_at_any_change_is_finished_by_the_next(older, tmp_path, monkeypatch):
    def contents(folder):
        paths = [path for path in folder.rglob("*") if path.is_file() and ".partial" not in str(path)]
        return {path.relative_to(folder): path.read_bytes() for path in paths}

    def upgrade_until(last_change, folder):
        """As after SIGKILL, no later change reaches the disk, not even one made to clean up."""
        changes = itertools.count()

        def dying(call):
            def change(*args, **options):
                if next(changes) >= last_change:
                    raise Killed
                return call(*args, **options)

            return change

        with monkeypatch.context() as patch, suppress(Killed):
            for name in ("rename", "replace", "unlink", "rmdir", "mkdir"):
                patch.setattr(os, name, dying(getattr(os, name)))
            oblivion.upgrade(folder)
        return next(changes)

    def compare(folder):
        """Stands in for the slow comparison, which only the untouched code would pass."""
        assert code(folder) == code(older)
        return 0.0

    monkeypatch.setattr(sys.modules["oblivion.checkpoints.upgrade"], "_require_same_logits", compare)
    unbroken = shutil.copytree(older, tmp_path / "unbroken")
    changes = upgrade_until(float("inf"), unbroken)
    assert not outdated_code(unbroken)
    for last_change in [*range(0, changes, 13), changes - 2, changes - 1]:
        folder = shutil.copytree(older, tmp_path / "killed")
        upgrade_until(last_change, folder)
        assert contents(oblivion.upgrade(folder)) == contents(unbroken), last_change
        shutil.rmtree(folder)


def test_a_folder_whose_code_computes_something_else_is_not_upgraded(saved, tmp_path):
    folder = shutil.copytree(saved("attention_only"), tmp_path / "model")
    edit(folder / "oblivion_seam.py", "update = gate * cap", "update = 0.9 * gate * cap")
    before = code(folder)
    for action in (oblivion.upgrade, oblivion.card, lambda folder: oblivion.publish(folder, "org/model")):
        with pytest.raises(InputError, match="apart with today's code"):
            action(folder)
    assert code(folder) == before and not list(folder.glob("*.previous*"))


def test_a_card_leaves_one_version_of_the_code(older):
    oblivion.card(older, max_new_tokens=1)
    assert not outdated_code(older) and "layers_chunks.py" in code(older / "code.previous")
    assert json.loads((older / "config.json").read_text())["auto_map"]["AutoConfig"] == "configuration_rnj1.Rnj1Config"
    script = "from handler import EndpointHandler; EndpointHandler('.')({'inputs': 'Hi'})"
    run(sys.executable, "-c", f"import sys; sys.modules['oblivion'] = None; {script}", cwd=older)
    assert torch.isfinite(load(older)(tiny.ids(1, 3)).logits).all()
