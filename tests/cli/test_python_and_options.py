"""Loaded models and data sets in place of paths, and the options that several commands share."""

import json

import datasets
import pytest
import tiny
import torch
import transformers as tf

import oblivion
from oblivion import InputError
from oblivion.data.rows import collate

ROWS = [{"text": f"the {n} thin tins"} for n in range(6)]


def load(folder):
    return tf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


def test_loaded_models_and_rows_do_for_paths(parents, tmp_path):
    host, donor = load(parents / "gpt2"), (tiny.stock(tiny.llama()), tiny.tokenizer())
    recipe = {"host": host, "seams": [tiny.seam("cut", donor, 1, 2, 1)]}
    fused = oblivion.fuse(recipe, tmp_path / "fused", calibrate=datasets.Dataset.from_list(ROWS))
    model, before = load(fused), oblivion.eval(fused, ROWS)["loss"]
    trained = oblivion.train(model, ROWS, tmp_path / "trained", epochs=8)
    assert oblivion.eval(model, ROWS)["loss"] == before > oblivion.eval(trained, ROWS)["loss"]
    model.seams["cut"].output_stitch.bias.data.normal_()  # what counts is the model in memory
    assert oblivion.eval(model, ROWS)["loss"] != before == oblivion.eval(model, ROWS, gates=0)["loss"]
    assert model.config.seams[0].gate == 1
    assert oblivion.generate(host, "the", max_new_tokens=4) == oblivion.generate(
        parents / "gpt2", "the", max_new_tokens=4
    )
    assert oblivion.inspect(model).parameters == model.num_parameters()


@pytest.mark.parametrize("wrong", [7, None, b"x", torch.nn.Linear(1, 1)], ids=lambda x: type(x).__name__)
def test_anything_else_is_an_input_error(wrong, fused, tmp_path):
    for call in (
        lambda: oblivion.eval(wrong, ROWS),
        lambda: oblivion.eval(fused, wrong),
        lambda: oblivion.train(fused, ROWS, wrong),
        lambda: oblivion.fuse(wrong, tmp_path / "out"),
        lambda: oblivion.scan(fused, wrong, ROWS),
        lambda: oblivion.freeze_pretrained(wrong),
        *(lambda x=x: x(wrong) for x in (oblivion.card, oblivion.inspect, oblivion.upgrade, oblivion.chat)),
    ):
        with pytest.raises(InputError):
            call()


def test_the_stock_trainer_trains_what_we_would(saved, tmp_path):
    model = load(saved("voting"))
    before, names = {name: x.clone() for name, x in model.named_parameters()}, oblivion.freeze_pretrained(model)
    rows = [{"input_ids": x, "labels": x} for x in tiny.ids(4, 9)]
    tf.Trainer(
        model, tf.TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", report_to="none"), collate, rows
    ).train()
    changed = {name for name, x in model.named_parameters() if not torch.equal(x, before[name])}
    assert set(names) == {name for name in before if "_stitch." in name or ".weigh." in name or name.endswith(".share")}
    assert changed == set(names) - {"seams.writer.input_stitch.weight"}  # that one serves media alone


def test_gate_system_top_p_dtype_and_device(command, saved, corpus):
    folder, tokenizer = saved("attention_only"), tiny.tokenizer()
    model, asked = load(folder), [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]

    def greedy(ids, **options):
        return tokenizer.decode(model.generate(torch.tensor([ids]), max_new_tokens=9, **options)[0, len(ids) :]) + "\n"

    def said(*flags, **options):
        return command("generate", folder, "Hi", "--max-new-tokens", 9, *flags, **options)

    ids = tokenizer("Hi").input_ids
    assert said("--raw", "--gate", 0, "--device", "cpu") == greedy(ids, gates=0) != said("--raw")
    assert said("--raw", "--gate", "llama=0.2", "--gate", "gemma=2") == greedy(ids, gates={"llama": 0.2, "gemma": 2})
    assert said("--system", "Be brief") == greedy(
        tokenizer.apply_chat_template(asked, add_generation_prompt=True).input_ids
    )
    assert said("--temperature", 5, "--top-p", 1e-4) == said("--temperature", 1e-45, "--seed", 2**70) == said()
    for gates in (["1", "2"], ["llama=1", "llama=2"], ["1", "llama=2"]):
        assert "--gate takes one number" in said(*(f"--gate={gate}" for gate in gates), status=1)
    for flags in (["--gate", "x=1"], ["--gate", "much"], ["--top-p", 0.5], ["--device", "gpu"], ["--dtype", "int3"]):
        assert said(*flags, status=1).startswith("Error: ")
    full, half = (
        json.loads(command("eval", folder, "--data", corpus, "--data", corpus, "--json", "--dtype", x))
        for x in ("float32", "bfloat16")
    )
    assert full["documents"] == 2 and 0 < abs(full["loss"] - half["loss"]) < 0.05
