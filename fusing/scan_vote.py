"""What `scan` holds a cut against: a vote, and a control that knows only how common each token is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..checkpoints.loading import fast_precision
from ..configuration_oblivion import SeamConfig
from ..oblivion_block import run_stack
from ..oblivion_tokens import TokenMap
from ..oblivion_vote import Vote
from ..utils.models import input_device
from .alignment import AlignedText, run, shared_targets

WEIGHTS = torch.linspace(0, 0.98, 50)
Ratios = Callable[[AlignedText], Tensor]


def ratios_for(
    host: PreTrainedModel,
    donor: PreTrainedModel,
    seam: SeamConfig,
    tables: dict[str, Tensor] | None,
    texts: list[AlignedText],
) -> Ratios:
    """[3, tokens]: the host's probability, then over that the token's frequency in `texts`, and the donor's vote."""
    counts = torch.tensor([id for x in texts for id in x.host_ids]).bincount(minlength=seam.known_tokens) + 0.01
    with torch.device("meta"):
        parts: Any = torch.nn.ModuleDict({"tokens": TokenMap(seam), "vote": Vote(seam, 0)})
    parts.vote.head = torch.nn.Identity()
    parts.to_empty(device="cpu").load_state_dict(tables or {}, strict=False)
    parts.vote.head = donor.get_output_embeddings()

    def ratios(aligned: AlignedText) -> Tensor:
        at, ids = shared_targets(aligned)[0], torch.tensor(aligned.host_ids)
        following = ids[1:][at, None]
        with fast_precision(host):
            p = run(host, aligned.host_ids)[at].float().softmax(-1).cpu()
            voted = torch.ones_like(p) if tables is None else vote_on(p, ids, at)
        own = p.gather(1, following).clamp_min(1e-30)
        return torch.cat([own, counts[following] / counts.sum() / own, voted.gather(1, following)], dim=1).T

    def vote_on(p: Tensor, ids: Tensor, at: list[int]) -> Tensor:
        ids = ids[None, : max(at, default=0) + 1]
        table, device = donor.get_input_embeddings(), input_device(donor)
        entering = parts.tokens(ids, torch.arange(ids.shape[1])[None], lambda x: table(x.to(device)))
        return parts.vote.ratio(p, run_stack(donor.get_decoder(), entering)[0, at])

    return ratios


def mixed_losses(ratios: Ratios, fitted: list[AlignedText], scored: list[AlignedText]) -> tuple[Tensor, Tensor, Tensor]:
    """The loss at each scored token: of the host, the control and the vote. Each mix has one weight for all tokens."""
    _, *seen = torch.cat([ratios(aligned) for aligned in fitted], dim=1)
    p, *unseen = torch.cat([ratios(aligned) for aligned in scored], dim=1)
    weights = (WEIGHTS[(1 + WEIGHTS[:, None] * (ratio - 1)).log().sum(1).argmax()] for ratio in seen)
    control, vote = (-(p * (1 + weight * (ratio - 1))).log() for weight, ratio in zip(weights, unseen, strict=True))
    return -p.log(), control, vote
