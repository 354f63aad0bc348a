"""Checks what strangers send to the endpoint's handler, the server and the demo page, and answers for the handler.

Media is taken only as data: never as a path on the server, or as a URL.

A model's folder has this file as serving_requests.py. The handler.py in users' folders, which `oblivion upgrade` keeps,
loads `Responder` from it by name, builds that from three positional arguments, and calls it with each request.
"""

import base64
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..base_conversation import REQUEST_PARTS, MediaPart, Messages, Part, read_part, simplify_content
from ..base_errors import InputError
from ..utils.models import seams_of
from .generator import TextGenerator
from .prompts import ChatProcessor, TooLongError
from .sampling import Sampling

MAX_MESSAGES = 256
MAX_CHARACTERS = 400_000
MAX_MEDIA_ITEMS = 16
MAX_MEDIA_BYTES = 50_000_000  # in all
MAX_ENCODED_MEDIA = 1.4 * MAX_MEDIA_BYTES  # base64 takes four characters for three bytes, and may have line breaks
MAX_PROMPT_TOKENS = 32_768
MAX_NEW_TOKENS = 4096  # for the handler and the page. The server's `max_tokens` has no limit but the context
MAX_STOPS = 32
MAX_STOP_CHARACTERS = 256
MAX_GATE = 10

ROLES = ("system", "developer", "user", "assistant", "tool")


class NumberRange(NamedTuple):
    """The values that a numeric parameter may have. Both ends are included."""

    low: float
    high: float
    is_whole: bool = False


NUMBER_PARAMETERS = {
    "max_new_tokens": NumberRange(1, MAX_NEW_TOKENS, is_whole=True),
    "temperature": NumberRange(0, 100),
    "top_p": NumberRange(1e-6, 1),
    "top_k": NumberRange(0, 10**6, is_whole=True),
    "repetition_penalty": NumberRange(0.01, 100),
    "seed": NumberRange(0, 2**63 - 1, is_whole=True),
}
BOOLEAN_PARAMETERS = ("do_sample", "return_full_text")


