"""Chooses the passages on which `oblivion scan` compares two models, and scores each model alone on them.

A passage is a conversation, or a piece of a text. Each model reads it as it does in `oblivion eval`: in its own tokens
and chat template, with only the media that it takes, and is scored on the replies alone. Losses are in bits per byte of
text, which can be compared across tokenizers.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..base_errors import InputError
from ..base_loss import IGNORED
from ..checkpoints.loading import fast_precision
from ..checkpoints.source import Source
from ..data.documents import Documents
from ..data.forms import Document
from ..data.rows import Batch, RowMaker, TokenRow
from ..utils.console import note, progress
from ..utils.models import modalities, on_device_of
from .scan_losses import MIN_PASSAGES, Losses, control_log_probs
from .vote_fit import shuffled_passages

PASSAGE_CHARACTERS = 1024  # of a long text. The intervals resample passages, so a few pages must make several
SCORED_SHARE = 0.25  # of the tokens


class Reader:
    """Turns passages into one model's rows of tokens."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.maker = RowMaker(source, None)
        self.media_kinds = modalities(source.config)

    def rows(self, passage: Document, allow_none: bool = False) -> list[TokenRow]:
        """Unless `allow_none`, it is an error if the passage is too long, or has nothing to predict."""
        return self.maker.rows([passage.with_only(self.media_kinds)], allow_none)

    def batches(self, passage: Document) -> Iterator[Batch]:
        """A batch for each of the passage's rows."""
        for row in self.rows(passage):
            yield self.maker.collate([row])


class Passages(NamedTuple):
    """A sample of the data.

    Attributes:
        scored: The passages on which every choice is scored.
        spare: Others, from which the control counts tokens, and on which a vote can be fitted.
        donor_can_read: False if the donor cannot be scored by itself, since it cannot take most of the data.
    """

    scored: list[Document]
    spare: list[Document]
    donor_can_read: bool = True


@dataclass
class Predictions:
    """How likely one model alone found each token that it had to predict in the scored passages.

    Attributes:
        token_ids: [tokens], of all passages, one after another.
        log_probs: [tokens].
        lengths: How many of the tokens each passage has.
        text_bytes: [passages], the size of those tokens as UTF-8 text.
    """

    token_ids: Tensor
    log_probs: Tensor
    lengths: list[int]
    text_bytes: Tensor

    def losses(self, log_probs: Tensor) -> Losses:
        """Bits by passage, for this model's `log_probs` or any others of the same tokens."""
        nats = torch.stack([-passage.sum() for passage in log_probs.double().split(self.lengths)])
        return Losses(nats / math.log(2), self.text_bytes)


def choose_passages(host: Reader, donor: Reader, documents: Documents, tokens: int) -> Passages:
    """Passages from all over the data, with about `tokens` of the host's tokens in all."""
    only_donor_takes_media = documents.has_media and donor.media_kinds > host.media_kinds
    checker = donor if only_donor_takes_media else host
    checker.maker.check(documents)

    passages = _split(host, shuffled_passages(documents.sample(), PASSAGE_CHARACTERS), tokens)
    if not passages.spare:
        raise InputError(f"{documents.name} is too short to fit on one part and score on another. A few pages will do.")
    return _readable_by(donor, passages)


def _split(host: Reader, passages: list[Document], tokens: int) -> Passages:
    """Deal the passages out in turn, so that even small data has both parts, until each part is full."""
    scored: list[Document] = []
    spare: list[Document] = []
    tokens_to_score = SCORED_SHARE * tokens
    tokens_to_spare = tokens - tokens_to_score
    for passage in passages:
        wants_scored = tokens_to_score > 0 or len(scored) < MIN_PASSAGES
        if not wants_scored and tokens_to_spare <= 0:
            break
        length = sum(len(row["input_ids"]) for row in host.rows(passage, allow_none=True))
        if length == 0:
            continue
        if wants_scored and len(scored) <= len(spare):
            scored.append(passage)
            tokens_to_score -= length
        else:
            spare.append(passage)
            tokens_to_spare -= length
    return Passages(scored, spare)


def _readable_by(donor: Reader, passages: Passages) -> Passages:
    """Leave out what the donor cannot read, such as tools that its template lacks. If that is most, leave it out."""
    problems = []

    def is_readable(passage: Document) -> bool:
        try:
            donor.rows(passage)
        except InputError as error:
            problems.append(error)
            return False
        return True

    scored = [passage for passage in passages.scored if is_readable(passage)]
    spare = [passage for passage in passages.spare if is_readable(passage)]
    if not problems:
        return passages
    count = len(passages.scored) + len(passages.spare)
    summary = f"{donor.source.credit} cannot read {len(problems):,} of the {count:,} passages that were drawn"
    if 2 * len(scored) <= len(passages.scored):
        note(f"{summary}, so it is not tried alone, or as the host. {problems[0]}")
        return passages._replace(donor_can_read=False)
    note(f"{summary}, so those are left out. {problems[0]}")
    return Passages(scored, spare)


def predict(model: PreTrainedModel, reader: Reader, passages: list[Document]) -> Predictions:
    """Run the model by itself."""
    token_ids = []
    log_probs = []
    with progress(f"Scoring {reader.source.credit}", len(passages)) as advance:
        for passage in passages:
            batches = list(reader.batches(passage))
            token_ids.append(torch.cat([_labels(batch["labels"]) for batch in batches]))
            log_probs += [_label_log_probs(model, batch) for batch in batches]
            advance(1)
    texts = [reader.maker.tokenizer.decode(ids, skip_special_tokens=True) for ids in token_ids]
    return Predictions(
        token_ids=torch.cat(token_ids),
        log_probs=torch.cat(log_probs),
        lengths=[len(ids) for ids in token_ids],
        text_bytes=torch.tensor([len(text.encode()) for text in texts], dtype=torch.float64),
    )


def control_losses(predictions: Predictions, reader: Reader, spare: list[Document]) -> Losses:
    """The losses of the model when it is mixed with how often each token is to be predicted in the spare passages."""
    counts = torch.zeros(reader.source.config.get_text_config().vocab_size)
    for passage in spare:
        for row in reader.rows(passage):
            counts += _labels(row["labels"]).bincount(minlength=len(counts))
    return predictions.losses(control_log_probs(predictions.log_probs, predictions.token_ids, counts))


def _labels(labels: Tensor) -> Tensor:
    """The tokens to predict in a row or a batch, [tokens]. Nothing predicts a row's first token."""
    targets = labels[..., 1:]
    return targets[targets != IGNORED].long()


def _label_log_probs(model: PreTrainedModel, batch: Batch) -> Tensor:
    """The log-probability of each of `_labels`. The head runs only where there is one, which spares a long prompt."""
    inputs = on_device_of(model, batch)
    targets = inputs.pop("labels")[:, 1:]
    columns = (targets != IGNORED).any(0).nonzero().flatten()
    with fast_precision(model):
        logits = model(**inputs, use_cache=False, logits_to_keep=columns.cpu()).logits
    targets = targets[:, columns].to(logits.device)
    has_label = targets != IGNORED
    log_probs = logits[has_label].log_softmax(-1, torch.float32)
    return log_probs.gather(1, targets[has_label][:, None]).flatten().cpu()
