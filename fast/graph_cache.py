"""A CUDA graph needs tensors that stay in place. So a cache's attention layers move into slots for a while."""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

GRAPH_TOKENS = 1024  # slots come in multiples of this
ATTENTION_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class Slots:
    """Room for `span` tokens after the first `origin`, of which `filled` are taken, and the steps that work in it.

    The origin is 0 unless a window has dropped keys. Slots of one `shape` can then serve any other prompt.
    """

    def __init__(self, cache: DynamicCache, wanted: int) -> None:
        layers, past = _attention(cache), int(cache.get_seq_length())
        self.origin = 0 if all(x.keys.shape[2] == past for x in layers.values()) else past
        self.span = -(-(past - self.origin + wanted) // GRAPH_TOKENS) * GRAPH_TOKENS
        self.shape = self.origin, self.span, [(n, x.keys.shape[:2], x.keys.dtype) for n, x in layers.items()]
        self.layers: dict[int, GraphCacheLayer] = {}
        self.steps: Any = None
        self.in_step = False

    def take(self, cache: DynamicCache, mask: Tensor) -> None:
        """Move the cache in. `mask` is that of the tokens that it has seen."""
        self.cache, self.filled = cache, mask.shape[1] - self.origin
        if not self.layers:
            self.step = torch.zeros((), dtype=torch.long, device=mask.device)  # `filled`, as a graph reads it
            self.mask = mask.new_empty(len(mask), self.origin + self.span, dtype=torch.bool)
            self.layers = {n: GraphCacheLayer(self, layer) for n, layer in _attention(cache).items()}
        self.step.fill_(self.filled)
        self.mask.fill_(True)[:, : mask.shape[1]] = mask  # empty slots lie ahead, so the causal rule hides them
        torch._foreach_zero_([x for layer in self.layers.values() for x in (layer.keys, layer.values)])
        for index, layer in self.layers.items():
            cache.layers[index] = layer.take(cache.layers[index])

    def vacate(self) -> None:
        """Leave the cache as it would be without graphs."""
        cache = vars(self).pop("cache")
        for index, layer in self.layers.items():
            cache.layers[index] = layer.vacate()

    def move(self, tokens: int) -> None:
        """Count so many more slots as filled, outside a graph."""
        if tokens:
            self.filled += tokens
            self.step += tokens


def _attention(cache: DynamicCache) -> dict[int, DynamicLayer]:
    return {n: x for n, x in enumerate(cache.layers) if type(x) in ATTENTION_LAYERS and x.is_initialized}


class GraphCacheLayer(StaticLayer):
    """The keys and values that a dynamic layer `kept` from before the origin, followed by the slots."""

    paging: tuple[Any, Any] = None, None  # see `graph_batch.PagedLayer`

    def __init__(self, slots: Slots, layer: DynamicLayer) -> None:
        self.slots, self.step, self.is_sliding = weakref.proxy(slots), slots.step, layer.is_sliding
        self.kept = layer.keys.shape[2] - slots.filled
        super().__init__(self.kept + slots.span)
        self.keys, self.values = (
            x.new_empty(*x.shape[:2], self.max_cache_len, x.shape[3]) for x in (layer.keys, layer.values)
        )
        self.device, self.is_initialized = self.keys.device, True

    def take(self, layer: DynamicLayer) -> "GraphCacheLayer":
        """Hold what `layer` holds, in its place."""
        for ours, theirs in ((self.keys, layer.keys), (self.values, layer.values)):
            ours[:, :, : theirs.shape[2]] = theirs
        self.layer, layer.keys, layer.values = layer, None, None
        return self

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        slots = self.step + torch.arange(self.kept, self.kept + key_states.shape[2], device=self.step.device)
        return self.keys.index_copy_(2, slots, key_states), self.values.index_copy_(2, slots, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, self.slots.origin - self.kept

    def get_seq_length(self) -> Tensor | int:
        return self.slots.origin + (self.step if self.slots.in_step else self.slots.filled)

    def crop(self, tokens_to_remove: int) -> None:
        if self is next(iter(self.slots.layers.values())):  # for all of them
            self.slots.move(-abs(int(tokens_to_remove)))

    def vacate(self) -> DynamicLayer:
        """The dynamic layer, holding what it would have now."""
        layer, end = self.layer, self.kept + self.slots.filled
        held = slice(max(0, end - layer.sliding_window + 1) if self.is_sliding else 0, end)
        layer.keys, layer.values = (
            x[:, :, held] if self.slots.origin else x[:, :, held].clone() for x in (self.keys, self.values)
        )
        del self.layer
        if self.is_sliding:
            layer.cumulative_length, layer.record_past = self.get_seq_length(), False
        return layer
