"""Scores a grid of possible cuts for `oblivion scan`, without training any.

A cut runs a block, a range of a donor model's layers, after one layer of the host model. A linear input stitch maps
the host's residual stream to the block's input. The question here is how much of the donor's knowledge survives being
fed in that way, and the donor's own head answers it:

    host layers 0..after_layer -> RMS norm -> input stitch -> block -> [exit map] -> donor's final norm and head

The input stitch is fitted by ridge regression onto the stream that the block gets inside the donor. The donor's head
can only read the stream after the donor's last layer. So a block that stops earlier is followed by an exit map, a
second regression, which stands in for the layers that are left out. It is linear, as a real cut's way out is.

A "depth" is a number of layers passed, so layer n reads the stream at depth n and writes it at depth n + 1.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..base_errors import InputError
from ..base_families import language_model_class
from ..checkpoints.loading import build_on_meta
from ..configuration_oblivion import SeamConfig
from ..oblivion_block import LayerInputs, LayerOutput, SkippedLayer, with_input_stream, with_stream
from ..oblivion_seam import rms_norm
from ..utils.console import progress
from .alignment import AlignedText, Targets
from .plan import Plan
from .ridge import Ridge, outlier_weights
from .scan_trial import Trial
from .streams import decoder_layers, layer_input, read_streams

MAX_HOST_LAYERS = 6  # the rows of the grid
MAX_BLOCKS = 10  # its columns
DEEPEST_START = 0.75  # blocks start within this share of the donor's layers
START_SPACING = 1.5  # a power above 1 puts more of the starts in the early layers, where they differ most


class Block(NamedTuple):
    """An inclusive range of the donor's layers, and the parameters that it would add, with its stitches."""

    first_layer: int
    last_layer: int
    parameters: int


class ScoredCut(NamedTuple):
    """A block after a host layer, and the donor's loss through it on each held-out token."""

    after_layer: int
    block: Block
    losses: Tensor


def candidate_host_layers(layer_count: int) -> list[int]:
    """Evenly spaced host layers, from the first to the last."""
    return sorted({round(step * (layer_count - 1) / (MAX_HOST_LAYERS - 1)) for step in range(MAX_HOST_LAYERS)})


def candidate_blocks(plan: Plan, budget: float | None) -> list[Block]:
    """For each of several first layers, the longest block within the budget. The plan's one seam names the donor."""
    [seam] = plan.config.seams
    donor = plan.donors[seam.name]
    layers = decoder_layers(build_on_meta(language_model_class(donor.config), donor.config))
    layer_sizes = [sum(weight.numel() for weight in layer.parameters()) for layer in layers]
    layer_count = seam.donor_config.num_hidden_layers
    stitch_size = _stitch_parameters(plan.config.hidden_size, seam.donor_config.hidden_size)

    blocks = []
    for first_layer in _first_layers(layer_count):
        longest = None
        parameters = stitch_size
        for last_layer in range(first_layer, layer_count):
            parameters += layer_sizes[last_layer]
            if budget is not None and parameters > budget:
                break
            longest = Block(first_layer, last_layer, parameters)
        if longest is not None and _stands_alone(longest, seam):
            blocks.append(longest)
    if not blocks:
        smallest = stitch_size + min(layer_sizes)
        raise InputError(f"No block of {donor.name} fits the budget. One layer takes {smallest:,} with stitches.")
    return blocks


def _stitch_parameters(host_width: int, donor_width: int) -> int:
    """In the cut that `scan` recommends, the output stitch has a bias, and reads the host's stream too."""
    input_stitch = host_width * donor_width
    output_stitch = (donor_width + host_width) * host_width + host_width
    return input_stitch + output_stitch


def _first_layers(layer_count: int) -> list[int]:
    """The layers at which blocks start. Layer 0 is left out: it needs exact embeddings, which no stitch gives."""
    first_layers = set()
    for step in range(MAX_BLOCKS):
        offset = round(DEEPEST_START * layer_count * (step / (MAX_BLOCKS - 1)) ** START_SPACING)
        first_layers.add(min(1 + offset, layer_count - 1))
    return sorted(first_layers)


def _stands_alone(block: Block, seam: SeamConfig) -> bool:
    """A seam's config refuses a block that needs other layers, as one does that reuses their keys and values."""
    try:
        replace(seam, first_layer=block.first_layer, last_layer=block.last_layer)
    except ValueError:
        return False
    return True


