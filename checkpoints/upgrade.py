"""Replaces the code that a saved model carries with the installed version's, for `oblivion upgrade` and `card`.

Several files must change together, and the command may be killed at any moment. So all the changes are first staged in
a hidden folder, which appears whole, and are then moved into place. Until it appears, the model is untouched. Once it
has, the next upgrade finishes whatever is left in it.
"""

import itertools
import json
import os
import re
import shutil
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import CONFIG_NAME

from ..base_config import complete_auto_map
from ..base_errors import InputError, summarize_error
from ..base_families import language_model_class
from ..configuration_step3p5 import STOCK_CLASS_GUARD
from ..utils.console import note
from ..utils.files import PathLike, new_folder, read_json, write_text
from ..utils.models import context_length, host_of, input_device
from .code import HANDLER, code_for, module_of
from .loading import load_model, temporary_offload_folder
from .source import Source

BACKUP_SUFFIX = ".previous"
STAGING_FOLDER = ".upgrade"  # in the model's folder. It holds these two:
INCOMING = "incoming"  # what is to be moved into the model's folder
OBSOLETE = "obsolete"  # an empty file for each one that is to be deleted there
# The names of the files of code that this release or an earlier one may have written. Any other file is the user's.
OUR_FILES = re.compile(
    r"errors\.py|attached_encoders\.py|(base|configuration|fast|generation|integrations|kernels|layers|media|modeling"
    r"|muse_spark|oblivion|omni|processing|qwen3_omni|serving|step3p5|utils)_\w+\.py"
)
RENAMED_IN_HANDLER = {"generation_requests": "serving_requests"}  # modules that an earlier release's handler imports

PROBE_TOKENS = 48
# How far the old and the new code's logits may differ, relative to the spread of the logits.
FLOAT32_TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 0.05  # kernels alone differ by some 3%


def bring_up_to_date(folder: Path) -> bool:
    """Do the steps of an upgrade that `folder` needs. Returns whether it needed any."""
    was_interrupted = finish_interrupted_upgrade(folder)
    if not outdated_code(folder):
        return was_interrupted

    difference = _require_same_logits(folder)
    backup = backup_path(folder / "code")
    with new_folder(folder / STAGING_FOLDER) as staging:
        _stage_backup(folder, staging / INCOMING / backup.name)
        _stage_code(folder, staging)
        _stage_handler(folder, staging / INCOMING)
        _stage_config(folder, staging / INCOMING)
    _apply_staged_changes(folder)
    note(f"{folder} now has today's code. The logits agree to {difference:.1e}. The earlier code is kept in {backup}.")
    return True


def finish_interrupted_upgrade(folder: Path) -> bool:
    """Finish an upgrade that was killed while it moved files into place. Returns whether there was one."""
    if not (folder / STAGING_FOLDER).is_dir():
        return False
    _apply_staged_changes(folder)
    note(f"The interrupted upgrade of {folder} is now finished.")
    return True


