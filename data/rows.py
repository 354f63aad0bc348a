"""Turns documents into rows of tokens with labels, and pads rows into batches, for training, scoring and fitting.

A document is a text or a conversation. All of a text has labels, except for its prompt if it has one. In a
conversation only the assistant's replies have labels.

A plain text is cut into as many rows as it needs. A conversation, or a prompt with its completion, is never cut, since
a reply means nothing without its question. If it is too long, it is skipped, and `RowMaker.check` tells the user.
"""

import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, NotRequired, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..base_chat import bos_ids, encode, encode_raw, encode_text
from ..base_conversation import Conversation, Message, Messages, Tool
from ..base_errors import InputError
from ..base_loss import IGNORED
from ..base_replies import ChatVersion, ReplyFinder
from ..checkpoints.loading import media_processor
from ..checkpoints.source import Source
from ..utils.console import note, progress
from ..utils.models import context_length, host_of, modalities, require_in_vocabulary, require_towers
from .documents import Documents
from .forms import Document

DEFAULT_SEQ_LEN = 512
MIN_SEQ_LEN = 4
MAX_SKIPPED_SHARE = 0.1  # if more of the documents than this are too long, the command stops
PLACEHOLDER_FIELDS = ("image_token_id", "video_token_id", "audio_token_id")  # of a config


class TokenRow(TypedDict):
    """One sequence of tokens, unpadded."""

    input_ids: Tensor  # [tokens]
    labels: Tensor  # [tokens], not shifted. IGNORED where nothing is learnt
    document: NotRequired[int]  # the number of the document that it was cut from
    position_ids: NotRequired[Tensor]  # [tokens], only if several documents are packed into the row
    # Only a row with media has these. The processor reads the media again for each batch.
    messages: NotRequired[Messages]
    tools: NotRequired[list[Tool] | None]
    chat_template_kwargs: NotRequired[dict[str, Any]]
    versions: NotRequired[int]  # how many rows of a batch it becomes


# A model's keyword arguments: `input_ids` and `labels` as [rows, tokens], and perhaps `position_ids` or media.
Batch = dict[str, Tensor]


class _LabelledTokens(NamedTuple):
    """A tokenised document, before it is cut into rows."""

    ids: list[int]
    labels: list[int]


class _TooLong(NamedTuple):
    """A document that may not be cut, and does not fit a row."""

    place: str
    tokens: int


def row_length(seq_len: int | None, config: PreTrainedConfig) -> int:
    """The length to which text is cut and packed: `seq_len` if the model reads so many, or up to `DEFAULT_SEQ_LEN`."""
    context = context_length(config)
    if seq_len is None:
        return min(DEFAULT_SEQ_LEN, context) if context else DEFAULT_SEQ_LEN
    if seq_len < MIN_SEQ_LEN or (context and seq_len > context):
        upper_bound = f" and at most {context}" if context else ""
        raise InputError(f"seq_len must be at least {MIN_SEQ_LEN}{upper_bound}, not {seq_len}.")
    return seq_len


def make_rows(documents: list[Document], tokenizer: PreTrainedTokenizerBase, seq_len: int) -> list[TokenRow]:
    """The rows of at most `seq_len` tokens for documents without media, from a tokenizer alone."""
    encoder = _DocumentEncoder(tokenizer, text_length=seq_len, max_length=seq_len)
    rows: list[TokenRow] = []
    for document in documents:
        with _naming_place(document):
            document_rows = encoder.rows(document)
        if _longest(document_rows) <= seq_len:
            rows += document_rows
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


def document_numbers(rows: Sequence[TokenRow]) -> list[int]:
    """The document of each row of the batch that `RowMaker.collate` makes of these rows, which are not packed."""
    numbers = []
    for row in sorted(rows, key=lambda row: "messages" not in row):
        numbers += [row["document"]] * row.get("versions", 1)
    return numbers


