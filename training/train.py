"""`oblivion train`: fit a fusion's stitches, or a whole model, and write a complete folder."""

import hashlib
import json
import random
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, PrinterCallback, TrainingArguments

from ..configuration_oblivion import OblivionConfig
from ..configuration_omni import MuseSparkOmniConfig
from ..errors import InputError, require_positive
from ..running.loading import load_model
from ..support.console import note, progress
from ..support.files import PathLike, claimed, new_folder, read_json, require_new, require_space
from ..support.source import Source
from .data import has_media, read_documents
from .rows import Row, prepare
from .trainer import LeanTrainer, Pacer, checkpoints_in

RUN_FORMAT_VERSION = 1
SETTINGS = "run.json"
STITCH_RATE = 0.5  # over the host's width, since Adam moves an output by about the rate times the fan-in
FULL_RATE = 2e-5
STITCHES: tuple[str, ...] = ("put_stitch.",)
TOWERS: tuple[str, ...] = ("model.vision_", "model.audio_tower.")


def train(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    tokens: int | None = None,
    seq_len: int | None = None,
    batch_size: int = 4,
    learning_rate: float | None = None,
    full: bool = False,
    activation_checkpointing: bool = False,
    save_minutes: float = 2.0,
    seed: int = 0,
) -> Path:
    """Train `model` on `data`, and write the result to the new folder `out`.

    Until it ends, the run keeps a checkpoint in `<out>.run`, from which the same call resumes.

    Args:
        model: A folder or Hub id. Stitches and attached towers train alone. A model with neither trains whole.
        data: A text file, a folder, or JSON Lines with `text` or `messages`.
        out: The folder to create.
        tokens: How many tokens to train on, repeating the data if need be. By default, one pass.
        seq_len: The most tokens in a row: by default 512, or the model's limit if that is lower.
        batch_size: Rows in a step.
        learning_rate: The peak rate: by default 0.5 over the host's width for stitches, and 2e-5 for a whole model.
        full: Train all weights, even where there are stitches or attached towers.
        activation_checkpointing: Save memory by running each layer again in the backward pass.
        save_minutes: The time between checkpoints.
        seed: Sets the order of the rows, and dropout.
    """
    require_positive(tokens=tokens, batch_size=batch_size, learning_rate=learning_rate, save_minutes=save_minutes)
    out, documents, source = require_new(out), read_documents(data), Source(model)
    host = getattr(source.config, "host_config", source.config)
    attached = isinstance(host, MuseSparkOmniConfig) and not host.is_native
    full = full or not (attached or isinstance(source.config, OblivionConfig))
    new_parts = TOWERS if attached and any(map(has_media, documents)) else ()
    new_parts += STITCHES if getattr(source.config, "seams", None) else ()
    if not full and not new_parts:
        raise InputError(
            f"{model} has no seams to train{', and the data has no media' * attached}. Pass --full to train it all."
        )
    rows, collate = prepare(documents, source, seq_len)
    rows = _schedule(rows, tokens, seed)
    learning_rate = learning_rate or (FULL_RATE if full else STITCH_RATE / source.config.hidden_size)
    settings = {
        "format_version": RUN_FORMAT_VERSION,
        "model": source.revision or str(Path(source.name).resolve()),
        "data, tokens or seq_len": _digest(rows),
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "full": full,
        "seed": seed,
    }

    loaded = load_model(source, offload=False)
    dtypes = _unfreeze(loaded, full, new_parts)
    trained_bytes = sum(weight.nbytes for weight in loaded.parameters() if weight.requires_grad)
    require_space(out, loaded.get_memory_footprint() + 3 * trained_bytes)
    run = out.with_name(f"{out.name}.run")
    if run.exists() and not (run / "lock").exists() and not (run / SETTINGS).exists():
        raise InputError(f"{run} is in the way: a run keeps its checkpoints there. Choose another output folder.")

    with claimed(run):
        checkpoint = _resume_point(run, settings)
        arguments = TrainingArguments(
            output_dir=str(run),
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            per_device_train_batch_size=batch_size,
            learning_rate=learning_rate,
            warmup_steps=0.05,
            bf16=torch.cuda.is_available() and torch.bfloat16 in dtypes.values(),
            activation_checkpointing=activation_checkpointing,
            seed=seed % 2**32,
            save_strategy="no",
            logging_steps=10,
            disable_tqdm=True,
            dataloader_pin_memory=False,
            remove_unused_columns=False,
            report_to="none",
        )
        with progress("Training", -(-len(rows) // batch_size)) as advance:
            trainer = LeanTrainer(loaded, arguments, collate, rows, callbacks=[Pacer(save_minutes, advance)])
            trainer.remove_callback(PrinterCallback)
            trainer.train(resume_from_checkpoint=checkpoint)
        _save(loaded, dtypes, source, out)
        shutil.rmtree(run)
    return out


def _schedule(rows: list[Row], tokens: int | None, seed: int) -> list[Row]:
    """The rows in the order of training: shuffled passes over the data, until they add up to `tokens`."""
    shuffler, order = random.Random(seed), []
    left = tokens or sum(len(row["input_ids"]) for row in rows)
    while left > 0:
        for row in shuffler.sample(rows, len(rows)):
            if left > 0:
                order.append(row)
                left -= len(row["input_ids"])
    return order


def _digest(rows: list[Row]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row.get("messages")).encode())
        digest.update(torch.stack([row["input_ids"], row["labels"]]).numpy().tobytes())
    return digest.hexdigest()


def _unfreeze(model: PreTrainedModel, full: bool, parts: tuple[str, ...]) -> dict[str, torch.dtype]:
    """Choose what trains, and hold it in fp32, where small updates survive. Returns the dtypes that it had."""
    dtypes = {}
    for name, weight in model.named_parameters():
        weight.requires_grad_(weight.requires_grad and (full or any(part in name for part in parts)))
        if weight.requires_grad:
            dtypes[name], weight.data = weight.dtype, weight.data.float()
    if not full:
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0  # frozen layers have nothing to regularise, and the stitches should see what they will
    return dtypes


def _resume_point(run: Path, settings: dict[str, Any]) -> str | None:
    if not (checkpoints := checkpoints_in(run)):
        (run / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")  # read only once a checkpoint follows it
        return None
    saved = read_json(run / SETTINGS)
    if changed := [key for key in settings if saved.get(key) != settings[key]]:
        raise InputError(
            f"{run} holds an unfinished run with a different {'; '.join(changed)}. Repeat its command to resume it, "
            "or remove that folder."
        )
    note(f"Resuming from {checkpoints[-1]}.")
    return str(checkpoints[-1])


def _save(model: PreTrainedModel, dtypes: dict[str, torch.dtype], source: Source, out: Path) -> None:
    for name, weight in model.named_parameters():
        weight.data = weight.data.to(dtypes.get(name, weight.dtype))
    model.config.use_cache = getattr(source.config, "use_cache", True)  # `Trainer` turned it off
    model.generation_config = type(model.generation_config)()  # the source's own follow, unchecked as published
    with new_folder(out) as folder:
        model.save_pretrained(folder, max_shard_size="5GB")
        source.save_companions(folder)
