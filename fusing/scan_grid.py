"""The cuts that `oblivion scan` tried, and how they are shown: as a grid of text, and as a heat map.

A cut runs a block, a range of a donor model's layers, after one layer of a host model. scan_cuts.py scores them. Their
losses are in nats per token of plain text, so they cannot be compared with the bits per byte of the other choices.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..utils.console import svg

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

    @property
    def label(self) -> str:
        """Where the cut is, in words."""
        return f"donor layers {self.first_layer}-{self.last_layer} after host layer {self.after_layer}"


class _Cell(NamedTuple):
    """A cut as it is drawn. `heat` is its promise as a share of the best cut's."""

    loss: float
    heat: float


class _Layout(NamedTuple):
    """The cuts, with a column for each block and a row for each host layer."""

    block_names: list[str]
    rows: dict[int, list[_Cell]]


@dataclass(frozen=True)
class CutGrid:
    """The scores of untrained cuts. Print it for a table.

    Attributes:
        cuts: All that were tried, the most promising first.
        sensitivity: By host layer, how much of what a donor adds there reaches the head, as a share of the most.
        host_loss: The loss of the host alone.
        donor_loss: The loss of the donor alone.
        tokens: The number of held-out tokens, which are the same for every loss.
        beats_host: Whether the first cut clearly beats the host mixed with the data's token frequencies.
        beats_donor: Whether it clearly beats the donor alone.
    """

    cuts: list[Cut]
    sensitivity: dict[int, float]
    host_loss: float
    donor_loss: float
    tokens: int
    beats_host: bool
    beats_donor: bool

    @property
    def frontier(self) -> list[Cut]:
        """The cuts that promise more than every smaller one, smallest first. The last is the best within the budget."""
        best_first = self.cuts[:1]
        for cut in self.cuts[1:]:
            if cut.promise > 0 and cut.parameters < best_first[-1].parameters:
                best_first.append(cut)
        return best_first[::-1]

    def __str__(self) -> str:
        legend = (
            "The loss of each untrained cut in nats per token, by host layer (down) and donor layers (across).\n"
            f"On the same {self.tokens:,} tokens the host alone scores {self.host_loss:.2f}, "
            f"and the donor alone {self.donor_loss:.2f}.\n"
            "`sens.` is how much of what is added after a host layer reaches its output. Darker cuts promise more."
        )
        paragraphs = [legend, self._grid_text()]
        if self.beats_host:
            paragraphs.append(self._frontier_text())
        return "\n\n".join(paragraphs)

    def _layout(self) -> _Layout:
        grid = _Layout(block_names=[], rows={})
        for cut in sorted(self.cuts, key=lambda cut: (cut.after_layer, cut.first_layer)):
            block_name = f"{cut.first_layer}-{cut.last_layer}"
            if block_name not in grid.block_names:
                grid.block_names.append(block_name)
            heat = cut.promise / self.cuts[0].promise if cut.promise else 0.0
            grid.rows.setdefault(cut.after_layer, []).append(_Cell(cut.loss, heat))
        return grid

    def _grid_text(self) -> str:
        grid = self._layout()
        lines = ["    sens." + "".join(f"{name:>6}  " for name in grid.block_names)]
        for layer, cells in grid.rows.items():
            line = f"{layer:>3}{self.sensitivity[layer]:>6.0%}"
            for cell in cells:
                shade = SHADES[math.ceil(cell.heat * (len(SHADES) - 1))]
                line += f"{cell.loss:>6.2f}{shade}{shade}"
            lines.append(line)
        return "\n".join(line.rstrip() for line in lines)

    def _frontier_text(self) -> str:
        *smaller_cuts, best = self.frontier
        lines = [f"Best cut: {best.label}, which adds {best.parameters:,} parameters."]
        for cut in reversed(smaller_cuts):
            share = cut.promise / best.promise
            lines.append(f"Smaller: {cut.label}, which adds {cut.parameters:,}, with {share:.0%} of that promise.")
        return "\n".join(lines)

    def heat_map(self) -> str:
        """The grid of cuts as an SVG picture."""
        grid = self._layout()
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
