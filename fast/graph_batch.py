"""Continuous batching's steps of one token a row, as replays of CUDA graphs. integrations/batching.py calls this.

All requests keep their keys and values in one pool of pages, which has a slot for each token. A step comes as rows with
padding on the left, and with the slot of every column. A graph fits one shape only, so the numbers of rows and of
columns are rounded up to powers of two.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import DummyLayer, StaticLayer

from ..integrations.batching import LayerPages, Span
from .graph_cache import GRAPH_TOKENS, GraphCacheLayer, Paging
from .graph_capture import Inputs, StepGraphs, can_capture
from .switch import fast_paths_on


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


class BatchGraphs:
    """The graphs of one model over one pool of pages. Each is captured when its shape first recurs."""

    def __init__(self, model: PreTrainedModel, pages: Sequence[LayerPages]) -> None:
        self.forward = partial(_forward, model, pages)
        pool = torch.cuda.graph_pool_handle() if model.device.type == "cuda" else None
        self.graphs: StepGraphs[Tensor] = StepGraphs(pool)

    @staticmethod
    def applies(model: PreTrainedModel) -> bool:
        """Whether this model's steps may be replayed."""
        return fast_paths_on() and can_capture(model)

    @staticmethod
    def padded(spans: list[Span]) -> tuple[list[Span], int]:
        """The rows of a graph for these requests, and its number of columns.

        `spans` has the longest request first. Spare rows repeat the shortest.
        """
        spare_rows = _next_power_of_two(len(spans)) - len(spans)
        columns = max(_next_power_of_two(spans[0].keys), GRAPH_TOKENS)
        return spans + [spans[-1]] * spare_rows, columns

    def __call__(self, **inputs: Tensor) -> Tensor:
        """The logits for `input_ids`, `position_ids`, `attention_mask` and `slots`. The next call overwrites them."""
        return self.graphs.run(self.forward, inputs)


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _forward(model: PreTrainedModel, pages: Sequence[LayerPages], inputs: Inputs) -> Tensor:
    model_inputs = dict(inputs)
    slots = model_inputs.pop("slots")
    paging = Paging(slots, first_columns=(~inputs["attention_mask"]).sum(1))
    filled = slots.new_full((), slots.shape[1] - 1)  # all columns but the new token's
    layers = [PagedLayer(layer_pages, paging, filled) if layer_pages else DummyLayer() for layer_pages in pages]
    return model(**model_inputs, cache=Cache(layers=layers), logits_to_keep=1).logits[:, -1]
