"""Cuts documents into rows of tokens with labels, and pads rows into batches, for training, scoring and fitting.

A document is a text or a conversation. All of a text has labels, except for its prompt if it has one. In a
conversation only the assistant's replies have labels.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, NotRequired, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..base_chat import assistant_spans, bos_ids, encode, encode_text, render_conversation
from ..base_conversation import Conversation, Message, Messages, Tool
from ..base_errors import InputError
from ..base_loss import IGNORED
from ..checkpoints.loading import media_processor
from ..checkpoints.source import Source
from ..utils.models import context_length, modalities, require_in_vocabulary, require_towers
from .forms import Document

DEFAULT_SEQ_LEN = 512
MIN_SEQ_LEN = 4


class TokenRow(TypedDict):
    """One sequence of tokens, unpadded."""

    input_ids: Tensor  # [tokens]
    labels: Tensor  # [tokens], not shifted. IGNORED where nothing is learnt
    document: NotRequired[int]  # the number of the document that it was cut from
    position_ids: NotRequired[Tensor]  # [tokens], only if several documents are packed into the row
    # Only a row with media has these. The processor reads the media again for each batch.
    messages: NotRequired[Messages]
    tools: NotRequired[list[Tool] | None]


# A model's keyword arguments: `input_ids` and `labels` as [rows, tokens], and perhaps `position_ids` or media.
Batch = dict[str, Tensor]


class _LabelledTokens(NamedTuple):
    """A tokenised document, before it is cut into rows."""

    ids: list[int]
    labels: list[int]


def row_length(seq_len: int | None, config: PreTrainedConfig) -> int:
    """The most tokens in a row: `seq_len` if the model can read so many, or by default up to `DEFAULT_SEQ_LEN`."""
    context = context_length(config)
    if seq_len is None:
        return min(DEFAULT_SEQ_LEN, context) if context else DEFAULT_SEQ_LEN
    if seq_len < MIN_SEQ_LEN or (context and seq_len > context):
        upper_bound = f" and at most {context}" if context else ""
        raise InputError(f"seq_len must be at least {MIN_SEQ_LEN}{upper_bound}, not {seq_len}.")
    return seq_len


def make_rows(documents: list[Document], tokenizer: PreTrainedTokenizerBase, seq_len: int) -> list[TokenRow]:
    """Cut documents without media into rows of at most `seq_len` tokens. No row holds parts of two documents."""
    bos = bos_ids(tokenizer)
    rows: list[TokenRow] = []
    for document in documents:
        sequences = _tokenize_chat(tokenizer, document) if document.messages else [_tokenize_text(tokenizer, document)]
        for tokens in sequences:
            rows += _cut_into_rows(tokens, bos, seq_len, document.number)
    return rows


def collate(rows: Sequence[TokenRow]) -> Batch:
    """Pad rows on the right. A causal model never attends to later tokens, so the batch needs no attention mask."""
    input_ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True, padding_value=0)
    labels = pad_sequence([row["labels"] for row in rows], batch_first=True, padding_value=IGNORED)
    batch = {"input_ids": input_ids.long(), "labels": labels.long()}
    if any("position_ids" in row for row in rows):
        # The positions jump where a packed row's padding begins, so the model takes that for one more document.
        batch["position_ids"] = torch.arange(labels.shape[1]).repeat(len(rows), 1)
        for positions, row in zip(batch["position_ids"], rows, strict=True):
            if "position_ids" in row:
                positions[: len(row["position_ids"])] = row["position_ids"]
    return batch


class RowMaker:
    """Makes rows from documents, and batches from rows, with one model's tokenizer and processor.

    A conversation with media is one row, never cut. Its files are checked at once, and read again for each batch.
    """

    def __init__(self, source: Source, seq_len: int | None) -> None:
        self.source = source
        self.seq_len = seq_len
        self.tokenizer = source.tokenizer()

    def rows(self, documents: list[Document], allow_none: bool = False) -> list[TokenRow]:
        """The rows without media, and then those with. Unless `allow_none`, it is an error if there are no rows."""
        config = self.source.config
        without_media = [document for document in documents if not document.has_media]
        rows: list[TokenRow] = []
        if without_media:
            rows += make_rows(without_media, self.tokenizer, row_length(self.seq_len, config))
        rows += [self._media_row(document) for document in documents if document.has_media]
        if not rows and not allow_none:
            raise InputError("The data has no token to predict.")
        largest_id = max((int(row["input_ids"].max()) for row in rows), default=0)
        require_in_vocabulary(largest_id, config)
        return rows

    def collate(self, rows: Sequence[TokenRow]) -> Batch:
        """One batch, in which the rows with media come first."""
        media_rows = [row for row in rows if "messages" in row]
        if not media_rows:
            return collate(rows)

        inputs = self._process_media(media_rows)
        token_rows: list[TokenRow] = []
        for input_ids, labels in zip(inputs["input_ids"], inputs["labels"], strict=True):
            token_rows.append({"input_ids": input_ids, "labels": labels})
        for row in rows:
            if "messages" not in row:
                token_rows.append({"input_ids": row["input_ids"].long(), "labels": row["labels"].long()})
        inputs.update(collate(token_rows))
        inputs.pop("attention_mask", None)

        # Tensors that mark which tokens are media must grow to the batch's shape. 0 marks text.
        batch_size, length = inputs["labels"].shape
        for name, tensor in inputs.items():
            if name.endswith("type_ids"):
                inputs[name] = F.pad(tensor, (0, length - tensor.shape[1], 0, batch_size - tensor.shape[0]))
        return inputs

    @cached_property
    def _process_media(self) -> Callable[[Sequence[object]], Batch]:
        """The processor's collator, which takes dicts with `messages` and `tools`. Text alone never loads it."""
        takes_audio = "audio" in modalities(self.source.config)
        return partial(media_processor(self.source).collate, load_audio_from_video=takes_audio)

    def _media_row(self, document: Document) -> TokenRow:
        with _naming_place(document):
            require_towers(self.source.config, document.messages)
            _require_tools_rendered(self.tokenizer, Conversation(document.messages, document.tools))
            batch = self._process_media([{"messages": document.messages, "tools": document.tools}])
            length = batch["input_ids"].shape[1]
            limit = self.seq_len or context_length(self.source.config)
            if limit and length > limit:
                raise InputError(f"The conversation has {length:,} tokens, and the limit is {limit:,}.")
        # A template that rewrites earlier replies gives several rows. The last is the whole conversation.
        return {
            "messages": document.messages,
            "tools": document.tools,
            "document": document.number,
            "input_ids": batch["input_ids"][-1].int(),
            "labels": batch["labels"][-1].int(),
        }


