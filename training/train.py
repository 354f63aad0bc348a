"""`oblivion train`: fit a fusion's stitches, an adapter or a whole model, and write a complete folder."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PrinterCallback
from transformers.distributed import DistributedConfig

from ..base_errors import InputError
from ..checkpoints.loading import fast_precision, load_model, quantized
from ..checkpoints.source import Source
from ..data.documents import Documents
from ..data.rows import Row, RowMaker, row_length
from ..modeling_oblivion import HEAD_MAPS
from ..utils.console import note, progress
from ..utils.files import PathLike, claimed, read_json, read_tensors, require_new, require_space
from ..utils.models import on_device_of, seams_of
from . import ranks
from .anchor import Anchor, prepare_seams
from .frozen_cache import cache_encoders, cache_first_block
from .judge import Judge
from .record import write_record
from .resuming import RECORD, SETTINGS, clear_run, format_of, identity, older_identity, resume_point, run_folder
from .saving import save_trained
from .schedule import Schedule
from .settings import Parts, Settings
from .trainable import TOWERS, add_lora, mark_control, reset_control, settle_frozen, thaw, thaw_seams
from .trainer import LeanTrainer, StepCallback, arguments_for, divisible
from .whitening import Coordinates, measure

FULL_RATE = 2e-5
PART_RATES = {".lora_": 5e-4, ".vote.share": 0.1, ".vote.weigh.bias": 0.03}
NEW_PARTS_RATE = 0.5  # over the host's width, since Adam moves an output by about the rate times the fan-in
GATE_PACE = 3  # times that for a learnt gate, which must close on other text before the stitch has learnt much
WHITENING_TOKENS = 8  # for each input of a stitch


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
        tokens: How many tokens to train on, repeating the data if need be. By default, one pass.
        seq_len: The most tokens in a row: by default 512, or the model's limit if that is lower.
        batch_size: Rows in a step, on each rank. By default 4, or for stitches alone as few as hold 512 tokens.
            A long run on a GPU takes more. A step that does not fit in memory is taken in parts.
        learning_rate: The peak rate. By default each part gets one that suits it.
        full: Train all weights.
        lora: Also train LoRA on the text layers, in place of the layers themselves, and merge it into the result.
        lora_rank: Its rank.
        input_stitches: Train input stitches even if they are calibrated.
        control: "no-donor" or "random-donor". Trains what a fusion must beat to show that its donors help.
        quantize: "4bit" or "8bit". Holds the frozen layers so during the run. The result has the original ones.
        shard: Spread the weights over the ranks with FSDP2, as a launcher's FSDP config also does.
        packing: Put several short documents in a row, if the model keeps them apart.
        activation_checkpointing: Save memory by running each layer again in the backward pass.
        save_minutes: The time between checkpoints.
        seed: Sets the order of the rows, and dropout.
        epochs: How many passes to make, in place of `tokens`.
        eval_data: Data to score before and after. By default a few rows of `data` are held out for that.
        column: The data's column to read, if it has none of the usual forms.
        report_to: Trackers as `Trainer` names them, such as "tensorboard".
        device: Such as "cpu" or "cuda:1". By default, the GPUs if there are any.
        dtype: That in which the frozen layers run. The result keeps the model's own.
        anchor: Hold seams to the host on text that it samples, and after media if the data has none.
    """
    settings = Settings(**{name: x for name, x in locals().items() if name in Settings.__annotations__})
    settings.shard = (ranks.asked_for_fsdp() or shard) and ranks.world_size() > 1
    if not (isinstance(out, str | os.PathLike) and (Path(out).expanduser() / RECORD / SETTINGS).exists()):
        require_new(out)
    source, out = Source(model, device=device, dtype=dtype), Path(out).expanduser()
    documents, maker = Documents(data, column), RowMaker(source, seq_len)
    parts = settings.parts(source.name, source.config, documents.has_media)
    same_run = identity(maker, documents, settings, parts)
    if out.exists() and read_json(out / RECORD / SETTINGS) == same_run:
        note(f"{out} is the result of this very run.")
    else:
        _train(require_new(out), documents, maker, settings, parts, same_run)
    if ranks.rank() == 0:
        clear_run(out)
    return out


def _load(source: Source, settings: Settings, parts: Parts) -> tuple[PreTrainedModel, set[str]]:
    """The model with all but `parts` frozen, and the names of the tensors that a control has changed."""
    options = quantized(settings.quantize, spared=TOWERS if parts.towers else ())
    if settings.shard:  # shards cannot change their dtype afterwards
        options["distributed_config"] = DistributedConfig(fsdp_size=ranks.world_size())
        options["dtype"] = torch.float32 if parts.everything or parts.towers else "auto"
    elif ranks.world_size() > 1:
        options["device_map"] = ranks.own_device() if source.on_gpu else "cpu"
    if source.dtype == "float16":
        raise InputError("Gradients vanish in float16. Train in bfloat16 or float32.")
    model = load_model(source, offload=False, widen=True, **options)
    changed = reset_control(model, settings.seed) if settings.control else set()
    weights = [name for name, weight in model.named_parameters() if weight.requires_grad]
    model.requires_grad_(False)
    if parts.lora:
        add_lora(model, settings.lora_rank, settings.seed)
    thaw(model, [name for name in weights if parts.everything or (parts.towers and any(x in name for x in TOWERS))])
    if parts.stitches:
        thaw_seams(model, settings.input_stitches)
    if not parts.everything:
        settle_frozen(model)
    return model, changed


