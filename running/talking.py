"""`oblivion generate` and `oblivion chat`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import TextStreamer

from ..errors import InputError, require_positive
from ..processing_chat import PLAIN_STOP, PLAIN_TEMPLATE, Messages, encode_chat, encode_text, opening
from ..support.console import note
from ..support.files import PathLike
from ..support.source import Source
from .loading import context_length, input_device, load_model, media_processor, modalities


class _Reply(TextStreamer):
    """Collects the new text and passes it on as it comes, holding back what may be the start of `stop`."""

    def __init__(self, tokenizer: Any, show: Callable[[str], None], stop: str | None) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.show, self.stop, self.received, self.text = show, stop, "", ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.received += text
        settled = self.received
        if self.stop:
            settled = settled.split(self.stop)[0].lstrip(" ")
            held = [n for n in range(1, len(self.stop)) if settled.endswith(self.stop[:n]) and not stream_end]
            settled = settled[: len(settled) - max(held, default=0)]
        if len(settled) > len(self.text):
            self.show(settled[len(self.text) :])
            self.text = settled


class _Speaker:
    """A loaded model, with the settings for its replies."""

    def __init__(self, model: PathLike, max_new_tokens: int, temperature: float, seed: int | None) -> None:
        require_positive(max_new_tokens=max_new_tokens, temperature=temperature or None)
        self.source = source = Source(model)
        self.tokenizer, self.model = source.tokenizer(), load_model(source)
        self.max_new_tokens, self.limit = max_new_tokens, context_length(source.config) or sys.maxsize
        self.sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        if seed is not None:
            torch.manual_seed(seed)

    def continue_tokens(
        self, ids: list[int], show: Callable[[str], None], stop: str | None = None, **media: Any
    ) -> str:
        if len(ids) >= self.limit:
            raise InputError(f"The prompt has {len(ids):,} tokens, and the model reads at most {self.limit:,} in all.")
        inputs, reply = torch.tensor([ids], device=input_device(self.model)), _Reply(self.tokenizer, show, stop)
        padding = self.model.generation_config.pad_token_id
        self.model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(self.max_new_tokens, self.limit - len(ids)),
            pad_token_id=self.tokenizer.eos_token_id if padding is None else padding,
            streamer=reply,
            **{name: value.to(inputs.device) for name, value in media.items()},
            **self.sampling,
            **({"stop_strings": stop, "tokenizer": self.tokenizer} if stop else {}),
        )
        return reply.text

    def answer(self, messages: Messages, show: Callable[[str], None]) -> str:
        stop = PLAIN_STOP if (self.tokenizer.chat_template or PLAIN_TEMPLATE).endswith(PLAIN_TEMPLATE) else None
        if all(isinstance(message["content"], str) for message in messages):
            return self.continue_tokens(encode_chat(self.tokenizer, messages, prompt=True), show, stop)
        options = {"load_audio_from_video": "audio" in modalities(self.source.config), "return_tensors": "pt"}
        inputs = media_processor(self.source, [messages]).apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_attention_mask=False,
            **options,
        )
        return self.continue_tokens(inputs.pop("input_ids")[0].tolist(), show, stop, **inputs)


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
    speaker = _Speaker(model, max_new_tokens, temperature, seed)
    show = _print if stream else lambda text: None
    if media:
        return speaker.answer([_asking(prompt, media)], show)
    ids = opening(speaker.tokenizer) + encode_text(speaker.tokenizer, prompt)
    return speaker.continue_tokens(ids, show)


def chat(
    model: PathLike,
    *,
    system: str | None = None,
    max_new_tokens: int = 512,
    temperature: float = 0.0,
    seed: int | None = None,
) -> Messages:
    """Talk with the model on the terminal until input ends or says `/exit`. Returns the conversation."""
    speaker = _Speaker(model, max_new_tokens, temperature, seed)
    if not speaker.tokenizer.chat_template:
        note("This model has no chat template, so turns are written as plain `User:` and `Assistant:` lines.")
    if kinds := sorted(modalities(speaker.source.config)):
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
                messages = [*asked, {"role": "assistant", "content": speaker.answer(asked, _print)}]
                print()
            except InputError as error:
                note(f"{error} Use /clear to start over.")
