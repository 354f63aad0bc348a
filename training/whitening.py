"""Makes Adam train output stitches in coordinates in which it learns far more from each token.

A seam joins a donor model's layers to a host model, and its output stitch is the linear map that writes the donor's
features into the host's residual stream. Those features are strongly correlated, and a few are huge. So Adam steps in
centred, whitened coordinates, and also along the seam's head map: the map from the donor's stream to the host's that
their two LM heads imply. Each step is mapped back at once, so the model always holds plain stitches.

How much of what a stitch learns is noise depends on the text. A batch is new when it arrives, so its gradient tells
whether the whitened part should be smaller. Adam follows that too, in one scale that shrinks past and future steps.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..base_loss import IGNORED
from ..data.rows import TokenRow
from ..oblivion_seam import Seam
from .survey import count_labels

WHITENING_POWER = 0.25  # full whitening (0.5) fits noise along the weakest directions
DAMPING = 0.02  # added to each variance, relative to their mean
MAX_DRIFT = 0.7  # how far a whole run's noise may move the host's stream, relative to its spread
MIN_STEPS_FOR_RATE = 100  # a shorter run gets the rates of one this long
HEAD_MAP_SCALE = 0.5
BIAS_STEP_FACTOR = 10  # one bias has as much work to do as a whole row of weights
TOKENS_PER_FEATURE = 8  # how many tokens to measure, for each input of the widest stitch
MAX_READ_FACTOR = 8  # with their prompts, the rows that are measured hold at most about this many times as many
MIN_SPREAD_TOKENS = 32  # the spread of fewer, such as one short reply, comes out far too low


class _SeamStatistics:
    """Sums, over the tokens that count, of what enters one seam and its output stitch. The two `add_` are hooks."""

    def __init__(self, seam: Seam) -> None:
        # A seam that reads the tokens, or writes before the first layer, works on prompts as much as on replies.
        self.counts_prompts = seam.config.is_whole or seam.config.after_layer == -1
        self.mask = torch.empty(0)  # [rows, tokens]: the tokens of the current batch that count
        self.token_count = 0
        self.feature_sum = torch.zeros((), dtype=torch.float64)
        self.product_sum = torch.zeros((), dtype=torch.float64)
        self._stream_spreads: list[Tensor] = []
        self._pending_streams: list[Tensor] = []  # too few tokens for a spread of their own

    def add_stream(self, seam: nn.Module, args: tuple[Tensor, ...]) -> None:
        self._pending_streams.append(self._counted(args[0]).float())
        if sum(len(stream) for stream in self._pending_streams) >= MIN_SPREAD_TOKENS:
            self._add_spread()

    def add_features(self, stitch: nn.Module, args: tuple[Tensor, ...]) -> None:
        features = self._counted(args[0]).double()
        self.token_count += len(features)
        self.feature_sum = self.feature_sum + features.sum(0)
        self.product_sum = self.product_sum + features.T @ features

    def stream_spread(self) -> float:
        """The typical standard deviation of a channel of the host's stream."""
        if not self._stream_spreads:
            self._add_spread()
        return torch.stack(self._stream_spreads).mean().item()

    def _add_spread(self) -> None:
        stream = torch.cat(self._pending_streams)
        self._stream_spreads.append(stream.std(0, correction=0).median())
        self._pending_streams = []

    def _counted(self, states: Tensor) -> Tensor:
        return states[self.mask.to(states.device)]


class _Snapshot(NamedTuple):
    weight: Tensor
    bias: Tensor
    gain: Tensor
    log_scale: Tensor


