"""`oblivion extract`: reduce a fusion to its recipe and its trained tensors, from which `fuse` builds it again.

Nearly all of a fusion is copied from its parents: the host that it is built on, and the donors that are fused into it.
Only the seams, the modules that join them, have tensors of their own. So the extracted folder is small, and can be
shared without the parents' weights.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

from ..base_errors import InputError
from ..checkpoints.parents import find_parent
from ..checkpoints.reader import Reader
from ..checkpoints.source import ModelLike, Source
from ..modeling_oblivion import HEAD_MAPS
from ..utils.console import progress
from ..utils.files import PathLike, new_folder, read_tensors, require_new
from ..utils.models import seams_of
from .copies import Copies, list_copies, own_tensors
from .extracted import TrainedSeam, placement_of
from .plan import Plan
from .projectors import extract_projectors
from .recipe import recipe_of

RECIPE_FILE = "recipe.yaml"


def extract(model: ModelLike, out: PathLike, *, parents: Sequence[PathLike] = ()) -> Path:
    """Write the new folder `out`, from whose recipe.yaml `fuse` rebuilds `model` bit for bit.

    Edit that recipe to change a gate, or to add or drop a seam. The other seams keep their training.

    Args:
        model: A fusion, or a model with attached encoders, whose parents' own weights were not trained.
        out: The folder to create.
        parents: Parents that were local folders, if they have moved or were fused on another machine.
    """
    out = require_new(out)
    source = Source(model)
    with new_folder(out) as folder:
        if source.config.model_type == "oblivion_attached":
            recipe = extract_projectors(source, parents, folder)
        else:
            recipe = _extract_seams(source, parents, folder)
        text = yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)
        (folder / RECIPE_FILE).write_text(text, encoding="utf-8")
    return out


def _extract_seams(fusion: Source, parent_folders: Sequence[PathLike], folder: Path) -> dict[str, Any]:
    """Write a file for each seam into `folder`, and return the recipe that names those files."""
    plan = _recover_plan(fusion, parent_folders)
    reader = Reader(fusion)
    copies = list_copies(plan, reader.model)
    _require_unchanged_copies(reader, copies)

    head_maps_path = fusion.find(HEAD_MAPS)
    head_maps = read_tensors(head_maps_path) if head_maps_path else {}
    donor_locations = {name: donor.location for name, donor in plan.donors.items()}
    recipe = recipe_of(plan.config, plan.host.location, donor_locations)
    for seam, entry in zip(plan.config.seams, recipe["seams"], strict=True):
        prefix = f"seams.{seam.name}."
        names = [prefix + name for name in own_tensors(reader.model.seams[seam.name])]
        trained = TrainedSeam(
            path=folder / f"{seam.name}.safetensors",
            tensors={name.removeprefix(prefix): tensor for name, tensor in reader.read(names)},
            head_map=head_maps.get(seam.name),
            calibrated=seam.calibrated,
            writes_after_media=seam.writes_after_media,
            placement=placement_of(seam),
            host_checksum=copies.host.checksum.hexdigest(),
            donor_checksum=copies.donors[seam.name].checksum.hexdigest(),
        )
        trained.write()
        entry["weights"] = trained.path.name
    return recipe


def _recover_plan(fusion: Source, parent_folders: Sequence[PathLike]) -> Plan:
    """Find the parents that the fusion was made from."""
    seams = seams_of(fusion.config)
    if not seams or any(seam.control for seam in seams):  # in a control, the donor is left out or is random
        raise InputError(f"{fusion.credit} is not a fusion with donors in it, so there is nothing to extract.")
    donors = {seam.name: find_parent(fusion, seam.name, parent_folders) for seam in seams}
    host = find_parent(fusion, None, parent_folders)
    if host.config.model_type != fusion.config.host_config.model_type:
        raise InputError(f"{fusion.credit} has towers that its host {host.credit} lacks. Share it whole.")
    return Plan(fusion.config, host, donors)


def _require_unchanged_copies(fusion: Reader, copies: Copies) -> None:
    """Compare each tensor that the fusion copied with its parent's, and add it to that parent's checksum."""
    count = sum(len(parent.fused_names) for parent in copies.parents)
    with progress("Comparing with the parents", count) as advance:
        for parent in copies.parents:
            for name, original in parent.reader.read(parent.fused_names):
                fused_name = parent.fused_names[name]
                [(_, copied)] = fusion.read([fused_name])
                if original.shape != copied.shape or not torch.equal(original.to(copied.dtype), copied):
                    raise InputError(
                        f"{fused_name} differs from its original in {parent.reader.source.credit}. Either that "
                        "parent's own weights were trained, as by --lora or --full, or it is not the one that was "
                        "fused. Share the model whole."
                    )
                parent.checksum.add(name, original)
                advance(1)
