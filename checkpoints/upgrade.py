"""`oblivion upgrade`: replaces the code that a saved model carries with the installed version's."""

import os
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import CONFIG_NAME

from ..base_errors import InputError, brief
from ..utils.console import note
from ..utils.files import PathLike, read_json
from ..utils.models import context_length, input_device
from .code import other_code, replace_code
from .loading import load_model, temporary_offload_folder
from .source import Source

PROBE_TOKENS = 48
# How far the old and the new code's logits may differ, relative to the spread of the logits.
FLOAT32_TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 0.05  # kernels alone differ by some 3%


def upgrade(model: PathLike) -> Path:
    """Replace the code in the folder `model` with today's, if both give the same logits. The weights stay as they are.

    This runs the folder's own code, which is then kept in `code.previous`.
    """
    folder = model_folder(model)
    if not other_code(folder):
        note(f"{folder} has today's code already.")
        return folder

    old_logits = logits_from_own_code(folder)
    new_model = load_model(Source(folder))
    spread = (old_logits - old_logits.mean(-1, keepdim=True)).norm()
    difference = (_probe_logits(new_model) - old_logits).norm() / spread
    tolerance = FLOAT32_TOLERANCE if new_model.dtype == torch.float32 else HALF_PRECISION_TOLERANCE
    if difference.isnan() or difference > tolerance:
        raise InputError(f"{folder} gives logits {difference:.1%} apart with today's code, so it is unchanged.")
    backup = replace_code(folder)
    note(f"The logits agree to {difference:.1e}. The earlier code is kept in {backup}.")
    return folder


def model_folder(model: PathLike) -> Path:
    """`model` as a path. It must be a local folder that holds one of our models, with its code."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"This writes into a model's folder, so save the {type(model).__name__} and name that.")
    folder = Path(model).expanduser()
    if not folder.is_dir():
        raise InputError(f"{model} is not a folder.")
    if "AutoModelForCausalLM" not in Source(folder).fields.get("auto_map", {}):
        raise InputError(f"{model} carries no code. Make it with `oblivion fuse`, `adopt` or `attach`.")
    return folder


def logits_from_own_code(folder: Path) -> Tensor:
    """The logits for some fixed tokens, from the code that the folder carries."""
    Source(folder).fetch_weights()  # so that damaged weights are not blamed on the code
    try:
        # Not through the Auto class, which would prefer the installed code if that is registered.
        class_reference = read_json(folder / CONFIG_NAME)["auto_map"]["AutoModelForCausalLM"]
        model_class = get_class_from_dynamic_module(class_reference, folder)
        with temporary_offload_folder() as offload_folder:
            model = model_class.from_pretrained(
                folder, use_safetensors=True, device_map="auto", offload_folder=offload_folder
            )
            return _probe_logits(model)
    except Exception as error:
        raise InputError(f"{folder} does not load with its own code: {brief(error)}") from None


@torch.no_grad()
def _probe_logits(model: PreTrainedModel) -> Tensor:
    length = min(PROBE_TOKENS, context_length(model.config) or PROBE_TOKENS)
    vocab_size = model.config.get_text_config().vocab_size
    # Special tokens, such as the placeholders of media, lie at the ends of a vocabulary.
    ids = torch.randint(vocab_size // 8, vocab_size // 2, (1, length), generator=torch.Generator().manual_seed(0))
    return model(ids.to(input_device(model)), use_cache=False).logits.float().cpu()


own_logits = logits_from_own_code  # RENAMED
