"""Runs a model on many token sequences that share their beginnings, computing each shared token once.

A donor that reads the host's text in its own tokens needs this. Each new host token may change the donor's last few
tokens, so the sequences that it must read form a tree. A node is one token, and stands for the path that leads to it.

The tree is also the donor's cache. A node is found by its tokens, never by its row or its position in a batch, so
nothing here has to follow when `generate` reorders beams or takes drafts back.
"""

import copy
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from .base_families import is_own_config
from .oblivion_block import run_stack

ROOT = -1  # the empty path
NODES_PER_CALL = 2048  # so that the mask of a long prompt stays small
SHORT_ROW_NODES = 1024
GPU_CALL_FACTOR = 8  # a GPU takes so many times as many nodes in a call, if all of its rows are short
FEW_NODES = 3  # new in a row, on average
MAX_PADDING_FACTOR = 2
MAX_STEP_NODES = 16  # rows with no more new nodes than this are decoding, and always share a call
REMEMBERED_CALLS = 64  # a node that none of the last calls needed may be dropped
MIN_NODES_TO_PRUNE = 8192
REMEMBERED_PATHS = 1024
SPARE_NODES = 512  # a store has room for twice its nodes and so many more, since graphs must follow it when it grows
SNAPSHOT_EVERY = 8  # tokens
SPARE_SNAPSHOTS = 8
# Their selective scan starts from the cached state only when it is given a single token.
SINGLE_STEP_FAMILIES = ("jamba", "mamba", "falcon_mamba", "zamba")


class TokenTree:
    """Nodes are numbered as they are added, so a parent always comes before its children."""

    def __init__(self) -> None:
        self.parents: list[int] = []
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.children: dict[tuple[int, int], int] = {}  # by parent and token
        # Both spare a step of decoding the walk along a whole row.
        self._stems: OrderedDict[tuple[int, ...], int] = OrderedDict()
        self._paths: OrderedDict[int, np.ndarray] = OrderedDict()

    def __len__(self) -> int:
        return len(self.parents)

    def extend(self, node: int, tokens: Iterable[int]) -> int:
        """The node that `tokens` lead to from `node`. Any that are missing are added."""
        for token in tokens:
            child = self.children.get((node, token))
            if child is None:
                child = len(self)
                self.children[node, token] = child
                self.parents.append(node)
                self.tokens.append(token)
                self.positions.append(0 if node == ROOT else self.positions[node] + 1)
            node = child
        return node

    def find_stem(self, tokens: tuple[int, ...]) -> int:
        """`extend` from the root, for tokens that are likely to come again."""
        node = self._stems.get(tokens)
        if node is None:
            node = self.extend(ROOT, tokens)
            _remember(self._stems, tokens, node)
        return node

    def path(self, node: int) -> np.ndarray:
        """The nodes that lead to `node`, and then itself. It is quick if that of a near ancestor was asked for."""
        backwards = []
        ancestor = node
        while ancestor != ROOT and ancestor not in self._paths:
            backwards.append(ancestor)
            ancestor = self.parents[ancestor]
        path = np.array(backwards[::-1], dtype=np.int32)
        if ancestor != ROOT:
            path = np.concatenate([self._paths[ancestor], path])
        _remember(self._paths, node, path)
        return path

    def with_ancestors(self, nodes: Iterable[int]) -> list[int]:
        """`nodes` and all that lead to them, in order."""
        found = {ROOT}
        for node in nodes:
            while node not in found:
                found.add(node)
                node = self.parents[node]
        return sorted(found - {ROOT})

    def visibility(self, nodes: list[int], first_query: int) -> np.ndarray:
        """[queries, nodes]: whether each node is on the path of each from index `first_query` on."""
        column_of = {node: column for column, node in enumerate(nodes)}
        visible = np.zeros((len(nodes) - first_query, len(nodes)), dtype=bool)
        for row, node in enumerate(nodes[first_query:]):
            parent = self.parents[node]
            if column_of.get(parent, -1) >= first_query:
                visible[row] = visible[column_of[parent] - first_query]
            else:
                visible[row, [column_of[ancestor] for ancestor in self.with_ancestors([parent])]] = True
            visible[row, first_query + row] = True
        return visible


