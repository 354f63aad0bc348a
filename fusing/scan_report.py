"""The result of `oblivion scan`, and how it is printed: the advice first, and then the figures behind it."""

from dataclasses import dataclass
from typing import Any

from ..utils.console import format_table
from .scan_advice import OVER_BUDGET, Choice
from .scan_grid import Cut, CutGrid

ABOUT_VOTES = "A vote mixes both models' predictions of each token. It keeps its host's tokenizer and chat format."
ABOUT_ACCURACY = "A lower loss need not mean more right answers. To count those, give `oblivion eval` questions."


@dataclass(frozen=True)
class Scan:
    """What `scan` found. Print it to read it.

    Attributes:
        advice: What to do and why, as sentences.
        recommendation: "vote", "cut", "donor" for the donor alone, or "nothing" for the host alone.
        recipe: For `fuse`: the fusion that is advised, or else the best that is allowed. None if there is none.
        choices: The scores of "host", "donor", "vote", "reversed vote" and "fitted vote", for those that were tried.
        control_bits_per_byte: For "host" and "donor", the loss of that model mixed with the data's token frequencies.
        grid: The cuts, which run only some of the donor's layers. None if they were not tried.
    """

    advice: list[str]
    recommendation: str
    recipe: dict[str, Any] | None
    choices: dict[str, Choice]
    control_bits_per_byte: dict[str, float]
    grid: CutGrid | None

    @property
    def verdict(self) -> str:
        """The advice as one paragraph."""
        return " ".join(self.advice)

    @property
    def cuts(self) -> list[Cut]:
        """The cuts that were tried, the most promising first."""
        return [] if self.grid is None else self.grid.cuts

    def __str__(self) -> str:
        paragraphs = ["\n".join(self.advice), self._table(), self._legend()]
        if self.grid is not None:
            paragraphs.append(str(self.grid))
        return "\n\n".join(paragraphs)

    def _table(self) -> str:
        host = self.choices["host"]
        rows = [["", "Bits per byte", "Gain (95% interval)", "Parameters", ""]]
        for choice in self.choices.values():
            gain = "" if choice is host else _format_gain(choice, host)
            rows.append([choice.label, f"{choice.bits_per_byte:.3f}", gain, f"{choice.parameters:,}", _remarks(choice)])
        return format_table(rows)

    def _legend(self) -> str:
        sizes = self.choices["host"].losses.sizes
        controls = [f"{self.choices[key].host} to {bits:.3f}" for key, bits in self.control_bits_per_byte.items()]
        lines = [
            f"Bits per byte is the loss on {len(sizes):,} passages of your data, {int(sizes.sum()):,} bytes in all. "
            "Lower is better. Gains are over the first row.",
            f"Merely knowing which tokens are common in your data brings {', and '.join(controls)}. "
            "A fusion must beat that too.",
        ]
        if any(choice.voter for choice in self.choices.values()):
            lines.append(ABOUT_VOTES)
        lines.append(ABOUT_ACCURACY)
        return "\n".join(lines)


def _format_gain(choice: Choice, host: Choice) -> str:
    gain = choice.losses.gain_over(host.losses)
    text = f"{gain.mean / host.bits_per_byte:+.1%}"
    if gain.interval is None:
        return text
    low, high = (end / host.bits_per_byte for end in gain.interval)
    return f"{text} ({low:+.1%} to {high:+.1%})"


def _remarks(choice: Choice) -> str:
    remarks = []
    if OVER_BUDGET in choice.barred:
        remarks.append(OVER_BUDGET)
    if choice.lost_media:
        remarks.append(f"takes no {choice.lost_media_words}")
    return ", ".join(remarks)
