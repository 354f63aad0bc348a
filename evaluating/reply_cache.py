"""The cache of a large batch of replies in `eval`: how many tokens it may hold, and a layer that grows without copying.

A step of decoding costs little more for a hundred rows than for ten, so large batches pay. Their cache is then larger
than the weights, and on a CPU the stock layer, which copies all of it at every step, takes a third of the time.
"""

from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from ..utils.models import seams_of

MIN_CACHED_TOKENS = 2**15  # in one batch
# Of the memory that is free, if every reply ran to its limit.
CPU_MEMORY_SHARE = 0.5
GPU_MEMORY_SHARE = 0.25
MAX_GPU_TOKENS = 2**17  # a batch's prompts are read at once, and their activations must fit too
SPARE_TOKENS = 64


def max_cached_tokens(model: PreTrainedModel) -> int:
    """How many tokens the cache of one batch may hold."""
    values = _values_per_token(model.config.get_text_config())
    for seam in seams_of(model.config):
        copies = 2 if seam.reads_text else 1  # such a donor's cache doubles whenever it is full
        values += copies * _values_per_token(seam.donor_config)
    token_bytes = values * model.dtype.itemsize

    fitting = 0.0
    if model.device.type == "cpu":
        fitting = CPU_MEMORY_SHARE * psutil.virtual_memory().available / token_bytes
    elif model.device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(model.device)
        fitting = min(MAX_GPU_TOKENS, GPU_MEMORY_SHARE * free_bytes / token_bytes)
    return max(MIN_CACHED_TOKENS, int(fitting))


def _values_per_token(config: PreTrainedConfig) -> int:
    """The size of one token's keys and values, as if every layer had full attention."""
    heads = getattr(config, "num_attention_heads", None) or 1
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * config.num_hidden_layers * key_heads * head_size


def append_in_place(cache: Cache) -> None:
    """Swap each filled layer of plain attention for an `AppendingLayer`."""
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            cache.layers[index] = AppendingLayer(layer.keys, layer.values)


class AppendingLayer(DynamicLayer):
    """A `DynamicLayer` whose keys and values are the start of longer buffers, into which new tokens are written."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.key_buffer = keys
        self.value_buffer = values
        self._use_first(keys.shape[-2])

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + keys.shape[-2]
        if end > self.key_buffer.shape[-2]:
            self.key_buffer = _lengthen(self.keys, end + SPARE_TOKENS)
            self.value_buffer = _lengthen(self.values, end + SPARE_TOKENS)
        self.key_buffer[..., start:end, :] = keys
        self.value_buffer[..., start:end, :] = values
        self._use_first(end)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        rows = beam_idx.to(self.key_buffer.device)
        self.key_buffer = self.key_buffer.index_select(0, rows)
        self.value_buffer = self.value_buffer.index_select(0, rows)
        self._use_first(self.get_seq_length())

    def _use_first(self, tokens: int) -> None:
        self.keys = self.key_buffer[..., :tokens, :]
        self.values = self.value_buffer[..., :tokens, :]


def _lengthen(states: Tensor, tokens: int) -> Tensor:
    rows, heads, length, head_size = states.shape
    longer = states.new_empty(rows, heads, tokens, head_size)
    longer[..., :length, :] = states
    return longer
