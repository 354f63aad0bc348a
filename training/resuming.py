"""What makes a run the same run: its model, data and settings, which a checkpoint must match to be resumed."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import torch

from ..base_errors import InputError
from ..checkpoints.source import Source
from ..data.documents import Documents
from ..data.rows import Row, RowMaker
from ..utils.console import note
from ..utils.files import read_json
from .ranks import world_size
from .settings import Parts, Settings
from .trainer import checkpoints_in

# In 1, output stitches have no `log_scale`. Up to 2, a run knows its model by path and its data by the tokens.
RUN_FORMAT_VERSION = 3
SETTINGS = "run.json"
RECORD = "training"  # the folder, within a result, that tells how it was trained
DATA = "data, tokens or seq_len"


def run_folder(out: Path) -> Path:
    """Where the run that will write `out` keeps its checkpoints."""
    run = out.with_name(f"{out.name}.run")
    if run.exists() and not _is_run(run):
        raise InputError(f"{run} is in the way: a run keeps its checkpoints there. Choose another output folder.")
    return run


def _is_run(run: Path) -> bool:
    return run.is_dir() and ((run / "lock").exists() or (run / SETTINGS).exists() or not any(run.iterdir()))


def clear_run(out: Path) -> None:
    """Remove a finished run's working files. They move aside first, so that a kill leaves no half of a run."""
    run, scratch = out.with_name(f"{out.name}.run"), out.with_name(f".{out.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    if _is_run(run):
        shutil.rmtree(run.rename(scratch), ignore_errors=True)


def _hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def identity(maker: RowMaker, documents: Documents, settings: Settings, parts: Parts) -> dict[str, Any]:
    """What must not change, under the names by which a refusal calls it."""
    source, tokenizer = maker.source, maker.tokenizer
    trained = [parts.everything, parts.lora and settings.lora_rank, settings.input_stitches, settings.control]
    amount = settings.tokens, settings.epochs or 1.0, settings.seq_len, settings.packing, settings.eval_data is None
    return {
        "model": _hash(source.fingerprint, source.fields, tokenizer.get_vocab(), tokenizer.chat_template),
        DATA: _hash(documents.digest, amount),
        "choice of what trains": trained,
        "number of ranks, or shard": [world_size(), settings.shard],
        "dtype": source.dtype,
        "batch_size": settings.batch_size or ("to suit a GPU" if source.on_gpu else "to suit a CPU"),
    } | {name: getattr(settings, name) for name in ("learning_rate", "quantize", "seed", "anchor")}


def older_identity(source: Source, rows: list[Row], settings: Settings) -> dict[str, Any]:
    """The entries that formats 1 and 2 had otherwise."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row.get("messages")).encode())
        digest.update(torch.stack([row["input_ids"], row["labels"]]).numpy().tobytes())
    model = source.revision or str(Path(source.name).resolve())
    return {"model": model, DATA: digest.hexdigest(), "batch_size": settings.batch_size, "anchor": None}


def format_of(run: Path) -> int:
    """The format version of the run that is to be resumed, or of a new one."""
    if not checkpoints_in(run):
        return RUN_FORMAT_VERSION
    if (version := read_json(run / SETTINGS).get("format_version")) not in (1, 2, 3):
        raise InputError(f"{run} has format_version {version}, and this Oblivion reads up to 3. Upgrade it.")
    return version


def resume_point(run: Path, settings: dict[str, Any]) -> str | None:
    """The latest checkpoint, or None for a new run, whose settings are then recorded."""
    if not (checkpoints := checkpoints_in(run)):
        for stale in ("blocks", "runs"):  # they may be another model's
            shutil.rmtree(run / stale, ignore_errors=True)
        text = json.dumps({"format_version": RUN_FORMAT_VERSION} | settings, indent=2)
        (run / SETTINGS).write_text(text + "\n")  # read only once a checkpoint follows it
        return None
    saved = read_json(run / SETTINGS)
    if changed := [key for key in settings if saved.get(key) != settings[key]]:
        raise InputError(
            f"{run} holds an unfinished run with a different {'; '.join(changed)}. Repeat its command to resume it, "
            "or remove that folder."
        )
    note(f"Resuming from {checkpoints[-1]}.")
    return str(checkpoints[-1])
