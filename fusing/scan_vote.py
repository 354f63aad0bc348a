"""Tries a vote for `oblivion scan`: the very model that `fuse` would build, around two models that are already loaded.

In a vote, a whole donor model runs beside a host model, and its prediction q is mixed into the host's prediction p.
`fuse` gives each of them a fixed share, unless it has data on which to fit the donor's share token by token.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..checkpoints.loading import build_on_meta, fast_precision
from ..data.forms import Document
from ..modeling_oblivion import OblivionForCausalLM
from ..oblivion_call import add_hooks
from ..utils.console import progress
from ..utils.models import input_device, on_device_of
from .copies import own_tensors
from .plan import Plan
from .reading import vocabulary_tables
from .scan_passages import Reader
from .selfcheck import self_check
from .shares import default_shares
from .vote_fit import fit_votes, label_ballots


class LabelVotes(NamedTuple):
    """For each token that the host had to predict: log(q / p), and the donor's share of the mix."""

    log_ratios: Tensor
    shares: Tensor


class TrialVote:
    """One way round of voting. This raises an `InputError` if the models cannot vote so, and needs no weights for that.

    Args:
        plan: A fusion with one seam, which names the donor.
        reader: The host's.
    """

    def __init__(self, plan: Plan, reader: Reader) -> None:
        self.plan = plan
        self.reader = reader
        [self.seam] = plan.config.seams
        self_check(plan)
        self.tensors = vocabulary_tables(self.seam, plan.host, plan.donors[self.seam.name])
        self.tensors.update(default_shares(build_on_meta(OblivionForCausalLM, plan.config))[self.seam.name])

    def fit(self, host: PreTrainedModel, donor: PreTrainedModel, passages: list[Document], tokens: int) -> None:
        """From now on, try the vote with its weight fitted to the loss on these passages."""
        readable = [passage.with_only(self.reader.media_kinds) for passage in passages]
        with self._fusion(host, donor) as fusion:
            fitted = fit_votes(fusion, [self.seam.name], self.reader.maker, readable, tokens)
        for name, tensor in fitted.items():
            self.tensors[name.removeprefix(f"seams.{self.seam.name}.")] = tensor

    def run(self, host: PreTrainedModel, donor: PreTrainedModel, passages: list[Document]) -> LabelVotes:
        """How the donor votes on the passages."""
        ballots = []
        label = f"Scoring a vote in {self.plan.host.credit}"
        with self._fusion(host, donor) as fusion, progress(label, len(passages)) as advance:
            for passage in passages:
                for batch in self.reader.batches(passage):
                    with fast_precision(host):
                        chunks = list(label_ballots(fusion, on_device_of(host, batch), gates=1.0))
                    ballots += [chunk.ballots[self.seam.name] for chunk in chunks]
                advance(1)
        return LabelVotes(
            log_ratios=torch.cat([ballot.ratio for ballot in ballots]).flatten().log().cpu(),
            shares=torch.cat([ballot.weight for ballot in ballots]).flatten().cpu(),
        )

    @contextmanager
    def _fusion(self, host: PreTrainedModel, donor: PreTrainedModel) -> Iterator[OblivionForCausalLM]:
        """The fusion holds the two models' own modules, so it takes no memory, and they run wherever they lie.

        They may be the caller's, so every hook is taken off them again.
        """
        fusion = build_on_meta(OblivionForCausalLM, self.plan.config, for_gpu=True).eval()
        seam = fusion.seams[self.seam.name]
        tensors = {}
        for name, placeholder in own_tensors(seam).items():
            tensor = self.tensors.get(name, torch.zeros(placeholder.shape))
            tensors[name] = tensor.to(input_device(host), placeholder.dtype)
        seam.load_state_dict(tensors, strict=False, assign=True)

        head = donor.get_output_embeddings()
        fusion.host = host
        seam.block = donor.get_decoder()
        seam.vote.head = head

        def to_donor_dtype(module: nn.Module, args: tuple[Tensor]) -> Tensor:
            return args[0].to(donor.dtype)  # a saved fusion has one dtype, and these models may have two

        with ExitStack() as hooks:
            for handle in add_hooks(host, fusion.config):
                hooks.enter_context(handle)
            hooks.enter_context(head.register_forward_pre_hook(to_donor_dtype))
            yield fusion
