"""The options of `train` as one record, and which parts of a given model they make train.

A fusion is a host model joined to donor models by seams. Its stitches are the small linear maps in each seam, and are
all that trains by default. A tower is an encoder for pictures, video or sound.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from ..base_errors import InputError, require_positive
from ..checkpoints.source import Source
from ..utils.models import has_attached_towers, host_of, seams_of
from .ranks import world_size

DEFAULT_BATCH_SIZE = 4
STITCH_STEP_TOKENS = 512  # stitches alone learn best from steps about this small
MAX_STEP_TOKENS = 8192  # larger steps make a GPU no faster
GPU_FORWARD_TOKENS = 4096  # in a pass without gradients. With fewer, a GPU would mostly wait for Python
MIN_STEPS = 250  # a batch grows to fill a GPU only while the run keeps this many steps
GIVEN_LABEL_WEIGHT = 0.75
SAMPLED_RATE_FACTOR = 0.3  # at the whole rates, a student of sampled replies forgets how people write


@dataclass(frozen=True)
class TrainedParts:
    """Which parts of a model train."""

    everything: bool
    lora: bool
    towers: bool
    stitches: bool

    def default_batch_size(self, seq_len: int, gpu_tokens: float = 0) -> int:
        """Rows in a step on each rank. `gpu_tokens` is the length of the run if it is on a GPU.

        Small batches learn more from each token, so only a long run takes larger ones. `seq_len` is a typical row's.
        """
        smallest = min(DEFAULT_BATCH_SIZE, max(1, MAX_STEP_TOKENS // seq_len))
        if not (self.everything or self.lora or self.towers):
            smallest = min(smallest, math.ceil(STITCH_STEP_TOKENS / seq_len))
        step_tokens = min(MAX_STEP_TOKENS, gpu_tokens / MIN_STEPS / world_size())
        return max(smallest, int(step_tokens // seq_len))


class Teaching(NamedTuple):
    """A run's teacher, and how much of the data it wrote. The user's documents come first, and then the teacher's."""

    teacher: Source
    given_documents: int
    sampled_documents: int

    def label_weight(self, document_number: int) -> float:
        """The share of a document's loss that goes to its own tokens. The teacher's distribution has the rest.

        A sampled reply's tokens get none. The distribution says more, and it does not end a reply that was cut off.
        """
        return GIVEN_LABEL_WEIGHT if document_number < self.given_documents else 0.0

    @property
    def rate_factor(self) -> float:
        """Scales the default learning rates. It falls with the share of the documents that are sampled."""
        sampled_share = self.sampled_documents / (self.given_documents + self.sampled_documents)
        return 1 - sampled_share * (1 - SAMPLED_RATE_FACTOR)


@dataclass(kw_only=True)
class Settings:
    """The options of `train`, whose docstring explains each."""

    data: Any
    tokens: int | None
    epochs: float | None
    seq_len: int | None
    batch_size: int | None
    learning_rate: float | None
    full: bool
    lora: bool
    lora_rank: int
    input_stitches: bool = False
    anchor: bool = True
    control: str | None = None
    quantize: str | None
    shard: bool = False
    packing: bool = True
    activation_checkpointing: bool
    save_minutes: float
    seed: int
    eval_data: Any = None
    column: str | None = None
    report_to: str | Sequence[str]
    teaching: Teaching | None = None  # only `distill` has it

    def __post_init__(self) -> None:
        require_positive(
            tokens=self.tokens,
            epochs=self.epochs,
            batch_size=self.batch_size,
            learning_rate=self.learning_rate,
            save_minutes=self.save_minutes,
            lora_rank=self.lora_rank,
        )
        if self.full and self.lora:
            raise InputError("Choose one of --full and --lora.")
        if self.tokens and self.epochs:
            raise InputError("Choose one of --tokens and --epochs.")
        if self.epochs is not None:
            self.epochs = float(self.epochs)  # or a run begun with 2 would not resume with 2.0
        self.seed %= 2**32  # NumPy takes no larger seed

    def trained_parts(self, model_name: str, config: PreTrainedConfig, has_media: bool) -> TrainedParts:
        """By default only stitches and attached towers train. A model that has neither trains whole."""
        has_towers = has_attached_towers(config)
        is_fusion = host_of(config) is not config
        everything = self.full or not (self.lora or has_towers or is_fusion)
        towers = has_towers and has_media
        stitches = not everything and any(seam.gate for seam in seams_of(config))

        if not (everything or self.lora or towers or stitches):
            problem = f"{model_name} has no seams to train"
            if has_towers:
                problem += ", and the data has no media"
            raise InputError(f"{problem}. Pass --lora, or --full to train it all.")
        if self.quantize and (everything or self.shard or self.control == "random-donor"):
            raise InputError("Quantised weights cannot be trained, sharded or made random. Use stitches or --lora.")
        return TrainedParts(everything=everything, lora=self.lora, towers=towers, stitches=stitches)
