"""Fits an input stitch, by ridge regression from the host's residual stream to the donor's.

Both parents read the same text. Wherever one of the host's tokens ends on the same character as one of the donor's,
the two have read the same prefix, and their streams there make one sample.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..configuration_oblivion import SeamConfig
from ..errors import InputError
from ..layers_block import stream_of
from ..layers_seam import rms_norm
from ..modeling_families import find_layers
from ..running.loading import context_length, input_device, load_model
from ..support.console import note, progress
from ..training.data import Document, as_text
from .plan import Plan

PASSAGE_CHARACTERS = 768
RIDGE = 1e-3  # relative to the mean variance of the host's normed stream


class Ridge:
    """A linear regression that keeps only Gram matrices, in fp64 because they square the condition number."""

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        self.gram = torch.zeros(inputs, inputs, dtype=torch.float64, device=device)
        self.cross = torch.zeros(inputs, outputs, dtype=torch.float64, device=device)
        self.samples = 0

    def add(self, x: Tensor, y: Tensor) -> None:
        """Take one sample from each row."""
        x, y = x.to(self.gram), y.to(self.gram)
        self.gram.addmm_(x.T, x)
        self.cross.addmm_(x.T, y)
        self.samples += len(x)

    def solve(self) -> Tensor:
        """The weight, [outputs, inputs]."""
        gram = self.gram.clone()
        gram.diagonal().add_(RIDGE * gram.diagonal().mean())
        return torch.linalg.solve(gram, self.cross).T.float().cpu()


class _ReachedError(Exception):
    """Ends a forward pass at the layer of interest."""


def _stream(model: PreTrainedModel, ids: list[int], layer: int, *, leaving: bool) -> Tensor:
    """The residual stream as it enters or leaves `layer`, [tokens, width]."""
    seen = []

    def stop(module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any = None) -> None:
        seen.append(stream_of(output) if leaving else args[0] if args else kwargs["hidden_states"])
        raise _ReachedError

    module = find_layers(model)[1][layer]
    register = module.register_forward_hook if leaving else module.register_forward_pre_hook
    with register(stop, with_kwargs=True), contextlib.suppress(_ReachedError):
        model(input_ids=torch.tensor([ids], device=input_device(model)), use_cache=False)
    return seen[0][0]


def _token_ends(tokenizer: Any, limit: int | None, text: str) -> tuple[list[int], dict[int, int]]:
    """The tokens of `text`, and for each character offset the last token that ends there."""
    encoded = tokenizer(text, return_offsets_mapping=True, split_special_tokens=True, verbose=False)
    ids, last = encoded.input_ids[:limit], {end: index for index, (_, end) in enumerate(encoded.offset_mapping)}
    return ids, {end: index for end, index in last.items() if end > 0 and index < len(ids)}


def _passages(documents: list[Document]) -> Iterator[str]:
    texts = [as_text(document) for document in documents]
    starts = [(text, start) for text in texts for start in range(0, len(text), PASSAGE_CHARACTERS)]
    random.Random(0).shuffle(starts)
    return (text[start : start + PASSAGE_CHARACTERS] for text, start in starts)


def _fit(plan: Plan, seam: SeamConfig, host: PreTrainedModel, documents: list[Document], tokens: int) -> Tensor:
    source = plan.donors[seam.name]
    readers = [(parent.tokenizer(), context_length(parent.config)) for parent in (plan.host, source)]
    donor = load_model(source)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    ridge = Ridge(plan.config.hidden_size, seam.donor_config.hidden_size, device)
    with progress(f"Calibrating {seam.name}", tokens) as advance:
        for text in _passages(documents):
            (host_ids, host_ends), (donor_ids, donor_ends) = (_token_ends(*reader, text) for reader in readers)
            if not (ends := sorted(host_ends.keys() & donor_ends.keys())[: tokens - ridge.samples]):
                continue
            x = _stream(host, host_ids, seam.after_layer, leaving=True)[[host_ends[end] for end in ends]]
            y = _stream(donor, donor_ids, seam.first_layer, leaving=False)[[donor_ends[end] for end in ends]]
            ridge.add(rms_norm(x), y)
            advance(len(ends))
            if ridge.samples == tokens:
                break
    if not ridge.samples:
        raise InputError(f"The calibration data has no token that the host and {source.name} end alike.")
    if ridge.samples < plan.config.hidden_size:
        note(
            f"{seam.name}: {ridge.samples} tokens are too few to fit a stream of width {plan.config.hidden_size} well."
        )
    return ridge.solve()


@torch.no_grad()
def fit_input_stitches(plan: Plan, documents: list[Document], tokens: int) -> dict[str, Tensor]:
    """Each seam's input stitch. A fresh fusion is its host, so the host's own stream serves for every seam."""
    host = load_model(plan.host)
    return {seam.name: _fit(plan, seam, host, documents, tokens) for seam in plan.config.seams}
