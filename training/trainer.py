"""The `Trainer` that `train` runs. It minimises a given objective, and survives running out of GPU memory.

Its checkpoints hold only the tensors that train, are written atomically, and contain no pickles.
"""

import math
import shutil
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import (
    PreTrainedModel,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    set_seed,
)
from transformers.trainer import TRAINER_STATE_NAME

from ..base_errors import InputError
from ..base_loss import IGNORED
from ..utils.console import Advance, note
from ..utils.files import new_folder, read_tensors
from .batches import Batches, Place
from .objective import ModelInputs, Objective, StepBatch
from .plan import RunPlan
from .ranks import broadcast, gather, largest, local_shard, on_first_rank, rank, world_size
from .replay import LossGraphs
from .run_folder import OPTIMIZER_FILE, WEIGHTS_FILE, checkpoint_path, checkpoints_in, read_checkpoint_file, step_of
from .whitening import Coordinates

SEED_STRIDE = 1_000_003  # keeps the steps' seeds of one run apart from those of a run with the next seed
REPORTS_PER_RUN = 10
MAX_SECONDS_BETWEEN_REPORTS = 30


@dataclass(frozen=True)
class TrainedTensors:
    """What the optimizer moves.

    Attributes:
        parameters: The tensors, by the names under which a checkpoint holds them.
        rates: The peak learning rate for each name.
        coordinates: For some of the tensors, the basis in which Adam takes its steps. It whitens a layer's inputs,
            so that a few large directions do not set the pace for all.
    """

    parameters: dict[str, nn.Parameter]
    rates: dict[str, float]
    coordinates: list[Coordinates]

    def make_optimizer(self) -> torch.optim.Adam:
        """Adam, with one group for each rate."""
        groups: dict[tuple[float, bool], list[nn.Parameter]] = defaultdict(list)
        for name, weight in self.parameters.items():
            is_sharded = isinstance(weight, DTensor)  # one fused kernel cannot serve sharded and whole tensors
            groups[self.rates[name], is_sharded].append(weight)
        param_groups = [{"params": weights, "lr": rate} for (rate, _), weights in groups.items()]
        optimizer = torch.optim.Adam(param_groups, fused=True)
        for coordinates in self.coordinates:
            optimizer.register_step_pre_hook(coordinates.enter)
            optimizer.register_step_post_hook(coordinates.leave)
        return optimizer


class StepCallback(TrainerCallback):
    """Seeds each step from its number, so that checkpoints need no random state. Also saves, and shows the loss."""

    def __init__(self, save_minutes: float, advance: Advance) -> None:
        self.save_seconds = 60 * save_minutes
        self.advance = advance
        self.saved_at = time.monotonic()
        self.reported_at = self.saved_at
        self.unreported_losses: list[float] = []

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.advance(state.global_step)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        set_seed((args.seed * SEED_STRIDE + state.global_step) % 2**32)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.advance(1)
        is_time_to_save = time.monotonic() - self.saved_at >= self.save_seconds
        is_last_step = state.global_step == state.max_steps  # so that a failure in the final evaluation loses nothing
        if broadcast(is_time_to_save) or is_last_step:  # all ranks must save at the same step
            control.should_save = True
            self.saved_at = time.monotonic()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        loss = kwargs["logs"].get("loss")
        if loss is None:
            return
        self.advance(0, f"Training, loss {loss:.3f}")
        self.unreported_losses.append(loss)
        unreported_steps = len(self.unreported_losses) * args.logging_steps
        silent_seconds = time.monotonic() - self.reported_at
        if unreported_steps >= state.max_steps / REPORTS_PER_RUN or silent_seconds > MAX_SECONDS_BETWEEN_REPORTS:
            note(f"Step {state.global_step:,} of {state.max_steps:,}: loss {fmean(self.unreported_losses):.4f}")
            self.unreported_losses = []
            self.reported_at = time.monotonic()


def _collate_divisibly(batches: Batches, places: list[Place]) -> ModelInputs:
    """A batch with one more entry, `split(size)`, which makes it again as batches of `size` rows."""
    return {**batches.collate(places), "split": partial(batches.collate_in_parts, places)}


