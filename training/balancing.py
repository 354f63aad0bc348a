"""Evens out the load on routed experts: in training by the router's bias, and over ranks by placement."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..base_errors import InputError


class BalanceExperts(TrainerCallback):
    """After each optimizer step, moves every expert's router bias by `rate` towards an even load.

    Tokens are counted over all micro-batches and ranks. Padding, evaluation and recomputation are left out. Each log
    gains `expert_load_max` (the busiest expert's load over the mean, in the worst layer) and `experts_idle` (the share
    that got no token), both since the log before.

    Args:
        rate: Step-3.5 was pre-trained with 0.001. The default only measures, as suits fine-tuning.

    Attributes:
        loads: For each layer's name, the tokens that each expert has had since training began.
    """

    def __init__(self, rate: float = 0.0) -> None:
        if not 0 <= rate < float("inf"):
            raise InputError(f"rate must be 0 or more, not {rate}.")
        self.rate = rate
        self.loads: dict[str, Tensor] = {}
        self._hooks: list[Any] = []
        self._calls: list[tuple[bool, Tensor | None]] = []  # in a fusion, one stack runs inside another

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: Any = None, **kwargs: Any
    ) -> None:
        self.on_train_end(args, state, control)  # a run that failed has left its hooks
        # By attribute, since a model loaded as remote code has classes of its own.
        self._layers = {name: module for name, module in model.named_modules() if hasattr(module, "router_bias")}
        if not self._layers:
            raise InputError("BalanceExperts found no Step-3.5 experts in this model.")
        if self.rate and any(moe.router_bias is None for moe in self._layers.values()):
            raise InputError("BalanceExperts moves the router's bias, and this config has use_moe_router_bias false.")
        self._step = {
            name: torch.zeros(moe.gate.weight.shape[0], dtype=torch.long) for name, moe in self._layers.items()
        }
        self.loads = {name: counts.clone() for name, counts in self._step.items()}
        self._logged = dict(self.loads)
        for name, moe in self._layers.items():
            self._hooks.append(moe.gate.register_forward_hook(partial(self._count, name)))
        for stack in model.modules():
            if isinstance(stack, PreTrainedModel) and type(stack).__name__.endswith("Step3p5Model"):
                self._hooks.append(stack.register_forward_pre_hook(self._enter, with_kwargs=True))
                self._hooks.append(stack.register_forward_hook(self._leave, always_call=True))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _enter(self, stack: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        # A checkpointed layer runs again outside its stack's forward pass, and so goes uncounted.
        self._calls.append((stack.training and torch.is_grad_enabled(), kwargs.get("attention_mask")))

    def _leave(self, *args: Any) -> None:
        self._calls.pop()

    def _count(self, name: str, router: nn.Module, args: tuple, output: tuple[Tensor, Tensor]) -> None:
        counting, mask = self._calls[-1] if self._calls else (False, None)
        if counting:
            chosen = output[0]
            real = torch.ones_like(chosen) if mask is None else mask.reshape(-1, 1).to(chosen).expand_as(chosen)
            self._step[name] = self._step[name].to(chosen.device).index_add(0, chosen.flatten(), real.flatten())

    @torch.no_grad()
    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        counted = torch.cat([counts.to(args.device) for counts in self._step.values()])
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(counted)
        sizes = [len(counts) for counts in self._step.values()]
        for (name, moe), counts in zip(self._layers.items(), counted.cpu().split(sizes), strict=True):
            self.loads[name] = self.loads[name] + counts
            self._step[name].zero_()
            if self.rate:
                bias = moe.router_bias
                change = (self.rate * (counts.sum() - len(counts) * counts).sign()).to(bias.device)
                if isinstance(bias, DTensor):
                    change = distribute_tensor(change, bias.device_mesh, bias.placements)
                bias += change

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Any = None, **kwargs: Any
    ) -> None:
        if "loss" in logs:
            recent = [(counts - self._logged[name]).double() for name, counts in self.loads.items()]
            self._logged = dict(self.loads)
            logs["expert_load_max"] = max((counts.max() / counts.mean().clamp_min(1e-9)).item() for counts in recent)
            logs["experts_idle"] = (torch.cat(recent) == 0).double().mean().item()
            state.log_history[-1] |= logs


def plan_placement(loads: Sequence[float] | Tensor, ranks: int) -> list[list[int]]:
    """The experts of one layer for each rank: equally many, with loads as even as swaps of two can make them."""
    load = torch.as_tensor(loads, dtype=torch.float64)
    if load.ndim != 1 or not len(load) or not load.isfinite().all() or (load < 0).any():
        raise InputError("loads must hold one finite number, 0 or more, for each expert.")
    if ranks < 1 or len(load) % ranks:
        raise InputError(f"{len(load)} experts cannot be shared equally between {ranks} ranks.")
    # Deal the experts by falling load, a round at a time: the heaviest of a round goes to the lightest rank.
    placed = torch.empty(ranks, 0, dtype=torch.long)
    for dealt in load.argsort(descending=True, stable=True).split(ranks):
        placed = torch.cat([placed[load[placed].sum(1).argsort(stable=True)], dealt[:, None]], dim=1)
    while True:
        totals = load[placed].sum(1)
        busiest = totals.argmax()
        moved = load[placed[busiest]][:, None, None] - load[placed]  # [its expert, other rank, that rank's expert]
        worse = torch.maximum(totals[busiest] - moved, totals[:, None] + moved)
        if worse.min() >= totals[busiest] * (1 - 1e-9):
            return sorted(placed.sort().values.tolist())
        own, rank, other = torch.unravel_index(worse.argmin(), worse.shape)
        placed[busiest, own], placed[rank, other] = placed[rank, other].clone(), placed[busiest, own].clone()
