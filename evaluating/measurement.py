"""What one model made of one set of rows. A set is one `--data` of `eval`, or one of its `--tasks`."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from .runner import Runner
from .scoring import DocumentLoss


class Answer(NamedTuple):
    """A model's answer to a row that has a right one."""

    credit: float  # 1 if it is right and 0 if it is wrong. A few of the harness's tasks give part of that
    answer: str  # the choice, or what the reply was taken to say
    reply: str = ""  # all that the model wrote, if it wrote anything
    is_cut_off: bool = False  # whether the reply ran into the limit on its length


@dataclass
class Measurement:
    """The results by the number of each row. A row that the model cannot take is in neither dict."""

    losses: dict[int, DocumentLoss] = field(default_factory=dict)
    answers: dict[int, Answer] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # for a task, all the figures of the harness itself

    @property
    def rows(self) -> set[int]:
        """The rows that the model took."""
        return self.losses.keys() | self.answers.keys()

    def on_rows_of(self, other: "Measurement") -> "Measurement":
        """A copy without the results that `other` lacks."""
        losses = {row: loss for row, loss in self.losses.items() if row in other.losses}
        answers = {row: answer for row, answer in self.answers.items() if row in other.answers}
        return Measurement(losses, answers, self.metrics)


class Problem(NamedTuple):
    """A row that has a right answer, as the file of samples shows it."""

    row: int
    question: str
    expected: str


class EvalSet(Protocol):
    """Rows on which models are compared."""

    name: str

    def measure(self, runner: Runner, label: str) -> Measurement:
        """Run a model on the rows. Progress bars and notes call it `label`."""

    def problems(self) -> Iterator[Problem]:
        """The rows that have a right answer. It is called after `measure`."""


def sample_rows(count: int, limit: int | None) -> list[int]:
    """The numbers of up to `limit` random rows, in order. They are always the same, and a larger sample holds them."""
    rows = list(range(count))
    random.Random(0).shuffle(rows)
    return sorted(rows[:limit])
