"""The share of the mix that each voting donor model gets when `fuse` has no data to fit it on.

Nothing tells which of two text models is the better, so they get equal shares, which costs at most one bit a token. A
host that sees or hears is another case, if its text model is the smaller: it was chosen for its towers, and the donor
for text. An equal share would let it spoil the donor's reasoning, so it gets less. After media, donors are silent.
"""

import torch
from torch import Tensor

from ..modeling_oblivion import OblivionForCausalLM
from ..utils.models import modalities

SMALL_HOST_STANDING = 0.25  # where each donor has 1


def default_shares(model: OblivionForCausalLM) -> dict[str, dict[str, Tensor]]:
    """The tensors that set the shares, for each seam that votes. `model` may be on the meta device."""
    voters = {name: seam for name, seam in model.seams.items() if seam.config.votes}
    host_size = model.host.get_decoder().num_parameters()
    is_smallest = all(host_size < seam.block.num_parameters() for seam in voters.values())
    host_standing = SMALL_HOST_STANDING if modalities(model.config) and is_smallest else 1.0

    tensors = {}
    for number, name in enumerate(voters, 1):
        weight = 1 / (host_standing + number)  # each vote takes its weight from all that came before it
        tensors[name] = {
            "vote.share": torch.tensor([1.0, 0.0]),
            "vote.weigh.bias": torch.tensor([weight, 0.5]).logit(),
        }
    return tensors
