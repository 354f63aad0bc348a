"""Held-out loss against time per token: cuts of three sizes, a vote, LoRA, and each parent. Draws docs/frontier.svg.

    python benchmarks/donor_share.py FOLDER --speeches DIR --tokens 40000 host fusion lora
    python benchmarks/frontier.py FOLDER

The first gives the host, LoRA and the cut of recipes/cut.yaml. The other cuts are those that `scan --budget` picks,
and beside the larger one the donor's last layers, as many, in the same place as in that recipe.
"""

import json
import statistics
import sys
from pathlib import Path

import yaml
from corpora import texts
from donor_share import scored
from harness import report

import oblivion
from oblivion.checkpoints.loading import load_model
from oblivion.checkpoints.source import Source
from oblivion.evaluating.timing import ms_per_token
from oblivion.utils.console import svg

ROOT, TOKENS = Path(__file__).parents[1], 40_000
RECIPE = yaml.safe_load((ROOT / "recipes/cut.yaml").read_text())
HOST, (SEAM,) = RECIPE["host"], RECIPE["seams"]


def scanned(folder, millions):
    if not (recipe := folder / f"{millions}M.yaml").exists():
        print(oblivion.scan(HOST, SEAM["donor"], folder / "train.jsonl", recipe, budget=millions * 1e6, tokens=6000))
    return yaml.safe_load(recipe.read_text())["seams"][0]


def fitted(folder, seam):
    is_cut, data = "first_layer" in seam, folder / "train.jsonl"
    name = "cut {first_layer}-{last_layer} after {after_layer}".format(**seam) if is_cut else "vote"
    if not (fused := folder / "frontier" / name).exists():
        oblivion.fuse({"host": HOST, "seams": [seam]}, fused, calibrate=data, calibration_tokens=TOKENS // 2)
    return name, oblivion.train(fused, data, f"{fused}, trained", tokens=TOKENS) if is_cut else fused


def draw(points):
    def place(ms, loss):
        return round(60 + 560 * ms / slowest), round(40 + 300 * (high - loss) / (high - low))

    times, losses = zip(*points.values(), strict=True)
    slowest, low, high = 1.1 * max(times), round(min(losses) - 0.1, 1), round(max(losses) + 0.1, 1)
    parts = ['<text x="60" y="22">Held-out nats per token of code, against milliseconds per token on 2 cores</text>']
    for loss in (tenths / 10 for tenths in range(round(10 * low), round(10 * high) + 1, 2)):
        y = place(0, loss)[1]
        parts.append(f'<path d="M60 {y}H620" stroke="#e5e7eb"/><text x="30" y="{y + 4}">{loss:.1f}</text>')
    parts += [f'<text x="{place(ms, low)[0] - 6}" y="362">{ms}</text>' for ms in range(0, int(slowest), 10)]
    for name, point in points.items():
        (x, y), colour = place(*point), "#ea580c" if name.startswith("cut") else "#2563eb"
        label = name.partition(" after")[0]
        parts.append(f'<circle cx="{x}" cy="{y}" r="5" fill="{colour}"/><text x="{x + 9}" y="{y + 4}">{label}</text>')
    (ROOT / "docs/frontier.svg").write_text(svg(740, 380, parts))


def main(folder):
    (folder / "frontier").mkdir(exist_ok=True)
    small, large = (scanned(folder, millions) for millions in (25, 50))
    last = SEAM | {"first_layer": SEAM["last_layer"] - large["last_layer"] + large["first_layer"]}
    models = dict(
        fitted(folder, x) for x in (small, large, last, {"name": "smol", "donor": SEAM["donor"], "reads": "tokens"})
    )
    models["donor alone"], held_out = SEAM["donor"], {"held_out": texts("code", None)[1]}
    for name, model in models.items():
        if not (file := folder / "frontier" / f"{name}.json").exists():
            file.write_text(json.dumps({"held_out": scored(model, held_out)["held_out"].losses.tolist()}))
    files = {name: folder / "frontier" / f"{name}.json" for name in models}
    for name, run, model in [
        ("host alone", "host", HOST),
        ("LoRA", "lora", HOST),
        ("cut 4-29 after 3", "fusion", folder / "fusion"),
    ]:
        files[name], models[name] = folder / f"{run}.json", model  # LoRA is merged, so it has the host's shape

    count = scored(HOST, held_out)["held_out"].counts.sum().item()
    loaded = {model: load_model(Source(model, dtype="float32")) for model in models.values()}
    rounds = [{name: ms_per_token(model) for name, model in loaded.items()} for _ in range(5)]
    points = {}
    for name, model in models.items():
        ms = statistics.median(times[model] for times in rounds)
        points[name] = ms, sum(json.loads(files[name].read_text())["held_out"]) / count
        report(name, ms=round(ms, 1), loss=round(points[name][1], 3), parameters=loaded[model].num_parameters())
    draw(points)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