def _tokenize_text(tokenizer: PreTrainedTokenizerBase, document: Document) -> _LabelledTokens:
    ids = encode_text(tokenizer, document.text)
    if tokenizer.eos_token_id is not None and not document.unfinished:
        ids.append(tokenizer.eos_token_id)
    # A token may span the end of the prompt and the start of the completion. Such a token is learnt.
    prompt_ids = encode_text(tokenizer, document.text[: document.prompt])
    prompt_length = len(os.path.commonprefix([ids, prompt_ids]))  # noqa: RUF071
    return _LabelledTokens(ids, [IGNORED] * prompt_length + ids[prompt_length:])


def _tokenize_chat(tokenizer: PreTrainedTokenizerBase, document: Document) -> Iterator[_LabelledTokens]:
    """One sequence, or several if the chat template rewrites earlier replies, for instance to drop their reasoning."""
    conversation = Conversation(document.messages, document.tools)
    with _naming_place(document):
        _require_tools_rendered(tokenizer, conversation)
        for replies in assistant_spans(tokenizer, conversation):
            encoded = encode(tokenizer, replies.text)
            labels = []
            for token_id, end in zip(encoded.ids, encoded.ends, strict=True):
                is_in_reply = any(end in span for span in replies.spans)
                labels.append(token_id if is_in_reply else IGNORED)
            yield _LabelledTokens(encoded.ids, labels)


def _cut_into_rows(tokens: _LabelledTokens, bos: list[int], seq_len: int, document_number: int) -> Iterator[TokenRow]:
    """Rows that each begin with `bos`. One that has nothing to predict is left out."""
    has_bos = tokens.ids[: len(bos)] == bos  # a chat template may have written it already
    first = len(bos) if has_bos else 0
    step = seq_len - len(bos)
    for start in range(first, len(tokens.ids), step):
        input_ids = bos + tokens.ids[start : start + step]
        labels = [IGNORED] * len(bos) + tokens.labels[start : start + step]
        if any(label != IGNORED for label in labels[1:]):  # nothing predicts a row's first token
            yield {
                "input_ids": torch.tensor(input_ids, dtype=torch.int32),
                "labels": torch.tensor(labels, dtype=torch.int32),
                "document": document_number,
            }


def _require_tools_rendered(tokenizer: PreTrainedTokenizerBase, conversation: Conversation) -> None:
    """Refuse a conversation whose tools or calls the chat template leaves out, since the model would never see them."""

    def renders_the_same(changed: Conversation) -> bool:
        return render_conversation(tokenizer, changed) == render_conversation(tokenizer, conversation)

    if conversation.tools is not None and renders_the_same(replace(conversation, tools=None)):
        raise InputError("The model's chat template leaves out its tools.")
    if any("tool_calls" in message for message in conversation.messages):
        without_calls = [_without_tool_calls(message) for message in conversation.messages]
        if renders_the_same(replace(conversation, messages=without_calls)):
            raise InputError("The model's chat template leaves out its tool calls.")


def _without_tool_calls(message: Message) -> Message:
    message = message.copy()
    message.pop("tool_calls", None)
    return message


@contextmanager
def _naming_place(document: Document) -> Iterator[None]:
    """Put the document's file and line before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{document.where}: {error}") from None
