"""`oblivion generate` and `oblivion chat`."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import TextStreamer

from ..support.console import note
from ..support.errors import InputError, require_positive
from ..support.files import PathLike
from ..support.source import Source
from .loading import context_length, input_device, load_model
from .prompts import PLAIN_STOP, Messages, encode_chat, encode_text, opening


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
        source = Source(model)
        self.tokenizer, self.model = source.tokenizer(), load_model(source)
        self.max_new_tokens, self.limit = max_new_tokens, context_length(source.config) or sys.maxsize
        self.sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        if seed is not None:
            torch.manual_seed(seed)

    def continue_tokens(self, ids: list[int], show: Callable[[str], None], stop: str | None = None) -> str:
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
            **self.sampling,
            **({"stop_strings": stop, "tokenizer": self.tokenizer} if stop else {}),
        )
        return reply.text

    def answer(self, messages: Messages, show: Callable[[str], None]) -> str:
        ids, _ = encode_chat(self.tokenizer, messages, prompt=True)
        return self.continue_tokens(ids, show, stop=None if self.tokenizer.chat_template else PLAIN_STOP)


def _print(text: str) -> None:
    print(text, end="", flush=True)


def generate(
    model: PathLike,
    prompt: str,
    *,
    max_new_tokens: int = 128,
    temperature: float = 0.0,
    seed: int | None = None,
    stream: bool = False,
) -> str:
    """Continue `prompt`, and return the new text. Temperature 0 is greedy. `stream` prints the text as it comes."""
    if not prompt:
        raise InputError("The prompt is empty.")
    speaker = _Speaker(model, max_new_tokens, temperature, seed)
    ids = opening(speaker.tokenizer) + encode_text(speaker.tokenizer, prompt)
    return speaker.continue_tokens(ids, _print if stream else lambda text: None)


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
    note("/clear starts over. /exit or Ctrl-D leaves.")
    start: Messages = [{"role": "system", "content": system}] if system else []
    messages = start
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return messages
        if line == "/exit":
            return messages
        if line == "/clear":
            messages = start
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": speaker.answer(asked, _print)}]
                print()
            except InputError as error:
                note(f"{error} Use /clear to start over.")
