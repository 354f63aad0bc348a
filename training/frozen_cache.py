"""Keeps the outputs of frozen blocks and encoders on disk, so that what comes round again does not run them."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..base_loss import IGNORED
from ..data.rows import Row
from ..utils.files import read_tensors
from .ranks import rank, world_size


def _key(ids: Tensor, labels: Tensor) -> tuple[str, int]:
    """A row's name, and its length. Nothing after its last label matters."""
    length = int((labels != IGNORED).nonzero().max()) + 1
    return hashlib.sha256(torch.stack([ids, labels])[:, :length].long().cpu().numpy().tobytes()).hexdigest(), length


def _keep(output: Tensor, file: Path) -> None:
    with suppress(SafetensorError, OSError):  # the disk is full, so it will be computed again
        save_file({"output": output.contiguous()}, file.with_suffix(".partial"))
        file.with_suffix(".partial").rename(file)


def cache_encoders(model: PreTrainedModel, folder: Path) -> ExitStack:
    """Cache attached encoders that are frozen, by their input, in up to half of the free disk."""
    undo, floor = ExitStack(), shutil.disk_usage(folder.parent).free / 2

    def cached(forward: Callable[..., Tensor], values: Tensor, *length: int) -> Tensor:
        own = values[..., : length[0]] if length else values  # without the padding that its batch gave it
        name = hashlib.sha256(own.float().cpu().numpy().tobytes()).hexdigest()
        if (file := folder / f"{name}-{rank()}.safetensors").exists():
            return read_tensors(file)["output"].to(values.device)
        output = forward(values, *length)
        if shutil.disk_usage(folder).free > floor:
            _keep(output, file)
        return output

    for encoder in getattr(getattr(model, "host", model).base_model, "encoders", {}).values():
        if not any(weight.requires_grad for weight in encoder.parameters()):
            folder.mkdir(exist_ok=True)
            undo.callback(setattr, encoder, "forward", encoder.forward)
            encoder.forward = partial(cached, encoder.forward)
    return undo


def cache_first_block(model: PreTrainedModel, rows: list[Row], folder: Path) -> ExitStack:
    """Cache the lowest seam's block, if nothing that feeds it trains, and if the rows that repeat fit the disk.

    A stored output is always preferred to a fresh one, so a resumed run sees the same numbers as an unbroken one.
    Caching ends when the result is closed.
    """
    writing, undo = (seam for seam in model.seams.values() if seam.output_stitch is not None), ExitStack()
    if (seam := min(writing, key=lambda seam: seam.config.after_layer)).config.is_whole:
        return undo
    feeding = (weight for part in (model.host, seam.input_stitch, seam.block) for weight in part.parameters())
    if not seam.config.layers or any(x.requires_grad for x in feeding) or any("messages" in row for row in rows):
        return undo
    counts = Counter(_key(row["input_ids"], row["labels"]) for row in rows)
    repeated = {key for key, count in counts.items() if count > 1}
    needed = 4 * seam.config.donor_config.hidden_size * sum(length for _, length in repeated) * world_size()
    if not repeated or needed > shutil.disk_usage(folder.parent).free / 2:
        return undo
    folder.mkdir(exist_ok=True)
    keys: list[tuple[str, int]] = []
    read_block = seam.read_block

    def note_rows(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        keys[:] = map(_key, kwargs["input_ids"], kwargs.get("labels", kwargs["input_ids"]))

    def read_cached(entering: Tensor, **block_inputs: Any) -> Tensor:
        files = [folder / f"{name}-{rank()}.safetensors" for name, _ in keys]
        fresh = None if all(file.exists() for file in files) else read_block(entering, **block_inputs)
        outputs = []
        for index, (key, file) in enumerate(zip(keys, files, strict=True)):
            output = read_tensors(file)["output"] if file.exists() else fresh[index, : key[1]]  # type: ignore[index]
            if key in repeated and not file.exists():
                _keep(output, file)
            outputs.append(output.to(entering.device))
        return pad_sequence([*outputs, entering[0].to(outputs[0])], batch_first=True)[:-1]

    undo.enter_context(model.register_forward_pre_hook(note_rows, with_kwargs=True))
    seam.read_block = read_cached
    undo.callback(delattr, seam, "read_block")
    return undo