class RowMaker:
    """Makes rows from documents, and batches from rows, with one model's tokenizer and processor.

    A conversation with media is one row. Its files are checked at once, and read again for each batch.

    Args:
        seq_len: The most tokens in any row. If None, plain text is cut as `row_length` says, and a conversation may
            be as long as the model's context.
    """

    def __init__(self, source: Source, seq_len: int | None) -> None:
        self.source = source
        self.seq_len = seq_len
        self.tokenizer = source.shared_tokenizer

    @property
    def max_length(self) -> int:
        """The most tokens in a row that is never cut, such as a conversation."""
        return self.seq_len or context_length(self.source.config) or sys.maxsize

    def check(self, documents: Documents) -> None:
        """Go through all the documents once, so that no call of `rows` can fail or skip one without the user knowing.

        This raises for any document that the model cannot take. It reports those that are too long, and raises if they
        are many. It renders each conversation and opens its media, but tokenises only where the result is in doubt.
        """
        too_long = []
        with progress("Checking the data", 1) as advance:
            for window in documents.windows():
                for document in documents.read(window):
                    if self._surely_fits(document):
                        continue
                    length = _longest(self._document_rows(document))
                    if length > self.max_length:
                        too_long.append(_TooLong(_place(document), length))
                advance(documents.share(window))

        if len(too_long) > MAX_SKIPPED_SHARE * documents.count:
            raise InputError(self._describe_too_long(too_long, documents.count))
        if too_long:
            note(f"Skipped: {self._describe_too_long(too_long, documents.count)}")

    def rows(self, documents: list[Document], allow_none: bool = False) -> list[TokenRow]:
        """The rows without media, and then those with. No row holds parts of two documents.

        Documents that are too long are skipped. Unless `allow_none`, it is an error if there are no rows.
        """
        rows: list[TokenRow] = []
        too_long = []
        for document in sorted(documents, key=lambda document: document.has_media):
            document_rows = self._document_rows(document)
            length = _longest(document_rows)
            if length <= self.max_length:
                rows += document_rows
            else:
                too_long.append(_TooLong(_place(document), length))

        if rows or allow_none:
            return rows
        if too_long:
            raise InputError(self._describe_too_long(too_long, len(documents)))
        raise InputError("The data has no token to predict.")

    def can_read(self, document: Document) -> bool:
        """Whether the document suits the model's chat template and towers, and fits a row."""
        try:
            return bool(self.rows([document]))
        except InputError:
            return False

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

    @cached_property
    def _encoder(self) -> "_DocumentEncoder":
        config = self.source.config
        placeholder_ids = {getattr(host_of(config), name, None) for name in PLACEHOLDER_FIELDS}
        return _DocumentEncoder(self.tokenizer, row_length(self.seq_len, config), self.max_length, placeholder_ids)

    @cached_property
    def _unknown_tokens(self) -> set[str]:
        """The tokens that the tokenizer has and the model lacks. Usually there are none, or a few added ones."""
        vocab_size = self.source.config.get_text_config().vocab_size
        return {token for token, token_id in self.tokenizer.get_vocab().items() if token_id >= vocab_size}

    @cached_property
    def _lacks_ordinary_tokens(self) -> bool:
        """Whether any of the unknown tokens is not an added one, so that a search of the text could miss it."""
        return not self._unknown_tokens <= set(self.tokenizer.get_added_vocab())

    def _surely_fits(self, document: Document) -> bool:
        """Whether the document is known, without tokenising it, to fit a row and to have no unknown token."""
        encoder = self._encoder
        if document.has_media or self._lacks_ordinary_tokens:
            return False
        if document.messages:
            with _naming_place(document):
                texts = [str(version.text) for version in encoder.chat_versions(document)]
        else:
            texts = [self.tokenizer.decode(encoder.bos) + document.text + (self.tokenizer.eos_token or "")]

        for text in texts:
            # A token stands for a byte at least. Only the space that some tokenizers put before a text has none.
            could_be_too_long = len(text.encode()) + 1 > self.max_length
            if could_be_too_long and (document.messages or document.prompt):
                return False
            if any(token in text for token in self._unknown_tokens):
                return False
        return True

    def _document_rows(self, document: Document) -> list[TokenRow]:
        """The rows of one document, however long."""
        with _naming_place(document):
            rows = [self._media_row(document)] if document.has_media else self._encoder.rows(document)
            largest_id = max((int(row["input_ids"].max()) for row in rows), default=0)
            require_in_vocabulary(largest_id, self.source.config)
        return rows

    def _media_row(self, document: Document) -> TokenRow:
        conversation = _conversation_of(document)
        template_options = dict(conversation.template_options)
        require_towers(self.source.config, document.messages)
        _require_tools_rendered(self._encoder.finder, conversation)
        sample = {"messages": document.messages, "tools": document.tools, "chat_template_kwargs": template_options}
        batch = self._process_media([sample])
        # A template that rewrites earlier replies gives several rows, padded to one length. The last has every turn.
        return {
            "messages": document.messages,
            "tools": document.tools,
            "chat_template_kwargs": template_options,
            "versions": len(batch["input_ids"]),
            "document": document.number,
            "input_ids": batch["input_ids"][-1].int(),
            "labels": batch["labels"][-1].int(),
        }

    def _describe_too_long(self, too_long: list[_TooLong], document_count: int) -> str:
        """How many documents do not fit, and the `seq_len` that would hold them."""
        context = context_length(self.source.config) or sys.maxsize
        longest = max(too_long, key=lambda document: document.tokens)
        lengths_within_context = [document.tokens for document in too_long if document.tokens <= context]
        sentences = [
            f"{len(too_long):,} of {document_count:,} documents do not fit a row, and a reply is never cut from its "
            f"prompt. The longest, {longest.place}, has {longest.tokens:,} tokens, and the limit is "
            f"{self.max_length:,}."
        ]
        if lengths_within_context:
            sentences.append(
                f"--seq-len {max(lengths_within_context)} would hold {len(lengths_within_context):,} more."
            )
        if longest.tokens > context:
            sentences.append(f"The model reads at most {context:,} tokens, so shorten those that have more.")
        return " ".join(sentences)