def score_cuts(trial: Trial, host_layers: list[int], blocks: list[Block], layer_outputs: int) -> list[ScoredCut]:
    """Score every block after every host layer.

    `layer_outputs` is the length of the tuple that a donor layer returns, or 0 for a bare tensor.
    """
    final_depth = trial.donor.config.get_text_config().num_hidden_layers
    early_exits = {block.last_layer + 1 for block in blocks} - {final_depth}
    host_depths = [layer + 1 for layer in host_layers]
    donor_depths = {block.first_layer for block in blocks}
    if early_exits:
        donor_depths.update(early_exits, [final_depth])

    # Each model reads each text once. All cuts are then fitted and fed from these streams.
    host_samples, donor_samples = _read_samples(trial, host_depths, donor_depths)
    with trial.precision():
        held_out_streams = [read_streams(trial.host, text.host_ids, host_depths) for text in trial.held_out]
    exit_maps = {depth: _fit_map(donor_samples[depth], donor_samples[final_depth]) for depth in early_exits}

    scored = []
    with progress("Scoring cuts", len(host_layers) * len(blocks)) as advance:
        for after_layer in host_layers:
            host_depth = after_layer + 1
            for block in blocks:
                input_stitch = _fit_map(host_samples[host_depth], donor_samples[block.first_layer])
                exit_map = exit_maps.get(block.last_layer + 1)
                losses = []
                for text, host_streams in zip(trial.held_out, held_out_streams, strict=True):
                    block_input = F.linear(rms_norm(host_streams[host_depth]), input_stitch)
                    with _running_only(trial.donor, block, layer_outputs, block_input, exit_map):
                        losses.append(_losses_at_host_positions(trial, text))
                scored.append(ScoredCut(after_layer, block, torch.cat(losses)))
                advance(1)
    return scored


_Samples = dict[int, list[Tensor]]  # by depth, for each text, the stream as [aligned positions, width]


def _read_samples(
    trial: Trial, host_depths: Collection[int], donor_depths: Collection[int]
) -> tuple[_Samples, _Samples]:
    """The host's streams and the donor's on the fit texts, wherever both models have read the same prefix."""
    host_samples: _Samples = {depth: [] for depth in host_depths}
    donor_samples: _Samples = {depth: [] for depth in donor_depths}
    with progress("Reading", len(trial.fit_texts)) as advance:
        for text in trial.fit_texts:
            with trial.precision():
                for depth, stream in read_streams(trial.host, text.host_ids, host_depths).items():
                    host_samples[depth].append(stream[text.host_positions])
                for depth, stream in read_streams(trial.donor, text.donor_ids, donor_depths).items():
                    donor_samples[depth].append(stream[text.donor_positions])
            advance(1)
    return host_samples, donor_samples


def _fit_map(input_streams: list[Tensor], target_streams: list[Tensor]) -> Tensor:
    """The linear map from one stream, after an RMS norm, to another: [target width, input width]."""
    inputs = torch.cat(input_streams)
    targets = torch.cat(target_streams)
    ridge = Ridge(inputs.shape[1], targets.shape[1])
    ridge.add(rms_norm(inputs), targets, outlier_weights(targets))
    return ridge.solve()


def _losses_at_host_positions(trial: Trial, text: AlignedText) -> Tensor:
    """The losses of a donor that is fed the host's stream: it has the host's positions, but predicts its own ids."""
    shared = text.shared_targets()
    targets = Targets(shared.host.positions, shared.donor.next_ids)
    placeholder_ids = [0] * len(text.host_ids)  # their embeddings are replaced, so only their number matters
    return trial.token_losses(trial.donor, placeholder_ids, targets)


@contextmanager
def _running_only(
    donor: PreTrainedModel, block: Block, layer_outputs: int, block_input: Tensor, exit_map: Tensor | None
) -> Iterator[None]:
    """Within this context the donor skips all layers but the block's, which it runs on `block_input`."""
    layers = decoder_layers(donor)
    with ExitStack() as undo:
        for index, layer in enumerate(list(layers)):
            if not block.first_layer <= index <= block.last_layer:
                layers[index] = SkippedLayer(layer, layer_outputs)
                undo.callback(layers.__setitem__, index, layer)
        feed = partial(_replace_input, block_input)
        undo.enter_context(layers[block.first_layer].register_forward_pre_hook(feed, with_kwargs=True))
        if exit_map is not None:
            undo.enter_context(layers[block.last_layer].register_forward_hook(partial(_map_output, exit_map)))
        yield


def _replace_input(block_input: Tensor, layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> LayerInputs:
    stream = block_input[None].to(layer_input(args, kwargs))
    return with_input_stream(args, kwargs, stream)


def _map_output(exit_map: Tensor, layer: nn.Module, args: tuple, output: LayerOutput) -> LayerOutput:
    def apply_map(stream: Tensor) -> Tensor:
        return F.linear(rms_norm(stream), exit_map.to(stream.device)).to(stream.dtype)

    return with_stream(output, apply_map)
