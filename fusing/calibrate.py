"""Calibrates the cuts of a new fusion on the user's data, for `oblivion fuse --calibrate`.

A cut is a seam that runs some layers of a donor model between two layers of the host model. Its input stitch is the
linear map from the host's residual stream to the input of those layers. That map is fitted here by ridge regression,
so that the layers get about what they would get inside the donor, on the same text.

Each cut also gets a head map, a linear map back from the donor's stream to the host's, which `train` makes use of.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..checkpoints.loading import fast_precision, load_model
from ..configuration_oblivion import SeamConfig, SeamKind
from ..data.forms import Document
from ..oblivion_seam import rms_norm
from ..utils.console import note, progress
from .alignment import AlignedText, align_texts
from .head_map import solve_head_map
from .plan import Plan
from .ridge import Ridge, outlier_weights
from .streams import read_stream


@dataclass
class Calibration:
    """The fitted matrices, by the name of their seam."""

    input_stitches: dict[str, Tensor] = field(default_factory=dict)
    head_maps: dict[str, Tensor] = field(default_factory=dict)


@torch.no_grad()
def calibrate_cuts(plan: Plan, seams: list[SeamConfig], documents: list[Document], tokens: int) -> Calibration:
    """Calibrate those of `seams` that are cuts, each on `tokens` tokens of the documents."""
    calibration = Calibration()
    cuts = [seam for seam in seams if seam.kind == SeamKind.CUT]
    if not cuts:
        return calibration

    # An untrained seam adds nothing to the stream, so the host alone gives the input of every cut.
    host = load_model(plan.host, widen=True)
    for seam in cuts:
        donor_source = plan.donors[seam.name]
        texts = align_texts(plan.host, donor_source, documents, tokens)
        donor = load_model(donor_source, widen=True)
        calibration.input_stitches[seam.name] = _fit_input_stitch(seam, host, donor, texts)
        if not seam.stitch_width:  # a head map is linear, so only a linear output stitch can use it
            head_map = solve_head_map(host, plan.host.shared_tokenizer, donor, donor_source.shared_tokenizer, texts)
            if head_map is not None:
                calibration.head_maps[seam.name] = head_map
        del donor  # to free its memory before the next one is loaded
    return calibration


def _fit_input_stitch(
    seam: SeamConfig, host: PreTrainedModel, donor: PreTrainedModel, texts: list[AlignedText]
) -> Tensor:
    """The stitch's weight, [donor width, host width], fitted where both models have read the same prefix."""
    assert seam.after_layer is not None  # every cut has one
    host_width = host.config.get_text_config().hidden_size
    tokens = sum(len(text.host_positions) for text in texts)
    if tokens < host_width:
        note(f"{seam.name}: {tokens} tokens are too few to fit a stream of width {host_width} well.")

    ridge = Ridge(host_width, seam.donor_config.hidden_size)
    with progress(f"Calibrating {seam.name}", tokens) as advance:
        for text in texts:
            with fast_precision(host):
                host_stream = read_stream(host, text.host_ids, depth=seam.after_layer + 1)
                donor_stream = read_stream(donor, text.donor_ids, depth=seam.first_layer)
            ridge.add(
                inputs=rms_norm(host_stream[text.host_positions]),
                targets=donor_stream[text.donor_positions],
                weights=outlier_weights(donor_stream)[text.donor_positions],
            )
            advance(len(text.host_positions))
    return ridge.solve()
