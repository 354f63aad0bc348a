"""Continuous batching's steps of one token a row, as replays of CUDA graphs. integrations/batching.py calls this.

All requests keep their keys and values in one pool of pages, which the graphs read as graph_pages.py describes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DummyLayer

from ..integrations.batching import LayerPages, Span
from .graph_capture import Inputs, StepGraphs, can_capture, text_votes_of
from .graph_pages import graph_columns, next_power_of_two, paged_cache
from .switch import fast_paths_on


class BatchGraphs:
    """The graphs of one model over one pool of pages. Each is captured when its shape first recurs.

    Args:
        last_layer: The last layer of the model's cache, if that holds no keys. A fusion keeps its own state in it.
    """

    def __init__(self, model: PreTrainedModel, pages: Sequence[LayerPages], last_layer: DummyLayer) -> None:
        self.model = model
        self.pages = pages
        self.last_layer = last_layer
        self.graphs: StepGraphs[Any] = StepGraphs.with_one_pool(model.device)
        self.text_votes = text_votes_of(model)

    @staticmethod
    def applies(model: PreTrainedModel) -> bool:
        """Whether this model's steps may be replayed."""
        return fast_paths_on() and can_capture(model)

    @staticmethod
    def padded(spans: list[Span]) -> tuple[list[Span], int]:
        """The rows of a graph for these requests, and its number of columns.

        `spans` has the longest request first. Spare rows repeat the shortest.
        """
        spare_rows = next_power_of_two(len(spans)) - len(spans)
        return spans + [spans[-1]] * spare_rows, graph_columns(spans[0].keys)

    def __call__(self, requests: int, **inputs: Tensor) -> Tensor:
        """The logits of the first rows, for `input_ids`, `position_ids`, `attention_mask` and `slots`."""
        if self.text_votes is not None:
            unpadded = {name: tensor[:requests] for name, tensor in inputs.items()}
            records = self.text_votes.only_records(self.pages)
            cache = paged_cache(records, unpadded["slots"], unpadded["attention_mask"])
            cache.layers[-1] = self.last_layer
            if self.text_votes.applies(cache):
                replay_host = partial(self.graphs.run, partial(_forward, self.text_votes.run_host, self.pages), inputs)
                return self.text_votes.step(replay_host, unpadded, cache).logits[:, -1]
        logits = self.graphs.run(partial(_forward, partial(_logits, self.model), self.pages), inputs)
        return logits[:requests, -1].clone()  # the next replay overwrites them


def _forward(run: Callable[..., Any], pages: Sequence[LayerPages], inputs: Inputs) -> Any:
    model_inputs = dict(inputs)
    cache = paged_cache(pages, model_inputs.pop("slots"), inputs["attention_mask"])
    return run(**model_inputs, cache=cache, logits_to_keep=1)


def _logits(model: PreTrainedModel, **inputs: Any) -> Tensor:
    return model(**inputs).logits
