"""`oblivion train`: fit a fusion's stitches, an adapter or a whole model, and write a complete folder."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import PrinterCallback
from transformers.distributed import DistributedConfig

from ..configuration_omni import MuseSparkOmniConfig
from ..errors import InputError, require_positive
from ..fusing.writer import READOUTS
from ..generation_speaker import input_device
from ..running.loading import fast_precision, load_model, quantized
from ..support.console import note, progress
from ..support.files import PathLike, claimed, require_new, require_space
from ..support.source import Source
from . import ranks
from .block_cache import cache_first_block
from .data import has_media, read_documents
from .packing import keeps_documents_apart, pack
from .resuming import fingerprint, resume_point, run_folder, schedule
from .rows import Row, prepare, row_length
from .saving import save_trained
from .trainable import TOWERS, add_lora, mark_control, reset_control, settle_frozen, thaw, thaw_stitches
from .trainer import LeanTrainer, Pacer, arguments_for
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
    require_positive(tokens=tokens, batch_size=batch_size, learning_rate=learning_rate, save_minutes=save_minutes)
    require_positive(lora_rank=lora_rank)
    out, documents, source = require_new(out), read_documents(data), Source(model)
    config, seed, shard = source.config, seed % 2**32, (ranks.asked_for_fsdp() or shard) and ranks.world_size() > 1
    host, seams = getattr(config, "host_config", config), [x for x in getattr(config, "seams", []) if x.gate]
    attached, media = isinstance(host, MuseSparkOmniConfig) and not host.is_native, any(map(has_media, documents))
    full, towers = full or not (lora or attached or host is not config), attached and media
    if not (full or lora or towers or seams):
        lacking = f"{model} has no seams to train{', and the data has no media' * attached}"
        raise InputError(f"{lacking}. Pass --lora, or --full to train it all.")
    if full and lora:
        raise InputError("Choose one of --full and --lora.")
    if quantize and (full or shard or control == "random-donor"):
        raise InputError("Quantised weights cannot be trained, sharded or made random. Train stitches, or use --lora.")
    if control:
        mark_control(config, control)
    rows, collate = prepare(documents, source, seq_len)
    length, run = row_length(None if media else seq_len, config), run_folder(out)
    batch_size = batch_size or (4 if full or lora or towers else min(4, -(-512 // length)))

    arguments = arguments_for(run, config, batch_size, seed, activation_checkpointing)
    options = quantized(quantize, spared=TOWERS if towers else ())
    if shard:  # shards cannot change their dtype afterwards
        options["distributed_config"] = DistributedConfig(fsdp_size=ranks.world_size())
        options["dtype"] = torch.float32 if full or towers else "auto"
    elif ranks.world_size() > 1:
        options["device_map"] = ranks.own_device()
    loaded = load_model(source, offload=False, widen=True, **options)
    changed = reset_control(loaded, seed) if control else set()
    weights = [name for name, weight in loaded.named_parameters() if weight.requires_grad]
    loaded.requires_grad_(False)
    if lora:
        add_lora(loaded, lora_rank, seed)
    thaw(loaded, [name for name in weights if full or (towers and any(part in name for part in TOWERS))])
    if seams and not full:
        thaw_stitches(loaded, input_stitches)
    if not full:
        settle_frozen(loaded)
    trained = {name: weight for name, weight in loaded.named_parameters() if weight.requires_grad}
    require_space(out, source.weight_bytes() + 6 * sum(weight.nbytes for weight in trained.values()))

    if packing and not media and keeps_documents_apart(loaded, rows[0]["input_ids"]):
        rows = pack(rows, length)
    rows = schedule(rows, tokens, seed)
    steps = -(-len(rows) // (batch_size * ranks.world_size()))
    # A warm-up's first step has a rate of 0, so a very short run has none.
    arguments.warmup_steps = -(-steps // 20) if steps >= 20 else 0
    settings = {
        "model": source.revision or str(Path(source.name).resolve()),
        "data, tokens or seq_len": fingerprint(rows),
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "choice of what trains": [full, lora and lora_rank, input_stitches, control],
        "quantize": quantize,
        "number of ranks, or shard": [ranks.world_size(), shard],
        "seed": seed,
    }

    def batch_of(some: list[Row]) -> Row:
        return collate(some) | {"use_cache": False}  # with a cache, stock masks ignore packing

    with ranks.on_first_rank(lambda: claimed(run)):
        checkpoint, version = ranks.agreed(resume_point(run, settings) if ranks.rank() == 0 else None)
        stitches = _whiten(loaded, rows, batch_of, batch_size, source) if seams and not full else {}
        if stitches and not shard:  # a rank that skipped a sharded block would leave the others waiting
            cache_first_block(loaded, rows, run / "blocks")
        usual = FULL_RATE if full else NEW_PARTS_RATE / config.get_text_config().hidden_size
        rates = {name: learning_rate or (LORA_RATE if ".lora_" in name else usual) for name in trained}
        for name, own in stitches.items():
            rates |= {f"seams.{name}.output_stitch.{x}": rate for x, rate in own.rates(steps, learning_rate).items()}
        peaks = " and ".join(f"{rate:.2g}" for rate in sorted({rates[name] for name in trained}))
        note(
            f"Training {sum(map(torch.numel, trained.values())):,} parameters for {steps:,} steps at a rate of {peaks}."
        )
        for name, own in stitches.items():
            trained[f"seams.{name}.output_stitch.gain"] = own.gain
            if version > 1:  # an older run ends as it began
                trained[f"seams.{name}.output_stitch.log_scale"] = own.log_scale
        with progress("Training", steps) as advance:
            pacer = Pacer(save_minutes, advance)
            trainer = LeanTrainer(loaded, arguments, batch_of, rows, callbacks=[pacer])
            trainer.choose(trained, rates, list(stitches.values()))
            trainer.remove_callback(PrinterCallback)
            trainer.train(resume_from_checkpoint=checkpoint)
        save_trained(loaded, changed | set(trained), source, out)
    if ranks.rank() == 0:
        shutil.rmtree(run)
    return out


def _whiten(model: Any, rows: list[Row], batch_of: Callable, batch_size: int, source: Source) -> dict[str, Coordinates]:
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
        return measure(model, placed, load_file(path) if (path := source.find(READOUTS)) else {})
