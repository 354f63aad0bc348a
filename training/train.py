"""`oblivion train`: fit a fusion's stitches, a LoRA adapter or a whole model, and write a complete folder.

A fusion is a host model joined to donor models by seams, and stitches are the small linear maps in a seam. A seam's
gate scales its effect, so one with a gate of 0 is closed and does not train. A tower encodes pictures, video or sound.
"""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.distributed import DistributedConfig

from ..base_errors import InputError
from ..checkpoints.loading import fast_precision, load_model
from ..checkpoints.quantizing import bitsandbytes_config
from ..checkpoints.source import Source
from ..data.documents import Documents
from ..data.rows import RowMaker
from ..modeling_oblivion import HEAD_MAPS
from ..utils.console import note, progress
from ..utils.files import PathLike, lock_folder, read_json, read_tensors, require_new, require_space
from ..utils.models import input_device, on_device_of, seams_of
from . import ranks
from .anchor import Anchor, prepare_anchored_seams
from .arguments import set_intervals, training_arguments
from .batches import Batches
from .controls import mark_control, reset_control
from .distillation import DistillationObjective
from .frozen_cache import cache_encoders, cache_first_block
from .identity import Identity, run_identity
from .judge import Judge
from .objective import AnchoredObjective, NextTokenObjective, Objective
from .plan import RunPlan
from .rates import default_rate
from .record import LogEntry, identity_file, write_record
from .replay import MAX_REPLAYED_TOKENS, LossGraphs
from .resuming import StartingPoint, resume_or_begin
from .run_folder import CACHE_FOLDER, remove_run_folder, run_folder_for
from .saving import save_trained
from .schedule import Schedule, count_tokens
from .settings import GPU_FORWARD_TOKENS, Settings, TrainedParts
from .trainable import TOWER_MODULES, freeze_all_but, keep_quantized_layout, trained_parameters
from .trainer import LeanTrainer, StepCallback, TrainedTensors
from .whitening import Coordinates, measure, rows_to_measure

# A checkpoint holds each trained tensor and Adam's two moments, and the old one stays until the new one is whole.
CHECKPOINT_COPIES = 6


def train(
    model: Any,
    data: Any,
    out: PathLike,
    *,
    tokens: int | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    full: bool = False,
    lora: bool = False,
    lora_rank: int = 16,
    input_stitches: bool = False,
    control: str | None = None,
    quantize: str | None = None,
    shard: bool = False,
    packing: bool = True,
    activation_checkpointing: bool = False,
    save_minutes: float = 2.0,
    seed: int = 0,
    epochs: float | None = None,
    eval_data: Any = None,
    column: str | None = None,
    report_to: str | Sequence[str] = (),
    device: str | None = None,
    dtype: str | None = None,
    anchor: bool = True,
) -> Path:
    """Train `model` on `data`, and write the result to the new folder `out`.

    Until it ends, the run keeps a checkpoint in `<out>.run`, from which the same call resumes. The result keeps
    the log and a picture of the curve in `training/`.

    Args:
        model: A folder, Hub id or loaded model. Seams and attached towers train alone. Any other model trains whole.
        data: Files, folders, data sets or rows, as docs/data.md describes.
        out: The folder to create.
        tokens: How many tokens to train on, repeating the data if need be. By default, one pass. Large data is
            read only as far as this needs.
        seq_len: The most tokens in a row: by default 512 for plain text, and the model's limit for a conversation,
            which is never cut.
        batch_size: Rows in a step, on each rank. By default 4, or for stitches alone as few as hold 512 tokens.
            Long rows make it fewer, and a long run on a GPU more. A step that does not fit in memory is taken in parts.
        learning_rate: The peak rate. By default each part gets one that suits it.
        full: Train all weights.
        lora: Also train LoRA on the text layers, in place of the layers themselves, and merge it into the result.
        lora_rank: The rank of LoRA's adapters.
        input_stitches: Train input stitches even if they are calibrated.
        control: "no-donor" or "random-donor". Trains what a fusion must beat to show that its donors help.
        quantize: "4bit" or "8bit". Quantises the frozen layers during the run. The result has the originals.
        shard: Spread the weights over the ranks with FSDP2, as a launcher's FSDP config also does.
        packing: Put several short documents in a row, if the model keeps them apart.
        activation_checkpointing: Save memory by running each layer again in the backward pass.
        save_minutes: The time between checkpoints.
        seed: Sets the order of the rows, and dropout.
        epochs: How many passes to make, in place of `tokens`.
        eval_data: Data to score before and after. Its documents that are also in `data` are left out. By default
            a few documents of `data` are held out for that.
        column: The data's column to read, if it has none of the usual forms.
        report_to: Trackers as `Trainer` names them, such as "tensorboard".
        device: Such as "cpu" or "cuda:1". By default, the GPUs if there are any.
        dtype: The dtype in which the frozen layers run. The result keeps the model's own.
        anchor: Keep a fusion close to its host on text that the host samples, and after media if the data has none.
    """
    wants_shards = ranks.take_fsdp_request() or shard
    settings = Settings(
        data=data,
        tokens=tokens,
        epochs=epochs,
        seq_len=seq_len,
        batch_size=batch_size,
        learning_rate=learning_rate,
        full=full,
        lora=lora,
        lora_rank=lora_rank,
        input_stitches=input_stitches,
        anchor=anchor,
        control=control,
        quantize=quantize,
        shard=wants_shards and ranks.world_size() > 1,
        packing=packing,
        activation_checkpointing=activation_checkpointing,
        save_minutes=save_minutes,
        seed=seed,
        eval_data=eval_data,
        column=column,
        report_to=report_to,
    )
    if not _is_trained_model(out):  # which may be the result of this very call, killed as it was tidying up
        require_new(out)
    out = Path(out).expanduser()
    source = Source(model, device=device, dtype=dtype)
    run_training(source, Documents(data, column, max_tokens=tokens), out, settings)
    return out


