"""What a scan found: as a table, a heat map and a recipe."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..utils.console import svg, table
from ..utils.statistics import mean_and_interval

SHADES = " ░▒▓█"
CELL = 56, 30  # of the heat map, in pixels
PASSAGE = 32  # tokens that are resampled together
ADVICE = {
    "vote": "The donor has something to offer on this data: let it vote.",
    "cut": "The donor has something to offer on this data: cut it in, and train the seam.",
    "donor": "The donor has something to offer on this data, and the host adds nothing: use the donor in its place.",
    "nothing": "The donor has nothing to offer on this data.",
}
OVER_BUDGET = "over the budget"
TOO_SMALL = (
    "The donor knows this data, but no cut within the budget shows that untrained. "
    "Raise the budget, or train the best cut beside `--control no-donor`."
)


@dataclass(frozen=True)
class Cut:
    """A place for a seam, the `parameters` that it adds, and the donor's `loss` through it in nats per token.

    Cuts rank by `promise`: how far that loss is below the host's, times the sensitivity of the host's layer.
    """

    after_layer: int
    first_layer: int
    last_layer: int
    parameters: int
    loss: float
    promise: float


@dataclass(frozen=True)
class Choice:
    """A way to use the donor. Its `gain` is how far its `loss` is below the control's, with a 95% `interval`."""

    loss: float
    gain: float
    interval: list[float] | None
    parameters: int
    barred: str | None


def _gain(before: Tensor, after: Tensor) -> tuple[float, list[float] | None]:
    passages = (before - after).double().split(PASSAGE)
    return mean_and_interval(torch.stack([x.sum() for x in passages]), torch.tensor(list(map(len, passages))))


def weigh_choices(
    control: Tensor, losses: dict[str, Tensor], added: dict[str, int], barred: dict[str, str]
) -> dict[str, Any]:
    """Some fields of a `Scan`, from the loss at each token. A simpler choice wins unless it is beaten."""

    def beats(after: Tensor, before: Tensor) -> bool:
        return (_gain(before, after)[1] or [0])[0] > 0

    best = "nothing"
    for way in ("donor", "vote", "cut"):
        if way not in barred and beats(losses[way], control) and beats(losses[way], losses.get(best, control)):
            best = way
    choices = {
        way: Choice(x.mean().item(), *_gain(control, x), added[way], barred.get(way)) for way, x in losses.items()
    }
    return {"control_loss": control.mean().item(), "choices": choices, "recommendation": best}


