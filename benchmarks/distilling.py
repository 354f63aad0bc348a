"""A student from `distill`, beside its host, its fusion, and plain LoRA on the same replies. Prints JSON Lines.

    python benchmarks/distilling.py FUSION HOST FOLDER --data DIR [--prompts 50] [--replies] [--max-new-tokens 192]
    python benchmarks/distilling.py FUSION HOST FOLDER --data DIR --invent TOKENS

The student learns from so many prompts each of maths, code and chat, and with --replies from their published replies
too. With --invent it gets no data. LoRA takes the same steps at the same rate, so only the objective differs.
public_sets.py describes DIR. The figures are bits per byte on replies from the test sets, which no model wrote.
"""

import argparse
import json
from pathlib import Path
from unittest import mock

from harness import report
from public_sets import PublicSets

import oblivion
from oblivion.checkpoints.source import Source
from oblivion.evaluating.comparing import Comparison
from oblivion.evaluating.data_sets import read_data_sets
from oblivion.evaluating.evaluation import evaluate_against
from oblivion.evaluating.rivals import Contender
from oblivion.training.rates import RATES_BY_NAME
from oblivion.training.train import run_training
from oblivion.utils.files import read_json, write_text

KINDS = ["maths", "code", "chat"]
SCORED_ROWS = 20  # of each kind


def write_test_set(sets, folder):
    replies = sets.replies()
    rows = [row for kind in KINDS for row in replies[kind][:SCORED_ROWS]]
    write_text(folder / "replies.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    return folder / "replies.jsonl"


def training_data(sets, options):
    if options.invent:
        return None
    exchanges = sets.exchanges(options.prompts)
    if options.replies:
        return exchanges
    return [{"prompt": row["messages"][0]["content"]} for row in exchanges]


def report_models(result):
    [scored_set] = result["sets"]
    for model in scored_set["models"]:
        report(model["role"], bits_per_byte=model["bits_per_byte"], lead_of_student=model.get("lead"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fusion", type=Path)
    parser.add_argument("host")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--prompts", type=int, default=50)
    parser.add_argument("--max-new-tokens", type=int, default=192)
    parser.add_argument("--replies", action="store_true")
    parser.add_argument("--invent", type=int, metavar="TOKENS")
    options = parser.parse_args()

    options.folder.mkdir(parents=True)
    sets = PublicSets(options.data)
    test_set = write_test_set(sets, options.folder)
    with mock.patch("oblivion.distilling.distill.run_training", wraps=run_training) as training:
        student = oblivion.distill(
            options.fusion,
            options.folder / "student",
            data=training_data(sets, options),
            tokens=options.invent,
            eval_data=test_set,
            max_new_tokens=options.max_new_tokens,
        )
    report_models(read_json(student / "training/eval.json"))

    _, lessons, _, settings = training.call_args.args
    rows = [{"messages": document.messages} for document in lessons]
    control = oblivion.train(
        options.host,
        rows,
        options.folder / "lora",
        lora=True,
        tokens=options.invent,
        packing=False,
        learning_rate=settings.teaching.rate_factor * RATES_BY_NAME[".lora_"],
        eval_data=test_set,
    )
    rival = Contender("LoRA on the same replies", None, Source(control))
    comparison = Comparison(read_data_sets(test_set, None, None, options.max_new_tokens), seq_len=None, reuse=False)
    report_models(evaluate_against(Source(student), [rival], comparison, role="student"))


if __name__ == "__main__":
    main()
