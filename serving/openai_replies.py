"""Writes replies as the `choices` of OpenAI's responses, whole or as the chunks of a stream. server.py sends them."""

import secrets
import string
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from .detokenizer import Spelling
from .job import Job
from .reply import ParsedCall, Reply, Token
from .reply_decoder import ReplyDecoder

JSONObject = dict[str, Any]
CALL_ID_LENGTH = 9  # the client sends the id back, and Mistral's templates take only nine letters or digits


class TokenNames:
    """How tokens appear in OpenAI's log-probabilities."""

    def __init__(self, spelling: Spelling) -> None:
        self.spelling = spelling

    def name(self, token_id: int) -> str:
        """The token's text, or its bytes in hexadecimal if they are only part of a character."""
        token_bytes = self.spelling.bytes_of(token_id)
        try:
            return self.spelling.markers.get(token_id) or token_bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)

    def count_characters(self, token_id: int) -> int:
        """How many characters begin in the token. In UTF-8, a byte 10xxxxxx only continues a character."""
        return sum(byte >> 6 != 0b10 for byte in self.spelling.bytes_of(token_id))


class Choice(ABC):
    """One of a response's replies: the job that generates its tokens, and the decoder that reads them."""

    # The names that OpenAI gives to a response with choices of this kind, and to a chunk of its stream.
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, index: int, job: Job, decoder: ReplyDecoder, names: TokenNames) -> None:
        self.index = index
        self.job = job
        self.decoder = decoder
        self.names = names
        self.has_logprobs = job.sampling.top_logprobs is not None

    @abstractmethod
    def write(self, reply: Reply) -> JSONObject:
        """The choice as JSON. In a stream, call this with each new part of the reply, in order."""


class ChatChoice(Choice):
    """A reply from `/v1/chat/completions`."""

    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, index: int, job: Job, decoder: ReplyDecoder, names: TokenNames, is_streamed: bool) -> None:
        super().__init__(index, job, decoder, names)
        self.is_streamed = is_streamed
        self.has_sent_role = False

    def write(self, reply: Reply) -> JSONObject:
        message: JSONObject = {}
        if not self.has_sent_role:
            message["role"] = "assistant"
            self.has_sent_role = True
        message["content"] = None if reply.tool_calls and not reply.text else reply.text
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = [self._write_call(call) for call in reply.tool_calls]

        logprobs = None
        if self.has_logprobs:
            logprobs = {"content": [self._write_token(token) for token in reply.tokens], "refusal": None}
        message_key = "delta" if self.is_streamed else "message"
        return {"index": self.index, message_key: message, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    def _write_call(self, call: ParsedCall) -> JSONObject:
        fields: JSONObject = {
            "id": "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH)),
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        if self.is_streamed:
            fields["index"] = call.position
        return fields

    def _write_token(self, token: Token) -> JSONObject:
        alternatives = token.top_logprobs or {}
        fields = self._write_logprob(token.id, token.logprob)
        fields["top_logprobs"] = [self._write_logprob(token_id, logprob) for token_id, logprob in alternatives.items()]
        return fields

    def _write_logprob(self, token_id: int, logprob: float | None) -> JSONObject:
        token_bytes = list(self.names.spelling.bytes_of(token_id))
        return {"token": self.names.name(token_id), "logprob": logprob, "bytes": token_bytes or None}


class CompletionChoice(Choice):
    """A reply from `/v1/completions`. `echo` is the prompt's text if the reply is to begin with it."""

    ID_PREFIX = "cmpl"
    OBJECT = "text_completion"
    CHUNK_OBJECT = "text_completion"

    def __init__(self, index: int, job: Job, decoder: ReplyDecoder, names: TokenNames, echo: str | None) -> None:
        super().__init__(index, job, decoder, names)
        self.unsent_echo = echo
        self.text_offset = 0  # of the next token, in characters from the start of the prompt
        if self.has_logprobs and echo is None:
            self.text_offset = sum(map(names.count_characters, job.ids[: job.prompt_length]))

    def write(self, reply: Reply) -> JSONObject:
        text = reply.text
        tokens = reply.tokens
        if self.unsent_echo is not None:
            text = self.unsent_echo + text
            tokens = self.job.prompt_tokens + tokens
            self.unsent_echo = None
        logprobs = self._write_logprobs(tokens) if self.has_logprobs else None
        return {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    def _write_logprobs(self, tokens: list[Token]) -> JSONObject:
        offsets = []
        for token in tokens:
            offsets.append(self.text_offset)
            self.text_offset += self.names.count_characters(token.id)
        return {
            "tokens": [self.names.name(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._write_alternatives(token) for token in tokens],
            "text_offset": offsets,
        }

    def _write_alternatives(self, token: Token) -> dict[str, float | None] | None:
        """The log-probabilities of the likeliest tokens and of the chosen one, by name."""
        if token.top_logprobs is None:  # nothing predicts a prompt's first token
            return None
        logprobs = {**token.top_logprobs, token.id: token.logprob}
        # Two tokens may have one name. Written in reverse, the likelier comes last, and so is kept.
        return {self.names.name(token_id): logprobs[token_id] for token_id in reversed(logprobs)}
