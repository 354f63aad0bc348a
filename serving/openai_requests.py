"""Reads OpenAI's two kinds of request for the server: completions and chat completions.

Each parameter works as OpenAI's reference says, or is refused by name. A request is turned into its prompts as
tokens, the settings for sampling, the replies that it allows, and the format in which those are decoded.
"""

import json
import sys
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from http import HTTPStatus
from typing import Annotated, Any, Literal, NamedTuple, Self, cast

from pydantic import Field, ValidationError

from ..base_config import require
from ..base_conversation import Conversation, Message, Tool, ToolCall, read_tool_call, text_of
from ..base_errors import summarize_error
from ..utils.console import note
from ..utils.models import seams_of
from .grammar import AllowedReplies, JsonShape
from .markup import ReplyMarkup
from .openai_tools import NamedToolChoice, ResponseFormat, StrictModel, ToolDefinition
from .prompts import ModelInputs, PromptEncoder, TooLongError
from .reply_decoder import ReplyFormat
from .requests import read_messages, read_parameters, read_stops, read_text
from .sampling import Sampling

# What a message may hold besides its role and content.
EXTRA_MESSAGE_FIELDS: dict[str, type] = {"name": str, "tool_call_id": str, "reasoning_content": str, "tool_calls": list}
# `parsed` repeats the content. OpenAI's client adds it to the replies of `parse`, which programs then send back.
SKIPPED_MESSAGE_FIELDS = ("role", "content", "parsed")
ERROR_TYPES = {HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error", HTTPStatus.INTERNAL_SERVER_ERROR: "server_error"}


class APIError(Exception):
    """An error for the client, with a `body` in OpenAI's shape. `param` names the parameter that is at fault."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: HTTPStatus = HTTPStatus.BAD_REQUEST,
        code: str | None = None,
    ) -> None:
        # The message may quote the request, and so hold half of a surrogate pair, which cannot be sent as UTF-8.
        message = message.encode(errors="replace").decode()
        error_type = ERROR_TYPES.get(status, "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": error_type, "param": param, "code": code}}


@contextmanager
def checking(param: str) -> Iterator[None]:
    """Report any complaint about a value, raised within, as the fault of this parameter."""
    try:
        yield
    except (ValueError, RecursionError) as error:  # JSON that is nested too deeply raises the second
        is_too_long = isinstance(error, TooLongError) and param in ("prompt", "messages", "tools")
        code = "context_length_exceeded" if is_too_long else None
        raise APIError(f"{param}: {summarize_error(error)}", param, code=code) from None


class EncodedPrompt(NamedTuple):
    """A prompt as the model takes it."""

    ids: list[int]
    media: ModelInputs

    @classmethod
    def from_inputs(cls, inputs: ModelInputs) -> "EncodedPrompt":
        """Take the tokens out of a batch of one row. All but those and the mask is media."""
        media = {name: tensor for name, tensor in inputs.items() if name not in ("input_ids", "attention_mask")}
        return cls(inputs["input_ids"][0].tolist(), media)


class StreamOptions(StrictModel):
    """A request's `stream_options`."""

    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class GenerationRequest(StrictModel):
    """What both kinds of request share. A setting that is left out is taken from the model's generation config."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Any = []  # `read_stops` checks it
    n: int = Field(1, ge=1, le=128)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""  # it names the caller, and changes no reply
    stop_token_ids: list[int] = []  # an addition of vLLM's
    # An addition of Transformers' own server. Here it holds the parameters of the endpoint's handler, as JSON.
    generation_config: str = "{}"

    @classmethod
    def from_body(cls, body: bytes) -> Self:
        """Parse and check the body of a request. A null counts as left out."""
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise APIError(f"The body is not JSON: {summarize_error(error)}") from None
        if not isinstance(fields, dict):
            raise APIError("The body should be a JSON object.")
        try:
            return cls.model_validate(_without_nulls(fields))
        except ValidationError as error:
            first = error.errors()[0]
            path = [f"{key!s:.64}" for key in first["loc"]] or ["body"]
            problem = "This server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
            raise APIError(f"{'.'.join(path)}: {problem}.", path[0]) from None

    def sampling(self, encoder: PromptEncoder, default_max_tokens: int | None) -> Sampling:
        """The settings for the request's replies. Those in `generation_config` win over OpenAI's.

        The caller holds `max_new_tokens` to what the context has room for.
        """
        with checking("stop"):
            stops = read_stops(self.stop)
        with checking("generation_config"):
            seam_names = [seam.name for seam in seams_of(encoder.config)]
            overrides = read_parameters(json.loads(self.generation_config), seam_names)
            require("return_full_text" not in overrides, "Use `echo` in place of return_full_text.")
        logit_bias = {int(token_id): bias for token_id, bias in self.logit_bias.items()}
        with checking("logit_bias"):
            _check_token_ids(list(logit_bias), encoder)
        with checking("stop_token_ids"):
            _check_token_ids(self.stop_token_ids, encoder)
        max_tokens = self._max_new_tokens()
        if max_tokens is None:
            max_tokens = default_max_tokens or sys.maxsize

        sampling = Sampling(
            max_new_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            seed=self.seed,
            stop=stops,
            stop_token_ids=frozenset(self.stop_token_ids),
            logit_bias=logit_bias,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
        )
        sampling = replace(sampling, **overrides)
        # OpenAI's API has no `do_sample`. A client that sets either of these expects sampling.
        if sampling.do_sample is None and (sampling.temperature is not None or sampling.top_p is not None):
            sampling = replace(sampling, do_sample=True)
        return sampling

    def _max_new_tokens(self) -> int | None:
        return self.max_tokens

    def allowed_replies(self, markup: ReplyMarkup) -> AllowedReplies | None:
        """What the replies are to be held to. None if they are free."""
        return None

    @abstractmethod
    def reply_format(self, encoder: PromptEncoder, markup: ReplyMarkup, stops: list[str]) -> ReplyFormat:
        """How to decode the replies, which end at the request's `stops`."""

    @abstractmethod
    def raw_prompts(self) -> list[Any]:
        """The prompts as they were sent, unchecked. Each gets `n` replies."""

    @abstractmethod
    def encode_prompts(self, encoder: PromptEncoder, markup: ReplyMarkup) -> list[EncodedPrompt]:
        """Check and encode the prompts. With media, this can take long."""


class CompletionRequest(GenerationRequest):
    """A request to `/v1/completions`."""

    prompt: Any  # a text, a list of token ids, or a list of either
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: int | None = None
    suffix: Literal[""] = ""

    def sampling(self, encoder: PromptEncoder, default_max_tokens: int | None) -> Sampling:
        with checking("best_of"):
            require(self.best_of in (None, self.n), "It must equal n, since no reply is discarded.")
        prompt_logprobs = self.echo and self.logprobs is not None
        sampling = super().sampling(encoder, default_max_tokens)
        return replace(sampling, top_logprobs=self.logprobs, prompt_logprobs=prompt_logprobs)

    def reply_format(self, encoder: PromptEncoder, markup: ReplyMarkup, stops: list[str]) -> ReplyFormat:
        return ReplyFormat(stops, continues_prompt=True)

    def raw_prompts(self) -> list[Any]:
        if isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list):
            return self.prompt
        return [self.prompt]

    def encode_prompts(self, encoder: PromptEncoder, markup: ReplyMarkup) -> list[EncodedPrompt]:
        with checking("prompt"):
            return [_encode_completion_prompt(prompt, encoder) for prompt in self.raw_prompts()]


