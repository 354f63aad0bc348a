"""Recovers a conversation from the host model's tokens, so that a donor model can read it in its own chat template.

A fusion is given only the host's `input_ids`. `HostFormat` knows what the host's chat template writes between messages,
which `oblivion fuse` learns by rendering a few sample conversations. It looks only backwards from the last token, so
what the donor reads at one position never depends on a later one.

The tokens are first spelt as symbols: a string with one character for each byte of text, and one for each special
token. String search and regular expressions then work on both, and text can never pass for a special token.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from .base_conversation import Conversation, Message, Tool

Symbols = str
FIRST_SPECIAL_SYMBOL = 256  # a special token is the character with this number plus its id
NO_OPENING = re.compile("")
SPECIAL_SYMBOL = re.compile("[^\x00-\xff]")


def special_symbol(token_id: int) -> Symbols:
    """The symbol of a special token."""
    return chr(FIRST_SPECIAL_SYMBOL + token_id)


def symbols_of(data: bytes) -> Symbols:
    """The symbols of some bytes of text."""
    return data.decode("latin-1")


def bytes_of(symbols: Symbols) -> bytes:
    """The bytes of text among `symbols`, without any special token."""
    return symbols.encode("latin-1", errors="ignore")


def text_of_symbols(symbols: Symbols) -> str:
    """The text among `symbols`. Media leaves special tokens with line breaks between them, which all go."""
    text = bytes_of(symbols).decode(errors="replace")
    return text.strip() if SPECIAL_SYMBOL.search(symbols) else text


class OpenText(NamedTuple):
    """The text that the next token continues: the assistant's reply so far, or a plain document."""

    history: Symbols | None  # the conversation before the reply, or None for a plain document
    text: bytes
    starts_with_space: bool  # whether the host's format puts a space first, which is no part of the text's meaning


@dataclass
class ChatMarkup:
    """What a chat template writes around the messages.

    Attributes:
        openings: Regular expressions for all that comes before the first user message. The first that matches counts.
            One may have the groups `system` and `tools`, and `preamble` around both. One without `system` stands for
            the template's default system message, which is not handed on.
        system_header: What comes before the text of a system message, or nothing if the template has no such turn.
        to_assistant: What ends a user message and begins a reply.
        to_user: What ends a reply and begins a user message.
        scaffolds: What the template itself may put at the start of a reply, such as an empty block of reasoning.
        space_before_user: Whether a space follows the markup, before a user message.
        space_before_reply: The same, before a reply.
    """

    openings: list[str]
    system_header: Symbols
    to_assistant: Symbols
    to_user: Symbols
    scaffolds: list[Symbols]
    space_before_user: bool
    space_before_reply: bool


