"""Measures, for `oblivion scan`, how much of what is added after each host layer reaches the host's prediction.

The host is the model to improve, and the donor is a model whose layers might be run between two of the host's. An
early host layer feeds those best, because its residual stream still spells the tokens. But what is added to the stream
there is drowned out by the layers above.

So the host is given good "advice" after each layer in turn: the donor's own final stream, mapped to the host's width.
A layer's sensitivity is how far that lowers the host's loss, as a share of the most that it does at any layer.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checkpoints.loading import fast_precision
from ..oblivion_block import LayerOutput, with_stream
from ..oblivion_seam import rms_norm
from ..utils.console import progress
from .alignment import AlignedText
from .scan_trial import Trial
from .streams import decoder_layers, read_last_stream

STRENGTHS = (0.125, 0.25, 0.5, 1.0)  # the advice's standard deviation, relative to that of the host's stream


def measure_sensitivity(trial: Trial, layers: list[int], head_map: Tensor | None, host_loss: float) -> dict[int, float]:
    """The sensitivity of each of these host layers, from 0 to 1. If no advice helps anywhere, all are 1.

    Args:
        trial: The models, and the held-out texts on which the host is scored.
        layers: The host layers after which to add advice.
        head_map: The linear map from the donor's stream to the host's, [host width, donor width], if there is one.
        host_loss: The host's loss without advice.
    """
    if head_map is None:
        return dict.fromkeys(layers, 1.0)
    advice = _donor_advice(trial, head_map)
    gains = {}
    with progress("Scoring the host's layers", len(layers)) as advance:
        for layer in layers:
            gains[layer] = host_loss - _lowest_loss(trial, layer, advice, host_loss)
            advance(1)
    largest_gain = max(gains.values())
    if largest_gain == 0:
        return dict.fromkeys(layers, 1.0)
    return {layer: gain / largest_gain for layer, gain in gains.items()}


def _donor_advice(trial: Trial, head_map: Tensor) -> list[Tensor]:
    """For each held-out text, [host tokens, host width], with a standard deviation of 1 in the median channel.

    It is zero at a host token where no token of the donor's ends.
    """
    with fast_precision(trial.donor):
        streams = [read_last_stream(trial.donor, text.donor_ids)[text.donor_positions] for text in trial.held_out]
    mapped = F.linear(rms_norm(torch.cat(streams)), head_map)
    standardised = (mapped - mapped.mean(0)) / mapped.std(0).median().clamp_min(1e-12)

    advice = []
    lengths = [len(stream) for stream in streams]
    for text, rows in zip(trial.held_out, standardised.split(lengths), strict=True):
        text_advice = rows.new_zeros(len(text.host_ids), rows.shape[1])
        text_advice[text.host_positions] = rows
        advice.append(text_advice)
    return advice


def _lowest_loss(trial: Trial, layer: int, advice: list[Tensor], host_loss: float) -> float:
    """The host's loss with advice after this layer at its best strength, which may be none."""
    lowest = host_loss
    for strength in STRENGTHS:
        loss = sum(
            _advised_loss(trial, layer, text, strength * text_advice)
            for text, text_advice in zip(trial.held_out, advice, strict=True)
        )
        if loss > lowest:  # past the best strength, it only gets worse
            break
        lowest = loss
    return lowest


def _advised_loss(trial: Trial, layer: int, text: AlignedText, advice: Tensor) -> float:
    """What `text` contributes to the host's loss, with the advice added to its stream after this layer."""

    def add_advice(stream: Tensor) -> Tensor:
        typical_spread = stream[0].float().std(0, correction=0).median()
        return stream + typical_spread * advice.to(stream)

    def hook(module: nn.Module, args: tuple, output: LayerOutput) -> LayerOutput:
        return with_stream(output, add_advice)

    with decoder_layers(trial.host)[layer].register_forward_hook(hook):
        return trial.host_loss_from(text)