@dataclass(frozen=True)
class Scan:
    """Printing one gives the table. `cuts` come best first. All losses are over the same held-out `tokens`.

    `sensitivity` says how much of a donor's advice gets from each host layer to the head, as a fraction of the most.
    `recommendation` is "nothing", or one of the `choices`: "vote", "cut", or "donor" in the host's place. The control
    is the host mixed with how common each token is in the data, which anything fitted learns without a donor.
    """

    host: str
    donor: str
    name: str
    cuts: list[Cut]
    sensitivity: dict[int, float]
    host_loss: float
    donor_loss: float
    tokens: int
    control_loss: float
    choices: dict[str, Choice]
    recommendation: str

    carry = property(lambda self: self.sensitivity, doc="Another name for `sensitivity`.")

    @property
    def frontier(self) -> list[Cut]:
        """The cuts that promise more than every smaller one, smallest first. The last is the best within the budget."""
        found: list[Cut] = []
        for cut in self.cuts:
            found += [cut] * (not found or (cut.promise > 0 and cut.parameters < found[-1].parameters))
        return found[::-1]

    @property
    def promising(self) -> bool:
        """Whether the donor has something to offer."""
        return self.recommendation != "nothing"

    @property
    def verdict(self) -> str:
        """The finding in words."""
        costly = any(x.barred == OVER_BUDGET and (x.interval or [0])[0] > 0 for x in self.choices.values())
        return TOO_SMALL if costly and not self.promising else ADVICE[self.recommendation]

    @property
    def recipe(self) -> dict[str, Any]:
        """As `fuse` takes it: a vote if the whole donor is recommended, and else the best cut."""
        if self.recommendation in ("vote", "donor") and not self.choices["vote"].barred:
            return {"host": self.host, "seams": [{"name": self.name, "donor": self.donor}]}
        place = {key: getattr(self.cuts[0], key) for key in ("first_layer", "last_layer", "after_layer")}
        seam = {"name": self.name, "donor": self.donor, **place, "bypass": True, "max_relative_rms": 2}
        return {"host": self.host, "seams": [seam]}

    def _grid(self) -> tuple[list[str], dict[int, list[tuple[float, float]]]]:
        """The blocks, and for each host layer their losses, each with its promise as a fraction of the best."""
        rows: dict[int, list[tuple[float, float]]] = {}
        cuts = sorted(self.cuts, key=lambda cut: (cut.after_layer, cut.first_layer))
        for cut in cuts:
            heat = cut.promise and cut.promise / self.cuts[0].promise
            rows.setdefault(cut.after_layer, []).append((cut.loss, heat))
        return list(dict.fromkeys(f"{cut.first_layer}-{cut.last_layer}" for cut in cuts)), rows

    def __str__(self) -> str:
        (blocks, rows), best = self._grid(), self.cuts[0]
        choices = [
            (
                way,
                f"{x.loss:.2f}",
                f"{x.gain:+.2f}" + (" ({:+.2f} to {:+.2f})".format(*x.interval) if x.interval else ""),
                f"{x.parameters:,}",
                x.barred or "",
            )
            for way, x in self.choices.items()
        ]
        lines = ["The donor's loss, by host layer (down) and block (across). Darker cuts promise more.", ""]
        lines.append("    sens." + "".join(f"{block:>6}  " for block in blocks))
        for layer, cells in rows.items():
            lines.append(
                f"{layer:>3}{self.sensitivity[layer]:>6.0%}"
                + "".join(f"{loss:>6.2f}{SHADES[int(-(-4 * heat // 1))] * 2}" for loss, heat in cells)
            )
        return "\n".join(
            [
                *map(str.rstrip, lines),
                "",
                f"Alone, over the same {self.tokens:,} tokens: host {self.host_loss:.2f}, donor {self.donor_loss:.2f}.",
                f"Best cut: donor layers {best.first_layer}-{best.last_layer} after host layer {best.after_layer}.",
                *(
                    f"  Smaller: {x.first_layer}-{x.last_layer} after {x.after_layer} adds {x.parameters:,} "
                    f"parameters, with {x.promise / best.promise:.0%} of that promise."
                    for x in self.frontier[-2::-1]
                ),
                f"The control, the host with the data's token frequencies, scores {self.control_loss:.2f}.",
                "",
                table([("", "Loss", "Gain over the control (95%)", "Added parameters", ""), *choices]),
                "",
                self.verdict,
            ]
        )

    def heat_map(self) -> str:
        """The table as an SVG picture."""
        (blocks, rows), (wide, high) = self._grid(), CELL

        def label(column: float, row: float, text: object, colour: str = "#222") -> str:
            return f'<text x="{(column + 0.5) * wide}" y="{(row + 0.65) * high}" fill="{colour}">{text}</text>'

        columns = max(len(blocks), 7) + 1
        parts = [
            label(columns / 2 - 0.5, 0, f"The donor's loss, shaded by promise. The host alone: {self.host_loss:.2f}")
        ]
        parts += [label(column, 1, block) for column, block in enumerate(blocks, 1)]
        for row, (layer, cells) in enumerate(rows.items(), 2):
            parts.append(label(0, row, f"after {layer}"))
            for column, (loss, heat) in enumerate(cells, 1):
                place = f'x="{column * wide}" y="{row * high}" width="{wide - 2}" height="{high - 2}"'
                parts.append(f'<rect {place} fill="#1d4ed8" fill-opacity="{0.05 + 0.9 * heat**2:.2f}"/>')
                parts.append(label(column, row, f"{loss:.2f}", "#fff" if heat > 0.75 else "#222"))
        return svg(columns * wide, (len(rows) + 2) * high, parts, "middle")