def _remember(recent: OrderedDict, key: object, value: object) -> None:
    recent[key] = value
    if len(recent) > REMEMBERED_PATHS:
        recent.popitem(last=False)


def as_indices(values: Any, device: torch.device) -> Tensor:
    """Whole numbers as a tensor on `device`. The copy does not wait for the work that is queued there."""
    return torch.from_numpy(np.asarray(values, dtype=np.int64)).to(device, non_blocking=True)


class NodeStore:
    """One tensor for each node, in a buffer that doubles as it fills."""

    def __init__(self) -> None:
        self.buffer: Tensor | None = None

    def write(self, nodes: Tensor, values: Tensor, tree_size: int) -> None:
        """Store `values`, [len(nodes), ...], and make room for `tree_size` nodes."""
        if self.buffer is None:
            self.buffer = values.new_zeros(0, *values.shape[1:])
        self.reserve(tree_size)[nodes.to(values.device, non_blocking=True)] = values

    def reserve(self, tree_size: int) -> Tensor:
        """The buffer, ready to be written to, with room for `tree_size` nodes."""
        assert self.buffer is not None
        if len(self.buffer) < tree_size:
            larger = self.buffer.new_zeros(2 * tree_size + SPARE_NODES, *self.buffer.shape[1:])
            larger[: len(self.buffer)] = self.buffer
            self.buffer = larger
        if self.buffer.is_inference() and not torch.is_inference_mode_enabled():
            self.buffer = self.buffer.clone()  # PyTorch lets such a tensor change only in that mode
        return self.buffer

    def read(self, nodes: Tensor) -> Tensor:
        """[*nodes.shape, ...]."""
        assert self.buffer is not None
        indices = nodes.flatten().to(self.buffer.device, non_blocking=True)
        return self.buffer.index_select(0, indices).unflatten(0, nodes.shape)

    def keep(self, nodes: Tensor) -> None:
        """Keep only these nodes, renumbered from 0."""
        if self.buffer is not None:
            self.reserve(0)[: len(nodes)] = self.read(nodes)


class TreeCache:
    """A tree, with what the model has computed for its first `computed` nodes.

    Attributes:
        states: The model's final hidden states.
        keys, values: Those of each layer, if the model takes a mask for a tree.
        snapshots: Otherwise, the model's own cache after some nodes, the most recently used last.
    """

    def __init__(self) -> None:
        self.tree = TokenTree()
        self.computed = 0
        self.states = NodeStore()
        self.keys: dict[int, NodeStore] = {}
        self.values: dict[int, NodeStore] = {}
        self.snapshots: OrderedDict[int, Cache] = OrderedDict()
        self.recent_calls: deque[list[int]] = deque(maxlen=REMEMBERED_CALLS)
        self.size_to_prune_at = MIN_NODES_TO_PRUNE

    def prune(self) -> None:
        """Once the tree has doubled, drop the nodes that no recent call needed. This renumbers the others."""
        if len(self.tree) < self.size_to_prune_at:
            return
        old_tree = self.tree
        kept = old_tree.with_ancestors(node for call in self.recent_calls for node in call)
        self.tree = TokenTree()
        renumbered = {ROOT: ROOT}
        for node in kept:
            renumbered[node] = self.tree.extend(renumbered[old_tree.parents[node]], [old_tree.tokens[node]])
        for store in (self.states, *self.keys.values(), *self.values.values()):
            store.keep(torch.tensor(kept, dtype=torch.long))
        self.snapshots = OrderedDict(
            (renumbered[node], snapshot) for node, snapshot in self.snapshots.items() if node in renumbered
        )
        calls = ([renumbered[node] for node in call] for call in self.recent_calls)
        self.recent_calls = deque(calls, maxlen=REMEMBERED_CALLS)
        self.computed = len(kept)
        self.size_to_prune_at = max(MIN_NODES_TO_PRUNE, 2 * len(kept))


# Gives the final hidden states of a tree's few newest nodes, and stores their keys. fast/graph_text.py has one.
StepRunner = Callable[[PreTrainedModel, TreeCache, range], Tensor]


