"""The manual's examples, run as they are printed, on small models."""

import json
import re
import shlex
import shutil
import sys
from functools import partialmethod
from pathlib import Path

import omni
import peft
import pytest
import tiny
import torch
import transformers as tf
import typer
import yaml
from processes import ROOT, blocks, free_port, run

import oblivion
from oblivion.cli.main import app

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
LAUNCHERS = {"accelerate": "accelerate.commands.accelerate_cli", "torchrun": "torch.distributed.run"}


def lines(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in text.splitlines()]


def execute(page, count=None, **names):
    for block in blocks(page, "python")[:count]:
        exec(block, names)
    return names


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working directory with the data that the pages name."""
    monkeypatch.chdir(tmp_path)
    for name, numbers in (("train", range(16)), ("held_out", range(16, 19))):
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"text": f"{n} is a number"}) + "\n" for n in numbers))
    return tmp_path


def loss(folder):
    return oblivion.eval(folder, "held_out.jsonl")["loss"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for program, *words in lines(page):
        if program == "oblivion":
            typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:])


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    for path in re.findall(r"\b(?:benchmarks|examples|launch|recipes)/\w+\.\w+", page.read_text()):
        assert (ROOT / path).exists()


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"docs/(\w+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_the_fine_tuning_guide(here, saved, command):
    shutil.copytree(saved("flagship"), "model")
    for line in lines("fine_tuning.md"):
        command(*line[1:])
    execute("fine_tuning.md")
    assert max(map(loss, ("tuned", "small", "merged"))) < loss("model")


def test_the_harness_in_the_evaluating_guide(here, saved, capsys, monkeypatch):
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.tasks import TaskManager

    shutil.copytree(saved("flagship"), "trained")
    harness = lines("evaluating.md")[-1]
    Path("tasks").mkdir()
    Path("tasks/mine.yaml").write_text(*blocks("evaluating.md", "yaml"))
    monkeypatch.setattr(sys, "argv", [*harness, "--device", "cpu"])
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))  # slow
    cli_evaluate()
    assert re.search(r"\|mine.*bits_per_byte.*\d\.\d", capsys.readouterr().out)


def test_the_keys_in_the_evaluating_guide_are_those_of_eval(here, fused):
    result = oblivion.eval(fused, "held_out.jsonl")
    keys = {*result, *result["models"][0], *result["seams"]["llama"]}
    assert keys <= set(re.findall(r"`(\w+)`", (ROOT / "docs/evaluating.md").read_text()))


def test_the_data_page(here, fused):
    for block in blocks("data.md", "json"):
        Path("rows.jsonl").write_text(block)
        assert oblivion.eval(fused, "rows.jsonl", max_new_tokens=2)["documents"] == 2


def test_the_sharding_guide(here, saved, command):
    shutil.copytree(saved("step3p5"), "model")
    shutil.copytree(ROOT / "launch", "launch")
    loading, script = blocks("sharding.md", "python")
    exec(loading)
    Path("train.py").write_text(script)
    for program, *words in lines("sharding.md"):
        if program == "oblivion":
            command(*words)
        else:
            words[1:1] = ["--main_process_port", free_port()] if program == "accelerate" else ["--local-addr=127.0.0.1"]
            run(sys.executable, "-m", LAUNCHERS[program], *words, ACCELERATE_USE_CPU="true")
    tiny.tokenizer().save_pretrained("sharded")
    with pytest.raises(oblivion.InputError, match="parts that ranks saved"):
        loss("sharded")
    for part in (tf.AutoModelForCausalLM.from_pretrained("sharded", trust_remote_code=True), tiny.tokenizer()):
        part.save_pretrained("whole")
    assert max(loss("tuned"), loss("whole")) < loss("model")
    assert loss("placed") == pytest.approx(loss("model"), abs=1e-5)


def test_the_publishing_guide(here, saved, command, monkeypatch):
    shutil.copytree(saved("rnj1"), "model")
    command(*lines("publishing.md")[0][1:])
    monkeypatch.chdir("model")
    monkeypatch.syspath_prepend(here / "model")
    names = execute("publishing.md")
    del sys.modules["handler"]
    assert names["handler"]({"inputs": "Hello"})[0]["generated_text"]


def test_the_serving_page():
    # The server's example runs in test_serving.py.
    names = execute("serving.md", 1, model=tiny.voting(), tokenizer=tiny.tokenizer())
    assert len(set(names["texts"])) == 2


def test_the_fusions_page():
    assert yaml.safe_load(*blocks("votes.md", "yaml")) == yaml.safe_load((ROOT / "recipes/demo.yaml").read_text())
    assert yaml.safe_load(*blocks("fusions.md", "yaml")) == yaml.safe_load((ROOT / "recipes/cut.yaml").read_text())
    execute("fusions.md", model=tiny.flagship(), ids=tiny.ids(1, 9), dflash=tiny.dflash(), torch=torch)


@pytest.mark.parametrize("name", ["muse_spark", "qwen3_omni"])
def test_the_media_page(name, here, saved):
    Path("cat.jpg").write_bytes(omni.picture_file(omni.pixels(60, 60), "JPEG"))
    model = tf.AutoModelForCausalLM.from_pretrained(saved(name), trust_remote_code=True)
    before = model.lm_head.weight.clone()
    samples = [{"messages": omni.chat(("image", "cat.jpg"))}]
    stock = {name: getattr(tf, name) for name in ("AutoProcessor", "Trainer", "TrainingArguments")}
    assert "pixel_values" in execute("media.md", folder=saved(name), model=model, samples=samples, **stock)["inputs"]
    assert not torch.equal(model.lm_head.weight, before)


def test_the_step3p5_page(here):
    data, arguments = [{"input_ids": x, "labels": x} for x in tiny.ids(2, 9)], tf.TrainingArguments("out", use_cpu=True)
    stock = {"Trainer": tf.Trainer, "LoraConfig": peft.LoraConfig, "oblivion": oblivion}
    names = execute("step3p5.md", model=tiny.step3p5(), ids=tiny.ids(1, 9), data=data, arguments=arguments, **stock)
    assert {len(ranks) for ranks in names["placement"].values()} == {2}


def test_the_readme(here, saved):
    shutil.copytree(saved("flagship"), "fused")
    assert set(execute(ROOT / "README.md")["model"].seams) == {"qwen", "gemma"}
