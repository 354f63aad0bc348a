"""Fits each input stitch by ridge regression from the host's stream to the donor's, and solves its head map."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..checkpoints.loading import fast_precision, load_model
from ..configuration_oblivion import SeamConfig
from ..data.forms import Document
from ..oblivion_seam import rms_norm
from ..utils.console import note, progress
from .alignment import AlignedText, align_texts, streams
from .head_map import solve_head_map
from .plan import Plan
from .ridge import Ridge, outliers_down


def _fit(seam: SeamConfig, host: PreTrainedModel, donor: PreTrainedModel, texts: list[AlignedText]) -> Tensor:
    width, tokens = host.config.get_text_config().hidden_size, sum(len(aligned.host_at) for aligned in texts)
    if tokens < width:
        note(f"{seam.name}: {tokens} tokens are too few to fit a stream of width {width} well.")
    ridge, depth = Ridge(width, seam.donor_config.hidden_size), (seam.after_layer or 0) + 1
    with progress(f"Calibrating {seam.name}", tokens) as advance:
        for aligned in texts:
            with fast_precision(host):
                (x,) = streams(host, aligned.host_ids, [depth]).values()
                (y,) = streams(donor, aligned.donor_ids, [seam.first_layer]).values()
            ridge.add(rms_norm(x[aligned.host_at]), y[aligned.donor_at], outliers_down(y)[aligned.donor_at])
            advance(len(aligned.host_at))
    return ridge.solve()


@torch.no_grad()
def calibrate_seams(
    plan: Plan, seams: list[SeamConfig], documents: list[Document], tokens: int
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Input stitches and head maps, by seam. A fresh fusion is its host, so the host's own stream serves every seam."""
    if not (seams := [x for x in seams if not x.is_whole]):
        return {}, {}
    host, stitches, head_maps = load_model(plan.host, widen=True), {}, {}
    for seam in seams:
        source = plan.donors[seam.name]
        texts, donor = align_texts(plan.host, source, documents, tokens), load_model(source, widen=True)
        stitches[seam.name] = _fit(seam, host, donor, texts)
        head_map = solve_head_map((host, donor), (plan.host.tokenizer(), source.tokenizer()), texts)
        if head_map is not None and not seam.stitch_width:
            head_maps[seam.name] = head_map
        del donor  # before the next one is loaded
    return stitches, head_maps
