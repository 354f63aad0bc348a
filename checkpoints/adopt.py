"""`oblivion adopt`: puts this repository's code beside the weights of a published model that it implements."""

import shutil
from pathlib import Path

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from ..base_errors import InputError
from ..base_parts import MODEL_CLASS_NAMES, find_model
from ..base_quantized import is_fp8
from ..utils.console import progress
from ..utils.files import PathLike, link_or_copy, new_folder, require_new
from .reader import Reader
from .source import Source
from .writer import save_config

# These are made by `fuse` and `attach`, and nobody else publishes them.
UNPUBLISHED_MODEL_TYPES = ("oblivion", "oblivion_attached")


def adopt(source: PathLike, out: PathLike, *, revision: str | None = None) -> Path:
    """Write the new folder `out`, which loads the checkpoint `source` with `trust_remote_code=True`.

    The weights keep their published names. They are hard links where the disk allows, and otherwise copies, so the
    folder outlives the original. The checkpoint's own code is neither run nor kept.

    Args:
        source: A folder or Hub id.
        out: The folder to create. It appears only once it is complete.
        revision: A Hub branch, tag or commit.
    """
    out = require_new(out)
    published = Source(source, revision)
    _require_implemented(published, source)
    if published.fields.get("quantization_config") and not is_fp8(published.config):
        raise InputError(f"{source} is quantised. Adopt its full-precision or FP8 checkpoint.")
    reader = Reader(published)
    reader.shards(reader.stored())  # this refuses a checkpoint that lacks tensors, before its shards are fetched

    with new_folder(out) as folder:
        published.save_companions(folder)
        _link_weights(published, folder)
        reader.model.config.parents = {published.credit: published.revision}
        save_config(reader.model, folder)
    return out


def _require_implemented(published: Source, given_name: PathLike) -> None:
    names = [name for model_type, name in MODEL_CLASS_NAMES.items() if model_type not in UNPUBLISHED_MODEL_TYPES]
    config_classes = [find_model(name).config_class for name in dict.fromkeys(names)]
    if not any(config_class.reads(published.fields) for config_class in config_classes):
        stated_type = published.fields.get("model_type")
        titles = ", ".join(config_class.title for config_class in config_classes)
        raise InputError(f"{given_name} has the model type {stated_type!r}. adopt knows {titles}.")


def _link_weights(published: Source, folder: Path) -> None:
    shards = published.fetch_weights()
    with progress("Linking or copying weights", len(shards)) as advance:
        for shard in shards:
            link_or_copy(published.require(shard), folder / shard)
            advance(1)
    index = published.find(SAFE_WEIGHTS_INDEX_NAME)
    if index:
        shutil.copyfile(index, folder / index.name)
