"""Keeps the caches of the latest replies that ran in `generate`, so that a chat's next turn reads only what is new.

The next prompt seldom continues the last reply token for token, since a chat template may drop its reasoning or
respell it. A cache of plain attention layers is cropped to the tokens that the two share. Sliding windows and
recurrent states cannot be taken back, so for those a copy is kept from just before the prompt's end.

The batch needs none of this: Transformers' paged cache shares the prefixes of its requests by itself.
"""

import copy
import os
from dataclasses import dataclass

from transformers import Cache
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from .sampling import Gates

# A template opens the assistant's turn within this many tokens, and may write them otherwise once the turn is over.
OPENING_TOKENS = 16
MIN_TOKENS = 32  # a shorter history is as quickly read again
MAX_ENTRIES = 8
MAX_TOKENS = 2**15  # in all entries together


@dataclass(frozen=True)
class CacheKind:
    """What a cache depends on, besides its tokens."""

    gates: Gates | None
    rope_stage: int  # how many of the lengths at which the model changes its rotary frequencies have been passed


@dataclass(eq=False)
class _Entry:
    ids: list[int]  # the tokens that the cache holds
    settled_length: int  # how many of them the chat's next turn is sure to begin with
    kind: CacheKind
    cache: Cache

    def reusable_length(self, ids: list[int], kind: CacheKind) -> int:
        """How many of `ids` it spares. The model must read at least the last one, to get its logits."""
        if kind != self.kind:
            return 0
        shared = len(os.path.commonprefix([self.ids, ids[:-1]]))  # noqa: RUF071
        if shared < MIN_TOKENS or (shared < len(self.ids) and not can_crop(self.cache)):
            return 0
        return shared


class HistoryCache:
    """The kept caches, the latest last. Any thread may look. Only the thread that runs `generate` changes them."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []

    def reusable_length(self, ids: list[int], kind: CacheKind) -> int:
        """How many of these tokens the model would not have to read."""
        return max((entry.reusable_length(ids, kind) for entry in self.entries), default=0)

    def take(self, ids: list[int], kind: CacheKind) -> Cache | None:
        """A cache that holds as many of the first of `ids` as are known. The caller may add to it."""
        lengths = {entry: entry.reusable_length(ids, kind) for entry in self.entries}
        if not any(lengths.values()):
            return None
        best = max(lengths, key=lengths.__getitem__)
        length = lengths[best]
        # If this is the same chat, its entry is about to be outdated. Another chat may only share its system message.
        if length >= best.settled_length:
            self.entries = [entry for entry in self.entries if entry is not best]
        cache = _fork(best.cache)
        if length < len(best.ids):
            cache.crop(length - len(best.ids))
        return cache

    def keep(self, cache: Cache, ids: list[int], settled_length: int, kind: CacheKind) -> None:
        """Keep the cache as it is now, holding `ids`. The oldest entries make room."""
        if len(ids) < MIN_TOKENS:
            return
        entries = [*self.entries, _Entry(ids, settled_length, kind, _fork(cache))][-MAX_ENTRIES:]
        while len(entries) > 1 and sum(len(entry.ids) for entry in entries) > MAX_TOKENS:
            del entries[0]
        self.entries = entries

    def clear(self) -> None:
        """Free all of it."""
        self.entries = []


def can_crop(cache: Cache) -> bool:
    """Whether any number of tokens can be taken off the cache's end."""
    return all(type(layer) is DynamicLayer or isinstance(layer, DummyLayer) for layer in cache.layers)


def _fork(cache: Cache) -> Cache:
    """A cache that can grow or be cropped without changing this one."""
    fork = copy.copy(cache)
    fork.layers = []
    for layer in cache.layers:
        # These replace their tensors, and never write into them, so two caches can share those.
        can_share = type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) or isinstance(layer, DummyLayer)
        fork.layers.append(copy.copy(layer) if can_share else copy.deepcopy(layer))
    return fork
