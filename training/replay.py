"""Replays the forward and backward pass of a small training step as a CUDA graph.

Python takes several times as long to launch the kernels for a few hundred tokens as the GPU takes to run them. A graph
fits one shape of inputs, so batches are padded on the right, where a causal model ignores it, to a few lengths.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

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
            self.graphs = StepGraphs(torch.cuda.graph_pool_handle() if model.device.type == "cuda" else None)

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
        gradients = [self.gradients[weight] for weight in result.used_weights]
        return _WithGradients.apply(result.loss, gradients, *result.used_weights)

    def turn_off(self) -> None:
        """Free the graphs' memory, and capture no more."""
        self.graphs = None

    def _takes(self, inputs: Inputs) -> bool:
        return self.is_on and inputs["input_ids"].numel() <= MAX_REPLAYED_TOKENS

    def _differentiate(self, function: LossFunction, inputs: Inputs) -> _Result:
        with _refusing_to_wait():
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


class _WithGradients(torch.autograd.Function):
    """A loss whose gradients with respect to some weights are known already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(ctx.gradients, loss_gradient)


def _suits_graphs(model: PreTrainedModel) -> bool:
    if not fast_paths_on() or not can_capture(model) or getattr(model, "is_quantized", False):
        return False
    if getattr(model.config.get_text_config(), "output_router_logits", False):  # the router's loss would count padding
        return False
    # Our own families plan their attention on the CPU.
    configs = [host_of(model.config), *(seam.donor_config for seam in seams_of(model.config))]
    return not any(map(is_own_config, configs))


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """In a capture, make PyTorch refuse to wait for the GPU. If CUDA had to refuse, dropout would fail ever after."""
    if not torch.cuda.is_available() or not torch.cuda.is_current_stream_capturing():
        yield
        return
    mode = torch.cuda.get_sync_debug_mode()
    torch._C._cuda_set_sync_debug_mode(2)  # "error". The public function would warn that it is a prototype
    try:
        yield
    finally:
        torch._C._cuda_set_sync_debug_mode(mode)
