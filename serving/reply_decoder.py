"""Decodes a reply's tokens for the server's client: text up to a stop string, reasoning, tool calls, log-probabilities.

The text passes three stages. Whatever may be a tool call is held back until the reply ends. Transformers' response
parser takes the reasoning out of the rest. What is left is the content, which ends at a stop string.
"""

import json
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers.cli.serving.utils import ReasoningText, ToolCall, response_events_to_chunks
from transformers.utils.chat_parsing import ResponseParser

from ..base_conversation import Tool
from ..base_tool_calls import ToolCallFormat
from .detokenizer import Detokenizer, Spelling
from .markup import REASONING_FIELDS, ResponseTemplate
from .reply import FinishReason, ParsedCall, Reply, StopFilter, Token

PROMPT_END_TOKENS = 64  # enough to hold the start of the assistant's turn, which may have opened the reasoning


@dataclass(frozen=True)
class ReplyFormat:
    """How the replies to one request are decoded. With no `template` and no `calls`, all of a reply is text."""

    stops: list[str]
    continues_prompt: bool = False  # true for a completion, whose text joins on to its prompt
    strip_leading_spaces: bool = False
    template: ResponseTemplate | None = None
    calls: ToolCallFormat | None = None  # without it, any calls of the `tools` are left to the template
    tools: list[Tool] | None = None
    ends_at_first_call: bool = False
    is_json: bool = False


class HeldToken(NamedTuple):
    """A token whose text the client does not have yet. It is never reported if that text is part of a stop string."""

    token: Token
    text_offset: int  # where its text begins in the reply


class ReplyDecoder:
    """Takes one reply's tokens with `add`, until `is_finished`. `take` returns what is new since it was last called."""

    def __init__(self, spelling: Spelling, prompt_ids: list[int], reply_format: ReplyFormat) -> None:
        self.format = reply_format
        self.detokenizer = Detokenizer(spelling, reply_format.continues_prompt)
        self.delta = Reply()
        self.is_finished = False
        self.token_count = 0
        self.call_count = 0
        self.is_parsed = bool(reply_format.template or reply_format.calls)
        self.stop_filter = StopFilter(reply_format.stops, reply_format.strip_leading_spaces, self.is_parsed)
        self.held_tokens: deque[HeldToken] = deque()

        self.text = ""  # all of the reply outside its reasoning, while calls are looked for
        self.held_from = 0  # where the part of `text` begins that may be calls

        self.parser: ResponseParser | None = None
        self.is_reasoning = False
        self.unfinished_call = ""  # the text so far of the tool call that the parser is in
        if reply_format.template:
            self._start_parser(reply_format.template, spelling, prompt_ids)

    def add(self, event: Token | FinishReason) -> None:
        """Take the next token, or the reason why no more will come."""
        is_last = not isinstance(event, Token)
        if isinstance(event, Token):
            self.token_count += 1
            self.held_tokens.append(HeldToken(event, len(self.stop_filter.received)))
            text = self.detokenizer.add(event.id, show_markers=self.is_parsed)
        else:
            text = self.detokenizer.finish()
        if self.format.calls is not None and not self.is_reasoning:
            text = self._take_out_calls(self.format.calls, text, is_last)
        if self.parser is not None:
            text = self._take_out_reasoning(self.parser, text, is_last)
        self.delta.text += self.stop_filter.push(self.detokenizer.without_markers(text), is_last)

        has_stopped = self.stop_filter.has_stopped
        self._release_tokens(release_all=is_last and not has_stopped)
        if isinstance(event, str) and not has_stopped:
            self._finish(event)
        elif has_stopped or (self.call_count and self.format.ends_at_first_call):
            self._finish("stop")

    def take(self) -> Reply:
        """The part of the reply that has come since the last call."""
        delta = self.delta
        self.delta = Reply()
        return delta

    def _release_tokens(self, release_all: bool) -> None:
        while self.held_tokens:
            if not release_all and self.held_tokens[0].text_offset >= self.stop_filter.released_length:
                return
            self.delta.tokens.append(self.held_tokens.popleft().token)

    def _finish(self, reason: FinishReason) -> None:
        self.is_finished = True
        self.delta.finish_reason = "tool_calls" if reason == "stop" and self.call_count else reason

    def _add_call(self, name: str, arguments: str) -> None:
        if not (self.call_count and self.format.ends_at_first_call):
            self.delta.tool_calls.append(ParsedCall(self.call_count, name, arguments))
            self.call_count += 1

    def _take_out_calls(self, call_format: ToolCallFormat, piece: str, is_last: bool) -> str:
        """Add a piece of the reply, and return the text that has turned out to be no call."""
        self.text += piece
        start = self.held_from
        self.held_from = call_format.find_start(self.text, start)
        released = self.text[start : self.held_from]
        if not is_last:
            return released

        held = self.text[self.held_from :]
        parsed = call_format.parse(held, self.format.tools)
        for call in parsed.calls:
            self._add_call(call["name"], json.dumps(call["arguments"]))
        return released + (parsed.content if parsed.calls else held)

    # Transformers' response parser.

    def _start_parser(self, template: ResponseTemplate, spelling: Spelling, prompt_ids: list[int]) -> None:
        fields = dict(template["fields"])
        if self.format.calls is not None or not self.format.tools:
            fields.pop("tool_calls", None)
        prompt = Detokenizer(spelling, continues_prompt=True)
        prompt_end = "".join(prompt.add(token_id, show_markers=True) for token_id in prompt_ids[-PROMPT_END_TOKENS:])
        self.parser = ResponseParser({**template, "fields": fields}, prompt_end, tools=self.format.tools)
        self._follow(self.parser.initial_events)

    def _follow(self, events: list[dict[str, Any]]) -> None:
        """Keep track of the part of the reply that the parser is in."""
        for event in events:
            self.is_reasoning = event["field"] in REASONING_FIELDS and event["type"] != "region_close"
            if event.get("dirty"):  # the parser's mark for raw text of a part that it has yet to parse
                self.unfinished_call += event["text"]
            else:
                self.unfinished_call = ""

    def _take_out_reasoning(self, parser: ResponseParser, text: str, is_last: bool) -> str:
        """Return the content. Reasoning, and any calls that the parser finds, go straight into `delta`.

        A call that is cut short or malformed is content too, and so is all that follows it.
        """
        events: list[dict[str, Any]] = []
        try:
            events += parser.feed(text)
            # Once JSON has begun, what looks like a marker is part of a string.
            is_in_json = self.format.is_json and self.stop_filter.received
            if is_last or is_in_json:
                self.parser = None
                events += parser.finalize()[1]
            chunks = response_events_to_chunks(events)
        except (ValueError, KeyError, TypeError):
            self.parser = None
            return self.unfinished_call

        self._follow(events)
        content = ""
        for chunk in chunks:
            if isinstance(chunk, ToolCall):
                self._add_call(chunk.name, chunk.arguments)
            elif isinstance(chunk, ReasoningText):
                self.delta.reasoning += self.detokenizer.without_markers(chunk)
            else:
                content += chunk
        return content
