"""Brings an unfinished training run from an earlier version up to date, on disk, just before it is resumed.

No other file knows how earlier runs differ. The run keeps its weights, Adam's state and the share of it that is done,
and goes on under today's rules: today's rows in today's order, batch size, learning rates and objective.

| Format | How it differs from the next |
|---|---|
| 1 | An output stitch (the map from a donor's layers back to the host model) has no learnt `log_scale` |
| 2 | The model is known by its path and the data by its tokens. No row is held out. Seams gain no learnt gate |

A run of today's format is migrated too if its data now makes another number of steps.

A crash loses nothing. Each change is one atomic rename and may be repeated, and `run.json` changes last, so the next
command just finishes the migration.
"""

import hashlib
import json
import random
import shutil
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from transformers.trainer import TRAINER_STATE_NAME

from ..data.documents import Documents
from ..data.forms import Document
from ..data.rows import TokenRow
from ..utils.console import note
from ..utils.files import read_json, read_tensors, write_text
from .identity import DATA_KEY, Identity
from .plan import RunPlan
from .run_folder import (
    CACHE_FOLDER,
    MIGRATED_MARKER,
    RUN_FORMAT_VERSION,
    WEIGHTS_FILE,
    checkpoint_path,
    checkpoints_in,
    read_checkpoint_file,
    step_of,
    write_run_file,
)
from .schedule import count_tokens, take_rows


def migrate(version: int, plan: RunPlan, trained: dict[str, nn.Parameter]) -> Path:
    """Make the run in `plan.folder`, saved in format `version`, fit `plan`. Returns its latest checkpoint.

    A run that fits already is left untouched. `trained` has the starting values of the tensors that train today.
    """
    run = plan.folder
    *superseded, checkpoint = checkpoints_in(run)
    state = read_checkpoint_file(checkpoint / TRAINER_STATE_NAME, read_json)
    has_todays_steps = state["max_steps"] == plan.steps and state["global_step"] == step_of(checkpoint)
    if version == RUN_FORMAT_VERSION and has_todays_steps:
        return checkpoint

    (run / MIGRATED_MARKER).touch()
    shutil.rmtree(run / CACHE_FOLDER, ignore_errors=True)
    if plan.parts.stitches:
        for file in checkpoint.glob(WEIGHTS_FILE.format(rank="*")):
            _add_new_tensors(file, trained)
    for older in superseded:  # or one might outrank the checkpoint once that is renumbered
        shutil.rmtree(older)
    checkpoint = _carry_progress(checkpoint, state, plan)
    write_run_file(run, plan.identity)
    note(
        f"{run} was begun by an earlier version of Oblivion. It keeps its weights and its progress, and goes on at "
        f"step {step_of(checkpoint):,} of {plan.steps:,}. The rows now come in another order, so some may be repeated "
        "or missed, and those that are now held out may have been trained on."
    )
    return checkpoint


def _add_new_tensors(file: Path, trained: dict[str, nn.Parameter]) -> None:
    """Add the tensors that only today's runs train, at starting values that leave the model's output unchanged.

    Format 1 saved a stitch's `gain` as its last step, not as their sum. That may stay: the weight already holds both,
    and `gain` only decides which part of it `log_scale` shrinks.

    Adam's file needs no change, since Adam starts afresh on a tensor for which it has no state.
    """
    saved = read_checkpoint_file(file, read_tensors)
    tensors = dict(saved)
    for name, weight in trained.items():
        if ".gate_stitch." in name:
            tensors.setdefault(name, weight.detach().cpu())
        elif name.endswith(".output_stitch.weight"):
            tensors.setdefault(name.removesuffix("weight") + "log_scale", torch.zeros(()))
    if len(tensors) > len(saved):
        draft = file.with_name(f".{file.name}.partial")
        save_file(tensors, draft)
        shutil.copymode(file, draft)  # safetensors makes its files private
        draft.replace(file)


def _carry_progress(checkpoint: Path, state: dict[str, Any], plan: RunPlan) -> Path:
    """Renumber the checkpoint's steps, so that the same share of the run is done. Returns its new path."""
    old_steps = state["max_steps"]

    def renumber(step: int) -> int:
        return step * plan.steps // old_steps  # rounded down, so that an unfinished run has a step left

    for entry in state["log_history"]:
        entry["step"] = renumber(entry["step"])
    state["global_step"] = renumber(state["global_step"])
    state["max_steps"] = plan.steps
    state["epoch"] = state["global_step"] / plan.steps
    # `Trainer` would prefer the saved values of these two to its arguments.
    state["train_batch_size"] = plan.batch_size
    state["logging_steps"] = plan.arguments.logging_steps
    write_text(checkpoint / TRAINER_STATE_NAME, json.dumps(state, indent=2) + "\n")
    return checkpoint.rename(checkpoint_path(plan.folder, state["global_step"]))


def identity_in_format(version: int, plan: RunPlan) -> Identity:
    """What `run.json` would hold if this same command had begun the run in format `version`."""
    identity = dict(plan.identity)
    if version <= 2:
        identity["model"] = plan.source.revision or str(Path(plan.source.name).resolve())
        identity[DATA_KEY] = _format_2_data_hash(plan)
        identity["batch_size"] = plan.settings.batch_size or plan.parts.default_batch_size(plan.seq_len)
        del identity["anchor"]  # there was no such option, so the command that resumes may choose
    return identity


def _format_2_data_hash(plan: RunPlan) -> str:
    """A hash of every row of the run, in the order in which formats 1 and 2 trained on them."""
    schedule = plan.schedule
    settings = plan.settings
    rows = schedule.maker.rows(_whole_documents(schedule.documents))
    tokens = settings.tokens or (settings.epochs or 1) * count_tokens(rows)
    order = _shuffled_passes(schedule.packed(rows), settings.seed)

    digest = hashlib.sha256()
    for row in take_rows(order, tokens):
        digest.update(json.dumps(row.get("messages")).encode())
        digest.update(torch.stack([row["input_ids"], row["labels"]]).numpy().tobytes())
    return digest.hexdigest()


def _whole_documents(documents: Documents) -> list[Document]:
    """`Documents` splits a long text into pieces, which formats 1 and 2 tokenised as one."""
    whole = []
    for _, group in groupby(documents, key=lambda document: document.number):
        pieces = list(group)
        text = "".join(piece.text for piece in pieces)
        whole.append(replace(pieces[-1], text=text))
    return whole


def _shuffled_passes(rows: list[TokenRow], seed: int) -> Iterator[TokenRow]:
    shuffler = random.Random(seed)
    while True:
        yield from shuffler.sample(rows, len(rows))
