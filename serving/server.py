"""The HTTP side of `oblivion serve`: routes, the API key, server-sent events, and errors in OpenAI's shape.

It is an ASGI application, which serve.py runs. The answers come from service.py.
"""

import asyncio
import json
import secrets
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from transformers.cli.serving.utils import CancelOnDisconnect, RequestIdMiddleware

from ..base_errors import summarize_error
from ..utils.console import note
from .openai_replies import JSONObject
from .openai_requests import APIError, ChatRequest, CompletionRequest, GenerationRequest
from .requests import MAX_MEDIA_BYTES
from .service import Service

MAX_BODY_BYTES = 2 * MAX_MEDIA_BYTES  # room for the media as base64, and for the text
STALL_SECONDS = 30  # a client that sends nothing of its body, or reads nothing of its stream, for so long is dropped


def build_app(service: Service, api_key: str | None) -> Starlette:
    """The application. With `api_key`, every route but /health needs that key."""

    async def describe_model(request: Request) -> JSONResponse:
        service.require_model(request.path_params["name"])
        return JSONResponse(service.model_info)

    async def report_health(request: Request) -> JSONResponse:
        status = await service.health()
        return JSONResponse(
            {"status": status}, HTTPStatus.SERVICE_UNAVAILABLE if status == "failing" else HTTPStatus.OK
        )

    async def handle_error(request: Request, error: Exception) -> JSONResponse:
        return _error_response(error)

    model_list = JSONResponse({"object": "list", "data": [service.model_info]})
    routes = [
        Route("/v1/chat/completions", GenerationRoute(service, ChatRequest), methods=["POST"]),
        Route("/v1/completions", GenerationRoute(service, CompletionRequest), methods=["POST"]),
        Route("/v1/models", model_list, methods=["GET", "OPTIONS"]),
        Route("/v1/models/{name:path}", describe_model),
        Route("/health", report_health),
    ]
    middleware = [Middleware(BodyLimitMiddleware), Middleware(CancelOnDisconnect), Middleware(RequestIdMiddleware)]
    if api_key:
        middleware.insert(0, Middleware(AuthMiddleware, api_key))
    return Starlette(
        routes=routes, middleware=middleware, exception_handlers={APIError: handle_error, HTTPException: handle_error}
    )


class AuthMiddleware:
    """Refuses a request with a wrong key, before any of its body is read."""

    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self.app = app
        self.api_key = api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        authorization = Headers(scope=scope).get("authorization", "")  # "Bearer KEY"
        sent_key = authorization.partition(" ")[2].encode("latin-1")  # Starlette decoded the header's bytes so
        if scope["path"] == "/health" or secrets.compare_digest(sent_key, self.api_key):
            await self.app(scope, receive, send)
        else:
            error = APIError("The API key is wrong or missing.", status=HTTPStatus.UNAUTHORIZED, code="invalid_api_key")
            await _error_response(error)(scope, receive, send)


class BodyLimitMiddleware:
    """Reads a request's whole body before it is handled, and refuses one that is too long or that stalls."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            unread = [await _receive_body(scope, receive)]
        except APIError as error:
            response = _error_response(error)
            response.headers["connection"] = "close"  # the rest of the body is never read
            await response(scope, receive, send)
            return

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await self.app(scope, receive_again, send)


async def _receive_body(scope: Scope, receive: Receive) -> Message:
    """One message with all of the body, or the message that the client has left. A chunked body states no length."""
    too_large = APIError(f"A body has at most {MAX_BODY_BYTES:,} bytes.", status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    if float(Headers(scope=scope).get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    while True:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await receive()
        except TimeoutError:
            raise APIError("The rest of the body did not come.", status=HTTPStatus.REQUEST_TIMEOUT) from None
        if message["type"] != "http.request":
            return message
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            raise too_large
        if not message.get("more_body"):
            return {"type": "http.request", "body": bytes(body)}


class GenerationRoute:
    """The route for one kind of request.

    It is an ASGI application, and not a function that returns a response, so that a streamed request holds its places
    in the queue until its last chunk has been sent.
    """

    def __init__(self, service: Service, request_class: type[GenerationRequest]) -> None:
        self.service = service
        self.request_class = request_class

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = EventStream(send)
        try:
            request = self.request_class.from_body(await Request(scope, receive).body())
            self.service.require_model(request.model)
            with self.service.reserving(request):
                if request.stream:
                    await self.service.stream(request, events.send)
                else:
                    response = await self.service.respond(request)
        except Exception as error:
            if events.has_stalled:  # nothing more can be sent. Returning closes the connection
                return
            if events.has_started:  # the status has gone out, so the error can only be another event
                await events.send(_as_api_error(error).body)
                await events.close()
            else:
                await _error_response(error)(scope, receive, send)
            return
        if request.stream:
            await events.close()
        else:
            await JSONResponse(response)(scope, receive, send)


class EventStream:
    """Server-sent events. The headers wait for the first event, so that an early error still gets its own status."""

    def __init__(self, send: Send) -> None:
        self.send_to_client = send
        self.has_started = False
        self.has_stalled = False

    async def send(self, event: JSONObject) -> None:
        """Send one event."""
        if not self.has_started:
            self.has_started = True
            headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
            await self.send_to_client({"type": "http.response.start", "status": 200, "headers": headers})
        body = f"data: {json.dumps(event)}\n\n".encode()
        try:
            async with asyncio.timeout(STALL_SECONDS):  # sending waits while the connection's buffers are full
                await self.send_to_client({"type": "http.response.body", "body": body, "more_body": True})
        except TimeoutError:
            self.has_stalled = True
            raise

    async def close(self) -> None:
        """End the stream as OpenAI does."""
        await self.send_to_client({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def _error_response(error: BaseException) -> JSONResponse:
    api_error = _as_api_error(error)
    headers = {"retry-after": "1"} if api_error.status == HTTPStatus.TOO_MANY_REQUESTS else None
    return JSONResponse(api_error.body, api_error.status.value, headers)


def _as_api_error(error: BaseException) -> APIError:
    """A `ValueError` is the client's fault. Any other error is the server's, and is logged."""
    if isinstance(error, BaseExceptionGroup):  # from the tasks of a request's replies
        return _as_api_error(error.exceptions[0])
    if isinstance(error, APIError):
        return error
    if isinstance(error, HTTPException):
        return APIError(error.detail, status=HTTPStatus(error.status_code))
    if isinstance(error, ValueError):
        return APIError(summarize_error(error))
    message = f"A request failed: {type(error).__name__}: {summarize_error(error)}"
    note(message)
    return APIError(message, status=HTTPStatus.INTERNAL_SERVER_ERROR)
