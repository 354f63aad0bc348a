"""Brings an unfinished training run from an earlier version up to date, on disk, just before it is resumed.

No other file knows how earlier runs differ. The run keeps its weights, Adam's state and the share of it that is done,
and goes on under today's rules: today's rows in today's order, batch size, learning rates and objective.

| Format | How it differs from the next |
|---|---|
| 1 | An output stitch (the map from a donor's layers back to the host model) has no learnt `log_scale` |
| 2 | The model is known by its path and the data by its tokens. No row is held out. Seams gain no learnt gate |
| 3 | One hash stands for the documents and for the options that make rows of them. Rows are held out one by one |

Earlier versions also read some files as other documents, and made other rows of some. So if the hash of a run's data
differs from today's, the data may still be the same. `require_same_run` decides, and says what it could not verify.

A run of today's format is migrated too if its data now makes another number of steps.

A crash loses nothing. Each change is one atomic rename and may be repeated, and `run.json` changes last, so the next
command just finishes the migration.
"""

import hashlib
import json
import math
import os
import random
import shutil
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import nn
from transformers.trainer import TRAINER_STATE_NAME

from ..data.documents import Documents
from ..data.forms import Document
from ..data.rows import TokenRow, row_length
from ..utils.console import note
from ..utils.files import read_json, read_tensors, write_text
from .identity import Identity, hash_values, require_same_identity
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

OLD_DATA_KEY = "data, tokens or seq_len"  # in the identity of formats 1 to 3
KEYS_SINCE_FORMAT_4 = ("data", "tokens", "epochs", "seq_len", "packing", "use of eval_data")
STABLE_SUFFIXES = (".txt", ".md", ".json", ".jsonl", ".parquet")  # files whose plain texts every version reads alike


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
        f"step {step_of(checkpoint):,} of {plan.steps:,}. The rows may now differ or come in another order, so "
        "some may be repeated or missed, and those that are now held out may have been trained on."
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
    state["train_batch_size"] = plan.batches.size
    state["logging_steps"] = plan.arguments.logging_steps
    write_text(checkpoint / TRAINER_STATE_NAME, json.dumps(state, indent=2) + "\n")
    return checkpoint.rename(checkpoint_path(plan.folder, state["global_step"]))


def require_same_run(version: int, saved: Identity, plan: RunPlan) -> None:
    """Refuse to resume the run that was `saved` in format `version`, if it is known to be another command's."""
    if version == RUN_FORMAT_VERSION:
        require_same_identity(plan.folder, saved, plan.identity)
        return

    expected = _old_identity(version, plan)
    if saved.get(OLD_DATA_KEY) == expected[OLD_DATA_KEY] or _is_known_to_differ(version, saved, plan):
        require_same_identity(plan.folder, saved, expected)
        return

    del expected[OLD_DATA_KEY]
    require_same_identity(plan.folder, saved, expected)
    note(
        f"Could not verify that {plan.folder} was begun on this data, with this --tokens, --epochs, --seq-len and "
        "packing, and with or without --eval-data as now. The earlier version that began it kept one hash of them all, "
        "and may have read the same files differently. The model and all other settings match, so the run goes on. If "
        "it was begun on other data, stop it, remove that folder and start again."
    )


def _old_identity(version: int, plan: RunPlan) -> Identity:
    """What `run.json` would hold if this command had begun the run in format `version`, on today's documents."""
    identity = {key: value for key, value in plan.identity.items() if key not in KEYS_SINCE_FORMAT_4}
    if version == 3:
        identity[OLD_DATA_KEY] = _format_3_options(plan).data_hash(plan.schedule.documents.digest)
        return identity

    identity["model"] = plan.source.revision or str(Path(plan.source.name).resolve())
    identity[OLD_DATA_KEY] = _format_2_data_hash(plan)
    identity["batch_size"] = plan.settings.batch_size or _format_2_batch_size(plan)
    del identity["anchor"]  # there was no such option, so the command that resumes may choose
    return identity


def _is_known_to_differ(version: int, saved: Identity, plan: RunPlan) -> bool:
    """Whether a hash of the data that is not today's must be the command's fault, and not the version's."""
    if _reads_alike_in_every_version(plan):
        return True
    if version < 3:
        return False
    digest = plan.schedule.documents.digest
    return any(options.data_hash(digest) == saved.get(OLD_DATA_KEY) for options in _usual_format_3_options(plan))


def _reads_alike_in_every_version(plan: RunPlan) -> bool:
    """Whether the data is plain text without special tokens, all read, from a list of rows or files that it names."""
    documents = plan.schedule.documents
    data = plan.settings.data
    items = data if isinstance(data, list | tuple) else [data]
    if documents.is_partial or not all(isinstance(item, dict) or _is_stable_file(item) for item in items):
        return False

    special_tokens = plan.schedule.maker.tokenizer.get_added_vocab()
    for document in documents:
        if document.messages or document.prompt or any(token in document.text for token in special_tokens):
            return False
    return True


def _is_stable_file(item: object) -> bool:
    return isinstance(item, str | os.PathLike) and Path(item).suffix in STABLE_SUFFIXES and Path(item).is_file()


class _Format3Options(NamedTuple):
    """The options that format 3 hashed together with the documents, in its order."""

    tokens: int | None
    epochs: float
    seq_len: int | None
    packing: bool
    holds_rows_out: bool

    def data_hash(self, documents_digest: str) -> str:
        return hash_values([documents_digest, self])


def _format_3_options(plan: RunPlan) -> _Format3Options:
    settings = plan.settings
    holds_rows_out = settings.eval_data is None
    return _Format3Options(settings.tokens, settings.epochs or 1.0, settings.seq_len, settings.packing, holds_rows_out)


def _usual_format_3_options(plan: RunPlan) -> Iterator[_Format3Options]:
    """Today's options and round numbers, in every combination.

    If one of them gives the saved hash with today's documents, the data is the same and the options are not.
    """
    today = _format_3_options(plan)
    round_counts = {digits * 10**power for digits in range(1, 100) for power in range(10)}
    powers_of_two = {2**power for power in range(2, 36)}
    run_lengths = [today]
    run_lengths += [today._replace(tokens=tokens, epochs=1.0) for tokens in round_counts | powers_of_two]
    run_lengths += [today._replace(tokens=None, epochs=twentieths / 20) for twentieths in range(1, 201)]
    seq_lens = {None, today.seq_len, *(2**power for power in range(4, 18)), *(3 * 2**power for power in range(4, 13))}

    for options, seq_len, packing, holds_rows_out in product(run_lengths, seq_lens, (True, False), (True, False)):
        yield options._replace(seq_len=seq_len, packing=packing, holds_rows_out=holds_rows_out)


def _format_2_batch_size(plan: RunPlan) -> int:
    """The default of formats 1 and 2: four rows, or for stitches alone as few as hold 512 tokens."""
    parts = plan.parts
    if parts.everything or parts.lora or parts.towers:
        return 4
    seq_len = None if plan.schedule.documents.has_media else plan.settings.seq_len
    return min(4, math.ceil(512 / row_length(seq_len, plan.source.config)))


def _format_2_data_hash(plan: RunPlan) -> str:
    """A hash of every row of the run, in the order in which formats 1 and 2 trained on them."""
    schedule = plan.schedule
    settings = plan.settings
    rows = schedule.maker.rows(_whole_documents(schedule.documents))
    tokens = settings.tokens or (settings.epochs or 1) * sum(count_tokens(row) for row in rows)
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
