"""Counts, for `eval`, how often each seam of a fusion is held back by its cap.

A seam adds an update, made by its output stitch, to the host model's residual stream. The cap scales a token's update
down to at most `max_relative_rms` times the size of that token's stream.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..base_loss import IGNORED
from ..oblivion_seam import Seam


class CapCounter:
    """Counts in forward passes that have labels. Its hooks run in the order below. All tensors are [rows, tokens]."""

    def __init__(self) -> None:
        self.capped_tokens: Counter[str] = Counter()
        self.scored_tokens = 0
        self.has_target: Tensor | None = None  # None in a pass without labels
        self.max_norms: dict[str, Tensor] = {}

    def before_model(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self.has_target = None
        if kwargs.get("labels") is not None:
            self.has_target = kwargs["labels"][:, 1:].cpu() != IGNORED
            self.scored_tokens += int(self.has_target.sum())

    def before_seam(self, seam: Seam, args: tuple[Tensor, ...]) -> None:
        if self.has_target is None:
            return
        stream_norms = args[0].float().norm(dim=-1).cpu()
        self.max_norms[seam.config.name] = seam.config.max_relative_rms * stream_norms

    def after_output_stitch(self, seam_name: str, stitch: nn.Module, args: tuple, update: Tensor) -> None:
        if self.has_target is None:
            return
        is_capped = update.float().norm(dim=-1).cpu() > self.max_norms[seam_name]
        self.capped_tokens[seam_name] += int(is_capped[:, :-1][self.has_target].sum())

    def fraction(self, seam_name: str) -> float:
        """The fraction of the scored tokens at which this seam was capped."""
        return self.capped_tokens[seam_name] / self.scored_tokens


@contextmanager
def counting_caps(model: PreTrainedModel) -> Iterator[CapCounter]:
    """Count the scored tokens that are capped while the block runs `model`."""
    counter = CapCounter()
    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(counter.before_model, with_kwargs=True))
        for name, seam in getattr(model, "seams", {}).items():
            if seam.config.writes:
                hooks.enter_context(seam.register_forward_pre_hook(counter.before_seam))
                after_stitch = partial(counter.after_output_stitch, name)
                hooks.enter_context(seam.output_stitch.register_forward_hook(after_stitch))
        yield counter
