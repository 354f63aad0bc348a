"""Scores a vote for `oblivion scan`, and the control that every use of a donor must beat.

Both mix a second prediction q into the prediction p of the host, the model to improve:

    (1 - w) p + w q  =  p (1 + w (q / p - 1))

In the vote, q is the prediction of the donor, a second model that reads the host's tokens. In the control, q is how
common each token is in the data. Here each has a single weight w for all tokens, which is chosen on the fit texts.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..base_errors import InputError
from ..configuration_oblivion import OblivionConfig, SeamConfig
from ..oblivion_block import run_stack
from ..oblivion_tokens import TokenMap
from ..oblivion_vote import Vote
from ..utils.console import note
from ..utils.models import input_device
from .alignment import AlignedText, count_host_tokens
from .plan import Plan
from .scan_trial import Trial
from .selfcheck import self_check
from .streams import text_logits
from .token_tables import build_token_tables
from .vocabulary import Vocabulary

WEIGHTS = torch.linspace(0, 0.98, 50)  # the values of w that are tried
PSEUDOCOUNT = 0.01  # so that the control gives some probability to tokens that the fit texts lack


class VoteScore(NamedTuple):
    """Losses on each held-out token. If these two models cannot vote, the vote's `losses` are the host's own."""

    losses: Tensor
    control_losses: Tensor
    is_possible: bool


class _Predictions(NamedTuple):
    """For each token that is to be predicted: p, and q / p for the control and for the vote."""

    host_probabilities: Tensor
    control_ratios: Tensor
    vote_ratios: Tensor


class _Voter:
    """Makes a loaded donor vote as it would in a fusion, with the fusion's own modules, and no copy of its weights."""

    def __init__(self, donor: PreTrainedModel, seam: SeamConfig, tables: dict[str, Tensor]) -> None:
        self.donor = donor
        with torch.device("meta"):
            self.token_map = TokenMap(seam)
            self.vote = Vote(seam, host_width=0)  # that width only sizes the layer that learns w, which is not used
        self.vote.head = nn.Identity()  # type: ignore[assignment]  # so that no memory is allocated for a head
        modules = nn.ModuleDict({"tokens": self.token_map, "vote": self.vote})  # named as in a seam, like the tables
        modules.to_empty(device="cpu").load_state_dict(tables, strict=False)
        self.vote.head = donor.get_output_embeddings()

    def ratios(self, host_probabilities: Tensor, host_ids: Tensor, positions: list[int]) -> Tensor:
        """q / p at these positions of a text, [positions, host vocabulary]."""
        length = max(positions, default=0) + 1
        embeddings = self.token_map(host_ids[None, :length], torch.arange(length)[None], self._embed)
        donor_states = run_stack(self.donor.get_decoder(), embeddings)[0, positions]
        return self.vote.ratio(host_probabilities, donor_states)

    def _embed(self, donor_ids: Tensor) -> Tensor:
        return self.donor.get_input_embeddings()(donor_ids.to(input_device(self.donor)))


def score_vote(trial: Trial, plan: Plan) -> VoteScore:
    """Fit the weight of the vote and of the control, and score both. The plan's one seam names the donor."""
    voter = _build_voter(trial.donor, plan)
    counts = count_host_tokens(trial.fit_texts, plan.config.vocab_size) + PSEUDOCOUNT
    frequencies = counts / counts.sum()

    # One number needs few texts to fit it.
    fitting = _predict(trial, trial.fit_texts[: len(trial.held_out)], frequencies, voter)
    vote_weight = _best_weight(fitting.vote_ratios)
    control_weight = _best_weight(fitting.control_ratios)

    held_out = _predict(trial, trial.held_out, frequencies, voter)
    vote_probabilities = held_out.host_probabilities * _mixing_factor(vote_weight, held_out.vote_ratios)
    control_probabilities = held_out.host_probabilities * _mixing_factor(control_weight, held_out.control_ratios)
    return VoteScore(
        losses=-vote_probabilities.log(),
        control_losses=-control_probabilities.log(),
        is_possible=voter is not None,
    )


def _build_voter(donor: PreTrainedModel, plan: Plan) -> _Voter | None:
    """None if either model fails the check for a vote. The user is then told why."""
    [(name, donor_source)] = plan.donors.items()
    whole_donor = SeamConfig(name=name, donor_config=donor_source.config)
    config = OblivionConfig(host_config=plan.host.config, seams=[whole_donor])
    try:
        self_check(replace(plan, config=config))
    except InputError as error:
        note(str(error))
        return None
    [seam] = config.seams  # the config's own copy, with what the check measured
    host_vocabulary = Vocabulary.of_model(plan.host, seam.known_tokens)
    donor_vocabulary = Vocabulary.of_model(donor_source, seam.donor_config.vocab_size)
    tables = build_token_tables(seam, host_vocabulary, donor_vocabulary)
    return _Voter(donor, seam, tables)


def _predict(trial: Trial, texts: list[AlignedText], frequencies: Tensor, voter: _Voter | None) -> _Predictions:
    """The predictions for the tokens of these texts that both tokenizers split off alike."""
    host_probabilities = []
    control_ratios = []
    vote_ratios = []
    for text in texts:
        targets = text.shared_targets().host
        with trial.precision():
            probabilities = text_logits(trial.host, text.host_ids)[targets.positions].float().softmax(-1).cpu()
            if voter is None:
                ratios = torch.ones_like(probabilities)
            else:
                ratios = voter.ratios(probabilities, torch.tensor(text.host_ids), targets.positions)
        next_ids = torch.tensor(targets.next_ids, dtype=torch.long)
        rows = torch.arange(len(next_ids))
        target_probabilities = probabilities[rows, next_ids].clamp_min(1e-30)
        host_probabilities.append(target_probabilities)
        control_ratios.append(frequencies[next_ids] / target_probabilities)
        vote_ratios.append(ratios[rows, next_ids])
    return _Predictions(torch.cat(host_probabilities), torch.cat(control_ratios), torch.cat(vote_ratios))


def _mixing_factor(weight: Tensor, ratios: Tensor) -> Tensor:
    """The factor by which mixing changes p, given q / p."""
    return 1 + weight * (ratios - 1)


def _best_weight(ratios: Tensor) -> Tensor:
    """The one of `WEIGHTS` under which the tokens are most likely."""
    log_likelihoods = _mixing_factor(WEIGHTS[:, None], ratios).log().sum(1)
    return WEIGHTS[log_likelihoods.argmax()]
