"""Fits each input stitch by ridge regression from the host's residual stream to the donor's, and solves its readout."""

from typing import Any

import torch
from torch import Tensor

from ..configuration_oblivion import SeamConfig
from ..layers_seam import rms_norm
from ..running.loading import fast_precision, load_model
from ..support.console import note, progress
from ..training.data import Document
from .alignment import Passage, read_passages, streams
from .plan import Plan
from .readout import solve_readout
from .ridge import Ridge, outliers_down


def _fit(seam: SeamConfig, host: Any, donor: Any, passages: list[Passage]) -> Tensor:
    width, tokens = host.config.get_text_config().hidden_size, sum(len(passage.host_at) for passage in passages)
    if tokens < width:
        note(f"{seam.name}: {tokens} tokens are too few to fit a stream of width {width} well.")
    ridge = Ridge(width, seam.donor_config.hidden_size)
    with progress(f"Calibrating {seam.name}", tokens) as advance:
        for passage in passages:
            with fast_precision(host.config):
                (x,) = streams(host, passage.host_ids, [seam.after_layer + 1]).values()
                (y,) = streams(donor, passage.donor_ids, [seam.first_layer]).values()
            ridge.add(rms_norm(x[passage.host_at]), y[passage.donor_at], outliers_down(y)[passage.donor_at])
            advance(len(passage.host_at))
    return ridge.solve()


@torch.no_grad()
def calibrate_seams(plan: Plan, documents: list[Document], tokens: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Input stitches and readouts, by seam. A fresh fusion is its host, so the host's own stream serves every seam."""
    host, stitches, readouts = load_model(plan.host, widen=True), {}, {}
    for seam in plan.config.seams:
        source = plan.donors[seam.name]
        passages, donor = read_passages(plan.host, source, documents, tokens), load_model(source, widen=True)
        stitches[seam.name] = _fit(seam, host, donor, passages)
        readout = solve_readout((host, donor), (plan.host.tokenizer(), source.tokenizer()), passages)
        if readout is not None:
            readouts[seam.name] = readout
        del donor  # before the next one is loaded
    return stitches, readouts
