"""`oblivion train`: fit a fusion's stitches, an adapter or a whole model, and write a complete folder."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel, PrinterCallback
from transformers.distributed import DistributedConfig

from ..checkpoints.loading import fast_precision, load_model, quantized
from ..checkpoints.source import Source
from ..checkpoints.writer import HEAD_MAPS
from ..data.documents import Document, has_media, read_documents
from ..data.packing import keeps_documents_apart, pack
from ..data.rows import Row, prepare, row_length
from ..utils.console import note, progress
from ..utils.files import PathLike, claimed, require_new, require_space
from ..utils.models import input_device
from . import ranks
from .block_cache import cache_first_block
from .resuming import identity, resume_point, run_folder, schedule
from .saving import save_trained
from .settings import Parts, Settings
from .trainable import TOWERS, add_lora, mark_control, reset_control, settle_frozen, thaw, thaw_stitches
from .trainer import LeanTrainer, StepCallback, arguments_for
from .whitening import Coordinates, measure

FULL_RATE, LORA_RATE = 2e-5, 5e-4
NEW_PARTS_RATE = 0.5  # over the host's width, since Adam moves an output by about the rate times the fan-in
WHITENING_TOKENS = 8  # for each input of a stitch


def train(
    model: PathLike,
    data: PathLike,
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
) -> Path:
    """Train `model` on `data`, and write the result to the new folder `out`.

    Until it ends, the run keeps a checkpoint in `<out>.run`, from which the same call resumes.

    Args:
        model: A folder or Hub id. Stitches and attached towers train alone. A model with neither trains whole.
        data: A text file, a folder, or JSON Lines with `text` or `messages`.
        out: The folder to create.
        tokens: How many tokens to train on, repeating the data if need be. By default, one pass.
        seq_len: The most tokens in a row: by default 512, or the model's limit if that is lower.
        batch_size: Rows in a step, on each rank. By default 4, or for stitches alone as few as hold 512 tokens.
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
    """
    settings = Settings(**{name: x for name, x in locals().items() if name not in ("model", "data", "out")})
    settings.shard = (ranks.asked_for_fsdp() or shard) and ranks.world_size() > 1
    return _train(require_new(out), read_documents(data), Source(model), settings)


def _load(source: Source, settings: Settings, parts: Parts) -> tuple[PreTrainedModel, set[str]]:
    """The model with all but `parts` frozen, and the names of the tensors that a control has changed."""
    options = quantized(settings.quantize, spared=TOWERS if parts.towers else ())
    if settings.shard:  # shards cannot change their dtype afterwards
        options["distributed_config"] = DistributedConfig(fsdp_size=ranks.world_size())
        options["dtype"] = torch.float32 if parts.everything or parts.towers else "auto"
    elif ranks.world_size() > 1:
        options["device_map"] = ranks.own_device()
    model = load_model(source, offload=False, widen=True, **options)
    changed = reset_control(model, settings.seed) if settings.control else set()
    weights = [name for name, weight in model.named_parameters() if weight.requires_grad]
    model.requires_grad_(False)
    if parts.lora:
        add_lora(model, settings.lora_rank, settings.seed)
    thaw(model, [name for name in weights if parts.everything or (parts.towers and any(x in name for x in TOWERS))])
    if parts.stitches:
        thaw_stitches(model, settings.input_stitches)
    if not parts.everything:
        settle_frozen(model)
    return model, changed


def _train(out: Path, documents: list[Document], source: Source, settings: Settings) -> Path:
    config, media = source.config, any(map(has_media, documents))
    parts = settings.parts(source.name, config, media)
    if settings.control:
        mark_control(config, settings.control)
    rows, collate = prepare(documents, source, settings.seq_len)
    length, run = row_length(None if media else settings.seq_len, config), run_folder(out)
    heavy = parts.everything or parts.lora or parts.towers
    batch_size = settings.batch_size = settings.batch_size or (4 if heavy else min(4, -(-512 // length)))
    arguments = arguments_for(run, config, settings)
    model, changed = _load(source, settings, parts)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    require_space(out, source.weight_bytes() + 6 * sum(weight.nbytes for weight in trained.values()))

    if settings.packing and not media and keeps_documents_apart(model, rows[0]["input_ids"]):
        rows = pack(rows, length)
    rows = schedule(rows, settings.tokens, settings.seed)
    steps = -(-len(rows) // (batch_size * ranks.world_size()))
    # A warm-up's first step has a rate of 0, so a very short run has none.
    arguments.warmup_steps = -(-steps // 20) if steps >= 20 else 0

    def batch_of(some: list[Row]) -> Row:
        return collate(some) | {"use_cache": False}  # with a cache, stock masks ignore packing

    with ranks.on_first_rank(lambda: claimed(run)):
        same_run = identity(source, rows, settings, parts)
        checkpoint, version = ranks.agreed(resume_point(run, same_run) if ranks.rank() == 0 else None)
        stitches = _whiten(model, rows, batch_of, batch_size, source) if parts.stitches else {}
        if stitches and not settings.shard:  # a rank that skipped a sharded block would leave the others waiting
            cache_first_block(model, rows, run / "blocks")
        usual = FULL_RATE if parts.everything else NEW_PARTS_RATE / config.get_text_config().hidden_size
        chosen = settings.learning_rate
        rates = {name: chosen or (LORA_RATE if ".lora_" in name else usual) for name in trained}
        for name, own in stitches.items():
            rates |= {f"seams.{name}.output_stitch.{x}": rate for x, rate in own.rates(steps, chosen).items()}
        peaks = " and ".join(f"{rate:.2g}" for rate in sorted({rates[name] for name in trained}))
        count = sum(map(torch.numel, trained.values()))
        note(f"Training {count:,} parameters for {steps:,} steps at a rate of {peaks}.")
        for name, own in stitches.items():
            trained[f"seams.{name}.output_stitch.gain"] = own.gain
            if version > 1:  # an older run ends as it began
                trained[f"seams.{name}.output_stitch.log_scale"] = own.log_scale
        with progress("Training", steps) as advance:
            trainer = LeanTrainer(
                model, arguments, batch_of, rows, callbacks=[StepCallback(settings.save_minutes, advance)]
            )
            trainer.choose(trained, rates, list(stitches.values()))
            trainer.remove_callback(PrinterCallback)
            trainer.train(resume_from_checkpoint=checkpoint)
        save_trained(model, changed | set(trained), source, out)
    if ranks.rank() == 0:
        shutil.rmtree(run)
    return out


def _whiten(
    model: PreTrainedModel, rows: list[Row], batch_of: Callable, batch_size: int, source: Source
) -> dict[str, Coordinates]:
    wanted, sample = WHITENING_TOKENS * max(seam.output_stitch.in_features for seam in model.seams.values()), []
    for row in rows[: len({id(row) for row in rows})]:
        if wanted > 0:
            sample.append(row)
            wanted -= len(row["input_ids"])
    batches = (batch_of(sample[at : at + batch_size]) for at in range(0, len(sample), batch_size))
    placed = (
        {key: x.to(input_device(model)) if hasattr(x, "to") else x for key, x in batch.items()} for batch in batches
    )
    with fast_precision(source.config):
        return measure(model, placed, load_file(path) if (path := source.find(HEAD_MAPS)) else {})
