"""`oblivion eval`: loss on held-out data, with the gates open and closed."""

import math
from typing import Any

import torch
from transformers import PreTrainedModel

from ..errors import require_positive
from ..layers_loss import IGNORED
from ..modeling_base import StrictPreTrainedModel
from ..modeling_oblivion import OblivionForCausalLM
from ..running.loading import input_device, load_model
from ..support.console import progress
from ..support.files import PathLike
from ..support.source import Source
from .data import read_documents
from .rows import Row, prepare


def eval(model: PathLike, data: PathLike, *, seq_len: int | None = None, batch_size: int = 4) -> dict[str, float]:
    """Score a model on every labelled token of `data`, cut into rows of `seq_len` tokens as for training.

    Returns:
        `loss` in nats per token, `perplexity`, and the number of `tokens` scored. For a fusion, also `host_loss`:
        the loss with every gate closed.
    """
    require_positive(batch_size=batch_size)
    documents, source = read_documents(data), Source(model)
    rows, collate = prepare(documents, source, seq_len)
    rows.sort(key=lambda row: -len(row["input_ids"]))  # little padding, and the largest batch first
    batches = [rows[at : at + batch_size] for at in range(0, len(rows), batch_size)]
    loaded = load_model(source)

    loss, tokens = _mean_loss(loaded, batches, collate, "Scoring")
    result = {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}
    if isinstance(loaded, OblivionForCausalLM):
        result["host_loss"] = _mean_loss(loaded, batches, collate, "Scoring the host", gates=0.0)[0]
    return result | {"tokens": tokens}


def _targets(batch: Row) -> int:
    return int((batch["labels"][:, 1:] != IGNORED).sum())


@torch.no_grad()
def _mean_loss(
    model: PreTrainedModel, batches: list[list[Row]], collate: Any, label: str, **options: Any
) -> tuple[float, int]:
    if isinstance(model, StrictPreTrainedModel):
        options["logits_to_keep"] = 1  # our models then score every label without holding the logits
    total, tokens, device = 0.0, 0, input_device(model)
    with progress(label, len(batches)) as advance:
        for batch in map(collate, batches):
            output = model(**{key: value.to(device) for key, value in batch.items()}, use_cache=False, **options)
            total, tokens = total + output.loss.item() * _targets(batch), tokens + _targets(batch)
            advance(1)
    return total / tokens, tokens
