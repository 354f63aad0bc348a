"""Turns the options of `train` into `TrainingArguments`."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from ..base_config import VersionedConfig
from ..base_errors import InputError
from ..checkpoints.loading import uses_bfloat16
from ..checkpoints.source import Source
from .ranks import world_size
from .settings import Settings

STEPS_PER_WARMUP_STEP = 20
LOG_ENTRIES = 50  # in a short run. A long one logs every `MAX_LOGGING_STEPS`
MAX_LOGGING_STEPS = 10


def training_arguments(run: Path, source: Source, settings: Settings, batch_size: int) -> TrainingArguments:
    """Arguments for one pass over a data set that is already shuffled and repeated. A callback decides when to save."""
    on_cpu = not source.on_gpu
    is_distributed = world_size() > 1
    if on_cpu and torch.device(source.device or "cpu").type != "cpu":
        raise InputError(f"Training runs on the CPU or on CUDA, not on {source.device}.")
    is_stock_model = not isinstance(source.config, VersionedConfig)

    arguments = TrainingArguments(
        output_dir=str(run),
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=batch_size,
        use_cpu=on_cpu,
        bf16=uses_bfloat16(source),
        ddp_backend="gloo" if on_cpu and is_distributed else None,
        ddp_find_unused_parameters=is_stock_model,  # whose encoders get no gradient from a batch without media
        activation_checkpointing=settings.activation_checkpointing,
        seed=settings.seed,
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        remove_unused_columns=False,
        report_to=_tracker_names(settings.report_to),
    )
    if source.on_gpu and not is_distributed:
        _use_gpu(arguments, torch.device(source.device or "cuda"))
    # One process spreads the layers over its GPUs. If `Trainer` saw several, it would copy the model to each.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def set_intervals(arguments: TrainingArguments, steps: int) -> None:
    """Fit the warm-up and the logging to a run of `steps` steps."""
    arguments.warmup_steps = 0
    if steps >= STEPS_PER_WARMUP_STEP:  # a warm-up's first step has a rate of 0, which a very short run cannot spare
        arguments.warmup_steps = math.ceil(steps / STEPS_PER_WARMUP_STEP)
    arguments.logging_steps = min(MAX_LOGGING_STEPS, math.ceil(steps / LOG_ENTRIES))


def _use_gpu(arguments: TrainingArguments, device: torch.device) -> None:
    """In one process `TrainingArguments` always takes the first GPU, and has no option for another."""
    if device.index:
        vars(arguments)["_setup_devices"] = device  # the cached property behind `arguments.device`
        arguments.distributed_state.device = device


def _tracker_names(report_to: str | Sequence[str]) -> list[str]:
    if isinstance(report_to, str):
        report_to = [report_to]
    names = [name for name in report_to if name != "none"]
    installed = get_available_reporting_integrations()
    missing = set(names) - set(installed)
    if missing:
        raise InputError(f"report_to names {min(missing)}, which is not among the installed trackers: {installed}.")
    return names
