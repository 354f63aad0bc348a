"""Turns text and conversations into tokens, for the data readers, the processors and the server.

A special token that a user typed, such as "</s>" inside a message, must stay ordinary text, or a message could end its
own turn. So a conversation is rendered as it is, and again with the typed tokens masked. A special token that stands
in both texts came from the chat template, and only those become special tokens.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from .base_conversation import Conversation, Message, Messages, learnt_replies
from .base_errors import InputError

# The chat template for a tokenizer that has none, and the text that ends a reply in it.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
PLAIN_STOP = "\n\nUser:"


class RenderedChat(str):
    """A conversation as text. `masked` is the same text, with an "x" for each character of a typed special token."""

    masked: str


class Encoded(NamedTuple):
    """The tokens of a text."""

    ids: list[int]
    ends: list[int]  # the character offset at which each token ends


class AssistantSpans(NamedTuple):
    """A conversation up to the end of a reply, and where the replies to learn stand in its text."""

    text: RenderedChat
    message_count: int
    spans: list[range]  # a token belongs to a reply if the offset at which it ends is in one of these


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The tokens of `text`, with nothing added. Special tokens in it are spelt out as ordinary text."""
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids


def bos_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The special tokens that this tokenizer puts before every text. There may be none."""
    with_special_tokens = tokenizer("a").input_ids
    first_of_text = encode_text(tokenizer, "a")[0]
    return with_special_tokens[: with_special_tokens.index(first_of_text)]


def encode(tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool = False) -> Encoded:
    """Tokenise what `render` gave, spelling out typed special tokens. In a plain string, every special token counts."""
    special_tokens = _special_tokens(tokenizer)
    masked = getattr(text, "masked", text)  # not `isinstance`: each loaded checkpoint has its own `RenderedChat`
    encoded = tokenizer(str(text), add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
    ids: list[int] = []
    ends: list[int] = []
    for token_id, (start, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
        was_typed = token_id in special_tokens and text[start:end] != masked[start:end]
        pieces = encode_text(tokenizer, text[start:end]) if was_typed else [token_id]
        ids += pieces
        ends += [end] * len(pieces)
    return Encoded(ids, ends)


def render(
    tokenizer: PreTrainedTokenizerBase, messages: Messages, chat_template: str | None = None, **options: Any
) -> RenderedChat:
    """`render_conversation`, with the arguments of `apply_chat_template`."""
    return render_conversation(tokenizer, Conversation.from_options(messages, chat_template=chat_template, **options))


def render_conversation(tokenizer: PreTrainedTokenizerBase, conversation: Conversation) -> RenderedChat:
    """The conversation as text, by the chat template in its options, or else the tokenizer's, or else the plain one."""
    text = _apply_template(tokenizer, conversation)
    if _leaves_out_content(text, conversation.messages):
        # The template of a vision model may read only lists of parts, and skip content that is a string.
        in_parts = replace(conversation, messages=[_with_parts(message) for message in conversation.messages])
        text_of_parts = _apply_template_to_parts(tokenizer, in_parts)
        if len(text_of_parts) > len(text):
            conversation = in_parts
            text = text_of_parts

    masked_conversation = _mask_special_tokens(tokenizer, conversation)
    rendered = RenderedChat(text)
    if masked_conversation == conversation:
        rendered.masked = text
    else:
        rendered.masked = _apply_template(tokenizer, masked_conversation)
    if len(rendered.masked) != len(text):
        raise InputError("A message holds one of the model's special tokens, and its chat template acts on that.")
    return rendered


def assistant_spans(tokenizer: PreTrainedTokenizerBase, conversation: Conversation) -> Iterator[AssistantSpans]:
    """Find the replies to learn. A reply is the text that it adds to its prompt, so the template needs no markup.

    Most templates give one result, which ends with the last reply. A template may rewrite a reply once another follows,
    for instance to drop its reasoning. The conversation is then yielded up to that reply too, with the reply whole.
    """
    replies = learnt_replies(conversation.messages)
    texts = [render_conversation(tokenizer, conversation.truncate(reply + 1)) for reply in replies]
    spans: list[range] = []
    for index, (reply, text) in enumerate(zip(replies, texts, strict=True)):
        prompt = render_conversation(tokenizer, conversation.truncate(reply).with_options(add_generation_prompt=True))
        prompt_length = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
        spans.append(range(prompt_length + 1, len(text) + 1))
        next_text = texts[index + 1] if index + 1 < len(texts) else ""
        if not next_text.startswith(text):
            yield AssistantSpans(text, reply + 1, spans)
            spans = []


def _special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    return {token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}


def _apply_template(tokenizer: PreTrainedTokenizerBase, conversation: Conversation) -> str:
    options = dict(conversation.template_options)
    if not options.get("chat_template"):
        options["chat_template"] = None if tokenizer.chat_template else PLAIN_TEMPLATE
    try:
        return tokenizer.apply_chat_template(conversation.messages, tools=conversation.tools, tokenize=False, **options)
    except (TemplateError, TypeError) as error:
        raise InputError(f"The model's chat template refuses a conversation: {error}") from None


def _apply_template_to_parts(tokenizer: PreTrainedTokenizerBase, conversation: Conversation) -> str:
    """The text, or "" if the template cannot read parts: it refuses them, or prints them as Python dicts."""
    try:
        text = _apply_template(tokenizer, conversation)
    except InputError:
        return ""
    return "" if "'type': 'text'" in text else text


def _leaves_out_content(text: str, messages: Messages) -> bool:
    contents = [message.get("content") for message in messages]
    return any(isinstance(content, str) and content.strip() not in text for content in contents)


def _with_parts(message: Message) -> Message:
    content = message.get("content")
    if isinstance(content, str):
        return {**message, "content": [{"type": "text", "text": content}]}
    return message


def _mask_special_tokens(tokenizer: PreTrainedTokenizerBase, conversation: Conversation) -> Conversation:
    """A copy in which each special token within the messages and tools is replaced by as many "x"."""
    special_tokens = _special_tokens(tokenizer).values()
    if not special_tokens:
        return conversation
    pattern = re.compile("|".join(map(re.escape, special_tokens)))

    def mask(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda match: "x" * len(match[0]), value)
        if isinstance(value, list):
            return [mask(item) for item in value]
        if isinstance(value, dict):  # the template chooses its markup by "role" and "type", so those stay
            return {key: item if key in ("role", "type") else mask(item) for key, item in value.items()}
        return value

    return replace(conversation, messages=mask(conversation.messages), tools=mask(conversation.tools))
