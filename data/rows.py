"""Cuts documents into rows of tokens with labels, and pads rows into batches."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..base_chat import encode, encode_text, opening, render, spoken_versions
from ..base_errors import InputError
from ..base_loss import IGNORED
from ..checkpoints.loading import media_processor
from ..checkpoints.source import Source
from ..utils.models import context_length, modalities, require_known, require_towers
from .forms import Document

Row = dict[str, Any]
DEFAULT_SEQ_LEN = 512


def row_length(seq_len: int | None, config: PreTrainedConfig) -> int:
    """`seq_len` or its default, within what the model can read."""
    limit = context_length(config)
    if seq_len is None:
        return min(DEFAULT_SEQ_LEN, limit or DEFAULT_SEQ_LEN)
    if seq_len < 4 or seq_len > (limit or seq_len):
        raise InputError(f"seq_len must be at least 4{f' and at most {limit}' if limit else ''}, not {seq_len}.")
    return seq_len


def _require_tools(tokenizer: PreTrainedTokenizerBase, document: Document) -> None:
    """Refuse a conversation whose tools or calls the chat template leaves out, since the model would never see them."""
    plain = [{key: x for key, x in message.items() if key != "tool_calls"} for message in document.messages]
    fewer = {"its tools": (document.messages, None), "its tool calls": (plain, document.tools)}
    for what, (messages, tools) in fewer.items():
        if (messages, tools) != (document.messages, document.tools):
            texts = render(tokenizer, messages, tools=tools), render(tokenizer, document.messages, tools=document.tools)
            if texts[0] == texts[1]:
                raise InputError(f"The model's chat template leaves out {what}.")


def _conversation(tokenizer: PreTrainedTokenizerBase, document: Document) -> Iterator[tuple[list[int], list[int]]]:
    with _naming(document):
        _require_tools(tokenizer, document)
        for text, _, spans in spoken_versions(tokenizer, document.messages, tools=document.tools):
            ids, ends = encode(tokenizer, text)
            yield (
                ids,
                [id if any(end in span for span in spans) else IGNORED for id, end in zip(ids, ends, strict=True)],
            )


@contextmanager
def _naming(document: Document) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{document.where}: {error}") from None


def _text(tokenizer: PreTrainedTokenizerBase, document: Document) -> Iterator[tuple[list[int], list[int]]]:
    end = [] if tokenizer.eos_token_id is None or document.unfinished else [tokenizer.eos_token_id]
    ids, prompt = encode_text(tokenizer, document.text) + end, encode_text(tokenizer, document.text[: document.prompt])
    shared = len(os.path.commonprefix([ids, prompt]))  # noqa: RUF071
    yield ids, [IGNORED] * shared + ids[shared:]


def make_rows(documents: list[Document], tokenizer: PreTrainedTokenizerBase, seq_len: int) -> list[Row]:
    """Rows of at most `seq_len` tokens, each of one numbered `document`, and begun as the tokenizer begins a text."""
    start, rows = opening(tokenizer), []
    step = seq_len - len(start)
    for document in documents:
        for ids, labels in (_conversation if document.messages else _text)(tokenizer, document):
            skip = len(start) if ids[: len(start)] == start else 0  # a chat template has written them already
            for at in range(skip, len(ids), step):
                own = {
                    "input_ids": start + ids[at : at + step],
                    "labels": [IGNORED] * len(start) + labels[at : at + step],
                }
                if any(label != IGNORED for label in own["labels"][1:]):
                    tensors = {name: torch.tensor(x, dtype=torch.int32) for name, x in own.items()}
                    rows.append(tensors | {"document": document.number})
    return rows


def collate(rows: list[Row]) -> Row:
    """Pad on the right. A causal model never looks that way, so the batch needs no mask."""
    batch = {
        key: pad_sequence([row[key] for row in rows], batch_first=True, padding_value=padding).long()
        for key, padding in (("input_ids", 0), ("labels", IGNORED))
    }
    if any("position_ids" in row for row in rows):  # packed rows, whose padding makes one more document
        batch["position_ids"] = torch.arange(batch["labels"].shape[1]).repeat(len(rows), 1)
        for positions, row in zip(batch["position_ids"], rows, strict=True):
            if "position_ids" in row:
                positions[: len(row["position_ids"])] = row["position_ids"]
    return batch


class RowMaker:
    """Makes the rows of documents for one model, and batches of those.

    A conversation with media is one row, never cut. Its files are checked at once, and read again for each batch.
    """

    def __init__(self, source: Source, seq_len: int | None) -> None:
        self.source, self.seq_len, self.tokenizer = source, seq_len, source.tokenizer()

    @cached_property
    def read_media(self) -> Callable[[list[Row]], Row]:
        """The processor's collator."""
        sound = "audio" in modalities(self.source.config)
        return partial(media_processor(self.source).collate, load_audio_from_video=sound)

    def rows(self, documents: list[Document], allow_none: bool = False) -> list[Row]:
        """Those of texts come first."""
        config, texts = self.source.config, [x for x in documents if not x.has_media]
        rows = make_rows(texts, self.tokenizer, row_length(self.seq_len, config)) if texts else []
        rows += [self._with_media(document) for document in documents if document.has_media]
        if not (rows or allow_none):
            raise InputError("The data has no token to predict.")
        require_known(max((int(row["input_ids"].max()) for row in rows), default=0), config)
        return rows

    def _with_media(self, document: Document) -> Row:
        row = {"messages": document.messages, "tools": document.tools, "document": document.number}
        with _naming(document):
            require_towers(self.source.config, document.messages)
            _require_tools(self.tokenizer, document)
            batch, limit = self.read_media([row]), self.seq_len or context_length(self.source.config)
            if limit and (length := batch["input_ids"].shape[1]) > limit:
                raise InputError(f"The conversation has {length:,} tokens, and the limit is {limit:,}.")
        return row | {key: batch[key][-1].int() for key in ("input_ids", "labels")}

    def collate(self, rows: list[Row]) -> Row:
        """One batch, with the rows that hold media first."""
        if not (with_media := [row for row in rows if "messages" in row]):
            return collate(rows)
        inputs = self.read_media(with_media)
        made = [{"input_ids": x, "labels": y} for x, y in zip(inputs["input_ids"], inputs["labels"], strict=True)]
        plain = [{key: row[key].long() for key in ("input_ids", "labels")} for row in rows if "messages" not in row]
        batch = collate(made + plain)
        for name in [name for name in inputs if name.endswith("type_ids")]:
            more = (batch["labels"].shape[n] - inputs[name].shape[n] for n in (1, 0))
            inputs[name] = F.pad(inputs[name], [side for count in more for side in (0, count)])
        inputs.pop("attention_mask", None)
        return inputs | batch
