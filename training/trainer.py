"""A `Trainer` whose checkpoints are small, appear whole, and hold no pickles."""

import math
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import (
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    set_seed,
)
from transformers.integrations import get_available_reporting_integrations
from transformers.trainer import TRAINER_STATE_NAME

from ..base_config import VersionedConfig
from ..base_errors import InputError
from ..checkpoints.loading import uses_bfloat16
from ..checkpoints.source import Source
from ..utils.console import note
from ..utils.files import new_folder, read_json, read_tensors
from .anchor import Anchor
from .ranks import agreed, local, on_first_rank, rank, whole, world_size
from .settings import Settings
from .whitening import Coordinates

WEIGHTS = "trained-{rank}.safetensors"
OPTIMIZER = "optimizer-{rank}.safetensors"


def checkpoints_in(run: Path) -> list[Path]:
    """The run's checkpoints, oldest first."""
    return sorted(run.glob("checkpoint-*"), key=lambda path: int(path.name.rpartition("-")[2]))


def _read(path: Path, reader: Callable[[Path], Any] = read_tensors) -> Any:
    try:
        return reader(path)
    except InputError as error:
        raise InputError(f"{error} Remove {path.parent} to start again.") from None


def _trackers(names: str | Sequence[str]) -> list[str]:
    names = [name for name in ([names] if isinstance(names, str) else names) if name != "none"]
    if missing := set(names) - set(installed := get_available_reporting_integrations()):
        raise InputError(f"report_to names {min(missing)}, which is not among the installed trackers: {installed}.")
    return names


def arguments_for(run: Path, source: Source, settings: Settings) -> TrainingArguments:
    """One pass over the rows as they come. `StepCallback` decides when to save."""
    on_cpu, together = not source.on_gpu, world_size() > 1
    if on_cpu and torch.device(source.device or "cpu").type != "cpu":
        raise InputError(f"Training runs on the CPU or on CUDA, not on {source.device}.")
    arguments = TrainingArguments(
        output_dir=str(run),
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=settings.batch_size,
        use_cpu=on_cpu,
        bf16=uses_bfloat16(source),
        ddp_backend="gloo" if on_cpu and together else None,
        ddp_find_unused_parameters=not isinstance(source.config, VersionedConfig),  # a stock model's towers may be idle
        activation_checkpointing=settings.activation_checkpointing,
        seed=settings.seed,
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        remove_unused_columns=False,
        report_to=_trackers(settings.report_to),
    )
    if not (on_cpu or together) and (index := torch.device(source.device or "cuda").index):
        vars(arguments)["_setup_devices"] = arguments.distributed_state.device = torch.device("cuda", index)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # one process spreads the layers over its GPUs, and copies none
    return arguments


class StepCallback(TrainerCallback):
    """Seeds each step from its number, so that checkpoints need no random state. Also saves, and shows the loss."""

    def __init__(self, save_minutes: float, advance: Callable[..., None]) -> None:
        self.interval, self.saved_at, self.advance = 60 * save_minutes, time.monotonic(), advance
        self.unsaid: list[float] = []
        self.said_at = self.saved_at

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.advance(state.global_step)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        set_seed((args.seed * 1_000_003 + state.global_step) % 2**32)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.advance(1)
        if agreed(time.monotonic() - self.saved_at >= self.interval):
            control.should_save, self.saved_at = True, time.monotonic()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Any = None, **kwargs: Any
    ) -> None:
        if "loss" in logs:
            self.unsaid.append(logs["loss"])
            self.advance(0, f"Training, loss {logs['loss']:.3f}")
            if 10 * len(self.unsaid) * args.logging_steps >= state.max_steps or time.monotonic() > self.said_at + 30:
                note(f"Step {state.global_step:,} of {state.max_steps:,}: loss {fmean(self.unsaid):.4f}")
                self.unsaid, self.said_at = [], time.monotonic()


def divisible(collate: Callable[[list], dict[str, Any]], rows: list) -> dict[str, Any]:
    """A batch that can be made again in parts of so many rows."""
    return collate(rows) | {"parts": lambda size: [collate(rows[at : at + size]) for at in range(0, len(rows), size)]}


