"""Finds the replies in the text of a conversation, so that the data readers and the processors can label them.

A reply is what the model would have to generate: the text that the chat template adds to the prompt, up to and
including a token at which generation stops. It is found by rendering, so the template needs no markup for it.
"""

import os
import re
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple, cast

from transformers import PreTrainedTokenizerBase

from .base_chat import TRIAL_QUESTION, RenderedChat, any_of, find_turn_ends, render_conversation, special_token_pattern
from .base_conversation import Conversation, Message, learnt_replies
from .base_errors import InputError

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # each template reads a message's reasoning from one
TAG = re.compile(r"<[^<>\s]*>")  # such as <think>. Templates move these, and change the white space around them
UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")


class ChatVersion(NamedTuple):
    """A conversation up to the end of a reply, and where the replies to learn stand in its text."""

    text: RenderedChat
    message_count: int
    spans: list[range]  # a token belongs to a reply if the offset at which it ends is in one of these


class _Reply(NamedTuple):
    """One reply, in the text of the conversation up to it."""

    text: RenderedChat
    message_count: int
    start: int
    end: int
    added_stop: str  # the stop token that ends `text` if the template wrote none, or else ""

    @property
    def span(self) -> range:
        """The offsets at which the reply's tokens may end."""
        return range(self.start + 1, self.end + 1)


