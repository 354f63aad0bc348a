"""Writes the grammar of the replies that a request allows: JSON of some schema, or calls of its tools.

The grammar is in llguidance's dialect of Lark, and constraint.py holds a reply to it. A reply may still reason first,
and it writes its calls in the model's own markup, so it is decoded like any other.
"""

import json
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ..base_errors import InputError
from ..base_tool_calls import HARMONY_MARKER, NAME, ToolCallFormat
from ..base_tool_syntax import (
    ANNOTATIONS,
    JsonArguments,
    JsonCall,
    ListedArguments,
    Schema,
    TaggedArguments,
    is_free_string,
)
from .markup import ReplyMarkup

ANY_TEXT = "/(?s:.*)/"  # it matches no special token
# With free whitespace, a model that wants to write something else may write spaces until its tokens run out.
JSON_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# What a schema for arguments may hold, if they are not written as one JSON object.
DEFINITIONS = ("$defs", "definitions")
ARGUMENT_LIST_KEYWORDS = {"properties", "required", "additionalProperties", "$schema", *DEFINITIONS, *ANNOTATIONS}
# As gpt-oss itself opens a call. Its chat template has the words in another order.
HARMONY_OWN_HEAD = f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>"


class JsonShape(NamedTuple):
    """A JSON schema. If it is strict, a keyword that cannot be enforced is an error, and otherwise it is ignored."""

    schema: Schema
    is_strict: bool


@dataclass(frozen=True)
class AllowedReplies:
    """What a request allows its replies to be.

    Attributes:
        answer: The shape of an answer. None stands for any text.
        functions: The shape of the arguments of each function that may be called, by its name.
    """

    answer: JsonShape | None = None
    functions: dict[str, JsonShape] = field(default_factory=dict)
    must_call: bool = False
    may_call_several: bool = True


