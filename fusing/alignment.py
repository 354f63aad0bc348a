"""Tokenizes the same texts for two models, and finds the positions at which the two can be compared.

The models are the host, which a fusion is built on, and a donor, which is fused into it. Their tokenizers may differ.
Wherever a host token ends on the same character as a donor token, both models have read the same prefix of the text,
and the two positions are "aligned". `fuse` and `scan` fit and score at those positions.
"""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..base_errors import InputError
from ..checkpoints.source import Source
from ..data.forms import Document
from ..utils.models import context_length

# Documents are cut into texts of about the length of a training row, so that a fit sees the positions it will serve.
TEXT_CHARACTERS = 2048


class Targets(NamedTuple):
    """Positions in a text, and the id of the token that follows each."""

    positions: list[int]
    next_ids: list[int]


class SharedTargets(NamedTuple):
    """The same next-token predictions, in the host's tokens and in the donor's. Losses on them are comparable."""

    host: Targets
    donor: Targets


@dataclass
class AlignedText:
    """One text in both vocabularies. `host_positions[n]` is aligned with `donor_positions[n]`."""

    host_ids: list[int]
    donor_ids: list[int]
    host_positions: list[int]
    donor_positions: list[int]

    def shared_targets(self) -> SharedTargets:
        """The aligned positions whose next tokens are aligned too, and so spell the same characters."""
        host = Targets([], [])
        donor = Targets([], [])
        aligned = zip(self.host_positions, self.donor_positions, strict=True)
        for (host_position, donor_position), (host_next, donor_next) in itertools.pairwise(aligned):
            if host_next == host_position + 1 and donor_next == donor_position + 1:
                host.positions.append(host_position)
                host.next_ids.append(self.host_ids[host_next])
                donor.positions.append(donor_position)
                donor.next_ids.append(self.donor_ids[donor_next])
        return SharedTargets(host, donor)


def align_texts(host: Source, donor: Source, documents: list[Document], tokens: int) -> list[AlignedText]:
    """Texts from all over the documents, with `tokens` aligned positions in all, or as many as there are."""
    host_tokenizer = host.shared_tokenizer
    donor_tokenizer = donor.shared_tokenizer
    texts = []
    remaining = tokens
    for text in _shuffled_texts(documents):
        host_ids, host_ends = _tokenize(host_tokenizer, text, context_length(host.config))
        donor_ids, donor_ends = _tokenize(donor_tokenizer, text, context_length(donor.config))
        shared_ends = sorted(host_ends.keys() & donor_ends.keys())[:remaining]
        if not shared_ends:
            continue
        host_positions = [host_ends[end] for end in shared_ends]
        donor_positions = [donor_ends[end] for end in shared_ends]
        texts.append(AlignedText(host_ids, donor_ids, host_positions, donor_positions))
        remaining -= len(shared_ends)
        if remaining == 0:
            break
    if not texts:
        raise InputError(f"The tokens of {host.name} and {donor.name} never end at the same place in the data.")
    return texts


def count_host_tokens(texts: list[AlignedText], vocab_size: int) -> Tensor:
    """How often each of the host's tokens occurs in the texts, [vocab_size]."""
    ids = [token_id for text in texts for token_id in text.host_ids]
    return torch.tensor(ids).bincount(minlength=vocab_size)


def _shuffled_texts(documents: list[Document]) -> Iterator[str]:
    """The documents cut into texts of `TEXT_CHARACTERS`, in a random order that is the same on every run."""
    starts = []
    for document in documents:
        text = document.plain_text
        starts += [(text, start) for start in range(0, len(text), TEXT_CHARACTERS)]
    random.Random(0).shuffle(starts)
    for text, start in starts:
        yield text[start : start + TEXT_CHARACTERS]


def _tokenize(tokenizer: PreTrainedTokenizerBase, text: str, limit: int | None) -> tuple[list[int], dict[int, int]]:
    """The first `limit` token ids of `text`, and a map from a character offset to the position that ends there."""
    encoded = tokenizer(text, return_offsets_mapping=True, split_special_tokens=True, verbose=False)
    ids = encoded.input_ids[:limit]
    # The bytes of one character may be several tokens with the same end. The last has read the whole character.
    last_positions = {end: position for position, (_, end) in enumerate(encoded.offset_mapping)}
    # Tokens that the tokenizer adds, such as BOS, end at 0.
    return ids, {end: position for end, position in last_positions.items() if end > 0 and position < len(ids)}
