"""`oblivion extract`: a fusion as its recipe and its trained tensors, from which `fuse` makes it again."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import save_file

from ..base_errors import InputError
from ..checkpoints.parents import find_parent
from ..checkpoints.reader import Reader
from ..checkpoints.source import Source
from ..modeling_oblivion import HEAD_MAPS
from ..utils.console import progress
from ..utils.files import PathLike, new_folder, read_tensors, require_new
from ..utils.models import seams_of
from .copies import HEAD_MAP, Checksums, copies_of, own_tensors, place_of
from .plan import Plan
from .projectors import extract_projectors
from .recipe import recipe_of

RECIPE = "recipe.yaml"


def extract(model: Any, out: PathLike, *, parents: Sequence[PathLike] = ()) -> Path:
    """Write the new folder `out`, from whose recipe.yaml `fuse` rebuilds `model` bit for bit.

    Edit that recipe to change a gate, or to add or drop a seam. The other seams keep their training.

    Args:
        model: A fusion, or a model with attached encoders, whose parents' own weights were not trained.
        out: The folder to create.
        parents: Parents that were local folders, if they have moved or were fused on another machine.
    """
    out, source = require_new(out), Source(model)
    with new_folder(out) as folder:
        write = extract_projectors if source.config.model_type == "oblivion_attached" else _extract_seams
        recipe = write(source, parents, folder)
        (folder / RECIPE).write_text(yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True), encoding="utf-8")
    return out


def _extract_seams(source: Source, parents: Sequence[PathLike], folder: Path) -> dict[str, Any]:
    if not (seams := seams_of(source.config)) or any(seam.control for seam in seams):
        raise InputError(f"{source.credit} is not a fusion with donors in it, so there is nothing to extract.")
    donors = {seam.name: find_parent(source, seam.name, parents) for seam in seams}
    plan, reader = Plan(source.config, find_parent(source, None, parents), donors), Reader(source)
    if plan.host.config.model_type != source.config.host_config.model_type:
        raise InputError(f"{source.credit} has towers that its host {plan.host.credit} lacks. Share it whole.")
    checksums, copies = Checksums(), copies_of(plan, reader.model)
    with progress("Comparing with the parents", sum(len(names) for _, _, names in copies)) as advance:
        for role, parent, names in copies:
            for name, tensor in parent.read(names):
                ((_, ours),) = reader.read([names[name]])
                if tensor.shape != ours.shape or not torch.equal(tensor.to(ours.dtype), ours):
                    raise InputError(
                        f"{names[name]} is not as {parent.source.credit} has it. Either that parent's own weights were "
                        "trained, as by --lora or --full, or it is not the one that was fused. Share the model whole."
                    )
                checksums.add(role, name, tensor)
                advance(1)

    head_maps = read_tensors(path) if (path := source.find(HEAD_MAPS)) else {}
    recipe = recipe_of(source.config, plan.host.location, {name: x.location for name, x in donors.items()})
    for seam, entry in zip(seams, recipe["seams"], strict=True):
        prefix, entry["weights"] = f"seams.{seam.name}.", f"{seam.name}.safetensors"
        found = reader.read(prefix + name for name in own_tensors(reader.model.seams[seam.name]))
        tensors = {name.removeprefix(prefix): x for name, x in found}
        tensors |= {HEAD_MAP: head_maps[seam.name]} if seam.name in head_maps else {}
        about = {"format_version": 1, "calibrated": seam.calibrated, "place": place_of(seam)}
        about |= {"writes_after_media": seam.writes_after_media}
        about |= {"host": checksums.of(None), "donor": checksums.of(seam.name)}
        save_file(tensors, folder / entry["weights"], {"oblivion": json.dumps(about)})
    return recipe