def run_training(source: Source, documents: Documents, out: Path, settings: Settings) -> None:
    """`train`, once the model is found and the data is read."""
    maker = RowMaker(source, settings.seq_len)
    parts = settings.trained_parts(source.name, source.config, documents.has_media)
    identity = run_identity(maker, documents, settings, parts)

    if out.exists() and read_json(identity_file(out)) == identity:
        note(f"{out} is the result of this very run.")
    else:
        _train(require_new(out), documents, maker, settings, parts, identity)
    if ranks.rank() == 0:
        remove_run_folder(out)


def _is_trained_model(out: object) -> bool:
    return isinstance(out, str | os.PathLike) and identity_file(Path(out).expanduser()).exists()


def _train(
    out: Path, documents: Documents, maker: RowMaker, settings: Settings, parts: TrainedParts, identity: Identity
) -> None:
    """Check all that can be checked without the weights, then load them, and finish the plan."""
    source = maker.source
    folder = run_folder_for(out)
    _update_config(source, settings, parts, documents.has_media)
    maker.check(documents)
    schedule = Schedule(documents, maker, settings)
    judge = Judge(schedule, settings)
    gpu_tokens = schedule.tokens if source.on_gpu else 0
    batch_size = settings.batch_size or parts.default_batch_size(schedule.typical_length, gpu_tokens)
    arguments = training_arguments(folder, source, settings, batch_size)

    model = _load(source, settings, parts)
    reset_names = reset_control(model, settings.seed) if settings.control else set()
    freeze_all_but(model, parts, settings)
    prepare_anchored_seams(model, source.config, _anchored_seams(source, settings, parts), documents.has_media)
    # These must be listed before any forward pass, and `arrange` makes one. After that, FSDP shows temporary whole
    # copies in place of some of the shards that train.
    trained = trained_parameters(model)
    trained_bytes = sum(weight.nbytes for weight in trained.values())
    require_space(out, source.weight_bytes() + CHECKPOINT_COPIES * trained_bytes)

    schedule.arrange(model)
    batches = Batches(schedule, batch_size)
    set_intervals(arguments, batches.steps)
    plan = RunPlan(
        source=source,
        folder=folder,
        settings=settings,
        parts=parts,
        identity=identity,
        schedule=schedule,
        batches=batches,
        arguments=arguments,
    )
    _carry_out(plan, model, trained, judge, reset_names, out)


