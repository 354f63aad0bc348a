"""What `eval` returns, and how the command line and the model card print it.

A fusion is a host model joined to donor models by seams. The host and the donors are its parents. A set is one `--data`
or one of `--tasks`. docs/evaluating.md explains every key.
"""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from ..utils.console import format_table

Measure = Literal["accuracy", "bits_per_byte"]
Table = list[tuple[str, ...]]  # its cells, header first

# The figures in the table of models, with their formats.
COLUMN_FORMATS = {"bits_per_byte": ".4f", "parameters": ",", "ms_per_token": ".1f"}
VERDICT_WIDTH = 100


class SeamResult(TypedDict):
    """What one seam contributes."""

    share: float  # how much the loss rises when this seam alone is closed
    share_interval: list[float] | None
    capped: float  # the fraction of tokens at which the seam's output was scaled down to its limit


class Identity(TypedDict, total=False):
    """Which model a result is about."""

    role: str  # "host", "donor" or "fusion", or "model" for one that is no fusion
    name: str | None


class Figures(Identity, total=False):
    """A model's figures on the rows that it took."""

    accuracy: float  # only if some of them are questions
    accuracy_interval: list[float] | None
    bits_per_byte: float
    left_out: int  # how many rows it could not take, if any


class ModelResult(Figures, total=False):
    """A fusion, or one of its parents alone, on all sets. One that cannot be run has a `problem` and no figures."""

    parameters: int
    ms_per_token: float
    stand_in: bool  # the host was not found, and this is the fusion with its gates at 0
    problem: str


class LeadResult(TypedDict):
    """By how much the fusion is better than a parent, on the rows that both took."""

    measure: Measure
    mean: float
    interval: list[float] | None


class SetModelResult(Figures, total=False):
    """A model on one set."""

    rows: int
    lead: LeadResult
    cut_off: int  # how many of its replies ran into `max_new_tokens`, if any
    metrics: dict[str, float]  # for a task, the harness's own figures


class SetResult(TypedDict):
    """All models on one set. The one under test comes last."""

    name: str
    rows: int
    models: list[SetModelResult]


class EvalResult(TypedDict, total=False):
    """The keys from `loss` to `seams` need `data`. Those from `host_loss` to `rows_needed` need a fusion."""

    sets: list[SetResult]
    loss: float
    loss_interval: list[float] | None
    bits_per_byte: float
    perplexity: float
    tokens: int
    documents: int
    host_loss: float
    seams: dict[str, SeamResult]
    models: list[ModelResult]
    verdict: str
    winner: Identity | None
    rows_needed: int | None


def comparison(models: Iterable[Mapping[str, Any]]) -> Table:
    """A table with a row for each `ModelResult`."""
    rows: Table = [("", "Model", "Bits per byte", "Parameters", "ms per token")]
    for model in models:
        role = "host (the fusion with its gates closed)" if model.get("stand_in") else model["role"]
        figures = {key: format(model[key], spec) for key, spec in COLUMN_FORMATS.items() if key in model}
        if "left_out" in model and "bits_per_byte" in model:
            figures["bits_per_byte"] += " (on fewer rows)"
        cells = [figures.get(key, "not measured") for key in COLUMN_FORMATS]
        rows.append((role, model["name"] or "unnamed", *cells))
    return rows


def set_table(sets: Sequence[SetResult]) -> Table:
    """A table with a row for each model on each set. A column that would be empty is left out."""
    subject = sets[0]["models"][-1]["role"]
    header = ("Data", "Model", "Rows", "Accuracy", "Bits per byte", f"The {subject}'s lead", "Replies cut off")
    rows: Table = []
    for eval_set in sets:
        roles = [model["role"] for model in eval_set["models"]]
        for index, model in enumerate(eval_set["models"]):
            set_name = eval_set["name"] if index == 0 else ""
            label = model["role"] if roles.count(model["role"]) == 1 else f"{model['role']} {model['name']}"
            rows.append((set_name, label, *_format_set_figures(model)))
    filled_columns = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return [tuple(row[column] for column in filled_columns) for row in [header, *rows]]


def describe(result: Mapping[str, Any]) -> str:
    """An `EvalResult`, or some of its keys, as text for a reader. The verdict comes last, where a terminal shows it."""
    paragraphs = []
    if "loss" in result:
        paragraphs.append(format_table(_loss_table(result)))
    if "models" in result:
        paragraphs.append(format_table(comparison(result["models"])))
    if "sets" in result:
        paragraphs.append(format_table(set_table(result["sets"])))
    if "verdict" in result:
        paragraphs.append(textwrap.fill(result["verdict"], VERDICT_WIDTH, break_on_hyphens=False))
    return "\n\n".join(paragraphs)


def format_lead(measure: Measure, mean: float, interval: list[float] | None) -> str:
    """A lead with its unit and its interval, as in "+2.5 points of accuracy (95%: -1.0 to +6.0)"."""

    def format_value(value: float) -> str:
        return f"{100 * value:+.1f}" if measure == "accuracy" else f"{value:+.4f}"

    unit = "points of accuracy" if measure == "accuracy" else "bits per byte"
    if interval is None:
        return f"{format_value(mean)} {unit}"
    low, high = interval
    return f"{format_value(mean)} {unit} (95%: {format_value(low)} to {format_value(high)})"


def _format_set_figures(model: SetModelResult) -> list[str]:
    rows = f"{model['rows']:,}"
    if "left_out" in model:
        rows += f" of {model['rows'] + model['left_out']:,}"
    return [
        rows,
        f"{model['accuracy']:.1%}" if "accuracy" in model else "",
        f"{model['bits_per_byte']:.4f}" if "bits_per_byte" in model else "",
        format_lead(**model["lead"]) if "lead" in model else "",
        f"{model['cut_off']:,}" if "cut_off" in model else "",
    ]


def _loss_table(result: Mapping[str, Any]) -> Table:
    lines: Table = [("loss", _format_figure(result["loss"], result["loss_interval"]))]
    for key in ("perplexity", "bits_per_byte", "host_loss"):
        if key in result:
            lines.append((key, _format_figure(result[key])))
    for name, seam in result.get("seams", {}).items():
        lines.append((f"seam {name}", _describe_seam(seam)))
    for key in ("tokens", "documents"):
        lines.append((key, f"{result[key]:,}"))
    return lines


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