class LeanTrainer(Trainer):
    """Saves the trained tensors and their optimizer state by name, and keeps the latest checkpoint alone.

    If the tensors are sharded, each rank saves its own parts.
    """

    def choose(
        self,
        trained: dict[str, nn.Parameter],
        rates: dict[str, float],
        stitches: list[Coordinates],
        anchor: Anchor | None,
    ) -> None:
        """Say what trains, at which peak rates, which stitches step in coordinates of their own, and on what anchor."""
        self.trained, self.anchor, groups = trained, anchor, defaultdict(list)
        self.rows_at_once = self.args.per_device_train_batch_size
        self.part = rank() if any(isinstance(weight, DTensor) for weight in trained.values()) else 0
        for name, weight in trained.items():
            groups[rates[name], type(weight)].append(weight)  # one kernel cannot serve sharded and whole tensors
        self.optimizer = torch.optim.Adam(
            [{"params": some, "lr": rate} for (rate, _), some in groups.items()], fused=True
        )
        for stitch in stitches:
            self.optimizer.register_step_pre_hook(stitch.enter)
            self.optimizer.register_step_post_hook(stitch.leave)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Out of memory, take the step again in smaller parts, and at last with its layers recomputed."""
        parts, step = inputs.pop("parts"), super().training_step
        while True:
            batches = (
                [inputs] if self.rows_at_once == self.args.per_device_train_batch_size else parts(self.rows_at_once)
            )
            with suppress(torch.OutOfMemoryError):  # whose traceback holds the step's tensors, so it must end first
                for penalty in self.anchor.losses(self.state.global_step) if self.anchor else ():
                    self.accelerator.backward(penalty)  # the ranks average it with the gradients that follow
                return torch.stack([step(model, batch, num_items_in_batch) for batch in batches]).sum()
            model.zero_grad()
            self._make_do()

    def _make_do(self) -> None:
        if world_size() > 1 or (self.rows_at_once == 1 and self.model.is_activation_checkpointing):
            raise InputError(
                "A step does not fit in GPU memory. The run's checkpoint is kept. Try --activation-checkpointing, with "
                "which it resumes, or else --quantize, or a smaller --seq-len or --batch-size."
            )
        if self.rows_at_once == 1:
            self.model.activation_checkpointing_enable({"use_reentrant": False})
        self.rows_at_once = -(-self.rows_at_once // 2)
        how = " and recomputes its layers" * self.model.is_activation_checkpointing
        note(f"Out of memory. Each step now takes {self.rows_at_once} rows at a time{how}, to the same result.")

    def _clip_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        norm = super()._clip_grad_norm(*args, **kwargs)
        if not math.isfinite(whole(norm)):
            raise InputError(
                f"Step {self.state.global_step + 1} gave a gradient that is not finite, so the run stopped before "
                "applying it. Try a lower learning rate."
            )
        return norm

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        run, trained = Path(self.args.output_dir), self.trained
        older = checkpoints_in(run)
        moments = {f"{name}.{kind}": x for name, w in trained.items() for kind, x in self.optimizer.state[w].items()}
        with on_first_rank(lambda: new_folder(run / f"checkpoint-{self.state.global_step}")) as folder:
            for file, tensors in ((WEIGHTS, trained), (OPTIMIZER, moments)) if self.part == rank() else ():
                save_file(
                    {name: local(x.detach()) for name, x in tensors.items()}, folder / file.format(rank=self.part)
                )
            if rank() == 0:
                self.state.save_to_json(folder / TRAINER_STATE_NAME)
        for checkpoint in older if rank() == 0 else ():
            shutil.rmtree(checkpoint)

    @torch.no_grad()
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        saved = _read(Path(resume_from_checkpoint) / WEIGHTS.format(rank=self.part))
        _read(Path(resume_from_checkpoint) / TRAINER_STATE_NAME, read_json)
        for name, weight in self.trained.items():
            local(weight).copy_(saved[name])

    @torch.no_grad()
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        slots = {weight: slot for slot, weight in enumerate(weights)}
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in _read(Path(checkpoint) / OPTIMIZER.format(rank=self.part)).items():
            name, _, kind = key.rpartition(".")
            weight, own = self.trained[name], state[slots[self.trained[name]]]
            own[kind] = tensor.clone() if kind == "step" else torch.empty_like(weight)
            local(own[kind]).copy_(tensor)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

        # The schedule is a function of the step.
        schedule = self.lr_scheduler
        schedule.last_epoch = int(checkpoint.rpartition("-")[2])
        for group, peak, shape in zip(self.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True):
            group["lr"] = peak * shape(schedule.last_epoch)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """`StepCallback` seeds every step."""
