"""What a training run minimises. `train` chooses an objective, and the trainer asks it for each step's losses.

A step's gradient is that of the objective's loss on the batch, plus those of its penalties.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from ..data.rows import TokenRow
from .anchor import Anchor
from .replay import LossGraphs

ModelInputs = dict[str, Any]  # the keyword arguments of a model's forward pass


@dataclass(frozen=True)
class StepBatch:
    """A step's batch, or one part of it if the whole does not fit in memory.

    Attributes:
        model: The model to call, wrapped for mixed precision and for several ranks.
        inputs: Its inputs, with `labels`, on its device.
        step_labels: How many labels the whole step has, on all ranks.
        next_token_loss: Runs the model on the inputs, and returns their share of the step's cross-entropy.
    """

    model: nn.Module
    inputs: ModelInputs
    step_labels: Tensor | int
    next_token_loss: Callable[[], Tensor]


class Objective(Protocol):
    """What the trainer minimises."""

    def loss(self, batch: StepBatch) -> Tensor:
        """The loss on the user's data, which is also the loss that is logged."""

    def penalties(self, step: int, graphs: LossGraphs) -> Iterator[Tensor]:
        """Losses on other inputs. Each is backpropagated before the next is made, which bounds the memory."""

    def penalty_rows(self) -> list[TokenRow]:
        """The rows that the penalties will run. A row that will come again is listed again, so that it is cached."""


class NextTokenObjective:
    """The cross-entropy of the data's labelled tokens."""

    def loss(self, batch: StepBatch) -> Tensor:
        return batch.next_token_loss()

    def penalties(self, step: int, graphs: LossGraphs) -> Iterator[Tensor]:
        return iter(())

    def penalty_rows(self) -> list[TokenRow]:
        return []


class AnchoredObjective(NextTokenObjective):
    """The same, with a penalty that keeps a fusion close to its host model on text that the host sampled itself."""

    def __init__(self, anchor: Anchor) -> None:
        self.anchor = anchor

    def penalties(self, step: int, graphs: LossGraphs) -> Iterator[Tensor]:
        return self.anchor.penalties(step, graphs)

    def penalty_rows(self) -> list[TokenRow]:
        return self.anchor.rows()
