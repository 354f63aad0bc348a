"""`oblivion adopt`: put this repository's code beside a published checkpoint's weights."""

import shutil
from pathlib import Path

from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from ..base_errors import InputError
from ..base_families import OWN
from ..base_parts import find
from ..utils.console import progress
from ..utils.files import PathLike, link, new_folder, require_new
from .reader import Reader
from .source import Source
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
    made_here = OWN["oblivion"], OWN["oblivion_attached"]
    configs = [find(names[0]) for names in dict.fromkeys(OWN.values()) if names not in made_here]
    if not any(config.reads(published.fields) for config in configs):
        known = ", ".join(config.title for config in configs)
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
