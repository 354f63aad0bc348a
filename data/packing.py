"""Packs several short documents into one row of tokens, so that training wastes less on padding.

A model can tell packed documents apart only by `position_ids`, which restart at each. Not every model does so, and
training asks `keeps_documents_apart` first.
"""

from collections import deque

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..base_loss import IGNORED
from ..utils.models import input_device
from .rows import TokenRow

PROBE_TOKENS = 8
# Both tolerances are relative to the spread of the logits.
LEAK_TOLERANCE = 1e-3  # between two rows that run the same operations
FLOAT32_ROUNDING = 1e-3  # between two places in a row, where sums are taken in another order
HALF_PRECISION_ROUNDING = 5e-2


def pack(rows: list[TokenRow], seq_len: int) -> list[TokenRow]:
    """Take the longest row that remains, fill it up to `seq_len` with the shortest ones, and repeat.

    A conversation may be longer than `seq_len`. It stays whole, in a row of its own.
    """
    remaining = deque(sorted(rows, key=_length))
    packed = []
    while remaining:
        parts = [remaining.pop()]
        room = seq_len - _length(parts[0])
        while remaining and _length(remaining[0]) <= room:
            shortest = remaining.popleft()
            parts.append(shortest)
            room -= _length(shortest)
        packed.append(_concatenate(parts))
    return packed


def _length(row: TokenRow) -> int:
    return len(row["input_ids"])


def _concatenate(parts: list[TokenRow]) -> TokenRow:
    row: TokenRow = {
        "input_ids": torch.cat([part["input_ids"] for part in parts]),
        "labels": torch.cat([part["labels"] for part in parts]),
    }
    if len(parts) > 1:
        row["position_ids"] = torch.cat([torch.arange(_length(part)) for part in parts])
        row["labels"][row["position_ids"] == 0] = IGNORED  # no document predicts the first token of the next
    return row


@torch.no_grad()
def keeps_documents_apart(model: PreTrainedModel, ids: Tensor) -> bool:
    """Whether the model reads a packed document as it would alone, whatever stands before it.

    This runs the model on one short document, made from any few `ids`, packed behind itself and behind another.
    """
    if getattr(model, "is_recurrent", False):
        return False
    document = ids[:PROBE_TOKENS].long().to(input_device(model))
    other_document = (document + 1) % document.max().clamp_min(2)  # other tokens, all within the vocabulary
    length = len(document)
    input_ids = torch.stack([torch.cat([document, document]), torch.cat([other_document, document])])
    position_ids = torch.arange(length, device=document.device).repeat(2, 2)
    try:
        logits = model(input_ids=input_ids, position_ids=position_ids, use_cache=False).logits.float()
    except (TypeError, ValueError):  # it takes no positions, or refuses these
        return False

    alone = logits[0, :length]
    behind_itself = logits[0, length:]
    behind_other = logits[1, length:]
    spread = (alone - alone.mean(-1, keepdim=True)).norm()
    rounding = FLOAT32_ROUNDING if model.dtype == torch.float32 else HALF_PRECISION_ROUNDING
    ignores_neighbour = (behind_itself - behind_other).norm() <= LEAK_TOLERANCE * spread
    matches_alone = (behind_itself - alone).norm() <= rounding * spread
    return bool(ignores_neighbour and matches_alone)
