"""The demo page: a chat, which for a fusion has the host beside it and shows what each parent did."""

from collections.abc import Iterator
from html import escape
from typing import Any

import gradio as gr

from ..utils.models import modalities, seams_of
from .conversation import Conversation
from .generator import TextGenerator
from .requests import MAX_MEDIA_BYTES, MAX_PROMPT_TOKENS
from .terminal import opening_turns

MAX_UPLOAD = MAX_MEDIA_BYTES
QUESTIONS = ["What is the capital of Japan?", "Write a Python function that reverses a string."]
OPENINGS = ["The capital of Japan is", "def reverse(text):"]
ABOUT = "A fusion: one model, the host, helped by others. Ask something, and compare its answer with the host's alone."
CHAT: dict[str, Any] = {"render_markdown": False, "latex_delimiters": [], "buttons": [], "elem_classes": "chat"}
STYLE = """
.said, #shades pre { white-space: pre-wrap; overflow-wrap: anywhere; }
#status { min-height: 1.5em; }
button, .control label { min-height: 44px; min-width: 44px; }
.chat .icon-button-wrapper, .reset-button { display: none; }
textarea { font-size: 16px !important; }
"""


def _said(role: str, text: str) -> dict[str, Any]:
    """Gradio shows HTML even with Markdown off, and strips the indentation of lines."""
    return {"role": role, "content": f"<div class='said'>{escape(text).replace(chr(10), '&#10;')}</div>"}


def _drawn(talk: Conversation) -> list:
    chats: list[list] = [[] for _ in talk.sides]
    for turn in talk.turns:
        for chat, reply in zip(chats, turn.replies, strict=True):
            chat += [{"role": "user", "content": {"path": file}} for file in turn.files]
            chat += [_said("user", turn.typed)] * bool(turn.typed) + [_said("assistant", reply)] * bool(reply)
    return [f'<p role="status">{escape(talk.status)}</p>', talk.shades, *chats]


def _gate_slider(seam: Any) -> gr.Slider:
    words: dict[str, Any] = {"label": f"Gate of {seam.name}", "info": "How much say it has."}
    return gr.Slider(min(0, seam.gate), max(2, seam.gate), seam.gate, step=0.05, **words)


def build_page(generator: TextGenerator, title: str, system: str | None = None) -> gr.Blocks:
    """The page for one model. It needs `STYLE`."""
    seams, kinds = seams_of(generator.model.config), sorted(modalities(generator.model.config))
    sides = ["The host alone", "The fusion"] if seams else ["The model"]
    chats_by_default = not generator.prompter.turn_end
    generator.prompter.limit = min(generator.prompter.limit, MAX_PROMPT_TOKENS)

    def ask(talk: Conversation, asked: Any, as_chat: bool) -> list:
        typed, files = ((asked or {}).get("text"), (asked or {}).get("files", [])) if kinds else (asked, [])
        return [None if talk.ask(generator, typed or "", files, as_chat) else gr.skip(), *_drawn(talk)]

    def answer(talk: Conversation, length: int, temperature: float, *values: float) -> Iterator[list]:
        gates = {seam.name: float(value) for seam, value in zip(seams, values, strict=True)}
        for _ in talk.answer(generator, gates, max_new_tokens=int(length or 1), temperature=temperature or 0):
            yield _drawn(talk)

    def then_draw(change: Any) -> Any:
        return lambda talk: change(talk) or _drawn(talk)

    with gr.Blocks(title="Oblivion", analytics_enabled=False, delete_cache=(3600, 3600)) as page:
        gr.HTML(f"<h2>{escape(title)}</h2><p>{ABOUT if seams else 'Ask this model something.'}</p>", padding=False)
        common: dict[str, Any] = {"label": "Your message", "submit_btn": "Send", "elem_id": "prompt"}
        box: Any = (
            gr.MultimodalTextbox(file_types=kinds, file_count="multiple", **common) if kinds else gr.Textbox(**common)
        )
        with gr.Row():
            stop, clear = gr.Button("Stop", min_width=100), gr.Button("Start over", min_width=100)
        status, talk = gr.HTML(elem_id="status", padding=False), gr.State(Conversation(sides, opening_turns(system)))
        with gr.Row():
            chatbots = [gr.Chatbot(label=side, height=300, **CHAT) for side in sides]
        shown = [status, gr.HTML(padding=False), *chatbots]
        with gr.Row():
            for text in QUESTIONS if chats_by_default else OPENINGS:
                example = gr.Button(f"Try: {text}", size="md")
                example.click(lambda x=text: {"text": x} if kinds else x, None, box, queue=False)
        with gr.Accordion("Settings", open=False), gr.Row(elem_classes="control"):
            sliders = list(map(_gate_slider, seams))
            length = gr.Slider(1, 1024, 64, step=1, label="New tokens", info="The longest answer.")
            temperature = gr.Slider(0, 2, 0, step=0.05, label="Temperature", info="Higher is more random.")
            as_chat = gr.Checkbox(chats_by_default, label="Chat", info="Off, the model continues your text.")
        quiet: dict[str, Any] = {"show_progress": "hidden"}
        asked = box.submit(ask, [talk, box, as_chat], [box, *shown], concurrency_limit=4, **quiet)
        asked.then(answer, [talk, length, temperature, *sliders], shown, trigger_mode="multiple", **quiet)
        stop.click(then_draw(Conversation.stop), talk, shown, queue=False, **quiet)
        clearing = [clear.click, *(chatbot.clear for chatbot in chatbots)]
        gr.on(clearing, then_draw(Conversation.clear), talk, shown, queue=False, **quiet)
    return page