def _count_labels(inputs: ModelInputs) -> Tensor:
    return (inputs["labels"][:, 1:] != IGNORED).sum()


class LeanTrainer(Trainer):
    """Trains `tensors` on the rows of `plan` to minimise `objective`, and keeps only the latest checkpoint."""

    def __init__(
        self,
        model: PreTrainedModel,
        plan: RunPlan,
        tensors: TrainedTensors,
        objective: Objective,
        graphs: LossGraphs,
        callback: TrainerCallback,
    ) -> None:
        collator = partial(_collate_divisibly, plan.batches)
        super().__init__(model, plan.arguments, collator, plan.batches, callbacks=[callback])
        self.remove_callback(PrinterCallback)
        self.optimizer = tensors.make_optimizer()
        self.objective = objective
        self.graphs = graphs
        self.run_folder = plan.folder
        self.trained = tensors.parameters
        self.batches = plan.batches
        self.rows_that_fit = plan.batches.size  # in memory, as far as is known
        # Each rank saves its own parts of sharded tensors. Whole ones are the same everywhere, so rank 0 saves them.
        is_sharded = any(isinstance(weight, DTensor) for weight in self.trained.values())
        self.file_rank = rank() if is_sharded else 0

    def compute_loss(
        self,
        model: nn.Module,
        inputs: ModelInputs,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor:
        """The objective's loss. Only `Trainer`'s evaluation, which `train` never runs, asks for the outputs too."""
        assert num_items_in_batch is not None
        counted_inputs = {**self.graphs.pad(inputs), "step_labels": num_items_in_batch}
        next_token_loss = partial(self.graphs.loss, "data", partial(self._next_token_loss, model), counted_inputs)
        return self.objective.loss(StepBatch(model, inputs, num_items_in_batch, next_token_loss))

    def _next_token_loss(self, model: nn.Module, counted_inputs: ModelInputs) -> Tensor:
        inputs = dict(counted_inputs)
        step_labels = inputs.pop("step_labels")
        loss = super().compute_loss(model, inputs, num_items_in_batch=step_labels)
        if self.model_accepts_loss_kwargs:
            return loss
        # This model averages over the labels that it was given, which may be only a part of the step's.
        return loss * _count_labels(inputs) * world_size() / step_labels

    def training_step(
        self, model: nn.Module, inputs: ModelInputs, num_items_in_batch: Tensor | int | None = None
    ) -> Tensor:
        """Compute a step's gradients, in parts if a row is very long. If memory runs out, start again with less."""
        split = inputs.pop("split")
        if num_items_in_batch is None:  # `Trainer` counts only for a model that takes the count
            num_items_in_batch = self.accelerator.reduce(_count_labels(inputs).to(self.args.device), "sum")
        longest = largest(inputs["labels"].shape[1])  # all ranks must run equally many parts
        while True:
            rows_at_once = min(self.rows_that_fit, self.batches.rows_at_once(longest))
            batches = [inputs] if rows_at_once == self.batches.size else split(rows_at_once)
            # The error's traceback holds the step's tensors, so the retry must happen outside any `except` block.
            with suppress(torch.OutOfMemoryError):
                return self._accumulate_gradients(model, batches, num_items_in_batch)
            model.zero_grad()
            self._use_less_memory(rows_at_once)

    def _accumulate_gradients(self, model: nn.Module, batches: list[ModelInputs], step_labels: Tensor | int) -> Tensor:
        # Penalties are the objective's losses on inputs of its own. They come first, so that the ranks average their
        # gradients along with those of the batches.
        for penalty in self.objective.penalties(self.state.global_step, self.graphs):
            self.accelerator.backward(penalty)
            del penalty  # while it lives, the weights' gradients are tied to this stream, and no graph can be captured
        losses = []
        for batch in batches:
            losses.append(super().training_step(model, batch, step_labels))
        return torch.stack(losses).sum()

    def _use_less_memory(self, rows_at_once: int) -> None:
        """Give up any graphs. Then halve the rows that run at once, and when one is left, recompute activations."""
        if self.graphs.is_on:
            self.graphs.turn_off()
            note("Out of memory. The steps now run without CUDA graphs, to the same result.")
            return
        has_tried_everything = rows_at_once == 1 and self.model.is_activation_checkpointing
        if has_tried_everything or world_size() > 1:  # one rank cannot repeat a step without the others
            raise InputError(
                "A step does not fit in GPU memory. The run's checkpoint is kept. Try --activation-checkpointing, with "
                "which it resumes, or else --quantize, or a smaller --seq-len or --batch-size."
            )
        if rows_at_once == 1:
            self.model.activation_checkpointing_enable({"use_reentrant": False})
        else:
            self.rows_that_fit = math.ceil(rows_at_once / 2)

        remedy = f"takes at most {self.rows_that_fit} rows at a time"
        if self.model.is_activation_checkpointing:
            remedy += " and recomputes its layers"
        note(f"Out of memory. Each step now {remedy}, to the same result.")

    def floating_point_ops(self, inputs: ModelInputs) -> int:
        """Nothing reads this estimate, and `Trainer` would walk all modules for it in every step."""
        return 0

    def _clip_grad_norm(self, *args: Any, **kwargs: Any) -> Tensor:
        norm = super()._clip_grad_norm(*args, **kwargs)
        if not math.isfinite(gather(norm)):
            raise InputError(
                f"Step {self.state.global_step + 1} gave a gradient that is not finite, so the run stopped before "
                "applying it. Try a lower learning rate."
            )
        return norm

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        superseded = checkpoints_in(self.run_folder)
        adam_state = self._adam_state()

        checkpoint = checkpoint_path(self.run_folder, self.state.global_step)
        with on_first_rank(lambda: new_folder(checkpoint)) as draft:
            if rank() == self.file_rank:
                _save_shards(self.trained, draft / WEIGHTS_FILE.format(rank=self.file_rank))
                _save_shards(adam_state, draft / OPTIMIZER_FILE.format(rank=self.file_rank))
            if rank() == 0:
                self.state.save_to_json(draft / TRAINER_STATE_NAME)
        if rank() == 0:
            for older in superseded:
                shutil.rmtree(older)

    def _adam_state(self) -> dict[str, Tensor]:
        """Adam's tensors by name. They are twice the size of the weights, and after the last step none is needed."""
        adam_state: dict[str, Tensor] = {}
        if self.state.global_step < self.state.max_steps:
            for name, weight in self.trained.items():
                for kind, tensor in self.optimizer.state[weight].items():
                    adam_state[f"{name}.{kind}"] = tensor
        return adam_state

    @torch.no_grad()
    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        file = Path(resume_from_checkpoint) / WEIGHTS_FILE.format(rank=self.file_rank)
        saved = read_checkpoint_file(file, read_tensors)
        for name, weight in self.trained.items():
            local_shard(weight).copy_(saved[name])

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._restore_adam(Path(checkpoint) / OPTIMIZER_FILE.format(rank=self.file_rank))
            self._restore_learning_rates(step_of(Path(checkpoint)))

    @torch.no_grad()
    def _restore_adam(self, file: Path) -> None:
        # Our file knows a tensor by its name, and an optimizer's state dict by its position.
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        position_of = {weight: position for position, weight in enumerate(weights)}

        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, saved in read_checkpoint_file(file, read_tensors).items():
            name, _, kind = key.rpartition(".")
            weight = self.trained[name]
            if kind == "step":
                restored = saved.clone()
            else:
                restored = torch.empty_like(weight)  # a moment is sharded as its weight is
                local_shard(restored).copy_(saved)
            state[position_of[weight]][kind] = restored

        state_dict = self.optimizer.state_dict()
        state_dict["state"] = state
        self.optimizer.load_state_dict(state_dict)

    def _restore_learning_rates(self, step: int) -> None:
        """The rates are a function of the step, so a checkpoint does not hold them."""
        scheduler = self.lr_scheduler
        scheduler.last_epoch = step
        groups = self.optimizer.param_groups
        for group, peak, factor_at in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
            group["lr"] = peak * factor_at(step)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """There is nothing to load, since `StepCallback` seeds every step."""


def _save_shards(tensors: dict[str, Tensor] | dict[str, nn.Parameter], file: Path) -> None:
    save_file({name: local_shard(tensor.detach()) for name, tensor in tensors.items()}, file)
