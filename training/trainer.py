"""A `Trainer` whose checkpoints are small, appear whole, and hold no pickles."""

import math
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback, set_seed
from transformers.trainer import TRAINER_STATE_NAME

from ..errors import InputError, brief
from ..support.files import new_folder

WEIGHTS = "trained.safetensors"
OPTIMIZER = "optimizer.safetensors"


def checkpoints_in(run: Path) -> list[Path]:
    """The run's checkpoints, oldest first."""
    return sorted(run.glob("checkpoint-*"), key=lambda path: int(path.name.rpartition("-")[2]))


def _read(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise InputError(f"{path} is damaged ({brief(error)}). Remove {path.parent} to start again.") from None


class Pacer(TrainerCallback):
    """Seeds each step from its number, so that checkpoints need no random state, and saves by the clock."""

    def __init__(self, save_minutes: float, advance: Callable[[float], None]) -> None:
        self.interval, self.saved_at, self.advance = 60 * save_minutes, time.monotonic(), advance

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.advance(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        set_seed((args.seed * 1_000_003 + state.global_step) % 2**32)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.advance(1)
        if time.monotonic() - self.saved_at >= self.interval:
            control.should_save, self.saved_at = True, time.monotonic()


class LeanTrainer(Trainer):
    """Saves the trained tensors and their optimizer state by name, and keeps the latest checkpoint alone."""

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def _clip_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        norm = super()._clip_grad_norm(*args, **kwargs)
        if not math.isfinite(norm):
            raise InputError(
                f"Step {self.state.global_step + 1} gave a gradient that is not finite, so the run stopped before "
                "applying it. Try a lower learning rate."
            )
        return norm

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        run, trained = Path(self.args.output_dir), self._trained()
        older = checkpoints_in(run)
        moments = {f"{name}.{kind}": x for name, w in trained.items() for kind, x in self.optimizer.state[w].items()}
        with new_folder(run / f"checkpoint-{self.state.global_step}") as folder:
            save_file({name: weight.detach() for name, weight in trained.items()}, folder / WEIGHTS)
            save_file(moments, folder / OPTIMIZER)
            self.state.save_to_json(folder / TRAINER_STATE_NAME)
        for checkpoint in older:
            shutil.rmtree(checkpoint)

    @torch.no_grad()
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        saved = _read(Path(resume_from_checkpoint) / WEIGHTS)
        for name, weight in self._trained().items():
            weight.copy_(saved[name])

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        slots, trained = {weight: slot for slot, weight in enumerate(weights)}, self._trained()
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in _read(Path(checkpoint) / OPTIMIZER).items():
            name, _, kind = key.rpartition(".")
            state[slots[trained[name]]][kind] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})

        # The schedule is a function of the step.
        schedule = self.lr_scheduler
        schedule.last_epoch = int(checkpoint.rpartition("-")[2])
        for group, peak, shape in zip(self.optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True):
            group["lr"] = peak * shape(schedule.last_epoch)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """`Pacer` seeds every step."""
