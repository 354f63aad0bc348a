"""Cuts documents into rows of tokens with labels, and pads rows into batches."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig

from ..layers_loss import IGNORED
from ..running.loading import context_length
from ..running.prompts import Messages, encode_chat, encode_text, opening, render
from ..support.console import progress
from ..support.errors import InputError
from .data import Document

Row = dict[str, Tensor]
DEFAULT_SEQ_LEN = 512


def row_length(seq_len: int | None, config: PreTrainedConfig) -> int:
    """`seq_len` or its default, within what the model can read."""
    limit = context_length(config)
    if seq_len is None:
        return min(DEFAULT_SEQ_LEN, limit or DEFAULT_SEQ_LEN)
    if seq_len < 4 or seq_len > (limit or seq_len):
        raise InputError(f"seq_len must be at least 4{f' and at most {limit}' if limit else ''}, not {seq_len}.")
    return seq_len


def _conversation(tokenizer: Any, messages: Messages) -> Iterator[tuple[list[int], list[int]]]:
    """Tokens and labels, with labels on the assistant's turns alone. Needs no markup in the chat template.

    A turn is the text that it adds to its prompt. A template that rewrites earlier turns, for instance to drop
    their reasoning, yields the conversation once for each version of it.
    """
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index > 0]
    texts = [render(tokenizer, messages[: turn + 1]) for turn in turns]
    spans = []
    for turn, text, following in zip(turns, texts, [*texts[1:], ""], strict=True):
        prompt = render(tokenizer, messages[:turn], prompt=True)
        spans.append((len(os.path.commonprefix([prompt, text])), len(text)))  # noqa: RUF071
        if not following.startswith(text):
            ids, ends = encode_chat(tokenizer, messages[: turn + 1])
            spoken = (any(start < end <= stop for start, stop in spans) for end in ends)
            yield ids, [id if is_spoken else IGNORED for id, is_spoken in zip(ids, spoken, strict=True)]
            spans = []


def _text(tokenizer: Any, text: str) -> Iterator[tuple[list[int], list[int]]]:
    ids = encode_text(tokenizer, text) + ([] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id])
    yield ids, ids


def make_rows(documents: list[Document], tokenizer: Any, seq_len: int) -> list[Row]:
    """Rows of at most `seq_len` tokens. No row mixes documents, and each begins as the tokenizer begins a text."""
    start, rows = opening(tokenizer), []
    step = seq_len - len(start)
    with progress("Tokenising", len(documents)) as advance:
        for document in documents:
            versions = _text(tokenizer, document) if isinstance(document, str) else _conversation(tokenizer, document)
            for ids, labels in versions:
                skip = len(start) if ids[: len(start)] == start else 0  # a chat template has written them already
                for at in range(skip, len(ids), step):
                    row = {
                        "input_ids": torch.tensor(start + ids[at : at + step], dtype=torch.int32),
                        "labels": torch.tensor([IGNORED] * len(start) + labels[at : at + step], dtype=torch.int32),
                    }
                    if (row["labels"][1:] != IGNORED).any():
                        rows.append(row)
            advance(1)
    if not rows:
        raise InputError("The data has no token to predict.")
    return rows


def collate(rows: list[Row]) -> Row:
    """Pad on the right. A causal model never looks that way, so the batch needs no mask."""
    return {
        key: pad_sequence([row[key] for row in rows], batch_first=True, padding_value=padding).long()
        for key, padding in (("input_ids", 0), ("labels", IGNORED))
    }
