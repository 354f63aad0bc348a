"""What a scan found: as a table, a heat map and a recipe."""

from dataclasses import dataclass
from typing import Any

SHADES = " ░▒▓█"
CELL = 56, 30  # of the heat map, in pixels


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
class Scan:
    """Printing one gives the table. `cuts` come best first. All losses are over the same held-out `tokens`.

    `sensitivity` says how much of a donor's advice gets from each host layer to the head, as a fraction of the most.
    """

    host: str
    donor: str
    name: str
    cuts: list[Cut]
    sensitivity: dict[int, float]
    host_loss: float
    donor_loss: float
    tokens: int

    carry = property(lambda self: self.sensitivity, doc="Another name for `sensitivity`.")

    @property
    def promising(self) -> bool:
        """Whether the donor still beats the host through some cut."""
        return self.cuts[0].promise > 0

    @property
    def verdict(self) -> str:
        """The finding in a sentence."""
        scores = f"its best cut scores {self.cuts[0].loss:.2f}, and the host {self.host_loss:.2f}"
        return f"The donor has {'something' if self.promising else 'nothing'} to offer on this data: {scores}."

    @property
    def recipe(self) -> dict[str, Any]:
        """The best cut, as `fuse` takes it."""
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
                f"Best: donor layers {best.first_layer}-{best.last_layer} after host layer {best.after_layer}, "
                f"which adds {best.parameters:,} parameters.",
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
        return "\n".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" width="{columns * wide}" height="{(len(rows) + 2) * high}" '
                'font-family="sans-serif" font-size="13" text-anchor="middle">',
                '<rect width="100%" height="100%" fill="#fff"/>',
                *parts,
                "</svg>\n",
            ]
        )
