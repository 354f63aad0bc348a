"""A reply's tokens as a client gets them: text up to a stop string, reasoning, tool calls and log-probabilities."""

import re
from dataclasses import dataclass, field
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.cli.serving.utils import ReasoningText, ToolCall, get_response_template, response_events_to_chunks
from transformers.utils.chat_parsing import ResponseParser

from ..utils.models import host_of
from .generator import settled
from .job import Token


def response_template(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> dict[str, Any] | None:
    """How to parse a reply: the tokenizer's own way, or the one that Transformers knows for the host's family."""
    host = host_of(config)
    return get_response_template(tokenizer, host) or get_response_template(tokenizer, host.get_text_config())


@dataclass
class Reading:
    """What a request says about its replies. A `template` parses them, and a chat's replies begin with no space."""

    stops: list[str]
    strip: bool = False
    template: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    one_call: bool = False


@dataclass
class News:
    """What has come of a reply since the client last heard. `finish` is OpenAI's `finish_reason`."""

    text: str = ""
    reasoning: str = ""
    calls: list[tuple[int, ToolCall]] = field(default_factory=list)  # each with its number
    tokens: list[Token] = field(default_factory=list)
    finish: str | None = None


class Transcript:
    """Takes tokens until `finish` is set. `context` is what they follow, since that may decide a first space."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: list[int], context: list[int], how: Reading) -> None:
        self.tokenizer, self.how, self.news = tokenizer, how, News()
        self.stream, self.parser = DecodeStream(context, skip_special_tokens=True), None
        self.received, self.unparsed, self.told, self.calls, self.length = "", "", 0, 0, 0
        self.undecoded: list[int] = []
        self.waiting: list[tuple[int, Token]] = []  # each with the place in the text at which it begins
        self.finish: str | None = None
        if how.template:
            fields = {name: x for name, x in how.template["fields"].items() if how.tools or name != "tool_calls"}
            self.parser = ResponseParser(
                how.template | {"fields": fields}, prompt, tools=how.tools, tokenizer=tokenizer
            )
            self.special = re.compile("|".join(map(re.escape, tokenizer.all_special_tokens)))

    def add(self, event: Token | str) -> None:
        """A token, or the job's reason for ending."""
        ended = isinstance(event, str)
        if isinstance(event, Token):
            self.length += 1
            self.waiting.append((len(self.received), event))
        self.received += self._decoded(event) if self.parser is None else self._parsed(event)
        if self.how.strip or self.how.template:
            self.received = self.received.lstrip(None if self.how.template else " ")
        stopped = any(stop in self.received for stop in self.how.stops)
        text = settled(self.received, self.how.stops, ended)
        text = text.rstrip() if self.how.template else text
        self.news.text += text[self.told :]
        self.told = max(self.told, len(text))
        while self.waiting and (self.waiting[0][0] < self.told or (ended and not stopped)):
            self.news.tokens.append(self.waiting.pop(0)[1])
        if ended or stopped or (self.calls and self.how.one_call):
            reason = event if isinstance(event, str) and not stopped else "stop"
            self.finish = self.news.finish = "tool_calls" if self.calls and reason == "stop" else reason

    def take(self) -> News:
        """The news, once."""
        news, self.news = self.news, News()
        return news

    def _decoded(self, event: Token | str) -> str:
        if isinstance(event, str):  # the reply may end inside a character
            return self.tokenizer.decode(self.undecoded, skip_special_tokens=True)
        text = self.stream.step(self.tokenizer.backend_tokenizer, event.id)
        self.undecoded = [*self.undecoded, event.id] if text is None else []
        return text or ""

    def _parsed(self: Any, event: Token | str) -> str:
        """The content. A call that is cut short or malformed is content too, and so is all that follows it."""
        try:
            events = self.parser.finalize()[1] if isinstance(event, str) else self.parser.feed([event.id])
            parts = response_events_to_chunks(events)
        except (ValueError, KeyError, TypeError):
            self.parser = None
            return self.unparsed
        for x in events:
            self.unparsed = self.unparsed + x["text"] if x.get("dirty") else ""
        for part in parts:
            if isinstance(part, ToolCall):
                self.news.calls.append((self.calls, part))
                self.calls += 1
            elif isinstance(part, ReasoningText):
                self.news.reasoning += self.special.sub("", part)
        return self.special.sub("", "".join(part for part in parts if type(part) is str))
