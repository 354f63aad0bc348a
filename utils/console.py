"""What commands show the user: notes and progress bars on standard error, and the text of tables and pictures."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

COLUMN_GAP = 2  # spaces between the columns of a table


class Advance(Protocol):
    """Moves a progress bar on by `amount`, and may give it a new label."""

    def __call__(self, amount: float, label: str | None = None) -> None: ...


def _console() -> Console:
    is_first_rank = os.environ.get("RANK", "0") == "0"  # in a distributed run the other ranks stay silent
    return Console(stderr=True, quiet=not is_first_rank)


def note(text: str) -> None:
    """Tell the user something on standard error, which keeps standard output for the result."""
    _console().print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(label: str, total: float) -> Iterator[Advance]:
    """Show a progress bar, and yield the function that advances it."""
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, console=_console(), redirect_stdout=False) as bars:
        task = bars.add_task(label, total=total)

        def advance(amount: float, label: str | None = None) -> None:
            bars.update(task, advance=amount, description=label)

        yield advance


def format_bytes(count: float) -> str:
    """A number of bytes, in decimal units as on the Hub."""
    if count >= 1e9:
        return f"{count / 1e9:,.1f} GB"
    if count >= 1e6:
        return f"{count / 1e6:,.1f} MB"
    return f"{count / 1e3:,.1f} kB"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """The rows as lines of text, with their columns aligned on the left."""
    widths = [max(map(len, column)) + COLUMN_GAP for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("".join(cells).rstrip())
    return "\n".join(lines)


def svg(width: int, height: int, parts: Sequence[str], anchor: str = "start") -> str:
    """An SVG file that draws the elements `parts` on white. `anchor` is the `text-anchor` that aligns its text."""
    root = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" text-anchor="{anchor}" '
        'font-family="sans-serif" font-size="12" fill="#111827">'
    )
    background = '<rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([root + background, *parts, "</svg>\n"])
