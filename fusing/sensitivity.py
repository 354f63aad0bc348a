"""The way out of a seam: how much of a donor's advice the host's upper layers pass on to its head.

An early host layer feeds a donor best, since its stream still spells the tokens, but what is added there drowns in the
layers above. So the donor's own last stream is added through the head map after each layer, and the host is scored.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from ..base_families import find_layers
from ..checkpoints.loading import fast_precision
from ..oblivion_block import with_stream
from ..oblivion_seam import rms_norm
from ..utils.console import progress
from .alignment import AlignedText, streams

STRENGTHS = 0.125, 0.25, 0.5, 1.0  # of the advice, relative to the stream's spread


def _advice(donor: PreTrainedModel, head_map: Tensor, texts: list[AlignedText]) -> list[Tensor]:
    """For each text, [host tokens, host width] at a spread of 1. It is zero where no token of the donor's ends."""
    end = donor.config.get_text_config().num_hidden_layers
    with fast_precision(donor):
        last = [streams(donor, aligned.donor_ids, [end])[end][aligned.donor_at] for aligned in texts]
    votes = F.linear(rms_norm(torch.cat(last)), head_map)
    votes = (votes - votes.mean(0)) / votes.std(0).median().clamp_min(1e-12)
    return [
        votes.new_zeros(len(aligned.host_ids), len(head_map)).index_copy(0, torch.tensor(aligned.host_at), own)
        for aligned, own in zip(texts, votes.split([len(x) for x in last]), strict=True)
    ]


def measure_sensitivity(
    host: PreTrainedModel,
    donor: PreTrainedModel,
    head_map: Tensor,
    texts: list[AlignedText],
    layers: list[int],
    loss: Callable[[AlignedText], float],
    plain: float,
) -> dict[int, float]:
    """By how much advice after each of these layers lowers the host's `loss`, whose sum is otherwise `plain`."""
    advice = _advice(donor, head_map, texts)

    def advised(layer: int, aligned: AlignedText, update: Tensor) -> float:
        def add(stream: Tensor) -> Tensor:
            return stream + stream[0].float().std(0, correction=0).median() * update.to(stream)

        with find_layers(host)[1][layer].register_forward_hook(lambda _, args, output: with_stream(output, add)):
            return loss(aligned)

    gains = {}
    with progress("Scoring the way out", len(layers)) as advance:
        for layer in layers:
            best = plain
            for strength in STRENGTHS:
                tried = sum(advised(layer, x, strength * own) for x, own in zip(texts, advice, strict=True))
                if tried > best:  # past the best strength, it only gets worse
                    break
                best = tried
            gains[layer] = plain - best
            advance(1)
    return gains
