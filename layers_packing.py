"""Packed rows: several documents in one row, each marked by a restart of `position_ids`."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import LinearAttentionCacheLayerMixin

NO_PACKING = "Recurrent layers would carry one packed document into the next. Give each document a row of its own."


def has_recurrent_state(cache: Cache) -> bool:
    """Whether any layer that this cache serves carries state from token to token."""
    return any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in cache.layers)


def text_positions(position_ids: Tensor | None) -> Tensor | None:
    """Models with time, row and column axes put plain text positions first, as a fourth. Without those, None."""
    if position_ids is None or position_ids.ndim == 2:
        return position_ids
    return position_ids[0].long() if len(position_ids) == 4 else None


def document_starts(position_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """True at each token, [rows, tokens], that directly follows a token of another document."""
    starts = position_ids.diff(dim=-1) != 1
    if attention_mask is not None:
        real = attention_mask[:, -position_ids.shape[-1] :].to(starts.device, torch.bool)
        starts = starts & real[:, 1:] & real[:, :-1]
    return F.pad(starts, (1, 0))


def is_packed(
    position_ids: Tensor | None, attention_mask: Tensor | None, cache: Cache | None, recurrent: bool = False
) -> bool:
    """Whether some row holds several documents, which a `recurrent` model refuses.

    The call must then go on without a mask or a cache, since with either one the stock masks ignore documents.
    Padding needs no mask there: it comes last, or a restart follows it. A compiled graph cannot look at values, so
    in one the answer is whether the rows could be packed.
    """
    if position_ids is None or position_ids.shape[-1] == 1:
        return False
    if torch.compiler.is_compiling():
        if recurrent:
            torch._assert_async(~document_starts(position_ids, attention_mask).any(), NO_PACKING)
        return attention_mask is None and cache is None
    packed = bool(document_starts(position_ids, attention_mask).any())
    if packed and recurrent:
        raise ValueError(NO_PACKING)
    if packed and cache is not None:
        raise ValueError("Packed documents cannot share a cache. Leave out `cache`, or give each a row of its own.")
    return packed
