"""Continuous batching: Transformers schedules the requests and hands out pages, and the model runs as it always does.

Transformers wants one shape of keys for all layers, and knows few kinds of mask. So it is shown a single layer, whose
pages hold every real layer's keys side by side, and each packed step runs as rows with padding on the left.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import Cache, ContinuousBatchingConfig, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DummyLayer, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation.continuous_batching import ContinuousBatchingManager, PagedAttentionCache
from transformers.generation.continuous_batching.utils import get_device_and_memory_breakdown
from transformers.modeling_outputs import CausalLMOutput

from .base_config import require
from .base_parts import find

Span = tuple[int, int, int, int]
SPARE, SPARE_ON_CPU = 4096, 32  # about as many tokens cost what one more call of the model does
KEYS_A_TOKEN = 256  # and about as many keys what a token does
TABLE_PAGES = 512  # a longer request has its slots listed one by one


class _Rows:
    """Some of a step's requests as rows. `spans` gives where each one's new tokens and all its keys start and end."""

    def __init__(self, spans: list[Span], slots: Tensor, keys: int = 0) -> None:
        first, last, first_key, last_key = torch.tensor(spans).to(slots.device, non_blocking=True).T[..., None]
        tokens, keys = max(x[1] - x[0] for x in spans), max(keys, *(x[3] - x[2] for x in spans))
        back = torch.arange(-keys, 0, device=slots.device)
        self.past, self.mask = keys - tokens, last_key + back >= first_key
        # Padding repeats a row's own first token, so that not even a NaN passes between requests.
        self.new, self.slots = (last + back[-tokens:]).maximum(first), slots[(last_key + back).maximum(first_key)]

    @cached_property
    def written(self) -> tuple[tuple[Tensor, ...], Tensor]:
        """The real ones among the new tokens, and their slots."""
        real = self.mask[:, self.past :].nonzero(as_tuple=True)
        return real, self.slots[:, self.past :][real]


def _groups(spans: list[Span], spare: int) -> Iterator[list[Span]]:
    """Rows run together, the longest first, while their padding costs less than `spare` new tokens.

    Rows with a past need as many new tokens, or padding would fall between the two.
    """
    kinds: dict[int, list[list[Span]]] = defaultdict(lambda: [[]])
    padding: dict[int, float] = defaultdict(float)
    for span in sorted(spans, key=lambda x: x[2] - x[3]):
        tokens, keys = span[1] - span[0], span[3] - span[2]
        group = kinds[kind := tokens * (keys > tokens)][-1]
        padding[kind] += (group[0][3] - group[0][2] - keys) / (KEYS_A_TOKEN if kind else 1) if group else 0
        if padding[kind] > spare:
            padding[kind] = 0
            kinds[kind].append(group := [])
        group.append(span)
    return (group for groups in kinds.values() for group in groups)


class _PagedLayer(DynamicLayer):
    """One layer's columns of the pages, as keys and values of [slots, heads, size]. A window's mask does its work."""

    def __init__(self, rows: _Rows, pages: list[Tensor]) -> None:
        super().__init__()
        self.rows, self.pages, self.seen = rows, pages, rows.past

    def get_seq_length(self) -> int:
        return self.seen

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        rows, held, self.seen = self.rows, [], self.seen + keys.shape[2]
        for pages, new in zip(self.pages, (keys, values), strict=True):
            pages.index_copy_(0, rows.written[1], new.transpose(1, 2)[rows.written[0]].to(pages))
            if rows.past:
                new = pages.index_select(0, rows.slots.flatten()).unflatten(0, rows.slots.shape).transpose(1, 2).to(new)
            held.append(new)
        return tuple(held)


class _PagedModel:
    """What the manager takes for the model."""

    def __init__(self, model: PreTrainedModel, page_size: int, replays: bool) -> None:
        require(model.device.type != "meta", "Continuous batching cannot take an offloaded model. Use `generate`.")
        (cache := DynamicCache(config=model.config)).is_private = True
        model.eval()(torch.zeros(1, 1, dtype=torch.long, device=model.device), cache=cache)
        others = {type(x) for x in cache.layers} - {DynamicLayer, DynamicSlidingWindowLayer, DummyLayer}
        problem = "Continuous batching keeps only keys and values, and this model has recurrent or other state"
        require(not others, f"{problem} ({', '.join(sorted(x.__name__ for x in others))}). Use `generate`.")
        held = [(x.keys, x.values) if getattr(x, "keys", None) is not None else () for x in cache.layers]
        shapes = [[x[0, :, 0].shape for x in pair] for pair in held]
        width = max(sum(pair[side].numel() for pair in shapes if pair) for side in (0, 1))
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": -(-width // 16) * 16}  # for alignment
        sizes |= {"hidden_size": width, "vocab_size": model.config.get_text_config().vocab_size}
        vars(self).update(model=model, shapes=shapes, config=PreTrainedConfig(**sizes, eos_token_id=None))
        graphs = find("BatchGraphs") if replays else None
        vars(self).update(page_size=page_size, graph_class=graphs if graphs and graphs.applies(model) else None)
        vars(self).update(views=WeakKeyDictionary())  # by cache, so that they do not keep its memory

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.model, name, value)  # where a persistent manager is looked for

    def eval(self) -> "_PagedModel":
        return self

    def _views(self, cache: PagedAttentionCache) -> tuple[list[list[Tensor]], Any]:
        """Each layer's columns of the pages, and the graphs that read them. A pause may have moved the pages."""
        pool = cache.layer_to_allocator[0].get_cache_for_block_table(0)
        if cache in self.views and self.views[cache][0] == pool[0].data_ptr():
            return self.views[cache][1]
        sides, columns = [x.flatten(0, 2) for x in pool], []
        for pair in self.shapes:
            columns.append([x[:, : y.numel()].unflatten(1, y) for x, y in zip(sides, pair, strict=False)])
            sides = [x[:, y.numel() :] for x, y in zip(sides, pair, strict=False)] or sides
        self.views[cache] = pool[0].data_ptr(), (columns, self.graph_class and self.graph_class(self.model, columns))
        return self.views[cache][1]

    def __call__(self, input_ids: Tensor, position_ids: Tensor, cache: Any, **step: Any) -> CausalLMOutput:
        if not isinstance(cache, PagedAttentionCache):  # it only wants to see the shape of the keys
            keys = torch.empty(1, 1, input_ids.shape[1], self.config.head_dim, dtype=self.dtype)
            return CausalLMOutput(logits=cache.update(keys, keys, 0, step)[0])
        ends, key_ends = step["cu_seq_lens_q"].tolist(), step["cu_seq_lens_k"]["full_attention"].tolist()
        spans = [x for x in zip(ends, ends[1:], key_ends, key_ends[1:], strict=False) if x[1] > x[0]]
        slots = step["read_index" if len(step["read_index"][0]) else "write_index"][0]
        if step["block_table"] is not None:  # it names each request's pages in place of their slots
            pages = step["block_table"][0, :, : -(-max(d - c for _, _, c, d in spans) // self.page_size), None]
            slots = (pages.long() * self.page_size + torch.arange(self.page_size, device=pages.device)).flatten()
            spans = [(a, b, start := a * pages.shape[1] * self.page_size, start + d - c) for a, b, c, d in spans]
        logits, kept, views = [], step["logits_to_keep"].tolist(), self._views(cache)
        rows: dict[int, int] = {}
        for group in _groups(spans, SPARE_ON_CPU if slots.is_cpu else SPARE):
            logits.append(self._run(group, slots, input_ids[0], position_ids[0], views))
            rows |= {span[1] - 1: len(rows) + n for n, span in enumerate(group)}
        # The indices are padded, for requests that are still reading their prompts.
        wanted = torch.tensor([rows.get(n, 0) for n in kept]).to(logits[0].device, non_blocking=True)
        return CausalLMOutput(logits=torch.cat(logits)[None, wanted])

    def _run(self, spans: list[Span], slots: Tensor, ids: Tensor, positions: Tensor, views: tuple) -> Tensor:
        columns, graphs = views
        replays = graphs is not None and all(x[1] - x[0] == 1 for x in spans)
        padded, keys = graphs.padded(spans) if replays else (spans, 0)
        rows = _Rows(padded, slots, keys)
        inputs = {"input_ids": ids[rows.new].long(), "position_ids": positions[rows.new].long()}
        if replays:
            return graphs(**inputs, attention_mask=rows.mask, slots=rows.slots)[: len(spans)].clone()
        (view := Cache(layers=[_PagedLayer(rows, x) if x else DummyLayer() for x in columns])).is_private = True
        return self.model(**inputs, attention_mask=rows.mask.long(), cache=view, logits_to_keep=1).logits[:, -1]


class _Manager(ContinuousBatchingManager):
    def switch_to_cb_friendly_attn(self, *args: Any, **kwargs: Any) -> None:
        """The model keeps its attention backends."""


@torch.no_grad()
def batching_manager(model: PreTrainedModel, generation_config: Any, options: Any, hints: Any) -> Any:
    """Unless told otherwise, the cache has room for the hinted work, in at most half of the free memory."""
    options = copy.deepcopy(options or ContinuousBatchingConfig())
    paged = _PagedModel(model, options.page_size, options.use_cuda_graph is None or options.cuda_graph_booleans[1])
    if options.num_blocks is None and getattr(options, "num_sectors", None) is None:
        _, total, *used = get_device_and_memory_breakdown()
        page = 2 * paged.config.head_dim * model.dtype.itemsize * options.page_size
        options.num_blocks = max(1, int((total - max(used)) * (options.max_memory_percent or 0.5)) // page)
        if hints and hints.num_requests and hints.max_generated_length:
            each = (hints.max_prompt_length + hints.max_generated_length) // options.page_size + 2
            options.num_blocks = min(options.num_blocks, hints.num_requests * each)
    table, options.max_blocks_per_request = options.max_blocks_per_request, 0  # it would ask for flash-attn
    options.use_cuda_graph = False  # ours are of rows, and not of packed steps
    manager = _Manager(paged, generation_config or model.generation_config, options, hints)
    settled = manager.continuous_batching_config
    settled.max_blocks_per_request = TABLE_PAGES if table is None else table
    compiled = settled.varlen_compile_config or settled.decode_compile_config
    require(not compiled, "This model's steps change shape, so continuous batching cannot compile them.")
    return manager
