import inspect
import json
import re
from unittest import mock

import pytest
import tiny
import torch
import transformers as tf
import typer
import yaml
from processes import ROOT

import oblivion
from oblivion.cli.main import app


def greedy(folder, ids, new):
    model = tf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    return tiny.tokenizer().decode(model.generate(torch.tensor([ids]), max_new_tokens=new)[0, len(ids) :], True)


def test_fuse_train_eval_and_generate(command, recipe, corpus, tmp_path):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    fused, trained = tmp_path / "fused", tmp_path / "trained"
    command("fuse", tmp_path / "recipe.yaml", fused, "--calibrate", corpus)
    command("train", fused, "--data", corpus, "--out", trained, "--tokens", 4000, "--activation-checkpointing")
    scores = json.loads(command("eval", trained, "--data", corpus, "--json"))
    assert scores["loss"] < scores["host_loss"] - 0.3
    assert f"{scores['host_loss']:.4f}" in command("eval", trained, "--data", corpus)
    want = greedy(trained, tiny.tokenizer()("the 7").input_ids, 9)
    assert command("generate", trained, "the 7", "--raw", "--max-new-tokens", 9) == want + "\n"


def test_chat_remembers_earlier_turns_until_cleared(command, fused):
    def answer(*contents):
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
        return greedy(fused, tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True).input_ids, 4)

    said = command("chat", fused, "--max-new-tokens", 4, typed=f"Hi\n\nMore\n{'x' * 99}\n/clear\nMore\n/exit\nNo\n")
    assert said == f"{answer('Hi')}\n{answer('Hi', answer('Hi'), 'More')}\n{answer('More')}\n"


def test_inspect_draws_a_recipe_and_its_model_alike(command, recipe, fused, tmp_path):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    drawing = command("inspect", fused)
    assert drawing == command("inspect", tmp_path / "recipe.yaml")
    assert drawing.index("layers 0-1") < drawing.index("donor layers 1-2") < drawing.index("layer 2:")


def test_inspect_counts_what_a_real_run_holds(tmp_path):
    model = tiny.flagship()
    model.config.save_pretrained(tmp_path)
    held = []
    for layer in model(tiny.ids(1, 50)).cache.layers[:-1]:  # the last holds no tensors
        attention = hasattr(layer, "keys")
        held += [layer.keys, layer.values] if attention else [layer.conv_states[0], layer.recurrent_states[0]]
    report = oblivion.inspect(tmp_path, context=50)
    assert report.cache_bytes == sum(tensor.nbytes for tensor in held)
    assert report.parameters == sum(report.parameters_by_part.values()) == model.num_parameters()
    assert report.weight_bytes == 4 * report.parameters


def test_bad_input_is_one_line_with_no_traceback(command, fused, corpus, tmp_path):
    for arguments, message in [
        (["fuse", tmp_path / "[red]none.yaml", tmp_path / "out"], "[red]none.yaml does not exist"),
        (["eval", tmp_path, "--data", corpus], "has no config.json"),
        (["eval", fused, "--data", tmp_path], "holds no text"),
        (["train", fused, "--data", corpus, "--out", tmp_path], "already exists"),
        (["generate", fused, ""], "prompt is empty"),
        (["generate", fused, "a", "--temperature", -1], "temperature must be above 0"),
    ]:
        (line,) = command(*arguments, status=1).splitlines()
        assert line.startswith("Error: ")
        assert message in line


def test_the_help_for_fuse_shows_the_demos_recipe(command):
    recipe = re.search(r"^ +host: .*?donor: \S+", command("fuse", "--help"), re.S | re.M).group()
    assert yaml.safe_load(recipe) == yaml.safe_load((ROOT / "recipes/demo.yaml").read_text())


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_a_command_hands_every_option_to_its_function_with_the_same_default(name, command, monkeypatch):
    signature = inspect.signature(getattr(oblivion, name))
    function = mock.Mock(return_value=mock.Mock() if name == "scan" else {})
    monkeypatch.setitem(vars(oblivion), name, function)
    parameters = typer.main.get_command(app).commands[name].params
    words = ["--json"] if name == "eval" else []
    for parameter in parameters:
        if parameter.required:
            words += ["1"] if parameter.param_type_name == "argument" else [parameter.opts[0], "1"]
    command(name, *words)

    passed = signature.bind(*function.call_args.args, **function.call_args.kwargs).arguments
    options = {"host" if x.name == "address" else x.name: x for x in parameters if x.name != "as_json"}
    assert passed.keys() - {"stream"} == options.keys()
    for option, parameter in options.items():
        if not parameter.required and (name, option) != ("scan", "out"):  # in Python, no recipe is written by default
            assert (() if passed[option] == [] else passed[option]) == signature.parameters[option].default, option
