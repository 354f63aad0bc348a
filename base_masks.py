"""Masks that are kept as rules until attention needs them.

In chunked attention a token sees its own chunk up to itself, and the whole chunk before that. Chunks count from each
document's first real token, and a global layer is the case of one endless chunk. Short calls turn a rule into a mask,
and long ones into segments, whose cost is linear.

Axes: B rows, T new tokens, K keys (cached ones included), N real tokens of all rows, H heads, d head size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.generic import is_flash_attention_requested
from transformers.utils.import_utils import is_tracing

from .base_attention import document_starts

SHORT = 128  # up to this many new tokens, a mask is cheaper than planning segments, and it compiles


@dataclass
class Segments:
    """The real tokens of a batch, laid end to end and cut wherever a chunk or a document begins.

    Segment i has `lengths[i]` queries. They see each other causally, and the `lookbacks[i]` keys before them.
    """

    lengths: list[int]
    lookbacks: list[int]
    key_starts: list[int]  # where each segment's lookback begins, among the real keys
    queries: Tensor | None  # the real ones among the B * T, or None if all are
    keys: Tensor | None  # likewise among the B * K
    device: torch.device
    window: int | None = None  # if set, no query sees more keys than this

    @property
    def key_lengths(self) -> list[int]:
        """How many keys each segment's last query sees."""
        return [length + lookback for length, lookback in zip(self.lengths, self.lookbacks, strict=True)]

    @cached_property
    def seen_keys(self) -> Tensor:
        """The keys of each segment in turn. A chunk appears twice: as itself, and as the next one's lookback."""
        ranges = zip(self.key_starts, self.key_lengths, strict=True)
        return torch.cat([torch.arange(start, start + length) for start, length in ranges]).to(self.device)

    @cached_property
    def varlen(self) -> dict[str, Any]:
        """The arguments of a variable-length attention call over `seen_keys`, causal from the bottom right."""
        arguments: dict[str, Any] = {}
        for side, lengths in (("q", self.lengths), ("k", self.key_lengths)):
            bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.device)
            arguments |= {f"cu_seq_lens_{side}": bounds, f"max_length_{side}": max(lengths)}
        return arguments


def attend_by_segment(query: Tensor, key: Tensor, value: Tensor, segments: Segments, **options: Any) -> Tensor:
    """One SDPA call a segment, on any device and in any dtype. Tensors are [N, H, d]."""
    keys, values = (x.index_select(0, segments.seen_keys).split(segments.key_lengths) for x in (key, value))
    mixed, groups = [], query.shape[1] // key.shape[1]
    for q, k, v in zip(query.split(segments.lengths), keys, values, strict=True):
        lookback = len(k) - len(q)
        mask = None
        if lookback or segments.window:
            mask = (
                q.new_ones(len(q), len(k), dtype=torch.bool)
                .tril_(lookback)
                .triu_(lookback + 1 - (segments.window or len(k)))
            )
        # Heads are repeated because CUDA's only lean fp32 kernel cannot share them.
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)))
        result = F.scaled_dot_product_attention(
            q, k, v, mask, options["dropout"], mask is None, scale=options["scaling"]
        )
        mixed.append(result[0].transpose(0, 1))
    return torch.cat(mixed)


