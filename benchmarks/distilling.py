"""A student from `distill`, beside its host, its fusion, and plain LoRA on the same replies. Prints JSON Lines.

    python benchmarks/distilling.py FUSION HOST FOLDER --data DIR [--prompts 50] [--max-new-tokens 192]

The student learns from prompts alone, so many each of maths, code and chat. public_sets.py describes DIR. The figures
are bits per byte on replies from the test sets, which no model wrote.
"""

import argparse
import json
from pathlib import Path
from unittest import mock

from harness import report
from public_sets import PublicSets

import oblivion
from oblivion.training.train import run_training
from oblivion.utils.files import read_json, write_text

KINDS = ["maths", "code", "chat"]
SCORED_ROWS = 20  # of each kind


def write_test_sets(sets, folder):
    replies = sets.replies()
    paths = [folder / f"{kind}.jsonl" for kind in KINDS]
    for kind, path in zip(KINDS, paths, strict=True):
        write_text(path, "".join(json.dumps(row) + "\n" for row in replies[kind][:SCORED_ROWS]))
    return paths


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fusion", type=Path)
    parser.add_argument("host")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--prompts", type=int, default=50)
    parser.add_argument("--max-new-tokens", type=int, default=192)
    options = parser.parse_args()

    options.folder.mkdir(parents=True)
    sets = PublicSets(options.data)
    test_sets = write_test_sets(sets, options.folder)
    with mock.patch("oblivion.distilling.distill.run_training", wraps=run_training) as training:
        student = oblivion.distill(
            options.fusion,
            options.folder / "student",
            data=sets.prompts(options.prompts),
            eval_data=test_sets,
            max_new_tokens=options.max_new_tokens,
        )
    for model in read_json(student / "training/eval.json")["models"]:
        report(model["role"], bits_per_byte=model["bits_per_byte"])

    _, lessons, *_ = training.call_args.args
    rows = [{"messages": document.messages} for document in lessons]
    control = oblivion.train(options.host, rows, options.folder / "lora", lora=True, eval_data=test_sets)
    report("LoRA on the same replies", bits_per_byte=oblivion.eval(control, test_sets)["bits_per_byte"])


if __name__ == "__main__":
    main()
