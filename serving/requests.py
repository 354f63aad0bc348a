"""Checks and answers requests from strangers. Media comes as data only: never as a path on the server, or a URL."""

import base64
import math
import threading
from typing import Any

import torch

from ..base_chat import Messages
from ..base_errors import InputError
from .generator import TextGenerator

MAX_MESSAGES = 256
MAX_CHARACTERS = 400_000
MAX_MEDIA = 16
MAX_MEDIA_BYTES = 50_000_000  # in all
MAX_PROMPT_TOKENS = 32_768
MAX_NEW_TOKENS = 4096
MAX_STOPS, MAX_STOP_CHARACTERS = 4, 64
KINDS = {"input_audio": "audio"} | {kind + end: kind for kind in ("image", "video", "audio") for end in ("", "_url")}
RANGES = {
    "max_new_tokens": (int, 1, MAX_NEW_TOKENS),
    "temperature": (float, 0, 100),
    "top_p": (float, 1e-6, 1),
    "top_k": (int, 0, 10**6),
    "repetition_penalty": (float, 0.01, 100),
    "seed": (int, 0, 2**63 - 1),
}
SWITCHES = ("do_sample", "return_full_text")


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise InputError(problem)


def _text(value: Any, what: str) -> str:
    _require(isinstance(value, str), f"{what} should be a string.")
    _require(len(value) <= MAX_CHARACTERS, f"{what} is past the limit of {MAX_CHARACTERS:,} characters.")
    _require(value.encode(errors="replace").decode() == value, f"{what} holds half of a surrogate pair.")
    return value


def _data(part: dict[str, Any], kind: str) -> bytes:
    given: Any = next((part[key] for key in (part["type"], "url", "base64", "data", "path") if key in part), None)
    given = given.get("url", given.get("data")) if isinstance(given, dict) else given
    problem = f"Send the {kind} as base64 or as a data: URI. Paths and URLs are never opened."
    _require(isinstance(given, str | bytes) and given and "path" not in part, problem)
    _require(len(given) <= 1.4 * MAX_MEDIA_BYTES, f"Media is limited to {MAX_MEDIA_BYTES:,} bytes.")
    if not isinstance(given, str):
        return given
    try:
        return base64.b64decode(
            "".join((given.partition(",")[2] if given.startswith("data:") else given).split()), validate=True
        )
    except ValueError:
        raise InputError(problem) from None


def _part(part: Any) -> dict[str, Any]:
    name = str(part.get("type")) if isinstance(part, dict) else ""
    if name in ("text", "input_text", "output_text"):
        return {"type": "text", "text": _text(part.get("text"), "A part's text")}
    _require(name in KINDS, f"Each part of a message needs one of the types text, {', '.join(KINDS)}.")
    return {"type": KINDS[name], KINDS[name]: _data(part, KINDS[name])}


def read_prompt(given: Any) -> str | Messages:
    """A text, or a conversation rebuilt from nothing but its roles, words and decoded media."""
    if not isinstance(given, list):
        _require(isinstance(given, str), "The prompt should be a text, or a list of messages.")
        return _text(given, "The prompt")
    _require(len(given) <= MAX_MESSAGES, f"A conversation is limited to {MAX_MESSAGES} messages.")
    messages, seen = [], []
    for message in given:
        _require(isinstance(message, dict), 'Each message should be an object with "role" and "content".')
        role, content = message.get("role"), message.get("content") or ""
        _require(role in ("system", "developer", "user", "assistant", "tool"), f"The role {role!r:.40} is unknown.")
        parts = [_part(x) for x in (content if isinstance(content, list) else [{"type": "text", "text": content}])]
        seen += parts
        words = "".join(part.get("text", "") for part in parts)
        messages.append({"role": role, "content": words if all("text" in part for part in parts) else parts})
    media = [part[part["type"]] for part in seen if "text" not in part]
    _text("".join(part.get("text", "") for part in seen), "The conversation")
    _require(len(media) <= MAX_MEDIA, f"A conversation is limited to {MAX_MEDIA} items of media.")
    _require(sum(map(len, media)) <= MAX_MEDIA_BYTES, f"Media is limited to {MAX_MEDIA_BYTES:,} bytes.")
    return messages


def _is_number(value: Any, kind: type = float) -> bool:
    return type(value) is int or (kind is float and type(value) is float and math.isfinite(value))


def read_parameters(given: Any, seams: list[str]) -> dict[str, Any]:
    """The parameters of a request, each known and within its range."""
    _require(isinstance(given, dict), '"parameters" should be an object.')
    options = {name: value for name, value in given.items() if value is not None}
    for name, value in options.items():
        if name in RANGES:
            kind, low, high = RANGES[name]
            whole = "whole " * (kind is int)
            _require(
                _is_number(value, kind) and low <= value <= high,
                f"{name} must be a {whole}number from {low} to {high}.",
            )
            options[name] = kind(value)
        elif name == "stop":
            stops = options[name] = value if isinstance(value, list) else [value]
            short = all(0 < len(_text(stop, "stop")) <= MAX_STOP_CHARACTERS for stop in stops)
            _require(
                short and len(stops) <= MAX_STOPS,
                f"stop takes {MAX_STOPS} strings of up to {MAX_STOP_CHARACTERS} characters.",
            )
        elif name == "gates" and seams:
            gates = value if isinstance(value, dict) else dict.fromkeys(seams, value)
            valid = all(seam in seams and _is_number(gate) and abs(gate) <= 10 for seam, gate in gates.items())
            _require(valid, f"gates should be a number from -10 to 10, or have such numbers for some of {seams}.")
        else:
            known = [*RANGES, *SWITCHES, "stop", *["gates"] * bool(seams)]
            _require(name in SWITCHES, f"The parameter {name!r:.40} is unknown. These are known: {', '.join(known)}.")
            _require(isinstance(value, bool), f"{name} must be true or false.")
    return options


class Responder(TextGenerator):
    """Answers `{"inputs": text or messages, "parameters": {...}}`, one request at a time."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.prompter.limit = min(self.prompter.limit, MAX_PROMPT_TOKENS)
        self.lock = threading.Lock()  # a seed holds only if no other request draws meanwhile

    def __call__(self, request: Any) -> list[dict[str, str]]:
        _require(isinstance(request, dict) and "inputs" in request, 'A request is an object with "inputs".')
        prompt = read_prompt(request["inputs"])
        options = read_parameters(request.get("parameters") or {}, list(getattr(self.model, "seams", [])))
        seed, echo, sampling = (options.pop(name, None) for name in ("seed", "return_full_text", "do_sample"))
        options["temperature"] = 0.0 if sampling is False else options.get("temperature", 1.0 if sampling else 0.0)
        with self.lock:
            if seed is not None:
                torch.manual_seed(seed)
            text = self.reply(prompt, **options).text
        return [{"generated_text": prompt + text if echo and isinstance(prompt, str) else text}]