def final_states(block: PreTrainedModel, tree: TokenTree, rows: list[list[int]]) -> Tensor:
    """The final hidden states at the nodes of all `rows`, one after another, computed from nothing.

    A row is a list of nodes that have most of their paths in common. Gradients flow.
    """
    if not takes_tree_mask(block):
        return final_states_by_path(block, tree, [node for row in rows for node in row])
    full_rows = [tree.with_ancestors(row) for row in rows]
    states = _run_rows(block, tree, full_rows, [len(row) for row in full_rows], cache=None)
    picked = []
    for row, full_row, row_states in zip(rows, full_rows, states, strict=True):
        picked.append(row_states[np.searchsorted(full_row, row)])
    return torch.cat(picked)


def final_states_by_path(block: PreTrainedModel, tree: TokenTree, nodes: list[int]) -> Tensor:
    """The plain twin of all else here: each path that ends the tree is read as an ordinary sequence."""
    states: dict[int, Tensor] = {}
    missing = set(nodes)
    for node in sorted(nodes, reverse=True):
        if node in missing:
            path = tree.with_ancestors([node])
            places = [place for place, ancestor in enumerate(path) if ancestor in missing]
            for place, state in zip(places, _run_path(block, tree, path, cache=None)[places].unbind(), strict=True):
                states[path[place]] = state
            missing.difference_update(path)
    return torch.stack([states[node] for node in nodes])


@torch.no_grad()
def cached_final_states(
    block: PreTrainedModel, cache: TreeCache, rows: list[list[int]], run_step: StepRunner | None = None
) -> Tensor:
    """As `final_states`, computing only the nodes that `cache.tree` has gained."""
    new_nodes = range(cache.computed, len(cache.tree))
    is_step = bool(cache.keys) and 0 < len(new_nodes) <= max(MAX_STEP_NODES, FEW_NODES * len(rows))
    if run_step is not None and is_step:
        states = run_step(block, cache, new_nodes)
        cache.states.write(torch.arange(new_nodes.start, new_nodes.stop), states, len(cache.tree))
        cache.computed = len(cache.tree)
    elif takes_tree_mask(block):
        _compute_with_mask(block, cache, rows)
    else:
        _compute_from_snapshots(block, cache, max_snapshots=2 * len(rows) + SPARE_SNAPSHOTS)
    nodes = [node for row in rows for node in row]
    cache.recent_calls.append(nodes)
    return cache.states.read(torch.tensor(nodes))


def takes_tree_mask(block: PreTrainedModel) -> bool:
    """Whether the model is made of full and sliding attention alone, and follows a 4D mask that it is given."""
    config = block.config
    if is_own_config(config) or not block._supports_attention_backend or getattr(config, "alibi", False):
        return False
    if "flash" in config._attn_implementation or "flex" in config._attn_implementation:
        return False
    if not set(getattr(config, "layer_types", None) or []) <= {"full_attention", "sliding_attention"}:
        return False
    cache_layers = DynamicCache(config=config).layers
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer) for layer in cache_layers)


class _Work(NamedTuple):
    """One row of a call to the model."""

    nodes: list[int]  # all that it can see, with the new ones last
    new_count: int


def _compute_with_mask(block: PreTrainedModel, cache: TreeCache, rows: list[list[int]]) -> None:
    tree = cache.tree
    if cache.computed == len(tree):
        return
    rows = [tree.with_ancestors(row) for row in rows]
    # After a call that failed, the tree may have nodes that are on none of these rows.
    strays = set(range(cache.computed, len(tree))).difference(*rows)
    if strays:
        rows.append(tree.with_ancestors(strays))

    nodes_per_call = NODES_PER_CALL
    if _input_device(block).type == "cuda" and max(map(len, rows)) <= SHORT_ROW_NODES:
        nodes_per_call *= GPU_CALL_FACTOR
    while cache.computed < len(tree):
        end = min(cache.computed + nodes_per_call, len(tree))
        for batch in _batches_of_like_size(_share_out(tree, rows, cache.computed, end)):
            new_nodes = [node for work in batch for node in work.nodes[-work.new_count :]]
            if len(batch) > 1 and len(new_nodes) <= FEW_NODES * len(batch):
                # In decoding each node gets a row. Then no query is padding, and attention need not repeat its keys.
                batch = [_Work(tree.with_ancestors([node]), 1) for node in new_nodes]
            states = _run_rows(block, tree, [work.nodes for work in batch], [work.new_count for work in batch], cache)
            cache.states.write(torch.tensor(new_nodes), torch.cat(states), len(tree))
        cache.computed = end


