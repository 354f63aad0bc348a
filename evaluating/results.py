"""What `eval` returns, and how the command line and the model card print it.

A fusion is a host model joined to donor models by seams. The host and the donors are its parents.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from ..utils.console import format_table

# The figures in the table of models, with their formats.
COLUMN_FORMATS = {"bits_per_byte": ".4f", "parameters": ",", "ms_per_token": ".1f"}


class SeamResult(TypedDict):
    """What one seam contributes."""

    share: float  # how much the loss rises when this seam alone is closed
    share_interval: list[float] | None
    capped: float  # the fraction of tokens at which the seam's output was scaled down to its limit


class ModelResult(TypedDict, total=False):
    """A fusion, or one of its parents alone. A donor that cannot be scored has a `problem` in place of its figures."""

    role: Literal["host", "donor", "fusion"]
    name: str | None
    bits_per_byte: float  # only if there was data
    parameters: int
    ms_per_token: float
    problem: str


class EvalResult(TypedDict, total=False):
    """The docstring of `eval` explains the keys. Only a fusion has `host_loss`, `seams` and `models`."""

    loss: float
    loss_interval: list[float] | None
    bits_per_byte: float
    perplexity: float
    host_loss: float
    seams: dict[str, SeamResult]
    models: list[ModelResult]
    tokens: int
    documents: int


def comparison(models: Iterable[Mapping[str, Any]]) -> list[tuple[str, ...]]:
    """The cells of a table with a row for each `ModelResult`, header first."""
    rows: list[tuple[str, ...]] = [("", "Model", "Bits per byte", "Parameters", "ms per token")]
    for model in models:
        cells = [model["role"], model["name"] or "unnamed"]
        for key, number_format in COLUMN_FORMATS.items():
            cells.append(format(model[key], number_format) if key in model else "not measured")
        rows.append(tuple(cells))
    return rows


def describe(result: Mapping[str, Any]) -> str:
    """An `EvalResult` as text for a reader."""
    lines = [("loss", _format_figure(result["loss"], result["loss_interval"]))]
    for key in ("perplexity", "bits_per_byte", "host_loss"):
        if key in result:
            lines.append((key, _format_figure(result[key])))
    for name, seam in result.get("seams", {}).items():
        lines.append((f"seam {name}", _describe_seam(seam)))
    for key in ("tokens", "documents"):
        lines.append((key, f"{result[key]:,}"))

    text = format_table(lines)
    if "models" in result:
        text += "\n\n" + format_table(comparison(result["models"]))
    return text


def _describe_seam(seam: SeamResult) -> str:
    text = f"share {_format_figure(seam['share'], seam['share_interval'])}"
    if seam["capped"]:
        text += f", capped at {seam['capped']:.1%} of tokens"
    return text


def _format_figure(value: float, interval: list[float] | None = None) -> str:
    if not interval:
        return f"{value:.4f}"
    low, high = interval
    return f"{value:.4f} (95%: {low:.4f} to {high:.4f})"
