"""A vote between two real chat models, beside each parent: right answers, and bits per byte. Prints JSON Lines.

    python benchmarks/accuracy.py FOLDER HOST DONOR --data DIR [--fit] [--reads tokens] [--weight W] [PART ...]

A PART is arc_easy, gsm8k, mgsm_de, bfcl, pictures or losses. public_sets.py describes DIR. Each finished part is saved
in FOLDER with every answer, and is not run again, so use a new FOLDER after changing the code. SmolVLM reads each
picture as one tile.
"""

import argparse
import json
import time
from pathlib import Path

import corpora
from harness import report
from public_sets import PublicSets

import oblivion
from oblivion.utils.files import write_text

QUESTION_PARTS = ["arc_easy", "gsm8k", "mgsm_de"]
PARTS = [*QUESTION_PARTS, "bfcl", "pictures", "losses"]
MAX_LOSS_ROWS = 20  # of each kind


def fuse(options, sets):
    """The vote that the options describe, which is made only once."""
    host = options.host
    if "SmolVLM" in host:
        host = corpora.one_tile_copy(host, options.folder)
    choices = {name: getattr(options, name) for name in ("reads", "weight") if getattr(options, name) is not None}
    name = f"{Path(host).name}+{Path(options.donor).name}"
    name += "".join(f".{value}" for value in choices.values()) + (".fitted" if options.fit else "")
    if not (options.folder / name).exists():
        recipe = {"host": str(host), "seams": [{"name": "vote", "donor": options.donor, **choices}]}
        oblivion.fuse(recipe, options.folder / name, calibrate=sets.to_fit() if options.fit else None)
    return options.folder / name


def write_sets(part, options, sets):
    """The files of a part, one for each set."""
    if part == "losses":
        rows_by_name = sets.replies()
    elif part == "pictures":
        _, drawn = corpora.pictures(options.folder.resolve() / "pictures", scored=options.limit // 3 + 1)
        rows_by_name = {part: [_as_question(row) for row in drawn]}
    else:
        rows_by_name = {part: sets.questions(part)}

    paths = []
    for name, rows in rows_by_name.items():
        paths.append(options.folder / f"{name}.jsonl")
        write_text(paths[-1], "".join(json.dumps(row) + "\n" for row in rows))
    return paths


def _as_question(row):
    return {"question": row["messages"][0]["content"], "answer": row["answer"], "image": row["image"]}


def measure(model, part, options, sets):
    limit = min(MAX_LOSS_ROWS, options.limit) if part == "losses" else options.limit
    saved = options.folder / f"{model.name}.{part}.{limit}.json"
    if not saved.exists():
        started = time.monotonic()
        samples = saved.with_suffix(".answers.jsonl")
        result = oblivion.eval(model, write_sets(part, options, sets), limit=limit, samples=samples)
        result["seconds"] = round(time.monotonic() - started)
        write_text(saved, json.dumps(result))
    return json.loads(saved.read_text(encoding="utf-8"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("host")
    parser.add_argument("donor")
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--limit", type=int, default=200, help="Rows in each part.")
    parser.add_argument("--fit", action="store_true", help="Fit the vote on a mix of training rows.")
    parser.add_argument("--reads", choices=["text", "tokens"])
    parser.add_argument("--weight", type=float)
    options = parser.parse_intermixed_args()
    if not set(options.parts) <= set(PARTS):
        parser.error(f"A part is one of {', '.join(PARTS)}.")

    options.folder.mkdir(parents=True, exist_ok=True)
    sets = PublicSets(options.data)
    model = fuse(options, sets)
    for part in options.parts or QUESTION_PARTS:
        result = measure(model, part, options, sets)
        for scored_set in result["sets"]:
            for figures in scored_set["models"]:
                report(scored_set["name"], model=figures.pop("name"), **figures)
        report(part, verdict=result["verdict"], seconds=result["seconds"])


if __name__ == "__main__":
    main()
