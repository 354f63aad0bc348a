"""The layer stack as an SVG picture, which reads from the bottom up."""

from html import escape

from transformers import PreTrainedConfig

from ..inspecting.inspection import Stage, stages
from ..utils.console import svg

WIDTH, ROW, GAP = 760, 46, 18
FILLS = {"end": "#e5e7eb", "host": "#bfdbfe", "seam": "#fed7aa", "vote": "#fed7aa"}


def _box(stage: Stage, left: int, top: int) -> str:
    title, detail = (escape(text if len(text) <= 54 else f"…{text[-53:]}") for text in (stage.title, stage.detail))
    return (
        f'<rect x="{left}" y="{top}" width="360" height="{ROW}" rx="8" fill="{FILLS[stage.kind]}"/>'
        f'<text x="{left + 180}" y="{top + 19}" font-weight="bold">{title}</text>'
        f'<text x="{left + 180}" y="{top + 36}">{detail}</text>'
    )


def draw_stack(config: PreTrainedConfig) -> str:
    """The host on the left, and each seam as a detour on the right."""
    rows = stages(config)[::-1]
    height, width = len(rows) * (ROW + GAP) + GAP, WIDTH if any(row.seam for row in rows) else 400
    parts = [f'<path d="M200 {GAP}V{height - GAP}" stroke="#6b7280" stroke-width="2"/>']
    for number, stage in enumerate(rows):
        top = GAP + number * (ROW + GAP)
        if stage.seam:
            way_in = "tokens" if stage.seam.is_whole else "input stitch"
            way_out = "its head, weight" if stage.kind == "vote" else "output stitch, gate"
            parts.append(
                f'<path d="M200 {top + 36}H380M200 {top + 10}H380" stroke="#ea580c" stroke-width="2"/>'
                f'<path d="M370 {top + 31}l10 5l-10 5M219 {top + 5}l-10 5l10 5" fill="#ea580c"/>'
                f'<circle cx="200" cy="{top + 10}" r="9" fill="#fff" stroke="#ea580c" stroke-width="2"/>'
                f'<text x="200" y="{top + 14}">+</text><text x="295" y="{top + 5}">{way_out}</text>'
                f'<text x="295" y="{top + 31}">{way_in}</text>'
            )
        parts.append(_box(stage, 380 if stage.seam else 20, top))
    return svg(width, height, parts, "middle")
