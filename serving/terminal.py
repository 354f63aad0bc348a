"""`oblivion generate` and `oblivion chat`: load a model, and answer one prompt or hold a conversation.

In both, `gates` is for a fusion, a host model that is joined by donor models. It scales what the donors do, and at 0
the host answers alone.
"""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import torch
from transformers import PreTrainedModel

from ..base_conversation import MEDIA_KINDS, MediaKind, MediaPart, Message, Messages
from ..base_errors import InputError, require_positive
from ..checkpoints.loading import load_model, media_processor
from ..checkpoints.source import Source
from ..utils.console import note
from ..utils.files import PathLike
from ..utils.models import modalities
from .generator import TextGenerator
from .sampling import SEED_RANGE, Gates, Sampling

MEDIA_COMMANDS: dict[str, MediaKind] = {f"/{kind}": kind for kind in MEDIA_KINDS}


def generate(
    model: PathLike | PreTrainedModel,
    prompt: str,
    *,
    images: Sequence[Any] = (),
    videos: Sequence[Any] = (),
    audio: Sequence[Any] = (),
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    seed: int | None = None,
    stream: bool = False,
    raw: bool = False,
    system: str | None = None,
    top_p: float | None = None,
    gates: Gates | None = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
) -> str:
    """Answer `prompt`, and return the new text. Temperature 0 is greedy. `stream` prints the text as it comes.

    A model with a chat template takes the prompt as a user's message, and so does any model if there is media or a
    `system` message. Otherwise, or with `raw`, the model continues the text, in which special tokens count as tokens.
    """
    if not prompt:
        raise InputError("The prompt is empty.")
    if not isinstance(prompt, str):
        raise InputError("The prompt should be a text.")
    media = [*_media_parts("image", images), *_media_parts("video", videos), *_media_parts("audio", audio)]
    if raw and (media or system):
        raise InputError("A raw prompt is only text, so it takes no media and no system message.")
    source = Source(model, device=device, dtype=dtype, quantize=quantize).with_gates(gates)
    sampling = Sampling(max_new_tokens, temperature=temperature, top_p=top_p, seed=seed)
    _check_sampling(sampling)
    generator = load_generator(source)

    on_text = _print_piece if stream else None
    if media or system or (generator.encoder.has_chat_template and not raw):
        messages = [*system_messages(system), _user_message(prompt, media)]
        return generator.reply(messages, sampling, on_text).text
    return generator.reply(prompt, sampling, on_text).text


def chat(
    model: PathLike | PreTrainedModel,
    *,
    system: str | None = None,
    max_new_tokens: int = 512,
    temperature: float = 0.0,
    seed: int | None = None,
    top_p: float | None = None,
    gates: Gates | None = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
) -> Messages:
    """Talk with the model on the terminal until input ends or says `/exit`. Returns the conversation."""
    source = Source(model, device=device, dtype=dtype, quantize=quantize).with_gates(gates)
    sampling = Sampling(max_new_tokens, temperature=temperature, top_p=top_p)
    _check_sampling(sampling)
    generator = load_generator(source)
    if seed is not None:  # once for the conversation, so that its replies do not all use the same random numbers
        torch.manual_seed(seed % SEED_RANGE)
    _print_help(generator)

    messages = system_messages(system)
    media: list[MediaPart] = []  # for the next message
    while True:
        line = _read_line()
        if line is None or line == "/exit":
            return messages
        command, _, argument = line.partition(" ")
        if line == "/clear":
            messages = system_messages(system)
            media = []
        elif command in MEDIA_COMMANDS:
            path = argument.strip().strip("'\"")  # a terminal puts quotes around a file that is dragged into it
            media.append({"type": MEDIA_COMMANDS[command], "path": path})
        elif line:
            question = _user_message(line, media)
            media = []
            try:
                reply = generator.reply([*messages, question], sampling, _print_piece)
            except InputError as error:
                note(f"{error} Use /clear to start over.")
                continue
            print()
            messages += [question, {"role": "assistant", "content": reply.text}]


def load_generator(source: Source) -> TextGenerator:
    """Load the model, ready to answer."""
    tokenizer = source.tokenizer()  # first, since it fails sooner than the weights load
    return TextGenerator(load_model(source, widen=True), tokenizer, cache(lambda: media_processor(source)))


def system_messages(system: str | None) -> Messages:
    """The messages with which a conversation begins: the system's, or none."""
    return [{"role": "system", "content": system}] if system else []


def _check_sampling(sampling: Sampling) -> None:
    """Refuse bad settings before the model is loaded."""
    require_positive(max_new_tokens=sampling.max_new_tokens, temperature=sampling.temperature or None)
    if sampling.top_p is not None and not (0 < sampling.top_p <= 1 and sampling.temperature):
        raise InputError("top_p must be above 0 and at most 1, and needs a temperature above 0.")


def _media_parts(kind: MediaKind, items: object) -> list[MediaPart]:
    """A part for each of the `items`. Anything but a list or a tuple is one item, such as a path or an array."""
    listed = items if isinstance(items, list | tuple) else [items]
    return [cast(MediaPart, {"type": kind, kind: item}) for item in listed]


def _user_message(text: str, media: list[MediaPart]) -> Message:
    if not media:
        return {"role": "user", "content": text}
    return {"role": "user", "content": [*media, {"type": "text", "text": text}]}


def _print_help(generator: TextGenerator) -> None:
    if not generator.tokenizer.chat_template:
        note("This model has no chat template, so turns are written as plain `User:` and `Assistant:` lines.")
    media_commands = [f"/{kind} FILE" for kind in sorted(modalities(generator.model.config))]
    if media_commands:
        note(f"{', '.join(media_commands)} add media to your next message.")
    note("/clear starts over. /exit or Ctrl-D leaves.")


def _read_line() -> str | None:
    """The user's next line, or None at the end of the input."""
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return None


def _print_piece(text: str) -> None:
    print(text, end="", flush=True)
