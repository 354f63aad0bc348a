"""The record that `train` passes between its steps: all that is decided about a run before its first step."""

from dataclasses import dataclass
from pathlib import Path

from transformers import TrainingArguments

from ..checkpoints.source import Source
from .batches import Batches
from .identity import Identity
from .schedule import Schedule
from .settings import Settings, TrainedParts


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """What a run will do.

    Attributes:
        source: The model that the run starts from.
        folder: Where the run keeps its checkpoints.
        settings: The options that the user gave.
        parts: Which parts of the model train.
        identity: What a later command must match in order to resume this run.
        schedule: The rows, in the order of training.
        batches: The same rows, dealt into steps.
        arguments: `Trainer`'s settings.
    """

    source: Source
    folder: Path
    settings: Settings
    parts: TrainedParts
    identity: Identity
    schedule: Schedule
    batches: Batches
    arguments: TrainingArguments

    @property
    def steps(self) -> int:
        """How many optimizer steps the whole run takes."""
        return self.batches.steps