def _train(
    out: Path, documents: Documents, maker: RowMaker, settings: Settings, parts: Parts, same_run: dict[str, Any]
) -> None:
    source, run = maker.source, run_folder(out)
    if settings.control:
        mark_control(source.config, settings.control)
    version = format_of(run)
    schedule = Schedule(documents, maker, settings, at_once=version < 3)
    judge = Judge(schedule, settings)
    length = row_length(None if documents.has_media else settings.seq_len, source.config)
    gpu_tokens = schedule.tokens if source.on_gpu and version > 2 else 0  # an older run keeps its batch
    settings.batch_size = settings.batch_size or parts.batch_size(length, gpu_tokens)
    arguments = arguments_for(run, source, settings)
    for seam in seams_of(source.config) if parts.stitches and documents.has_media else ():
        seam.writes_after_media |= bool(seam.gate)
    model, changed = _load(source, settings, parts)
    writing = [x.name for x in seams_of(source.config) if parts.stitches and x.gate and x.after_layer is not None]
    anchored = writing if settings.anchor and version > 2 else []
    prepare_seams(model, source.config, anchored, documents.has_media)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    require_space(out, source.weight_bytes() + 6 * sum(weight.nbytes for weight in trained.values()))

    schedule.arrange(model)
    steps = -(-len(schedule) // (arguments.per_device_train_batch_size * ranks.world_size()))
    # A warm-up's first step has a rate of 0, so a very short run has none.
    arguments.warmup_steps = -(-steps // 20) if steps >= 20 else 0
    arguments.logging_steps = min(10, -(-steps // 50))

    def batch_of(some: list[Row]) -> Row:
        return maker.collate(some) | {"use_cache": False}  # with a cache, stock masks ignore packing

    with ranks.on_first_rank(lambda: claimed(run)), ExitStack() as caches:
        expected = same_run | (older_identity(source, schedule.known, settings) if version < 3 else {})
        checkpoint = ranks.agreed(resume_point(run, expected) if ranks.rank() == 0 else None)
        caches.enter_context(cache_encoders(model, run / "blocks"))
        before = judge.loss(model, "Scoring before")
        stitches = _whiten(model, schedule.known, batch_of, settings, source) if parts.stitches else {}
        anchor = Anchor(model, maker.tokenizer, schedule.tokens, length, steps, settings.seed) if anchored else None
        if stitches and not settings.shard:  # a rank that skipped a sharded block would leave the others waiting
            stop_caching = cache_first_block(model, schedule.known + (anchor.rows if anchor else []), run / "blocks")
        else:
            stop_caching = ExitStack()
        rates = _rates(model, stitches, steps, settings, parts)
        peaks = " and ".join(f"{rate:.2g}" for rate in sorted({rates[name] for name in trained}))
        count = sum(map(torch.numel, trained.values()))
        note(f"Training {count:,} parameters for {steps:,} steps at a rate of {peaks}.")
        for name, own in stitches.items():
            trained[f"seams.{name}.output_stitch.gain"] = own.gain
            if version > 1:  # an older run ends as it began
                trained[f"seams.{name}.output_stitch.log_scale"] = own.log_scale
        with stop_caching, progress("Training", steps) as advance:
            watcher = StepCallback(settings.save_minutes, advance)
            trainer = LeanTrainer(model, arguments, partial(divisible, batch_of), schedule, callbacks=[watcher])
            trainer.choose(trained, rates, list(stitches.values()), anchor)
            trainer.remove_callback(PrinterCallback)
            trainer.train(resume_from_checkpoint=checkpoint)
        after = judge.loss(model, "Scoring after")
        log = [{"step": 0, judge.key: before}, *trainer.state.log_history, {"step": steps, judge.key: after}]
        save_trained(model, changed | set(trained), source, out, lambda x: write_record(x, run, same_run, log))
    judge.conclude(before, after)


def _rates(
    model: PreTrainedModel, stitches: dict[str, Coordinates], steps: int, settings: Settings, parts: Parts
) -> dict[str, float]:
    """The peak rate of each tensor."""
    usual = FULL_RATE if parts.everything else NEW_PARTS_RATE / model.config.get_text_config().hidden_size
    rates = {}
    for name, _ in model.named_parameters():
        own = (rate for part, rate in PART_RATES.items() if part in name)
        rates[name] = settings.learning_rate or next(
            own, usual * (GATE_PACE if "gate_stitch" in name and not parts.everything else 1)
        )
    for name, stitch in stitches.items():
        rates |= {f"seams.{name}.output_stitch.{x}": y for x, y in stitch.rates(steps, settings.learning_rate).items()}
    return rates


def _whiten(
    model: PreTrainedModel, rows: list[Row], batch_of: Callable, settings: Settings, source: Source
) -> dict[str, Coordinates]:
    stitches = [seam.output_stitch for seam in model.seams.values() if seam.output_stitch is not None]
    wanted, sample = WHITENING_TOKENS * max((stitch.in_features for stitch in stitches), default=0), []
    for row in rows[: len({id(row) for row in rows})]:
        if wanted > 0:
            sample.append(row)
            wanted -= len(row["input_ids"])
    size = settings.batch_size or 1
    batches = (on_device_of(model, batch_of(sample[at : at + size])) for at in range(0, len(sample), size))
    with fast_precision(model):
        return measure(model, batches, read_tensors(path) if (path := source.find(HEAD_MAPS)) else {})
