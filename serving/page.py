"""The Gradio page that `oblivion app` serves: a chat with one model.

For a fusion, a host model joined by donor models, the host's own answer stands beside the fusion's. Each seam, which
joins one donor to the host, gets a slider for its gate: the number that scales what the seam does.

Each visitor's state is a `ChatSession`. Every event changes that, and then draws the whole page from it.
"""

from collections.abc import Iterator
from html import escape
from typing import Any, NamedTuple

import gradio as gr

from ..configuration_oblivion import SeamConfig
from ..utils.models import modalities, seams_of
from .chat_session import ChatSession
from .generator import TextGenerator
from .requests import MAX_PROMPT_TOKENS
from .sampling import Sampling
from .terminal import system_messages

EXAMPLE_QUESTIONS = ["What is the capital of Japan?", "Write a Python function that reverses a string."]
EXAMPLE_TEXTS = ["The capital of Japan is", "def reverse(text):"]  # for a model with no chat template
ABOUT_FUSION = (
    "A fusion: one model, the host, helped by others. Ask something, and compare its answer with the host's alone."
)
ABOUT_MODEL = "Ask this model something."
CACHE_SECONDS = 3600  # how long Gradio keeps uploads, and how often it looks for old ones
# Controls are 44 pixels wide for a finger, and a phone zooms in on a text box whose font is smaller than 16.
STYLE = """
.said, #shades pre { white-space: pre-wrap; overflow-wrap: anywhere; }
#status { min-height: 1.5em; }
button, .control label { min-height: 44px; min-width: 44px; }
.chat .icon-button-wrapper, .reset-button { display: none; }
textarea { font-size: 16px !important; }
"""

ChatbotMessage = dict[str, Any]
Outputs = list[object]  # a value for each of an event's output components


class SettingControls(NamedTuple):
    """The controls under "Settings"."""

    gates: list[gr.Slider]
    max_new_tokens: gr.Slider
    temperature: gr.Slider
    is_chat: gr.Checkbox


def build_page(generator: TextGenerator, title: str, system: str | None = None) -> gr.Blocks:
    """The page for one model. Launch it with `css=STYLE`."""
    seams = seams_of(generator.model.config)
    media_kinds = sorted(modalities(generator.model.config))
    side_names = ["The host alone", "The fusion"] if seams else ["The model"]
    has_chat_template = generator.encoder.has_chat_template
    examples = EXAMPLE_QUESTIONS if has_chat_template else EXAMPLE_TEXTS
    generator.encoder.limit_context(MAX_PROMPT_TOKENS)

    def ask(session: ChatSession, box_value: Any, is_chat: bool) -> Outputs:
        if media_kinds:  # a multimodal box has a dict as its value, and a plain one a string
            box_value = box_value or {}
            was_taken = session.ask(generator, box_value.get("text") or "", box_value.get("files", []), is_chat)
        else:
            was_taken = session.ask(generator, box_value or "", [], is_chat)
        new_box_value = None if was_taken else gr.skip()  # a refused question stays in the box
        return [new_box_value, *_draw(session)]

    def answer(session: ChatSession, max_new_tokens: int, temperature: float, *gate_values: float) -> Iterator[Outputs]:
        # A slider whose number has been deleted gives None.
        sampling = Sampling(int(max_new_tokens or 1), temperature=temperature or 0)
        gates = {seam.name: float(value) for seam, value in zip(seams, gate_values, strict=True)}
        for _ in session.answer(generator, sampling, gates):
            yield _draw(session)

    with gr.Blocks(title="Oblivion", analytics_enabled=False, delete_cache=(CACHE_SECONDS, CACHE_SECONDS)) as page:
        gr.HTML(f"<h2>{escape(title)}</h2><p>{ABOUT_FUSION if seams else ABOUT_MODEL}</p>", padding=False)
        box = _add_prompt_box(media_kinds)
        with gr.Row():
            stop_button = gr.Button("Stop", min_width=100)
            clear_button = gr.Button("Start over", min_width=100)
        status = gr.HTML(elem_id="status", padding=False)
        session = gr.State(ChatSession(side_names, system_messages(system)))
        with gr.Row():
            chatbots = [_add_chatbot(name) for name in side_names]
        shading = gr.HTML(padding=False)
        with gr.Row():
            for text in examples:
                _add_example_button(text, box)
        settings = _add_settings(seams, has_chat_template)

        drawn = [status, shading, *chatbots]  # in the order of `_draw`
        # Gradio runs one `answer` at a time, so visitors take turns. The other events must not wait for that.
        asked = box.submit(
            ask, [session, box, settings.is_chat], [box, *drawn], concurrency_limit=4, show_progress="hidden"
        )
        answer_inputs = [session, settings.max_new_tokens, settings.temperature, *settings.gates]
        asked.then(answer, answer_inputs, drawn, trigger_mode="multiple", show_progress="hidden")
        stop_button.click(_stop, session, drawn, queue=False, show_progress="hidden")
        clear_events = [clear_button.click, *(chatbot.clear for chatbot in chatbots)]
        gr.on(clear_events, _clear, session, drawn, queue=False, show_progress="hidden")
    return page


