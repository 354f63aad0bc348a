"""The Gradio page that `oblivion app` serves: a chat with one model.

For a fusion, a host model joined by donor models, the host's own answer stands beside the fusion's. Each seam, which
joins one donor to the host, gets a slider for its gate: the number that scales what the seam does.

Each visitor's state is a `ChatSession`. Every event changes that, and then draws the whole page from it. Only the
message box is left to the browser, and page_scripts.py has the code for that.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from html import escape
from typing import Any, NamedTuple

import gradio as gr
from gradio.components.multimodal_textbox import MultimodalValue

from ..configuration_oblivion import SeamConfig
from ..utils.models import modalities, seams_of
from . import page_scripts
from .chat_session import ChatSession, ChatStore, Settings
from .generator import TextGenerator
from .message_html import message_html
from .requests import MAX_PROMPT_TOKENS
from .terminal import system_messages

EXAMPLE_QUESTIONS = ["What is the capital of Japan?", "Write a Python function that reverses a string."]
EXAMPLE_TEXTS = ["The capital of Japan is", "def reverse(text):"]  # for a model with no chat template
ABOUT_FUSION = (
    "A fusion: one model, the host, helped by others. Ask something, and compare its answer with the host's alone."
)
ABOUT_MODEL = "Ask this model something."
CACHE_SECONDS = 3600  # how long Gradio keeps uploads, and how often it looks for old ones
REDRAW_SECONDS = 0.1
# Controls are 44 pixels wide for a finger, and a phone zooms in on a text box whose font is smaller than 16.
STYLE = """
.said, #shades pre { white-space: pre-wrap; overflow-wrap: anywhere; tab-size: 4; }
.said .code { font-family: var(--font-mono); font-size: 13px; }
.said .fenced { white-space: pre; overflow-x: auto; margin: 6px 0; padding: 8px; }
.said .fenced { border-radius: 6px; background: var(--code-background-fill); }
.chat .bubble-wrap { margin-top: 28px; }
.control .block { min-width: min(260px, 100%) !important; }
.notice { margin-top: 6px; font-size: 13px; font-style: italic; }
#shades mark { display: inline-block; padding: 0 4px; border-radius: 4px; color: inherit; }
#status { min-height: 1.5em; }
button, .control label { min-height: 44px; min-width: 44px; }
.chat .icon-button-wrapper, .reset-button { display: none; }
textarea { font-size: 16px !important; }
"""

ChatbotMessage = dict[str, Any]
Outputs = list[object]  # a value for each of an event's output components


class SettingControls(NamedTuple):
    """The controls under "Settings"."""

    max_new_tokens: gr.Slider
    temperature: gr.Slider
    is_chat: gr.Checkbox
    gates: list[gr.Slider]

    def as_list(self) -> list[gr.Slider | gr.Checkbox]:
        """The controls in the order in which `PageEvents` takes and gives their values."""
        return [self.max_new_tokens, self.temperature, self.is_chat, *self.gates]


class PageEvents:
    """What the server does for each event on the page. All begin with the id of the visitor's chat."""

    def __init__(self, chats: ChatStore, seam_names: list[str]) -> None:
        self.chats = chats
        self.seam_names = seam_names
        self.model_thread = ThreadPoolExecutor(1)  # so visitors take turns

    def restore_settings(self, chat_id: str) -> Outputs:
        """The values of the controls under "Settings", for a page that has just loaded."""
        settings = self.chats.visit(chat_id).settings
        return [settings.max_new_tokens, settings.temperature, settings.is_chat, *settings.gates.values()]

    def ask(self, chat_id: str, question: MultimodalValue, *control_values: Any) -> object:
        """Start an answer, and return the outbox's new value: nothing, unless the question is refused."""
        was_taken = self._start_answer(chat_id, question["text"], question["files"], control_values)
        return None if was_taken else gr.skip()

    def ask_example(self, text: str, chat_id: str, *control_values: Any) -> None:
        """Start an answer to one of the examples. The visitor's draft stays as it is."""
        self._start_answer(chat_id, text, [], control_values)

    async def follow(self, chat_id: str) -> AsyncIterator[Outputs]:
        """Draw the page until its answer is done. The visits also tell the chat that someone is still waiting."""
        while True:
            chat = self.chats.visit(chat_id)
            is_done = chat.pending is None
            yield _draw(chat)
            if is_done:
                return
            await asyncio.sleep(REDRAW_SECONDS)

    def stop(self, chat_id: str) -> Outputs:
        """End the answer where it is."""
        chat = self.chats.visit(chat_id)
        chat.stop()
        return _draw(chat)

    def clear(self, chat_id: str) -> Outputs:
        """Start over."""
        chat = self.chats.visit(chat_id)
        chat.clear()
        return _draw(chat)

    def _start_answer(self, chat_id: str, text: str, files: list[str], control_values: tuple[Any, ...]) -> bool:
        max_new_tokens, temperature, is_chat, *gate_values = control_values
        # A slider whose number has been deleted gives None.
        gates = {name: float(value or 0) for name, value in zip(self.seam_names, gate_values, strict=True)}
        settings = Settings(int(max_new_tokens or 1), temperature or 0, is_chat, gates)
        chat = self.chats.visit(chat_id)
        turn = chat.ask(text, files, settings)
        if turn is None:
            return False
        self.model_thread.submit(chat.answer, turn)
        return True


