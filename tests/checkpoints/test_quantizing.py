"""`--quantize` for running, as far as it needs no torchao. The rest is in tests/eight_bits."""

import bitsandbytes
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import oblivion
from oblivion.checkpoints import quantizing


def test_four_bits_answer_as_the_manuals_config_does(saved, command):
    config = oblivion.quantization_config(saved("rnj1"), "4bit")
    small = AutoModelForCausalLM.from_pretrained(saved("rnj1"), trust_remote_code=True, quantization_config=config)
    assert isinstance(small.model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit)
    tokenizer = tiny.tokenizer()
    inputs = tokenizer("Once upon", return_tensors="pt")
    with torch.no_grad():
        ids = small.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs.input_ids.shape[1] :]

    arguments = ["generate", saved("rnj1"), "Once upon", "--raw", "--max-new-tokens", 12]
    answer = command(*arguments, "--quantize", "4bit")
    assert answer == tokenizer.decode(ids, skip_special_tokens=True) + "\n"
    assert answer != command(*arguments)


@pytest.mark.parametrize("name", ["chat", "serve", "app"])
def test_other_sizes_are_refused(name, saved, command):
    assert "4bit or 8bit, not 'int8'" in command(name, saved("rnj1"), "--quantize", "int8", status=1)


def test_eight_bits_name_the_extra_that_they_need(saved, command, monkeypatch):
    monkeypatch.setattr(quantizing, "find_spec", lambda name: None)
    assert "`torchao` extra" in command("generate", saved("rnj1"), "Hi", "--quantize", "8bit", status=1)