class ReplyFinder:
    """Finds replies under one chat template, which by default is the tokenizer's.

    A conversation is refused if the template leaves out any part of a reply that is to be learnt.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, chat_template: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.chat_template = chat_template
        self.turn_ends = find_turn_ends(tokenizer, chat_template)
        self._special_pattern = special_token_pattern(tokenizer)

        stop_ids = {*self.turn_ends, tokenizer.eos_token_id}
        self._stop_texts = {}
        patterns = []
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token_id in stop_ids:
                self._stop_texts[token_id] = token.content
                absorbed_space = r"\s*" if token.rstrip else ""
                patterns.append(re.escape(token.content) + absorbed_space)
        self._stop_pattern = any_of(patterns)

    def render(self, conversation: Conversation) -> RenderedChat:
        """The conversation as text, by this template."""
        conversation = conversation.with_options(chat_template=self.chat_template)
        return render_conversation(self.tokenizer, conversation, self._special_pattern)

    def versions(self, conversation: Conversation) -> list[ChatVersion]:
        """The texts to learn from. Most templates give one, which ends with the last reply.

        A template may rewrite a reply once another follows, for instance to drop its reasoning. The conversation up to
        that reply is then a version too, with the reply whole.
        """
        replies = self._replies(conversation)
        versions = []
        spans = []
        for index, reply in enumerate(replies):
            spans.append(reply.span)
            next_text = replies[index + 1].text if index + 1 < len(replies) else ""
            if not next_text.startswith(reply.text[: reply.end]):
                versions.append(ChatVersion(reply.text, reply.message_count, spans))
                spans = []
        return versions

    def spans_in(self, text: str, conversation: Conversation) -> list[range]:
        """Where the replies stand in the text of the whole conversation. One that the template rewrote is left out."""
        spans = []
        for reply in self._replies(conversation):
            written_end = reply.end - len(reply.added_stop)
            if text.startswith(reply.text[: reply.end]):
                spans.append(reply.span)
            elif text.startswith(reply.text[:written_end]):
                spans.append(range(reply.start + 1, written_end + 1))
        return spans

    def _replies(self, conversation: Conversation) -> list[_Reply]:
        messages = [_with_all_reasoning_keys(message) for message in conversation.messages]
        conversation = replace(conversation, messages=messages).with_options(add_generation_prompt=False)
        return [self._last_reply(conversation.truncate(index + 1)) for index in learnt_replies(messages)]

    def _last_reply(self, conversation: Conversation) -> _Reply:
        message = conversation.messages[-1]
        prompt, text = self._render_prompt_and_whole(conversation)
        if not text.startswith(prompt):
            prompt, text = self._join_reply_to_prompt(conversation, prompt, text)
        start = len(prompt)

        stop = self._stop_pattern.search(text.masked, start)
        if stop:
            added_stop = ""
            end = stop.end()
        else:
            text, added_stop = self._add_stop(text, start, message)
            end = len(text)
        _require_whole(message, text[start:end])
        return _Reply(text, len(conversation.messages), start, end, added_stop)

    def _render_prompt_and_whole(self, conversation: Conversation) -> tuple[RenderedChat, RenderedChat]:
        """The prompt from which the model would generate the last message, and the text with that message."""
        before_reply = conversation.truncate(len(conversation.messages) - 1)
        prompt = self.render(before_reply.with_options(add_generation_prompt=True))
        return prompt, self.render(conversation)

    def _join_reply_to_prompt(
        self, conversation: Conversation, prompt: RenderedChat, text: RenderedChat
    ) -> tuple[RenderedChat, RenderedChat]:
        """A prompt and a text that begins with it, where the template's own do not agree.

        They may differ early: Mistral's template writes the system message only into a prompt. They may also differ at
        the end, where a prompt opens the reasoning and the reply has none. So they are compared from the end of the
        message before the reply, which a trial word marks.
        """
        *earlier, previous, reply = conversation.messages
        trial = replace(conversation, messages=[*earlier, {**previous, "content": TRIAL_QUESTION}, reply])
        trial_prompt, trial_text = self._render_prompt_and_whole(trial)
        prompt_tail = trial_prompt.split(TRIAL_QUESTION, 1)[-1]
        text_tail = trial_text.split(TRIAL_QUESTION, 1)[-1]
        shared = os.path.commonprefix([prompt_tail, text_tail])  # noqa: RUF071
        shared = UNFINISHED_TAG.sub("", shared)  # "<think>" and "</think>" have only a character in common

        prompt_end = len(prompt) - len(prompt_tail) + len(shared)
        reply_start = len(text) - len(text_tail) + len(shared)
        prompt = _rendered(prompt[:prompt_end], prompt.masked[:prompt_end])
        return prompt, _rendered(prompt + text[reply_start:], prompt.masked + text.masked[reply_start:])

    def _add_stop(self, text: RenderedChat, reply_start: int, reply: Message) -> tuple[RenderedChat, str]:
        """End a reply for which the template wrote no stop token. Returns the new text, and the token."""
        stop_id = self.turn_ends.after_tool_call if reply.get("tool_calls") else self.turn_ends.after_text
        end = len(text)
        if stop_id is None:  # the template parts its turns by ordinary text, as the plain one does by a blank line
            stop_id = self.tokenizer.eos_token_id
            end = max(reply_start, len(text.rstrip()))
        if stop_id not in self._stop_texts:
            return text, ""
        stop = self._stop_texts[stop_id]
        return _rendered(text[:end] + stop, text.masked[:end] + stop), stop


def _rendered(text: str, masked: str) -> RenderedChat:
    rendered = RenderedChat(text)
    rendered.masked = masked
    return rendered


def _reasoning_of(message: Message) -> str:
    for key in REASONING_KEYS:
        reasoning = message.get(key)
        if reasoning and isinstance(reasoning, str):
            return reasoning
    return ""


def _with_all_reasoning_keys(message: Message) -> Message:
    """A copy with its reasoning under each key, so that the template finds it whichever it reads."""
    reasoning = _reasoning_of(message)
    if not reasoning:
        return message
    return cast(Message, {**message, **dict.fromkeys(REASONING_KEYS, reasoning)})


def _require_whole(reply: Message, rendered: str) -> None:
    """Refuse a reply of which the template's text lacks some reasoning, content or tool call."""
    content = reply.get("content") or ""
    texts = [content] if isinstance(content, str) else [part["text"] for part in content if part["type"] == "text"]
    _require_rendered("the reasoning", _reasoning_of(reply), rendered)
    for text in texts:
        _require_rendered("some text", text, rendered)

    calls_by_name = Counter(_function_name(call) for call in reply.get("tool_calls") or [])
    for name, count in calls_by_name.items():
        if rendered.count(name) < count:
            raise InputError(f"The model's chat template leaves out its tool calls, or some of them: {name!r}.")


def _require_rendered(subject: str, text: str, rendered: str) -> None:
    for passage in TAG.split(text):
        if passage.strip() not in rendered:
            raise InputError(
                f"The model's chat template leaves out {subject} of a reply, so that cannot be learnt: "
                f"{passage.strip()[:60]!r}. Remove it from the data, or give the model a template that keeps it."
            )


def _function_name(call: Any) -> str:
    """Some data sets write a call's name and arguments without the "function" around them."""
    function = call.get("function") or call
    return str(function.get("name", "")) if isinstance(function, dict) else ""
