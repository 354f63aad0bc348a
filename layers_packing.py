"""Packed rows: several documents in one row, each marked by a restart of `position_ids`."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache


def document_starts(position_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """True at each token, [rows, tokens], that directly follows a token of another document."""
    starts = position_ids.diff(dim=-1) != 1
    if attention_mask is not None:
        real = attention_mask[:, -position_ids.shape[-1] :].to(starts.device, torch.bool)
        starts = starts & real[:, 1:] & real[:, :-1]
    return F.pad(starts, (1, 0))


def is_packed(position_ids: Tensor | None, attention_mask: Tensor | None, cache: Cache | None) -> bool:
    """Whether some row holds several documents.

    The call must then go on without a mask or a cache, since with either one the stock masks ignore documents.
    Padding needs no mask there: it comes last, or a restart follows it. A compiled graph cannot look at values, so
    in one the answer is whether the rows could be packed.
    """
    if position_ids is None or position_ids.shape[-1] == 1:
        return False
    if torch.compiler.is_compiling():
        return attention_mask is None and cache is None
    packed = bool(document_starts(position_ids, attention_mask).any())
    if packed and cache is not None:
        raise ValueError("Packed documents cannot share a cache. Leave out `cache`, or give each a row of its own.")
    return packed
