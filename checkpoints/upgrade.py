"""`oblivion upgrade`: give an older folder today's code."""

import os
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from ..base_errors import InputError, brief
from ..utils.console import note
from ..utils.files import PathLike, read_json
from ..utils.models import context_length, input_device
from .code import other_code, replace_code
from .loading import load_model, spilling
from .source import Source

TOKENS = 48
TOLERANCE = {torch.float32: 1e-3}  # relative to the logits' spread. In half precision, kernels differ by some 3%


def upgrade(model: PathLike) -> Path:
    """Replace the code in the folder `model` with today's, if both give the same logits. The weights stay as they are.

    This runs the folder's own code, which is then kept in `code.previous`.
    """
    if not other_code(folder := model_folder(model)):
        note(f"{folder} has today's code already.")
        return folder
    before, loaded = own_logits(folder), load_model(Source(folder))
    apart = (_logits(loaded) - before).norm() / (before - before.mean(-1, keepdim=True)).norm()
    if not apart <= TOLERANCE.get(loaded.dtype, 0.05):
        raise InputError(f"{folder} gives logits {apart:.1%} apart with today's code, so it is unchanged.")
    note(f"The logits agree to {apart:.1e}. The earlier code is kept in {replace_code(folder)}.")
    return folder


def model_folder(model: PathLike) -> Path:
    """`model` as a folder that holds one of our models, with its code."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"This writes into a model's folder, so save the {type(model).__name__} and name that.")
    if not (folder := Path(model).expanduser()).is_dir():
        raise InputError(f"{model} is not a folder.")
    if "AutoModelForCausalLM" not in Source(folder).fields.get("auto_map", {}):
        raise InputError(f"{model} carries no code. Make it with `oblivion fuse`, `adopt` or `attach`.")
    return folder


def own_logits(folder: Path) -> Tensor:
    """The logits for some fixed tokens, from the folder's own code."""
    Source(folder).fetch_weights()
    try:
        with spilling() as spill:
            # Not through the Auto class, which would prefer the installed code if that is registered.
            reference = read_json(folder / "config.json")["auto_map"]["AutoModelForCausalLM"]
            own = get_class_from_dynamic_module(reference, folder)
            return _logits(own.from_pretrained(folder, use_safetensors=True, device_map="auto", offload_folder=spill))
    except Exception as error:
        raise InputError(f"{folder} does not load with its own code: {brief(error)}") from None


@torch.no_grad()
def _logits(model: PreTrainedModel) -> Tensor:
    count, vocab_size = min(TOKENS, context_length(model.config) or TOKENS), model.config.get_text_config().vocab_size
    ids = torch.randint(vocab_size // 8, vocab_size // 2, (1, count), generator=torch.Generator().manual_seed(0))
    return model(ids.to(input_device(model)), use_cache=False).logits.float().cpu()