def _encode_completion_prompt(prompt: object, encoder: PromptEncoder) -> EncodedPrompt:
    if not isinstance(prompt, list):
        return EncodedPrompt.from_inputs(encoder.encode(read_text(prompt, "The prompt")))
    require(len(prompt) > 0, "The prompt is empty.")
    encoder.require_room(len(prompt))
    _check_token_ids(prompt, encoder)
    return EncodedPrompt(prompt, media={})


def _check_token_ids(ids: list[Any], encoder: PromptEncoder) -> None:
    vocab_size = encoder.vocab_size
    are_known = all(type(token_id) is int and 0 <= token_id < vocab_size for token_id in ids)
    require(are_known, f"The model's tokens are 0 to {vocab_size - 1}.")


class TemplateOptions(StrictModel):
    """A request's `chat_template_kwargs`. They are listed, since some arguments would replace the template itself."""

    enable_thinking: bool | None = None


class ChatRequest(GenerationRequest):
    """A request to `/v1/chat/completions`."""

    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[ToolDefinition] = []
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    modalities: list[Literal["text"]] = []
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    # These label a request, and change no reply.
    metadata: dict[str, str] = {}
    safety_identifier: str = ""
    prompt_cache_key: str = ""

    def sampling(self, encoder: PromptEncoder, default_max_tokens: int | None) -> Sampling:
        with checking("top_logprobs"):
            require(self.logprobs or not self.top_logprobs, "It needs `logprobs` to be true.")
        sampling = super().sampling(encoder, default_max_tokens)
        return replace(sampling, top_logprobs=self.top_logprobs if self.logprobs else None)

    def _max_new_tokens(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def allowed_replies(self, markup: ReplyMarkup) -> AllowedReplies | None:
        answer = self._answer_shape()
        must_call = self.tool_choice not in ("auto", "none")
        functions = [tool.function for tool in self.tools] if self._offered_tools(markup) else []
        if isinstance(self.tool_choice, NamedToolChoice):
            functions = [function for function in functions if function.name == self.tool_choice.function.name]
        if must_call:
            with checking("tool_choice"):
                require(markup.calls is not None, "The model's chat template does not show how it writes a call.")
                require(len(functions) > 0, "It asks for a function that `tools` does not have.")
        if answer is None and not must_call and not any(function.strict for function in functions):
            return None
        shapes = {function.name: function.shape() for function in functions}
        # A call that is forced by name is made exactly once.
        may_call_several = self.parallel_tool_calls and not isinstance(self.tool_choice, NamedToolChoice)
        return AllowedReplies(answer, shapes, must_call, may_call_several)

    def reply_format(self, encoder: PromptEncoder, markup: ReplyMarkup, stops: list[str]) -> ReplyFormat:
        tools = self._offered_tools(markup)
        return ReplyFormat(
            stops=[*stops, *encoder.turn_stops],
            strip_leading_spaces=not encoder.has_chat_template,
            template=markup.template,
            calls=markup.calls if tools else None,
            tools=tools,
            ends_at_first_call=not self.parallel_tool_calls,
            is_json=self._answer_shape() is not None,
        )

    def raw_prompts(self) -> list[Any]:
        return [self.messages]

    def encode_prompts(self, encoder: PromptEncoder, markup: ReplyMarkup) -> list[EncodedPrompt]:
        tools = self._offered_tools(markup)
        with checking("tools"):
            _check_as_text(tools, "The list of tools")
        options = self.chat_template_kwargs.model_dump(exclude_none=True)
        if self.reasoning_effort is not None:
            with checking("reasoning_effort"):
                _require_in_template("reasoning_effort", encoder)
            options["reasoning_effort"] = self.reasoning_effort

        with checking("messages"):
            messages = []
            for message, raw_message in zip(read_messages(self.messages), self.messages, strict=True):
                messages.append(_with_extra_fields(message, raw_message, encoder, markup))
            inputs = encoder.encode_conversation(Conversation(messages, tools, options))
        return [EncodedPrompt.from_inputs(inputs)]

    def _answer_shape(self) -> JsonShape | None:
        with checking("response_format"):
            return self.response_format.shape() if self.response_format else None

    def _offered_tools(self, markup: ReplyMarkup) -> list[Tool] | None:
        """The tools that the model is told about. Chat front ends send theirs to every model, so that is no error."""
        if self.tool_choice == "none" or not self.tools:
            return None
        if not markup.finds_calls:
            _note_once("A request offers tools. The model's chat template has none, so it answers without them.")
            return None
        return [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in self.tools]


_note_once = cache(note)


def _with_extra_fields(
    message: Message, raw_message: dict[str, Any], encoder: PromptEncoder, markup: ReplyMarkup
) -> Message:
    """Check what a message holds besides its role and content, and add that to the checked `message`."""
    # Clients send earlier replies back with all of their fields, so empty ones are skipped.
    fields = {name: value for name, value in raw_message.items() if value and name not in SKIPPED_MESSAGE_FIELDS}
    _check_as_text(fields, "A message")
    for name, value in fields.items():
        require(name in EXTRA_MESSAGE_FIELDS, f"A message's {name!r:.40} is not supported.")
        require(isinstance(value, EXTRA_MESSAGE_FIELDS[name]), f"A message's `{name}` has the wrong type.")
    # A tool's result may name its function. Nothing is lost if the template leaves that out.
    if "name" in fields and message["role"] != "tool":
        _require_in_template("name", encoder)

    calls = [_read_call(call) for call in fields.pop("tool_calls", [])]
    if calls and markup.calls is not None and not markup.calls.is_rendered:
        fields["content"] = text_of(message["content"]) + markup.calls.write([call["function"] for call in calls])
    elif calls:
        _require_in_template("tool_calls", encoder)
        fields["tool_calls"] = calls
    return cast(Message, {**message, **fields})


def _read_call(call: Any) -> ToolCall:
    function = call.get("function") if isinstance(call, dict) else None
    is_complete = isinstance(function, dict) and "name" in function and "arguments" in function
    require(is_complete, "A call needs a name and arguments.")
    # A client that joins up a streamed call without arguments is left with an empty string.
    return read_tool_call(call, lambda text: json.loads(text.strip() or "{}"))


def _require_in_template(name: str, encoder: PromptEncoder) -> None:
    """Refuse what the chat template never mentions, since it would be dropped in silence."""
    require(name in str(encoder.tokenizer.chat_template), f"The model's chat template does not read `{name}`.")


def _check_as_text(value: object, subject: str) -> None:
    """Apply the limits on any text to JSON that will become part of the prompt."""
    read_text(json.dumps(value, ensure_ascii=False), subject)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
