"""Whole calls of `fuse --calibrate` and `train` with their defaults, on the pair of ordinary.py. Prints JSON Lines.

    python benchmarks/commands.py FOLDER [--tokens N] [vote] [cut] [train] [plain]

FOLDER gets the parents, with random weights, and the results, some 60 GB in all. `train` needs `cut` before it. `plain`
is `train` without graphs, for its time and its loss. The text is a Markov chain, so that there is something to learn.
"""

import argparse
import json
import random
import shutil
from pathlib import Path
from unittest import mock

import shapes
import torch
from harness import card, release, report, timed
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, TokenizersBackend

import oblivion

WORDS = 100_000
WORDS_IN_USE = 2000
CUT = {"first_layer": 8, "last_layer": 27, "after_layer": 24, "bypass": True}


def save_parents(folder):
    words = Tokenizer(models.WordLevel({str(number): number for number in range(WORDS)} | {"a": WORDS}, "a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    for name, config in {"host": shapes.qwen3(), "donor": shapes.llama3_3b()}.items():
        if not (folder / name).exists():
            with torch.device("cuda"):
                AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / name)
            TokenizersBackend(tokenizer_object=words).save_pretrained(folder / name)


def texts(count=600, length=512):
    generator = random.Random(0)
    followers = [generator.choices(range(WORDS_IN_USE), k=4) for _ in range(WORDS_IN_USE)]
    rows = []
    for _ in range(count):
        words = [generator.randrange(WORDS_IN_USE)]
        while len(words) < length:
            words.append(generator.choice(followers[words[-1]]))
        rows.append({"text": " ".join(map(str, words))})
    return rows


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
    parser.add_argument("parts", nargs="*", default=["vote", "cut", "train", "plain"])
    parser.add_argument("--tokens", type=int, default=250_000)
    options = parser.parse_intermixed_args()
    report("card", **card())
    save_parents(options.folder)
    for part in options.parts:
        run(part, options.folder, options.tokens)


if __name__ == "__main__":
    main()
