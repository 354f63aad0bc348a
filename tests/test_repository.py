"""The repository as a Hub model repo, and as a package."""

import ast
import graphlib
import json
import sys
import zipfile
from pathlib import Path

import pytest
import tiny
import torch
from processes import run
from transformers import AutoConfig, AutoModelForCausalLM

from oblivion.fusing.recipe import read_recipe

ROOT = Path(__file__).parents[1]
LAYERS = ["", "utils", "integrations", "fast", "checkpoints", "data", "evaluating", "fusing", "training", "serving"]
LAYERS += ["inspecting", "publishing", "distilling", "cli", "vllm_plugin"]
SOURCE = [path for layer in LAYERS for path in (ROOT / layer).glob("*.py") if path.name != "__init__.py"]
OWNERS = ["oblivion", "rnj1", "step3p5", "muse_spark", "qwen3_omni", "attached"]


def level(path):
    return 0 if path.parent == ROOT else LAYERS.index(path.parent.name)


def test_the_flagship_builds_from_the_root_as_its_recipe_says():
    config = AutoConfig.from_pretrained(ROOT, trust_remote_code=True)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=True)
    recipe = read_recipe(ROOT / "recipes" / "oblivion.yaml")
    assert config.host == recipe.host
    for seam, wanted in zip(config.seams, recipe.seams, strict=True):
        assert {name: x for name, x in wanted.settings().items() if x is not None}.items() <= vars(seam).items()
    read_per_token = (model.host.model.language_model.layers, model.host.lm_head, model.seams)
    assert round(sum(x.numel() for part in read_per_token for x in part.parameters()) / 1e9, 1) == 38.6
    assert model.host.model.vision_tower.num_parameters() > 1.8e9
    assert model.dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["voting", "own_parents", "omni_host"])
def test_the_root_as_remote_code_builds_every_kind_of_fusion(name):
    installed = tiny.MODELS[name]()
    fields = installed.config.to_dict() | {"auto_map": json.loads((ROOT / "config.json").read_text())["auto_map"]}
    config = type(AutoConfig.from_pretrained(ROOT, trust_remote_code=True)).from_dict(fields)
    config.name_or_path = ROOT
    model = AutoModelForCausalLM.from_config(config, trust_remote_code=True).eval()
    assert type(model).__module__.startswith("transformers_modules")
    model.load_state_dict(installed.state_dict())
    tiny.close(model(tiny.ids(2, 9)).logits, installed(tiny.ids(2, 9)).logits)


def test_the_weightless_root_says_how_to_make_weights():
    with pytest.raises(OSError, match="oblivion fuse"):
        AutoModelForCausalLM.from_pretrained(ROOT, trust_remote_code=True)


def imports_of(path):
    """Our own files that this one imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            yield from [base / f"{x.name}.py" for x in node.names] if base.is_dir() else [base.with_suffix(".py")]


def test_folders_import_downwards_only_and_nothing_imports_in_a_circle():
    graph = {path: set(imports_of(path)) for path in SOURCE}
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(LAYERS[1:])
    for path, imported in graph.items():
        assert all(x in graph and level(x) <= level(path) for x in imported), path
    del graph[ROOT / "base_parts.py"]  # it imports each model only when that is asked for
    graphlib.TopologicalSorter(graph).prepare()


def test_a_models_files_import_no_other_models():
    for path in ROOT.glob("*.py"):
        owners = {name for x in (path, *imports_of(path)) for name in OWNERS if name in x.stem}
        lists_all_models = path.name in ("__init__.py", "base_parts.py")
        assert lists_all_models or owners == {name for name in OWNERS if name in path.stem}, path


def test_the_wheel_runs_the_main_job_outside_the_checkout(recipe, corpus, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert not [name for name in wheel.namelist() if "tests" in name]
        wheel.extractall(tmp_path / "site")
    script = f"""
import oblivion, transformers
assert "site" in oblivion.__file__
oblivion.train(oblivion.fuse({recipe}, "fused"), {str(corpus)!r}, "trained", tokens=200)
load = transformers.AutoModelForCausalLM.from_pretrained
print(type(load("trained", trust_remote_code=True)).__module__.partition(".")[0])
oblivion.register()
print(type(load("trained")).__module__)
"""
    said = run(sys.executable, "-c", script, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert said.split() == ["transformers_modules", "oblivion.modeling_oblivion"]
