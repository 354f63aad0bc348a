"""The accuracy of a vote and of each of its parents, on ARC-Easy, GSM8K and German MGSM. Prints JSON Lines.

    python benchmarks/accuracy.py FOLDER [--data DIR] [--limit 200] [--host ID --donor ID | --model DIR] [PART ...]

A PART is arc_easy, gsm8k or mgsm_de. Each finished part is saved in FOLDER with every answer, and is not run again. A
part that was stopped keeps what the parents had done. Use a new FOLDER after changing the model or the code.

The data comes from the Hub, or from DIR, which holds arc/easy_test.jsonl, gsm8k/test.jsonl and mgsm/mgsm_de.tsv. It is
the work of Clark et al. (2018), Cobbe et al. (2021) and Shi et al. (2022).
"""

import argparse
import json
import time
from pathlib import Path

from harness import report

import oblivion
from oblivion.evaluating.results import describe
from oblivion.utils.console import note
from oblivion.utils.files import write_text

HUB_IDS = {"arc_easy": "allenai/ai2_arc:ARC-Easy", "gsm8k": "openai/gsm8k:main", "mgsm_de": "juletxara/mgsm:de"}
FILES = {"arc_easy": "arc/easy_test.jsonl", "gsm8k": "gsm8k/test.jsonl", "mgsm_de": "mgsm/mgsm_de.tsv"}


def questions(part, data_folder):
    if data_folder is None:
        return HUB_IDS[part]
    path = data_folder / FILES[part]
    if path.suffix != ".tsv":
        return path
    rows = []
    for line in path.read_text(encoding="utf-8").splitlines():  # MGSM's files have no header
        question, _, answer = line.rpartition("\t")
        rows.append({"question": question, "answer": answer})
    return rows


def fused(folder, host, donor):
    """The vote that `fuse` makes without data."""
    out = folder / f"{Path(host).name}+{Path(donor).name}"
    if not out.exists():
        oblivion.fuse({"host": host, "seams": [{"name": "vote", "donor": donor}]}, out)
    return out


def measure(model, part, options):
    name = f"{model.name}.{part}.{options.limit}"
    saved = options.folder / f"{name}.json"
    if not saved.exists():
        started = time.monotonic()
        cpu_started = time.process_time()
        samples = options.folder / f"{name}.answers.jsonl"
        result = oblivion.eval(model, questions(part, options.data), limit=options.limit, samples=samples)
        result["seconds"] = round(time.monotonic() - started)
        result["cpu_seconds"] = round(time.process_time() - cpu_started)
        write_text(saved, json.dumps(result))
    return json.loads(saved.read_text(encoding="utf-8"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--limit", type=int, default=200)
    parser.add_argument("--host", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--donor", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--model", type=Path, help="A fusion that is already made, in place of --host and --donor.")
    options = parser.parse_intermixed_args()
    if not set(options.parts) <= set(FILES):
        parser.error(f"A part is one of {', '.join(FILES)}.")

    options.folder.mkdir(parents=True, exist_ok=True)
    model = options.model or fused(options.folder, options.host, options.donor)
    for part in options.parts or FILES:
        result = measure(model, part, options)
        note(describe(result))
        for figures in result["sets"][0]["models"]:
            report(part, model=figures.pop("name"), **figures)
        report(part, verdict=result.get("verdict"), seconds=result["seconds"], cpu_seconds=result["cpu_seconds"])


if __name__ == "__main__":
    main()
