"""Evens out the load on the experts of a mixture of experts. An expert's load is the number of tokens routed to it.

`BalanceExperts` does so while a user's `Trainer` trains Step-3.5, by moving each router's bias. `plan_placement` deals
the experts out to ranks so that the ranks' loads are even, for `oblivion place`.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..base_errors import InputError


class _MixtureLayer(Protocol):
    """What we use of Step-3.5's mixture of experts. A model loaded as remote code has its own copy of the class."""

    gate: nn.Linear  # the router
    router_bias: Tensor


class _StackCall(NamedTuple):
    """A forward pass of a Step-3.5 layer stack that is under way."""

    is_training: bool
    attention_mask: Tensor | None


def imbalance(loads: Tensor) -> float:
    """The largest load over the mean load."""
    return (loads.max() / loads.mean().clamp_min(1e-9)).item()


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
        if not 0 <= rate < math.inf:
            raise InputError(f"rate must be 0 or more, not {rate}.")
        self.rate = rate
        self.loads: dict[str, Tensor] = {}
        self._loads_at_last_log: dict[str, Tensor] = {}
        self._step_loads: dict[str, Tensor] = {}  # on this rank, since the last optimizer step
        self._layers: dict[str, _MixtureLayer] = {}
        self._hooks: list[RemovableHandle] = []
        self._calls: list[_StackCall] = []  # innermost last: in a fusion of two models, one stack runs inside another

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._remove_hooks()  # a run that failed has left its own
        model = kwargs["model"]
        self._layers = {name: module for name, module in model.named_modules() if hasattr(module, "router_bias")}
        if not self._layers:
            raise InputError("BalanceExperts found no Step-3.5 experts in this model.")
        if self.rate and any(layer.router_bias is None for layer in self._layers.values()):
            raise InputError("BalanceExperts moves the router's bias, and this config has use_moe_router_bias false.")

        self._step_loads = {}
        self.loads = {}
        for name, layer in self._layers.items():
            expert_count = layer.gate.weight.shape[0]
            self._step_loads[name] = torch.zeros(expert_count, dtype=torch.long)
            self.loads[name] = torch.zeros(expert_count, dtype=torch.long)
            self._hooks.append(layer.gate.register_forward_hook(partial(self._count_tokens, name)))
        self._loads_at_last_log = dict(self.loads)

        for module in model.modules():
            if isinstance(module, PreTrainedModel) and type(module).__name__.endswith("Step3p5Model"):
                self._hooks.append(module.register_forward_pre_hook(self._enter_stack, with_kwargs=True))
                self._hooks.append(module.register_forward_hook(self._leave_stack, always_call=True))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._remove_hooks()

    def _remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks.clear()

    def _enter_stack(self, stack: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        is_training = stack.training and torch.is_grad_enabled()
        self._calls.append(_StackCall(is_training, kwargs.get("attention_mask")))

    def _leave_stack(self, *hook_args: object) -> None:
        self._calls.pop()

    def _count_tokens(self, name: str, router: nn.Module, args: tuple, output: tuple[Tensor, Tensor]) -> None:
        if not self._calls:  # a checkpointed layer is running again, outside its stack's forward pass
            return
        call = self._calls[-1]
        if not call.is_training:
            return
        chosen_experts = output[0]  # [tokens, top k]
        if call.attention_mask is None:
            is_real_token = torch.ones_like(chosen_experts)
        else:
            is_real_token = call.attention_mask.reshape(-1, 1).to(chosen_experts).expand_as(chosen_experts)
        loads = self._step_loads[name].to(chosen_experts.device)
        self._step_loads[name] = loads.index_add(0, chosen_experts.flatten(), is_real_token.flatten())

    @torch.no_grad()
    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        all_layers = torch.cat([loads.to(args.device) for loads in self._step_loads.values()])
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(all_layers)
        expert_counts = [len(loads) for loads in self._step_loads.values()]
        for name, loads in zip(self._layers, all_layers.cpu().split(expert_counts), strict=True):
            self.loads[name] = self.loads[name] + loads  # not in place: `_loads_at_last_log` may hold the old tensor
            self._step_loads[name].zero_()
            if self.rate:
                self._move_bias(self._layers[name].router_bias, loads)

    def _move_bias(self, bias: Tensor, loads: Tensor) -> None:
        """Raise the bias of each expert whose load is below the mean, and lower that of each above it."""
        direction = (loads.sum() - len(loads) * loads).sign()  # in integers, so that a load at the mean gives 0
        change = (self.rate * direction).to(bias.device)
        if isinstance(bias, DTensor):
            change = distribute_tensor(change, bias.device_mesh, bias.placements)
        bias += change

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "loss" not in logs:
            return
        recent_loads = [(loads - self._loads_at_last_log[name]).double() for name, loads in self.loads.items()]
        self._loads_at_last_log = dict(self.loads)
        logs["expert_load_max"] = max(imbalance(loads) for loads in recent_loads)
        logs["experts_idle"] = (torch.cat(recent_loads) == 0).double().mean().item()
        state.log_history[-1].update(logs)  # `Trainer` has copied the entry already


def plan_placement(loads: Sequence[float] | Tensor, ranks: int) -> list[list[int]]:
    """The experts of one layer for each rank: equally many, with loads as even as swaps of two can make them."""
    load = torch.as_tensor(loads, dtype=torch.float64)
    if load.ndim != 1 or not len(load) or not load.isfinite().all() or (load < 0).any():
        raise InputError("loads must hold one finite number, 0 or more, for each expert.")
    if ranks < 1 or len(load) % ranks:
        raise InputError(f"{len(load)} experts cannot be shared equally between {ranks} ranks.")
    placement = _deal_experts(load, ranks)
    _swap_while_it_helps(placement, load)
    return sorted(placement.sort().values.tolist())


def _deal_experts(load: Tensor, ranks: int) -> Tensor:
    """Deal the experts by falling load, a round at a time, the heaviest of a round to the lightest rank.

    Returns the experts' numbers as [ranks, experts on each].
    """
    placement = torch.empty(ranks, 0, dtype=torch.long)
    for round_experts in load.argsort(descending=True, stable=True).split(ranks):
        lightest_first = load[placement].sum(1).argsort(stable=True)
        placement = torch.cat([placement[lightest_first], round_experts[:, None]], dim=1)
    return placement


def _swap_while_it_helps(placement: Tensor, load: Tensor) -> None:
    """Keep making the swap that best relieves the busiest rank, in place, until none does."""
    while True:
        rank_loads = load[placement].sum(1)
        busiest = rank_loads.argmax()
        # For every swap, as [the busiest rank's expert, other rank, that rank's expert]:
        moved_load = load[placement[busiest]][:, None, None] - load[placement]
        heavier_of_both = torch.maximum(rank_loads[busiest] - moved_load, rank_loads[:, None] + moved_load)
        if heavier_of_both.min() >= rank_loads[busiest] * (1 - 1e-9):
            return
        slot, other_rank, other_slot = torch.unravel_index(heavier_of_both.argmin(), heavier_of_both.shape)
        expert = placement[busiest, slot].clone()
        placement[busiest, slot] = placement[other_rank, other_slot]
        placement[other_rank, other_slot] = expert
