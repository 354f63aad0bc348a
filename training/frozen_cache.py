"""Keeps the outputs of frozen modules on disk during `train`, so that an input that comes again does not run them.

Two kinds are cached: pretrained encoders for pictures or sound, and the first block of a fusion. A block is the run of
a donor model's layers that a seam splices into the host model. Each function returns a context that ends the caching.
"""

import hashlib
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..base_loss import IGNORED
from ..data.rows import TokenRow
from ..oblivion_seam import Seam
from ..utils.files import read_tensors
from .ranks import rank, world_size

MAX_DISK_SHARE = 0.5  # of the space that is free when the run begins


def _digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.cpu().numpy().tobytes()).hexdigest()


def _cache_file(folder: Path, digest: str) -> Path:
    return folder / f"{digest}-{rank()}.safetensors"


def _store(output: Tensor, file: Path) -> None:
    draft = file.with_suffix(".partial")
    with suppress(SafetensorError, OSError):  # the disk is full, so the output will be computed again
        save_file({"output": output.contiguous()}, draft)
        draft.rename(file)


def _load(file: Path) -> Tensor:
    return read_tensors(file)["output"]


def _has_trained_weights(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def cache_encoders(model: PreTrainedModel, folder: Path) -> ExitStack:
    """Cache the outputs of the frozen encoders that `oblivion attach` gave a model, by their inputs."""
    min_free_bytes = (1 - MAX_DISK_SHARE) * shutil.disk_usage(folder.parent).free

    def cached_forward(forward: Callable[..., Tensor], values: Tensor, *length: int) -> Tensor:
        """An encoder of sound is also given the `length` of `values` without the padding that its batch added."""
        unpadded = values[..., : length[0]] if length else values
        file = _cache_file(folder, _digest(unpadded.float()))
        if file.exists():
            return _load(file).to(values.device)
        output = forward(values, *length)
        if shutil.disk_usage(folder).free > min_free_bytes:
            _store(output, file)
        return output

    host = getattr(model, "host", model)
    encoders = getattr(host.base_model, "encoders", {})
    undo = ExitStack()
    for encoder in encoders.values():
        if _has_trained_weights(encoder):
            continue
        folder.mkdir(exist_ok=True)
        undo.callback(setattr, encoder, "forward", encoder.forward)
        encoder.forward = partial(cached_forward, encoder.forward)
    return undo


class _RowKey(NamedTuple):
    """What identifies a row. Nothing after its last label matters, so `length` ends there."""

    digest: str
    length: int


def _row_key(ids: Tensor, labels: Tensor) -> _RowKey:
    label_positions = (labels != IGNORED).nonzero()
    length = int(label_positions.max()) + 1 if len(label_positions) else len(labels)
    return _RowKey(_digest(torch.stack([ids, labels])[:, :length].long()), length)


class _BlockCache:
    """Stands in for a seam's `read_block`, and stores its output for each row in `repeated`.

    A stored output is always preferred to a fresh one, so a resumed run sees the same numbers as an unbroken one.
    """

    def __init__(self, read_block: Callable[..., Tensor], repeated: set[_RowKey], folder: Path) -> None:
        self.read_uncached = read_block
        self.repeated = repeated
        self.folder = folder
        self.batch_keys: list[_RowKey] = []

    def identify_rows(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        """A hook before the model's forward pass, since the block itself never sees the tokens."""
        ids = kwargs["input_ids"]
        labels = kwargs.get("labels", ids)
        self.batch_keys = [_row_key(row_ids, row_labels) for row_ids, row_labels in zip(ids, labels, strict=True)]

    def read_block(self, entering: Tensor, **block_inputs: Any) -> Tensor:
        """The block's output for `entering`. Both are [rows, tokens, the donor's width]."""
        files = [_cache_file(self.folder, key.digest) for key in self.batch_keys]
        fresh = None
        if not all(file.exists() for file in files):
            fresh = self.read_uncached(entering, **block_inputs)

        outputs = []
        for index, (key, file) in enumerate(zip(self.batch_keys, files, strict=True)):
            if fresh is None or file.exists():
                output = _load(file)
            else:
                output = fresh[index, : key.length]
                if key in self.repeated:
                    _store(output, file)
            outputs.append(output.to(entering.device))

        # An extra row of the batch's full length makes `pad_sequence` pad the others to that length.
        full_length_row = entering[0].to(outputs[0])
        return pad_sequence([*outputs, full_length_row], batch_first=True)[:-1]


def cache_first_block(model: PreTrainedModel, rows: list[TokenRow], folder: Path) -> ExitStack:
    """Cache the lowest seam's block for those of `rows` that repeat, if its outputs are fixed and fit on the disk.

    A row is identified by its tokens, so the run must have no media.
    """
    undo = ExitStack()
    writing_seams = [seam for seam in model.seams.values() if seam.config.writes]
    seam = min(writing_seams, key=lambda seam: seam.config.after_layer)
    if not _has_fixed_outputs(seam, model.host):
        return undo

    uses = Counter(_row_key(row["input_ids"], row["labels"]) for row in rows)
    repeated = {key for key, count in uses.items() if count > 1}
    bytes_per_token = torch.float32.itemsize * seam.config.donor_config.hidden_size
    needed_bytes = bytes_per_token * sum(key.length for key in repeated) * world_size()
    if not repeated or needed_bytes > MAX_DISK_SHARE * shutil.disk_usage(folder.parent).free:
        return undo

    folder.mkdir(exist_ok=True)
    cache = _BlockCache(seam.read_block, repeated, folder)
    undo.enter_context(model.register_forward_pre_hook(cache.identify_rows, with_kwargs=True))
    seam.read_block = cache.read_block
    undo.callback(delattr, seam, "read_block")
    return undo


def _has_fixed_outputs(seam: Seam, host: nn.Module) -> bool:
    """Whether the seam runs layers through `read_block`, and neither they nor anything that feeds them trains."""
    if seam.config.is_whole or seam.input_stitch is None or not seam.config.layers:
        return False
    return not any(_has_trained_weights(module) for module in (host, seam.input_stitch, seam.block))
