"""The picture on a model card: the layer stack as SVG, with the input at the bottom and the output at the top.

The left column is the host, the main model. Each seam, where a donor model is joined to the host, is a box in the right
column, with an arrow in and an arrow back. A seam reads the tokens, or the host's hidden states through a learnt map
called a stitch. It writes back through another stitch, or votes: its own prediction is mixed into the host's.
"""

from html import escape

from transformers import PreTrainedConfig

from ..inspecting.diagram import Stage, stages
from ..utils.console import svg

# Sizes and positions are in pixels.
BOX_WIDTH = 360
BOX_HEIGHT = 46
GAP = 18
MARGIN = 20
HOST_LEFT = MARGIN
HOST_CENTRE = HOST_LEFT + BOX_WIDTH // 2
SEAM_LEFT = HOST_LEFT + BOX_WIDTH
LABEL_CENTRE = 295  # of the words on a seam's arrows
MAX_CHARACTERS = 54  # in one line of a box

FILLS = {"end": "#e5e7eb", "host": "#bfdbfe", "seam": "#fed7aa", "vote": "#fed7aa"}
GREY = "#6b7280"
ORANGE = "#ea580c"


def draw_stack(config: PreTrainedConfig) -> str:
    """The SVG document, with one row for each stage that a token passes through."""
    rows = stages(config)[::-1]
    height = len(rows) * (BOX_HEIGHT + GAP) + GAP
    last_column = SEAM_LEFT if any(stage.seam for stage in rows) else HOST_LEFT
    width = last_column + BOX_WIDTH + MARGIN

    elements = [f'<path d="M{HOST_CENTRE} {GAP}V{height - GAP}" stroke="{GREY}" stroke-width="2"/>']
    for row, stage in enumerate(rows):
        top = GAP + row * (BOX_HEIGHT + GAP)
        if stage.seam:
            input_label = "tokens" if stage.seam.is_whole else "input stitch"
            output_label = "its head, weight" if stage.kind == "vote" else "output stitch, gate"
            elements.append(_seam_arrows(top, input_label, output_label))
            elements.append(_box(stage, SEAM_LEFT, top))
        else:
            elements.append(_box(stage, HOST_LEFT, top))
    return svg(width, height, elements, "middle")


def _box(stage: Stage, left: int, top: int) -> str:
    centre = left + BOX_WIDTH // 2
    return (
        f'<rect x="{left}" y="{top}" width="{BOX_WIDTH}" height="{BOX_HEIGHT}" rx="8" fill="{FILLS[stage.kind]}"/>'
        f'<text x="{centre}" y="{top + 19}" font-weight="bold">{_fit_line(stage.title)}</text>'
        f'<text x="{centre}" y="{top + 36}">{_fit_line(stage.detail)}</text>'
    )


def _fit_line(text: str) -> str:
    """Escape the text. One that is too long for a box loses its start, since a path's end says the most."""
    if len(text) > MAX_CHARACTERS:
        text = "…" + text[-(MAX_CHARACTERS - 1) :]
    return escape(text)


def _seam_arrows(top: int, input_label: str, output_label: str) -> str:
    """An arrow from the host to the seam's box and, above it, one back to a plus sign on the host's line."""
    input_y = top + 36
    output_y = top + 10
    lines = f"M{HOST_CENTRE} {input_y}H{SEAM_LEFT}M{HOST_CENTRE} {output_y}H{SEAM_LEFT}"
    arrowheads = f"M{SEAM_LEFT - 10} {input_y - 5}l10 5l-10 5M{HOST_CENTRE + 19} {output_y - 5}l-10 5l10 5"
    return (
        f'<path d="{lines}" stroke="{ORANGE}" stroke-width="2"/>'
        f'<path d="{arrowheads}" fill="{ORANGE}"/>'
        f'<circle cx="{HOST_CENTRE}" cy="{output_y}" r="9" fill="#fff" stroke="{ORANGE}" stroke-width="2"/>'
        f'<text x="{HOST_CENTRE}" y="{output_y + 4}">+</text>'
        f'<text x="{LABEL_CENTRE}" y="{output_y - 5}">{output_label}</text>'
        f'<text x="{LABEL_CENTRE}" y="{input_y - 5}">{input_label}</text>'
    )
