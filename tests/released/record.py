"""Writes what test_released.py holds later releases to: python record.py FOLDER, with that release installed."""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import interface
import omni
import tiny
import torch
import yaml
from safetensors.torch import load_file, save_file

import oblivion
from oblivion.training import trainer

RUN = {"tokens": 1500, "seq_len": 64, "save_minutes": 1e-9}


def record_model(name, folder):
    """Weights are halved to keep them small. The logits are of those weights in fp32."""
    tiny.save(name, folder)
    model = type(tiny.MODELS[name]()).from_pretrained(folder, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    inputs = {"input_ids": tiny.ids(1, 12)}
    if "audio" in model.input_modalities:
        chat = omni.chat(("image", omni.pixels(30, 30)), ("audio", omni.tone(0.2, 16_000)))
        inputs = omni.processor_for(model).apply_chat_template(chat, **omni.PROMPT)
    logits = type(model).from_pretrained(folder, dtype=torch.float32)(**inputs).logits
    save_file({"logits": logits[:, -6:].detach().contiguous()}, folder / "expected.tensors")


def calibrated(folder, out):
    """In fp32 on any CPU. One with bf16 instructions would calibrate in the parents' own dtype, to other weights."""
    with mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", lambda: False):
        return oblivion.fuse(folder / "recipe.yaml", out, calibrate=folder / "data.jsonl")


def record_stitches(folder, scratch):
    weights = load_file(calibrated(folder, scratch / "calibrated") / "model.safetensors")
    save_file({name: x for name, x in weights.items() if "stitch" in name}, folder / "calibrated.tensors")


def record_run(folder, scratch):
    for name, merges in (("gpt2", []), ("llama", [("t", "h"), ("th", "e")])):
        for part in (tiny.stock(getattr(tiny, name)()).bfloat16(), tiny.tokenizer(merges)):
            part.save_pretrained(folder / name)
    seam = tiny.seam("llama", "llama", 1, 2, 1, gate=0.8, bypass=True, max_relative_rms=2)
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"host": "gpt2", "dtype": "float32", "seams": [seam]}))
    data = folder / "data.jsonl"
    rows = [{"text": f"the {n} thin tins make {n * n}. " * (1 + n % 5)} for n in range(20)]
    rows += [{"messages": [{"role": "user", "content": "Two?"}, {"role": "assistant", "content": "Four."}]}]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))

    fused = oblivion.fuse(folder / "recipe.yaml", scratch / "fused", calibrate=data)
    shutil.copytree(fused, folder / "fused")
    ended = load_file(oblivion.train(fused, data, scratch / "unbroken", **RUN) / "model.safetensors")
    save_file({name: x for name, x in ended.items() if "stitch" in name}, folder / "trained.tensors")
    writes = mock.Mock(wraps=trainer.save_file, side_effect=[*[mock.DEFAULT] * 7, KeyboardInterrupt])
    with mock.patch.object(trainer, "save_file", writes), suppress(KeyboardInterrupt):
        oblivion.train(fused, data, scratch / "trained", **RUN)
    run = shutil.copytree(
        scratch / "trained.run", folder / "trained.run", ignore=shutil.ignore_patterns("blocks", ".*")
    )
    (run / "run.json").write_text((run / "run.json").read_text().replace(str(fused.resolve()), "FUSED"))


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name in tiny.FIVE:
        record_model(name, root / name)
    with tempfile.TemporaryDirectory() as scratch:
        record_run(root, Path(scratch))
        record_stitches(root, Path(scratch))
    for code in root.rglob("*.py"):
        code.unlink()
    (root / "interface.json").write_text(json.dumps(interface.describe(), indent=1) + "\n")
