"""Turns the text of a message into HTML for the chat page, in which code is shown as code.

Nothing else is read as Markdown, so that a visitor sees exactly what each model wrote.
"""

import re
from html import escape

# A block whose closing fence is missing runs to the end, as it does while a reply is being written.
FENCED_CODE = re.compile(
    r"^[ \t]*(?P<fence>`{3,})[^`\n]*\n(?P<code>.*?)(?:^[ \t]*(?P=fence)`*[ \t]*$\n?|\Z)", re.DOTALL | re.MULTILINE
)
INLINE_CODE = re.compile(r"(?<!`)`([^`\n]+)`(?!`)")
INDENTED_LINE = re.compile(r"^(\t| {4})\s*+(?![-*+] |\d+\. )\S", re.MULTILINE)  # but no item of a nested list


def message_html(text: str, notice: str = "") -> str:
    """A message, with the page's own `notice` below it."""
    pieces = []
    position = 0
    for block in FENCED_CODE.finditer(text):
        pieces.append(_unfenced_html(text[position : block.start()]))
        pieces.append(f"<div class='code fenced'>{escape(block['code'])}</div>")
        position = block.end()
    pieces.append(_unfenced_html(text[position:]))

    html = f"<div class='said'>{''.join(pieces)}</div>"
    if notice:
        html += f"<div class='notice'>{escape(notice)}</div>"
    # Gradio would strip the indentation of lines, and turn tabs into spaces.
    return html.replace("\n", "&#10;").replace("\t", "&#9;")


def _unfenced_html(text: str) -> str:
    """Text with indented lines is taken for code, as a visitor pastes it or a base model continues it."""
    if INDENTED_LINE.search(text):
        return f"<div class='code'>{escape(text)}</div>"
    return INLINE_CODE.sub(r"<code>\1</code>", escape(text))
