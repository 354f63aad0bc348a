"""Writes a trained model a tensor at a time, so that no rank ever holds all of it."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..base_errors import InputError
from ..checkpoints.reader import Reader
from ..checkpoints.source import Source
from ..checkpoints.writer import ShardWriter, finish_copy, layout_of
from ..utils.files import new_folder
from .ranks import on_first_rank, rank, wait_for_all, whole


@torch.no_grad()
def save_trained(
    model: PreTrainedModel, changed: set[str], source: Source, out: Path, add: Callable[[Path], None]
) -> None:
    """Take the `changed` tensors from `model`, and the rest from `source`, with any LoRA merged into them.

    What did not train therefore keeps its stored precision, even if it was quantised or cast for the run. `add`
    puts more files into the folder before it appears.
    """
    reader, live = Reader(source), {name.replace(".base_layer.", "."): x for name, x in model.state_dict().items()}
    adapted = {
        f"{name}.weight": module for name, module in model.named_modules() if hasattr(module, "get_delta_weight")
    }
    names, layout, tied = reader.stored(), layout_of(reader.model), reader.model.all_tied_weights_keys
    changed = changed | {name for name in tied if tied[name] in changed}

    with on_first_rank(lambda: new_folder(out)) as folder:
        writer = ShardWriter(folder)

        def write(name: str, tensor: Tensor) -> None:
            if name in adapted:
                tensor = tensor.float() + adapted[name].get_delta_weight("default").cpu()
            tensor = tensor.to("cpu", layout[name].dtype, copy=name in tied)
            if (name in changed or name in adapted) and not tensor.isfinite().all():
                raise InputError(f"{name} is no longer finite, so nothing was written. Try a lower learning rate.")
            writer.add(name, tensor)

        for name in filter(changed.__contains__, names):
            wait_for_all()  # or the others would wait inside the gather while a shard is written
            tensor = whole(live[name])
            if rank() == 0:
                write(name, tensor)
        if rank() == 0:
            for name, tensor in reader.read(name for name in names if name not in changed):
                write(name, tensor)
            finish_copy(writer, reader.model, source)
            add(folder)