def _add_prompt_box(media_kinds: list[str]) -> gr.Textbox | gr.MultimodalTextbox:
    if media_kinds:
        return gr.MultimodalTextbox(
            label="Your message", submit_btn="Send", elem_id="prompt", file_types=media_kinds, file_count="multiple"
        )
    return gr.Textbox(label="Your message", submit_btn="Send", elem_id="prompt")


def _add_chatbot(label: str) -> gr.Chatbot:
    return gr.Chatbot(
        label=label, height=300, render_markdown=False, latex_delimiters=[], buttons=[], elem_classes="chat"
    )


def _add_example_button(text: str, box: gr.Textbox | gr.MultimodalTextbox) -> None:
    box_value = {"text": text} if isinstance(box, gr.MultimodalTextbox) else text
    button = gr.Button(f"Try: {text}", size="md")
    button.click(lambda: box_value, None, box, queue=False)


def _add_settings(seams: list[SeamConfig], is_chat: bool) -> SettingControls:
    with gr.Accordion("Settings", open=False), gr.Row(elem_classes="control"):
        return SettingControls(
            gates=[_add_gate_slider(seam) for seam in seams],
            max_new_tokens=gr.Slider(1, 1024, 64, step=1, label="New tokens", info="The longest answer."),
            temperature=gr.Slider(0, 2, 0, step=0.05, label="Temperature", info="Higher is more random."),
            is_chat=gr.Checkbox(is_chat, label="Chat", info="Off, the model continues your text."),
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


def _stop(session: ChatSession) -> Outputs:
    session.stop()
    return _draw(session)


def _clear(session: ChatSession) -> Outputs:
    session.clear()
    return _draw(session)


def _draw(session: ChatSession) -> Outputs:
    """The values of the status line, the shaded reply and each side's chat."""
    chats = [_draw_chat(session, side) for side in range(len(session.side_names))]
    return [f'<p role="status">{escape(session.status)}</p>', session.shading_html, *chats]


def _draw_chat(session: ChatSession, side: int) -> list[ChatbotMessage]:
    messages: list[ChatbotMessage] = []
    for turn in session.turns:
        for file in turn.files:
            messages.append({"role": "user", "content": {"path": file}})
        if turn.text:
            messages.append(_text_message("user", turn.text))
        if turn.replies[side]:
            messages.append(_text_message("assistant", turn.replies[side]))
    return messages


def _text_message(role: str, text: str) -> ChatbotMessage:
    """Gradio renders HTML even with Markdown off, and strips the indentation of lines. So both are escaped."""
    escaped = escape(text).replace("\n", "&#10;")
    return {"role": role, "content": f"<div class='said'>{escaped}</div>"}
