"""`oblivion fuse`: copy the host and the donors' blocks into one checkpoint, and add fresh stitches."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..base_errors import InputError, require_positive
from ..checkpoints.loading import load_model, on_meta
from ..checkpoints.parents import remember
from ..checkpoints.source import Source
from ..checkpoints.writer import HEAD_MAPS, ShardWriter, layout_of, overwrite, save_config
from ..data.documents import Documents
from ..data.rows import RowMaker
from ..modeling_oblivion import OblivionForCausalLM
from ..utils.console import progress
from ..utils.files import PathLike, new_folder, require_new, require_space
from .calibrate import calibrate_seams
from .copies import HEAD_MAP, Checksums, Copies, Trained, copies_of, own_tensors
from .plan import plan_fusion
from .projectors import rebuild_attached
from .recipe import read_recipe
from .selfcheck import self_check
from .vocabulary import token_tables
from .vote_fit import fit_votes


def fuse(
    recipe: PathLike | dict[str, Any],
    out: PathLike,
    *,
    calibrate: Any = None,
    calibration_tokens: int = 65_536,
    column: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Path:
    """Write the fusion that `recipe` describes to the new folder `out`, streaming tensors through memory.

    Args:
        recipe: A YAML file, or a dict of the same shape.
        out: The folder to create. It appears only once it is complete.
        calibrate: Data on which to fit the votes and the input stitches. Without it the fusion is its host.
        calibration_tokens: How many tokens the fit uses.
        column: The data's column to read, if it has none of the usual forms.
        device: Where the fit runs. By default, on the GPUs if there are any.
        dtype: That of the fused weights, in place of the recipe's.
    """
    require_positive(calibration_tokens=calibration_tokens)
    parsed, out = read_recipe(recipe, dtype), require_new(out)
    if column is not None and calibrate is None:
        raise InputError("--column names a column of the data for --calibrate, and there is none.")
    if parsed.encoders:
        if calibrate is not None:
            raise InputError("This recipe has no seams, so there is nothing to calibrate.")
        return rebuild_attached(parsed, out)
    documents = None if calibrate is None else Documents(calibrate, column).sample()
    plan = plan_fusion(parsed, device)
    self_check(plan)
    tables = {
        x.name: token_tables(x, plan.host.tokenizer(), plan.donors[x.name].tokenizer())
        for x in plan.config.seams
        if x.is_whole
    }
    model = on_meta(OblivionForCausalLM, plan.config)
    layout = layout_of(model)
    require_space(out, sum(x.nbytes for name, x in layout.items() if name not in model.all_tied_weights_keys))
    trained = {x.name: Trained.read(Path(x.weights), model.seams[x.name]) for x in parsed.seams if x.weights}
    fresh = [seam for seam in plan.config.seams if seam.name not in trained]

    with new_folder(out) as folder:
        plan.host.save_companions(folder)
        copies = copies_of(plan, model)
        for _, reader, names in copies:  # download what is needed, and find a damaged shard before writing
            for shard in sorted(reader.shards(names)):
                reader.source.open(shard)
        fitted, head_maps = (
            ({}, {}) if documents is None else calibrate_seams(plan, fresh, documents, calibration_tokens)
        )
        head_maps |= {name: x.tensors.pop(HEAD_MAP) for name, x in trained.items() if HEAD_MAP in x.tensors}
        if head_maps:
            (folder / HEAD_MAPS).parent.mkdir()
            save_file(head_maps, folder / HEAD_MAPS)
        for seam in model.config.seams:
            seam.calibrated = trained[seam.name].about["calibrated"] if seam.name in trained else seam.name in fitted
            seam.writes_after_media = seam.name not in trained or trained[seam.name].about["writes_after_media"]
        given = tables | {name: {"input_stitch.weight": x} for name, x in fitted.items()}
        _write(model, copies, given | {name: x.tensors for name, x in trained.items()}, trained, folder)
        found = {"": remember(plan.host)} | {name: remember(donor) for name, donor in plan.donors.items()}
        model.config.fingerprints = {name: x for name, x in found.items() if x}
        save_config(model, folder)
        if documents is not None and (voters := [seam.name for seam in fresh if seam.votes]):
            draft = Source(folder, device=device)
            maker = RowMaker(draft, None)
            overwrite(draft, fit_votes(load_model(draft, widen=True), voters, maker, documents, calibration_tokens))
    return out


def _write(
    model: OblivionForCausalLM, copies: Copies, given: dict[str, dict], trained: dict[str, Trained], folder: Path
) -> None:
    """`given` has tensors by seam. A seam's others start as they must for the fusion to be its host."""
    writer, layout, checksums = ShardWriter(folder), layout_of(model), Checksums()
    with progress(
        "Writing weights", sum(layout[x].nbytes for _, _, names in copies for x in names.values())
    ) as advance:
        for role, reader, names in copies:
            for name, tensor in reader.read(names):
                if trained:
                    checksums.add(role, name, tensor)
                writer.add(names[name], tensor.to(layout[names[name]].dtype))
                advance(layout[names[name]].nbytes)
                del tensor  # before the next one is read
    generator = torch.Generator().manual_seed(0)  # so that a recipe always gives the same checkpoint
    for seam_name, seam in model.seams.items():
        if seam_name in trained:
            trained[seam_name].require_parents(checksums, seam_name)
        for name, like in own_tensors(seam).items():
            start = torch.zeros(like.shape)
            if name in ("input_stitch.weight", "hidden_stitch.weight"):
                start = torch.randn(like.shape, generator=generator) * like.shape[1] ** -0.5
            whole_name = f"seams.{seam_name}.{name}"
            writer.add(whole_name, given.get(seam_name, {}).get(name, start).to(layout[whole_name].dtype))
    writer.finish()
