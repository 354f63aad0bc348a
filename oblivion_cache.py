"""One cache for a fusion's host model and for the donor layers (the block) of each of its seams.

Callers make, keep and crop ordinary Transformers caches, and `generate` reorders them, so all of a fusion's state lives
in the list of layers of such a cache:

    the host's layers | the first seam's | the next seam's | ... | the token ids | where media was | a `FusionLayer`

The two records before the last layer are there only if a seam needs them. A donor that reads the text in its own tokens
has a sequence of another length, so it has no layers in the list. Its cache is a child of the `FusionLayer`.

`FusionCache` knows that layout. It gives each stack a view that holds the same layer objects at the stack's own layer
numbers.
"""

from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, StaticCache
from transformers.cache_utils import CacheLayerMixin, DummyLayer, DynamicLayer, StaticLayer

from .base_private import CacheLayer, release_prompt
from .configuration_oblivion import OblivionConfig, SeamConfig
from .oblivion_tree import TreeCache


class FusionLayer(DummyLayer):
    """The last layer of a fusion's cache, for state that belongs to no layer of a model.

    Attributes:
        is_private: Whether the cache is thrown away when the `generate` call that made it returns.
        parked: By seam name, the empty layers of the seams that are not running.
        trees: By seam name, the caches of the donors that read text. They look tokens up by content, so they stay
            right when the rest of the cache is cropped or reordered.
    """

    def __init__(self, is_private: bool = False) -> None:
        super().__init__()
        self.is_private = is_private
        self.parked: dict[str, list[CacheLayer]] = {}
        self.trees: dict[str, TreeCache] = {}

    def reset(self) -> None:
        self.trees.clear()


