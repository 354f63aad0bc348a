"""`oblivion fuse`: copy the host and the donors' blocks into one checkpoint, and add fresh stitches."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..base_errors import require_positive
from ..base_families import find_layers
from ..checkpoints.loading import on_meta
from ..checkpoints.reader import Reader
from ..checkpoints.writer import HEAD_MAPS, ShardWriter, layout_of, save_config
from ..data.documents import read_documents
from ..modeling_oblivion import OblivionForCausalLM
from ..utils.console import progress
from ..utils.files import PathLike, new_folder, require_new, require_space
from .calibrate import calibrate_seams
from .plan import Plan, plan_fusion
from .recipe import read_recipe
from .selfcheck import self_check

Copies = list[tuple[Reader, dict[str, str]]]  # for each parent: its name for a tensor -> the fusion's name


def fuse(
    recipe: PathLike | dict[str, Any],
    out: PathLike,
    *,
    calibrate: PathLike | None = None,
    calibration_tokens: int = 65_536,
) -> Path:
    """Write the fusion that `recipe` describes to the new folder `out`, streaming tensors through memory.

    Args:
        recipe: A YAML file, or a dict of the same shape.
        out: The folder to create. It appears only once it is complete.
        calibrate: Data on which to fit the input stitches. Without it they start random.
        calibration_tokens: How many tokens the fit uses.
    """
    require_positive(calibration_tokens=calibration_tokens)
    parsed, out = read_recipe(recipe), require_new(out)
    documents = None if calibrate is None else read_documents(calibrate)
    plan = plan_fusion(parsed)
    self_check(plan)
    model = on_meta(OblivionForCausalLM, plan.config)
    layout = layout_of(model)
    require_space(out, sum(x.nbytes for name, x in layout.items() if name not in model.all_tied_weights_keys))

    with new_folder(out) as folder:
        plan.host.save_companions(folder)
        copies = _copies(plan, model)
        _fetch(copies)
        fitted, head_maps = ({}, {}) if documents is None else calibrate_seams(plan, documents, calibration_tokens)
        for seam in model.config.seams:
            seam.calibrated = seam.name in fitted
        if head_maps:
            (folder / HEAD_MAPS).parent.mkdir()
            save_file(head_maps, folder / HEAD_MAPS)
        writer = ShardWriter(folder)
        total = sum(layout[name].nbytes for _, names in copies for name in names.values())
        with progress("Writing weights", total) as advance:
            for reader, names in copies:
                for name, tensor in reader.read(names):
                    writer.add(names[name], tensor.to(layout[names[name]].dtype))
                    advance(layout[names[name]].nbytes)
                    del tensor  # before the next one is read
        for name, tensor in _stitches(model, fitted):
            writer.add(name, tensor.to(layout[name].dtype))
        writer.finish()
        save_config(model, folder)
    return out


def _copies(plan: Plan, model: OblivionForCausalLM) -> Copies:
    host = Reader(plan.host)
    copies = [(host, {name: f"host.{name}" for name in host.stored()})]
    for name, seam in model.seams.items():
        donor = Reader(plan.donors[name])
        theirs, (ours, layers) = find_layers(donor.model)[0], find_layers(seam.block)
        copies.append((donor, {f"{theirs}.{key}": f"seams.{name}.block.{ours}.{key}" for key in layers.state_dict()}))
    return copies


def _fetch(copies: Copies) -> None:
    """Download the shards that are needed, and find a damaged one before anything large is written."""
    shards = [(reader.source, shard) for reader, names in copies for shard in sorted(reader.shards(names))]
    for source, shard in shards:
        source.open(shard)


def _stitches(model: OblivionForCausalLM, fitted: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)  # so that a recipe always gives the same checkpoint
    for name, weight in model.named_parameters():
        if ".output_stitch." in name:
            yield name, torch.zeros(weight.shape)
        elif ".input_stitch." in name:
            random = torch.randn(weight.shape, generator=generator) * weight.shape[1] ** -0.5
            yield name, fitted.get(name.split(".")[1], random)
