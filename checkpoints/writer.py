"""Writes a checkpoint from a stream of tensors, for the commands that make a model without holding it in memory.

The weights become a sharded safetensors checkpoint, of which only a few shards are in memory at a time.
"""

import json
import re
import shutil
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..modeling_oblivion import HEAD_MAPS
from .source import Source, tensor_byte_ranges

SHARD_BYTES = 1_000_000_000
MAX_WRITERS = 6  # one thread cannot keep a fast disk busy
FREE_BYTES_PER_WRITER = 12 * SHARD_BYTES  # each holds a shard, so a machine with little memory gets only one


class ShardWriter:
    """Collects tensors, and writes each shard once it is full. A tensor larger than a shard gets a file to itself."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._pending: dict[str, Tensor] = {}
        self._written: list[list[str]] = []  # the names of the tensors in each shard
        self._total_bytes = 0
        self._writer_count = min(MAX_WRITERS, max(1, psutil.virtual_memory().available // FREE_BYTES_PER_WRITER))
        self._writers = ThreadPoolExecutor(self._writer_count)
        self._writes: deque[Future] = deque()

    def add(self, name: str, tensor: Tensor) -> None:
        """Take the next tensor."""
        pending_bytes = sum(pending.nbytes for pending in self._pending.values())
        if pending_bytes + tensor.nbytes > SHARD_BYTES:
            self._flush()
        # Tensors that were split from a larger one share its memory, which safetensors refuses.
        is_slice = tensor._base is not None and tensor._base.nbytes > tensor.nbytes
        if is_slice:
            tensor = tensor.clone()
        self._pending[name] = tensor.contiguous()
        self._total_bytes += tensor.nbytes
        if tensor.nbytes > SHARD_BYTES:
            self._flush()

    def finish(self) -> None:
        """Write what is left, give the files their final names, and index them if there are several."""
        self._flush()
        self._wait_until(writes_left=0)
        self._writers.shutdown()
        shard_count = len(self._written)
        if shard_count == 1:
            self._draft_path(0).rename(self.folder / SAFE_WEIGHTS_NAME)
            return
        weight_map: dict[str, str] = {}
        for number, names in enumerate(self._written):
            filename = f"model-{number + 1:05d}-of-{shard_count:05d}.safetensors"
            self._draft_path(number).rename(self.folder / filename)
            weight_map.update(dict.fromkeys(names, filename))
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
        (self.folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")

    def _draft_path(self, number: int) -> Path:
        """A shard's final name holds the number of shards, which is known only at the end."""
        return self.folder / str(number)

    def _flush(self) -> None:
        if self._pending:
            path = self._draft_path(len(self._written))
            self._writes.append(self._writers.submit(save_file, self._pending, path, metadata={"format": "pt"}))
            self._written.append(list(self._pending))
            self._pending = {}
            self._wait_until(writes_left=self._writer_count - 1)

    def _wait_until(self, writes_left: int) -> None:
        """This also raises the error of a write that failed."""
        while len(self._writes) > writes_left:
            self._writes.popleft().result()


def layout_of(model: PreTrainedModel) -> dict[str, Tensor]:
    """The state dict of a model on the meta device, in the dtypes that loading gives: some modules stay in fp32."""
    float32_patterns = list(model._get_dtype_plan(model.config.dtype))
    layout = {}
    for name, tensor in model.state_dict().items():
        stays_float32 = any(re.search(pattern, name) for pattern in float32_patterns)
        layout[name] = tensor.float() if stays_float32 else tensor
    return layout


def save_config(model: PreTrainedModel, folder: Path) -> None:
    """Write the model's config. If the model is one of ours, also write the code that the config points to."""
    model.config.architectures = [type(model).__name__]
    if model._auto_class:
        custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)


def finish_copy(writer: ShardWriter, model: PreTrainedModel, source: Source) -> None:
    """Complete a changed copy of `source`: the last shard, `model`'s config and code, and `source`'s other files."""
    writer.finish()
    save_config(model, writer.folder)
    source.save_companions(writer.folder)
    copy_calibration(source, writer.folder)


def copy_calibration(source: Source, folder: Path) -> None:
    """Copy the file that `oblivion fuse --calibrate` leaves beside the weights for training, if there is one."""
    calibration = source.find(HEAD_MAPS)
    if calibration:
        (folder / HEAD_MAPS).parent.mkdir()
        shutil.copyfile(calibration, folder / HEAD_MAPS)


def overwrite_tensors(draft: Source, tensors: dict[str, Tensor]) -> None:
    """Give some tensors of an unfinished checkpoint new values of the same shape, without writing its shards again."""
    for name, tensor in tensors.items():
        filename = draft.shard_of[name]
        with draft.open(filename) as shard:
            stored_dtype = shard.get_tensor(name).dtype
        overwrite_in_file(draft.require(filename), name, tensor.to(stored_dtype))


def overwrite_in_file(path: Path, name: str, tensor: Tensor) -> None:
    """Write `tensor` over the one of this name, shape and dtype in a safetensors file."""
    raw_bytes = tensor.contiguous().view(torch.uint8)  # NumPy has no bf16
    with path.open("r+b") as file:
        file.seek(tensor_byte_ranges(file)[name].start)
        file.write(raw_bytes.numpy().tobytes())
