"""The server's routes: from a request to its jobs, and from their tokens to the answer."""

import asyncio
import copy
import dataclasses
import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request as HTTPRequest
from starlette.responses import JSONResponse
from starlette.routing import Route
from transformers.cli.serving.utils import CancelOnDisconnect, RequestIdMiddleware

from ..base_errors import brief
from ..fusing.vocabulary import Vocabulary
from ..utils.console import note
from .engine import Engine
from .generator import Prompter
from .job import Job
from .openai_replies import ChatChoice, CompletionChoice, Spelling
from .openai_requests import ChatRequest, CompletionRequest, Refusal, Request
from .requests import MAX_MEDIA_BYTES, MAX_PROMPT_TOKENS
from .transcript import News, Transcript

MAX_BODY = 2 * MAX_MEDIA_BYTES


def _refusal(error: BaseException) -> Refusal:
    if isinstance(error, BaseExceptionGroup):
        return _refusal(error.exceptions[0])
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(error.detail, status=error.status_code)
    if isinstance(error, ValueError):
        return Refusal(brief(error))
    note(message := f"A request failed: {type(error).__name__}: {brief(error)}")
    return Refusal(message, status=500)


def _refused(request: Any, error: BaseException) -> JSONResponse:
    refusal = _refusal(error)
    return JSONResponse(refusal.body, refusal.status, {"retry-after": "1"} if refusal.status == 429 else None)


class _Door:
    """Refuses a wrong key, and a body by its stated length, before any of the body is read."""

    def __init__(self, app: Any, api_key: str | None) -> None:
        self.app, self.key = app, api_key

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        headers, answer = Headers(scope=scope), self.app
        given = headers.get("authorization", "").partition(" ")[2].encode("latin-1")
        if self.key and scope["path"] != "/health" and not secrets.compare_digest(given, self.key.encode()):
            answer = _refused(None, Refusal("The API key is wrong or missing.", None, 401, "invalid_api_key"))
        elif scope.get("method") == "POST" and float(headers.get("content-length", "inf")) > MAX_BODY:
            answer = _refused(None, Refusal(f"A request needs a Content-Length of at most {MAX_BODY:,}.", None, 413))
        await answer(scope, receive, send)


class Service:
    """One model, with `places` for replies in progress or waiting."""

    def __init__(self, name: str, engine: Engine, prompter: Prompter, places: int) -> None:
        self.name, self.engine, self.prompter, self.places, self.taken = name, engine, prompter, places, 0
        prompter.limit = min(prompter.limit, MAX_PROMPT_TOKENS)
        self.card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "oblivion"}
        # Prompts are read in a thread of their own, and a tokenizer is not for two threads.
        self.reader, self.tokenizer = ThreadPoolExecutor(1), copy.deepcopy(prompter.tokenizer)
        self.spelling = Spelling(Vocabulary(self.tokenizer, prompter.config.get_text_config().vocab_size))

    def require_served(self, name: str | None) -> None:
        """The model answers to its name, and to the last part of that."""
        if name not in (None, self.name, f"{self.name}@main", Path(self.name).name):
            raise Refusal(f"The model here is {self.name!r}, not {name!r:.100}.", "model", 404, "model_not_found")

    @contextmanager
    def holding(self, request: Request) -> Iterator[None]:
        """A place for each of the request's replies."""
        if (wanted := request.n * len(request.given_prompts())) > self.places:
            raise Refusal(f"This asks for {wanted:,} replies, and the server has {self.places:,} places.", "n")
        if self.taken + wanted > self.places:
            raise Refusal("The server's queue is full. Try again later.", None, 429, "rate_limit_exceeded")
        self.taken += wanted
        try:
            yield
        finally:
            self.taken -= wanted

    async def choices(self, request: Request) -> list[tuple[Any, Transcript]]:
        """`n` for each prompt."""
        sampling, reading = request.sampling(self.prompter), request.reading(self.prompter)
        gates = {name: x for name, x in request.more(self.prompter).items() if name == "gates"}
        prompts = await asyncio.wrap_future(self.reader.submit(request.prompts, self.prompter))
        choices: list[tuple[Any, Transcript]] = []
        for given, (ids, media) in zip(request.given_prompts(), prompts, strict=True):
            room = min(sampling.max_new_tokens, self.prompter.limit - len(ids))
            continues, echo = isinstance(request, CompletionRequest), None
            if isinstance(request, CompletionRequest) and request.echo:
                echo = given if isinstance(given, str) else self.tokenizer.decode(ids, skip_special_tokens=True)
            for number in range(request.n):
                seed = None if sampling.seed is None else sampling.seed + number * 2**20
                job = Job(ids, media | gates, dataclasses.replace(sampling, max_new_tokens=room, seed=seed))
                if continues:
                    choice: Any = CompletionChoice(len(choices), job, self.spelling, echo)
                else:
                    choice = ChatChoice(len(choices), job, self.spelling, request.stream)
                choices.append((choice, Transcript(self.tokenizer, ids, ids[-8:] if continues else [], reading)))
        return choices

    async def news(self, job: Job, transcript: Transcript, streams: bool) -> AsyncIterator[News]:
        """A stream gets whatever has come each time it is ready for more. Otherwise all comes at the end."""
        while not transcript.finish:
            if isinstance(event := await job.events.get(), Exception):
                raise event
            transcript.add(event)
            if transcript.finish or (streams and job.events.empty() and transcript.news != News()):
                yield transcript.take()


