"""Adam for output stitches, in coordinates in which it learns far more from each token.

A stitch's inputs are strongly correlated, and a few are huge. Adam therefore steps in centred, whitened coordinates,
and along the seam's head map, and each step is mapped back: the model always holds plain stitches.

How much of what it learns is noise depends on the text. A batch is new when it arrives, so its gradient tells whether
the whitened part should be smaller. Adam follows that too, in one scale, which shrinks past and future steps alike.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..base_loss import IGNORED

# Full whitening (0.5) fits noise along the weakest directions.
POWER = 0.25
DAMPING = 0.02  # relative to the mean variance
TRAVEL = 0.7  # how far a run's noise may move the stream at most, relative to its usual spread


class _Moments:
    def __init__(self) -> None:
        self.count = 0
        self.total: Any = 0.0
        self.products: Any = 0.0
        self.spreads: list[Tensor] = []

    def add_features(self, x: Tensor) -> None:
        x = x.double()
        self.count, self.total, self.products = self.count + len(x), self.total + x.sum(0), self.products + x.T @ x


class Coordinates:
    """Of one output stitch, whose weight is `start + exp(log_scale) * steps @ whiten + gain * head_map`."""

    def __init__(self, stitch: nn.Linear, moments: _Moments, head_map: Tensor | None) -> None:
        self.stitch, self.spread = stitch, torch.stack(moments.spreads).mean().item()
        mean = moments.total / moments.count
        covariance = moments.products / moments.count - mean.outer(mean)
        variances, axes = torch.linalg.eigh(covariance)
        variances = variances.clamp_min(1e-12)
        scales = (variances + DAMPING * variances.mean()) ** -POWER
        scales /= (variances * scales**2).mean().sqrt()
        self.mean, self.whiten = mean.float(), ((axes * scales) @ axes.T).float()

        self.head_map = torch.zeros_like(stitch.weight)
        if head_map is not None:
            self.head_map[:, : head_map.shape[1]] = head_map
            variance = ((self.head_map @ covariance.float()) * self.head_map).sum(1).mean()
            self.head_map *= 0.5 * (stitch.in_features / variance.clamp_min(1e-20)).sqrt()
        self.start = stitch.weight.detach().clone()
        self.gain, self.log_scale = (nn.Parameter(stitch.weight.new_zeros(())) for _ in range(2))

    def rates(self, steps: int, chosen: float | None) -> dict[str, float]:
        """The peak rates. Adam's noise adds up over steps and inputs as in a random walk."""
        pace = max(steps, 100) ** -0.5
        rate = chosen or TRAVEL * self.spread * pace / self.stitch.in_features**0.5
        return {"weight": rate, "bias": rate, "gain": rate, "log_scale": pace}

    @torch.no_grad()
    def enter(self, *hook_args: Any) -> None:
        """Turn the gradients into these coordinates, and leave the optimizer a weight and bias of zero to step from."""
        weight: Any = self.stitch.weight
        bias: Any = self.stitch.bias
        self.before = [x.clone() for x in (weight, bias, self.gain, self.log_scale)]
        centred, learnt = weight.grad - bias.grad.outer(self.mean), self._learnt(weight, self.gain)
        self.gain.grad = (centred * self.head_map).sum()
        self.log_scale.grad = (centred * learnt).sum() / learnt.norm().clamp_min(1e-12)
        weight.grad.copy_(centred @ self.whiten)
        weight.zero_()
        bias.zero_()

    @torch.no_grad()
    def leave(self, *hook_args: Any) -> None:
        """Map the step back, and add it to the stitch."""
        (weight, bias, gain, log_scale), stitch = self.before, self.stitch
        self.log_scale.clamp_(max=0)  # rows that come round again would ask for ever more
        step = self.log_scale.exp() * stitch.weight @ self.whiten + (self.gain - gain) * self.head_map
        step += (self.log_scale - log_scale).expm1() * self._learnt(weight, gain)
        stitch.weight.copy_(weight + step)
        stitch.bias.copy_(bias + 10 * stitch.bias - step @ self.mean)  # one number has a whole row's work to do

    def _learnt(self, weight: Tensor, gain: Tensor) -> Tensor:
        return weight - self.start - gain * self.head_map


@torch.no_grad()
def measure(
    model: PreTrainedModel, batches: Iterable[dict[str, Any]], head_maps: dict[str, Tensor]
) -> dict[str, Coordinates]:
    """The coordinates for each seam that writes, from the tokens of these batches that have a target.

    A seam that reads tokens, or writes before the first layer, works on the prompt as much. So all tokens count for it.
    """
    moments = {name: _Moments() for name, seam in model.seams.items() if seam.config.gate and seam.output_stitch}

    def counted(name: str, x: Tensor) -> Tensor:
        seam = model.seams[name].config
        return x[(real if seam.is_whole or seam.after_layer < 0 else scored).to(x.device)]

    def see_stream(name: str, seam: nn.Module, args: tuple) -> None:
        moments[name].spreads.append(counted(name, args[0]).float().std(0, correction=0).median())

    def see_features(name: str, stitch: nn.Module, args: tuple) -> None:
        moments[name].add_features(counted(name, args[0]))

    with ExitStack() as hooks:
        for name in moments:
            hooks.enter_context(model.seams[name].register_forward_pre_hook(partial(see_stream, name)))
            hooks.enter_context(model.seams[name].output_stitch.register_forward_pre_hook(partial(see_features, name)))
        for batch in batches:
            scored = batch.pop("labels").roll(-1, dims=1) != IGNORED
            real = scored.flip(1).cummax(1).values.flip(1)  # padding follows the last target
            model(**batch, logits_to_keep=1)
    with torch.autocast("cpu", enabled=False):
        return {
            name: Coordinates(model.seams[name].output_stitch, x, head_maps.get(name)) for name, x in moments.items()
        }
