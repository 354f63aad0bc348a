"""OpenAI's two kinds of request. Each parameter works as their reference says, or is refused by name."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..base_chat import Messages
from ..base_config import require
from ..base_errors import brief
from ..utils.models import seams_of
from .generator import Prompter
from .job import Sampling
from .requests import MAX_NEW_TOKENS, read_parameters, read_prompt
from .transcript import Reading, response_template

USUAL_TOKENS = 1024
Prompt = tuple[list[int], dict[str, Any]]  # the tokens, and what else the model takes with them


class Refusal(Exception):
    """An answer in the shape of OpenAI's errors."""

    KINDS = {429: "rate_limit_error", 500: "server_error"}

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        kind, message = self.KINDS.get(status, "invalid_request_error"), message.encode(errors="replace").decode()
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


@contextmanager
def about(param: str) -> Iterator[None]:
    """Blame this parameter for any complaint about a value."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{param}: {brief(error)}", param) from None


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Request(_Strict):
    """What both kinds share. A setting that is left out is the model's own."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=0, le=MAX_NEW_TOKENS)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Any = []
    n: int = Field(1, ge=1, le=128)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str = ""  # it names the caller, and changes no reply
    generation_config: str = "{}"  # Transformers' addition: the endpoint handler's parameters, as JSON

    @classmethod
    def read(cls, body: bytes) -> Self:
        """A null counts as left out."""
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"The body is not JSON: {brief(error)}") from None
        if not isinstance(fields, dict):
            raise Refusal("The body should be a JSON object.")
        try:
            return cls.model_validate({name: x for name, x in fields.items() if x is not None})
        except ValidationError as error:
            first = error.errors()[0]
            path = [f"{x!s:.64}" for x in first["loc"]] or ["body"]
            problem = "This server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
            raise Refusal(f"{'.'.join(path)}: {problem}.", path[0]) from None

    def more(self, prompter: Prompter) -> dict[str, Any]:
        """What `generation_config` holds, and the stop strings."""
        with about("stop"):
            stops = read_parameters({"stop": self.stop}, [])
        with about("generation_config"):
            more = read_parameters(json.loads(self.generation_config), [x.name for x in seams_of(prompter.config)])
            require("return_full_text" not in more, "Use `echo` in place of return_full_text.")
        return stops | more

    def sampling(self, prompter: Prompter) -> Sampling:
        """How to draw the first of the replies."""
        given = {name: x for name in ("temperature", "top_p", "seed") if (x := getattr(self, name)) is not None}
        given |= {name: x for name, x in self.more(prompter).items() if name not in ("stop", "gates")}
        if "temperature" in given or "top_p" in given:
            given.setdefault("do_sample", True)
        bias, known = {int(id): x for id, x in self.logit_bias.items()}, prompter.config.get_text_config().vocab_size
        with about("logit_bias"):
            require(max(bias, default=0) < known, f"The model's tokens are 0 to {known - 1}.")
        most = given.pop("max_new_tokens", USUAL_TOKENS if self.max_tokens is None else self.max_tokens)
        return Sampling(most, given, given.pop("seed", None), bias, self.presence_penalty, self.frequency_penalty)

    def reading(self, prompter: Prompter) -> Reading:
        """How to read the replies."""
        return Reading(self.more(prompter)["stop"])

    def given_prompts(self) -> list[Any]:
        """The prompts, unread."""
        raise NotImplementedError

    def prompts(self, prompter: Prompter) -> list[Prompt]:
        """The prompts, as the model takes them."""
        raise NotImplementedError


def _split(inputs: dict[str, Any]) -> Prompt:
    media = {name: x for name, x in inputs.items() if name not in ("input_ids", "attention_mask")}
    return inputs["input_ids"][0].tolist(), media


class CompletionRequest(Request):
    """`/v1/completions`."""

    prompt: Any
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: int | None = None
    suffix: Literal[""] = ""

    def sampling(self, prompter: Prompter) -> Sampling:
        with about("best_of"):
            require(self.best_of in (None, self.n), "It must equal n, since no reply is discarded.")
        sampling = super().sampling(prompter)
        sampling.likeliest, sampling.rates_prompt = self.logprobs, self.echo and self.logprobs is not None
        return sampling

    def given_prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        return self.prompt if several else [self.prompt]

    def prompts(self, prompter: Prompter) -> list[Prompt]:
        with about("prompt"):
            return [
                _tokens(x, prompter) if isinstance(x, list) else _split(prompter(read_prompt(x)))
                for x in self.given_prompts()
            ]


