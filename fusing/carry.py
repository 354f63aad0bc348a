"""The way out of a seam: how much of a donor's advice the host's upper layers pass on to its head.

An early host layer feeds a donor best, since its stream still spells the tokens, but what is added there drowns in the
layers above. So the donor's own last stream is added through the readout after each layer, and the host is scored.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers_block import with_stream
from ..layers_seam import rms_norm
from ..modeling_families import find_layers
from ..running.loading import fast_precision
from ..support.console import progress
from .alignment import Passage, streams

STRENGTHS = 0.125, 0.25, 0.5, 1.0  # of the advice, relative to the stream's spread


def _advice(donor: Any, readout: Tensor, passages: list[Passage]) -> list[Tensor]:
    """For each passage, [host tokens, host width] at a spread of 1. It is zero where no token of the donor's ends."""
    end = donor.config.get_text_config().num_hidden_layers
    with fast_precision(donor.config):
        last = [streams(donor, passage.donor_ids, [end])[end][passage.donor_at] for passage in passages]
    votes = F.linear(rms_norm(torch.cat(last)), readout)
    votes = (votes - votes.mean(0)) / votes.std(0).median().clamp_min(1e-12)
    return [
        votes.new_zeros(len(passage.host_ids), len(readout)).index_copy(0, torch.tensor(passage.host_at), own)
        for passage, own in zip(passages, votes.split([len(x) for x in last]), strict=True)
    ]


def measure_carry(
    host: Any,
    donor: Any,
    readout: Tensor,
    passages: list[Passage],
    layers: list[int],
    loss: Callable[[Passage], float],
    plain: float,
) -> dict[int, float]:
    """By how much advice after each of these layers lowers the host's `loss`, whose sum is otherwise `plain`."""
    advice = _advice(donor, readout, passages)

    def advised(layer: int, passage: Passage, update: Tensor) -> float:
        def add(stream: Tensor) -> Tensor:
            return stream + stream[0].float().std(0, correction=0).median() * update.to(stream)

        with find_layers(host)[1][layer].register_forward_hook(lambda _, args, output: with_stream(output, add)):
            return loss(passage)

    gains = {}
    with progress("Scoring the way out", len(layers)) as advance:
        for layer in layers:
            best = plain
            for strength in STRENGTHS:
                tried = sum(advised(layer, x, strength * own) for x, own in zip(passages, advice, strict=True))
                if tried > best:  # past the best strength, it only gets worse
                    break
                best = tried
            gains[layer] = plain - best
            advance(1)
    return gains
