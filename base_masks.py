"""Attention masks that are kept as a rule until an attention layer needs them.

RNJ-1 uses them for all its layers, and the fast attention backend uses them for long prompts. There are three rules:
- Global: a token sees all of its document up to itself.
- Chunked: it sees its own chunk up to itself, and the whole chunk before. Chunks count from the document's first token.
- Sliding: it sees a fixed number of the latest tokens.

A call on few tokens turns the rule into an ordinary mask. A call on many turns it into segments, which are runs of
queries that need plain causal attention only, so no tokens-by-tokens mask is ever built.

A real token is one that is not padding. Its rank is the number of real tokens before it in its row.

Axes: B rows, T new tokens, K keys (cached ones included), N real tokens of all rows, H heads, d head size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_flash_attention_utils import FlashAttentionKwargs
from transformers.utils.generic import is_flash_attention_requested
from transformers.utils.import_utils import is_tracing

from .base_attention import document_starts

MAX_DENSE_TOKENS = 128  # up to this many new tokens, a mask is cheaper than planning segments, and it compiles

Backend = Callable[..., tuple[Tensor, Tensor | None]]  # a function of Transformers' attention interface
Plan = TypeVar("Plan")
Position = TypeVar("Position", int, Tensor)


@dataclass
class Segments:
    """The real tokens of a batch, laid end to end and split wherever a row, a document or a chunk begins.

    The queries of a segment see each other causally. They also see its lookback: some keys that directly precede it.

    Args:
        lengths: The number of queries in each segment.
        lookbacks: The number of keys in each segment's lookback.
        key_starts: Where each segment's lookback begins, among the real keys.
        queries: The indices of the real queries among all B * T, or None if there is no padding.
        keys: Likewise for the real keys among all B * K.
        window: If set, no query sees more keys than this.
    """

    lengths: list[int]
    lookbacks: list[int]
    key_starts: list[int]
    queries: Tensor | None
    keys: Tensor | None
    device: torch.device
    window: int | None = None

    @property
    def key_lengths(self) -> list[int]:
        """The number of keys in each segment, its lookback included."""
        return [length + lookback for length, lookback in zip(self.lengths, self.lookbacks, strict=True)]

    @cached_property
    def seen_keys(self) -> Tensor:
        """The indices of each segment's keys in turn. A chunk is there twice: as itself, and as the next's lookback."""
        spans = zip(self.key_starts, self.key_lengths, strict=True)
        indices = [torch.arange(start, start + length) for start, length in spans]
        return torch.cat(indices).to(self.device)

    @cached_property
    def varlen(self) -> FlashAttentionKwargs:
        """The arguments of a variable-length attention call over `seen_keys`, causal from the bottom right."""
        key_lengths = self.key_lengths
        return {
            "cu_seq_lens_q": self._bounds(self.lengths),
            "cu_seq_lens_k": self._bounds(key_lengths),
            "max_length_q": max(self.lengths),
            "max_length_k": max(key_lengths),
        }

    def _bounds(self, lengths: list[int]) -> Tensor:
        return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.device)


def _heads_first(states: Tensor) -> Tensor:
    """From [N, H, d] to a batch of one row, [1, H, N, d]."""
    return states.transpose(0, 1)[None]


def _tokens_first(states: Tensor) -> Tensor:
    """From [B, H, T, d] to the tokens of all rows, [B * T, H, d]."""
    return states.transpose(1, 2).flatten(0, 1)


def _indices_of_real(is_real: Tensor, device: torch.device) -> Tensor | None:
    """The flat indices of the real tokens, or None if all are real."""
    if is_real.all():
        return None
    return is_real.flatten().nonzero()[:, 0].to(device)


def _segment_mask(query: Tensor, key: Tensor, window: int | None) -> Tensor | None:
    """Which keys the queries of one segment see, or None if SDPA's `is_causal` says the same."""
    lookback = len(key) - len(query)
    if not lookback and not window:
        return None
    mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril_(lookback)
    if window:
        mask.triu_(lookback + 1 - window)
    return mask


