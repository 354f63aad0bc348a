"""The result of `oblivion scan`: its recommendation, and how it is shown as text, as a heat map and as a recipe.

A scan compares three choices for how the host, the model to improve, can use a second model, the donor:

- "cut": a block of the donor's layers runs after one layer of the host;
- "vote": the donor's prediction is mixed into the host's;
- "donor": the donor takes the host's place.

Each is measured against the control: the host mixed with the data's token frequencies, which anything fitted on the
data learns without a donor. All losses are in nats per token.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.console import format_table, svg
from ..utils.statistics import mean_and_interval

SIMPLEST_FIRST = ("donor", "vote", "cut")
PASSAGE_TOKENS = 32  # neighbouring tokens are not independent, so the bootstrap resamples runs of this many
OVER_BUDGET = "over the budget"
VERDICTS = {
    "vote": "The donor has something to offer on this data: let it vote.",
    "cut": "The donor has something to offer on this data: cut it in, and train the seam.",
    "donor": "The donor has something to offer on this data, and the host adds nothing: use the donor in its place.",
    "nothing": "The donor has nothing to offer on this data.",
}
BUDGET_TOO_SMALL = (
    "The donor knows this data, but no cut within the budget shows that untrained. "
    "Raise the budget, or train the best cut beside `--control no-donor`."
)

SHADES = " ░▒▓█"
CELL_WIDTH = 56  # of the heat map, in pixels
CELL_HEIGHT = 30
MIN_COLUMNS = 8  # of the heat map, so that its title fits
DARK_TEXT = "#222"
LIGHT_TEXT = "#fff"


@dataclass(frozen=True)
class Cut:
    """The donor's layers `first_layer` to `last_layer`, inclusive, run after the host's layer `after_layer`.

    Attributes:
        parameters: How many parameters the cut adds to the host.
        loss: The loss of the donor's own head, when the block is fed from the host.
        promise: How far that loss is below the host's, times the sensitivity of the host layer. Cuts rank by this.
    """

    after_layer: int
    first_layer: int
    last_layer: int
    parameters: int
    loss: float
    promise: float


@dataclass(frozen=True)
class Choice:
    """How one way to use the donor scored.

    Attributes:
        gain: How far its `loss` is below the control's.
        interval: The two ends of a 95% interval for the gain, or None if there are too few tokens for one.
        parameters: How many parameters it adds to the host.
        barred: The reason why it cannot be recommended, if there is one.
    """

    loss: float
    gain: float
    interval: list[float] | None
    parameters: int
    barred: str | None


class Comparison(NamedTuple):
    """The fields of these names in a `Scan`."""

    control_loss: float
    choices: dict[str, Choice]
    recommendation: str


def compare_choices(
    control_losses: Tensor, losses: dict[str, Tensor], added_parameters: dict[str, int], barred: dict[str, str]
) -> Comparison:
    """Compare the choices, given the loss of each on every token. The dicts are keyed by choice.

    A choice is recommended only if it clearly beats both the control and the best of the simpler choices.
    """
    choices = {}
    for name, token_losses in losses.items():
        gain, interval = _gain(token_losses, over=control_losses)
        choices[name] = Choice(token_losses.mean().item(), gain, interval, added_parameters[name], barred.get(name))

    recommendation = "nothing"
    best_losses = control_losses
    for name in SIMPLEST_FIRST:
        if name in barred or not _is_above_zero(choices[name].interval):
            continue
        _, interval = _gain(losses[name], over=best_losses)
        if _is_above_zero(interval):
            recommendation = name
            best_losses = losses[name]
    return Comparison(control_losses.mean().item(), choices, recommendation)


def _gain(losses: Tensor, over: Tensor) -> tuple[float, list[float] | None]:
    """How far `losses` are below `over` on average, with a 95% interval."""
    passages = (over - losses).double().split(PASSAGE_TOKENS)
    totals = torch.stack([passage.sum() for passage in passages])
    lengths = torch.tensor([len(passage) for passage in passages])
    return mean_and_interval(totals, lengths)


def _is_above_zero(interval: list[float] | None) -> bool:
    return interval is not None and interval[0] > 0


class _Cell(NamedTuple):
    """A cut as it is drawn. `heat` is its promise as a share of the best cut's."""

    loss: float
    heat: float


class _Grid(NamedTuple):
    """The cuts, with a column for each block and a row for each host layer."""

    block_names: list[str]
    rows: dict[int, list[_Cell]]


