"""Continuous batching's steps of one token a row, as replays of CUDA graphs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import DummyLayer, StaticLayer

from .graph_cache import GRAPH_TOKENS, GraphCacheLayer
from .graphs import Steps, suits_graphs
from .switch import fast_paths_on


class PagedLayer(GraphCacheLayer):
    """Rows whose keys lie anywhere in `pages`, of [slots, heads, size]. The last column is the new token's.

    `paging` is each column's slot, [rows, columns], and each row's first real column. The kernel reads the pages where
    they lie, and `update` is its plain twin.
    """

    def __init__(self, pages: list[Tensor], paging: tuple[Tensor, Tensor], step: Tensor) -> None:
        StaticLayer.__init__(self, paging[0].shape[1])
        self.keys, self.values = (x.transpose(0, 1).expand(len(paging[0]), -1, -1, -1) for x in pages)
        self.pages, self.paging, self.step, self.kept, self.is_initialized = pages, paging, step, 0, True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        slots, pairs = self.paging[0], zip(self.pages, (key_states, value_states), strict=True)
        return tuple(x.index_copy_(0, slots[:, -1], y[:, :, 0].to(x))[slots].transpose(1, 2).to(y) for x, y in pairs)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, 0

    def get_seq_length(self) -> int:
        return self.max_cache_len - 1


class BatchGraphs:
    """One graph for each power of two of rows and of keys, captured on demand. `columns` are the pages."""

    def __init__(self, model: PreTrainedModel, columns: list[list[Tensor]]) -> None:
        self.run, self.steps = partial(_run, model, columns), Steps()
        self.steps.pool = torch.cuda.graph_pool_handle() if model.device.type == "cuda" else None

    @staticmethod
    def applies(model: PreTrainedModel) -> bool:
        """As in `generate`."""
        return fast_paths_on() and suits_graphs(model)

    @staticmethod
    def padded(spans: list[Any]) -> tuple[list[Any], int]:
        """The rows, with the shortest repeated, and how many keys each is to have. The longest comes first."""
        rows, keys = (1 << (n - 1).bit_length() for n in (len(spans), spans[0][3] - spans[0][2]))
        return spans + spans[-1:] * (rows - len(spans)), max(keys, GRAPH_TOKENS)

    def __call__(self, **inputs: Tensor) -> Tensor:
        """The rows' logits, which the next call overwrites."""
        return self.steps(self.run, inputs)


def _run(model: PreTrainedModel, columns: list[list[Tensor]], inputs: dict[str, Tensor]) -> Tensor:
    slots = (inputs := dict(inputs)).pop("slots")
    paging, step = (slots, (~inputs["attention_mask"]).sum(1)), slots.new_full((), slots.shape[1] - 1)
    (cache := Cache(layers=[PagedLayer(x, paging, step) if x else DummyLayer() for x in columns])).is_private = True
    return model(**inputs, cache=cache, logits_to_keep=1).logits[:, -1]
