"""Decoding in CUDA graphs for a fusion with donors that read text. graphs.py and graph_batch.py call this.

Such a donor's tokens are worked out in Python at each step, so no one graph can hold the step. It has four parts:

1. The host's tokens so far are fetched from the GPU.
2. A graph runs the host and all other seams. Meanwhile Python tokenises the text for each donor.
3. A graph for each donor runs the new nodes of its tree. Each node is a row, whose pages are the nodes on its path.
4. The votes are mixed, eagerly.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from ..base_attention import text_positions
from ..integrations.batching import LayerPages
from ..modeling_oblivion import OblivionForCausalLM
from ..oblivion_block import run_stack
from ..oblivion_cache import FusionCache
from ..oblivion_call import add_text_donors
from ..oblivion_text import host_documents
from ..oblivion_tree import TreeCache
from ..oblivion_vote import VoteInputs, mix_votes
from .graph_cache import GraphCacheLayer
from .graph_capture import Inputs, StepGraphs
from .graph_pages import graph_columns, next_power_of_two, paged_cache

FEW_ROWS = 8  # from 2 nodes to so many share one graph. A single node has faster kernels


class HostStep(NamedTuple):
    """What the host's graph gives."""

    output_class: type[ModelOutput]
    logits: Tensor  # the host's own
    vote_inputs: VoteInputs  # without the donors that read text


class TextVotes:
    """Takes a fusion through steps of one token a row."""

    def __init__(self, model: OblivionForCausalLM) -> None:
        self.model = model
        self.tree_graphs = {seam.name: TreeGraphs() for seam in model.config.seams if seam.reads_text}

    def applies(self, cache: Cache) -> bool:
        """Whether a donor reads the text in this cache. If their gates are closed, the step is an ordinary one."""
        return isinstance(FusionCache(cache, self.model.config).id_layer, GraphCacheLayer)

    def only_records(self, pages: Sequence[LayerPages]) -> list[LayerPages]:
        """The pages without those of the host's layers, which `step` does not read. That spares Python their set-up."""
        host_layers = self.model.config.num_hidden_layers
        return [[] if index < host_layers else layer_pages for index, layer_pages in enumerate(pages)]

    def run_host(self, **inputs: Any) -> HostStep:
        """The part of the step that the caller captures."""
        body = self.model.base_model(**inputs, runs_text_donors=False)
        return HostStep(type(body.host_output), body.host_output.logits, body.vote_inputs)

    def step(self, replay_host: Callable[[], HostStep], inputs: Inputs, cache: Cache) -> HostStep:
        """The step with all votes mixed into its logits. The host's graph may have more rows than `inputs`."""
        fusion_cache = FusionCache(cache, self.model.config)
        ids = inputs["input_ids"]
        positions = text_positions(inputs["position_ids"])
        if positions is None:  # they only tell where a packed document starts, and none does in a step
            positions = torch.ones_like(ids)
        documents = host_documents(ids, positions, inputs["attention_mask"], slice(None), fusion_cache.id_layer)

        host = replay_host()
        vote_inputs = host.vote_inputs.map(lambda tensor: tensor[: len(ids)])
        vote_inputs = add_text_donors(vote_inputs, self.model.seams, documents, fusion_cache, self.tree_graphs)
        return host._replace(logits=mix_votes(self.model.votes, host.logits[: len(ids)], vote_inputs))


class TreeGraphs:
    """The graphs of one donor over the stores of one tree. They are made again when those have grown."""

    def __init__(self) -> None:
        self.addresses: list[int] = []
        self.graphs: StepGraphs[Tensor] = StepGraphs()

    def __call__(self, block: PreTrainedModel, cache: TreeCache, nodes: range) -> Tensor:
        """The final hidden states of `nodes`, whose keys and values are stored too."""
        tree = cache.tree
        pages = [_layer_pages(cache, index) for index in range(block.config.num_hidden_layers)]
        addresses = [tensor.data_ptr() for layer_pages in pages for tensor in layer_pages]
        if addresses != self.addresses:
            self.addresses = addresses
            self.graphs = StepGraphs.with_one_pool(block.device)

        row_count = 1 if len(nodes) == 1 else max(FEW_ROWS, next_power_of_two(len(nodes)))
        paths = [tree.path(node) for node in nodes]
        paths += [min(paths, key=len)] * (row_count - len(paths))
        slots = np.empty((row_count, graph_columns(max(map(len, paths)))), dtype=np.int32)
        for row, path in zip(slots, paths, strict=True):
            row[: -len(path)] = path[0]
            row[-len(path) :] = path
        inputs = {
            "input_ids": torch.tensor([[tree.tokens[path[-1]]] for path in paths]),
            "position_ids": torch.tensor([[len(path) - 1] for path in paths]),
            "slots": torch.from_numpy(slots),
        }
        inputs = {name: tensor.to(block.device, non_blocking=True) for name, tensor in inputs.items()}
        return self.graphs.run(partial(_run_nodes, block, pages), inputs)[: len(nodes)]


def _layer_pages(cache: TreeCache, index: int) -> LayerPages:
    """One layer's stores, with room for all of the tree."""
    if index not in cache.keys:
        return []
    nodes = len(cache.tree)
    return [cache.keys[index].reserve(nodes), cache.values[index].reserve(nodes)]


def _run_nodes(block: PreTrainedModel, pages: list[LayerPages], inputs: Inputs) -> Tensor:
    slots = inputs["slots"].long()
    positions = inputs["position_ids"]
    mask = torch.arange(1 - slots.shape[1], 1, device=slots.device) >= -positions
    cache = paged_cache(pages, slots, mask, rows_read_each_other=True)
    embeddings = block.get_input_embeddings()(inputs["input_ids"])
    return run_stack(block, embeddings, cache=cache, attention_mask=mask, position_ids=positions)[:, 0]
