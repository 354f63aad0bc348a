"""The four ways in which chat models spell a tool call's arguments. base_tool_calls.py finds out which a model uses.

Each `read` takes a text and the position after a call's head, which is the markup that opens the call. It returns the
call and the position at which its arguments end, or raises a `ValueError` if they are malformed or cut short.
"""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from .base_conversation import FunctionCall

Schema = Mapping[str, Any]  # a JSON schema

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
# Keywords that describe a value, and put no limit on it.
ANNOTATIONS = {"type", "description", "title", "default", "examples"}


class ReadCall(NamedTuple):
    """A call, and where in the text its arguments end."""

    call: FunctionCall
    end: int


@dataclass(frozen=True)
class JsonCall:
    """`{"name": "add", "arguments": {"a": 1}}`: one object holds the name too."""

    arguments_key: str

    def read(self, text: str, start: int, name: str, parameters: Schema) -> ReadCall:
        """The head of such a call has no `name`."""
        fields, end = _read_json_object(text, start)
        arguments = fields.get(self.arguments_key, fields.get("arguments"))
        if isinstance(arguments, str):  # as OpenAI's API writes them, which some models have learnt
            arguments = json.loads(arguments)
        if not isinstance(fields.get("name"), str) or not isinstance(arguments, dict):
            raise ValueError("The object is not a call.")
        return ReadCall({"name": fields["name"], "arguments": arguments}, end)


@dataclass(frozen=True)
class JsonArguments:
    """`{"a": 1}`, after a head that holds the name."""

    def read(self, text: str, start: int, name: str, parameters: Schema) -> ReadCall:
        """Read the object."""
        arguments, end = _read_json_object(text, start)
        return ReadCall({"name": name, "arguments": arguments}, end)


@dataclass(frozen=True)
class ListedArguments:
    """`a=1, b="x"` or `a:1,b:<|"|>x<|"|>`, up to the bracket that closes the list. Values may be JSON or Python."""

    key_end: str
    quote: str  # around a string. If it is longer than one character, nothing in the string is escaped
    separator: str

    def read(self, text: str, start: int, name: str, parameters: Schema) -> ReadCall:
        """Respell the list as a JSON object, piece by piece."""
        pieces: list[str] = []
        depth = 0
        for match in self._pieces().finditer(text, start):
            piece = match[0]
            if piece in ("(", "[", "{"):
                depth += 1
            elif piece in (")", "]", "}"):
                depth -= 1
            if depth < 0:
                arguments, _ = _read_json_object("{" + "".join(pieces) + "}", 0)
                return ReadCall({"name": name, "arguments": arguments}, match.start())
            pieces.append(self._as_json(match))
        raise ValueError("The list of arguments is not closed.")

    def _pieces(self) -> re.Pattern[str]:
        patterns = [
            r'"(?:\\.|[^"\\])*"',
            r"(?P<python_string>'(?:\\.|[^'\\])*')",
            r"(?P<key>[\w$.-]+)(?=\s*[:=])",
            r"\w+",
            ".",
        ]
        if len(self.quote) > 1:
            quote = re.escape(self.quote)
            patterns.insert(0, f"{quote}(?P<raw_string>.*?){quote}")
        return re.compile("|".join(patterns), re.DOTALL)

    def _as_json(self, match: re.Match[str]) -> str:
        if match.lastgroup == "python_string":
            return json.dumps(_read_python_literal(match[0]))
        if match.lastgroup is not None:
            return json.dumps(match[match.lastgroup])
        respelt = {"=": ":", "(": "[", ")": "]", **PYTHON_CONSTANTS}
        return respelt.get(match[0], match[0])


@dataclass(frozen=True)
class TaggedArguments:
    """`<parameter=a>1</parameter>` for each argument. Strings have no quotes, so only the schema tells 1 from "1"."""

    key_start: str
    key_end: str
    value_end: str

    def read(self, text: str, start: int, name: str, parameters: Schema) -> ReadCall:
        """Read arguments for as long as there are any."""
        pattern = re.compile(
            rf"\s*{re.escape(self.key_start)}(?P<key>[^\n]+?){_with_optional_spaces(self.key_end)}"
            rf"(?P<value>.*?){_with_optional_spaces(self.value_end)}",
            re.DOTALL,
        )
        properties = parameters.get("properties") or {}
        arguments: dict[str, Any] = {}
        end = start
        while True:
            match = pattern.match(text, end)
            if match is None:
                return ReadCall({"name": name, "arguments": arguments}, end)
            arguments[match["key"]] = _read_bare_value(match["value"], properties.get(match["key"]))
            end = match.end()


CallSyntax = JsonCall | JsonArguments | ListedArguments | TaggedArguments


def is_free_string(schema: object) -> bool:
    """Whether the schema takes every string, and nothing else."""
    return isinstance(schema, dict) and schema.get("type") == "string" and schema.keys() <= ANNOTATIONS


def _with_optional_spaces(markup: str) -> str:
    """A pattern for `markup`. Its own line breaks may be missing, but any further ones belong to the value."""
    return "".join(re.escape(character) + ("?" if character.isspace() else "") for character in markup)


def _read_bare_value(text: str, schema: object) -> Any:
    """The value that `text` spells, or the text itself if it spells none or the schema wants a string."""
    if is_free_string(schema):
        return text
    for read in (_JSON.decode, _read_python_literal):
        with suppress(ValueError):
            value = read(text)
            types = _allowed_types(schema)
            is_allowed = isinstance(value, str) or JSON_TYPES[type(value)] in types
            return text if "string" in types and not is_allowed else value
    return text


def _allowed_types(schema: object) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type", [])
    types = {declared} if isinstance(declared, str) else set(declared)
    for option in [*schema.get("anyOf", []), *schema.get("oneOf", [])]:
        types |= _allowed_types(option)
    if "number" in types:
        types.add("integer")
    return types


def _read_python_literal(text: str) -> Any:
    """A Python literal, if JSON can hold it."""
    try:
        return json.loads(json.dumps(ast.literal_eval(text), allow_nan=False))
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError("The text is not a literal.") from error


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON.")


# Not strict, because models write line breaks inside strings.
_JSON = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)


def _read_json_object(text: str, start: int) -> tuple[dict[str, Any], int]:
    value, end = _JSON.raw_decode(text, start)
    if not isinstance(value, dict):
        raise ValueError("The arguments are not an object.")
    return value, end