@dataclass(frozen=True)
class Scan:
    """What `scan` found. Print it for a table.

    Attributes:
        host: The host's folder or Hub id.
        donor: The donor's.
        name: The name that the recipe gives to the seam, the module that joins the two.
        cuts: All cuts that were tried, best first.
        sensitivity: By host layer, how much of what a donor adds there reaches the head, as a share of the most.
        host_loss: The loss of the host alone.
        donor_loss: The loss of the donor alone.
        tokens: The number of held-out tokens, which are the same for every loss.
        control_loss: The loss of the host mixed with the data's token frequencies.
        choices: The scores of "cut" (the best one), "vote" and "donor".
        recommendation: One of the `choices`, or "nothing".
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

    @property
    def frontier(self) -> list[Cut]:
        """The cuts that promise more than every smaller one, smallest first. The last is the best within the budget."""
        best_first = self.cuts[:1]
        for cut in self.cuts[1:]:
            if cut.promise > 0 and cut.parameters < best_first[-1].parameters:
                best_first.append(cut)
        return best_first[::-1]

    @property
    def promising(self) -> bool:
        """Whether the donor has something to offer."""
        return self.recommendation != "nothing"

    @property
    def verdict(self) -> str:
        """The recommendation as a sentence."""
        over_budget = [choice for choice in self.choices.values() if choice.barred == OVER_BUDGET]
        if not self.promising and any(_is_above_zero(choice.interval) for choice in over_budget):
            return BUDGET_TOO_SMALL
        return VERDICTS[self.recommendation]

    @property
    def recipe(self) -> dict[str, Any]:
        """A recipe for `fuse`: a vote if the whole donor is recommended and may vote, and otherwise the best cut."""
        seam: dict[str, Any] = {"name": self.name, "donor": self.donor}
        votes = self.recommendation in ("vote", "donor") and not self.choices["vote"].barred
        if not votes:
            best = self.cuts[0]
            seam.update(
                first_layer=best.first_layer,
                last_layer=best.last_layer,
                after_layer=best.after_layer,
                bypass=True,
                max_relative_rms=2,
            )
        return {"host": self.host, "seams": [seam]}

    def __str__(self) -> str:
        paragraphs = [
            "The donor's loss, by host layer (down) and block (across). Darker cuts promise more.",
            self._grid_text(),
            self._summary_text(),
            self._choices_text(),
            self.verdict,
        ]
        return "\n\n".join(paragraphs)

    def _grid(self) -> _Grid:
        grid = _Grid(block_names=[], rows={})
        for cut in sorted(self.cuts, key=lambda cut: (cut.after_layer, cut.first_layer)):
            block_name = f"{cut.first_layer}-{cut.last_layer}"
            if block_name not in grid.block_names:
                grid.block_names.append(block_name)
            heat = cut.promise / self.cuts[0].promise if cut.promise else 0.0
            grid.rows.setdefault(cut.after_layer, []).append(_Cell(cut.loss, heat))
        return grid

    def _grid_text(self) -> str:
        grid = self._grid()
        lines = ["    sens." + "".join(f"{name:>6}  " for name in grid.block_names)]
        for layer, cells in grid.rows.items():
            line = f"{layer:>3}{self.sensitivity[layer]:>6.0%}"
            for cell in cells:
                shade = SHADES[math.ceil(cell.heat * (len(SHADES) - 1))]
                line += f"{cell.loss:>6.2f}{shade}{shade}"
            lines.append(line)
        return "\n".join(line.rstrip() for line in lines)

    def _summary_text(self) -> str:
        *smaller_cuts, best = self.frontier
        lines = [
            f"Alone, over the same {self.tokens:,} tokens: host {self.host_loss:.2f}, donor {self.donor_loss:.2f}.",
            f"Best cut: donor layers {best.first_layer}-{best.last_layer} after host layer {best.after_layer}.",
        ]
        for cut in reversed(smaller_cuts):
            lines.append(
                f"  Smaller: {cut.first_layer}-{cut.last_layer} after {cut.after_layer} adds {cut.parameters:,} "
                f"parameters, with {cut.promise / best.promise:.0%} of that promise."
            )
        lines.append(f"The control, the host with the data's token frequencies, scores {self.control_loss:.2f}.")
        return "\n".join(lines)

    def _choices_text(self) -> str:
        rows = [["", "Loss", "Gain over the control (95%)", "Added parameters", ""]]
        for name, choice in self.choices.items():
            gain = f"{choice.gain:+.2f}"
            if choice.interval:
                low, high = choice.interval
                gain += f" ({low:+.2f} to {high:+.2f})"
            rows.append([name, f"{choice.loss:.2f}", gain, f"{choice.parameters:,}", choice.barred or ""])
        return format_table(rows)

    def heat_map(self) -> str:
        """The grid of cuts as an SVG picture."""
        grid = self._grid()
        header_rows = 2  # the title, and the names of the blocks
        columns = max(1 + len(grid.block_names), MIN_COLUMNS)
        title = f"The donor's loss, shaded by promise. The host alone: {self.host_loss:.2f}"
        elements = [_svg_text(title, column=(columns - 1) / 2, row=0)]
        for column, name in enumerate(grid.block_names, start=1):
            elements.append(_svg_text(name, column, row=1))
        for row, (layer, cells) in enumerate(grid.rows.items(), start=header_rows):
            elements.append(_svg_text(f"after {layer}", column=0, row=row))
            for column, cell in enumerate(cells, start=1):
                elements += _svg_cell(cell, column, row)
        return svg(columns * CELL_WIDTH, (header_rows + len(grid.rows)) * CELL_HEIGHT, elements, "middle")


def _svg_text(text: str, column: float, row: int, colour: str = DARK_TEXT) -> str:
    """Text in the middle of a cell."""
    return f'<text x="{(column + 0.5) * CELL_WIDTH}" y="{(row + 0.65) * CELL_HEIGHT}" fill="{colour}">{text}</text>'


def _svg_cell(cell: _Cell, column: int, row: int) -> list[str]:
    """A shaded rectangle, and the loss written on it."""
    position = f'x="{column * CELL_WIDTH}" y="{row * CELL_HEIGHT}"'
    size = f'width="{CELL_WIDTH - 2}" height="{CELL_HEIGHT - 2}"'
    opacity = 0.05 + 0.9 * cell.heat**2
    colour = LIGHT_TEXT if cell.heat > 0.75 else DARK_TEXT
    return [
        f'<rect {position} {size} fill="#1d4ed8" fill-opacity="{opacity:.2f}"/>',
        _svg_text(f"{cell.loss:.2f}", column, row, colour),
    ]
