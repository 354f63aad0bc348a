"""Decides from paired intervals whether a model is better than its rivals, and says so in words.

The model under test is the subject. For a fusion, its rivals are the models that it was made from, its parents. A lead
is by how much the subject is better than a rival, on the rows that both took: in accuracy where most rows have a right
answer, and otherwise in bits per byte.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from ..utils.statistics import accuracy_lead, mean_and_interval, rows_to_detect
from .measurement import Measurement
from .results import Measure, format_lead
from .rivals import Contender
from .runner import Cost

MIN_ROWS = 10  # with fewer, an interval is too often wrong
# A lead that is surely below this is not worth a second model: one point of accuracy, or 1% of the bits per byte.
NEGLIGIBLE = 0.01
PARENT_ROLES = {"host", "donor"}


@dataclass
class Record:
    """All that was measured of one model. It has no `cost` and no `measurements` if it could not be run."""

    contender: Contender
    cost: Cost | None
    measurements: list[Measurement]  # one for each set


class Lead(NamedTuple):
    """By how much the subject is better than a rival. It is negative if the subject is worse."""

    measure: Measure
    mean: float
    interval: list[float] | None  # None if there are too few rows
    rows: int
    negligible: float  # the size of a lead that does not matter

    @property
    def is_win(self) -> bool:
        """Whether the subject is surely better."""
        return self.interval is not None and self.interval[0] > 0

    @property
    def is_loss(self) -> bool:
        """Whether the subject is surely worse."""
        return self.interval is not None and self.interval[1] < 0

    @property
    def is_no_gain(self) -> bool:
        """Whether the subject is surely not better by an amount that matters."""
        return self.interval is not None and not self.is_win and self.interval[1] < self.negligible


class Verdict(NamedTuple):
    """Which model to use."""

    text: str
    winner: Contender | None  # None if the data cannot tell
    rows_needed: int | None = None  # how many rows probably could


class _Match(NamedTuple):
    rival: Record
    lead: Lead


def find_lead(subject: Sequence[Measurement], rival: Sequence[Measurement]) -> Lead | None:
    """The subject's lead over the rows of all these sets together. None if the two have no row in common."""
    credits = []
    rival_credits = []
    for ours, theirs in zip(subject, rival, strict=True):
        if 2 * len(ours.answers) >= len(ours.rows):
            rows = sorted(ours.answers.keys() & theirs.answers.keys())
            credits += [ours.answers[row].credit for row in rows]
            rival_credits += [theirs.answers[row].credit for row in rows]
    if not credits:
        return _find_lead_in_bits(subject, rival)
    mean, interval = accuracy_lead(credits, rival_credits)
    return Lead("accuracy", mean, interval if len(credits) >= MIN_ROWS else None, len(credits), NEGLIGIBLE)


def _find_lead_in_bits(subject: Sequence[Measurement], rival: Sequence[Measurement]) -> Lead | None:
    """Both losses are divided by the subject's bytes, since chat templates add different text to a reply."""
    pairs = []
    for ours, theirs in zip(subject, rival, strict=True):
        pairs += [(loss, theirs.losses[row]) for row, loss in ours.losses.items() if row in theirs.losses]
    if not pairs:
        return None
    bits = torch.tensor([[loss.nats, other.nats] for loss, other in pairs], dtype=torch.float64) / math.log(2)
    sizes = torch.tensor([max(1, loss.text_bytes) for loss, _ in pairs], dtype=torch.float64)
    mean, interval = mean_and_interval(bits[:, 1] - bits[:, 0], sizes)
    negligible = NEGLIGIBLE * (bits[:, 0].sum() / sizes.sum()).item()
    return Lead("bits_per_byte", mean, interval if len(pairs) >= MIN_ROWS else None, len(pairs), negligible)


