"""Decodes a reply's tokens for the server's client: text up to a stop string, reasoning, tool calls, log-probabilities.

A response template is Transformers' description of how a model marks the parts of its replies. Without one, all of a
reply is text.
"""

import re
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.cli.serving.utils import ReasoningText, ToolCall, get_response_template, response_events_to_chunks
from transformers.utils.chat_parsing import ResponseParser

from ..base_conversation import Tool
from ..utils.models import host_of
from .reply import FinishReason, ParsedCall, Reply, StopFilter, Token

ResponseTemplate = dict[str, Any]
CONTEXT_TOKENS = 8  # of the prompt, which decide whether a continuation begins with a space


def find_response_template(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> ResponseTemplate | None:
    """The tokenizer's own template, or else the one that Transformers has for the model's family.

    A fusion writes its replies as its host, its main model, does.
    """
    host = host_of(config)
    return get_response_template(tokenizer, host) or get_response_template(tokenizer, host.get_text_config())


@dataclass(frozen=True)
class ReplyFormat:
    """How the replies to one request are decoded."""

    stops: list[str]
    continues_prompt: bool = False  # true for a completion, whose text joins on to its prompt
    strip_leading_spaces: bool = False
    template: ResponseTemplate | None = None
    tools: list[Tool] | None = None
    ends_at_first_call: bool = False


class HeldToken(NamedTuple):
    """A token whose text the client does not have yet. It is never reported if that text is part of a stop string."""

    token: Token
    text_offset: int  # where its text begins in the reply


class ReplyDecoder:
    """Takes one reply's tokens with `add`, until `is_finished`. `take` returns what is new since it was last called."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt_ids: list[int], reply_format: ReplyFormat) -> None:
        self.tokenizer = tokenizer
        self.format = reply_format
        self.delta = Reply()
        self.is_finished = False
        self.token_count = 0
        self.call_count = 0
        self.stop_filter = StopFilter(
            reply_format.stops, reply_format.strip_leading_spaces, strip_whitespace=bool(reply_format.template)
        )
        self.held_tokens: deque[HeldToken] = deque()

        context = prompt_ids[-CONTEXT_TOKENS:] if reply_format.continues_prompt else []
        self.stream = DecodeStream(context, skip_special_tokens=True)
        self.undecoded_ids: list[int] = []  # the last tokens, while they are only part of a character

        self.parser: ResponseParser | None = None
        self.unfinished_call = ""  # the text so far of the tool call that the parser is in
        if reply_format.template:
            fields = dict(reply_format.template["fields"])
            if not reply_format.tools:  # then what looks like a call is text
                fields.pop("tool_calls", None)
            template = {**reply_format.template, "fields": fields}
            self.parser = ResponseParser(template, prompt_ids, tools=reply_format.tools, tokenizer=tokenizer)
            self.special_tokens = re.compile("|".join(map(re.escape, tokenizer.all_special_tokens)))

    def add(self, event: Token | FinishReason) -> None:
        """Take the next token, or the reason why no more will come."""
        token = event if isinstance(event, Token) else None
        is_last = token is None
        if token is not None:
            self.token_count += 1
            self.held_tokens.append(HeldToken(token, len(self.stop_filter.received)))
        text = self._decode(token) if self.parser is None else self._parse(self.parser, token)
        self.delta.text += self.stop_filter.push(text, is_last)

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

    def _decode(self, token: Token | None) -> str:
        """The text that a token adds. None stands for the end of the reply, which may come inside a character."""
        if token is None:
            return self.tokenizer.decode(self.undecoded_ids, skip_special_tokens=True)
        text = self.stream.step(self.tokenizer.backend_tokenizer, token.id)
        if text is None:
            self.undecoded_ids.append(token.id)
            return ""
        self.undecoded_ids.clear()
        return text

    def _parse(self, parser: ResponseParser, token: Token | None) -> str:
        """Like `_decode`, but reasoning and tool calls go straight into `delta`, and only the content is returned.

        A call that is cut short or malformed is content too, and so is all that follows it.
        """
        try:
            if token is None:
                _, events = parser.finalize()
            else:
                events = parser.feed([token.id])
            chunks = response_events_to_chunks(events)
        except (ValueError, KeyError, TypeError):
            self.parser = None
            return self.unfinished_call

        for event in events:
            if event.get("dirty"):  # the parser's mark for raw text of a part that it has yet to parse
                self.unfinished_call += event["text"]
            else:
                self.unfinished_call = ""
        content = ""
        for chunk in chunks:
            if isinstance(chunk, ToolCall):
                self.delta.tool_calls.append(ParsedCall(self.call_count, chunk.name, chunk.arguments))
                self.call_count += 1
            elif isinstance(chunk, ReasoningText):
                self.delta.reasoning += self.special_tokens.sub("", chunk)
            else:
                content += chunk
        return self.special_tokens.sub("", content)
