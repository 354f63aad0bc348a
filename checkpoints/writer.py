"""Writes a stream of tensors as a sharded safetensors checkpoint, holding one shard at a time."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..modeling_oblivion import HEAD_MAPS
from .source import Source, tensor_places

SHARD_BYTES = 1_000_000_000


def layout_of(model: PreTrainedModel) -> dict[str, Tensor]:
    """A meta model's tensors, in the dtypes that loading gives them."""
    precise = list(model._get_dtype_plan(model.config.dtype))
    return {
        name: tensor.float() if any(re.search(pattern, name) for pattern in precise) else tensor
        for name, tensor in model.state_dict().items()
    }


def save_config(model: PreTrainedModel, folder: Path) -> None:
    """Write the model's config, and the code that it points to, if that is ours."""
    model.config.architectures = [type(model).__name__]
    if model._auto_class:
        custom_object_save(model, folder, config=model.config)
    model.config.save_pretrained(folder)


class ShardWriter:
    """Collects tensors until they fill a shard. A tensor larger than a shard gets a file to itself."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pending: dict[str, Tensor] = {}
        self.shards: list[list[str]] = []
        self.total_size = 0

    def add(self, name: str, tensor: Tensor) -> None:
        """Take the next tensor."""
        if sum(x.nbytes for x in self.pending.values()) + tensor.nbytes > SHARD_BYTES:
            self._flush()
        # Parts split from one stored tensor share its memory, which safetensors refuses.
        is_part = tensor._base is not None and tensor._base.nbytes > tensor.nbytes
        self.pending[name] = (tensor.clone() if is_part else tensor).contiguous()
        self.total_size += tensor.nbytes
        if tensor.nbytes > SHARD_BYTES:
            self._flush()

    def finish(self) -> None:
        """Write what is left, give the files their final names, and index them."""
        self._flush()
        if len(self.shards) == 1:
            (self.folder / "0").rename(self.folder / SAFE_WEIGHTS_NAME)
            return
        weight_map: dict[str, str] = {}
        for number, names in enumerate(self.shards):
            filename = f"model-{number + 1:05d}-of-{len(self.shards):05d}.safetensors"
            (self.folder / str(number)).rename(self.folder / filename)
            weight_map |= dict.fromkeys(names, filename)
        index = {"metadata": {"total_size": self.total_size}, "weight_map": weight_map}
        (self.folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")

    def _flush(self) -> None:
        if self.pending:
            save_file(self.pending, self.folder / str(len(self.shards)), metadata={"format": "pt"})
            self.shards.append(list(self.pending))
            self.pending = {}


def finish_copy(writer: ShardWriter, model: PreTrainedModel, source: Source) -> None:
    """Complete a changed copy of `source`: the last shard, `model`'s config and code, and what lay beside them."""
    writer.finish()
    save_config(model, writer.folder)
    source.save_companions(writer.folder)
    copy_calibration(source, writer.folder)


def copy_calibration(source: Source, folder: Path) -> None:
    """Keep what `oblivion fuse --calibrate` left beside the weights, if anything."""
    if head_maps := source.find(HEAD_MAPS):
        (folder / HEAD_MAPS).parent.mkdir()
        shutil.copyfile(head_maps, folder / HEAD_MAPS)


def overwrite(draft: Source, tensors: dict[str, Tensor]) -> None:
    """Give some small tensors of a checkpoint that is still being written new values, in place."""
    for name, tensor in tensors.items():
        with draft.open(draft.shard_of[name]) as shard:
            stored = tensor.to(shard.get_tensor(name).dtype).contiguous().view(torch.uint8)
        with draft.require(draft.shard_of[name]).open("r+b") as file:
            start, places = tensor_places(file)
            file.seek(start + places[name][0])
            file.write(stored.numpy().tobytes())
