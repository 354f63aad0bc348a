"""Continuous batching: Transformers schedules the requests and hands out pages, and the model runs as it always does.

Transformers wants one shape of keys for all layers, and knows few kinds of mask. So it is shown a single layer, whose
pages hold every real layer's keys side by side, and each packed step runs as rows with padding on the left.
"""

import copy
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, ContinuousBatchingConfig, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DummyLayer, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation.continuous_batching import ContinuousBatchingManager, PagedAttentionCache
from transformers.generation.continuous_batching.utils import get_device_and_memory_breakdown
from transformers.modeling_outputs import CausalLMOutput

from .base_config import require


class _Rows:
    """Some of a step's requests as rows. `spans` gives where each one's new tokens and all its keys start and end."""

    def __init__(self, spans: list[tuple[int, ...]], slots: Tensor) -> None:
        first, last, first_key, last_key = torch.tensor(spans, device=slots.device).T[..., None]
        tokens, keys = int((last - first).max()), int((last_key - first_key).max())
        back = torch.arange(-keys, 0, device=slots.device)
        self.past, self.mask = keys - tokens, last_key + back >= first_key
        # Padding repeats a row's own first token, so that not even a NaN passes between requests.
        self.new, self.slots = (last + back[-tokens:]).maximum(first), slots[(last_key + back).maximum(first_key)]
        self.real = self.mask[:, -tokens:].nonzero(as_tuple=True)
        self.written = self.slots[:, -tokens:][self.real]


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
            pages.index_copy_(0, rows.written, new.transpose(1, 2)[rows.real].to(pages))
            if rows.past:
                new = pages.index_select(0, rows.slots.flatten()).unflatten(0, rows.slots.shape).transpose(1, 2).to(new)
            held.append(new)
        return tuple(held)


class _PagedModel:
    """What the manager takes for the model."""

    def __init__(self, model: PreTrainedModel) -> None:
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

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.model, name, value)  # where a persistent manager is looked for

    def eval(self) -> "_PagedModel":
        return self

    def _columns(self, cache: PagedAttentionCache) -> list[list[Tensor]]:
        sides = [x.flatten(0, 2) for x in cache.layer_to_allocator[0].get_cache_for_block_table(0)]
        columns = []
        for pair in self.shapes:
            columns.append([x[:, : y.numel()].unflatten(1, y) for x, y in zip(sides, pair, strict=False)])
            sides = [x[:, y.numel() :] for x, y in zip(sides, pair, strict=False)] or sides
        return columns

    def __call__(self, input_ids: Tensor, position_ids: Tensor, cache: Any, **step: Any) -> CausalLMOutput:
        if not isinstance(cache, PagedAttentionCache):  # it only wants to see the shape of the keys
            keys = torch.empty(1, 1, input_ids.shape[1], self.config.head_dim, dtype=self.dtype)
            return CausalLMOutput(logits=cache.update(keys, keys, 0, step)[0])
        ends, key_ends = step["cu_seq_lens_q"].tolist(), step["cu_seq_lens_k"]["full_attention"].tolist()
        groups: dict[object, list] = defaultdict(list)
        logits: dict[int, Tensor] = {}
        for span in zip(ends, ends[1:], key_ends, key_ends[1:], strict=False):
            # Rows of like length run together. With a past they need as many new tokens, or padding would fall between.
            tokens, keys = span[1] - span[0], span[3] - span[2]
            like = (tokens, (keys // 1024).bit_length()) if keys > tokens else int(2 * math.log2(tokens or 1))
            groups[like] += [span] * bool(tokens)
        columns = self._columns(cache)
        for spans in filter(None, groups.values()):
            rows = _Rows(spans, step["read_index" if len(step["read_index"][0]) else "write_index"][0])
            (view := Cache(layers=[_PagedLayer(rows, x) if x else DummyLayer() for x in columns])).is_private = True
            inputs = {"attention_mask": rows.mask.long(), "position_ids": position_ids[0, rows.new].long()}
            output = self.model(input_ids[0, rows.new].long(), **inputs, cache=view, logits_to_keep=1)
            logits |= {span[1] - 1: row for span, row in zip(spans, output.logits[:, -1], strict=True)}
        spare = output.logits[0, -1]  # the indices are padded, for requests that are still reading their prompts
        return CausalLMOutput(logits=torch.stack([logits.get(n, spare) for n in step["logits_to_keep"].tolist()])[None])


class _Manager(ContinuousBatchingManager):
    def switch_to_cb_friendly_attn(self, *args: Any, **kwargs: Any) -> None:
        """The model keeps its attention backends."""


@torch.no_grad()
def batching_manager(model: PreTrainedModel, generation_config: Any, options: Any, hints: Any) -> Any:
    """Unless told otherwise, the cache has room for the hinted work, in at most half of the free memory."""
    paged, options = _PagedModel(model), copy.deepcopy(options or ContinuousBatchingConfig())
    if options.num_blocks is None and getattr(options, "num_sectors", None) is None:
        _, total, *used = get_device_and_memory_breakdown()
        page = 2 * paged.config.head_dim * model.dtype.itemsize * options.page_size
        options.num_blocks = max(1, int((total - max(used)) * (options.max_memory_percent or 0.5)) // page)
        if hints and hints.num_requests and hints.max_generated_length:
            each = (hints.max_prompt_length + hints.max_generated_length) // options.page_size + 2
            options.num_blocks = min(options.num_blocks, hints.num_requests * each)
    options.use_cuda_graph = options.use_cuda_graph or False
    manager = _Manager(paged, generation_config or model.generation_config, options, hints)
    settled = manager.continuous_batching_config
    fixed = any(settled.cuda_graph_booleans) or settled.varlen_compile_config or settled.decode_compile_config
    require(not fixed, "This model's steps change shape, so continuous batching cannot compile or capture them.")
    return manager
