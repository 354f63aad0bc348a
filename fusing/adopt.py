"""`oblivion adopt`: put this repository's code beside a published checkpoint's weights."""

import shutil
from pathlib import Path

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from ..configuration_families import OWN_CONFIGS
from ..errors import InputError
from ..support.console import progress
from ..support.files import PathLike, new_folder, require_new, require_space
from ..support.source import Source
from .reader import Reader
from .writer import save_config


def adopt(source: PathLike, out: PathLike, *, revision: str | None = None) -> Path:
    """Write the new folder `out`, which loads the checkpoint `source` with `trust_remote_code=True`.

    The weights keep their published names. They are hard links where the disk allows, then symbolic links, and
    copies as a last resort. The checkpoint's own code is neither run nor kept.

    Args:
        source: A folder or Hub id.
        out: The folder to create. It appears only once it is complete.
        revision: A Hub branch, tag or commit.
    """
    out, published = require_new(out), Source(source, revision)
    if not any(config.reads(published.fields) for config in OWN_CONFIGS):
        known = ", ".join(config.title for config in OWN_CONFIGS)
        raise InputError(f"{source} has the model type {published.fields.get('model_type')!r}. adopt knows {known}.")
    if published.fields.get("quantization_config"):
        raise InputError(f"{source} is quantised. Adopt its full-precision checkpoint, and quantise that as it loads.")
    reader = Reader(published)
    reader.shards(reader.stored())

    with new_folder(out) as folder:
        published.save_companions(folder)
        shards = published.fetch_weights()
        with progress("Linking weights", len(shards)) as advance:
            for shard in shards:
                link(published.require(shard).resolve(), folder / shard)
                advance(1)
        if index := published.find(SAFE_WEIGHTS_INDEX_NAME):
            shutil.copyfile(index, folder / index.name)
        reader.model.config.parents = {published.credit: published.revision}
        save_config(reader.model, folder)
    return out


def link(original: Path, new: Path) -> None:
    """Give a file a second name, and copy it only if the disk allows no link."""
    try:
        new.hardlink_to(original)  # this outlives the original, and a cleared Hub cache
    except OSError:
        try:
            new.symlink_to(original)
        except OSError:
            require_space(new, original.stat().st_size)
            shutil.copyfile(original, new)
