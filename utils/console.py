"""Notes and progress bars. They go to standard error, which leaves standard output to results."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn


def _console() -> Console:
    return Console(stderr=True, quiet=os.environ.get("RANK", "0") != "0")  # one rank speaks for all


def note(text: str) -> None:
    """Tell the user something beside the result."""
    _console().print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Show a bar, and yield the function that advances it."""
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, console=_console(), redirect_stdout=False) as bars:
        task = bars.add_task(label, total=total)
        yield lambda amount: bars.advance(task, amount)


def size(count: float) -> str:
    """A number of bytes, in decimal units as on the Hub."""
    unit, scale = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 0)) if count >= pair[1])
    return f"{count / (scale or 1e3):,.1f} {unit}"
