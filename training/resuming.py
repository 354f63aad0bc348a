"""What makes a run the same run: its order of rows and its settings, which a checkpoint must match to be resumed."""

import hashlib
import json
import random
import shutil
from pathlib import Path
from typing import Any

import torch

from ..base_errors import InputError
from ..checkpoints.source import Source
from ..data.rows import Row
from ..utils.console import note
from ..utils.files import read_json
from .ranks import world_size
from .settings import Parts, Settings
from .trainer import checkpoints_in

RUN_FORMAT_VERSION = 2  # in 1, output stitches have no `log_scale`
SETTINGS = "run.json"


def run_folder(out: Path) -> Path:
    """Where the run that will write `out` keeps its checkpoints."""
    run = out.with_name(f"{out.name}.run")
    if run.exists() and not (run / "lock").exists() and not (run / SETTINGS).exists():
        raise InputError(f"{run} is in the way: a run keeps its checkpoints there. Choose another output folder.")
    return run


def schedule(rows: list[Row], tokens: int | None, seed: int) -> list[Row]:
    """The rows in the order of training: shuffled passes over the data, until they add up to `tokens`."""
    shuffler, order = random.Random(seed), []
    left = tokens or sum(len(row["input_ids"]) for row in rows)
    while left > 0:
        for row in shuffler.sample(rows, len(rows)):
            if left > 0:
                order.append(row)
                left -= len(row["input_ids"])
    return order


def identity(source: Source, rows: list[Row], settings: Settings, parts: Parts) -> dict[str, Any]:
    """What must not change, under the names by which a refusal calls it."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row.get("messages")).encode())
        digest.update(torch.stack([row["input_ids"], row["labels"]]).numpy().tobytes())
    trained = [parts.everything, parts.lora and settings.lora_rank, settings.input_stitches, settings.control]
    return {
        "model": source.revision or str(Path(source.name).resolve()),
        "data, tokens or seq_len": digest.hexdigest(),
        "choice of what trains": trained,
        "number of ranks, or shard": [world_size(), settings.shard],
    } | {name: getattr(settings, name) for name in ("batch_size", "learning_rate", "quantize", "seed")}


def resume_point(run: Path, settings: dict[str, Any]) -> tuple[str | None, int]:
    """The latest checkpoint, or None for a new run, whose settings are then recorded. Also the run's format version."""
    if not (checkpoints := checkpoints_in(run)):
        shutil.rmtree(run / "blocks", ignore_errors=True)  # they may be another model's
        text = json.dumps({"format_version": RUN_FORMAT_VERSION} | settings, indent=2)
        (run / SETTINGS).write_text(text + "\n")  # read only once a checkpoint follows it
        return None, RUN_FORMAT_VERSION
    saved = read_json(run / SETTINGS)
    if (version := saved.get("format_version")) not in range(1, RUN_FORMAT_VERSION + 1):
        raise InputError(
            f"{run} has format_version {version}, and this Oblivion reads up to {RUN_FORMAT_VERSION}. Upgrade it."
        )
    if changed := [key for key in settings if saved.get(key) != settings[key]]:
        raise InputError(
            f"{run} holds an unfinished run with a different {'; '.join(changed)}. Repeat its command to resume it, "
            "or remove that folder."
        )
    note(f"Resuming from {checkpoints[-1]}.")
    return str(checkpoints[-1]), saved["format_version"]
