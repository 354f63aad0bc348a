"""Writes the result of `train` a tensor at a time, so that no rank ever holds the whole model."""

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
from .ranks import gather, on_first_rank, rank, wait_for_all
from .trainable import lora_layers


@torch.no_grad()
def save_trained(
    model: PreTrainedModel, changed: set[str], source: Source, out: Path, add_files: Callable[[Path], None]
) -> None:
    """Write the `changed` tensors from `model`, and all others from `source`, with any LoRA merged into them.

    What did not train therefore keeps its stored precision, even if it was quantised or cast for the run. Every rank
    must call this. `add_files` puts more files into the folder before it takes the name `out`.
    """
    reader = Reader(source)
    stored_names = reader.stored()
    layout = layout_of(reader.model)
    tied_to = reader.model.all_tied_weights_keys
    changed = changed | {name for name, original in tied_to.items() if original in changed}
    # PEFT moves an adapted layer's own weights into a child called `base_layer`.
    in_memory = {name.replace(".base_layer.", "."): tensor for name, tensor in model.state_dict().items()}
    adapters = {f"{name}.weight": layer for name, layer in lora_layers(model).items()}

    def finished(name: str, tensor: Tensor) -> Tensor:
        """The tensor as it is to be stored."""
        if name in adapters:
            tensor = tensor.float() + adapters[name].get_delta_weight("default").cpu()
        tensor = tensor.to("cpu", layout[name].dtype, copy=name in tied_to)  # safetensors refuses shared memory
        if (name in changed or name in adapters) and not tensor.isfinite().all():
            raise InputError(f"{name} is no longer finite, so nothing was written. Try a lower learning rate.")
        return tensor

    with on_first_rank(lambda: new_folder(out)) as folder:
        writer = ShardWriter(folder)
        for name in stored_names:
            if name not in changed:
                continue
            wait_for_all()  # or the others would wait inside `gather`, which times out, while a shard is written
            tensor = gather(in_memory[name])
            if rank() == 0:
                writer.add(name, finished(name, tensor))

        if rank() == 0:
            for name, tensor in reader.read(name for name in stored_names if name not in changed):
                writer.add(name, finished(name, tensor))
            finish_copy(writer, reader.model, source)
            add_files(folder)