class HostFormat:
    """Reads the host's symbols as a conversation or as a plain document.

    Args:
        markup: That of the host's chat template.
        document_bounds: The special tokens that begin or end a plain document.
        stops: The special tokens that end a reply.
        space_before_document: Whether the host's tokenizer puts a space before a text, as SentencePiece does.
    """

    def __init__(
        self, markup: ChatMarkup, document_bounds: Symbols, stops: Symbols, space_before_document: bool
    ) -> None:
        self.markup = markup
        self.document_bounds = document_bounds
        self.stops = stops
        self.space_before_document = space_before_document
        self.openings = [re.compile(pattern, re.DOTALL) for pattern in markup.openings]

    def open_text(self, symbols: Symbols) -> OpenText | None:
        """The text that the token after `symbols` continues. None within markup, or in a turn that is not a reply."""
        opening = self._match_opening(symbols)
        if opening is None:
            return self._open_document(symbols)

        header = symbols.rfind(self.markup.to_assistant, opening.end())
        if header < 0:
            return None
        reply = symbols[header + len(self.markup.to_assistant) :]
        if self._reply_length(reply) < len(reply) or self.markup.to_user in reply:
            return None
        return OpenText(symbols[:header], bytes_of(self._without_scaffold(reply)), self.markup.space_before_reply)

    def conversation(self, history: Symbols) -> Conversation:
        """The messages and tools in the `history` of an `OpenText`. The last message is the user's."""
        opening = self._match_opening(history)
        assert opening is not None
        messages: list[Message] = []
        system = text_of_symbols(opening.groupdict().get("system") or "")
        if system.strip():
            messages.append({"role": "system", "content": system})

        separators = f"({re.escape(self.markup.to_assistant)}|{re.escape(self.markup.to_user)})"
        pieces = [self.markup.to_user, *re.split(separators, history[opening.end() :])]
        for separator, turn in zip(pieces[::2], pieces[1::2], strict=True):
            if separator == self.markup.to_user:
                _add_message(messages, "user", turn, self.markup.space_before_user)
                continue
            length = self._reply_length(turn)
            _add_message(messages, "assistant", self._without_scaffold(turn[:length]), self.markup.space_before_reply)
            # What follows the end of a reply is a turn of some other role, such as a tool's result.
            if bytes_of(turn[length:]).strip():
                _add_message(messages, "user", turn[length:], drop_space=False)
        if messages[-1]["role"] != "user":  # two replies in a row
            messages.append({"role": "user", "content": ""})

        tools = [tool.value for tool in find_json_objects(text_of_symbols(opening.groupdict().get("tools") or ""))]
        return Conversation(messages, tools or None)

    def system_text(self, history: Symbols) -> str:
        """All the text before the first user message, with the host's own instructions on how to call its tools."""
        opening = self._match_opening(history)
        assert opening is not None
        return text_of_symbols(opening.groupdict().get("preamble") or "").strip()

    def _match_opening(self, symbols: Symbols) -> re.Match[str] | None:
        for pattern in self.openings:
            match = pattern.match(symbols)
            if match:
                return match
        # A conversation may have lost its start, or follow a soft prompt. All before a reply is then the user's.
        if self.markup.to_assistant in symbols:
            return NO_OPENING.match(symbols)
        return None

    def _open_document(self, symbols: Symbols) -> OpenText | None:
        last_bound = max((symbols.rfind(bound) for bound in self.document_bounds), default=-1)
        document = symbols[last_bound + 1 :]
        header = self.markup.system_header
        is_system_turn = bool(header.strip(self.document_bounds)) and symbols.startswith(header)
        if is_system_turn or SPECIAL_SYMBOL.search(document):
            return None
        return OpenText(None, bytes_of(document), self.space_before_document)

    def _reply_length(self, turn: Symbols) -> int:
        """How many symbols come before the first token that ends a reply."""
        return min((turn.index(stop) for stop in self.stops if stop in turn), default=len(turn))

    def _without_scaffold(self, reply: Symbols) -> Symbols:
        for scaffold in self.markup.scaffolds:
            if reply.startswith(scaffold):
                return reply.removeprefix(scaffold)
        return reply


def _add_message(messages: list[Message], role: str, symbols: Symbols, drop_space: bool) -> None:
    """Append a message, or join it to the last if that has the same role, since many templates insist on turns."""
    text = text_of_symbols(symbols.removeprefix(" ") if drop_space else symbols)
    if messages and messages[-1]["role"] == role:
        messages[-1]["content"] = f"{messages[-1]['content']}\n\n{text}"
    else:
        messages.append({"role": role, "content": text})


class JsonObject(NamedTuple):
    """A JSON object within a text, and where it stands."""

    value: Tool
    start: int
    end: int


def find_json_objects(text: str) -> list[JsonObject]:
    """The outermost JSON objects in `text`, whatever stands between them."""
    decoder = json.JSONDecoder()
    objects = []
    start = text.find("{")
    while start >= 0:
        try:
            value: dict[str, Any]
            value, end = decoder.raw_decode(text, start)
            objects.append(JsonObject(value, start, end))
        except (ValueError, RecursionError):
            end = start + 1
        start = text.find("{", end)
    return objects
