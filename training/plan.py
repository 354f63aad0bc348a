"""The record that `train` passes between its steps: all that is decided about a run before its first step."""

from dataclasses import dataclass
from pathlib import Path

from transformers import TrainingArguments

from ..checkpoints.source import Source
from ..data.rows import TokenRow
from .identity import Identity
from .objective import ModelInputs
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
        arguments: `Trainer`'s settings.
        seq_len: The length of a row, by which the batch and any sampled rows are sized.
        steps: How many optimizer steps the whole run takes.
    """

    source: Source
    folder: Path
    settings: Settings
    parts: TrainedParts
    identity: Identity
    schedule: Schedule
    arguments: TrainingArguments
    seq_len: int
    steps: int

    @property
    def batch_size(self) -> int:
        """Rows in a step, on each rank."""
        return self.arguments.per_device_train_batch_size

    def collate(self, rows: list[TokenRow]) -> ModelInputs:
        """The model's inputs for these rows."""
        # With a cache, stock attention masks would let packed documents see each other.
        return {**self.schedule.maker.collate(rows), "use_cache": False}