def _carry_out(
    plan: RunPlan,
    model: PreTrainedModel,
    trained: dict[str, nn.Parameter],
    judge: Judge,
    reset_names: set[str],
    out: Path,
) -> None:
    """Score, fit, score again and save. `reset_names` are tensors that differ from the source's without training."""
    with ranks.on_first_rank(lambda: lock_folder(plan.folder)):
        start = StartingPoint()
        if ranks.rank() == 0:
            start = resume_or_begin(plan, trained)
        start = ranks.broadcast(start)
        if start.is_migrated:  # its first steps may have trained on the rows that are held out now
            judge.rows_are_unseen = False

        with cache_encoders(model, plan.folder / CACHE_FOLDER):
            loss_before = judge.loss(model, "Scoring before")
            history = _fit(model, trained, plan, start.checkpoint)
            loss_after = judge.loss(model, "Scoring after")

        log = [{"step": 0, judge.log_key: loss_before}, *history, {"step": plan.steps, judge.log_key: loss_after}]
        add_record = partial(write_record, run_folder=plan.folder, identity=plan.identity, log=log)
        save_trained(model, reset_names | set(trained), plan.source, out, add_record)
    judge.conclude(loss_before, loss_after)


def _update_config(source: Source, settings: Settings, parts: TrainedParts, has_media: bool) -> None:
    """Make the changes to the config that the model must be loaded with. The result is saved with them."""
    if settings.control:
        mark_control(source.config, settings.control)
    if parts.stitches and has_media:
        for seam in seams_of(source.config):
            if seam.gate:
                seam.writes_after_media = True  # an earlier run on text alone may have closed it


def _load(source: Source, settings: Settings, parts: TrainedParts) -> PreTrainedModel:
    options: dict[str, Any] = {}
    if settings.quantize is not None:
        spared = TOWER_MODULES if parts.towers else ()
        options["quantization_config"] = bitsandbytes_config(settings.quantize, spared)
    if settings.shard:
        options["distributed_config"] = DistributedConfig(fsdp_size=ranks.world_size())
        # What trains must be in fp32, and a shard cannot change its dtype afterwards.
        options["dtype"] = torch.float32 if parts.everything or parts.towers else "auto"
    elif ranks.world_size() > 1:
        options["device_map"] = ranks.rank_device() if source.on_gpu else "cpu"
    if source.dtype == "float16":
        raise InputError("Gradients vanish in float16. Train in bfloat16 or float32.")
    return load_model(source, offload=False, widen=True, **options)


def _anchored_seams(source: Source, settings: Settings, parts: TrainedParts) -> list[str]:
    """The names of the seams that are kept close to the host: those that train, and write to its residual stream."""
    if not (settings.anchor and parts.stitches):
        return []
    return [seam.name for seam in seams_of(source.config) if seam.gate and seam.writes]


def _fit(
    model: PreTrainedModel, trained: dict[str, nn.Parameter], plan: RunPlan, checkpoint: Path | None
) -> list[LogEntry]:
    """Optimise `trained` from `checkpoint`, or from the start, and return `Trainer`'s log."""
    # These are made from the untrained model, before any checkpoint is loaded, so a resumed run gets the same.
    coordinates = _measure_coordinates(model, plan)
    objective = _choose_objective(model, plan)
    tensors = _trained_tensors(trained, plan, coordinates)
    graphs = LossGraphs(model, list(trained.values()), enabled=_may_replay(plan))

    block_cache: AbstractContextManager = nullcontext()
    # A rank that skipped a sharded block would leave the others waiting, and a graph cannot read files.
    if coordinates and not plan.settings.shard and not plan.schedule.documents.has_media and not graphs.is_on:
        rows = plan.schedule.rows_in_memory() + objective.penalty_rows()
        block_cache = cache_first_block(model, rows, plan.folder / CACHE_FOLDER)

    _announce(trained, tensors.rates, plan.steps)
    with block_cache, progress("Training", plan.steps) as advance:
        callback = StepCallback(plan.settings.save_minutes, advance)
        trainer = LeanTrainer(model, plan, tensors, objective, graphs, callback)
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    return trainer.state.log_history


