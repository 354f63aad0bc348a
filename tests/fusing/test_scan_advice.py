"""What `scan` advises, given the losses."""

import pytest
import torch

from oblivion.fusing.scan_advice import LOSES_MEDIA, OVER_BUDGET, Choice, Comparison, advise, recommend
from oblivion.fusing.scan_grid import Cut, CutGrid
from oblivion.fusing.scan_losses import Losses

MODELS = {"host": ("A", None), "donor": ("B", None), "vote": ("A", "B"), "reversed vote": ("B", "A")}


def losses(mean, seed, passages=40):
    noise = torch.randn(passages, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return Losses(100 * (mean + 0.1 * (noise - noise.mean())), torch.full((passages,), 100.0))


def compare(means, barred=None, lost=None, passages=40):
    choices = {}
    for seed, ((key, (host, voter)), mean) in enumerate(zip(MODELS.items(), means, strict=True)):
        reasons = frozenset((barred or {}).get(key, ()))
        lost_media = frozenset({"image"} if host == lost else ())
        choices[key] = Choice(host, voter, losses(mean, seed, passages), 200 if voter else 100, lost_media, reasons)
    return Comparison(choices, {key: choices[key].losses for key in ("host", "donor")})


@pytest.mark.parametrize(
    ("means", "recommendation", "said"),
    [
        ((2, 2.5, 1.5, 1.499), "vote", "with A as the host and B as a donor that votes. That predicts this data 25.0%"),
        ((2, 2.5, 1.5, 1), "vote", "with B as the host"),
        ((2, 1, 1.2, 1.2), "donor", "Use B alone. It predicts this data 50.0% better than A. No fusion"),
        ((2, 1, 0.999, 1.2), "donor", "too little data to tell whether a vote with A as the host is better"),
        ((2, 3, 2.2, 2.2), "nothing", "Keep A alone: B has nothing to offer"),
        ((2, 3, 1.999, 2.2), "nothing", "Keep A alone for now. There is too little data"),
    ],
)
def test_the_simplest_choice_that_nothing_clearly_beats_is_advised(means, recommendation, said):
    assert recommend(compare(means), None) == recommendation
    assert said in " ".join(advise(compare(means), None, "B"))


def test_a_handful_of_passages_decides_nothing():
    assert "too little data" in advise(compare((2, 2, 1, 1), passages=3), None, "B")[1]


def test_a_vote_must_beat_the_control_of_the_donor_too():
    comparison = compare((3, 2, 1.8, 1.8))
    comparison.controls["donor"] = losses(1.7, seed=9)
    assert recommend(comparison, None) == "donor"


def test_a_gain_that_needs_no_donor_is_explained():
    comparison = compare((3, 4, 2, 2.5))
    comparison.controls["host"] = losses(1.5, seed=9)
    first, second = advise(comparison, None, "B")
    assert "nothing to offer" in first and "scores 33.3% better, merely knowing which tokens" in second


def test_the_user_is_told_what_a_host_that_cannot_see_would_gain_and_lose():
    blind = {"donor": [LOSES_MEDIA], "reversed vote": [LOSES_MEDIA]}
    advice = advise(compare((2, 1, 1.25, 1.25), blind, lost="B"), None, "B")
    assert "with A as the host" in advice[0]
    assert advice[-1] == "If you need no pictures, B alone is 20.0% better than a vote with A as the host."
    assert "Unlike B, it cannot take pictures." in advise(compare((2, 2, 1, 1.5), lost="A"), None, "B")


@pytest.mark.parametrize("wins", [False, True])
def test_a_cut_is_called_the_best_only_if_it_wins_and_a_gain_over_the_budget_is_not_called_nothing(wins):
    comparison = compare((2, 3, 1, 1), {"vote": [OVER_BUDGET], "reversed vote": [OVER_BUDGET]})
    cut = Cut(0, 1, 2, parameters=50, loss=1.0 if wins else 4.0, promise=float(wins))
    grid = CutGrid([cut], {0: 1.0}, host_loss=2, donor_loss=3, tokens=640, beats_host=wins, beats_donor=wins)
    advice = " ".join(advise(comparison, grid, "B"))
    assert recommend(comparison, grid) == ("cut" if wins else "nothing")
    assert ("Best cut" in str(grid)) == advice.startswith("Cut B into A") == wins
    assert ("no clear win untrained" in advice) != wins
    assert "A budget of 100 would allow a vote" in advice and "nothing to offer" not in advice