class FusionCache:
    """A Transformers cache, seen as a fusion's. It holds no state itself, so each call can make its own.

    Args:
        cache: A cache that this fusion has used, or an unused one, which is given the missing layers in place.
        config: The fusion's config.
        static_length: How many tokens the new layers of a static cache hold. By default, as many as the host's.
    """

    def __init__(self, cache: Cache, config: OblivionConfig, static_length: int | None = None) -> None:
        self.cache = cache
        self.config = config

        self.block_slices: dict[str, slice] = {}
        end = config.num_hidden_layers
        for seam in config.seams:
            layer_count = 0 if seam.reads_text else len(seam.layers)
            self.block_slices[seam.name] = slice(end, end + layer_count)
            end += layer_count
        self.first_record = end
        self.record_count = sum([config.reads_text, config.tracks_media])
        depth = end + self.record_count + 1

        if len(cache.layers) != depth:
            self._add_missing_layers(depth, static_length)
        elif type(cache.layers[-1]) is DummyLayer:
            # Continuous batching builds a cache for each step, with a blank for every layer that holds no keys.
            cache.layers[-1] = FusionLayer(is_private=True)

    @property
    def state(self) -> FusionLayer:
        """The state that belongs to no layer of a model."""
        return self.cache.layers[-1]

    @property
    def id_layer(self) -> CacheLayerMixin | None:
        """The layer whose keys record the host's earlier tokens, if any donor reads text."""
        return self.cache.layers[self.first_record] if self.config.reads_text else None

    @property
    def media_layer(self) -> CacheLayerMixin | None:
        """The layer whose keys record which earlier tokens were media, if any seam needs to know."""
        return self.cache.layers[-2] if self.config.tracks_media else None

    def host_view(self, new_tokens: int) -> Cache:
        """The cache for the host's stack, in a call on `new_tokens` tokens."""
        layers = self.cache.layers[: self.config.num_hidden_layers]
        return self._view(layers, self.config.get_text_config(), new_tokens)

    def block_view(self, seam: SeamConfig, new_tokens: int) -> Cache:
        """The cache for a donor's stack, with the block's layers at the donor's own layer numbers."""
        layers = self.cache.layers[self.block_slices[seam.name]]
        # A stack sizes its masks from the first layer of each type, which may lie outside the block. So the places
        # outside hold a layer that has seen as many tokens.
        attention_layers = [layer for layer in layers if _is_attention(layer)]
        filler = attention_layers[0] if attention_layers else DynamicLayer()
        before = [filler] * seam.first_layer
        after = [filler] * (seam.donor_config.num_hidden_layers - 1 - seam.last_layer)
        return self._view(before + layers + after, seam.donor_config, new_tokens)

    def tree(self, seam: SeamConfig) -> TreeCache:
        """The cache of a donor that reads text."""
        return self.state.trees.setdefault(seam.name, TreeCache())

    def park_idle_seams(self, idle: set[str]) -> None:
        """Swap blanks in for the layers of the `idle` seams, since some kinds of layer cannot be cropped while empty.

        A seam that was parked gets its layers back if it is no longer idle, which works only while the cache is empty.
        """
        layers = self.cache.layers
        parked = self.state.parked
        for name, block in self.block_slices.items():
            if name in idle and name not in parked:
                parked[name] = layers[block]
                layers[block] = [DummyLayer() for _ in parked[name]]
            elif name in parked and name not in idle:
                if self.cache.get_seq_length() > 0:
                    raise ValueError(f"This cache was filled with the gate of {name!r} at 0, so it cannot open now.")
                layers[block] = parked.pop(name)

    def _add_missing_layers(self, depth: int, static_length: int | None) -> None:
        cache = self.cache
        if len(cache.layers) not in (0, self.config.num_hidden_layers) or cache.get_seq_length() > 0:
            raise ValueError(f"This cache was made for another model: it has {len(cache.layers)} layers, not {depth}.")
        if static_length is None and isinstance(cache, StaticCache):
            static_length = _static_length(cache)

        layers = list(cache.layers) or _new_layers(self.config.get_text_config(), static_length=None)
        for seam in self.config.seams:
            if not seam.reads_text:
                donor_layers = _new_layers(seam.donor_config, static_length)
                layers += donor_layers[seam.layers.start : seam.layers.stop]
        for _ in range(self.record_count):
            layers.append(DynamicLayer() if static_length is None else StaticLayer(static_length))
        layers.append(FusionLayer())
        cache.layers = layers

    def _view(self, layers: list[CacheLayer], config: PreTrainedConfig, new_tokens: int) -> Cache:
        view = _StackView(layers=layers)
        if config.model_type == "jamba" and self.cache.get_seq_length() > 0:
            # Jamba's scan starts from the cached state only at the tokens whose states it is asked to keep.
            view.recurrent_states_to_keep = new_tokens
        # An offloaded layer prefetches the next one. A lone layer would prefetch itself, and be read too early.
        if self.cache.offloading and self._count_offloaded(layers) > 1:
            view.offloading = True
            view.only_non_sliding = self.cache.only_non_sliding
            view.prefetch_stream = self.cache.prefetch_stream
        return view

    def _count_offloaded(self, layers: list[CacheLayer]) -> int:
        offloaded = {layer for layer in layers if _is_attention(layer)}
        if self.cache.only_non_sliding:
            offloaded = {layer for layer in offloaded if not layer.is_sliding}
        return len(offloaded)


class _StackView(Cache):
    """Some of the layers of a fusion's cache, as one stack sees them."""

    recurrent_states_to_keep = 0  # at the least

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return max(self.recurrent_states_to_keep, super().get_recurrent_states_to_keep(layer_idx))

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys_and_values = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        release_prompt(self.layers[layer_idx], key_states.shape[2])
        return keys_and_values


def _is_attention(layer: CacheLayer) -> bool:
    return isinstance(layer, CacheLayerMixin) and not isinstance(layer, DummyLayer)


def _new_layers(config: PreTrainedConfig, static_length: int | None) -> list[CacheLayer]:
    if static_length is None:
        return DynamicCache(config=config).layers
    return StaticCache(config, static_length).layers


def _static_length(cache: StaticCache) -> int:
    """How many tokens a static cache was made for."""
    for layer in cache.layers:
        if _is_attention(layer) and layer.is_croppable:  # a sliding layer is croppable only if it holds every token
            return layer.max_cache_len
    raise ValueError(
        "This StaticCache has only sliding or recurrent layers, so it does not tell how many tokens the blocks must "
        "hold. Pass cache_implementation='static' to generate instead."
    )
