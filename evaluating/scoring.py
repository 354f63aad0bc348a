"""A model's loss on rows of tokens, summed by document."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..base_errors import InputError
from ..base_loss import IGNORED
from ..data.documents import Documents
from ..data.forms import Document
from ..data.rows import Row, RowMaker
from ..utils.console import progress
from ..utils.models import on_device_of
from ..utils.statistics import mean_and_interval

Part = tuple[list[Row], float]  # some rows, and their share of all


@dataclass
class Scores:
    """For each document, its summed loss in nats and how many tokens that is over. They spell `text_bytes` in all."""

    losses: Tensor
    counts: Tensor
    text_bytes: int

    def per_token(self, less: "Scores | None" = None) -> tuple[float, list[float] | None]:
        """The loss, or how far it is above another on the same tokens, with its interval."""
        return mean_and_interval(self.losses - (0 if less is None else less.losses), self.counts)

    @property
    def bits_per_byte(self) -> float:
        """The loss in a unit that holds across tokenizers."""
        return self.losses.sum().item() / math.log(2) / max(1, self.text_bytes)


def parts_of(
    documents: Documents, maker: RowMaker, change: Callable[[Document], Document] = lambda x: x
) -> Iterator[Part]:
    """The rows of all the documents, as many at a time as fit in memory."""
    for window in documents.windows():
        yield maker.rows([change(x) for x in documents.read(window)], allow_none=True), documents.share(window)


def spoken_only(batch: Row, tokenizer: PreTrainedTokenizerBase) -> Row:
    """Without the line break that a template puts after the end of a turn. No model ever writes it, or need know it."""
    labels, special = F.pad(batch["labels"], (0, 1), value=IGNORED), tokenizer.added_tokens_decoder
    for row, at in ((labels[:, 2:] == IGNORED) & (labels[:, 1:-1] != IGNORED)).nonzero().tolist():
        before, last = labels[row, at : at + 2].tolist()
        if before in special and special[before].special and tokenizer.decode([last]).isspace():
            labels[row, at + 1] = IGNORED
    return batch | {"labels": labels[:, :-1].contiguous()}


@torch.no_grad()
def score(
    model: PreTrainedModel, maker: RowMaker, parts: Iterable[Part], label: str, batch_size: int = 4, **options: Any
) -> Scores:
    """No batch mixes documents, so a model's own loss will do. `options` go to the model."""
    if hasattr(model, "fast_paths"):
        options["logits_to_keep"] = 1  # our models then score every label without holding the logits
    sums: dict[int, list[float]] = defaultdict(lambda: [0.0, 0])
    text_bytes = 0
    with progress(label, 1) as advance:
        for rows, share in parts:
            for number, group in groupby(rows, key=lambda row: row["document"]):
                own = list(group)
                for some in (own[at : at + batch_size] for at in range(0, len(own), batch_size)):
                    batch = spoken_only(maker.collate(some), maker.tokenizer)
                    targets = batch["labels"][:, 1:][batch["labels"][:, 1:] != IGNORED]
                    loss = model(**on_device_of(model, batch), use_cache=False, **options).loss.item()
                    sums[number][0] += loss * len(targets)
                    sums[number][1] += len(targets)
                    text_bytes += len(maker.tokenizer.decode(targets, skip_special_tokens=True).encode())
                    advance(share * len(some) / len(rows))
    if not sums:
        raise InputError("The data has no token to predict.")
    losses, counts = torch.tensor(list(sums.values()), dtype=torch.float64).T
    return Scores(losses, counts, text_bytes)
