"""`oblivion upgrade`: gives a saved model today's code, and mends the token tables of a fusion's donors.

A donor that reads its host's tokens one for one does so through tables that `fuse` made from the two tokenizers.
Earlier releases left some of the host's signal tokens, such as `<tool_call>`, open to the donor's vote, and fed some
donors a byte fallback in place of their own newline. Loading never changes stored tables, so only this mends them.
"""

import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..base_errors import InputError
from ..checkpoints.parents import find_parent
from ..checkpoints.source import Source
from ..checkpoints.upgrade import backup_path, bring_up_to_date, model_folder
from ..checkpoints.writer import overwrite_in_file
from ..configuration_oblivion import SeamConfig
from ..utils.console import note
from ..utils.files import PathLike, require_space
from ..utils.models import seams_of
from .reading import vocabulary_tables


def upgrade(model: PathLike) -> Path:
    """Replace the code in the folder `model` with today's, if both give the same logits, and mend its token tables.

    This runs the folder's own code, which is then kept in `code.previous`. Any tables that change are kept in
    `tables.previous`. No weight changes. If it is interrupted, call it again.
    """
    folder = model_folder(model)
    if not bring_up_to_date(folder):
        note(f"{folder} has today's code already.")

    fusion = Source(folder)
    mended = {}
    for seam in seams_of(fusion.config):
        if seam.reads == "tokens":
            mended.update(_changed_tables(fusion, seam))
    if mended:
        backup = backup_path(folder / "tables")
        backup.mkdir()
        save_file({name: _stored(fusion, name) for name in mended}, backup / "tables.safetensors")
        _replace_tensors(fusion, mended)
        note(f"Mended {', '.join(mended)}, so some predictions change. The earlier tables are kept in {backup}.")
    return folder


def _changed_tables(fusion: Source, seam: SeamConfig) -> dict[str, Tensor]:
    """Those of the seam's tables that `fuse` would make differently today, by their names in the fusion."""
    try:
        donor = find_parent(fusion, seam.name)
    except InputError:
        note(f"The token tables of {seam.name!r} are not checked, since its donor, {seam.donor}, cannot be found.")
        return {}
    tables = vocabulary_tables(replace(seam), fusion, donor, choose_reading=False)
    named = {f"seams.{seam.name}.{name}": table for name, table in tables.items()}
    return {name: table for name, table in named.items() if not torch.equal(table, _stored(fusion, name))}


def _stored(fusion: Source, name: str) -> Tensor:
    with fusion.open(fusion.shard_of[name]) as shard:
        return shard.get_tensor(name)


def _replace_tensors(fusion: Source, tensors: dict[str, Tensor]) -> None:
    """Each shard is changed in a copy, which then takes its place: another folder may hold a hard link to it."""
    by_shard: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        by_shard[fusion.shard_of[name]][name] = tensor
    for filename, shard_tensors in by_shard.items():
        shard = fusion.require(filename)
        draft = shard.with_name(f".{shard.name}.partial")
        require_space(draft, shard.stat().st_size)
        shutil.copy(shard, draft)
        for name, tensor in shard_tensors.items():
            overwrite_in_file(draft, name, tensor)
        draft.replace(shard)
