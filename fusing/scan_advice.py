"""Decides what `oblivion scan` advises, and puts that into words.

The user has a model to improve, the host, and one that might improve it, the donor. The choices have these keys:

- "host" and "donor": either model alone.
- "vote": both run, and the donor's prediction is mixed into the host's at a fixed share.
- "reversed vote": the same, with the donor as the host.
- "fitted vote": one of those two, with shares that are fitted on the data. It is tried only if neither is good enough.

A cut, which runs only some of the donor's layers inside the host, is judged apart from these (see scan_grid.py).
"""

from collections.abc import Callable
from dataclasses import dataclass

from .scan_grid import CutGrid
from .scan_losses import Losses

# The reasons why a choice may not be advised, whatever its loss.
OVER_BUDGET = "over the budget"
LOSES_MEDIA = "loses media"
MEDIA_NAMES = {"image": "pictures", "video": "video", "audio": "sound"}

Beats = Callable[[Losses, Losses], bool]


@dataclass(frozen=True)
class Choice:
    """One way to use the two models, and how it scored.

    Attributes:
        host: The name of the model whose tokenizer, chat format and media encoders it has.
        voter: The name of the model that votes beside that one, if any does.
        losses: In bits, against bytes.
        parameters: How many it has in all.
        lost_media: The kinds of media that it cannot take, though one of the two models can.
        barred: The reasons why it may not be advised.
    """

    host: str
    voter: str | None
    losses: Losses
    parameters: int
    lost_media: frozenset[str] = frozenset()
    barred: frozenset[str] = frozenset()
    is_fitted: bool = False

    @property
    def bits_per_byte(self) -> float:
        """The loss, as `oblivion eval` reports it."""
        return self.losses.mean

    @property
    def label(self) -> str:
        """What the choice is, in a few words."""
        if self.voter is None:
            return f"{self.host} alone"
        kind = "fitted vote" if self.is_fitted else "vote"
        return f"a {kind} with {self.host} as the host"

    @property
    def lost_media_words(self) -> str:
        """Such as "pictures or video"."""
        return " or ".join(name for kind, name in MEDIA_NAMES.items() if kind in self.lost_media)


@dataclass
class Comparison:
    """The choices that were scored.

    Attributes:
        choices: In the order of preference. A later one must beat an earlier one in order to be advised.
        controls: For "host", and for "donor" if it was scored, that model mixed with the data's token frequencies.
    """

    choices: dict[str, Choice]
    controls: dict[str, Losses]

    def allowed(self, despite: str | None = None) -> list[str]:
        """The choices that nothing bars, or nothing but the reason `despite`."""
        return [key for key, choice in self.choices.items() if choice.barred <= {despite}]

    def best(self, beats: Beats = Losses.clearly_beats, despite: str | None = None) -> str:
        """The choice to advise. It beats the best before it, and the control of each model that could serve alone."""
        allowed = self.allowed(despite)
        best = "host"
        for key in allowed[1:]:
            rivals = [self.controls[other] for other in allowed if other in self.controls and other != key]
            rivals.append(self.choices[best].losses)
            if all(beats(self.choices[key].losses, rival) for rival in rivals):
                best = key
        return best

    def beats_controls(self, losses: Losses) -> bool:
        """Whether a vote with these losses would be advised before either model alone."""
        return all(losses.clearly_beats(self.controls[key]) for key in self.allowed() if key in self.controls)

    @property
    def donor_is_useless(self) -> bool:
        """Whether the whole donor was tried, and in no way came out ahead of the host's control."""
        others = [choice for key, choice in self.choices.items() if key != "host"]
        return bool(others) and not any(choice.losses.is_ahead_of(self.controls["host"]) for choice in others)


def recommend(comparison: Comparison, grid: CutGrid | None) -> str:
    """One of "vote", "donor", "cut" and "nothing", which means the host as it is."""
    best = comparison.best()
    if comparison.choices[best].voter is not None:
        return "vote"
    if grid is not None and grid.beats_host and (best == "host" or grid.beats_donor):
        return "cut"
    return "donor" if best == "donor" else "nothing"


