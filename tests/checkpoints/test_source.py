"""What every command learns from a checkpoint's files."""

import json
from types import SimpleNamespace

import psutil
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import oblivion
from oblivion.checkpoints.loading import load_model
from oblivion.checkpoints.source import Source


def test_a_loaded_model_and_a_written_folder_stop_at_the_templates_end_of_turn(parents, tmp_path):
    tokenizer = tiny.tokenizer(chat_template=tiny.TEMPLATE.replace("</s>", "<|vid_end|>"))
    for part in (tiny.stock(tiny.llama()), tokenizer):
        part.save_pretrained(tmp_path / "host")
    assert json.loads((tmp_path / "host" / "generation_config.json").read_text())["eos_token_id"] == 2
    recipe = {"host": str(tmp_path / "host"), "seams": [tiny.seam("gpt2", str(parents / "gpt2"), 1, 2, 1)]}
    fused = AutoModelForCausalLM.from_pretrained(oblivion.fuse(recipe, tmp_path / "fused"), trust_remote_code=True)

    end = tokenizer.convert_tokens_to_ids("<|vid_end|>")
    for model in (load_model(Source(tmp_path / "host")), fused):
        for stop in (end, 2):
            output = model.generate(tiny.ids(1, 3), max_new_tokens=4, sequence_bias=[[[stop], 100.0]])
            assert output[0, 3:].tolist() == [stop]


@pytest.mark.parametrize(
    ("free_gigabytes", "is_training", "dtype"),
    [(23, False, torch.float32), (23, True, torch.bfloat16), (16, False, torch.bfloat16), (40, True, torch.float32)],
)
def test_a_cpu_without_bf16_widens_a_model_if_it_has_room(free_gigabytes, is_training, dtype, tmp_path, monkeypatch):
    tiny.stock(tiny.llama()).bfloat16().save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free_gigabytes * 10**9))
    monkeypatch.setattr(Source, "weight_bytes", lambda self: 6.4e9)
    assert load_model(Source(tmp_path, device="cpu"), offload=not is_training, widen=True).dtype == dtype
