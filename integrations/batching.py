"""Continuous batching, as in `generate_batch`, for models that Transformers' own manager cannot run.

That manager schedules requests and hands out pages of cache. It packs the new tokens of all requests into one sequence,
wants one shape of keys for all layers, and knows few kinds of mask. Our models have several stacks with different
shapes and masks. So the manager is shown a stand-in with a single layer, whose pages hold every real layer's keys side
by side. The stand-in unpacks each step into ordinary rows with padding on the left, and runs the real model on those.

A slot is the place of one token in the pages.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import Cache, ContinuousBatchingConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DummyLayer, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation.continuous_batching import ContinuousBatchingManager, PagedAttentionCache
from transformers.generation.continuous_batching.utils import WorkloadHints, get_device_and_memory_breakdown
from transformers.modeling_outputs import CausalLMOutput

from ..base_parts import find
from .rope import rope_stage, rope_switches

# Rows are split into several calls once their padding costs more than a call does, which is about this many new tokens.
CALL_COST_ON_GPU = 4096
CALL_COST_ON_CPU = 32
KEYS_PER_TOKEN = 256  # reading this many cached keys costs about as much as computing one new token
MAX_TABLE_PAGES = 512  # for a longer request, the manager lists each slot instead of each page
ALIGNMENT = 16  # a slot's width is a multiple of this, as kernels prefer
DEFAULT_MEMORY_SHARE = 0.5  # of the free memory
TOKEN_DIGITS = (1, 2**8, 2**16)  # a token's id is stored as three bytes, since bfloat16 holds no larger number exactly

# One layer's columns of the pages: its keys and its values, each [slots, heads, size]. Empty if it stores none.
LayerPages = list[Tensor]


class Span(NamedTuple):
    """Where one request lies in a packed step. Its keys are those of its cached tokens, then those of its new ones."""

    token_start: int  # in the step's new tokens
    token_end: int
    key_start: int  # in the step's list of slots
    key_end: int

    @property
    def new_tokens(self) -> int:
        return self.token_end - self.token_start

    @property
    def keys(self) -> int:
        return self.key_end - self.key_start


class DecodeGraphs(Protocol):
    """Replays steps of one new token a row as CUDA graphs. fast/graph_batch.py has the implementation."""

    def padded(self, spans: list[Span]) -> tuple[list[Span], int]:
        """The rows, padded to a number for which there is a graph, and how many keys each row is to have."""

    def __call__(self, requests: int, **inputs: Tensor) -> Tensor:
        """The logits of the first rows, which are those that are not padding."""


class _Rows:
    """Some of a step's requests, laid out as rows with padding on the left.

    Attributes:
        past: How many columns come before those of the new tokens.
        mask: [rows, keys], False at padding.
        slots: [rows, keys], the slot of each key.
        token_index: [rows, new tokens], the place of each new token in the packed step.
    """

    def __init__(self, spans: list[Span], step_slots: Tensor, min_keys: int = 0) -> None:
        device = step_slots.device
        bounds = torch.tensor(spans).to(device, non_blocking=True)
        token_start, token_end, key_start, key_end = bounds.T[..., None]  # each [rows, 1]
        new_tokens = max(span.new_tokens for span in spans)
        keys = max(min_keys, *(span.keys for span in spans))

        from_end = torch.arange(-keys, 0, device=device)
        key_index = key_end + from_end
        self.past = keys - new_tokens
        self.mask = key_index >= key_start
        # Padding repeats the row's own first token or key, so that not even a NaN can pass between requests.
        self.slots = step_slots[key_index.maximum(key_start)]
        self.token_index = (token_end + from_end[-new_tokens:]).maximum(token_start)

    @cached_property
    def real_tokens(self) -> tuple[Tensor, ...]:
        """The row and column, among the new tokens, of each that is not padding."""
        return self.mask[:, self.past :].nonzero(as_tuple=True)

    @cached_property
    def real_slots(self) -> Tensor:
        """The slots of those tokens."""
        return self.slots[:, self.past :][self.real_tokens]


@dataclass
class _Group:
    """Requests that run in one call, the longest first. `padding_cost` is in units of new tokens."""

    spans: list[Span] = field(default_factory=list)
    padding_cost: float = 0.0


@dataclass
class _Step:
    """A step's new tokens and their positions, packed into one sequence, and the slots of all of its keys."""

    spans: list[Span]
    ids: Tensor
    positions: Tensor
    slots: Tensor


