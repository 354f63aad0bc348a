"""Replays the forward and backward pass of a small training step as a CUDA graph.

Python takes several times as long to launch the kernels for a few hundred tokens as the GPU takes to run them. A graph
fits one shape of inputs, so batches are padded on the right, where a causal model ignores it, to a few lengths.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..base_families import is_own_config
from ..base_loss import IGNORED
from ..fast.graph_capture import Inputs, StepGraphs, can_capture
from ..fast.switch import fast_paths_on
from ..utils.models import context_length, host_of, seams_of

MAX_REPLAYED_TOKENS = 2048  # in a batch. A larger one keeps the GPU busy without a graph
LENGTH_MULTIPLE = 128
PADDING = {"input_ids": 0, "labels": IGNORED, "position_ids": 0}

LossFunction = Callable[[Inputs], Tensor]


class _Result(NamedTuple):
    loss: Tensor
    used_weights: list[nn.Parameter]  # those on which the loss depends


class LossGraphs:
    """Computes losses whose gradients are wanted for `weights`, from graphs where that pays."""

    def __init__(self, model: PreTrainedModel, weights: list[nn.Parameter], enabled: bool) -> None:
        self.weights = weights
        self.max_length = context_length(model.config) or MAX_REPLAYED_TOKENS
        self.graphs: StepGraphs[_Result] | None = None
        self.gradients: dict[nn.Parameter, Tensor] = {}  # all graphs write to these
        if enabled and _suits_graphs(model):
            self.graphs = StepGraphs.with_one_pool(model.device)

    @property
    def is_on(self) -> bool:
        """Whether small batches are replayed."""
        return self.graphs is not None

    def pad(self, batch: Inputs) -> Inputs:
        """A batch of text, lengthened so that it shares a graph with others."""
        if not self._takes(batch):
            return batch
        length = batch["input_ids"].shape[1]
        padded_length = min(math.ceil(length / LENGTH_MULTIPLE) * LENGTH_MULTIPLE, self.max_length)
        padding = (0, max(0, padded_length - length))
        padded = {name: F.pad(batch[name], padding, value=value) for name, value in PADDING.items() if name in batch}
        return {**batch, **padded}

    def loss(self, name: str, function: LossFunction, inputs: Inputs) -> Tensor:
        """`function(inputs)`, which must be backpropagated before the next call. One `name` stands for one function."""
        if self.graphs is None or not self._takes(inputs):
            return function(inputs)
        result = self.graphs.run(partial(self._differentiate, function), inputs, name)
        if self.graphs.has_failed:
            self.turn_off()
        # The loss is not linked to the weights. A link that outlived its step would make the next capture fail.
        loss = result.loss.clone().requires_grad_()
        loss.register_hook(partial(self._add_gradients, result.used_weights))
        return loss

    def _add_gradients(self, weights: list[nn.Parameter], scale: Tensor) -> None:
        scaled = torch._foreach_mul([self.gradients[weight] for weight in weights], scale)
        for weight, gradient in zip(weights, scaled, strict=True):
            weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)

    def turn_off(self) -> None:
        """Free the graphs' memory, and capture no more."""
        self.graphs = None

    def _takes(self, inputs: Inputs) -> bool:
        return self.is_on and inputs["input_ids"].numel() <= MAX_REPLAYED_TOKENS

    def _differentiate(self, function: LossFunction, inputs: Inputs) -> _Result:
        loss = function(inputs)
        gradients = torch.autograd.grad(loss, self.weights, allow_unused=True)
        used_weights = []
        for weight, gradient in zip(self.weights, gradients, strict=True):
            if gradient is None:
                continue
            if weight not in self.gradients:  # a function runs once before it is captured, so no graph owns this
                self.gradients[weight] = torch.empty_like(gradient)
            self.gradients[weight].copy_(gradient)
            used_weights.append(weight)
        return _Result(loss.detach(), used_weights)


def _suits_graphs(model: PreTrainedModel) -> bool:
    if not fast_paths_on() or not can_capture(model) or getattr(model, "is_quantized", False):
        return False
    if getattr(model.config.get_text_config(), "output_router_logits", False):  # the router's loss would count padding
        return False
    if getattr(model.config, "reads_text", False):  # a donor in this fusion tokenises in Python
        return False
    # Our own families plan their attention on the CPU.
    configs = [host_of(model.config), *(seam.donor_config for seam in seams_of(model.config))]
    return not any(map(is_own_config, configs))
