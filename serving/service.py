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
from typing import Literal

from ..base_chat import stop_token_ids
from .constraint import Constraint, ConstraintCompiler
from .detokenizer import Spelling
from .engine import Engine
from .job import Job
from .markup import ReplyMarkup
from .openai_replies import ChatChoice, Choice, CompletionChoice, JSONObject, TokenNames
from .openai_requests import APIError, CompletionRequest, GenerationRequest, checking
from .prompts import PromptEncoder
from .reply import Reply, stop_strings_of
from .reply_decoder import ReplyDecoder
from .requests import MAX_PROMPT_TOKENS
from .sampling import Sampling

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

        self.health_lock = asyncio.Lock()
        self.markup = ReplyMarkup.of(encoder.tokenizer, encoder.config)
        self.stop_ids = stop_token_ids(encoder.tokenizer, engine.defaults)

        # Prompts are encoded and grammars compiled in a thread, so that a long one does not hold up the event loop.
        # A tokenizer is not thread-safe, so the event loop decodes with a copy.
        self.encoding_thread = ThreadPoolExecutor(1)
        self.compiler = ConstraintCompiler(encoder.tokenizer, encoder.vocab_size, self.stop_ids, self.markup)
        self.tokenizer = copy.deepcopy(encoder.tokenizer)
        self.spelling = Spelling(self.tokenizer, self.stop_ids)
        self.token_names = TokenNames(self.spelling)

    async def health(self) -> Literal["ok", "degraded", "failing"]:
        """Whether the model answers. It is "degraded" while requests take turns because the batch has failed."""
        async with self.health_lock:
            if self.engine.has_failed:
                await asyncio.to_thread(self.engine.check)
        if self.engine.has_failed:
            return "failing"
        if self.engine.manager is None and not self.engine.why_unbatched:
            return "degraded"
        return "ok"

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
        sampling = self._with_stops(request.sampling(self.encoder, self.engine.defaults.max_new_tokens))
        reply_format = request.reply_format(self.encoder, self.markup, sampling.stop)
        prompts = await asyncio.wrap_future(
            self.encoding_thread.submit(request.encode_prompts, self.encoder, self.markup)
        )

        choices: list[Choice] = []
        for raw_prompt, prompt in zip(request.raw_prompts(), prompts, strict=True):
            max_new_tokens = min(sampling.max_new_tokens, self.encoder.context_length - len(prompt.ids))
            echo = None
            if isinstance(request, CompletionRequest) and request.echo:
                is_text = isinstance(raw_prompt, str)
                echo = raw_prompt if is_text else self.tokenizer.decode(prompt.ids, skip_special_tokens=True)
            decoders = [ReplyDecoder(self.spelling, prompt.ids, reply_format) for _ in range(request.n)]
            constraint = await self._compile_constraint(request, decoders[0].is_reasoning)
            for number, decoder in enumerate(decoders):
                seed = None if sampling.seed is None else sampling.seed + number * SEED_STRIDE
                job_sampling = replace(sampling, max_new_tokens=max_new_tokens, seed=seed)
                job = Job(prompt.ids, job_sampling, prompt.media, constraint.copy() if constraint else None)
                if isinstance(request, CompletionRequest):
                    choices.append(CompletionChoice(len(choices), job, decoder, self.token_names, echo))
                else:
                    choices.append(ChatChoice(len(choices), job, decoder, self.token_names, request.stream))
        return choices

    def _with_stops(self, sampling: Sampling) -> Sampling:
        """Add the model's own stops to the request's. A stop string that names a special token stops at that token."""
        stops = [*sampling.stop, *stop_strings_of(self.engine.defaults)]
        stop_ids = sampling.stop_token_ids.union(self.stop_ids, self.spelling.marker_ids(stops))
        return replace(sampling, stop=stops, stop_token_ids=stop_ids)

    async def _compile_constraint(self, request: GenerationRequest, is_reasoning: bool) -> Constraint | None:
        allowed = request.allowed_replies(self.markup)
        if allowed is None:
            return None
        with checking("tools" if allowed.functions else "response_format"):
            return await asyncio.wrap_future(self.encoding_thread.submit(self.compiler.compile, allowed, is_reasoning))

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
