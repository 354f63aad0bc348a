"""Turns text and conversations into tokens. A special token that a user typed stays ordinary text."""

import re
from typing import Any

from jinja2 import TemplateError

from ..support.errors import InputError

Messages = list[dict[str, Any]]

# For a tokenizer that has no chat template of its own.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
PLAIN_STOP = "\n\nUser:"


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """The tokens of `text`, with nothing added."""
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids


def opening(tokenizer: Any) -> list[int]:
    """The special tokens with which this tokenizer begins a text, such as BOS."""
    ids = tokenizer("a").input_ids
    return ids[: ids.index(encode_text(tokenizer, "a")[0])]


def render(tokenizer: Any, messages: Messages, *, prompt: bool = False) -> str:
    """The conversation as text. With `prompt`, it ends where the assistant starts to speak."""
    template = None if tokenizer.chat_template else PLAIN_TEMPLATE
    try:
        return tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=prompt
        )
    except TemplateError as error:
        raise InputError(f"The model's chat template refuses a conversation: {error}") from None


def encode_chat(tokenizer: Any, messages: Messages, *, prompt: bool = False) -> tuple[list[int], list[int]]:
    """The tokens of `render`, and the character offset at which each ends."""
    special = {id: token.content for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    typed = re.compile("|".join(map(re.escape, special.values())) or r"(?!)")
    # Rendered again with typed special tokens blotted out, the text differs exactly where the user wrote them.
    blotted = [m | {"content": typed.sub(lambda hit: "x" * len(hit[0]), m["content"])} for m in messages]
    text = render(tokenizer, messages, prompt=prompt)
    frame = text if blotted == messages else render(tokenizer, blotted, prompt=prompt)
    if len(frame) != len(text):
        raise InputError("A message holds one of the model's special tokens, and its chat template acts on that.")
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids: list[int] = []
    ends: list[int] = []
    for id, (start, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
        spelt = (
            encode_text(tokenizer, text[start:end]) if id in special and text[start:end] != frame[start:end] else [id]
        )
        ids += spelt
        ends += [end] * len(spelt)
    return ids, ends
