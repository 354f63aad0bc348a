"""Cuts documents into rows of tokens with labels, and pads rows into batches."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..base_chat import Messages, encode, encode_text, opening, spoken_versions
from ..base_errors import InputError
from ..base_loss import IGNORED
from ..checkpoints.loading import media_processor
from ..checkpoints.source import Source
from ..utils.console import progress
from ..utils.models import context_length, modalities, require_towers
from .documents import Document, has_media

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


def _conversation(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> Iterator[tuple[list[int], list[int]]]:
    for text, _, spans in spoken_versions(tokenizer, messages):
        ids, ends = encode(tokenizer, text)
        yield ids, [id if any(end in span for span in spans) else IGNORED for id, end in zip(ids, ends, strict=True)]


def _text(tokenizer: PreTrainedTokenizerBase, text: str) -> Iterator[tuple[list[int], list[int]]]:
    ids = encode_text(tokenizer, text) + ([] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id])
    yield ids, ids


def make_rows(documents: list[Document], tokenizer: PreTrainedTokenizerBase, seq_len: int) -> list[Row]:
    """Rows of at most `seq_len` tokens, each of one numbered `document`, and begun as the tokenizer begins a text."""
    start, rows = opening(tokenizer), []
    step = seq_len - len(start)
    with progress("Tokenising", len(documents)) as advance:
        for number, document in enumerate(documents):
            versions = _text(tokenizer, document) if isinstance(document, str) else _conversation(tokenizer, document)
            for ids, labels in versions:
                skip = len(start) if ids[: len(start)] == start else 0  # a chat template has written them already
                for at in range(skip, len(ids), step):
                    row = {
                        "input_ids": torch.tensor(start + ids[at : at + step], dtype=torch.int32),
                        "labels": torch.tensor([IGNORED] * len(start) + labels[at : at + step], dtype=torch.int32),
                    }
                    if (row["labels"][1:] != IGNORED).any():
                        rows.append(row | {"document": number})
            advance(1)
    if not rows:
        raise InputError("The data has no token to predict.")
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


def prepare(documents: list[Document], source: Source, seq_len: int | None) -> tuple[list[Row], Callable]:
    """The rows of `documents`, and the function that makes a batch of some.

    A conversation with media is one row, never cut. Its files are checked now, and read again for each batch.
    """
    texts = [x for x in documents if not has_media(x)]
    chats = [x for x in documents if isinstance(x, list) and has_media(x)]
    rows = make_rows(texts, source.tokenizer(), row_length(seq_len, source.config)) if texts else []
    if not chats:
        return rows, collate
    require_towers(source.config, [message for chat in chats for message in chat])
    processor, limit = media_processor(source), seq_len or context_length(source.config)
    read = partial(processor.collate, load_audio_from_video="audio" in modalities(source.config))
    with progress("Checking media", len(chats)) as advance:
        for number, messages in enumerate(chats, len(texts)):
            batch = read([{"messages": messages}])
            if limit and (length := batch["input_ids"].shape[1]) > limit:
                files = [
                    part["path"][:200]
                    for x in messages
                    for part in x["content"]
                    if isinstance(part, dict) and "path" in part
                ]
                raise InputError(f"The conversation with {files[0]} has {length:,} tokens, and the limit is {limit:,}.")
            rows.append(
                {"messages": messages, "document": number}
                | {key: batch[key][-1].int() for key in ("input_ids", "labels")}
            )
            advance(1)

    def collate_mixed(batch: list[Row]) -> Row:
        with_media = [row for row in batch if "messages" in row]
        inputs = read(with_media) if with_media else {"input_ids": [], "labels": []}
        made = [{"input_ids": x, "labels": y} for x, y in zip(inputs["input_ids"], inputs["labels"], strict=True)]
        inputs.pop("attention_mask", None)
        return inputs | collate(
            made + [{k: row[k].long() for k in ("input_ids", "labels")} for row in batch if "messages" not in row]
        )

    return rows, collate_mixed
