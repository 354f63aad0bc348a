"""`oblivion generate` and `oblivion chat`."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from ..base_chat import Messages
from ..base_errors import InputError, require_positive
from ..checkpoints.loading import load_model, media_processor
from ..checkpoints.source import Source
from ..utils.console import note
from ..utils.models import modalities
from .generator import TextGenerator


def load_generator(source: Source) -> TextGenerator:
    """The model, loaded and ready to answer."""
    tokenizer = source.tokenizer()
    return TextGenerator(load_model(source), tokenizer, cache(lambda: media_processor(source)))


def _start(
    source: Source, seed: int | None, max_new_tokens: int, temperature: float, top_p: float | None
) -> tuple[TextGenerator, dict[str, Any]]:
    """The model, and the options for each reply."""
    require_positive(max_new_tokens=max_new_tokens, temperature=temperature or None)
    if top_p is not None and not (0 < top_p <= 1 and temperature):
        raise InputError("top_p must be above 0 and at most 1, and needs a temperature above 0.")
    generator = load_generator(source)
    if seed is not None:
        torch.manual_seed(seed % 2**64)
    return generator, {"max_new_tokens": max_new_tokens, "temperature": temperature} | (
        {"top_p": top_p} if top_p else {}
    )


def opening_turns(system: str | None) -> Messages:
    """What stands before a conversation's first question."""
    return [{"role": "system", "content": system}] if system else []


def _asking(text: str, media: list[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "user", "content": [*media, {"type": "text", "text": text}] if media else text}


def _print(text: str) -> None:
    print(text, end="", flush=True)


def generate(
    model: Any,
    prompt: str,
    *,
    images: Sequence[Any] = (),
    videos: Sequence[Any] = (),
    audio: Sequence[Any] = (),
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    seed: int | None = None,
    stream: bool = False,
    system: str | None = None,
    top_p: float | None = None,
    gates: float | dict[str, float] | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> str:
    """Continue `prompt`, and return the new text. Temperature 0 is greedy. `stream` prints the text as it comes.

    With media or a `system` message, the prompt is a question, asked through the chat template.
    """
    given = {"image": images, "video": videos, "audio": audio}
    media = [
        {"type": kind, kind: x}
        for kind, items in given.items()
        for x in (items if isinstance(items, list | tuple) else [items])
    ]
    if not prompt or not isinstance(prompt, str):
        raise InputError("The prompt should be a text." if prompt else "The prompt is empty.")
    source = Source(model, device=device, dtype=dtype).with_gates(gates)
    generator, options = _start(source, seed, max_new_tokens, temperature, top_p)
    asked = [*opening_turns(system), _asking(prompt, media)] if media or system else prompt
    return generator.reply(asked, _print if stream else lambda text: None, **options).text


def chat(
    model: Any,
    *,
    system: str | None = None,
    max_new_tokens: int = 512,
    temperature: float = 0.0,
    seed: int | None = None,
    top_p: float | None = None,
    gates: float | dict[str, float] | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Messages:
    """Talk with the model on the terminal until input ends or says `/exit`. Returns the conversation."""
    source = Source(model, device=device, dtype=dtype).with_gates(gates)
    generator, options = _start(source, seed, max_new_tokens, temperature, top_p)
    if not generator.tokenizer.chat_template:
        note("This model has no chat template, so turns are written as plain `User:` and `Assistant:` lines.")
    if kinds := sorted(modalities(generator.model.config)):
        note(f"{', '.join(f'/{kind} FILE' for kind in kinds)} add media to your next message.")
    note("/clear starts over. /exit or Ctrl-D leaves.")
    messages = start = opening_turns(system)
    media: list[dict[str, Any]] = []
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return messages
        if line == "/exit":
            return messages
        command, _, file = line.partition(" ")
        if line == "/clear":
            messages, media = start, []
        elif command in ("/image", "/video", "/audio"):
            media.append({"type": command[1:], "path": file.strip().strip("'\"")})
        elif line:
            asked, media = [*messages, _asking(line, media)], []
            try:
                reply = generator.reply(asked, _print, **options)
                messages = [*asked, {"role": "assistant", "content": reply.text}]
                print()
            except InputError as error:
                note(f"{error} Use /clear to start over.")
