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
from ..data.documents import Documents
from ..oblivion_block import LayerInputs, LayerOutput, SkippedLayer, with_input_stream, with_stream
from ..oblivion_seam import rms_norm
from ..utils.console import progress
from .alignment import AlignedText, Targets, align_texts, count_host_tokens
from .head_map import solve_head_map
from .plan import Plan
from .ridge import Ridge, outlier_weights
from .scan_grid import Cut, CutGrid
from .scan_losses import MIN_PASSAGES, Losses, control_log_probs
from .scan_trial import Trial
from .selfcheck import self_check
from .sensitivity import measure_sensitivity
from .streams import decoder_layers, layer_input, read_streams

HELD_OUT_EVERY = 8  # one text in this many is kept out of the fits, for scoring
RUN_TOKENS = 32  # neighbouring tokens are not independent, so an interval resamples runs of this many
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


class CutSearch:
    """The cuts to try. This raises an `InputError` if there are none, and needs no weights for that.

    Args:
        plan: A fusion whose one cut has all of the donor's layers. Checking it checks the layers of every shorter cut.
        budget: The most parameters that a cut may add.
        tokens: How many tokens to fit and score on. Their residual streams are held in memory.
    """

    def __init__(self, plan: Plan, documents: Documents, budget: float | None, tokens: int) -> None:
        self.plan = plan
        [self.seam] = plan.config.seams
        self.donor_source = plan.donors[self.seam.name]
        self.blocks = _candidate_blocks(plan, budget)

        texts = align_texts(plan.host, self.donor_source, documents.sample(), tokens)
        self.held_out = texts[::HELD_OUT_EVERY]
        self.fit_texts = [text for index, text in enumerate(texts) if index % HELD_OUT_EVERY != 0]
        if not self.fit_texts or not any(text.shared_targets().host.positions for text in self.held_out):
            raise InputError(
                f"{documents.name} is too short to fit a cut on one part and score it on another, or --tokens is too "
                "small. A few pages will do."
            )
        self_check(plan)

    @torch.no_grad()
    def run(self, host: PreTrainedModel, donor: PreTrainedModel) -> CutGrid:
        """Score and rank the cuts."""
        trial = Trial(host, donor, self.fit_texts, self.held_out)
        host_layers = _candidate_host_layers(self.plan.config.num_hidden_layers)
        scored_cuts = _score_cuts(trial, host_layers, self.blocks, self.seam.layer_outputs)

        host_losses = trial.host_losses()
        donor_losses = trial.donor_losses()
        host_loss = host_losses.mean().item()
        head_map = solve_head_map(
            host, self.plan.host.tokenizer(), donor, self.donor_source.tokenizer(), self.fit_texts
        )
        sensitivity = measure_sensitivity(trial, host_layers, head_map, host_loss)
        losses = {_rate_cut(scored, host_loss, sensitivity): scored.losses for scored in scored_cuts}
        ranked_cuts = sorted(losses, key=lambda cut: (-cut.promise, cut.loss))

        best = _by_run(losses[ranked_cuts[0]])
        return CutGrid(
            cuts=ranked_cuts,
            sensitivity=sensitivity,
            host_loss=host_loss,
            donor_loss=donor_losses.mean().item(),
            tokens=trial.target_count,
            beats_host=best.clearly_beats(_by_run(self._control_losses(host_losses))),
            beats_donor=best.clearly_beats(_by_run(donor_losses)),
        )

    def _control_losses(self, host_losses: Tensor) -> Tensor:
        """The host mixed with the data's token frequencies, which a stitch can learn without any donor."""
        targets = [token_id for text in self.held_out for token_id in text.shared_targets().host.next_ids]
        counts = count_host_tokens(self.fit_texts, self.plan.config.vocab_size)
        return -control_log_probs(-host_losses, torch.tensor(targets), counts)


def _by_run(token_losses: Tensor) -> Losses:
    run_tokens = min(RUN_TOKENS, max(1, len(token_losses) // MIN_PASSAGES))  # shorter, if there would be too few
    runs = token_losses.double().split(run_tokens)
    return Losses(torch.stack([run.sum() for run in runs]), torch.tensor([len(run) for run in runs]))


def _rate_cut(scored: ScoredCut, host_loss: float, sensitivity: dict[int, float]) -> Cut:
    """A cut is promising if the donor predicts better than the host through it, and the host passes that on."""
    loss = scored.losses.mean().item()
    lead = max(host_loss - loss, 0.0)
    return Cut(
        after_layer=scored.after_layer,
        first_layer=scored.block.first_layer,
        last_layer=scored.block.last_layer,
        parameters=scored.block.parameters,
        loss=loss,
        promise=sensitivity[scored.after_layer] * lead,
    )


def _candidate_host_layers(layer_count: int) -> list[int]:
    """Evenly spaced host layers, from the first to the last."""
    return sorted({round(step * (layer_count - 1) / (MAX_HOST_LAYERS - 1)) for step in range(MAX_HOST_LAYERS)})


def _candidate_blocks(plan: Plan, budget: float | None) -> list[Block]:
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


def _score_cuts(trial: Trial, host_layers: list[int], blocks: list[Block], layer_outputs: int) -> list[ScoredCut]:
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