class GrammarWriter:
    """Writes one grammar. Its methods return expressions, and add the rules that those need.

    Args:
        special_ids: The tokens that a grammar must name by id, since no text matches them.
    """

    def __init__(self, markup: ReplyMarkup, special_ids: dict[str, int]) -> None:
        self.markup = markup
        self.special_ids = special_ids
        self.rules: list[str] = []

    def write(self, allowed: AllowedReplies, is_reasoning: bool) -> str:
        """The grammar. `is_reasoning` says whether the prompt has already opened the reply's reasoning."""
        options = []
        if not allowed.must_call:
            options.append(self._answer(allowed))
        if allowed.functions:
            options.append(self._calls(allowed))
        start = f"start: {self._reasoning(is_reasoning)} {_one_of(options)}"
        return "\n".join([start, *self.rules])

    def _reasoning(self, is_open: bool) -> str:
        markers = self.markup.reasoning
        if markers is None:
            return ""
        rest = rf"{self._text_through(markers.close)} /\n{{1,2}}/?"
        return rest if is_open else f"({self._literal(markers.open)} {rest})?"

    def _answer(self, allowed: AllowedReplies) -> str:
        head = self._literal(self.markup.text_head)
        if allowed.answer is not None:
            return f"{head} {self._json(allowed.answer)}"
        if not self._call_format.head.strip():  # a call is a bare object, so an answer must not look like one
            return rf"{head} /\s*[^{{\s](?s:.*)/"
        return f"{head} {ANY_TEXT}"

    # Calls.

    @property
    def _call_format(self) -> ToolCallFormat:
        if self.markup.calls is None:
            raise InputError("The model's chat template does not show how it writes a call, so none can be enforced.")
        return self.markup.calls

    def _calls(self, allowed: AllowedReplies) -> str:
        call_format = self._call_format
        heads = [call_format.head.lstrip("\n")]
        if HARMONY_MARKER in call_format.head:
            heads.append(HARMONY_OWN_HEAD)

        # Where an answer may be any text, that text may also lead up to calls. The grammar must then take over at the
        # marker that opens them, and not let it pass as more text.
        lead = ""
        may_begin_with_text = not allowed.must_call and allowed.answer is None
        if may_begin_with_text and heads[0] and not self.markup.text_head:
            opening = self._opening_marker(heads[0])
            lead = self._text_through(opening)
            heads = [heads[0].removeprefix(opening)]

        arguments = {name: self._rule(self._arguments(name, shape)) for name, shape in allowed.functions.items()}
        calls = _one_of([self._call(head, arguments) for head in heads])
        if allowed.may_call_several and call_format.next_head is not None:
            calls += f" {self._call(call_format.next_head, arguments)}*"
        return f"{lead} {calls} {self._literal(call_format.tail)}"

    def _opening_marker(self, head: str) -> str:
        marker = re.match(r"\s*(<[^<>]+>|\[[A-Z_]+\])", head)
        return marker[0] if marker else head.partition(NAME)[0]

    def _call(self, head: str, arguments: dict[str, str]) -> str:
        """A call of any of the functions. `arguments` has the rule for each one's arguments."""
        return _one_of([f"{self._literal(head.replace(NAME, name))} {rule}" for name, rule in arguments.items()])

    def _arguments(self, name: str, shape: JsonShape) -> str:
        syntax = self._call_format.syntax
        shape = shape._replace(schema={**shape.schema, "type": "object"})
        if isinstance(syntax, JsonArguments):
            return self._json(shape)
        if isinstance(syntax, JsonCall):
            start = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{syntax.arguments_key}": '
            return f"{self._literal(start)} {self._json(shape)} {self._literal('}')}"
        return self._argument_list(syntax, shape)

    def _argument_list(self, syntax: ListedArguments | TaggedArguments, shape: JsonShape) -> str:
        """The required arguments, and then any of the others, each in the schema's order."""
        unknown = shape.schema.keys() - ARGUMENT_LIST_KEYWORDS
        if unknown and shape.is_strict:
            raise InputError(f"This model writes arguments one by one, so `{min(unknown)}` cannot be enforced.")
        properties = shape.schema.get("properties", {})
        required_keys = shape.schema.get("required", [])
        required = [self._argument(syntax, key, shape) for key in required_keys]
        optional = [self._argument(syntax, key, shape) for key in properties if key not in required_keys]
        separator = self._literal(syntax.separator if isinstance(syntax, ListedArguments) else "")

        def any_of(arguments: list[str]) -> str:
            return " ".join(f"({separator} {argument})?" for argument in arguments)

        if required:
            return f" {separator} ".join(required) + " " + any_of(optional)
        lists = [f"{first} {any_of(optional[index + 1 :])}" for index, first in enumerate(optional)]
        return _one_of(lists) + "?" if lists else '""'

    def _argument(self, syntax: ListedArguments | TaggedArguments, key: str, shape: JsonShape) -> str:
        """One argument. Strings are written in the model's own way where that is safe, and all else as JSON."""
        schema = shape.schema.get("properties", {}).get(key, {})
        if isinstance(syntax, TaggedArguments):
            start = syntax.key_start + key + syntax.key_end
            end = syntax.value_end
            string_start = start
            string_end = end
        else:
            start = key + syntax.key_end
            end = ""
            string_start = start + syntax.quote
            string_end = syntax.quote

        has_raw_strings = len(string_end) > 1  # between plain quotes, a string is escaped as in JSON
        if has_raw_strings and is_free_string(schema):
            return self._rule(f"{self._literal(string_start)} {self._text_through(string_end)}")
        if has_raw_strings and _is_string_enum(schema):
            return self._rule(_one_of([self._literal(string_start + value + string_end) for value in schema["enum"]]))
        definitions = {name: shape.schema[name] for name in DEFINITIONS if name in shape.schema}
        value = self._json(JsonShape({**schema, **definitions}, shape.is_strict))
        return self._rule(f"{self._literal(start)} {value} {self._literal(end)}")

    # The smallest parts.

    def _rule(self, expression: str, attributes: str = "") -> str:
        """Give an expression a name."""
        name = f"rule_{len(self.rules)}"
        self.rules.append(f"{name}{attributes}: {expression}")
        return name

    def _json(self, shape: JsonShape) -> str:
        options = {**JSON_SPACING, "lenient": not shape.is_strict, "coerce_one_of": not shape.is_strict}
        return self._rule("%json " + json.dumps({**shape.schema, "x-guidance": options}))

    def _split(self, text: str) -> list[str]:
        """The special tokens in a text, and the runs of text between them."""
        names = sorted((name for name in self.special_ids if name in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]
        return [piece for piece in pieces if piece]

    def _literal(self, text: str) -> str:
        parts = []
        for piece in self._split(text):
            is_special = piece in self.special_ids
            parts.append(f"<[{self.special_ids[piece]}]>" if is_special else json.dumps(piece, ensure_ascii=False))
        return " ".join(parts)

    def _text_through(self, closing: str) -> str:
        """Any text, up to and including the first `closing`."""
        closing = closing.lstrip()  # the text may end with whitespace anyway
        first = self._split(closing)[0].rstrip()
        rest = self._literal(closing.removeprefix(first))
        if first in self.special_ids:
            return f"{ANY_TEXT} {self._literal(first)} {rest}"
        return f"{self._rule(f'{ANY_TEXT} {self._literal(first)}', '[lazy]')} {rest}"


def _one_of(expressions: list[str]) -> str:
    return "(" + " | ".join(expressions) + ")"


def _is_string_enum(schema: Schema) -> bool:
    rest = {keyword: value for keyword, value in schema.items() if keyword != "enum"}
    return bool(schema.get("enum")) and is_free_string(rest) and all(isinstance(value, str) for value in schema["enum"])
