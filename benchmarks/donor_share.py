"""What a donor adds: a fusion beside its host, both controls and LoRA, all trained on the same tokens.

    python benchmarks/donor_share.py FOLDER --speeches DIR [--corpus prose] [--recipe FILE] [--tokens N] [RUN ...]

corpora.py describes DIR and the data.
A RUN is fusion, no-donor, random-donor or lora, with `:RATE` if it is not to have the default. Finished runs are kept
in FOLDER, and the table shows all of them.
"""

import argparse
import json
import shutil
import time
from pathlib import Path

import torch
from corpora import texts

import oblivion
from oblivion.checkpoints.loading import load_model
from oblivion.checkpoints.source import Source
from oblivion.data.documents import Documents
from oblivion.data.rows import RowMaker
from oblivion.evaluating.scoring import Scores, score, tokenize_windows
from oblivion.fusing.recipe import read_recipe
from oblivion.training.trainable import lora_targets
from oblivion.utils.statistics import mean_and_interval

UNRELATED = 6  # documents


def scored(model: object, sets: dict[str, list[dict]]) -> dict[str, Scores]:
    loaded, maker = load_model(source := Source(model), widen=True), RowMaker(source, None)
    return {name: score(loaded, maker, tokenize_windows(Documents(rows), maker), name) for name, rows in sets.items()}


def matching_rank(host: str, fused: Path) -> int:
    """The rank at which LoRA on the host trains about as many parameters as the output stitches have."""
    wanted = sum(seam.output_stitch.weight.numel() for seam in load_model(Source(fused)).seams.values())
    model = load_model(Source(host))
    return round(wanted / sum(sum(model.get_submodule(name).weight.shape) for name in lora_targets(model)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", nargs="*", default=["host", "fusion", "no-donor", "random-donor", "lora"])
    parser.add_argument("--speeches", type=Path, required=True)
    parser.add_argument("--corpus", choices=["code", "prose"], default="code")
    parser.add_argument("--recipe", type=Path, default=Path(__file__).parents[1] / "recipes/cut.yaml")
    parser.add_argument("--tokens", type=int, default=250_000)
    parser.add_argument("--no-anchor", action="store_true")
    options = parser.parse_intermixed_args()
    folder, host = options.folder, read_recipe(options.recipe).host
    data, fused = folder / "train.jsonl", folder / "fused"
    training, held_out = texts(options.corpus, options.speeches)
    other = texts("code" if options.corpus == "prose" else "prose", options.speeches)[1]
    sets = {"held_out": held_out, "unrelated": other[:UNRELATED]}
    if not fused.exists():
        folder.mkdir(parents=True, exist_ok=True)
        data.write_text("".join(json.dumps(row) + "\n" for row in training))
        started = time.monotonic()
        oblivion.fuse(options.recipe, fused, calibrate=data, calibration_tokens=min(65_536, options.tokens // 2))
        print(f"Fusing and calibrating took {time.monotonic() - started:.0f} s.")

    for run in (run for run in options.runs if not (folder / f"{run}.json").exists()):
        (kind, _, rate), started, model = run.partition(":"), time.monotonic(), host
        if kind != "host":
            how = {"control": kind if "donor" in kind else None, "learning_rate": float(rate) if rate else None}
            how["anchor"] = not options.no_anchor
            how |= {"lora": True, "lora_rank": matching_rank(host, fused), "batch_size": 1} if kind == "lora" else {}
            model = oblivion.train(host if kind == "lora" else fused, data, folder / run, tokens=options.tokens, **how)
        result = {"seconds": time.monotonic() - started}
        result |= {name: x.losses.tolist() for name, x in scored(model, sets).items()}
        (folder / f"{run}.json").write_text(json.dumps(result))
        if kind not in ("host", "fusion"):
            shutil.rmtree(model)

    results = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    by = scored(host, sets)
    print(f"{int(by['held_out'].counts.sum()):,} held-out tokens, {torch.get_num_threads()} threads")
    for run, result in results.items():
        line = [f"{name} {sum(result[name]) / x.counts.sum():.3f}" for name, x in by.items()]
        if "fusion" in results and run != "fusion":
            behind = torch.tensor(result["held_out"]) - torch.tensor(results["fusion"]["held_out"])
            margin, (low, high) = mean_and_interval(behind, by["held_out"].counts)
            line.append(f"behind the fusion by {margin:.3f} ({low:.3f} to {high:.3f})")
        print(f"{run:<20}{result['seconds']:>6.0f} s  {'  '.join(line)}")


if __name__ == "__main__":
    main()
