"""Turns a fusion into a control, for `train --control`.

A fusion joins donor models to a host model by seams, each of which holds a block of a donor's layers. A control has the
same seams with the blocks left out or made random. Trained alike, it shows how much of a gain is due to the donors.
"""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, set_seed

from ..base_errors import InputError
from ..configuration_oblivion import CONTROLS
from ..utils.models import seams_of


def mark_control(config: PreTrainedConfig, control: str) -> None:
    """Make `config` describe a control. A "no-donor" control then loads without its blocks."""
    if control not in CONTROLS:
        raise InputError(f"control must be {' or '.join(CONTROLS)}, not {control!r}.")
    if not seams_of(config) or any(seam.control for seam in config.seams):
        raise InputError("A control is made from a fusion that has its donors.")
    for seam in config.seams:
        seam.control = control


@torch.no_grad()
def reset_control(model: PreTrainedModel, seed: int) -> set[str]:
    """Erase all that the seams learnt or took from their donors. Returns the names of the seams' tensors.

    The map into each block stays as it is, so that the control starts from the same inputs as the fusion.
    """
    set_seed(seed)
    for seam in model.seams.values():
        # At zero, the map from the block back to the host adds nothing, and the learnt gate on that map is 1.
        if seam.output_stitch is not None:
            _zero(seam.output_stitch)
        if seam.gate_stitch is not None:
            _zero(seam.gate_stitch)

        for part in (*seam.block.modules(), *seam.block.parameters()):
            part._is_hf_initialized = False  # or `initialize_weights` would skip what was loaded
        if seam.config.layers or seam.config.is_whole:  # a whole donor has embeddings even with no layers
            seam.block.initialize_weights()

        # A donor that votes has its own head. `weigh` and `share` set how much of its prediction is mixed in.
        if seam.vote is not None:
            _zero(seam.vote.weigh)
            seam.vote.share.zero_()
            seam.vote.head.reset_parameters()
    return {f"seams.{name}" for name in model.seams.state_dict()}


def _zero(layer: nn.Linear) -> None:
    layer.weight.zero_()
    layer.bias.zero_()
