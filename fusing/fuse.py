"""`oblivion fuse`: build the checkpoint that a recipe describes.

A fusion is a host model with seams. Each seam holds layers of a donor model, and joins them to the host in one or both
of two ways: through stitches, learnt linear maps between the two residual streams, or by a vote, which mixes the
donor's prediction into the host's. The host's and donors' tensors are copied one at a time, so without calibration no
model is ever held in memory. A seam's own tensors are fitted on data, or come from a file of trained ones that the
recipe names. Otherwise stitches start such that they add nothing, and a vote gets the share of shares.py.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..base_errors import InputError, require_positive
from ..checkpoints.loading import build_on_meta, load_model
from ..checkpoints.parents import remember_parent
from ..checkpoints.source import Source
from ..checkpoints.writer import ShardWriter, layout_of, overwrite_tensors, save_config
from ..configuration_oblivion import OblivionConfig
from ..data.documents import Documents
from ..data.forms import Document
from ..data.rows import RowMaker
from ..modeling_oblivion import HEAD_MAPS, OblivionForCausalLM
from ..utils.console import progress
from ..utils.files import PathLike, new_folder, require_new, require_space
from .calibrate import Calibration, calibrate_cuts
from .copies import Copies, list_copies, own_tensors
from .extracted import TrainedSeam, read_extracted
from .plan import Plan, plan_fusion
from .projectors import rebuild_attached
from .reading import vocabulary_tables
from .recipe import Recipe, read_recipe
from .right_replies import with_right_replies
from .selfcheck import check_reads_text, self_check
from .shares import default_shares
from .vote_fit import fit_votes

RANDOMLY_INITIALISED = ("input_stitch.weight", "hidden_stitch.weight")  # a seam's other tensors start at zero

TensorsBySeam = dict[str, dict[str, Tensor]]  # by the name of the seam, and then by the tensor's name in the seam


def fuse(
    recipe: PathLike | dict[str, Any],
    out: PathLike,
    *,
    calibrate: object = None,
    calibration_tokens: int = 65_536,
    column: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Path:
    """Write the fusion that `recipe` describes to the new folder `out`, streaming tensors through memory.

    Args:
        recipe: A YAML file, or a dict of the same shape.
        out: The folder to create. It appears only once it is complete.
        calibrate: Data on which to fit the votes and the input stitches. Without it, each vote gets a fixed
            share, and a seam that writes adds nothing until it is trained.
        calibration_tokens: How many tokens the fit uses.
        column: The data's column to read, if it has none of the usual forms.
        device: Where the fit runs. By default, on the GPUs if there are any.
        dtype: The dtype of the fused weights, in place of the recipe's.
    """
    require_positive(calibration_tokens=calibration_tokens)
    parsed = read_recipe(recipe, dtype)
    out = require_new(out)
    if column is not None and calibrate is None:
        raise InputError("--column names a column of the data for --calibrate, and there is none.")
    if parsed.encoders:
        if calibrate is not None:
            raise InputError("This recipe has no seams, so there is nothing to calibrate.")
        return rebuild_attached(parsed, parsed.encoders, out)
    data = None if calibrate is None else Documents(calibrate, column)
    documents = None if data is None else data.sample()

    # Both the check and the tables fill in fields of the config, so they come before the model is built from it.
    plan = plan_fusion(parsed, device)
    self_check(plan)
    seam_tensors = _vocabulary_tables(plan, parsed)
    model = build_on_meta(OblivionForCausalLM, plan.config)
    require_space(out, _checkpoint_bytes(model))
    trained = _read_trained_seams(parsed, model)
    untrained = [seam for seam in plan.config.seams if seam.name not in trained]
    voters = [seam.name for seam in untrained if seam.votes and seam.weight is None]
    if data is not None and voters:
        RowMaker(plan.host, None).check(data)

    with new_folder(out) as folder:
        plan.host.save_companions(folder)
        copies = list_copies(plan, model)
        _fetch_shards(copies)

        calibration = Calibration()
        if documents is not None:
            calibration = calibrate_cuts(plan, untrained, documents, calibration_tokens)
        for name, weight in calibration.input_stitches.items():
            seam_tensors[name] = {"input_stitch.weight": weight}
        for name, share in default_shares(model).items():
            seam_tensors.setdefault(name, {}).update(share)
        for name, trained_seam in trained.items():
            seam_tensors[name] = trained_seam.tensors

        _write_head_maps(calibration, trained, folder)
        _write_weights(model, copies, seam_tensors, trained, folder)
        _record_seam_states(model.config, calibration, trained)
        model.config.fingerprints = _remember_local_parents(plan)
        save_config(model, folder)

        if documents is not None and voters:
            _fit_saved_votes(Source(folder, device=device), plan, voters, documents, calibration_tokens)
    return out


def _vocabulary_tables(plan: Plan, recipe: Recipe) -> TensorsBySeam:
    """For each whole donor, the tables between its tokenizer and the host's. This also settles what it `reads`."""
    tables = {}
    for seam, entry in zip(plan.config.seams, recipe.seams, strict=True):
        if not seam.is_whole:
            continue
        if entry.weights:  # the file has the tables that the seam was trained with, and those tell how it reads
            tensors, _ = read_extracted(Path(entry.weights))
            seam.text_table_bytes = len(tensors.get("text.tables", []))
            if seam.text_table_bytes and entry.reads is None and not seam.writes:
                seam.reads = "text"
            if seam.reads_text:
                continue
        is_open_choice = entry.reads is None and not entry.weights
        tables[seam.name] = vocabulary_tables(seam, plan.host, plan.donors[seam.name], is_open_choice)
        if seam.reads_text:
            check_reads_text(plan.donors[seam.name].name, plan.donors[seam.name].config, seam)
    return tables


