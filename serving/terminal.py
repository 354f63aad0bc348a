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
from ..utils.files import PathLike
from ..utils.models import modalities
from .generator import TextGenerator


def load_generator(source: Source) -> TextGenerator:
    """The model, loaded and ready to answer."""
    tokenizer = source.tokenizer()
    return TextGenerator(load_model(source), tokenizer, cache(lambda: media_processor(source)))


def _start(model: PathLike, max_new_tokens: int, temperature: float, seed: int | None) -> TextGenerator:
    require_positive(max_new_tokens=max_new_tokens, temperature=temperature or None)
    generator = load_generator(Source(model))
    if seed is not None:
        torch.manual_seed(seed)
    return generator


def _asking(text: str, media: list[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "user", "content": [*media, {"type": "text", "text": text}] if media else text}


def _print(text: str) -> None:
    print(text, end="", flush=True)


def generate(
    model: PathLike,
    prompt: str,
    *,
    images: Sequence[Any] = (),
    videos: Sequence[Any] = (),
    audio: Sequence[Any] = (),
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    seed: int | None = None,
    stream: bool = False,
) -> str:
    """Continue `prompt`, and return the new text. Temperature 0 is greedy. `stream` prints the text as it comes.

    With media, the prompt is a question about it, asked through the chat template.
    """
    given = {"image": images, "video": videos, "audio": audio}
    media = [
        {"type": kind, kind: x}
        for kind, items in given.items()
        for x in (items if isinstance(items, list | tuple) else [items])
    ]
    if not prompt:
        raise InputError("The prompt is empty.")
    generator = _start(model, max_new_tokens, temperature, seed)
    asked, show = [_asking(prompt, media)] if media else prompt, _print if stream else lambda text: None
    return generator.reply(asked, show, max_new_tokens=max_new_tokens, temperature=temperature).text


def chat(
    model: PathLike,
    *,
    system: str | None = None,
    max_new_tokens: int = 512,
    temperature: float = 0.0,
    seed: int | None = None,
) -> Messages:
    """Talk with the model on the terminal until input ends or says `/exit`. Returns the conversation."""
    generator = _start(model, max_new_tokens, temperature, seed)
    if not generator.tokenizer.chat_template:
        note("This model has no chat template, so turns are written as plain `User:` and `Assistant:` lines.")
    if kinds := sorted(modalities(generator.model.config)):
        note(f"{', '.join(f'/{kind} FILE' for kind in kinds)} add media to your next message.")
    note("/clear starts over. /exit or Ctrl-D leaves.")
    start: Messages = [{"role": "system", "content": system}] if system else []
    messages = start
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
                reply = generator.reply(asked, _print, max_new_tokens=max_new_tokens, temperature=temperature)
                messages = [*asked, {"role": "assistant", "content": reply.text}]
                print()
            except InputError as error:
                note(f"{error} Use /clear to start over.")
