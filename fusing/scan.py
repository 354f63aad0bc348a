"""`oblivion scan`: find out, before anything is fused or trained, whether and how to combine two models.

The host is the model to improve, and the donor is the model that might improve it. The steps are:

1. Score each model alone on passages of the user's data (scan_passages.py).
2. Score a vote, in which both models run and their predictions are mixed, with each as the host (scan_vote.py).
3. Only if no vote is possible or within the budget, and the donor knows something of the data, score cuts, which run
   some of the donor's layers inside the host (scan_cuts.py).
4. Advise the simplest choice that nothing clearly beats (scan_advice.py).
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from transformers import PreTrainedModel

from ..base_errors import InputError, require_positive
from ..base_families import language_model_class
from ..checkpoints.loading import build_on_meta, load_model
from ..checkpoints.source import ModelLike, Source
from ..data.documents import Documents
from ..utils.console import note
from ..utils.files import PathLike, require_new, write_text
from .plan import Plan, plan_fusion
from .recipe import read_recipe
from .scan_advice import LOSES_MEDIA, OVER_BUDGET, Choice, Comparison, advise, recommend
from .scan_cuts import CutSearch
from .scan_grid import CutGrid
from .scan_losses import Losses, best_share, mix
from .scan_passages import Reader, choose_passages, control_losses, predict
from .scan_report import Scan
from .scan_vote import TrialVote


def scan(
    host: ModelLike,
    donor: ModelLike,
    data: object,
    out: PathLike | None = None,
    *,
    budget: float | None = None,
    tokens: int = 24_000,
    column: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Scan:
    """Say whether to fuse two models, how, and which should be the host, or which of them to use alone.

    Args:
        host: The model to improve: a folder, Hub id or loaded model.
        donor: The model that might improve it, given in the same way.
        data: Texts or conversations of the kind that the fusion is meant for.
        out: A new file for the recipe. If cuts are tried, they are drawn beside it, with the suffix `.svg`.
        budget: The most parameters that may be added to `host`. If it rules out a vote, cuts are tried.
        tokens: How many tokens to fit and score on. A quarter of them are scored.
        column: The data's column to read, if it has none of the usual forms.
        device: Where the models run. By default, on the GPUs if there are any.
        dtype: The dtype in which the models run.
    """
    require_positive(budget=budget, tokens=tokens)
    if out is not None:
        recipe_path = require_new(out)
        heat_map_path = require_new(Path(out).with_suffix(".svg"))
    documents = Documents(data, column)
    host_source = Source(host, device=device, dtype=dtype)
    donor_source = Source(donor, device=device, dtype=dtype)
    result = _Scanner(host_source, donor_source, documents, budget, tokens).run()

    if out is not None and result.recipe is not None:
        comment = "".join(f"# {sentence}\n" for sentence in result.advice)
        write_text(recipe_path, comment + yaml.safe_dump(result.recipe, sort_keys=False, allow_unicode=True))
    if out is not None and result.grid is not None:
        write_text(heat_map_path, result.grid.heat_map())
    return result


@dataclass(eq=False)
class _Parent:
    """One of the two models. `name` is what the advice calls it."""

    source: Source
    name: str

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.source)

    @cached_property
    def parameters(self) -> int:
        config = self.source.config
        return build_on_meta(language_model_class(config), config).num_parameters()

    @cached_property
    def model(self) -> PreTrainedModel:
        return load_model(self.source, widen=True)


class _Pairing(NamedTuple):
    """A vote, one way round."""

    host: _Parent
    voter: _Parent
    trial: TrialVote


class _Scanner:
    """One scan. Whatever can be refused without the models' weights is refused as this is made."""

    def __init__(self, host: Source, donor: Source, documents: Documents, budget: float | None, tokens: int) -> None:
        last_layer = donor.config.get_text_config().num_hidden_layers - 1
        cut_plan = _plan(host, donor, first_layer=0, last_layer=last_layer, after_layer=0)
        host_name, donor_name = _short_names(host, donor)
        self.host = _Parent(host, host_name)
        self.donor = _Parent(donor, donor_name)
        self.budget = budget
        self.tokens = tokens
        self.passages = choose_passages(self.host.reader, self.donor.reader, documents, tokens)
        self.pairings = self._possible_pairings()

        self.cut_search = None
        if all(self._barred(pairing.host, pairing.voter) for pairing in self.pairings.values()):
            self.cut_search = CutSearch(cut_plan, documents, budget, tokens)

    @torch.no_grad()
    def run(self) -> Scan:
        """Load both models, score the choices, and advise."""
        comparison = self._compare()
        grid = None
        if self.cut_search is not None and not comparison.donor_is_useless:
            grid = self.cut_search.run(self.host.model, self.donor.model)
        return Scan(
            advice=advise(comparison, grid, self.donor.name),
            recommendation=recommend(comparison, grid),
            recipe=self._best_recipe(comparison, grid),
            choices=comparison.choices,
            control_bits_per_byte={key: losses.mean for key, losses in comparison.controls.items()},
            grid=grid,
        )

    def _possible_pairings(self) -> dict[str, _Pairing]:
        """The user's order is preferred, unless the donor takes media that the host does not."""
        orders = [("vote", self.host, self.donor)]
        if self.passages.donor_can_read:
            orders.append(("reversed vote", self.donor, self.host))
        if self.donor.reader.media_kinds > self.host.reader.media_kinds:
            orders.reverse()

        pairings = {}
        for key, host, voter in orders:
            try:
                pairings[key] = _Pairing(host, voter, TrialVote(_plan(host.source, voter.source), host.reader))
            except InputError as error:
                note(f"A vote with {host.name} as the host is not tried. {error}")
        return pairings

    def _compare(self) -> Comparison:
        """Score each model alone and each even vote. Fitting is slow, so it is done only where it may decide."""
        parents = {"host": self.host}
        if self.passages.donor_can_read:
            parents["donor"] = self.donor
        comparison = Comparison(choices={}, controls={})
        predictions = {}
        for key, parent in parents.items():
            alone = predict(parent.model, parent.reader, self.passages.scored)
            predictions[parent] = alone
            comparison.choices[key] = self._choice(parent, None, alone.losses(alone.log_probs))
            comparison.controls[key] = control_losses(alone, parent.reader, self.passages.spare)

        def score(pairing: _Pairing) -> tuple[Choice, Losses]:
            """The vote as it is, and its losses at the best single share, which hint at what a fit would gain."""
            alone = predictions[pairing.host]
            votes = pairing.trial.run(pairing.host.model, pairing.voter.model, self.passages.scored)
            losses = alone.losses(mix(alone.log_probs, votes.log_ratios, votes.shares))
            share = best_share(alone.log_probs, votes.log_ratios)
            at_best_share = alone.losses(mix(alone.log_probs, votes.log_ratios, share))
            return self._choice(pairing.host, pairing.voter, losses), at_best_share

        worth_fitting = []
        for key, pairing in self.pairings.items():
            choice, at_best_share = score(pairing)
            comparison.choices[key] = choice
            if not choice.barred and comparison.beats_controls(at_best_share):
                worth_fitting.append(pairing)

        if worth_fitting and comparison.best() in parents:
            pairing = worth_fitting[0]
            pairing.trial.fit(pairing.host.model, pairing.voter.model, self.passages.spare, self.tokens)
            choice, _ = score(pairing)
            comparison.choices["fitted vote"] = replace(choice, is_fitted=True)
        return comparison

    def _choice(self, host: _Parent, voter: _Parent | None, losses: Losses) -> Choice:
        all_media = self.host.reader.media_kinds | self.donor.reader.media_kinds
        return Choice(
            host=host.name,
            voter=None if voter is None else voter.name,
            losses=losses,
            parameters=_parameters(host, voter),
            lost_media=frozenset(all_media - host.reader.media_kinds),
            barred=self._barred(host, voter),
        )

    def _barred(self, host: _Parent, voter: _Parent | None) -> frozenset[str]:
        """The reasons why `host`, alone or with `voter`, may not take the place of the user's host."""
        reasons = set()
        if self.budget is not None and _parameters(host, voter) - self.host.parameters > self.budget:
            reasons.add(OVER_BUDGET)
        if self.host.reader.media_kinds - host.reader.media_kinds:
            reasons.add(LOSES_MEDIA)
        return frozenset(reasons)

    def _best_recipe(self, comparison: Comparison, grid: CutGrid | None) -> dict[str, Any] | None:
        """The fusion that is advised. If none is, the vote with the lowest loss, or else the most promising cut."""
        allowed = [comparison.choices[key] for key in comparison.allowed()]
        votes = [choice for choice in allowed if choice.voter is not None]
        if votes:
            vote = comparison.choices[comparison.best()]
            if vote.voter is None:
                vote = min(votes, key=lambda choice: choice.bits_per_byte)
            if vote.host == self.host.name:
                return _recipe(self.host.source, self.donor.source)
            return _recipe(self.donor.source, self.host.source)
        if grid is None:
            return None
        cut = grid.cuts[0]
        return _recipe(
            self.host.source,
            self.donor.source,
            first_layer=cut.first_layer,
            last_layer=cut.last_layer,
            after_layer=cut.after_layer,
            bypass=True,
            max_relative_rms=2,
        )


def _parameters(host: _Parent, voter: _Parent | None) -> int:
    return host.parameters if voter is None else host.parameters + voter.parameters


def _short_names(host: Source, donor: Source) -> tuple[str, str]:
    """Names that tell the two apart."""
    host_name = Path(host.credit).name
    donor_name = Path(donor.credit).name
    if host_name == donor_name:
        return f"the first {host_name}", f"the second {donor_name}"
    return host_name, donor_name


def _seam_name(donor: Source) -> str:
    return re.sub(r"[^a-z0-9]+", "_", f"from_{Path(donor.name).name}".lower())


def _recipe(host: Source, donor: Source, **cut: int) -> dict[str, Any]:
    """A recipe with one seam, which is a vote unless it is given the keys of a cut."""
    return {"host": host.location, "seams": [{"name": _seam_name(donor), "donor": donor.location, **cut}]}


def _plan(host: Source, donor: Source, **cut: int) -> Plan:
    """The plan for `_recipe`, from parents that are already open."""
    return plan_fusion(read_recipe({"host": host, "seams": [{"name": _seam_name(donor), "donor": donor, **cut}]}))