def _share_out(tree: TokenTree, rows: list[list[int]], first_new: int, end: int) -> list[_Work]:
    """Give each node from `first_new` to `end` to one of the rows that hold it. Rows with the most of them come first.

    A row may need the keys of an earlier one. It finds them even in the same call, since every layer stores all new
    keys before it reads any.
    """
    new_by_row = [row[bisect_left(row, first_new) : bisect_left(row, end)] for row in rows]
    shares = []
    taken: set[int] = set()
    for candidates in sorted(new_by_row, key=len, reverse=True):
        new = [node for node in candidates if node not in taken]
        if new:
            taken.update(new)
            earlier = sorted(set(tree.with_ancestors(new)).difference(new))
            shares.append(_Work(earlier + new, len(new)))
    return shares


def _batches_of_like_size(shares: list[_Work]) -> list[list[_Work]]:
    """Split rows, in their order, so that those that are decoding are not padded to the length of a new prompt."""
    batches: list[list[_Work]] = []
    for work in shares:
        if batches and _pads_little([*batches[-1], work]):
            batches[-1].append(work)
        else:
            batches.append([work])
    return batches


def _pads_little(batch: list[_Work]) -> bool:
    counts = [work.new_count for work in batch]
    return max(counts) <= max(MAX_STEP_NODES, MAX_PADDING_FACTOR * min(counts))


def _run_rows(
    block: PreTrainedModel, tree: TokenTree, rows: list[list[int]], new_counts: list[int], cache: TreeCache | None
) -> list[Tensor]:
    """Run the last `new_counts` nodes of each row, which also lists every node that those can see.

    Queries and keys are both padded on the right with the row's first, which the mask hides from all real queries.
    """
    queries = _pad([row[-count:] for row, count in zip(rows, new_counts, strict=True)])
    keys = _pad(rows)
    visible = np.zeros((len(rows), queries.shape[1], keys.shape[1]), dtype=bool)
    for index, (row, count) in enumerate(zip(rows, new_counts, strict=True)):
        visible[index, :count, : len(row)] = tree.visibility(row, first_query=len(row) - count)
        visible[index, count:] = visible[index, 0]

    def lookup(table: list[int], nodes: Tensor) -> Tensor:
        return torch.tensor([[table[node] for node in row] for row in nodes.tolist()])

    embeddings = block.get_input_embeddings()(lookup(tree.tokens, queries).to(_input_device(block)))
    query_positions = lookup(tree.positions, queries).to(embeddings.device)
    key_positions = lookup(tree.positions, keys).to(embeddings.device)
    mask = _attention_masks(block.config, torch.from_numpy(visible), query_positions, key_positions, embeddings)
    view = None
    if cache is not None:
        is_new = torch.arange(queries.shape[1]) < torch.tensor(new_counts)[:, None]
        step = _TreeStep(cache, queries, is_new, keys)
        view = Cache(layers=[_TreeLayer(step, index) for index in range(block.config.num_hidden_layers)])
    states = run_stack(block, embeddings, cache=view, attention_mask=mask, position_ids=query_positions)
    return [row_states[:count] for row_states, count in zip(states, new_counts, strict=True)]


def _pad(rows: Sequence[Sequence[int]]) -> Tensor:
    padded = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=ROOT)
    return padded.where(padded != ROOT, padded[:, :1])


def _attention_masks(
    config: PreTrainedConfig, visible: Tensor, query_positions: Tensor, key_positions: Tensor, like: Tensor
) -> Tensor | dict[str, Tensor]:
    """The additive 4D mask, or one for each type of layer if the model mixes full and sliding attention."""

    def additive(allowed: Tensor) -> Tensor:
        return like.new_zeros(allowed.shape).masked_fill_(~allowed, torch.finfo(like.dtype).min)[:, None]

    visible = visible.to(like.device)
    layer_types = getattr(config, "layer_types", None)
    window = getattr(config, "sliding_window", None)
    if window is None or (layer_types and "sliding_attention" not in layer_types):
        return additive(visible)
    sliding = additive(visible & (query_positions[:, :, None] - key_positions[:, None, :] < window))
    if not layer_types or "full_attention" not in layer_types:
        return sliding
    return {"full_attention": additive(visible), "sliding_attention": sliding}