class _DocumentEncoder:
    """Tokenises and labels documents without media.

    Args:
        text_length: The length of the rows into which a plain text is cut.
        max_length: The length up to which a text in the chat format stays whole.
        placeholder_ids: The tokens that stand for media. A text has no media, so there they are spelt out.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        text_length: int,
        max_length: int,
        placeholder_ids: Collection[int | None] = (),
    ) -> None:
        self.tokenizer = tokenizer
        self.text_length = text_length
        self.max_length = max_length
        self.placeholder_ids = placeholder_ids
        self.bos = bos_ids(tokenizer)
        self.added_ids = set(tokenizer.added_tokens_decoder)
        self.finder = ReplyFinder(tokenizer)

    def rows(self, document: Document) -> list[TokenRow]:
        """The document's rows, which may be longer than `max_length`. One that has nothing to predict is left out."""
        if document.messages:
            sequences = [self._label_replies(version) for version in self.chat_versions(document)]
        else:
            tokens = self._label_text(document)
            stays_whole = document.prompt or self._is_rendered_chat(tokens.ids)
            sequences = [tokens] if stays_whole else list(self._cut(tokens))

        rows: list[TokenRow] = []
        for ids, labels in sequences:
            if any(label != IGNORED for label in labels[1:]):  # nothing predicts a row's first token
                input_ids = torch.tensor(ids, dtype=torch.int32)
                label_ids = torch.tensor(labels, dtype=torch.int32)
                rows.append({"input_ids": input_ids, "labels": label_ids, "document": document.number})
        return rows

    def chat_versions(self, document: Document) -> list[ChatVersion]:
        """One text, or several if the chat template rewrites earlier replies, for instance to drop their reasoning."""
        conversation = _conversation_of(document)
        _require_tools_rendered(self.finder, conversation)
        return self.finder.versions(conversation)

    def _label_replies(self, version: ChatVersion) -> _LabelledTokens:
        """The tokens are those that the server would give the model, so BOS is there only if the template writes it."""
        encoded = encode(self.tokenizer, version.text)
        labels = []
        for token_id, end in zip(encoded.ids, encoded.ends, strict=True):
            is_in_reply = any(end in span for span in version.spans)
            labels.append(token_id if is_in_reply else IGNORED)
        return _LabelledTokens(encoded.ids, labels)

    def _label_text(self, document: Document) -> _LabelledTokens:
        ids = self._encode(document.text)
        eos_token = self.tokenizer.eos_token
        if eos_token and not document.unfinished and not document.text.rstrip().endswith(eos_token):
            ids.append(self.tokenizer.eos_token_id)
        # A token may span the end of the prompt and the start of the completion. Such a token is learnt.
        prompt_ids = self._encode(document.text[: document.prompt]) if document.prompt else self.bos
        prompt_length = len(os.path.commonprefix([ids, prompt_ids]))  # noqa: RUF071
        return _LabelledTokens(ids, [IGNORED] * prompt_length + ids[prompt_length:])

    def _encode(self, text: str) -> list[int]:
        ids = []
        for token_id in encode_raw(self.tokenizer, text):
            if token_id in self.placeholder_ids and token_id in self.added_ids:
                ids += encode_text(self.tokenizer, self.tokenizer.decode([token_id]))
            else:
                ids.append(token_id)
        return ids

    def _is_rendered_chat(self, ids: list[int]) -> bool:
        """Whether a text fits one row, begins with markup and holds the end of a turn, as a template's output does."""
        body = ids[len(self.bos) :]
        if not body or len(ids) > self.max_length:
            return False
        return body[0] in self.added_ids and self.finder.turn_ends.after_text in body

    def _cut(self, tokens: _LabelledTokens) -> Iterator[_LabelledTokens]:
        """Pieces of at most `text_length` tokens that each begin with BOS."""
        bos_labels = [IGNORED] * len(self.bos)
        step = self.text_length - len(self.bos)
        for start in range(len(self.bos), len(tokens.ids), step):
            piece = slice(start, start + step)
            yield _LabelledTokens(self.bos + tokens.ids[piece], bos_labels + tokens.labels[piece])


def _conversation_of(document: Document) -> Conversation:
    return Conversation(document.messages, document.tools, document.template_options)


def _longest(rows: list[TokenRow]) -> int:
    return max((len(row["input_ids"]) for row in rows), default=0)


def _require_tools_rendered(finder: ReplyFinder, conversation: Conversation) -> None:
    """Refuse a conversation whose tools or calls the chat template leaves out, since the model would never see them."""

    def renders_the_same(changed: Conversation) -> bool:
        text = finder.render(conversation)
        try:
            return finder.render(changed) == text
        except InputError:  # a template may refuse the result of a call that was never made
            return False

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


def _place(document: Document) -> str:
    """Where the user finds the document. `Documents` keeps the file and line of conversations only."""
    return document.where or f"document {document.number + 1:,}"


@contextmanager
def _naming_place(document: Document) -> Iterator[None]:
    """Put the document's file and line before the message of any `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{_place(document)}: {error}") from None
