"""`oblivion scan`: find out, before anything is fused or trained, how one model can best use another.

The host is the model to improve, and the donor is the model that might improve it. There are three ways to use it:

- a cut: some of the donor's layers run between two of the host's, and add to its residual stream (`scan_cuts.py`);
- a vote: the whole donor runs beside the host, and its prediction is mixed into the host's (`scan_vote.py`);
- the donor alone, in the host's place.

Each is fitted on most of the user's texts and scored on the rest. All are scored on the same tokens, those that both
tokenizers split off alike, so that their losses can be compared. Each must beat a control: the host mixed with the
data's token frequencies, which anything fitted on the data learns without a donor.
"""

import re
from pathlib import Path

import torch
import yaml
from transformers import PreTrainedModel

from ..base_errors import InputError, require_positive
from ..checkpoints.loading import load_model
from ..checkpoints.source import ModelLike, Source
from ..data.documents import Documents
from ..utils.files import PathLike, require_new, write_text
from ..utils.models import modalities
from .alignment import AlignedText, align_texts
from .head_map import solve_head_map
from .plan import Plan, plan_fusion
from .recipe import read_recipe
from .scan_cuts import Block, ScoredCut, candidate_blocks, candidate_host_layers, score_cuts
from .scan_report import OVER_BUDGET, Cut, Scan, compare_choices
from .scan_trial import Trial
from .scan_vote import score_vote
from .selfcheck import self_check
from .sensitivity import measure_sensitivity

HELD_OUT_EVERY = 8  # one text in this many is kept out of the fits, for scoring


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
    """Say whether `donor` should vote in `host`, be cut into it, take its place, or be left alone.

    Args:
        host: The model to improve: a folder, Hub id or loaded model.
        donor: The model that might improve it, given in the same way.
        data: Text of the kind that the fusion is meant for.
        out: A new file for the recipe. The heat map is drawn beside it, with the suffix `.svg`.
        budget: The most parameters that may be added. A cut runs to the donor's last layer, or as far as this allows.
        tokens: How many tokens to fit and score on. Their residual streams are held in memory.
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
    plan = _plan_longest_cut(host_source, donor_source)
    blocks = candidate_blocks(plan, budget)

    texts = align_texts(host_source, donor_source, documents.sample(), tokens)
    held_out = texts[::HELD_OUT_EVERY]
    fit_texts = [text for index, text in enumerate(texts) if index % HELD_OUT_EVERY != 0]
    if not fit_texts or not any(text.shared_targets().host.positions for text in held_out):
        raise InputError(f"{documents.name} is too short to fit on one part and score on another. A few pages will do.")
    self_check(plan)

    result = _measure(plan, blocks, fit_texts, held_out, budget)
    if out is not None:
        recipe = yaml.safe_dump(result.recipe, sort_keys=False, allow_unicode=True)
        write_text(recipe_path, f"# {result.verdict}\n{recipe}")
        write_text(heat_map_path, result.heat_map())
    return result


def _plan_longest_cut(host: Source, donor: Source) -> Plan:
    """A fusion whose one cut has all of the donor's layers. Checking it checks the layers of every shorter cut."""
    seam = {
        "name": re.sub(r"[^a-z0-9]+", "_", f"from_{Path(donor.name).name}".lower()),
        "donor": donor,
        "first_layer": 0,
        "last_layer": donor.config.get_text_config().num_hidden_layers - 1,
        "after_layer": 0,
    }
    return plan_fusion(read_recipe({"host": host, "seams": [seam]}))


@torch.no_grad()
def _measure(
    plan: Plan, blocks: list[Block], fit_texts: list[AlignedText], held_out: list[AlignedText], budget: float | None
) -> Scan:
    """Load both models, score each way to use the donor, and compare the ways."""
    [seam] = plan.config.seams
    donor_source = plan.donors[seam.name]
    host = load_model(plan.host, widen=True)
    donor = load_model(donor_source, widen=True)
    trial = Trial(host, donor, fit_texts, held_out)

    host_layers = candidate_host_layers(plan.config.num_hidden_layers)
    scored_cuts = score_cuts(trial, host_layers, blocks, seam.layer_outputs)
    host_loss = trial.host_loss()
    head_map = solve_head_map(host, plan.host.tokenizer(), donor, donor_source.tokenizer(), fit_texts)
    sensitivity = measure_sensitivity(trial, host_layers, head_map, host_loss)
    cuts = {_rate_cut(scored, host_loss, sensitivity): scored.losses for scored in scored_cuts}
    ranked_cuts = sorted(cuts, key=lambda cut: (-cut.promise, cut.loss))
    best_cut = ranked_cuts[0]

    donor_losses = trial.donor_losses()
    vote = score_vote(trial, plan)

    losses = {"cut": cuts[best_cut], "vote": vote.losses, "donor": donor_losses}
    added_parameters = {
        "cut": best_cut.parameters,
        "vote": donor.num_parameters(),
        "donor": donor.num_parameters() - host.num_parameters(),
    }
    barred = _barred_choices(host, donor, added_parameters, budget, can_vote=vote.is_possible)
    comparison = compare_choices(vote.control_losses, losses, added_parameters, barred)
    return Scan(
        host=plan.host.location,
        donor=donor_source.location,
        name=seam.name,
        cuts=ranked_cuts,
        sensitivity=sensitivity,
        host_loss=host_loss,
        donor_loss=donor_losses.mean().item(),
        tokens=trial.target_count,
        control_loss=comparison.control_loss,
        choices=comparison.choices,
        recommendation=comparison.recommendation,
    )


def _rate_cut(scored: ScoredCut, host_loss: float, sensitivity: dict[int, float]) -> Cut:
    """A cut is promising if the donor predicts better than the host through it, and the host passes that on."""
    loss = scored.losses.mean().item()
    lead = max(host_loss - loss, 0.0)
    return Cut(
        after_layer=scored.after_layer,
        first_layer=scored.block.first_layer,
        last_layer=scored.block.last_layer,
        parameters=scored.block.parameters,
        loss=loss,
        promise=sensitivity[scored.after_layer] * lead,
    )


def _barred_choices(
    host: PreTrainedModel,
    donor: PreTrainedModel,
    added_parameters: dict[str, int],
    budget: float | None,
    can_vote: bool,
) -> dict[str, str]:
    """The choices that cannot be recommended, whatever their loss, each with the reason."""
    barred = {}
    for choice, parameters in added_parameters.items():
        if budget is not None and parameters > budget:
            barred[choice] = OVER_BUDGET
    if not can_vote:
        barred["vote"] = "these parents cannot vote"
    if modalities(host.config) - modalities(donor.config):
        barred["donor"] = "it lacks the host's towers"
    return barred
