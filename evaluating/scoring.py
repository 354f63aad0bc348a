"""Measures a model's loss on rows of tokens, summed by document, for `eval` and for judging a training run."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import PreTrainedModel

from ..base_errors import InputError
from ..base_loss import IGNORED
from ..data.documents import Documents
from ..data.forms import Document
from ..data.rows import Batch, RowMaker, TokenRow
from ..fast.switch import WITHOUT_CUDNN
from ..utils.console import progress
from ..utils.models import on_device_of
from ..utils.statistics import Estimate, mean_and_interval


class RowWindow(NamedTuple):
    """As many rows as are tokenised at one time, and their share of all the data."""

    rows: list[TokenRow]
    share: float


@dataclass
class DocumentLoss:
    """A model's summed loss on one document."""

    nats: float = 0.0
    tokens: int = 0
    text_bytes: int = 0  # the size of those tokens as UTF-8 text


@dataclass
class Scores:
    """A model's results on some documents.

    Attributes:
        losses: Each document's summed loss, in nats.
        counts: How many tokens each sum is over.
        text_bytes: The size of all those tokens as UTF-8 text.
    """

    losses: Tensor
    counts: Tensor
    text_bytes: int

    @classmethod
    def of(cls, documents: Sequence[DocumentLoss]) -> "Scores":
        """Gather the losses of some documents."""
        return cls(
            losses=torch.tensor([document.nats for document in documents], dtype=torch.float64),
            counts=torch.tensor([document.tokens for document in documents], dtype=torch.float64),
            text_bytes=sum(document.text_bytes for document in documents),
        )

    def mean_loss(self) -> Estimate:
        """The loss in nats per token."""
        return mean_and_interval(self.losses, self.counts)

    def excess_over(self, other: "Scores") -> Estimate:
        """How far the loss per token is above `other`'s, which must be on the same tokens."""
        return mean_and_interval(self.losses - other.losses, self.counts)

    @property
    def bits_per_byte(self) -> float:
        """The loss in a unit that can be compared across tokenizers."""
        return self.losses.sum().item() / math.log(2) / max(1, self.text_bytes)


def tokenize_windows(
    documents: Documents, maker: RowMaker, transform: Callable[[Document], Document] | None = None
) -> Iterator[RowWindow]:
    """The rows of all the documents, as many at a time as fit in memory. `transform` is applied to each document."""
    for window in documents.windows():
        in_window = documents.read(window)
        if transform is not None:
            in_window = [transform(document) for document in in_window]
        yield RowWindow(maker.rows(in_window, allow_none=True), documents.share(window))


def score(
    model: PreTrainedModel,
    maker: RowMaker,
    windows: Iterable[RowWindow],
    label: str,
    batch_size: int = 4,
    **model_options: Any,
) -> Scores:
    """Score every labelled token, under a progress bar called `label`."""
    losses = sum_by_document(partial(mean_loss, model, **model_options), maker, windows, label, batch_size)
    if not losses:
        raise InputError("The data has no token to predict.")
    return Scores.of(list(losses.values()))


def sum_by_document(
    loss_of: Callable[[Batch], float], maker: RowMaker, windows: Iterable[RowWindow], label: str, batch_size: int
) -> dict[int, DocumentLoss]:
    """Each document's loss, by its number. `loss_of` gives a batch's loss, averaged over its labels."""
    losses: dict[int, DocumentLoss] = defaultdict(DocumentLoss)
    with progress(label, 1) as advance:
        for window in windows:
            for rows in _batches_within_documents(window.rows, batch_size):
                batch = maker.collate(rows)
                next_labels = batch["labels"][:, 1:]
                targets = next_labels[next_labels != IGNORED]

                loss = losses[rows[0]["document"]]
                loss.nats += loss_of(batch) * len(targets)
                loss.tokens += len(targets)
                loss.text_bytes += len(maker.tokenizer.decode(targets, skip_special_tokens=True).encode())
                advance(window.share * len(rows) / len(window.rows))
    return dict(losses)


@torch.no_grad()
def mean_loss(model: PreTrainedModel, batch: Batch, **model_options: Any) -> float:
    """The model's own loss on a batch, without logits that nothing needs."""
    inputs = on_device_of(model, batch)
    is_text = batch.keys() == {"input_ids", "labels"}
    if hasattr(model, "fast_paths"):
        # Our models compute the loss from their hidden states, so this limits only the logits that they return.
        inputs["logits_to_keep"] = 1
    elif is_text and "logits_to_keep" in inspect.signature(model.forward).parameters:
        # A stock model pairs the logits that it keeps with the labels that it is given, so both can skip the prompt.
        first_logit = int((batch["labels"][:, 1:] != IGNORED).any(dim=0).int().argmax())
        inputs["labels"] = inputs["labels"][:, first_logit:]
        inputs["logits_to_keep"] = inputs["labels"].shape[1]
    with sdpa_kernel(WITHOUT_CUDNN):
        return model(**inputs, use_cache=False, **model_options).loss.item()


def _batches_within_documents(rows: list[TokenRow], batch_size: int) -> Iterator[list[TokenRow]]:
    """No batch mixes documents, so the model's own mean loss can be credited to one."""
    for _, group in groupby(rows, key=lambda row: row["document"]):
        document_rows = list(group)
        for start in range(0, len(document_rows), batch_size):
            yield document_rows[start : start + batch_size]
