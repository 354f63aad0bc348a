"""A cache for steps of one token a row, whose keys and values lie anywhere in a pool of pages.

The pool has a slot for each token. A step comes as rows with padding on the left, and with the slot of every column. A
graph fits one shape only, so the numbers of rows and of columns are rounded up to powers of two.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DummyLayer, StaticLayer

from ..integrations.batching import LayerPages
from .graph_cache import GRAPH_TOKENS, GraphCacheLayer, Paging


class PagedLayer(GraphCacheLayer):
    """A cache layer whose rows lie anywhere in the pool. The last column is the new token's.

    Our attention kernel reads the pages where they lie. Any other attention calls `update`, which gathers them.
    """

    paging: Paging

    def __init__(self, pages: LayerPages, paging: Paging, filled_on_device: Tensor) -> None:
        rows, columns = paging.slots.shape
        StaticLayer.__init__(self, columns)
        self.key_pages, self.value_pages = pages
        # Every row sees the whole pool, as [rows, heads, slots, head size].
        self.keys = self.key_pages.transpose(0, 1).expand(rows, -1, -1, -1)
        self.values = self.value_pages.transpose(0, 1).expand(rows, -1, -1, -1)
        self.paging = paging
        self.filled_on_device = filled_on_device
        self.num_earlier = 0
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys = self._store_and_gather(self.key_pages, key_states)
        values = self._store_and_gather(self.value_pages, value_states)
        return keys, values

    def _store_and_gather(self, pages: Tensor, new_states: Tensor) -> Tensor:
        slots = self.paging.slots
        pages.index_copy_(0, slots[:, -1], new_states[:, :, 0].to(pages))
        return pages[slots].transpose(1, 2).to(new_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, 0

    def get_seq_length(self) -> int:
        return self.max_cache_len - 1


def paged_cache(pages: Sequence[LayerPages], slots: Tensor, mask: Tensor, rows_read_each_other: bool = False) -> Cache:
    """The cache for one step. `slots` and `mask` are [rows, columns]."""
    paging = Paging(slots, (~mask).sum(1), rows_read_each_other)
    filled = slots.new_full((), slots.shape[1] - 1)  # all columns but the new token's
    layers = [PagedLayer(layer_pages, paging, filled) if layer_pages else DummyLayer() for layer_pages in pages]
    return Cache(layers=layers)


def graph_columns(keys: int) -> int:
    """How many columns the graph has for rows of up to so many keys."""
    return max(next_power_of_two(keys), GRAPH_TOKENS)


def next_power_of_two(number: int) -> int:
    """The smallest that is no less than `number`."""
    return 1 << (number - 1).bit_length()