def build_page(generator: TextGenerator, title: str, system: str | None = None) -> gr.Blocks:
    """The page for one model. Launch it with `css=STYLE`."""
    seams = seams_of(generator.model.config)
    side_names = ["The host alone", "The fusion"] if seams else ["The model"]
    has_chat_template = generator.encoder.has_chat_template
    examples = EXAMPLE_QUESTIONS if has_chat_template else EXAMPLE_TEXTS
    generator.encoder.limit_context(MAX_PROMPT_TOKENS)
    defaults = Settings(is_chat=has_chat_template, gates={seam.name: seam.gate for seam in seams})
    chats = ChatStore(partial(ChatSession, generator, side_names, system_messages(system), defaults))
    events = PageEvents(chats, list(defaults.gates))

    with gr.Blocks(title="Oblivion", analytics_enabled=False, delete_cache=(CACHE_SECONDS, CACHE_SECONDS)) as page:
        gr.HTML(f"<h2>{escape(title)}</h2><p>{ABOUT_FUSION if seams else ABOUT_MODEL}</p>", padding=False)
        box = _add_prompt_box(takes_media=bool(modalities(generator.model.config)))
        with gr.Row():
            stop_button = gr.Button("Stop", min_width=100)
            clear_button = gr.Button("Start over", min_width=100)
        status = gr.HTML(elem_id="status", padding=False)
        with gr.Row():
            chatbots = [_add_chatbot(name) for name in side_names]
        shading = gr.HTML(padding=False)
        with gr.Row():
            example_buttons = {text: gr.Button(f"Try: {text}", size="md") for text in examples}
        controls = _add_settings(seams, defaults).as_list()
        chat_id = gr.Textbox(visible=False)
        outbox = gr.MultimodalTextbox(visible=False)  # holds a question on its way to the server

        drawn = [status, shading, *chatbots]  # in the order of `_draw`
        # No event waits for another, since none of them runs the model.
        at_once: dict[str, Any] = {"trigger_mode": "multiple", "concurrency_limit": None, "show_progress": "hidden"}

        started = page.load(None, None, [chat_id, box], js=page_scripts.START)
        restored = started.then(events.restore_settings, chat_id, controls, **at_once)
        box.change(None, box, js=page_scripts.REMEMBER_FILES)

        sent = box.submit(None, box, [box, outbox], js=page_scripts.SEND)
        asked = sent.then(events.ask, [chat_id, outbox, *controls], outbox, **at_once)
        for after_asking in (asked.success, asked.failure):
            after_asking(None, [box, outbox], [box, outbox], js=page_scripts.RETURN_UNSENT)

        answers_may_start = [restored, asked]
        for text, button in example_buttons.items():
            button.click(None, js=page_scripts.SHOW_ANSWER)
            answers_may_start.append(button.click(partial(events.ask_example, text), [chat_id, *controls], **at_once))
        for event in answers_may_start:
            event.then(events.follow, chat_id, drawn, **at_once)

        stop_button.click(events.stop, chat_id, drawn, **at_once)
        clear_button.click(None, box, box, js=page_scripts.DROP_FILES)
        clear_button.click(events.clear, chat_id, drawn, **at_once)
    return page


def _add_prompt_box(takes_media: bool) -> gr.MultimodalTextbox:
    """It takes files of any type, so that the chat can say in its own words which ones the model reads."""
    return gr.MultimodalTextbox(
        label="Your message",
        submit_btn="Send",
        elem_id="prompt",
        sources=["upload"] if takes_media else [],
        file_count="multiple",
        max_plain_text_length=sys.maxsize,  # Gradio turns a longer paste into an attached file
    )


def _add_chatbot(label: str) -> gr.Chatbot:
    return gr.Chatbot(
        label=label, height=300, render_markdown=False, latex_delimiters=[], buttons=[], elem_classes="chat"
    )


def _add_settings(seams: list[SeamConfig], defaults: Settings) -> SettingControls:
    with gr.Accordion("Settings", open=False), gr.Row(elem_classes="control"):
        return SettingControls(
            gates=[_add_gate_slider(seam) for seam in seams],
            max_new_tokens=gr.Slider(
                1, 1024, defaults.max_new_tokens, step=1, label="New tokens", info="The longest answer."
            ),
            temperature=gr.Slider(
                0, 2, defaults.temperature, step=0.05, label="Temperature", info="Higher is more random."
            ),
            is_chat=gr.Checkbox(defaults.is_chat, label="Chat", info="Off, the model continues your text."),
        )


def _add_gate_slider(seam: SeamConfig) -> gr.Slider:
    """It runs from 0 to 2, or further if the seam's saved gate lies outside that."""
    return gr.Slider(
        minimum=min(0, seam.gate),
        maximum=max(2, seam.gate),
        value=seam.gate,
        step=0.05,
        label=f"Gate of {seam.name}",
        info="How much say it has.",
    )


def _draw(chat: ChatSession) -> Outputs:
    """The values of the status line, the shaded reply and each side's messages."""
    sides = [_draw_side(chat, side) for side in range(len(chat.side_names))]
    return [f'<p role="status">{escape(chat.status_line)}</p>', chat.shading_html, *sides]


def _draw_side(chat: ChatSession, side: int) -> list[ChatbotMessage]:
    messages: list[ChatbotMessage] = []
    for turn in chat.turns:
        for upload in turn.uploads:
            if upload.path.exists():
                messages.append({"role": "user", "content": {"path": str(upload.path)}})
            else:  # Gradio has deleted it, though the model still reads it
                messages.append({"role": "user", "content": message_html(upload.quoted_name)})
        if turn.text:
            messages.append({"role": "user", "content": message_html(turn.text)})
        answer = turn.answers[side]
        if answer.text or answer.notice:
            messages.append({"role": "assistant", "content": message_html(answer.text, answer.notice)})
    return messages
