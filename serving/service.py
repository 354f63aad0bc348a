"""Answers one of OpenAI's requests: from the request to its jobs, and from their tokens to the response.

A job is one reply in progress, which the engine runs on the model. server.py puts this behind HTTP.
"""

import asyncio
import copy
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

from ..fusing.vocabulary import Vocabulary
from .engine import Engine
from .job import Job
from .openai_replies import ChatChoice, Choice, CompletionChoice, JSONObject, TokenNames
from .openai_requests import APIError, CompletionRequest, GenerationRequest
from .prompts import PromptEncoder
from .reply import Reply
from .reply_decoder import ReplyDecoder
from .requests import MAX_PROMPT_TOKENS

# The seeds of a request's `n` replies lie this far apart, so that requests with seeds 1, 2, 3... share no reply.
SEED_STRIDE = 2**20

SendChunk = Callable[[JSONObject], Awaitable[None]]


class Service:
    """One model under its `name`, with room for `max_replies` that are in progress or waiting."""

    def __init__(self, name: str, engine: Engine, encoder: PromptEncoder, max_replies: int) -> None:
        self.name = name
        self.engine = engine
        self.encoder = encoder
        self.encoder.limit_context(MAX_PROMPT_TOKENS)
        self.max_replies = max_replies
        self.open_replies = 0
        self.model_info = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "oblivion"}

        # Prompts are encoded in a thread, so that a long one does not hold up the event loop. A tokenizer is not
        # thread-safe, so the event loop decodes with a copy.
        self.encoding_thread = ThreadPoolExecutor(1)
        self.tokenizer = copy.deepcopy(encoder.tokenizer)
        self.token_names = TokenNames(Vocabulary(self.tokenizer, encoder.vocab_size))

    def require_model(self, name: str | None) -> None:
        """Refuse a request for another model. This one answers to its name, and to the last part of that."""
        if name not in (None, self.name, f"{self.name}@main", Path(self.name).name):
            message = f"The model here is {self.name!r}, not {name!r:.100}."
            raise APIError(message, "model", HTTPStatus.NOT_FOUND, "model_not_found")

    @contextmanager
    def reserving(self, request: GenerationRequest) -> Iterator[None]:
        """Hold a place for each of the request's replies, or refuse it if there are too few."""
        count = request.n * len(request.raw_prompts())
        if count > self.max_replies:
            raise APIError(f"This asks for {count:,} replies, and the server has {self.max_replies:,} places.", "n")
        if self.open_replies + count > self.max_replies:
            message = "The server's queue is full. Try again later."
            raise APIError(message, status=HTTPStatus.TOO_MANY_REQUESTS, code="rate_limit_exceeded")
        self.open_replies += count
        try:
            yield
        finally:
            self.open_replies -= count

    async def respond(self, request: GenerationRequest) -> JSONObject:
        """Generate all of the request's replies, and return the whole response."""
        choices = await self._create_choices(request)
        header = self._header(choices[0].ID_PREFIX, choices[0].OBJECT)
        written: dict[int, JSONObject] = {}

        async def collect(choice: Choice) -> None:
            with self.engine.running(choice.job):
                async for reply in _read_reply(choice, in_parts=False):
                    written[choice.index] = choice.write(reply)

        async with asyncio.TaskGroup() as tasks:
            for choice in choices:
                tasks.create_task(collect(choice))
        ordered = [written[choice.index] for choice in choices]
        return {**header, "choices": ordered, "usage": _usage(choices, request.n)}

    async def stream(self, request: GenerationRequest, send_chunk: SendChunk) -> None:
        """Generate all of the request's replies, and send each part as it comes."""
        choices = await self._create_choices(request)
        header = self._header(choices[0].ID_PREFIX, choices[0].CHUNK_OBJECT)

        async def forward(choice: Choice) -> None:
            with self.engine.running(choice.job):
                async for delta in _read_reply(choice, in_parts=True):
                    await send_chunk({**header, "choices": [choice.write(delta)]})

        async with asyncio.TaskGroup() as tasks:
            for choice in choices:
                tasks.create_task(forward(choice))
        if request.stream_options.include_usage:
            await send_chunk({**header, "choices": [], "usage": _usage(choices, request.n)})

    async def _create_choices(self, request: GenerationRequest) -> list[Choice]:
        """Make `n` choices for each prompt, each with a job that has not started yet."""
        sampling = request.sampling(self.encoder)
        reply_format = request.reply_format(self.encoder, sampling.stop)
        prompts = await asyncio.wrap_future(self.encoding_thread.submit(request.encode_prompts, self.encoder))

        choices: list[Choice] = []
        for raw_prompt, prompt in zip(request.raw_prompts(), prompts, strict=True):
            max_new_tokens = min(sampling.max_new_tokens, self.encoder.context_length - len(prompt.ids))
            echo = None
            if isinstance(request, CompletionRequest) and request.echo:
                is_text = isinstance(raw_prompt, str)
                echo = raw_prompt if is_text else self.tokenizer.decode(prompt.ids, skip_special_tokens=True)
            for number in range(request.n):
                seed = None if sampling.seed is None else sampling.seed + number * SEED_STRIDE
                job = Job(prompt.ids, replace(sampling, max_new_tokens=max_new_tokens, seed=seed), prompt.media)
                decoder = ReplyDecoder(self.tokenizer, prompt.ids, reply_format)
                if isinstance(request, CompletionRequest):
                    choices.append(CompletionChoice(len(choices), job, decoder, self.token_names, echo))
                else:
                    choices.append(ChatChoice(len(choices), job, decoder, self.token_names, request.stream))
        return choices

    def _header(self, id_prefix: str, object_name: str) -> JSONObject:
        """The fields with which a response begins, and each chunk of a stream."""
        response_id = f"{id_prefix}-{uuid.uuid4().hex}"
        return {"id": response_id, "created": int(time.time()), "model": self.name, "object": object_name}


async def _read_reply(choice: Choice, in_parts: bool) -> AsyncIterator[Reply]:
    """Decode a job's tokens as they come. Yield the reply once it is finished or, if `in_parts`, as it grows.

    A part holds all that has come since the last, so a slow client gets fewer and larger chunks.
    """
    events = choice.job.events
    decoder = choice.decoder
    while not decoder.is_finished:
        event = await events.get()
        if isinstance(event, Exception):
            raise event
        decoder.add(event)
        if decoder.is_finished or (in_parts and events.empty() and not decoder.delta.is_empty):
            yield decoder.take()


def _usage(choices: list[Choice], replies_per_prompt: int) -> dict[str, int]:
    """The counts of tokens. A prompt counts once, however many replies it has."""
    prompt_tokens = sum(choice.job.prompt_length for choice in choices) // replies_per_prompt
    completion_tokens = sum(choice.decoder.token_count for choice in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