def attend_by_segment(query: Tensor, key: Tensor, value: Tensor, segments: Segments, **options: Any) -> Tensor:
    """Attend with one SDPA call for each segment, on any device and in any dtype.

    The tensors hold real tokens only, as [N, H, d]. `options` are the attention's `scaling` and `dropout`.
    """
    groups = query.shape[1] // key.shape[1]
    queries = query.split(segments.lengths)
    keys = key.index_select(0, segments.seen_keys).split(segments.key_lengths)
    values = value.index_select(0, segments.seen_keys).split(segments.key_lengths)

    outputs = []
    for segment_query, segment_key, segment_value in zip(queries, keys, values, strict=True):
        mask = _segment_mask(segment_query, segment_key, segments.window)
        # Key and value heads are repeated because CUDA's only memory-efficient fp32 kernel cannot share them.
        output = F.scaled_dot_product_attention(
            _heads_first(segment_query),
            _heads_first(segment_key.repeat_interleave(groups, 1)),
            _heads_first(segment_value.repeat_interleave(groups, 1)),
            attn_mask=mask,
            dropout_p=options["dropout"],
            is_causal=mask is None,
            scale=options["scaling"],
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


class LazyMask:
    """The rule for which keys each new token sees. In one call, all layers of a type get it as their `attention_mask`.

    Args:
        chunk: The chunk size, or None for global attention.
        position_ids: [B, T]. Only the starts of documents are read from it, and only if `packed`.
        attention_mask: [B, past + T], or None if every token is real.
        past: The number of tokens that the cache has seen. A static cache gives it as a tensor.
        packed: Whether a row may hold several documents.
        window: For sliding attention in place of chunks, the most keys that a token sees.

    Attributes:
        is_real: The attention mask as booleans, or None.
        num_columns: The length of a row, with its cached tokens and its padding.
        rank: [B, T], the rank of each new token. Padding has the rank of the last real token before it, or -1.
        position: [B, T], the position of each new token within its document.
        plans: The masks and segments that have been built so far, which the layers share.
    """

    def __init__(
        self,
        chunk: int | None,
        position_ids: Tensor,
        attention_mask: Tensor | None,
        past: int | Tensor,
        packed: bool,
        window: int | None = None,
    ) -> None:
        self.chunk = chunk
        self.window = window
        self.plans: dict[tuple, Any] = {}
        # In the plainest case a token's position is its column, and is known without reading a tensor.
        self.position_is_column = attention_mask is None and not packed and isinstance(past, int)

        num_tokens = position_ids.shape[1]
        new_columns = torch.arange(num_tokens, device=position_ids.device) + past
        self.is_real: Tensor | None = None
        if attention_mask is None:
            self.num_columns = past + num_tokens
            self.rank = new_columns.expand_as(position_ids)
        else:
            self.is_real = attention_mask.to(position_ids.device, torch.bool)
            self.num_columns = self.is_real.shape[1]  # in a CUDA graph, the mask goes on beyond the new tokens
            self.rank = self.is_real.cumsum(-1)[:, new_columns] - 1

        self.position = self.rank
        if packed:
            rank_of_document_start = (self.rank * document_starts(position_ids)).cummax(-1).values
            self.position = self.rank - rank_of_document_start

    def reach(self, position: Position) -> Position:
        """How many earlier keys are seen by the token at `position` of its document.

        `position` may be a number or a tensor, so each condition on it is a factor of 0 or 1 rather than an `if`.
        """
        if self.window is not None:
            fills_window = position >= self.window
            keys_beyond_window = (position - self.window + 1) * fills_window
            return position - keys_beyond_window
        if self.chunk is not None:
            has_previous_chunk = position >= self.chunk
            return position % self.chunk + self.chunk * has_previous_chunk
        return position

    def attend(
        self, backend: Backend, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Attend under this rule in the cheapest way that `backend` allows. Takes and returns what a backend does."""
        backend_name = module.config._attn_implementation  # type: ignore[union-attr]
        num_tokens = query.shape[2]
        num_keys = key.shape[2]

        # One new token sees a plain slice of the cache. Eager attention has to return a weight for every key.
        is_plain_step = num_tokens == 1 and self.position_is_column
        if is_plain_step and backend_name != "eager" and not torch.compiler.is_compiling():
            num_columns = int(self.num_columns)
            stop = min(num_columns, num_keys)  # a static cache has empty slots at its end
            start = stop - 1 - self.reach(num_columns - 1)
            return backend(module, query, key[:, :, start:stop], value[:, :, start:stop], None, **options)

        if is_flash_attention_requested(requested_attention_implementation=backend_name):
            return self._attend_in_segments(query, key, value, options, flash=backend, module=module), None
        is_sdpa = "sdpa" in backend_name  # type: ignore[operator]
        if is_sdpa and num_tokens > MAX_DENSE_TOKENS:
            return self._attend_in_segments(query, key, value, options), None

        mask = self.dense(num_keys, query.device)
        if not is_sdpa:  # the others add the mask to their scores
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, torch.finfo(query.dtype).min)
        return backend(module, query, key, value, mask, **options)

    def attend_in_place(
        self, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
    ) -> Tensor | None:
        """A hook for fast subclasses: attend without first removing the padding, or return None to decline."""
        return None

    @staticmethod
    def attend_to_real(query: Tensor, key: Tensor, value: Tensor, segments: Segments, **options: Any) -> Tensor:
        """A hook for fast subclasses: attend once the padding has been removed."""
        return attend_by_segment(query, key, value, segments, **options)

    def dense(self, num_keys: int, device: torch.device) -> Tensor:
        """The rule as a boolean mask, [B, 1, T, K]. It is built once for all layers."""
        return self._build_once(self._build_dense, num_keys, device)

    def segments(self, num_keys: int, device: torch.device) -> Segments:
        """The rule as segments. This waits for the device, so layers share the result."""
        key_rank, key_is_real = self._describe_keys(num_keys)
        key_rank = key_rank.cpu()
        key_is_real = key_is_real.cpu()
        rank = self.rank.cpu()
        position = self.position.cpu()
        if self.is_real is None:
            is_real = torch.ones_like(rank, dtype=torch.bool)
        else:
            is_real = self.is_real[:, -rank.shape[1] :].cpu()

        position_in_chunk = position % self.chunk if self.chunk else position
        is_first_in_row = is_real.cumsum(-1) == 1
        begins_segment = is_real & ((position_in_chunk == 0) | is_first_in_row)
        query_starts = begins_segment[is_real].nonzero()[:, 0]
        lengths = query_starts.diff(append=is_real.sum()[None])
        lookbacks = self.reach(position[begins_segment])

        # Find each token's own key among the real keys of all rows, by counting back from the last one of its row.
        last_key_index = key_is_real.sum(-1, keepdim=True).cumsum(0) - 1
        last_key_rank = key_rank.masked_fill(~key_is_real, -1).amax(-1, keepdim=True)
        own_key_index = last_key_index - (last_key_rank - rank)
        key_starts = own_key_index[begins_segment] - lookbacks

        return Segments(
            lengths=lengths.tolist(),
            lookbacks=lookbacks.tolist(),
            key_starts=key_starts.tolist(),
            queries=_indices_of_real(is_real, device),
            keys=_indices_of_real(key_is_real, device),
            device=device,
            window=self.window,
        )

    def _build_once(self, build: Callable[[int, torch.device], Plan], num_keys: int, device: torch.device) -> Plan:
        if torch.compiler.is_compiling():
            return build(num_keys, device)
        entry = (build.__name__, num_keys, device)
        if entry not in self.plans:
            self.plans[entry] = build(num_keys, device)
        return self.plans[entry]

    def _build_dense(self, num_keys: int, device: torch.device) -> Tensor:
        key_rank, key_is_real = self._describe_keys(num_keys)
        key_rank = key_rank[:, None]  # [B, 1, K]
        last_seen = self.rank[:, :, None]  # [B, T, 1]
        first_seen = (self.rank - self.reach(self.position))[:, :, None]
        is_visible = key_is_real[:, None] & (first_seen <= key_rank) & (key_rank <= last_seen)
        # Leading padding would see nothing, and a softmax over nothing is NaN. So it sees the leading padding.
        is_among_leading_padding = (last_seen < 0) & (key_rank < 0)
        return (is_visible | is_among_leading_padding)[:, None].to(device)

    def _describe_keys(self, num_keys: int) -> tuple[Tensor, Tensor]:
        """The rank of each key that the cache returned, and whether it is real. Both are [B, K].

        A windowed cache returns the latest columns. A static one that is not yet full returns all, then empty slots.
        """
        num_dropped = self.num_columns - num_keys  # negative if there are empty slots
        first_column = num_dropped * (num_dropped > 0)  # `max` with 0 would wait for the device if this is a tensor
        columns = torch.arange(num_keys, device=self.rank.device) + first_column
        if self.is_real is None:
            rows = len(self.rank)
            is_filled = columns < self.num_columns
            return columns.expand(rows, -1), is_filled.expand(rows, -1)

        is_real = F.pad(self.is_real, (0, num_keys))  # empty slots count as padding
        rank = is_real.cumsum(-1) - 1
        if num_dropped > 0 and not is_tracing():
            last_dropped_rank = rank[:, num_dropped - 1, None]
            needs_dropped_key = self.rank - self.reach(self.position) <= last_dropped_rank
            query_is_real = self.is_real[:, -self.rank.shape[1] :]
            if (needs_dropped_key & query_is_real).any():
                raise ValueError(
                    "Padding in the middle of a row has pushed keys that are still needed out of a chunked layer's "
                    "cache. Pad on the left only, or use a cache for each row."
                )
        return rank[:, columns], is_real[:, columns]

    @torch.compiler.disable
    def _attend_in_segments(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: dict[str, Any],
        flash: Backend | None = None,
        module: nn.Module | None = None,
    ) -> Tensor:
        """Take [B, H, T, d] and return [B, T, H, d]. With `flash`, that backend attends for `module`."""
        rows, heads, num_tokens, _ = query.shape
        segments = self._build_once(self.segments, key.shape[2], query.device)
        query = _tokens_first(query)
        key = _tokens_first(key)
        value = _tokens_first(value)

        if segments.lengths and flash is None and not options["dropout"] and not self.window:
            output = self.attend_in_place(query, key, value, segments, options["scaling"])
            if output is not None:
                return output.unflatten(0, (rows, num_tokens))

        if segments.queries is not None:
            query = query.index_select(0, segments.queries)
        if segments.keys is not None:
            key = key.index_select(0, segments.keys)
            value = value.index_select(0, segments.keys)

        if not segments.lengths:  # this part of the prompt is all padding, so `query` is empty
            output = query
        elif flash is not None:
            key = _heads_first(key.index_select(0, segments.seen_keys))
            value = _heads_first(value.index_select(0, segments.seen_keys))
            one_row, _ = flash(module, _heads_first(query), key, value, None, **segments.varlen, **options)
            output = one_row[0]
        else:
            output = self.attend_to_real(query, key, value, segments, **options)

        if segments.queries is not None:  # put the padding back, as zeros
            padded = output.new_zeros(rows * num_tokens, *output.shape[1:])
            output = padded.index_copy_(0, segments.queries, output)
        return output.reshape(rows, num_tokens, heads, -1)