def _tokens(ids: list[Any], prompter: Prompter) -> Prompt:
    known = prompter.config.get_text_config().vocab_size
    require(0 < len(ids) < prompter.limit, f"A prompt has from 1 to {prompter.limit - 1:,} tokens.")
    require(all(type(id) is int and 0 <= id < known for id in ids), f"The model's tokens are 0 to {known - 1}.")
    return ids, {}


class _Function(_Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Literal[False] | None = None  # nothing holds the arguments to their schema


class _Tool(_Strict):
    type: Literal["function"]
    function: _Function


class _PlainText(_Strict):
    type: Literal["text"]


class _Switches(_Strict):
    enable_thinking: bool | None = None


class ChatRequest(Request):
    """`/v1/chat/completions`."""

    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = Field(None, ge=1, le=MAX_NEW_TOKENS)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    response_format: _PlainText | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: _Switches = _Switches()
    modalities: list[Literal["text"]] = []
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    # These label a request, and change no reply.
    metadata: dict[str, str] = {}
    safety_identifier: str = ""
    prompt_cache_key: str = ""

    def _tools(self) -> list[dict[str, Any]] | None:
        return [x.model_dump(exclude_none=True) for x in self.tools if self.tool_choice != "none"] or None

    def sampling(self, prompter: Prompter) -> Sampling:
        with about("top_logprobs"):
            require(self.logprobs or not self.top_logprobs, "It needs `logprobs` to be true.")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        sampling = super().sampling(prompter)
        sampling.likeliest = self.top_logprobs if self.logprobs else None
        return sampling

    def reading(self, prompter: Prompter) -> Reading:
        template, turn_end = response_template(prompter.tokenizer, prompter.config), prompter.turn_end
        with about("tools"):
            parses = template and "tool_calls" in template["fields"]
            require(
                parses or not self._tools(), "The tokenizer has no `response_template` that finds calls in a reply."
            )
        stops = [*self.more(prompter)["stop"], *turn_end]
        return Reading(stops, bool(turn_end), template, self._tools(), not self.parallel_tool_calls)

    def given_prompts(self) -> list[Any]:
        return [self.messages]

    def prompts(self, prompter: Prompter) -> list[Prompt]:
        options = {"tools": self._tools(), "reasoning_effort": self.reasoning_effort}
        options = {name: x for name, x in options.items() if x is not None}
        for name, value in options.items():
            with about(name):
                _require_read(name, prompter)
                read_prompt(json.dumps(value, ensure_ascii=False))  # the limits on any text
        with about("messages"):
            checked: Messages = read_prompt(self.messages)  # type: ignore[assignment]
            messages = [x | _rest(given, prompter) for x, given in zip(checked, self.messages, strict=True)]
            return [_split(prompter(messages, **options, **self.chat_template_kwargs.model_dump(exclude_none=True)))]


def _require_read(name: str, prompter: Prompter) -> None:
    require(name in str(prompter.tokenizer.chat_template), f"The model's chat template does not read `{name}`.")


def _rest(message: dict[str, Any], prompter: Prompter) -> dict[str, Any]:
    """What a message holds besides its role and content. Clients send back empty fields of earlier replies."""
    rest = {name: x for name, x in message.items() if x and name not in ("role", "content")}
    read_prompt(json.dumps(rest, ensure_ascii=False))
    for name, value in rest.items():
        known = name in ("name", "tool_call_id", "reasoning_content", "tool_calls")
        require(known, f"A message's {name!r:.40} is not supported.")
        require(isinstance(value, list if name == "tool_calls" else str), f"A message's `{name}` has the wrong type.")
        if name == "tool_calls" or (name == "name" and message["role"] != "tool"):
            _require_read(name, prompter)
    return rest | ({"tool_calls": list(map(_call, rest["tool_calls"]))} if "tool_calls" in rest else {})


def _call(call: Any) -> dict[str, Any]:
    """Chat templates take the arguments as an object, and clients send them as JSON."""
    function: Any = call.get("function") if isinstance(call, dict) else None
    require(
        isinstance(function, dict) and {"name", "arguments"} <= function.keys(), "A call needs a name and arguments."
    )
    arguments = function["arguments"]
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return call | {"function": function | {"arguments": arguments}}
