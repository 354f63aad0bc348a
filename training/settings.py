"""What a run was asked to do, and what follows from that for a given model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from ..base_errors import InputError, require_positive
from ..utils.models import has_attached_towers, host_of, seams_of
from .ranks import world_size

FULL_STEP = 8192  # tokens. More make a GPU no faster
ENOUGH_STEPS = 250


@dataclass(frozen=True)
class Parts:
    """What trains."""

    everything: bool
    lora: bool
    towers: bool
    stitches: bool

    def batch_size(self, length: int, gpu_tokens: float) -> int:
        """Small batches learn more from each token, so a GPU is filled only as far as enough steps remain."""
        usual = 4 if self.everything or self.lora or self.towers else min(4, -(-512 // length))
        return max(usual, int(min(FULL_STEP, gpu_tokens / ENOUGH_STEPS / world_size()) // length))


@dataclass
class Settings:
    """The options of `train`, which explains them."""

    tokens: int | None
    seq_len: int | None
    batch_size: int | None
    learning_rate: float | None
    full: bool
    lora: bool
    lora_rank: int
    input_stitches: bool
    control: str | None
    quantize: str | None
    shard: bool
    packing: bool
    activation_checkpointing: bool
    save_minutes: float
    seed: int
    epochs: float | None
    eval_data: Any
    column: str | None
    report_to: str | Sequence[str]
    anchor: bool

    def __post_init__(self) -> None:
        counts = ("tokens", "epochs", "batch_size", "learning_rate", "save_minutes", "lora_rank")
        require_positive(**{name: getattr(self, name) for name in counts})
        if self.full and self.lora:
            raise InputError("Choose one of --full and --lora.")
        if self.tokens and self.epochs:
            raise InputError("Choose one of --tokens and --epochs.")
        self.epochs = self.epochs and float(self.epochs)
        self.seed %= 2**32

    def parts(self, name: str, config: PreTrainedConfig, has_media: bool) -> Parts:
        """Stitches and attached towers train alone. A model with neither trains whole."""
        attached = has_attached_towers(config)
        everything = self.full or not (self.lora or attached or host_of(config) is not config)
        stitches = not everything and any(seam.gate for seam in seams_of(config))
        if not (everything or self.lora or (attached and has_media) or stitches):
            lacking = f"{name} has no seams to train{', and the data has no media' * attached}"
            raise InputError(f"{lacking}. Pass --lora, or --full to train it all.")
        if self.quantize and (everything or self.shard or self.control == "random-donor"):
            raise InputError("Quantised weights cannot be trained, sharded or made random. Use stitches or --lora.")
        return Parts(everything, self.lora, attached and has_media, stitches)