def _may_replay(plan: RunPlan) -> bool:
    """Whether the run's usual step is a small one on text, in one process. A graph needs a copy of each gradient."""
    settings = plan.settings
    if ranks.world_size() > 1 or settings.activation_checkpointing or settings.teaching is not None:
        return False
    if plan.parts.everything or plan.schedule.documents.has_media:
        return False
    return plan.batches.size * plan.schedule.typical_length <= MAX_REPLAYED_TOKENS


def _choose_objective(model: PreTrainedModel, plan: RunPlan) -> Objective:
    teaching = plan.settings.teaching
    if teaching is not None:
        autocast = torch.autocast(input_device(model).type, torch.bfloat16, enabled=plan.arguments.bf16)
        return DistillationObjective(model, _load_teacher(teaching.teacher, plan), autocast)
    if not _anchored_seams(plan.source, plan.settings, plan.parts):
        return NextTokenObjective()
    schedule = plan.schedule
    tokenizer = schedule.maker.tokenizer
    anchor = Anchor(model, tokenizer, schedule.tokens, schedule.typical_length, plan.steps, plan.settings.seed)
    return AnchoredObjective(anchor)


def _load_teacher(teacher: Source, plan: RunPlan) -> PreTrainedModel:
    options: dict[str, Any] = {}
    if plan.settings.quantize is not None:
        options["quantization_config"] = bitsandbytes_config(plan.settings.quantize)
    if ranks.world_size() > 1:
        options["device_map"] = ranks.rank_device() if teacher.on_gpu else "cpu"
    model = load_model(teacher, widen=True, **options)
    keep_quantized_layout(model)
    return model


def _measure_coordinates(model: PreTrainedModel, plan: RunPlan) -> dict[str, Coordinates]:
    """The whitened coordinates in which each seam's output stitch trains, measured on the run's first rows."""
    if not plan.parts.stitches:
        return {}
    rows = rows_to_measure(model, plan.schedule.first_pass(), plan.schedule.row_length)
    if not rows:  # no seam has an output stitch
        return {}
    longest = max(count_tokens(row) for row in rows)
    rows_at_once = plan.batches.rows_at_once(longest)
    if plan.source.on_gpu and not plan.schedule.documents.has_media:
        rows_at_once = max(rows_at_once, GPU_FORWARD_TOKENS // longest)
    groups = [rows[start : start + rows_at_once] for start in range(0, len(rows), rows_at_once)]
    batches = (on_device_of(model, plan.batches.collate(group)) for group in groups)

    head_maps_file = plan.source.find(HEAD_MAPS)
    head_maps = read_tensors(head_maps_file) if head_maps_file else {}
    with fast_precision(model):
        return measure(model, batches, head_maps, in_bfloat16=plan.arguments.bf16)


def _trained_tensors(
    trained: dict[str, nn.Parameter], plan: RunPlan, coordinates: dict[str, Coordinates]
) -> TrainedTensors:
    """The model's parameters that train, and those of the whitened coordinates, each with its peak rate."""
    chosen_rate = plan.settings.learning_rate
    hidden_size = plan.source.config.get_text_config().hidden_size
    teaching = plan.settings.teaching
    factor = 1.0 if teaching is None else teaching.rate_factor
    parameters = dict(trained)
    rates = {name: chosen_rate or factor * default_rate(name, hidden_size, plan.parts.everything) for name in trained}

    for seam_name, stitch_coordinates in coordinates.items():
        stitch_name = f"seams.{seam_name}.output_stitch"
        parameters[f"{stitch_name}.gain"] = stitch_coordinates.gain
        parameters[f"{stitch_name}.log_scale"] = stitch_coordinates.log_scale
        for name, rate in stitch_coordinates.rates(plan.steps, chosen_rate).items():
            rates[f"{stitch_name}.{name}"] = rate
    return TrainedTensors(parameters, rates, list(coordinates.values()))


def _announce(trained: dict[str, nn.Parameter], rates: dict[str, float], steps: int) -> None:
    count = sum(weight.numel() for weight in trained.values())
    distinct_rates = sorted({rates[name] for name in trained})
    listed_rates = " and ".join(f"{rate:.2g}" for rate in distinct_rates)
    note(f"Training {count:,} parameters for {steps:,} steps at a rate of {listed_rates}.")
