"""The demo page: a chat, which for a fusion has the host beside it and shows what each seam did."""

import mimetypes
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr
import torch
from transformers import PreTrainedModel

from ..base_errors import InputError
from ..utils.models import modalities, seams_of
from .generator import Reply, TextGenerator
from .requests import MAX_MEDIA_BYTES, MAX_PROMPT_TOKENS, read_prompt

MAX_UPLOAD = MAX_MEDIA_BYTES
FULL_SHADE = 3.0  # nats


def _stream(generator: TextGenerator, prompt: Any, **options: Any) -> Iterator[str | Reply]:
    """Pieces of text, and last the whole reply. Closing this stops the generation."""
    pieces: queue.SimpleQueue = queue.SimpleQueue()
    closed = threading.Event()

    def show(piece: str) -> None:
        if closed.is_set():
            raise CancelledError
        pieces.put(piece)

    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(generator.reply, prompt, show, **options)
        reply.add_done_callback(lambda _: pieces.put(None))
        try:
            yield from filter(None, iter(pieces.get, None))
            yield reply.result()
        finally:
            closed.set()


@torch.no_grad()
def seam_effects(model: PreTrainedModel, reply: Reply, gates: dict[str, float]) -> dict[str, list[float]]:
    """For each seam, how much it raised each new token's log-probability: with its gate as given, against closed."""
    new = reply.ids[0, reply.inputs["input_ids"].shape[1] :]
    inputs = reply.inputs | {"input_ids": reply.ids, "attention_mask": None}

    def scores(gates: dict[str, float]) -> torch.Tensor:
        logits = model(**inputs, gates=gates, use_cache=False, logits_to_keep=len(new) + 1).logits[0, :-1]
        return logits.float().log_softmax(-1).gather(-1, new[:, None].to(logits.device))[:, 0]

    given = scores(gates)
    return {name: (given - scores(gates | {name: 0.0})).tolist() for name in gates}


def _shaded(generator: TextGenerator, reply: Reply, gates: dict[str, float]) -> str:
    new, lines = reply.ids[0, reply.inputs["input_ids"].shape[1] :].tolist(), []
    texts = [
        generator.tokenizer.decode(new[:count], skip_special_tokens=True).rstrip("\ufffd")
        for count in range(len(new) + 1)
    ]
    for name, effects in seam_effects(generator.model, reply, gates).items():
        spans = (
            f'<span title="{effect:+.2f} nats" style="background:rgba({"234,88,12" if effect > 0 else "37,99,235"},'
            f'{0.7 * min(1, abs(effect) / FULL_SHADE):.2f})">{escape(after[len(before) :])}</span>'
            for before, after, effect in zip(texts, texts[1:], effects, strict=False)
        )
        lines.append(f'<b>Seam {escape(name)}</b><pre style="white-space:pre-wrap">{"".join(spans)}</pre>')
    key = "Orange: the seam made the token more likely. Blue: less likely. Point at a token for the figure."
    return f'<div id="shades">{"".join(lines)}<small>{key}</small></div>'


def _question(typed: str, files: list[str]) -> dict[str, Any]:
    kinds = [(mimetypes.guess_type(file)[0] or "image/").partition("/")[0] for file in files]
    parts = [{"type": kind, kind: Path(file).read_bytes()} for kind, file in zip(kinds, files, strict=True)]
    return {"role": "user", "content": [*parts, {"type": "text", "text": typed}]}


def build_page(generator: TextGenerator, title: str) -> gr.Blocks:
    """The page for one model. Each side keeps a conversation of its own."""
    seams, kinds = seams_of(generator.model.config), sorted(modalities(generator.model.config))
    sides = ["Host alone", "Fusion"] if seams else ["Model"]
    generator.prompter.limit = min(generator.prompter.limit, MAX_PROMPT_TOKENS)

    def answer(
        asked: Any, past: list, as_chat: bool, length: int, temperature: float, *values: float
    ) -> Iterator[list]:
        typed, files = (asked["text"], asked["files"]) if kinds else (asked, [])
        gates = {seam.name: float(value) for seam, value in zip(seams, values, strict=True)}
        shown = [{"role": "user", "content": x} for x in [*({"path": file} for file in files), escape(typed)] if x]
        replies, seed, shades = [""] * len(sides), int(torch.randint(2**31, ())), ""

        def chats() -> list[list]:  # Gradio shows HTML even with Markdown off
            turns = [*past, (None, shown, replies)]
            return [
                [x for _, q, a in turns for x in [*q, {"role": "assistant", "content": escape(a[n])}]]
                for n in range(len(sides))
            ]

        try:
            if not shown:
                raise InputError("Type something first.")
            question = _question(typed, files)
            settings: list[dict[str, Any]] = [{"gates": 0.0}, {"gates": gates}] if seams else [{}]
            for side, options in enumerate(settings):
                earlier = [x for q, _, a in past for x in (q, {"role": "assistant", "content": a[side]})]
                prompt = read_prompt([*earlier, question] if as_chat or files else typed)
                torch.manual_seed(seed)  # both sides draw the same numbers
                for piece in _stream(generator, prompt, max_new_tokens=int(length), temperature=temperature, **options):
                    if isinstance(piece, str):
                        replies[side] += piece
                    elif seams and side:
                        shades = _shaded(generator, piece, gates)
                    yield [gr.skip(), past, shades, *chats()]
        except InputError as error:
            raise gr.Error(escape(str(error)), print_exception=False) from None
        yield [None, [*past, (question, shown, replies)], shades, *chats()]

    with gr.Blocks(title="Oblivion", analytics_enabled=False, delete_cache=(3600, 3600)) as page:
        gr.HTML(f"<h2>{escape(title)}</h2>")
        with gr.Row():
            chatbots = [
                gr.Chatbot(label=side, height=300, render_markdown=False, latex_delimiters=[], buttons=[])
                for side in sides
            ]
        shades, past = gr.HTML(), gr.State([])
        common: dict[str, Any] = {"show_label": False, "placeholder": "Ask, or begin a text", "elem_id": "prompt"}
        box: Any = (
            gr.MultimodalTextbox(file_types=kinds, file_count="multiple", **common)
            if kinds
            else gr.Textbox(submit_btn=True, **common)
        )
        with gr.Row():
            sliders = [
                gr.Slider(min(0, x.gate), max(2, x.gate), x.gate, step=0.05, label=f"Gate of {x.name}") for x in seams
            ]
            length = gr.Slider(1, 1024, 64, step=1, label="New tokens")
            temperature = gr.Slider(0, 2, 0, step=0.05, label="Temperature")
        with gr.Row():
            as_chat = gr.Checkbox(
                not generator.prompter.turn_end, label="Chat", info="Off, the model continues your text."
            )
            clear = gr.Button("Start over")
        outputs = [box, past, shades, *chatbots]
        running = box.submit(
            answer, [box, past, as_chat, length, temperature, *sliders], outputs, show_progress="hidden"
        )
        clear.click(lambda: [None, [], "", *[[]] * len(sides)], None, outputs, cancels=[running])
    return page
