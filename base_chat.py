"""Turns text and conversations into tokens, for the data readers, the processors and the server.

A special token that a user typed, such as "</s>" inside a message, must stay ordinary text, or a message could end its
own turn. So a conversation is rendered as it is, and again with the typed tokens masked. A special token that stands
in both texts came from the chat template, and only those become special tokens. A raw text is
different: it has no messages, so whoever wrote it chose its markup, and its special tokens count.
"""

import os
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import GenerationConfig, PreTrainedTokenizerBase

from .base_conversation import Conversation, Message, Messages, Tool, ToolCall
from .base_errors import InputError

# The chat template for a tokenizer that has none, and the text that ends a reply in it.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
PLAIN_STOP = "\n\nUser:"

# Words that mark where a message stands in the text of a trial conversation. No template alters or escapes them.
TRIAL_QUESTION = "TrialQuestion"
TRIAL_REPLY = "TrialReply"
TRIAL_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "say",
        "description": "Says a word.",
        "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "The word."}}},
    },
}
TRIAL_CALL_ID = "call12345"  # Mistral's templates take only ids of nine characters


class RenderedChat(str):
    """A conversation as text. `masked` is the same text, with an "x" for each character of a typed special token."""

    masked: str


class Encoded(NamedTuple):
    """The tokens of a text."""

    ids: list[int]
    ends: list[int]  # the character offset at which each token ends


class TurnEnds(NamedTuple):
    """The tokens with which a chat template ends the assistant's turn. None where it has no such token."""

    after_text: int | None
    after_tool_call: int | None


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The tokens of `text`, with nothing added. Special tokens in it are spelt out as ordinary text."""
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids


def encode_raw(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The tokens of a text that may be in the chat format already. Its special tokens count, and it gets one BOS."""
    ids = tokenizer(text, add_special_tokens=False, split_special_tokens=False, verbose=False).input_ids
    bos = bos_ids(tokenizer)
    if ids[: len(bos)] == bos:
        return ids
    return bos + ids


def bos_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The special tokens that this tokenizer puts before every text. There may be none."""
    with_special_tokens = tokenizer("a").input_ids
    first_of_text = encode_text(tokenizer, "a")[0]
    return with_special_tokens[: with_special_tokens.index(first_of_text)]


def encode(tokenizer: PreTrainedTokenizerBase, text: str, add_special_tokens: bool = False) -> Encoded:
    """Tokenise what `render` gave, spelling out typed special tokens. In a plain string, every special token counts."""
    masked = getattr(text, "masked", text)  # not `isinstance`: each loaded checkpoint has its own `RenderedChat`
    special_tokens = _special_tokens(tokenizer) if masked != text else {}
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


def render_conversation(
    tokenizer: PreTrainedTokenizerBase, conversation: Conversation, special_pattern: re.Pattern[str] | None = None
) -> RenderedChat:
    """The conversation as text, by the chat template in its options, or else the tokenizer's, or else the plain one.

    A caller that renders many passes `special_token_pattern(tokenizer)`, which is slow if there are thousands.
    """
    conversation, text = _apply_template_to_strings_or_parts(tokenizer, conversation)
    masked_conversation = _mask_special_tokens(conversation, special_pattern or special_token_pattern(tokenizer))
    rendered = RenderedChat(text)
    if masked_conversation == conversation:
        rendered.masked = text
    else:
        rendered.masked = _apply_template(tokenizer, masked_conversation)
    if len(rendered.masked) != len(text):
        raise InputError("A message holds one of the model's special tokens, and its chat template acts on that.")
    return rendered


def special_token_pattern(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    """A pattern that matches any of the tokenizer's special tokens."""
    return any_of([re.escape(token) for token in _special_tokens(tokenizer).values()])


def any_of(patterns: list[str]) -> re.Pattern[str]:
    """A pattern that matches where any of these does, and so nowhere if there are none."""
    return re.compile("|".join(patterns) or "(?!)")


def stop_token_ids(tokenizer: PreTrainedTokenizerBase, generation_config: GenerationConfig) -> list[int]:
    """The tokens at which a reply stops: those of the generation config, EOS, and the chat template's ends of turn.

    Many checkpoints leave the template's own out of their generation config.
    """
    configured = generation_config.eos_token_id
    if not isinstance(configured, list | tuple):
        configured = [configured]
    candidates = [*configured, tokenizer.eos_token_id, *find_turn_ends(tokenizer)]
    return [token_id for token_id in dict.fromkeys(candidates) if token_id is not None]


