"""The `training/` folder in a trained model: which run made it, that run's log, and a picture of the loss curve."""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ..utils.console import svg
from .identity import Identity
from .run_folder import RUN_FILE, TENSORBOARD_FOLDER

LogEntry = dict[str, float]  # a `step`, and figures such as `loss` or `eval_loss`

RECORD_FOLDER = "training"
# The picture, in pixels.
WIDTH = 640
HEIGHT = 360
MARGIN = 56
MAX_POINTS = 200


def identity_file(model_folder: Path) -> Path:
    """The file that says which run made a trained model."""
    return model_folder / RECORD_FOLDER / RUN_FILE


def write_record(model_folder: Path, run_folder: Path, identity: Identity, log: list[LogEntry]) -> None:
    """Write the record of the run that worked in `run_folder`."""
    record = model_folder / RECORD_FOLDER
    record.mkdir()
    identity_file(model_folder).write_text(json.dumps(identity, indent=2) + "\n")
    (record / "log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in log))
    (record / "loss.svg").write_text(draw_curve(log))
    if (run_folder / TENSORBOARD_FOLDER).exists():
        shutil.copytree(run_folder / TENSORBOARD_FOLDER, record / TENSORBOARD_FOLDER)


class _Point(NamedTuple):
    step: float
    loss: float


@dataclass(frozen=True)
class _Axes:
    """Maps steps and losses to pixels."""

    last_step: float
    lowest_loss: float
    highest_loss: float

    def x(self, step: float) -> int:
        return round(MARGIN + step / self.last_step * (WIDTH - 2 * MARGIN))

    def y(self, loss: float) -> int:
        from_top = (self.highest_loss - loss) / (self.highest_loss - self.lowest_loss)
        return round(MARGIN + from_top * (HEIGHT - 2 * MARGIN))

    def draw(self) -> list[str]:
        """Grid lines, and the labels of both axes."""
        elements = []
        for share in (0, 0.25, 0.5, 0.75, 1):
            step = share * self.last_step
            loss = self.lowest_loss + share * (self.highest_loss - self.lowest_loss)
            x = self.x(step)
            y = self.y(loss)
            elements.append(f'<path d="M{MARGIN} {y}H{WIDTH - MARGIN}" stroke="#e5e7eb"/>')
            elements.append(f'<text x="{MARGIN - 8}" y="{y + 4}" text-anchor="end">{loss:.3f}</text>')
            elements.append(f'<text x="{x}" y="{HEIGHT - MARGIN + 22}" text-anchor="middle">{step:,.0f}</text>')
        return elements


def draw_curve(log: list[LogEntry]) -> str:
    """The training loss as a line, and the held-out loss as dots, in SVG."""
    line = _smoothed(_points(log, "loss"))
    dots = _points(log, "eval_loss")
    points = (line + dots) or [_Point(0, 0.0)]
    axes = _Axes(
        last_step=max(1, *(point.step for point in points)),
        lowest_loss=min(point.loss for point in points),
        highest_loss=max(point.loss for point in points) + 1e-9,  # a flat curve still needs a height
    )

    elements = [f'<text x="{MARGIN}" y="24">Loss in nats per token, by step. Line: training. Dots: held out.</text>']
    elements += axes.draw()
    vertices = " ".join(f"{axes.x(point.step)},{axes.y(point.loss)}" for point in line)
    elements.append(f'<polyline points="{vertices}" fill="none" stroke="#2563eb" stroke-width="2"/>')
    for dot in dots:
        elements.append(f'<circle cx="{axes.x(dot.step)}" cy="{axes.y(dot.loss)}" r="5" fill="#ea580c"/>')
    return svg(WIDTH, HEIGHT, elements)


def _points(log: list[LogEntry], key: str) -> list[_Point]:
    return [_Point(entry["step"], entry[key]) for entry in log if key in entry]


def _smoothed(points: list[_Point]) -> list[_Point]:
    """Average neighbours, so that at most `MAX_POINTS` remain."""
    group_size = max(1, math.ceil(len(points) / MAX_POINTS))
    means = []
    for start in range(0, len(points), group_size):
        group = points[start : start + group_size]
        means.append(_Point(fmean(point.step for point in group), fmean(point.loss for point in group)))
    return means
