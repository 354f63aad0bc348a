"""Puts several short documents in one row, for models that keep them apart."""

from collections import deque

import torch
from transformers import PreTrainedModel

from ..base_loss import IGNORED
from ..utils.models import input_device
from .rows import Row


def pack(rows: list[Row], seq_len: int) -> list[Row]:
    """Fill each row up with the shortest ones left. `position_ids` restart at each document."""
    left, packed = deque(sorted(rows, key=lambda row: len(row["input_ids"]))), []
    while left:
        parts = [left.pop()]
        room = seq_len - len(parts[0]["input_ids"])
        while left and len(left[0]["input_ids"]) <= room:
            parts.append(left.popleft())
            room -= len(parts[-1]["input_ids"])
        row = {key: torch.cat([part[key] for part in parts]) for key in ("input_ids", "labels")}
        if len(parts) > 1:
            row["position_ids"] = torch.cat([torch.arange(len(part["input_ids"])) for part in parts])
            row["labels"][row["position_ids"] == 0] = IGNORED  # no document predicts the next
        packed.append(row)
    return packed


@torch.no_grad()
def keeps_documents_apart(model: PreTrainedModel, ids: torch.Tensor) -> bool:
    """Whether a packed document is read as it is alone, whatever stands before it. `ids` are any few tokens."""
    if getattr(model, "is_recurrent", False):
        return False
    ids = ids[:8].long().to(input_device(model))
    rows = torch.stack([torch.cat([ids, ids]), torch.cat([(ids + 1) % ids.max().clamp_min(2), ids])])
    positions = torch.arange(len(ids), device=ids.device).repeat(2, 2)
    try:
        logits = model(input_ids=rows, position_ids=positions, use_cache=False).logits.float()
    except (TypeError, ValueError):  # it takes no positions, or refuses these
        return False
    alone, packed = logits[0, : len(ids)], logits[:, len(ids) :]
    rounding = 1e-3 if model.dtype == torch.float32 else 5e-2
    spread = (alone - alone.mean(-1, keepdim=True)).norm()
    return bool((packed[0] - packed[1]).norm() <= 1e-3 * spread and (packed[0] - alone).norm() <= rounding * spread)