class _Completions:
    """A route. It is an application of its own, so that its places are held until the last byte is sent."""

    def __init__(self, service: Service, kind: type[Request]) -> None:
        self.service, self.kind = service, kind

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        stream = _Stream(send)
        try:
            request = self.kind.read(await HTTPRequest(scope, receive).body())
            self.service.require_served(request.model)
            with self.service.holding(request):
                whole = await self._answer(request, stream.send if request.stream else None)
        except Exception as error:
            if not stream.has_begun:
                return await _refused(None, error)(scope, receive, send)
            return await stream.end(_refusal(error).body)
        await (stream.end() if request.stream else JSONResponse(whole)(scope, receive, send))

    async def _answer(self, request: Request, stream: Callable[[dict], Awaitable[None]] | None) -> dict[str, Any]:
        choices, told = await self.service.choices(request), {}
        kind = choices[0][0]
        head = {"id": f"{kind.PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": self.service.name}
        head["object"] = kind.PIECE if stream else kind.WHOLE

        async def follow(choice: Any, transcript: Transcript) -> None:
            with self.service.engine.running(choice.job):
                async for news in self.service.news(choice.job, transcript, request.stream):
                    told[choice.index] = choice.tell(news)
                    if stream:
                        await stream(head | {"choices": [told[choice.index]]})

        async with asyncio.TaskGroup() as tasks:
            for pair in choices:
                tasks.create_task(follow(*pair))
        read = sum(choice.job.prompt_length for choice, _ in choices) // request.n
        made = sum(transcript.length for _, transcript in choices)
        usage = {"usage": {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}}
        if stream and request.stream_options.include_usage:
            await stream(head | {"choices": []} | usage)
        return head | {"choices": [told[index] for index in sorted(told)]} | usage


class _Stream:
    """Server-sent events. The headers wait for the first, so that an early error still gets its status."""

    def __init__(self, send: Any) -> None:
        self.to_client, self.has_begun = send, False

    async def send(self, event: dict[str, Any]) -> None:
        if not self.has_begun:
            self.has_begun, headers = True, [(b"content-type", b"text/event-stream; charset=utf-8")]
            await self.to_client({"type": "http.response.start", "status": 200, "headers": headers})
        body = f"data: {json.dumps(event)}\n\n".encode()
        await self.to_client({"type": "http.response.body", "body": body, "more_body": True})

    async def end(self, error: dict[str, Any] | None = None) -> None:
        if error:
            await self.send(error)
        await self.to_client({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def build(service: Service, api_key: str | None) -> Starlette:
    """The ASGI application."""

    async def model(request: HTTPRequest) -> JSONResponse:
        service.require_served(request.path_params["name"])
        return JSONResponse(service.card)

    routes = [
        Route("/v1/chat/completions", _Completions(service, ChatRequest), methods=["POST"]),
        Route("/v1/completions", _Completions(service, CompletionRequest), methods=["POST"]),
        Route("/v1/models", JSONResponse({"object": "list", "data": [service.card]}), methods=["GET", "OPTIONS"]),
        Route("/v1/models/{name:path}", model),
        Route("/health", JSONResponse({"status": "ok"}), methods=["GET"]),
    ]
    layers = [Middleware(_Door, api_key), Middleware(CancelOnDisconnect), Middleware(RequestIdMiddleware)]
    return Starlette(
        routes=routes, middleware=layers, exception_handlers=dict.fromkeys((Refusal, HTTPException), _refused)
    )