def advise(comparison: Comparison, grid: CutGrid | None, donor_name: str) -> list[str]:
    """The advice as sentences. The first says what to do."""
    best = comparison.choices[comparison.best()]
    host = comparison.choices["host"]
    recommendation = recommend(comparison, grid)

    if recommendation == "vote":
        sentences = _advise_vote(comparison, best)
    elif recommendation == "donor":
        sentences = [f"Use {best.label}. It predicts this data {_margin(best, host)} than {host.host}."]
        sentences.append(_describe_contender(comparison) or "No fusion that you could use is clearly better.")
    elif recommendation == "cut":
        assert grid is not None
        sentences = [f"Cut {donor_name} into {host.host}, and train the cut: {grid.cuts[0].label}."]
    else:
        sentences = _advise_host(comparison, donor_name)

    if best.lost_media and best is not host:
        sentences.append(f"Unlike {donor_name}, it cannot take {best.lost_media_words}.")
    sentences += _describe_barred(comparison)
    if grid is not None and recommendation != "cut":
        sentences.append(
            "The recipe holds the most promising cut, which is no clear win untrained. A cut gains from training, so "
            "you could still train it, beside `--control no-donor`."
        )
    return sentences


def _advise_vote(comparison: Comparison, vote: Choice) -> list[str]:
    parents = [comparison.choices[key] for key in comparison.allowed() if key in comparison.controls]
    margins = [f"{_margin(vote, parent)} than {parent.label}" for parent in parents]
    sentences = [
        f"Fuse them, with {vote.host} as the host and {vote.voter} as a donor that votes.",
        f"That predicts this data {', and '.join(margins)}. It takes the memory and time of both models.",
    ]
    if vote.is_fitted:
        sentences.append("A fixed mix is not enough here, so give `oblivion fuse` your data with --calibrate.")
    if vote.host != comparison.choices["host"].host:
        sentences.append(f"This reverses the order that you gave, so the result has the chat format of {vote.host}.")
    return sentences


def _advise_host(comparison: Comparison, donor_name: str) -> list[str]:
    host = comparison.choices["host"]
    advice = f"Keep {host.label}"
    contender = _describe_contender(comparison)
    if contender:
        return [f"{advice} for now.", contender]
    if comparison.donor_is_useless:
        sentences = [f"{advice}: {donor_name} has nothing to offer on this data."]
    else:
        sentences = [f"{advice}: nothing that you could use is clearly better."]

    allowed = [comparison.choices[key] for key in comparison.allowed()]
    lowest = min(allowed, key=lambda choice: choice.bits_per_byte)
    if lowest.losses.clearly_beats(host.losses):
        sentences.append(
            f"Though {lowest.label} scores {_margin(lowest, host)}, merely knowing which tokens are common gains about "
            "as much or more. Try `oblivion train` on this data instead."
        )
    return sentences


def _describe_contender(comparison: Comparison) -> str | None:
    """A choice that is ahead of the one that is advised, but perhaps only by chance."""
    best = comparison.choices[comparison.best()]
    contender = comparison.choices[comparison.best(Losses.is_ahead_of)]
    if not contender.losses.is_ahead_of(best.losses):
        return None
    return (
        f"There is too little data to tell whether {contender.label} is better, though it scores "
        f"{_margin(contender, best)} here. Give more data, or raise --tokens."
    )


def _describe_barred(comparison: Comparison) -> list[str]:
    """What would be advised if the budget, or the host's media, did not matter."""
    best = comparison.choices[comparison.best()]
    sentences = []

    costly = comparison.choices[comparison.best(despite=OVER_BUDGET)]
    if costly.barred:
        added = costly.parameters - comparison.choices["host"].parameters
        sentences.append(
            f"A budget of {added:,} would allow {costly.label}, which is {_margin(costly, best)} than {best.label}."
        )
    lossy = comparison.choices[comparison.best(despite=LOSES_MEDIA)]
    if lossy.barred:
        sentences.append(
            f"If you need no {lossy.lost_media_words}, {lossy.label} is {_margin(lossy, best)} than {best.label}."
        )
    return sentences


def _margin(choice: Choice, other: Choice) -> str:
    """Such as "4.2% better"."""
    gain = 1 - choice.bits_per_byte / other.bits_per_byte
    return f"{gain:.1%} better" if gain >= 0 else f"{-gain:.1%} worse"
