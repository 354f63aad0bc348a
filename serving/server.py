"""The parts of `transformers serve` that must change for our models. By itself it looks them up in Transformers."""

import json
from functools import cache, partial
from pathlib import Path
from typing import Any

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import ModelLoader, ModelManager
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import GenerationState, Modality

from ..base_errors import InputError
from ..checkpoints.loading import load_model, media_processor
from ..checkpoints.source import Source
from ..utils.models import seams_of
from .generator import COLDEST, Prompter
from .requests import MAX_MEDIA_BYTES, MAX_NEW_TOKENS, MAX_PROMPT_TOKENS, read_parameters, read_prompt

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/models", "/health")
MAX_BODY = 2 * MAX_MEDIA_BYTES


class _Loader(ModelLoader):
    """Knows one model, and loads it with the installed code. It is sent to the process that runs the model."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.origin = partial(Source, source.name, source.revision, device=source.device, dtype=source.dtype)
        self.gates = {seam.name: seam.gate for seam in seams_of(source.config)}

    def load_config(self, model_id: str) -> tuple[Any, Any]:
        return (source := self.origin()).config, source.generation_config()

    def load_processor(self, model_id: str) -> Any:
        return self.origin().tokenizer()

    def _load_model(self, model_id: str, **progress: Any) -> Any:
        model = load_model(source := self.origin().with_gates(self.gates))
        model.generation_config.eos_token_id = source.generation_config().eos_token_id
        return model


class _Manager(ModelManager):
    def get_engine(self, model: str | None) -> Any:
        return super().get_engine(None if model == Path(self.force_model).name else model)


class _Checked:
    """Holds a request to our limits, and to the room that its prompt leaves."""

    prompter: Prompter

    def prepare(self, body: dict, prompt: Any, **template_options: Any) -> dict:
        inputs = self.prompter(prompt, **template_options)
        body["room"] = self.prompter.limit - inputs["input_ids"].shape[1]
        return inputs

    def _build_generation_kwargs(self, body: dict, defaults: Any) -> dict:
        asked = {name: body.get(name) for name in ("temperature", "top_p", "seed", "stop")}
        asked["max_new_tokens"] = body.get("max_completion_tokens", body.get("max_tokens"))
        seams = [seam.name for seam in seams_of(self.prompter.config)]
        more = read_parameters(json.loads(str(body.pop("generation_config", None) or "{}")), seams)
        asked = read_parameters(asked, seams) | more
        options = super()._build_generation_kwargs(body, defaults) | asked  # type: ignore[misc]
        stops = [*options.pop("stop", []), *self.prompter.turn_end * ("messages" in body)]
        sampling = asked.get("do_sample", bool(asked.get("temperature", options["do_sample"])))
        options |= {"do_sample": bool(sampling and options["temperature"] != 0), "stop_strings": stops or None}
        if options["do_sample"] and options["temperature"]:
            options["temperature"] = max(options["temperature"], COLDEST)
        return options | {"max_new_tokens": min(options["max_new_tokens"], body["room"], MAX_NEW_TOKENS)}


class _Chat(_Checked, ChatCompletionHandler):
    async def handle_request(self, body: dict, request_id: str) -> Any:
        if not isinstance(body.get("messages"), list):
            raise InputError('"messages" should be a list.')
        return await super().handle_request(body, request_id)

    def render_messages(self, engine: Any, messages: list[dict], body: dict) -> dict:
        checked: Any = read_prompt(messages)
        calls = self.get_processor_inputs_from_messages([x | {"content": ""} for x in messages], Modality.LLM)
        switches = {name: x for name, x in self._chat_template_kwargs(body).items() if name == "enable_thinking"}
        tools = {"tools": self._normalize_tools(body["tools"])} if body.get("tools") else {}
        return self.prepare(body, [call | x for call, x in zip(calls, checked, strict=True)], **tools, **switches)


class _Completion(_Checked, CompletionHandler):
    async def handle_request(self, body: dict, request_id: str) -> Any:
        self._validate_request(body)
        if not isinstance(body.get("prompt"), str):
            raise InputError('"prompt" should be a string.')
        engine = self.model_manager.get_engine(body.get("model"))
        inputs = await self.run_in_thread(self.prepare, body, read_prompt(body["prompt"]))
        call = (
            request_id,
            engine,
            inputs,
            self._build_generation_kwargs(body, engine.generation_config),
            body.get("suffix"),
        )
        return (
            self._streaming(*call, body.get("stream_options"))
            if body.get("stream")
            else await self._non_streaming(*call)
        )


def _refusal(message: object, status: int) -> JSONResponse:
    """In the form from which OpenAI's clients read the message."""
    return JSONResponse({"error": {"message": str(message), "type": "invalid_request_error"}}, status)


class _Sized:
    """Refuses a body by its stated length, before any of it is read."""

    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        too_long = scope.get("method") == "POST" and float(Headers(scope=scope).get("content-length", "inf")) > MAX_BODY
        refusal = _refusal(f"A request needs a Content-Length of at most {MAX_BODY:,}.", 413)
        await (refusal if too_long else self.app)(scope, receive, send)


def build(name: str, source: Source) -> Any:
    """The ASGI application, with the model loaded."""
    prompter = Prompter(source.config, source.tokenizer(), cache(lambda: media_processor(source)))
    prompter.limit, state = min(prompter.limit, MAX_PROMPT_TOKENS), GenerationState()
    try:
        manager = _Manager(_Loader(source), state, force_model=name)
    except RuntimeError as error:
        raise InputError(f"{name} does not load: {error}") from None
    chat, completion = _Chat(manager, state), _Completion(manager, state)
    chat.prompter = completion.prompter = prompter
    application = build_server(manager, chat, completion, None, None, None)
    application.router.routes = [route for route in application.routes if route.path in ROUTES]
    application.add_middleware(_Sized)
    application.add_exception_handler(ValueError, lambda request, error: _refusal(error, 400))
    application.add_exception_handler(HTTPException, lambda request, error: _refusal(error.detail, error.status_code))
    return application