def judge(subject: Record, rivals: Sequence[Record], set_names: Sequence[str]) -> Verdict:
    """The verdict, in sentences: which model to use and why, on which sets that does not hold, and what it costs."""
    matches = []
    caveats = []
    subject_rows = sum(len(measurement.rows) for measurement in subject.measurements)
    for rival in rivals:
        lead = find_lead(subject.measurements, rival.measurements) if rival.measurements else None
        if lead is None:
            caveats.append(f"It could not be compared with {rival.contender.label}.")
            continue
        matches.append(_Match(rival, lead))
        left_out = subject_rows - sum(len(measurement.rows) for measurement in rival.measurements)
        if left_out:
            caveats.append(f"Of the {subject_rows:,} rows, {rival.contender.label} could not take {left_out:,}.")
    name = f"the {subject.contender.role}"
    if not matches:
        return Verdict(f"There is no verdict, since no other model could take the rows of {name}.", None)

    closest = _find_deciding_rival(matches)
    label = closest.rival.contender.label
    if closest.lead.is_win:
        beaten = _name_rivals([match.rival for match in matches], is_all=len(matches) == len(rivals))
        opening = f"{name.capitalize()} is better than {beaten}: its lead over {label} is {_format(closest.lead)}."
        verdict = Verdict(opening, subject.contender)
    elif closest.lead.is_no_gain:
        relation = "worse" if closest.lead.is_loss else "hardly better, if at all"
        opening = f"Use {label} alone: {name} is {relation}, with a lead of {_format(closest.lead)}."
        verdict = Verdict(opening, closest.rival.contender)
    else:
        rows_needed = max(_rows_needed(match.lead) for match in matches if not match.lead.is_win)
        qualifier = "at least" if closest.lead.interval is None else "about"
        opening = (
            f"There is too little data to tell whether {name} is better than {label}: on {_count_rows(closest.lead)} "
            f"its lead is {_format(closest.lead)}, and it would take {qualifier} {rows_needed:,} rows to tell."
        )
        verdict = Verdict(opening, None, rows_needed)

    sentences = [verdict.text]
    if len(set_names) > 1 and closest.lead.is_no_gain:
        sentences += _describe_exceptions(subject, [closest], set_names, "better")
    elif len(set_names) > 1:
        sentences += _describe_exceptions(subject, matches, set_names, "worse")
    sentences += [*_describe_cost(subject, closest.rival), *caveats]
    return verdict._replace(text=" ".join(sentences))


def _format(lead: Lead) -> str:
    return format_lead(lead.measure, lead.mean, lead.interval)


def _find_deciding_rival(matches: list[_Match]) -> _Match:
    """The rival that decides the verdict: one that is surely as good, or else one that may be, or else the best."""
    candidates = [match for match in matches if match.lead.is_no_gain]
    if not candidates:
        candidates = [match for match in matches if not match.lead.is_win] or matches
    return min(candidates, key=lambda match: (match.lead.measure, match.lead.mean))


def _rows_needed(lead: Lead) -> int:
    """How many rows would show a lead of the size that was seen, rounded up to two significant digits."""
    gap = max(abs(lead.mean), lead.negligible)
    if lead.interval is None or not gap > 0:
        return max(MIN_ROWS, lead.rows + 1)
    rows = max(rows_to_detect(gap, lead.interval, lead.rows), lead.rows + 1)
    unit = 10 ** max(0, len(str(rows)) - 2)
    return math.ceil(rows / unit) * unit


def _count_rows(lead: Lead) -> str:
    if lead.rows > 1:
        return f"{lead.rows:,} rows"
    return "a single question" if lead.measure == "accuracy" else "a single row (a text file is one)"


def _name_rivals(rivals: list[Record], is_all: bool) -> str:
    if is_all and len(rivals) > 1 and all(rival.contender.role in PARENT_ROLES for rival in rivals):
        return "both parents" if len(rivals) == 2 else f"all {len(rivals)} parents"
    return " and ".join(rival.contender.label for rival in rivals)


def _describe_exceptions(
    subject: Record, matches: list[_Match], set_names: Sequence[str], relation: Literal["better", "worse"]
) -> list[str]:
    """A sentence for each rival than which the subject is surely `relation` on some sets."""
    sentences = []
    for rival, _ in matches:
        names = []
        for name, ours, theirs in zip(set_names, subject.measurements, rival.measurements, strict=True):
            lead = find_lead([ours], [theirs])
            if lead is not None and (lead.is_win if relation == "better" else lead.is_loss):
                names.append(name)
        if names:
            sentences.append(f"It is {relation} than {rival.contender.label} on {' and '.join(names)}.")
    return sentences


def _describe_cost(subject: Record, rival: Record) -> list[str]:
    if subject.cost is None or rival.cost is None:
        return []
    size = subject.cost.parameters / rival.cost.parameters
    time = subject.cost.ms_per_token / rival.cost.ms_per_token
    label = rival.contender.label
    return [f"It has {size:.1f} times the parameters of {label}, and takes {time:.1f} times as long for a token."]