def _checkpoint_bytes(model: OblivionForCausalLM) -> int:
    return sum(tensor.nbytes for name, tensor in layout_of(model).items() if name not in model.all_tied_weights_keys)


def _read_trained_seams(recipe: Recipe, model: OblivionForCausalLM) -> dict[str, TrainedSeam]:
    """The files from `oblivion extract` that the recipe names, by seam."""
    trained = {}
    for seam in recipe.seams:
        if seam.weights:
            trained[seam.name] = TrainedSeam.read(Path(seam.weights), model.seams[seam.name])
    return trained


def _fetch_shards(copies: Copies) -> None:
    """Download the shards that are needed, and open each, so that a damaged one is found before the slow steps."""
    for parent in copies.parents:
        for shard in sorted(parent.reader.shards(parent.fused_names)):
            parent.reader.source.open(shard)


def _write_head_maps(calibration: Calibration, trained: dict[str, TrainedSeam], folder: Path) -> None:
    """Save the matrices from calibration that only `train` reads. They are kept apart from the model's weights."""
    head_maps = dict(calibration.head_maps)
    for name, trained_seam in trained.items():
        if trained_seam.head_map is not None:
            head_maps[name] = trained_seam.head_map
    if head_maps:
        (folder / HEAD_MAPS).parent.mkdir()
        save_file(head_maps, folder / HEAD_MAPS)


def _write_weights(
    model: OblivionForCausalLM,
    copies: Copies,
    seam_tensors: TensorsBySeam,
    trained: dict[str, TrainedSeam],
    folder: Path,
) -> None:
    """Write the parents' tensors, and then the seams' own. Any that `seam_tensors` lacks gets its initial value."""
    writer = ShardWriter(folder)
    layout = layout_of(model)
    _copy_parents(writer, layout, copies, with_checksums=bool(trained))
    for seam_name, trained_seam in trained.items():
        trained_seam.require_same_parents(copies, seam_name)

    generator = torch.Generator().manual_seed(0)  # so that a recipe always gives the same checkpoint
    for seam_name, seam in model.seams.items():
        given = seam_tensors.get(seam_name, {})
        for name, placeholder in own_tensors(seam).items():
            # This is drawn even if it is not used, so that one seam's values do not depend on what others are given.
            initial = _initial_value(name, placeholder.shape, generator)
            fused_name = f"seams.{seam_name}.{name}"
            writer.add(fused_name, given.get(name, initial).to(layout[fused_name].dtype))
    writer.finish()


def _copy_parents(writer: ShardWriter, layout: dict[str, Tensor], copies: Copies, with_checksums: bool) -> None:
    """Write each copied tensor in the dtype that it has in `layout`."""
    total_bytes = sum(layout[name].nbytes for parent in copies.parents for name in parent.fused_names.values())
    with progress("Writing weights", total_bytes) as advance:
        for parent in copies.parents:
            for name, tensor in parent.reader.read(parent.fused_names):
                if with_checksums:
                    parent.checksum.add(name, tensor)
                fused_name = parent.fused_names[name]
                writer.add(fused_name, tensor.to(layout[fused_name].dtype))
                advance(layout[fused_name].nbytes)
                del tensor  # to free its memory before the next one is read


def _initial_value(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """A new seam's tensor. The output stitch starts at zero, so that the seam adds nothing."""
    if name in RANDOMLY_INITIALISED:
        fan_in = shape[1]
        return torch.randn(shape, generator=generator) * fan_in**-0.5
    return torch.zeros(shape)


def _record_seam_states(config: OblivionConfig, calibration: Calibration, trained: dict[str, TrainedSeam]) -> None:
    """Set the fields of each seam's config that depend on how its tensors were fitted or trained."""
    for seam in config.seams:
        if seam.name in trained:
            seam.calibrated = trained[seam.name].calibrated
            seam.writes_after_media = trained[seam.name].writes_after_media
        else:
            seam.calibrated = seam.name in calibration.input_stitches


def _remember_local_parents(plan: Plan) -> dict[str, str]:
    """The fingerprints by which parents that are local folders are found again: by seam, and under "" for the host."""
    fingerprints = {}
    for name, parent in {"": plan.host, **plan.donors}.items():
        fingerprint = remember_parent(parent)
        if fingerprint:
            fingerprints[name] = fingerprint
    return fingerprints


def _fit_saved_votes(fusion: Source, plan: Plan, voters: list[str], documents: list[Document], tokens: int) -> None:
    """Fit how much these seams' votes weigh. That runs the fusion itself, so it is loaded, and its files updated."""
    maker = RowMaker(fusion, None)
    parents = [plan.host, *(plan.donors[seam.name] for seam in plan.config.seams if seam.votes)]
    documents = with_right_replies(documents, parents, maker, tokens)
    fitted = fit_votes(load_model(fusion, widen=True), voters, maker, documents, tokens)
    overwrite_tensors(fusion, fitted)