class LazyMask:
    """Which keys each new token sees, for all layers of one type in one call. It stands in for their mask.

    Tokens are numbered by rank: how many real tokens precede them in their row.

    Args:
        chunk: The chunk size, or None for global attention.
        position_ids: [B, T]. Only its restarts matter, and only if `packed`.
        attention_mask: [B, past + T], or None if every token is real.
        past: The number of tokens that the cache has seen.
        window: For sliding attention in place of chunks, the most keys that a token sees.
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
        tokens, device = position_ids.shape[1], position_ids.device
        self.chunk, self.window, self.end = chunk, window, past + tokens
        self.plans: dict[tuple, Any] = {}
        self.is_plain = attention_mask is None and not packed and isinstance(past, int)
        self.real = None if attention_mask is None else attention_mask.to(device, torch.bool)
        if self.real is None:
            self.rank = (torch.arange(tokens, device=device) + past).expand_as(position_ids)
        else:
            new = torch.arange(tokens, device=device) + past  # in a graph, the mask goes on past these
            self.end, self.rank = self.real.shape[1], self.real.cumsum(-1)[:, new] - 1
        self.position = self.rank  # within the document
        if packed:
            self.position = self.rank - (self.rank * document_starts(position_ids)).cummax(-1).values

    def reach(self, position: Any) -> Any:
        """How many earlier keys the token at `position` of its document sees."""
        if self.window is not None:
            return position - (position - self.window + 1) * (position >= self.window)
        if self.chunk is None:
            return position
        return position % self.chunk + self.chunk * (position >= self.chunk)

    def attend(
        self, backend: Callable, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Attention through one of Transformers' backends, or through segments. Takes and returns what those do."""
        (tokens, keys), name = (query.shape[2], key.shape[2]), module.config._attn_implementation
        if tokens == 1 and self.is_plain and name != "eager" and not torch.compiler.is_compiling():
            stop = min(self.end, keys)  # a static cache has empty slots at its end
            seen = slice(stop - 1 - self.reach(self.end - 1), stop)
            return backend(module, query, key[:, :, seen], value[:, :, seen], None, **options)
        if is_flash_attention_requested(requested_attention_implementation=name):
            return self._attend_in_segments(query, key, value, options, backend, module), None
        if "sdpa" in name and tokens > SHORT:
            return self._attend_in_segments(query, key, value, options), None
        mask = self.dense(keys, query.device)
        if "sdpa" not in name:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, torch.finfo(query.dtype).min)
        return backend(module, query, key, value, mask, **options)

    def attend_in_place(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor | None:
        """A fast subclass attends here with the padding left where it is, if it can."""

    attend_to_real = staticmethod(attend_by_segment)

    def dense(self, keys: int, device: torch.device) -> Tensor:
        """[B, 1, T, K]: the plain statement of the rule."""
        return self._planned(self._mask, keys, device)

    def _mask(self, keys: int, device: torch.device) -> Tensor:
        rank, real = self._keys(keys)
        last, first = self.rank[:, :, None], (self.rank - self.reach(self.position))[:, :, None]
        visible = real[:, None] & (first <= rank[:, None]) & (rank[:, None] <= last)
        # Leading padding has nothing to see, and a softmax over nothing is not a number.
        return (visible | ((last < 0) & (rank[:, None] < 0)))[:, None].to(device)

    def segments(self, keys: int, device: torch.device) -> Segments:
        """The same rule as segments. This waits for the device, once for all layers of the type."""
        key_rank, key_real = (x.cpu() for x in self._keys(keys))
        rank, position = self.rank.cpu(), self.position.cpu()
        real = torch.ones_like(rank, dtype=torch.bool) if self.real is None else self.real[:, -rank.shape[1] :].cpu()
        begins = (position % self.chunk if self.chunk else position) == 0
        begins = real & (begins | (real.cumsum(-1) == 1))

        held = key_real.sum(-1, keepdim=True)
        last_held = key_rank.masked_fill(~key_real, -1).amax(-1, keepdim=True)
        own_key = held.cumsum(0) - 1 - (last_held - rank)  # among the real keys of all rows
        lookbacks = self.reach(position[begins])
        return Segments(
            lengths=begins[real].nonzero()[:, 0].diff(append=real.sum()[None]).tolist(),
            lookbacks=lookbacks.tolist(),
            key_starts=(own_key[begins] - lookbacks).tolist(),
            queries=None if real.all() else real.flatten().nonzero()[:, 0].to(device),
            keys=None if key_real.all() else key_real.flatten().nonzero()[:, 0].to(device),
            device=device,
            window=self.window,
        )

    def _planned(self, plan: Callable, keys: int, device: torch.device) -> Any:
        if torch.compiler.is_compiling():
            return plan(keys, device)
        if (entry := (plan.__name__, keys, device)) not in self.plans:
            self.plans[entry] = plan(keys, device)
        return self.plans[entry]

    def _keys(self, keys: int) -> tuple[Tensor, Tensor]:
        """The rank of each key that a cache returned, and whether it is real. Both are [B, K].

        A windowed cache returns the latest tokens. One that is not yet full returns all, and then empty slots.
        """
        dropped = self.end - keys
        column = torch.arange(keys, device=self.rank.device) + dropped * (dropped > 0)
        if self.real is None:
            return column.expand(len(self.rank), -1), (column < self.end).expand(len(self.rank), -1)
        real = F.pad(self.real, (0, keys))
        rank = real.cumsum(-1) - 1
        if dropped > 0 and not is_tracing():
            lost = self.rank - self.reach(self.position) <= rank[:, dropped - 1, None]
            if (lost & self.real[:, -lost.shape[1] :]).any():
                raise ValueError(
                    "Padding in the middle of a row has pushed keys that are still needed out of a chunked layer's "
                    "cache. Pad on the left only, or use a cache for each row."
                )
        return rank[:, column], real[:, column]

    @torch.compiler.disable
    def _attend_in_segments(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: dict,
        flash: Callable | None = None,
        module: Any = None,
    ) -> Tensor:
        rows, heads, tokens, _ = query.shape
        segments = self._planned(self.segments, key.shape[2], query.device)
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
        simple = bool(segments.lengths) and not (flash or options["dropout"] or self.window)
        if simple and (mixed := self.attend_in_place(q, k, v, segments, options["scaling"])) is not None:
            return mixed.unflatten(0, (rows, tokens))

        real = (q, segments.queries), (k, segments.keys), (v, segments.keys)
        q, k, v = (x if index is None else x.index_select(0, index) for x, index in real)
        if not segments.lengths:  # a piece of a prompt that is all padding
            mixed = q
        elif flash is not None:
            k, v = (x.index_select(0, segments.seen_keys) for x in (k, v))
            heads_first = (x.transpose(0, 1)[None] for x in (q, k, v))
            mixed = flash(module, *heads_first, None, **segments.varlen, **options)[0][0]
        else:
            mixed = self.attend_to_real(q, k, v, segments, **options)
        if segments.queries is not None:
            mixed = mixed.new_zeros(rows * tokens, *mixed.shape[1:]).index_copy_(0, segments.queries, mixed)
        return mixed.reshape(rows, tokens, heads, -1)
