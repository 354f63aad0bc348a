"""Fixed storage for a cache while graphs.py decodes with CUDA graphs.

A graph needs tensors that stay in place, and a `DynamicCache` makes new ones at every step. So the cache's attention
layers move into preallocated slots, one for each token, and move out again when decoding ends or the slots are full.
"""

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

GRAPH_TOKENS = 1024  # slots are allocated in multiples of this
MANY_ROWS = 16  # for so many, in multiples of a quarter of that. Such slots are too large to keep for a later call
ATTENTION_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class Paging(NamedTuple):
    """Where each row's keys lie, if rows share a pool of pages, as in continuous batching."""

    slots: Tensor  # [rows, columns]: the slot in the pool for each column of the attention mask
    first_columns: Tensor  # [rows]: where each row's padding ends
    rows_read_each_other: bool = False  # whether a row may hold the slot of another row's new token


class Slots:
    """Room in every attention layer for `capacity` tokens, from position `origin` on. `filled` of them are taken.

    The origin is 0 unless a sliding window has dropped keys. Slots whose origin is 0 can serve any later prompt that
    asks for the same `layout`, and so can their graphs. Nothing is allocated before the first `move_in`.
    """

    cache: Cache  # the one that has moved in
    filled: int
    filled_on_device: Tensor  # the same number, where a graph can read and advance it
    mask: Tensor  # [rows, origin + capacity]: false for padding

    def __init__(self, cache: Cache, new_tokens: int) -> None:
        layers = _attention_layers(cache)
        past = int(cache.get_seq_length())
        holds_every_token = all(layer.keys.shape[2] == past for layer in layers.values())
        self.origin = 0 if holds_every_token else past
        has_many_rows = any(len(layer.keys) >= MANY_ROWS for layer in layers.values())
        multiple = GRAPH_TOKENS // 4 if has_many_rows else GRAPH_TOKENS
        self.capacity = math.ceil((past - self.origin + new_tokens) / multiple) * multiple
        layer_shapes = [(index, layer.keys.shape[:2], layer.keys.dtype) for index, layer in layers.items()]
        self.layout = self.origin, self.capacity, layer_shapes
        self.layers: dict[int, GraphCacheLayer] = {}
        self.is_in_step = False  # while true, lengths are given as tensors, so that a graph does not bake them in

    @property
    def nbytes(self) -> int:
        """The memory of all keys and values."""
        return sum(2 * layer.keys.nbytes for layer in self.layers.values())

    def move_in(self, cache: Cache, past_mask: Tensor) -> None:
        """Put our layers in the place of the cache's. `past_mask` covers the tokens that the cache has seen."""
        rows, past = past_mask.shape
        self.cache = cache
        self.filled = past - self.origin
        if not self.layers:
            self.filled_on_device = torch.zeros((), dtype=torch.long, device=past_mask.device)
            self.mask = past_mask.new_empty(rows, self.origin + self.capacity, dtype=torch.bool)
            self.layers = {index: GraphCacheLayer(self, layer) for index, layer in _attention_layers(cache).items()}
        self.filled_on_device.fill_(self.filled)
        self.mask.fill_(True)  # empty slots lie in the future, so the causal rule hides them
        self.mask[:, :past] = past_mask
        torch._foreach_zero_([tensor for layer in self.layers.values() for tensor in (layer.keys, layer.values)])
        for index, layer in self.layers.items():
            layer.move_in(cache.layers[index])
            cache.layers[index] = layer

    def move_out(self) -> None:
        """Leave the cache as it would be if no graph had been used."""
        for index, layer in self.layers.items():
            self.cache.layers[index] = layer.move_out()
        del self.cache  # the slots may be kept for longer than it

    def drop_last(self, tokens: int) -> None:
        """Count the last few slots as empty again. Not for use inside a graph."""
        if tokens:
            self.filled -= tokens
            self.filled_on_device -= tokens


def _attention_layers(cache: Cache) -> dict[int, DynamicLayer]:
    layers = enumerate(cache.layers)
    return {index: layer for index, layer in layers if type(layer) in ATTENTION_LAYERS and layer.is_initialized}


class GraphCacheLayer(StaticLayer):
    """One layer's keys and values: `num_earlier` tokens from before the origin, followed by the slots."""

    keys: Tensor  # [rows, heads, num_earlier + capacity, head size]
    values: Tensor
    paging: Paging | None = None

    def __init__(self, slots: Slots, layer: DynamicLayer) -> None:
        self.slots = weakref.proxy(slots)  # a reference cycle would delay the freeing of the memory
        self.filled_on_device = slots.filled_on_device
        self.is_sliding = layer.is_sliding
        self.num_earlier = layer.keys.shape[2] - slots.filled
        super().__init__(self.num_earlier + slots.capacity)
        self.keys = self._allocate_like(layer.keys)
        self.values = self._allocate_like(layer.values)
        self.device = self.keys.device
        self.is_initialized = True

    def _allocate_like(self, states: Tensor) -> Tensor:
        rows, heads, _, head_size = states.shape
        return states.new_empty(rows, heads, self.max_cache_len, head_size)

    def move_in(self, layer: DynamicLayer) -> None:
        """Copy the dynamic layer's keys and values, and free its own."""
        length = layer.keys.shape[2]
        self.keys[:, :, :length] = layer.keys
        self.values[:, :, :length] = layer.values
        layer.keys = None
        layer.values = None
        self.dynamic_layer = layer

    def move_out(self) -> DynamicLayer:
        """The dynamic layer, holding what it would hold had it taken the steps itself."""
        layer = self.dynamic_layer
        del self.dynamic_layer
        start = 0
        end = self.num_earlier + self.slots.filled
        if self.is_sliding:
            start = max(0, end - layer.sliding_window + 1)
            layer.cumulative_length = self.get_seq_length()
            layer.record_past = False
        layer.keys = self.keys[:, :, start:end]
        layer.values = self.values[:, :, start:end]
        if self.slots.origin == 0:  # a later call may reuse these slots, and would overwrite views of them
            layer.keys = layer.keys.clone()
            layer.values = layer.values.clone()
        return layer

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        new_tokens = key_states.shape[2]
        offsets = torch.arange(self.num_earlier, self.num_earlier + new_tokens, device=self.filled_on_device.device)
        indices = self.filled_on_device + offsets
        self.keys.index_copy_(2, indices, key_states)
        self.values.index_copy_(2, indices, value_states)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """How many keys `update` returns, and the position of the first."""
        return self.max_cache_len, self.slots.origin - self.num_earlier

    def get_seq_length(self) -> Tensor | int:
        filled = self.filled_on_device if self.slots.is_in_step else self.slots.filled
        return self.slots.origin + filled

    def crop(self, tokens_to_remove: int) -> None:
        """The cache calls this on every layer. They share one count, so only the first changes it."""
        first_layer = next(iter(self.slots.layers.values()))
        if self is first_layer:
            self.slots.drop_last(abs(int(tokens_to_remove)))
