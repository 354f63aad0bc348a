"""One cache for a host and its blocks.

The cache is a stock one: the host's layers, then each block's in the order of the seams, and last any that notes
media. `generate` crops and reorders it whole. Each stack gets a view that holds the same layer objects at the stack's
own layer numbers.
"""

from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, StaticCache
from transformers.cache_utils import CacheLayerMixin, DummyLayer, DynamicLayer, StaticLayer

from .base_private import release_prompt
from .configuration_oblivion import OblivionConfig


def _is_attention(layer: object) -> bool:
    return isinstance(layer, CacheLayerMixin) and not isinstance(layer, DummyLayer)


def _static_length(cache: StaticCache) -> int:
    for layer in filter(_is_attention, cache.layers):
        if layer.is_croppable:  # a sliding layer is croppable only if it holds every token
            return layer.max_cache_len
    raise ValueError(
        "This StaticCache has only sliding or recurrent layers, so it does not tell how many tokens the blocks must "
        "hold. Pass cache_implementation='static' to generate instead."
    )


def _layers(config: PreTrainedConfig, static_length: int | None = None) -> list:
    return (DynamicCache(config=config) if static_length is None else StaticCache(config, static_length)).layers


def add_blocks(cache: Cache, config: OblivionConfig, static_length: int | None = None) -> Cache:
    """Give an unused cache that was built for the host the layers of the blocks too, in place."""
    host_depth = config.num_hidden_layers
    depth = host_depth + sum(len(seam.layers) for seam in config.seams) + config.tracks_media
    if len(cache.layers) == depth:
        return cache
    if len(cache.layers) not in (0, host_depth) or cache.get_seq_length() > 0:
        raise ValueError(f"This cache was made for another model: it has {len(cache.layers)} layers, not {depth}.")
    if static_length is None and isinstance(cache, StaticCache):
        static_length = _static_length(cache)
    layers = cache.layers or _layers(config.get_text_config())
    for seam in config.seams:
        layers = layers + _layers(seam.donor_config, static_length)[seam.layers.start : seam.layers.stop]
    record = DynamicLayer() if static_length is None else StaticLayer(static_length)
    cache.layers = layers + [record] * config.tracks_media
    return cache


def set_aside(cache: Cache, config: OblivionConfig, idle: set[str]) -> None:
    """Take out the layers of seams that do not run, since some kinds cannot be cropped while they are empty."""
    aside, start = getattr(cache, "idle_seams", {}), config.num_hidden_layers
    for seam in config.seams:
        own = slice(start, start := start + len(seam.layers))
        if seam.name in idle and seam.name not in aside:
            aside[seam.name], cache.layers[own] = cache.layers[own], [DummyLayer() for _ in seam.layers]
        elif seam.name in aside and seam.name not in idle:
            if cache.get_seq_length() > 0:
                raise ValueError(f"This cache was filled with the gate of {seam.name!r} at 0, so it cannot open now.")
            cache.layers[own] = aside.pop(seam.name)
    cache.idle_seams = aside


class _View(Cache):
    stepwise = 0

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return max(self.stepwise, super().get_recurrent_states_to_keep(layer_idx))

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        held = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        release_prompt(self.layers[layer_idx], key_states.shape[2])
        return held


def _view(cache: Cache, layers: list, config: PreTrainedConfig, tokens: int) -> Cache:
    view = _View(layers=layers)
    # Jamba's scan forgets the cache's state, except at the tokens whose states it is asked to keep.
    view.stepwise = tokens if config.model_type == "jamba" and cache.get_seq_length() > 0 else 0
    # Each layer fetches the next. One that is alone would fetch itself, and be read before it arrives.
    if (
        cache.offloading
        and len({x for x in filter(_is_attention, layers) if not (cache.only_non_sliding and x.is_sliding)}) > 1
    ):
        view.offloading = True
        view.only_non_sliding, view.prefetch_stream = cache.only_non_sliding, cache.prefetch_stream
    return view


def split_cache(cache: Cache, config: OblivionConfig, tokens: int) -> tuple[Cache, dict[str, Cache]]:
    """The host's view of `cache`, and each seam's by name, for a call on so many tokens."""
    start = config.num_hidden_layers
    host, blocks = _view(cache, cache.layers[:start], config.get_text_config(), tokens), {}
    for seam in config.seams:
        own = cache.layers[start : start + len(seam.layers)]
        start += len(own)
        # A stack sizes its masks from the first layer of each kind, which may lie outside the block.
        attention = [layer for layer in own if _is_attention(layer)]
        filler = attention[:1] or [DynamicLayer()]
        after = seam.donor_config.num_hidden_layers - 1 - seam.last_layer
        blocks[seam.name] = _view(cache, filler * seam.first_layer + own + filler * after, seam.donor_config, tokens)
    return host, blocks
