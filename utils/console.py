"""What the user sees: tables and pictures, and on standard error notes and progress bars."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn


def _console() -> Console:
    return Console(stderr=True, quiet=os.environ.get("RANK", "0") != "0")  # one rank speaks for all


def note(text: str) -> None:
    """Tell the user something beside the result."""
    _console().print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[..., None]]:
    """Show a bar, and yield the function that advances it. That may also give it a new label."""
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, console=_console(), redirect_stdout=False) as bars:
        task = bars.add_task(label, total=total)
        yield lambda amount, label=None: bars.update(task, advance=amount, description=label)


def size(count: float) -> str:
    """A number of bytes, in decimal units as on the Hub."""
    unit, scale = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 0)) if count >= pair[1])
    return f"{count / (scale or 1e3):,.1f} {unit}"


def table(rows: Sequence[Sequence[str]]) -> str:
    """The rows in columns that line up."""
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def svg(width: int, height: int, parts: Sequence[str], anchor: str = "start") -> str:
    """A picture of these elements, on white."""
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" text-anchor="{anchor}"'
    style = 'font-family="sans-serif" font-size="12" fill="#111827"><rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([f"{opening} {style}", *parts, "</svg>\n"])
