"""Two models read the same text, and their residual streams are compared.

Wherever one of the host's tokens ends on the same character as one of the donor's, the two have read the same prefix.
"""

import itertools
import random
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..base_errors import InputError
from ..base_families import find_layers
from ..checkpoints.source import Source
from ..data.forms import Document
from ..oblivion_block import stream_of
from ..utils.models import context_length, input_device

TEXT_CHARACTERS = 2048  # about a row of training, so that a stitch meets the positions that it will serve


@dataclass
class AlignedText:
    """One text in both vocabularies. Token `host_at[n]` of the host ends with token `donor_at[n]` of the donor."""

    host_ids: list[int]
    donor_ids: list[int]
    host_at: list[int]
    donor_at: list[int]


def _token_ends(tokenizer: PreTrainedTokenizerBase, limit: int | None, text: str) -> tuple[list[int], dict[int, int]]:
    """The tokens of `text`, and for each character offset the last token that ends there."""
    encoded = tokenizer(text, return_offsets_mapping=True, split_special_tokens=True, verbose=False)
    ids, last = encoded.input_ids[:limit], {end: index for index, (_, end) in enumerate(encoded.offset_mapping)}
    return ids, {end: index for end, index in last.items() if end > 0 and index < len(ids)}


def align_texts(host: Source, donor: Source, documents: list[Document], tokens: int) -> list[AlignedText]:
    """Texts from all over the documents, with `tokens` matched tokens between them, or as many as there are."""
    readers = [(parent.tokenizer(), context_length(parent.config)) for parent in (host, donor)]
    texts = []
    for text in _pieces(documents):
        (host_ids, host_ends), (donor_ids, donor_ends) = (_token_ends(*reader, text) for reader in readers)
        if ends := sorted(host_ends.keys() & donor_ends.keys())[:tokens]:
            host_at, donor_at = [host_ends[end] for end in ends], [donor_ends[end] for end in ends]
            texts.append(AlignedText(host_ids, donor_ids, host_at, donor_at))
        if not (tokens := tokens - len(ends)):
            break
    if not texts:
        raise InputError(f"The data has no token that {host.name} and {donor.name} end alike.")
    return texts


def _pieces(documents: list[Document]) -> Iterator[str]:
    starts = [(text, at) for text in (x.words for x in documents) for at in range(0, len(text), TEXT_CHARACTERS)]
    random.Random(0).shuffle(starts)
    return (text[at : at + TEXT_CHARACTERS] for text, at in starts)


def shared_targets(aligned: AlignedText) -> tuple[list[int], list[int]]:
    """The positions, in each vocabulary, after which both go on with the same token."""
    pairs = list(zip(aligned.host_at, aligned.donor_at, strict=True))
    both = [(a, b) for (a, b), following in itertools.pairwise(pairs) if following == (a + 1, b + 1)]
    return [a for a, _ in both], [b for _, b in both]


def run(model: PreTrainedModel, ids: list[int]) -> Tensor:
    """The logits for one text, [tokens, vocabulary]."""
    return model(input_ids=torch.tensor([ids], device=input_device(model)), use_cache=False).logits[0]


class _ReachedError(Exception):
    """Ends a forward pass at the last layer of interest."""


def streams(model: PreTrainedModel, ids: list[int], depths: Collection[int]) -> dict[int, Tensor]:
    """The residual stream, [tokens, width], after each of these numbers of layers. No layer above them runs."""
    seen, layers = {}, find_layers(model)[1]

    def keep(depth: int, layer: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any = None) -> None:
        stream = stream_of(output) if depth else args[0] if args else kwargs["hidden_states"]
        seen[depth] = stream[0].to("cpu", torch.float32, copy=True)
        if depth == max(depths):
            raise _ReachedError

    with ExitStack() as hooks, suppress(_ReachedError):
        for depth in depths:
            register = layers[depth - 1].register_forward_hook if depth else layers[0].register_forward_pre_hook
            hooks.enter_context(register(partial(keep, depth), with_kwargs=True))
        run(model, ids)
    return seen