def _reread_at_switches(step: _Step, switches: list[int], token_pages: Tensor) -> None:
    """Make each request that passes a switch of rotary frequencies in this step read all of its tokens again.

    For that, each slot holds its token's id in `token_pages`, [slots, digits], which is copied whenever its keys are.
    """
    digits = torch.tensor(TOKEN_DIGITS, device=token_pages.device)
    for index, span in enumerate(step.spans):
        slots = step.slots[span.key_start : span.key_end]
        past = span.keys - span.new_tokens
        new_ids = step.ids[span.token_start : span.token_end]
        token_pages[slots[past:]] = (new_ids[:, None] // digits % 256).to(token_pages)
        if past and rope_stage(switches, past) != rope_stage(switches, span.keys):
            all_ids = (token_pages[slots].long() * digits).sum(1)
            step.spans[index] = span._replace(token_start=len(step.ids), token_end=len(step.ids) + span.keys)
            step.positions = torch.cat([step.positions[: len(step.ids)], torch.arange(span.keys).to(step.positions)])
            step.ids = torch.cat([step.ids, all_ids.to(step.ids)])


def _group_spans(spans: list[Span], call_cost: int, switches: Sequence[int] = ()) -> list[list[Span]]:
    """Divide a step's requests among calls of the model, so that no call's padding costs more than `call_cost`."""
    # Requests with nothing cached can all share a call. Those with a past can only if they have the same number of new
    # tokens, or padding would fall between a row's past and its new tokens. No call spans a switch of rotary
    # frequencies.
    compatible: dict[tuple[int | None, int], list[_Group]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.keys, reverse=True):
        has_past = span.keys > span.new_tokens
        groups = compatible[span.new_tokens if has_past else None, rope_stage(switches, span.keys)]
        if groups:
            group = groups[-1]
            padding = group.spans[0].keys - span.keys
            group.padding_cost += padding / KEYS_PER_TOKEN if has_past else padding
        if not groups or groups[-1].padding_cost > call_cost:
            groups.append(_Group())
        groups[-1].spans.append(span)
    return [group.spans for groups in compatible.values() for group in groups]


class _PagedLayer(DynamicLayer):
    """A cache layer for one call, over one real layer's columns of the pages.

    It hands back every key, also to a layer with a sliding window, whose mask then does the windowing.
    """

    def __init__(self, rows: _Rows, pages: LayerPages) -> None:
        super().__init__()
        self.rows = rows
        self.pages = pages
        self.length = rows.past

    def get_seq_length(self) -> int:
        return self.length

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.length += keys.shape[2]
        key_pages, value_pages = self.pages
        return self._store_and_read(key_pages, keys), self._store_and_read(value_pages, values)

    def _store_and_read(self, pages: Tensor, new: Tensor) -> Tensor:
        """Write `new`, [rows, heads, new tokens, size], to its slots, and return it with the rows' past before it."""
        rows = self.rows
        pages.index_copy_(0, rows.real_slots, new.transpose(1, 2)[rows.real_tokens].to(pages))
        if not rows.past:
            return new
        gathered = pages.index_select(0, rows.slots.flatten())
        return gathered.unflatten(0, rows.slots.shape).transpose(1, 2).to(new)


class _LayerShapes(NamedTuple):
    """The [heads, size] of one token's keys and of its values, in one real layer."""

    key: torch.Size
    value: torch.Size


def _probe_cache(model: PreTrainedModel) -> Cache:
    """The model's cache after one token, which shows what each of its layers stores."""
    cache = DynamicCache(config=model.config)
    if hasattr(model, "complete_cache"):  # a fusion, whose closed seams need no pages
        model.complete_cache(cache, is_private=True)
    model.eval()(torch.zeros(1, 1, dtype=torch.long, device=model.device), cache=cache)

    stateful_layers = [layer for layer in cache.layers if not isinstance(layer, DummyLayer)]
    unsupported = {type(layer) for layer in stateful_layers} - {DynamicLayer, DynamicSlidingWindowLayer}
    if unsupported:
        names = ", ".join(sorted(layer_class.__name__ for layer_class in unsupported))
        raise ValueError(
            f"Continuous batching keeps only keys and values, and this model has recurrent or other state ({names}). "
            "Use `generate`."
        )
    return cache


def _shapes_of(layer: DynamicLayer | DummyLayer) -> _LayerShapes | None:
    if layer.keys is None:
        return None
    return _LayerShapes(layer.keys[0, :, 0].shape, layer.values[0, :, 0].shape)


def _split_pages(key_pool: Tensor, value_pool: Tensor, shapes: Sequence[_LayerShapes | None]) -> list[LayerPages]:
    """Cut the manager's one wide layer, [slots, width] for keys and for values, into a view for each real layer."""
    layers: list[LayerPages] = []
    key_start = 0
    value_start = 0
    for shape in shapes:
        if shape is None:
            layers.append([])
            continue
        keys = key_pool.narrow(1, key_start, shape.key.numel()).unflatten(1, shape.key)
        values = value_pool.narrow(1, value_start, shape.value.numel()).unflatten(1, shape.value)
        layers.append([keys, values])
        key_start += shape.key.numel()
        value_start += shape.value.numel()
    return layers


class _PageViews(NamedTuple):
    """Each real layer's pages, and any graphs that read them. They hold while the pool is at `address`."""

    address: int
    layers: list[LayerPages]
    graphs: DecodeGraphs | None
    token_pages: Tensor  # the last columns of the keys. Only a model with switches of rotary frequencies uses them


class _StepRunner:
    """Runs the manager's packed steps on the real model."""

    def __init__(self, model: PreTrainedModel, page_size: int, use_graphs: bool) -> None:
        self.model = model
        self.page_size = page_size
        probed_layers = _probe_cache(model).layers
        self.shapes = [_shapes_of(layer) for layer in probed_layers]
        # A layer without keys may hold other state, as a fusion's last does, and so goes on from step to step.
        self.keyless_layers = [layer if isinstance(layer, DummyLayer) else DummyLayer() for layer in probed_layers]
        graph_class = find("BatchGraphs") if use_graphs else None
        self.graph_class = graph_class if graph_class is not None and graph_class.applies(model) else None
        self.rope_switches = rope_switches(model)
        # Weakly, so that the pages of a stopped manager are freed.
        self.views: WeakKeyDictionary[PagedAttentionCache, _PageViews] = WeakKeyDictionary()

    @property
    def slot_width(self) -> int:
        """How many numbers one token's keys, or its values, take in all layers together."""
        stored = [shape for shape in self.shapes if shape is not None]
        width = max(sum(shape.key.numel() for shape in stored), sum(shape.value.numel() for shape in stored))
        return width + len(TOKEN_DIGITS) if self.rope_switches else width

    def run(self, input_ids: Tensor, position_ids: Tensor, cache: PagedAttentionCache, step: dict[str, Any]) -> Tensor:
        """The logits that the manager asks for, [1, requests, vocabulary]. `step` holds its description of the step."""
        spans, slots = self._read_step(step)
        wanted_tokens = step["logits_to_keep"].tolist()
        views = self._views_of(cache)

        last_tokens = {span.key_end: span.token_end - 1 for span in spans}  # `key_end` tells the requests apart
        packed = _Step(spans, input_ids[0], position_ids[0], slots)
        if self.rope_switches:
            _reread_at_switches(packed, self.rope_switches, views.token_pages)

        logits = []
        row_of_token: dict[int, int] = {}  # for each request's last token, its row in the concatenated logits
        call_cost = CALL_COST_ON_CPU if slots.is_cpu else CALL_COST_ON_GPU
        for group in _group_spans(packed.spans, call_cost, self.rope_switches):
            logits.append(self._run_group(group, slots, packed.ids, packed.positions, views))
            for span in group:
                row_of_token[last_tokens[span.key_end]] = len(row_of_token)
        # The manager pads its list for requests that are still reading their prompts, and ignores what it gets there.
        rows = torch.tensor([row_of_token.get(token, 0) for token in wanted_tokens])
        return torch.cat(logits)[None, rows.to(logits[0].device, non_blocking=True)]

    def _read_step(self, step: dict[str, Any]) -> tuple[list[Span], Tensor]:
        """Each request's span, and the list of slots into which the spans point."""
        token_bounds = pairwise(step["cu_seq_lens_q"].tolist())
        key_bounds = pairwise(step["cu_seq_lens_k"]["full_attention"].tolist())
        spans = [Span(*tokens, *keys) for tokens, keys in zip(token_bounds, key_bounds, strict=False)]
        spans = [span for span in spans if span.new_tokens > 0]  # the manager pads its bounds with empty requests

        if step["block_table"] is None:
            # It lists the slots to read, unless no request has a past. Those to write are then all there are.
            read_slots = step["read_index"][0]
            return spans, read_slots if len(read_slots) else step["write_index"][0]

        # Each request has one new token, and a row of the table, which names its pages.
        pages_per_request = math.ceil(max(span.keys for span in spans) / self.page_size)
        pages = step["block_table"][0, :, :pages_per_request, None].long()
        slots = pages * self.page_size + torch.arange(self.page_size, device=pages.device)
        slots_per_request = pages.shape[1] * self.page_size
        table_spans = []
        for span in spans:
            key_start = span.token_start * slots_per_request
            table_spans.append(Span(span.token_start, span.token_end, key_start, key_start + span.keys))
        return table_spans, slots.flatten()

    def _views_of(self, cache: PagedAttentionCache) -> _PageViews:
        """The views are made again if the manager has moved its pages, as it may when it pauses."""
        key_pool, value_pool = cache.layer_to_allocator[0].get_cache_for_block_table(0)
        views = self.views.get(cache)
        if views is None or views.address != key_pool.data_ptr():
            layers = _split_pages(key_pool.flatten(0, 2), value_pool.flatten(0, 2), self.shapes)
            graphs = None if self.graph_class is None else self.graph_class(self.model, layers, self.keyless_layers[-1])
            token_pages = key_pool.flatten(0, 2)[:, -len(TOKEN_DIGITS) :]
            views = _PageViews(key_pool.data_ptr(), layers, graphs, token_pages)
            self.views[cache] = views
        return views

    def _run_group(self, spans: list[Span], slots: Tensor, ids: Tensor, positions: Tensor, views: _PageViews) -> Tensor:
        """The logits at the last token of each of these requests, [rows, vocabulary]."""
        if views.graphs is not None and all(span.new_tokens == 1 for span in spans):
            padded_spans, keys = views.graphs.padded(spans)
            rows = _Rows(padded_spans, slots, keys)
            return views.graphs(
                len(spans),
                input_ids=ids[rows.token_index].long(),
                position_ids=positions[rows.token_index].long(),
                attention_mask=rows.mask,
                slots=rows.slots,
            )

        rows = _Rows(spans, slots)
        layers = zip(views.layers, self.keyless_layers, strict=True)
        output = self.model(
            input_ids=ids[rows.token_index].long(),
            position_ids=positions[rows.token_index].long(),
            attention_mask=rows.mask.long(),
            cache=Cache(layers=[_PagedLayer(rows, pages) if pages else keyless for pages, keyless in layers]),
            logits_to_keep=1,
        )
        return output.logits[:, -1]


class _OneLayerModel:
    """What the manager takes for the model: one layer with one wide head. All other attributes are the real model's."""

    OWN_ATTRIBUTES = ("runner", "config")

    def __init__(self, runner: _StepRunner) -> None:
        self.runner = runner
        self.config = PreTrainedConfig(
            num_hidden_layers=1,
            num_attention_heads=1,
            head_dim=math.ceil(runner.slot_width / ALIGNMENT) * ALIGNMENT,
            hidden_size=runner.slot_width,
            vocab_size=runner.model.config.get_text_config().vocab_size,
            eos_token_id=None,
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self.runner.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.OWN_ATTRIBUTES:
            super().__setattr__(name, value)
        else:  # a persistent manager stores itself on the model, where the next call looks for it
            setattr(self.runner.model, name, value)

    def eval(self) -> "_OneLayerModel":
        return self

    def __call__(self, input_ids: Tensor, position_ids: Tensor, cache: Any, **step: Any) -> CausalLMOutput:
        if isinstance(cache, PagedAttentionCache):
            return CausalLMOutput(logits=self.runner.run(input_ids, position_ids, cache, step))
        # Before it allocates pages, the manager calls the model with a probe that records the shape of the keys.
        keys = torch.empty(1, 1, input_ids.shape[1], self.config.head_dim, dtype=self.dtype)
        stored_keys, _ = cache.update(keys, keys, 0, step)
        return CausalLMOutput(logits=stored_keys)


class _Manager(ContinuousBatchingManager):
    def switch_to_cb_friendly_attn(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the real model sees ordinary rows, and keeps its attention backends."""


def _count_pages(model: _OneLayerModel, options: ContinuousBatchingConfig, hints: WorkloadHints | None) -> int:
    """As many pages as the hinted work needs, within a share of the free memory."""
    _, total, reserved, allocated = get_device_and_memory_breakdown()
    budget = (total - max(reserved, allocated)) * (options.max_memory_percent or DEFAULT_MEMORY_SHARE)
    page_bytes = 2 * model.config.head_dim * model.dtype.itemsize * options.page_size  # keys and values
    pages = max(1, int(budget) // page_bytes)
    if hints and hints.num_requests and hints.max_generated_length:
        pages_per_request = (hints.max_prompt_length + hints.max_generated_length) // options.page_size + 2
        pages = min(pages, hints.num_requests * pages_per_request)
    return pages


@torch.no_grad()
def batching_manager(
    model: PreTrainedModel,
    generation_config: GenerationConfig | None,
    options: ContinuousBatchingConfig | None,
    hints: WorkloadHints | None,
) -> ContinuousBatchingManager:
    """A manager for `model`, not yet started. The arguments are those of `init_continuous_batching`."""
    if model.device.type == "meta":
        raise ValueError("Continuous batching cannot take an offloaded model. Use `generate`.")
    options = copy.deepcopy(options or ContinuousBatchingConfig())
    _, graphs_for_decoding = options.cuda_graph_booleans
    use_graphs = options.use_cuda_graph is None or graphs_for_decoding
    stand_in = _OneLayerModel(_StepRunner(model, options.page_size, use_graphs))
    if options.num_blocks is None and getattr(options, "num_sectors", None) is None:
        options.num_blocks = _count_pages(stand_in, options, hints)
    options.use_cuda_graph = False  # the manager's graphs are of packed steps, and ours are of rows
    if stand_in.runner.rope_switches:  # the keys of a prefix depend on the length of the request that it begins
        options.allow_block_sharing = False

    # Told of a block table at the start, the manager would insist on flash-attn. So it learns of ours afterwards.
    table_pages = MAX_TABLE_PAGES if options.max_blocks_per_request is None else options.max_blocks_per_request
    options.max_blocks_per_request = 0
    manager = _Manager(stand_in, generation_config or model.generation_config, options, hints)
    resolved = manager.continuous_batching_config
    resolved.max_blocks_per_request = table_pages
    if resolved.varlen_compile_config or resolved.decode_compile_config:
        raise ValueError("This model's steps change shape, so continuous batching cannot compile them.")
    return manager