class Coordinates:
    """The coordinates in which one output stitch trains.

    Its weight is `start + exp(log_scale) * steps @ whiten + gain * head_map`, where `steps` is the sum of Adam's steps.
    Give `gain` and `log_scale` to the optimizer beside the stitch's own parameters, and register `enter` and `leave` as
    its hooks before and after a step.

    Attributes:
        spread: The typical standard deviation of a channel of the host's stream.
        mean: The mean of the stitch's inputs.
        whiten: The matrix that partly whitens them.
        start: The stitch's weight when the run began.
    """

    def __init__(
        self, stitch: nn.Linear, statistics: _SeamStatistics, head_map: Tensor | None, in_bfloat16: bool = False
    ) -> None:
        self.stitch = stitch
        self.spread = statistics.stream_spread()
        mean = statistics.feature_sum / statistics.token_count
        covariance = statistics.product_sum / statistics.token_count - mean.outer(mean)
        self.mean = mean.float()
        self.whiten = _whitening_matrix(covariance)
        if in_bfloat16 and self.whiten.is_cuda:  # in fp32, its two products would take a fifth of a small step
            self.whiten = self.whiten.bfloat16()

        self.head_map = torch.zeros_like(stitch.weight)
        if head_map is not None:
            self.head_map[:, : head_map.shape[1]] = head_map  # any further inputs are the host's own stream
            # Scale it so that a step in `gain` moves the output about as far as a step in the weights.
            output_variance = ((self.head_map @ covariance.float()) * self.head_map).sum(1).mean()
            self.head_map *= HEAD_MAP_SCALE * (stitch.in_features / output_variance.clamp_min(1e-20)).sqrt()

        self.start = stitch.weight.detach().clone()
        self.gain = nn.Parameter(stitch.weight.new_zeros(()))
        self.log_scale = nn.Parameter(stitch.weight.new_zeros(()))

    def rates(self, steps: int, chosen_rate: float | None) -> dict[str, float]:
        """The peak rate of each parameter. Adam's noise adds up over steps and inputs as in a random walk."""
        per_step = max(steps, MIN_STEPS_FOR_RATE) ** -0.5
        rate = chosen_rate or MAX_DRIFT * self.spread * per_step / self.stitch.in_features**0.5
        return {"weight": rate, "bias": rate, "gain": rate, "log_scale": per_step}

    @torch.no_grad()
    def enter(self, *hook_args: object) -> None:
        """Turn the gradients into these coordinates, and zero the stitch, so that afterwards it holds Adam's step."""
        weight = self.stitch.weight
        bias = self.stitch.bias
        assert weight.grad is not None and bias.grad is not None
        self._before = _Snapshot(weight.clone(), bias.clone(), self.gain.clone(), self.log_scale.clone())

        centred_grad = weight.grad - bias.grad.outer(self.mean)
        whitened_part = self._whitened_part(weight, self.gain)
        self.gain.grad = (centred_grad * self.head_map).sum()
        self.log_scale.grad = (centred_grad * whitened_part).sum() / whitened_part.norm().clamp_min(1e-12)
        weight.grad.copy_(self._times_whiten(centred_grad))
        weight.zero_()
        bias.zero_()

    @torch.no_grad()
    def leave(self, *hook_args: object) -> None:
        """Map Adam's step back, and add it to the stitch as it was before."""
        before = self._before
        weight = self.stitch.weight
        bias = self.stitch.bias
        self.log_scale.clamp_(max=0)  # rows that are seen again would ask for an ever larger scale

        change = self._times_whiten(self.log_scale.exp() * weight) + (self.gain - before.gain) * self.head_map
        change += (self.log_scale - before.log_scale).expm1() * self._whitened_part(before.weight, before.gain)
        weight.copy_(before.weight + change)
        bias.copy_(before.bias + BIAS_STEP_FACTOR * bias - change @ self.mean)

    def _times_whiten(self, matrix: Tensor) -> Tensor:
        if self.whiten.dtype == matrix.dtype:
            return matrix @ self.whiten
        return torch.mm(matrix.to(self.whiten.dtype), self.whiten, out_dtype=matrix.dtype)

    def _whitened_part(self, weight: Tensor, gain: Tensor) -> Tensor:
        """The part of `weight` that Adam's whitened steps have made."""
        return weight - self.start - gain * self.head_map


def _whitening_matrix(covariance: Tensor) -> Tensor:
    """A symmetric matrix that evens out the inputs' variances in part, and leaves them a mean of 1."""
    variances, axes = torch.linalg.eigh(covariance)
    variances = variances.clamp_min(1e-12)
    scales = (variances + DAMPING * variances.mean()) ** -WHITENING_POWER
    scales /= (variances * scales**2).mean().sqrt()
    return ((axes * scales) @ axes.T).float()


def rows_to_measure(model: PreTrainedModel, rows: Iterable[TokenRow], row_length: int) -> list[TokenRow]:
    """The leading rows that `measure` should be given.

    Only tokens with labels count, since those are what most seams are measured on. A conversation counts for at most
    `row_length`, so that one long reply does not stand for all the data.
    """
    widths = [seam.output_stitch.in_features for seam in model.seams.values() if seam.config.writes]
    labels_left = TOKENS_PER_FEATURE * max(widths, default=0)
    tokens_left = MAX_READ_FACTOR * labels_left
    taken = []
    for row in rows:
        if labels_left <= 0 or tokens_left <= 0:
            break
        taken.append(row)
        labels_left -= min(count_labels(row), row_length)
        tokens_left -= min(len(row["input_ids"]), MAX_READ_FACTOR * row_length)
    return taken


@torch.no_grad()
def measure(
    model: PreTrainedModel, batches: Iterable[dict[str, Any]], head_maps: dict[str, Tensor], in_bfloat16: bool = False
) -> dict[str, Coordinates]:
    """Run the batches, and return the coordinates for each open seam that has an output stitch, by its name.

    `in_bfloat16` says that the run multiplies in bf16, so that the gradients are no more exact than that anyway.
    """
    seams: dict[str, Seam] = {}
    output_stitches: dict[str, nn.Linear] = {}
    for name, seam in model.seams.items():
        if seam.config.gate and seam.config.writes:
            seams[name] = seam
            output_stitches[name] = seam.output_stitch
    statistics = {name: _SeamStatistics(seam) for name, seam in seams.items()}

    with ExitStack() as hooks:
        for name, seam in seams.items():
            hooks.enter_context(seam.register_forward_pre_hook(statistics[name].add_stream))
            hooks.enter_context(output_stitches[name].register_forward_pre_hook(statistics[name].add_features))
        for batch in batches:
            has_target = batch.pop("labels").roll(-1, dims=1) != IGNORED
            is_not_padding = has_target.flip(1).cummax(1).values.flip(1)  # padding follows the last target
            for seam_statistics in statistics.values():
                seam_statistics.mask = is_not_padding if seam_statistics.counts_prompts else has_target
            model(**batch, logits_to_keep=1)

    with torch.autocast("cpu", enabled=False):
        return {
            name: Coordinates(stitch, statistics[name], head_maps.get(name), in_bfloat16)
            for name, stitch in output_stitches.items()
        }
