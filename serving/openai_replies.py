"""The choices in OpenAI's answers, whole or as the pieces of a stream."""

import uuid
from itertools import accumulate
from typing import Any

from ..fusing.vocabulary import Vocabulary
from .job import Job, Token
from .transcript import News


class Spelling:
    """Tokens as OpenAI names them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.bytes, self.special = vocabulary.spelling, {id: name for name, id in vocabulary.special.items()}

    def name(self, id: int) -> str:
        """Its text, or its bytes in hexadecimal if they are only part of a character."""
        try:
            return self.special.get(id) or self.bytes[id].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes[id])

    def characters(self, id: int) -> int:
        """How many characters begin in it."""
        return sum(byte & 0xC0 != 0x80 for byte in self.bytes[id])


class ChatChoice:
    """One of a chat's replies."""

    PREFIX, WHOLE, PIECE = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, index: int, job: Job, spelling: Spelling, streams: bool) -> None:
        self.index, self.job, self.spelling, self.streams, self.is_first = index, job, spelling, streams, True

    def _entry(self, id: int, logprob: float | None) -> dict[str, Any]:
        return {"token": self.spelling.name(id), "logprob": logprob, "bytes": list(self.spelling.bytes[id]) or None}

    def _rated(self, token: Token) -> dict[str, Any]:
        likeliest = [self._entry(*x) for x in (token.likeliest or {}).items()]
        return self._entry(token.id, token.logprob) | {"top_logprobs": likeliest}

    def tell(self, news: News) -> dict[str, Any]:
        """The choice, or its next piece."""
        message: dict[str, Any] = {"role": "assistant"} if self.is_first else {}
        message |= {"content": news.text or (None if news.calls else "")}
        message |= {"reasoning_content": news.reasoning} if news.reasoning else {}
        for number, call in news.calls:
            fields = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": vars(call)}
            message.setdefault("tool_calls", []).append(fields | ({"index": number} if self.streams else {}))
        self.is_first, is_rated = False, self.job.sampling.likeliest is not None
        return {
            "index": self.index,
            "delta" if self.streams else "message": message,
            "logprobs": {"content": list(map(self._rated, news.tokens)), "refusal": None} if is_rated else None,
            "finish_reason": news.finish,
        }


class CompletionChoice:
    """One continuation of a prompt. It begins with `echo`, if that is not None."""

    PREFIX, WHOLE, PIECE = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, job: Job, spelling: Spelling, echo: str | None) -> None:
        self.index, self.job, self.spelling, self.echo = index, job, spelling, echo
        counted = echo is None and job.sampling.likeliest is not None
        self.offset = sum(map(spelling.characters, job.ids[: job.prompt_length])) if counted else 0

    def _likeliest(self, token: Token) -> dict[str, float | None] | None:
        if token.likeliest is None:  # nothing predicts a prompt's first token
            return None
        ranked = {**token.likeliest, token.id: token.logprob}
        return {self.spelling.name(id): ranked[id] for id in reversed(ranked)}  # of two of one name, the likelier

    def tell(self, news: News) -> dict[str, Any]:
        """The choice, or its next piece."""
        text, tokens, logprobs = news.text, news.tokens, None
        if self.echo is not None:
            text, tokens, self.echo = self.echo + text, self.job.rated_prompt + tokens, None
        if self.job.sampling.likeliest is not None:
            *offsets, self.offset = accumulate((self.spelling.characters(x.id) for x in tokens), initial=self.offset)
            logprobs = {
                "tokens": [self.spelling.name(x.id) for x in tokens],
                "token_logprobs": [x.logprob for x in tokens],
                "top_logprobs": list(map(self._likeliest, tokens)),
                "text_offset": offsets,
            }
        return {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": news.finish}
