"""What a result keeps of its run: the settings, the log, and a picture of the curve."""

import json
import shutil
from pathlib import Path
from statistics import fmean
from typing import Any

from ..utils.console import svg
from .resuming import RECORD, SETTINGS

WIDTH, HEIGHT, MARGIN = 640, 360, 56
POINTS = 200


def write_record(folder: Path, run: Path, identity: dict[str, Any], log: list[dict[str, Any]]) -> None:
    """`log` has entries with a `step`, and a `loss` or an `eval_loss`."""
    (record := folder / RECORD).mkdir()
    (record / SETTINGS).write_text(json.dumps(identity, indent=2) + "\n")
    (record / "log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in log))
    (record / "loss.svg").write_text(draw_curve(log))
    if (run / "runs").exists():  # TensorBoard's
        shutil.copytree(run / "runs", record / "runs")


def draw_curve(log: list[dict[str, Any]]) -> str:
    """The training loss as a line, and the held-out loss as dots, in SVG."""
    losses, dots = ([(x["step"], x[key]) for x in log if key in x] for key in ("loss", "eval_loss"))
    size = -(-len(losses) // POINTS) or 1
    line = [tuple(map(fmean, zip(*losses[at : at + size], strict=True))) for at in range(0, len(losses), size)]
    steps, values = zip(*(line + dots or [(0, 0.0)]), strict=True)
    last, low, high = max(*steps, 1), min(values), max(values) + 1e-9

    def place(step: float, value: float) -> tuple[int, int]:
        across, down = step / last, (high - value) / (high - low)
        return round(MARGIN + across * (WIDTH - 2 * MARGIN)), round(MARGIN + down * (HEIGHT - 2 * MARGIN))

    parts = [f'<text x="{MARGIN}" y="24">Loss in nats per token, by step. Line: training. Dots: held out.</text>']
    for share in (0, 0.25, 0.5, 0.75, 1):
        x, y = place(share * last, value := low + share * (high - low))
        parts.append(f'<path d="M{MARGIN} {y}H{WIDTH - MARGIN}" stroke="#e5e7eb"/>')
        parts.append(f'<text x="{MARGIN - 8}" y="{y + 4}" text-anchor="end">{value:.3f}</text>')
        parts.append(f'<text x="{x}" y="{HEIGHT - MARGIN + 22}" text-anchor="middle">{share * last:,.0f}</text>')
    points = " ".join("{},{}".format(*place(*point)) for point in line)
    parts.append(f'<polyline points="{points}" fill="none" stroke="#2563eb" stroke-width="2"/>')
    parts += ['<circle cx="{}" cy="{}" r="5" fill="#ea580c"/>'.format(*place(*dot)) for dot in dots]
    return svg(WIDTH, HEIGHT, parts)
