"""Turns text and conversations into tokens. A special token that a user typed stays ordinary text."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from .base_errors import InputError

Messages = list[dict[str, Any]]

# For a tokenizer that has no chat template of its own.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
PLAIN_STOP = "\n\nUser:"


class Rendered(str):
    """A conversation as text. `frame` is the same text, with the special tokens that users typed blotted out."""

    frame: str


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The tokens of `text`, with nothing added."""
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids


def opening(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The special tokens with which this tokenizer begins a text, such as BOS."""
    ids = tokenizer("a").input_ids
    return ids[: ids.index(encode_text(tokenizer, "a")[0])]


def _special(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    return {id: token.content for id, token in tokenizer.added_tokens_decoder.items() if token.special}


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def render(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, chat_template: str | None = None, **options: Any
) -> Rendered:
    """The conversation as text. `options` are those of `apply_chat_template`."""
    typed = re.compile("|".join(map(re.escape, _special(tokenizer).values())) or r"(?!)")

    def blot(content: Any) -> Any:
        if isinstance(content, dict):
            return {key: x if key in ("role", "type") else blot(x) for key, x in content.items()}
        if isinstance(content, list):
            return [blot(x) for x in content]
        return typed.sub(lambda hit: "x" * len(hit[0]), content) if isinstance(content, str) else content

    def apply(conversation: Messages, **more: Any) -> str:
        template = chat_template or (None if tokenizer.chat_template else PLAIN_TEMPLATE)
        try:
            return tokenizer.apply_chat_template(conversation, chat_template=template, tokenize=False, **options | more)
        except (TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template refuses a conversation: {error}") from None

    text = Rendered(apply(messages))
    plain = [x["content"].strip() for x in messages if isinstance(x.get("content"), str)]
    if any(words not in text for words in plain):  # a vision model's template may read nothing but parts
        parted = [_in_parts(message) for message in messages]
        with suppress(InputError):
            if len(again := apply(parted)) > len(text) and "'type': 'text'" not in again:
                text, messages = Rendered(again), parted
    given = messages, options.get("tools")
    blotted, tools = blot(list(given))
    text.frame = str(text) if (blotted, tools) == given else apply(blotted, tools=tools)
    if len(text.frame) != len(text):
        raise InputError("A message holds one of the model's special tokens, and its chat template acts on that.")
    return text


def encode(
    tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool = False
) -> tuple[list[int], list[int]]:
    """The tokens of `text`, and the character offset at which each ends. In plain text, every special token counts."""
    special, frame = _special(tokenizer), getattr(text, "frame", text)
    encoded = tokenizer(str(text), add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
    ids: list[int] = []
    ends: list[int] = []
    for id, (start, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
        is_typed = id in special and text[start:end] != frame[start:end]
        spelt = encode_text(tokenizer, text[start:end]) if is_typed else [id]
        ids += spelt
        ends += [end] * len(spelt)
    return ids, ends


def spoken_versions(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, **options: Any
) -> Iterator[tuple[Rendered, int, list[range]]]:
    """The text up to the last reply, its number of messages, and the character offsets at which replies' tokens end.

    A reply is the text that it adds to its prompt, so the template needs no markup. One that rewrites earlier replies,
    for instance to drop their reasoning, yields the conversation once for each version of it. A reply whose `weight`
    is 0 does not count.
    """
    turns = [
        index for index, x in enumerate(messages) if x["role"] == "assistant" and index > 0 and x.get("weight") != 0
    ]
    texts, spans = [render(tokenizer, messages[: turn + 1], **options) for turn in turns], []
    for turn, text, following in zip(turns, texts, [*texts[1:], ""], strict=False):
        prompt = render(tokenizer, messages[:turn], add_generation_prompt=True, **options)
        spans.append(range(len(os.path.commonprefix([prompt, text])) + 1, len(text) + 1))  # noqa: RUF071
        if not following.startswith(text):
            yield text, turn + 1, spans
            spans = []
