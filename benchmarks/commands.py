"""Whole calls of `fuse --calibrate` and `train` with their defaults, on the pair of ordinary.py. Prints JSON Lines.

    python benchmarks/commands.py FOLDER [--tokens N] [vote] [cut] [train] [plain]

FOLDER gets the parents, with random weights, and the results, some 60 GB in all. `train` needs `cut` before it. `plain`
is `train` without graphs, for its time and its loss. The text is Python's standard library.
"""

import argparse
import json
import shutil
import sysconfig
from pathlib import Path
from unittest import mock

import shapes
import torch
from harness import card, release, report, timed
from ordinary import CUT
from transformers import AutoModelForCausalLM, AutoTokenizer

import oblivion


def save_parents(folder, tokenizer_name):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    for name, config in {"host": shapes.qwen3(), "donor": shapes.llama3_3b()}.items():
        if not (folder / name).exists():
            config.eos_token_id = tokenizer.eos_token_id
            with torch.device("cuda"):
                AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / name)
            tokenizer.save_pretrained(folder / name)


def texts():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return [{"text": path.read_text(encoding="utf-8")[:20_000]} for path in files]


def fuse(folder, name, seam):
    recipe = {"host": str(folder / "host"), "seams": [{"name": "donor", "donor": str(folder / "donor"), **seam}]}
    data = texts()
    _, seconds = timed(lambda: oblivion.fuse(recipe, folder / name, calibrate=data))
    report(f"fuse --calibrate, the {name}", seconds=round(seconds, 1))


def train(folder, name, tokens):
    data = texts()
    out, seconds = timed(lambda: oblivion.train(folder / "cut", data, folder / name, tokens=tokens))
    first, *_, last = map(json.loads, (out / "training" / "log.jsonl").read_text().splitlines())
    report(name, seconds=round(seconds, 1), steps=last["step"], before=first["eval_loss"], after=last["eval_loss"])
    shutil.rmtree(out)


def run(part, folder, tokens):
    if part == "vote":
        fuse(folder, part, {})
        shutil.rmtree(folder / part)
    elif part == "cut":
        fuse(folder, part, CUT)
    elif part == "train":
        train(folder, part, tokens)
    else:
        with mock.patch("oblivion.training.replay._suits_graphs", return_value=False):
            train(folder, part, tokens)
    release()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=["vote", "cut", "train"])
    parser.add_argument("--tokens", type=int, default=250_000)
    parser.add_argument("--tokenizer", default="ibm-granite/granite-4.0-350m", help="That of both parents.")
    options = parser.parse_intermixed_args()
    report("card", **card())
    save_parents(options.folder, options.tokenizer)
    for part in options.parts:
        run(part, options.folder, options.tokens)


if __name__ == "__main__":
    main()