class Responder(TextGenerator):
    """Answers `{"inputs": text or messages, "parameters": {...}}`, one request at a time."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, get_processor: Callable[[], ChatProcessor]
    ) -> None:
        super().__init__(model, tokenizer, get_processor)
        self.encoder.limit_context(MAX_PROMPT_TOKENS)
        self.seam_names = [seam.name for seam in seams_of(model.config)]
        self.lock = threading.Lock()  # a seed holds only if no other request samples meanwhile

    def __call__(self, request: object) -> list[dict[str, str]]:
        if not isinstance(request, dict) or "inputs" not in request:
            raise InputError('A request is an object with "inputs".')
        prompt = read_prompt(request["inputs"])
        parameters = read_parameters(request.get("parameters") or {}, self.seam_names)
        return_full_text = parameters.pop("return_full_text", False)
        with self.lock:
            text = self.reply(prompt, Sampling(**parameters)).text
        if return_full_text and isinstance(prompt, str):
            text = prompt + text
        return [{"generated_text": text}]


def read_prompt(prompt: object) -> str | Messages:
    """Check a text, or a list of messages."""
    if isinstance(prompt, list):
        return read_messages(prompt)
    if not isinstance(prompt, str):
        raise InputError("The prompt should be a text, or a list of messages.")
    return read_text(prompt, "The prompt")


def read_text(text: object, subject: str) -> str:
    """Check a string. `subject` is what an error calls it."""
    if not isinstance(text, str):
        raise InputError(f"{subject} should be a string.")
    if len(text) > MAX_CHARACTERS:
        raise TooLongError(f"{subject} is past the limit of {MAX_CHARACTERS:,} characters.")
    if text.encode(errors="replace").decode() != text:  # JSON can hold such a string, and a tokenizer cannot take it
        raise InputError(f"{subject} holds half of a surrogate pair.")
    return text


def read_messages(raw_messages: list[Any]) -> Messages:
    """Rebuild a conversation from nothing but its roles, its text and its decoded media."""
    if len(raw_messages) > MAX_MESSAGES:
        raise TooLongError(f"A conversation is limited to {MAX_MESSAGES} messages.")
    messages: Messages = []
    all_parts: list[Part] = []
    for message in raw_messages:
        if not isinstance(message, dict):
            raise InputError('Each message should be an object with "role" and "content".')
        if message.get("role") not in ROLES:
            raise InputError(f"The role {message.get('role')!r:.40} is unknown.")
        content = message.get("content") or ""
        if not isinstance(content, list):
            content = [{"type": "text", "text": content}]
        parts = [_read_request_part(part) for part in content]
        all_parts += parts
        messages.append({"role": message["role"], "content": simplify_content(parts)})
    _check_totals(all_parts)
    return messages


def _read_request_part(raw_part: Any) -> Part:
    kind, value = read_part(raw_part, REQUEST_PARTS)
    if kind == "text":
        return {"type": "text", "text": read_text(value, "A part's text")}
    data = None if "path" in raw_part else _decode_media(value)
    if data is None:
        raise InputError(f"Send the {kind} as base64 or as a data: URI. Paths and URLs are never opened.")
    return cast(MediaPart, {"type": kind, kind: data})


def _decode_media(source: object) -> bytes | None:
    """The bytes of a file that came as bytes, as base64 or as a data: URI. None if `source` is anything else."""
    if isinstance(source, dict):  # OpenAI's `image_url` and `input_audio` are objects
        source = source.get("url", source.get("data"))
    if not isinstance(source, str | bytes) or not source:
        return None
    if len(source) > MAX_ENCODED_MEDIA:
        raise InputError(f"Media is limited to {MAX_MEDIA_BYTES:,} bytes.")
    if isinstance(source, bytes):
        return source
    encoded = source.partition(",")[2] if source.startswith("data:") else source
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        return None


def _check_totals(parts: list[Part]) -> None:
    """Apply the limits that hold for a conversation as a whole."""
    texts = []
    media_sizes = []
    for part in parts:
        if part["type"] == "text":
            texts.append(part["text"])
        else:
            media_sizes.append(len(part[part["type"]]))
    read_text("".join(texts), "The conversation")
    if len(media_sizes) > MAX_MEDIA_ITEMS:
        raise InputError(f"A conversation is limited to {MAX_MEDIA_ITEMS} items of media.")
    if sum(media_sizes) > MAX_MEDIA_BYTES:
        raise InputError(f"Media is limited to {MAX_MEDIA_BYTES:,} bytes.")


def read_parameters(parameters: object, seam_names: list[str]) -> dict[str, Any]:
    """Check a request's parameters, and leave out those that are null.

    All but `return_full_text` are fields of `Sampling`. `gates` is known only to a fusion, whose seams join donor
    models to its host. Each seam has a gate, a number that scales what it does.
    """
    if not isinstance(parameters, dict):
        raise InputError('"parameters" should be an object.')
    known = [*NUMBER_PARAMETERS, *BOOLEAN_PARAMETERS, "stop"]
    if seam_names:
        known.append("gates")

    checked = {}
    for name, value in parameters.items():
        if value is None:
            continue
        if name not in known:
            raise InputError(f"The parameter {name!r:.40} is unknown. These are known: {', '.join(known)}.")
        if name in NUMBER_PARAMETERS:
            value = _read_number(name, value)
        elif name == "stop":
            value = read_stops(value)
        elif name == "gates":
            _check_gates(value, seam_names)
        elif not isinstance(value, bool):
            raise InputError(f"{name} must be true or false.")
        checked[name] = value
    return checked


def read_stops(value: object) -> list[str]:
    """Check one stop string, or a list of them."""
    raw_stops = value if isinstance(value, list) else [value]
    stops = [read_text(stop, "stop") for stop in raw_stops]
    if len(stops) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in stops):
        raise InputError(f"stop takes up to {MAX_STOPS} strings, of 1 to {MAX_STOP_CHARACTERS} characters.")
    return stops


def _read_number(name: str, value: Any) -> float:
    allowed = NUMBER_PARAMETERS[name]
    has_right_type = type(value) is int if allowed.is_whole else _is_finite_number(value)
    if not has_right_type or not allowed.low <= value <= allowed.high:
        kind = "whole number" if allowed.is_whole else "number"
        raise InputError(f"{name} must be a {kind} from {allowed.low} to {allowed.high}.")
    return value if allowed.is_whole else float(value)


def _check_gates(value: object, seam_names: list[str]) -> None:
    gates: dict[str, Any] = value if isinstance(value, dict) else dict.fromkeys(seam_names, value)
    for name, gate in gates.items():
        if name not in seam_names or not _is_finite_number(gate) or abs(gate) > MAX_GATE:
            raise InputError(
                f"gates should be a number from -{MAX_GATE} to {MAX_GATE}, or have such numbers for some of "
                f"{seam_names}."
            )


def _is_finite_number(value: object) -> bool:
    """This compares types, because `isinstance` would take True and False for numbers."""
    return type(value) is int or (type(value) is float and math.isfinite(value))
