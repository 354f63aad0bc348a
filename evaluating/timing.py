"""Times a model's decoding, for the table in which `eval` compares models."""

import statistics
import time
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import PreTrainedModel
from transformers.generation import BaseStreamer

from ..fast.switch import WITHOUT_CUDNN
from ..utils.models import context_length, input_device

PROMPT_TOKENS = 2
TIMED_TOKENS = 16


class _Stopwatch(BaseStreamer):
    """Notes the time at which `generate` hands over the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@sdpa_kernel(WITHOUT_CUDNN)  # or the first model of each shape would be timed with cuDNN's planning
def ms_per_token(model: PreTrainedModel, tokens: int = TIMED_TOKENS, **generate_options: Any) -> float:
    """The median time for a token in `generate`, for one row with a short prompt."""
    ordinary_id = model.config.get_text_config().vocab_size // 2  # special tokens lie at the ends of a vocabulary
    prompt = torch.full((1, PROMPT_TOKENS), ordinary_id, device=input_device(model))
    limit = context_length(model.config)
    if limit:
        tokens = min(tokens, limit - PROMPT_TOKENS)

    stopwatch = _Stopwatch()
    model.generate(
        prompt,
        max_new_tokens=tokens,
        do_sample=False,
        num_beams=1,
        eos_token_id=None,
        pad_token_id=0,
        streamer=stopwatch,
        **generate_options,
    )
    return 1000 * statistics.median(later - earlier for earlier, later in pairwise(stopwatch.times))
