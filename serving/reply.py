"""What a model answers, and the filter that ends its text at a stop string.

Two decoders fill a `Reply`: `ReplyStreamer` in generator.py, for one call of `generate`, and `ReplyDecoder` in
reply_decoder.py, for the server.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from transformers import GenerationConfig

FinishReason = Literal["stop", "length", "tool_calls"]  # as OpenAI's API names them


class Token(NamedTuple):
    """A token. The log-probabilities are there if they were asked for, and come before temperature and penalties."""

    id: int
    logprob: float | None = None
    top_logprobs: dict[int, float] | None = None  # of the likeliest tokens in this place, by id, likeliest first


class ParsedCall(NamedTuple):
    """A call of a tool that was found in a reply."""

    position: int  # among the reply's calls
    name: str
    arguments: str  # JSON


@dataclass
class Reply:
    """A reply or, in a stream, the part of it that is new. Only the server reports more than `text`."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ParsedCall] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing in it to send."""
        return not (self.text or self.reasoning or self.tool_calls or self.tokens or self.finish_reason)


def stop_strings_of(config: GenerationConfig) -> list[str]:
    """The stop strings of a model's generation config, which has one, several or none."""
    stops = config.stop_strings or []
    return [stops] if isinstance(stops, str) else list(stops)


class StopFilter:
    """Takes a reply's text piece by piece, and releases it up to the first stop string.

    Text that may be the start of a stop string is held back until later pieces show that it is not.

    Args:
        stops: The stop strings.
        strip_leading_spaces: Drop spaces at the start, such as the one that follows "Assistant:".
        strip_whitespace: Drop all whitespace at both ends, such as that which sets a reply off from its reasoning.
    """

    def __init__(self, stops: list[str], strip_leading_spaces: bool = False, strip_whitespace: bool = False) -> None:
        self.stops = stops
        self.strip_leading_spaces = strip_leading_spaces
        self.strip_whitespace = strip_whitespace
        self.received = ""
        self.released_length = 0
        self.has_stopped = False

    def push(self, piece: str, is_last: bool) -> str:
        """Add a piece, and return the text that can now be shown. That may be none."""
        if self.has_stopped:
            return ""
        self.received += piece
        if self.strip_whitespace:
            self.received = self.received.lstrip()
        elif self.strip_leading_spaces:
            self.received = self.received.lstrip(" ")

        # No stop string begins in the text that has been released.
        positions = [self.received.find(stop, self.released_length) for stop in self.stops]
        stop_positions = [position for position in positions if position >= 0]
        self.has_stopped = bool(stop_positions)
        if self.has_stopped:
            text = self.received[: min(stop_positions)]
        elif is_last:
            text = self.received
        else:
            text = self.received[: len(self.received) - self._partial_stop_length()]
        if self.strip_whitespace:
            text = text.rstrip()

        released = text[self.released_length :]
        self.released_length += len(released)
        return released

    def _partial_stop_length(self) -> int:
        """The length of the longest end of the text that is the start of a stop string."""
        longest = 0
        for stop in self.stops:
            for length in range(longest + 1, len(stop)):
                if self.received.endswith(stop[:length]):
                    longest = length
        return longest