class _TreeStep:
    """What every layer of one call shares: which of its [rows, queries] are new nodes, and each row's key nodes."""

    def __init__(self, cache: TreeCache, queries: Tensor, is_new: Tensor, keys: Tensor) -> None:
        self.cache = cache
        self.new_index = is_new.nonzero(as_tuple=True)
        self.new_nodes = queries[self.new_index]
        self.keys = keys
        self.past = keys.shape[1] - queries.shape[1]

    def to(self, device: torch.device) -> "_TreeStep":
        """Move the indices, which happens once for all the layers on a device."""
        self.new_index = tuple(index.to(device) for index in self.new_index)
        self.new_nodes = self.new_nodes.to(device)
        self.keys = self.keys.to(device)
        return self


class _TreeLayer(DynamicLayer):
    """A cache layer for one call. It stores the new nodes' keys and values, and hands back those of each row."""

    def __init__(self, step: _TreeStep, index: int) -> None:
        super().__init__()
        self.step = step
        self.index = index

    def get_seq_length(self) -> int:
        return self.step.past

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        cache = self.step.cache
        key_store = cache.keys.setdefault(self.index, NodeStore())
        value_store = cache.values.setdefault(self.index, NodeStore())
        return self._store_and_read(key_store, keys), self._store_and_read(value_store, values)

    def _store_and_read(self, store: NodeStore, new: Tensor) -> Tensor:
        step = self.step.to(new.device)
        store.write(step.new_nodes, new.transpose(1, 2)[step.new_index], len(step.cache.tree))
        return store.read(step.keys).transpose(1, 2)


def _compute_from_snapshots(block: PreTrainedModel, cache: TreeCache, max_snapshots: int) -> None:
    """For a model that cannot take a tree, such as a recurrent one: read each new path from a copy of its own cache.

    A snapshot is kept a little way back from the end of the path, where later paths are unlikely to branch off sooner.
    """
    tree = cache.tree
    new_nodes = range(cache.computed, len(tree))
    for leaf in sorted(set(new_nodes).difference(tree.parents[node] for node in new_nodes)):
        path = tree.with_ancestors([leaf])
        start = max((index + 1 for index, node in enumerate(path) if node in cache.snapshots), default=0)
        if start:
            cache.snapshots.move_to_end(path[start - 1])
            model_cache = copy.deepcopy(cache.snapshots[path[start - 1]])
        else:
            model_cache = DynamicCache(config=block.config)

        safe = (len(path) // SNAPSHOT_EVERY - 1) * SNAPSHOT_EVERY
        if safe > start:
            settled = path[start:safe]
            cache.states.write(torch.tensor(settled), _run_path(block, tree, settled, model_cache), len(tree))
            cache.snapshots[settled[-1]] = copy.deepcopy(model_cache)
            start = safe
        cache.states.write(torch.tensor(path[start:]), _run_path(block, tree, path[start:], model_cache), len(tree))
        while len(cache.snapshots) > max_snapshots:
            cache.snapshots.popitem(last=False)
    cache.computed = len(tree)


def _run_path(block: PreTrainedModel, tree: TokenTree, nodes: list[int], cache: Cache | None) -> Tensor:
    """[nodes, width], for nodes that each follow the one before. `cache` holds all that comes before them."""
    continues_scan = block.config.model_type in SINGLE_STEP_FAMILIES and tree.positions[nodes[0]] > 0
    if continues_scan and len(nodes) > 1:
        return torch.cat([_run_path(block, tree, [node], cache) for node in nodes])
    ids = torch.tensor([[tree.tokens[node] for node in nodes]], device=_input_device(block))
    embeddings = block.get_input_embeddings()(ids)
    positions = torch.tensor([[tree.positions[node] for node in nodes]], device=embeddings.device)
    return run_stack(block, embeddings, cache=cache, position_ids=positions)[0]


def _input_device(block: PreTrainedModel) -> torch.device:
    device = block.get_input_embeddings().weight.device
    return torch.device("cpu") if device.type == "meta" else device  # an offloaded module moves its inputs itself