def model_folder(model: PathLike) -> Path:
    """`model` as a path. It must be a local folder that holds one of our models, with its code."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"This writes into a model's folder, so save the {type(model).__name__} and name that.")
    folder = Path(model).expanduser()
    if not folder.is_dir():
        raise InputError(f"{model} is not a folder.")
    source = Source(folder)
    is_adapter = source.folder != folder
    if is_adapter or "AutoModelForCausalLM" not in source.fields.get("auto_map", {}):
        raise InputError(f"{model} carries no code. Make it with `oblivion fuse`, `adopt` or `attach`.")
    return folder


def outdated_code(folder: Path) -> list[Path]:
    """The files of ours in `folder` that differ from today's, or that today's code no longer has."""
    current = code_for(folder)
    ours = [path for path in sorted(folder.glob("*.py")) if OUR_FILES.fullmatch(path.name)]
    return [path for path in ours if path.read_text(encoding="utf-8", errors="replace") != current.get(path.name)]


def backup_path(path: Path) -> Path:
    """An unused name beside `path`, under which to keep what it holds now."""
    backup = path.with_name(path.name + BACKUP_SUFFIX)
    numbers = itertools.count(2)
    while backup.exists():
        backup = path.with_name(f"{path.name}{BACKUP_SUFFIX}{next(numbers)}")
    return backup


def _require_same_logits(folder: Path) -> float:
    """Compare the folder's own code with today's. Returns how far their logits differ, relative to their spread."""
    old_logits = logits_from_own_code(folder)
    new_model = load_model(Source(folder))
    spread = (old_logits - old_logits.mean(-1, keepdim=True)).norm()
    difference = (_probe_logits(new_model) - old_logits).norm() / spread
    tolerance = FLOAT32_TOLERANCE if new_model.dtype == torch.float32 else HALF_PRECISION_TOLERANCE
    if difference.isnan() or difference > tolerance:
        raise InputError(f"{folder} gives logits {difference:.1%} apart with today's code, so it is unchanged.")
    return difference.item()


def _stage_backup(folder: Path, backup: Path) -> None:
    backup.mkdir(parents=True)
    for path in (folder / CONFIG_NAME, *folder.glob("*.py")):
        shutil.copyfile(path, backup / path.name)


def _stage_code(folder: Path, staging: Path) -> None:
    """Stage today's files, and the removal of ours that today's code no longer has."""
    current = code_for(folder)
    for name, text in current.items():
        write_text(staging / INCOMING / name, text)
    for path in outdated_code(folder):
        if path.name not in current:
            write_text(staging / OBSOLETE / path.name, "")


def _stage_handler(folder: Path, incoming: Path) -> None:
    """The user may have edited the endpoint's handler, so only the names of the modules that it imports change."""
    if not (folder / HANDLER).exists():
        return
    text = (folder / HANDLER).read_text(encoding="utf-8")
    for old_name, new_name in RENAMED_IN_HANDLER.items():
        text = text.replace(old_name, new_name)
    write_text(incoming / HANDLER, text)


def _stage_config(folder: Path, incoming: Path) -> None:
    """Point config.json at the files in which today's code has the model's classes, and away from a wrong class."""
    fields = read_json(folder / CONFIG_NAME)
    config = Source(folder).config
    classes = {cls.__name__: cls for cls in (type(config), language_model_class(config))}
    for auto_class, reference in fields["auto_map"].items():
        class_name = reference.rpartition(".")[2]
        if class_name in classes:
            fields["auto_map"][auto_class] = f"{module_of(classes[class_name])}.{class_name}"
    fields["auto_map"] = complete_auto_map(fields["auto_map"], getattr(host_of(config), "vision_config", None))
    is_published_form = "rope_parameters" not in fields  # from `save_original_format`, and meant for other programs
    if config.model_type == "step3p5" and not is_published_form:
        fields.update(STOCK_CLASS_GUARD)
    write_text(incoming / CONFIG_NAME, json.dumps(fields, indent=2) + "\n")


def _apply_staged_changes(folder: Path) -> None:
    """Move the staged files into place. Wherever this is interrupted, it can be called again."""
    staging = folder / STAGING_FOLDER
    for path in sorted(staging.glob(f"{INCOMING}/*")):
        path.replace(folder / path.name)
    for marker in staging.glob(f"{OBSOLETE}/*"):
        (folder / marker.name).unlink(missing_ok=True)
    shutil.rmtree(staging)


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
        raise InputError(f"{folder} does not load with its own code: {summarize_error(error)}") from None


@torch.no_grad()
def _probe_logits(model: PreTrainedModel) -> Tensor:
    length = min(PROBE_TOKENS, context_length(model.config) or PROBE_TOKENS)
    vocab_size = model.config.get_text_config().vocab_size
    # Special tokens, such as the placeholders of media, lie at the ends of a vocabulary.
    ids = torch.randint(vocab_size // 8, vocab_size // 2, (1, length), generator=torch.Generator().manual_seed(0))
    return model(ids.to(input_device(model)), use_cache=False).logits.float().cpu()