def find_turn_ends(tokenizer: PreTrainedTokenizerBase, chat_template: str | None = None) -> TurnEnds:
    """Find how a template, by default the tokenizer's, ends a turn. This renders a few trial conversations."""
    options = {"chat_template": chat_template}
    question: Message = {"role": "user", "content": TRIAL_QUESTION}
    reply: Message = {"role": "assistant", "content": TRIAL_REPLY}
    after_text = None
    with suppress(InputError):
        after_text = _find_turn_end(tokenizer, Conversation([question, reply, question], None, options))

    call: ToolCall = {
        "type": "function",
        "id": TRIAL_CALL_ID,
        "function": {"name": "say", "arguments": {"word": TRIAL_REPLY}},
    }
    result: Message = {"role": "tool", "name": "say", "tool_call_id": TRIAL_CALL_ID, "content": TRIAL_QUESTION}
    # Two calls tell the end of the turn from the end of a call. Some templates take only one call, and some none.
    for calls in ([call, call], [call]):
        reply = {"role": "assistant", "content": "", "tool_calls": calls}
        with suppress(InputError):
            trial = Conversation([question, reply, result], [TRIAL_TOOL], options)
            return TurnEnds(after_text, _find_turn_end(tokenizer, trial))
    return TurnEnds(after_text, None)


def _find_turn_end(tokenizer: PreTrainedTokenizerBase, trial: Conversation) -> int | None:
    """The token that ends the reply in a trial conversation, which has a question, the reply, and one more message."""
    through_reply = render_conversation(tokenizer, trial.truncate(2))
    if TRIAL_REPLY not in through_reply:
        return None
    within_reply = _markup_ids(tokenizer, "".join(through_reply.split(TRIAL_REPLY)[1:-1]))

    def markup_after_reply(text: str) -> list[int]:
        up_to_next_message = text.rpartition(TRIAL_REPLY)[2].partition(TRIAL_QUESTION)[0]
        return [token_id for token_id in _markup_ids(tokenizer, up_to_next_message) if token_id not in within_reply]

    closing = markup_after_reply(through_reply)
    if not closing:  # as in GLM, where the marker that opens the next turn is what ends this one
        opening = markup_after_reply(render_conversation(tokenizer, trial))
        return opening[0] if opening else None

    # The last token ends the turn, unless the template puts it at the end of every conversation.
    question = trial.truncate(1)
    unprompted = _markup_ids(tokenizer, render_conversation(tokenizer, question))
    prompted = _markup_ids(tokenizer, render_conversation(tokenizer, question.with_options(add_generation_prompt=True)))
    if unprompted[-1:] == closing[-1:]:
        opens_turn_unasked = unprompted == prompted  # as some copies of Llama 3.1's template do
        adds_final_eos = os.path.commonprefix([unprompted, prompted]) != unprompted  # as in Phi-3  # noqa: RUF071
        if opens_turn_unasked or adds_final_eos:
            return closing[0]
    return closing[-1]


def _markup_ids(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """The added tokens in a text. Not all markup is declared special, and some tokenizers add runs of white space."""
    added_tokens = tokenizer.added_tokens_decoder
    ids = tokenizer(str(text), add_special_tokens=False, split_special_tokens=False, verbose=False).input_ids
    added_ids = [token_id for token_id in ids if token_id in added_tokens and token_id != tokenizer.unk_token_id]
    return [token_id for token_id in added_ids if added_tokens[token_id].content.strip()]


def _special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    return {token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}


def _apply_template(tokenizer: PreTrainedTokenizerBase, conversation: Conversation) -> str:
    options = dict(conversation.template_options)
    if not options.get("chat_template"):
        options["chat_template"] = None if tokenizer.chat_template else PLAIN_TEMPLATE
    if conversation.tools and "xml_tools" in str(options["chat_template"] or tokenizer.chat_template):
        options.setdefault("xml_tools", conversation.tools)  # SmolLM3's template reads its tools under this name
    try:
        return tokenizer.apply_chat_template(conversation.messages, tools=conversation.tools, tokenize=False, **options)
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"The model's chat template refuses a conversation: {error}") from None


def _apply_template_to_strings_or_parts(
    tokenizer: PreTrainedTokenizerBase, conversation: Conversation
) -> tuple[Conversation, str]:
    """The conversation in the form that the template reads, and its text.

    The template of a vision model may read only lists of parts, and skip or refuse content that is a string.
    """
    in_parts = replace(conversation, messages=[_with_parts(message) for message in conversation.messages])
    try:
        text = _apply_template(tokenizer, conversation)
    except InputError:
        text_of_parts = _apply_template_to_parts(tokenizer, in_parts)
        if _leaves_out_content(text_of_parts, conversation.messages) or not text_of_parts:
            raise
        return in_parts, text_of_parts

    if _leaves_out_content(text, conversation.messages):
        text_of_parts = _apply_template_to_parts(tokenizer, in_parts)
        if len(text_of_parts) > len(text):
            return in_parts, text_of_parts
    return conversation, text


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


def _mask_special_tokens(conversation: Conversation, pattern: re.Pattern[str]) -> Conversation:
    """A copy in which each special token within the messages and tools is replaced by as many "x"."""

    def mask(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda match: "x" * len(match[0]), value)
        if isinstance(value, list):
            return [mask(item) for item in value]
        if isinstance(value, dict):  # the template chooses its markup by "role" and "type", so those stay
            return {key: item if key in ("role", "type") else mask(item) for key, item in value.items()}
        return value

    return replace(conversation, messages=mask(conversation.messages), tools=mask(conversation.tools))
