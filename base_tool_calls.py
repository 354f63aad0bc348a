"""How a chat model writes tool calls, learnt from its chat template. The server and `eval` find calls with it.

The template is given replies with made-up calls, and what it writes around their names and arguments is the format:

    head ARGUMENTS next_head ARGUMENTS ... tail

So no family of models is listed here. Transformers' response templates say the same for a few families, but they can
only read a call, and the server must also hold a model to writing one.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import regex
from transformers import PreTrainedTokenizerBase

from .base_chat import render_conversation
from .base_conversation import Conversation, FunctionCall, Message, Tool, ToolCall
from .base_errors import InputError
from .base_tool_syntax import CallSyntax, JsonArguments, JsonCall, ListedArguments, TaggedArguments

# The made-up parts of a reply. In a head, `NAME` stands for the function's name.
NAME = "probe_function"
TEXT = "Probe text"
CALL_ID = "probe0001"  # Mistral's templates take nine letters or digits, and nothing else
ARGUMENTS = {"key_a": "value_a", "key_b": 7531}

# gpt-oss names the function after the channel, although its template names it before.
HARMONY_MARKER = "<|channel|>commentary"
HARMONY_HEAD = r"<\|channel\|>\w+ to=functions\.(?P<name>[^\s<]+)[^{]{0,40}<\|message\|>\s*"


class ParsedReply(NamedTuple):
    """A reply's calls, and its text without them."""

    content: str
    calls: list[FunctionCall]


@dataclass(frozen=True)
class ToolCallFormat:
    """The markup of a model's tool calls.

    Attributes:
        head: What comes before the first call's arguments. It is empty if a call is a bare JSON object.
        syntax: How the arguments are spelt.
        tail: What comes after the last call's arguments.
        next_head: What stands between the arguments of two calls. None if the template shows only one call a reply.
        turn_end: The marker with which the model ends a turn that has calls.
        is_rendered: False if the template only tells the model this format, and does not write earlier calls in it.
    """

    head: str
    syntax: CallSyntax
    tail: str
    next_head: str | None = None
    turn_end: str = ""
    is_rendered: bool = True

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> "ToolCallFormat | None":
        """The format of this tokenizer's chat template. None if it shows no calls, or none that we can read."""
        try:
            text_reply = _render_reply(tokenizer, {"role": "assistant", "content": TEXT})
            one_call = _render_calls(tokenizer, 1)
        except InputError:
            return None
        text_end = text_reply.partition(TEXT)[2].strip()
        if NAME not in one_call:
            return _format_from_instructions(_render_prompt(tokenizer), text_end)

        one_call, turn_end = _split_turn_end(one_call, text_end)
        learnt = _learn_call(one_call)
        if learnt is None:
            return None
        call_format = replace(learnt, next_head=_learn_next_head(tokenizer, learnt), turn_end=turn_end)
        reads_its_example = call_format.parse(one_call).calls == [{"name": NAME, "arguments": ARGUMENTS}]
        return call_format if reads_its_example else None

    def parse(self, text: str, tools: Sequence[Tool] | None = None) -> ParsedReply:
        """Find the calls in a reply that was decoded WITH its special tokens. A malformed call stays in the content.

        Give the `tools` if you have them. In formats whose strings have no quotes, only a schema tells 1 from "1".
        """
        schemas = {}
        for tool in tools or []:
            function = tool.get("function", tool)
            schemas[function["name"]] = function.get("parameters") or {}

        content = ""
        calls: list[FunctionCall] = []
        content_start = 0
        for head in self._head_pattern.finditer(text):
            if head.start() < content_start:  # it lies inside a call
                continue
            try:
                new_calls, end = self._read_calls(text, head, schemas)
            except (ValueError, RecursionError):
                continue
            calls += new_calls
            content += text[content_start : head.start()]
            content_start = end
        content += text[content_start:]
        return ParsedReply(content.rstrip().removesuffix(self.turn_end).strip(), calls)

    def find_start(self, text: str, start: int = 0) -> int:
        """Where in a growing reply, from `start` on, a call begins or may be about to. If nowhere, its length."""
        match = self._head_pattern.search(text, start, partial=True)
        return len(text) if match is None else match.start()

    def write(self, calls: Sequence[FunctionCall]) -> str:
        """The calls as the model would write them, for a format that `is_rendered` by no template."""
        objects = [{"name": call["name"], "arguments": call["arguments"]} for call in calls]
        texts = [json.dumps(fields, ensure_ascii=False) for fields in objects]
        return self.head + (self.next_head or "").join(texts) + self.tail

    @cached_property
    def _head_pattern(self) -> regex.Pattern[str]:
        if not self.head.strip():  # only a reply that begins with an object may be a call
            return regex.compile(r"\A\s*(?:<\|python_tag\|>\s*)?(?=\{)")
        pattern = _markup_pattern(self.head).removeprefix(r"\s*")
        if HARMONY_MARKER in self.head:
            pattern += f"|{HARMONY_HEAD}"
        return regex.compile(pattern)

    def _read_calls(self, text: str, head: regex.Match[str], schemas: dict[str, Any]) -> tuple[list[FunctionCall], int]:
        """The calls that follow one another from `head` on, and where their tail ends."""
        calls = []
        while True:
            name = head.groupdict().get("name") or ""
            call, end = self.syntax.read(text, head.end(), name, schemas.get(name, {}))
            calls.append(call)
            tail = regex.compile(_markup_pattern(self.tail)).match(text, end)
            next_head = regex.compile(_markup_pattern(self.next_head)).match(text, end) if self.next_head else None
            # Where a tail closes each call, the caller finds the next call by its own head. One that is malformed
            # then does not take the earlier ones with it.
            if tail is not None and (next_head is None or self._head_pattern.match(text, tail.end())):
                return calls, tail.end()
            if next_head is None:
                raise ValueError("The call is not closed.")
            head = next_head


def text_head(tokenizer: PreTrainedTokenizerBase) -> str:
    """What the model writes before the text of an answer, such as the name of a channel. For most it is nothing."""
    try:
        reply = _render_reply(tokenizer, {"role": "assistant", "content": TEXT})
    except InputError:
        return ""
    head, found, _ = reply.partition(TEXT)
    return head if found and head.strip() else ""


def _markup_pattern(markup: str) -> str:
    """A pattern for a head or a tail. Whitespace may stand, or be missing, around each word and sign."""
    patterns = []
    has_name = False
    for piece in regex.findall(rf"{NAME}|<[^<>\s=]*>|\[[A-Z_]+\]|\w+|\S", markup):
        if piece != NAME:
            patterns.append(regex.escape(piece))
        elif has_name:
            patterns.append("(?P=name)")
        else:
            has_name = True
            patterns.append(r"(?P<name>[\w.:/-]++)(?:\[CALL_ID\]\w+)?")  # some of Mistral's models make up an id
    return r"\s*".join(["", *patterns, ""])


# Rendering the made-up replies.


def _conversation(tokenizer: PreTrainedTokenizerBase, *replies: Message) -> Conversation:
    properties = {
        "key_a": {"type": "string", "description": "A text."},
        "key_b": {"type": "integer", "description": "A number."},
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    tool = {"type": "function", "function": {"name": NAME, "description": "A function.", "parameters": parameters}}
    return Conversation([{"role": "user", "content": "Hello"}, *replies], [tool])


def _render_prompt(tokenizer: PreTrainedTokenizerBase) -> str:
    return render_conversation(tokenizer, _conversation(tokenizer).with_options(add_generation_prompt=True))


def _render_reply(tokenizer: PreTrainedTokenizerBase, reply: Message) -> str:
    """The text that a reply adds to its prompt, without any empty reasoning."""
    prompt = _render_prompt(tokenizer)
    text = render_conversation(tokenizer, _conversation(tokenizer, reply))
    shared = os.path.commonprefix([prompt, text])  # noqa: RUF071
    if shared.rfind("<") > shared.rfind(">") and shared != prompt:  # they part inside a marker
        shared = shared[: shared.rfind("<")]
    return regex.sub(r"\A\s*(?:<think>)?\s*</think>\s*", "", text[len(shared) :])


def _render_calls(tokenizer: PreTrainedTokenizerBase, count: int) -> str:
    """A reply with so many calls. Their ids are left out, since it is the server that gives a call its id."""
    call: ToolCall = {"type": "function", "id": CALL_ID, "function": {"name": NAME, "arguments": ARGUMENTS}}
    text = _render_reply(tokenizer, {"role": "assistant", "content": "", "tool_calls": [call] * count})
    return text.replace(f"[CALL_ID]{CALL_ID}", "").replace(f', "id": "{CALL_ID}"', "")


# Reading the format off them.


def _split_turn_end(reply: str, text_end: str) -> tuple[str, str]:
    """Take off the end of the turn. It is that of a reply with text, or else a marker of its own."""
    reply = reply.rstrip()
    if reply.endswith(text_end):
        return reply.removesuffix(text_end), text_end
    marker = regex.search(r"<[^<>]+>\Z", reply)
    if marker is None:
        return reply, ""
    return reply[: marker.start()], marker[0]


def _learn_call(text: str) -> ToolCallFormat | None:
    """The format of a text that is one call with `ARGUMENTS`."""
    json_call = regex.search(rf'\{{\s*"name":\s*"{NAME}",\s*"(?P<key>\w+)":\s*\{{[^{{}}]*\}}\s*\}}', text)
    if json_call:
        return ToolCallFormat(text[: json_call.start()], JsonCall(json_call["key"]), text[json_call.end() :])
    json_arguments = regex.search(r'\{\s*"key_a":[^{}]*\}', text)
    if json_arguments:
        return ToolCallFormat(text[: json_arguments.start()], JsonArguments(), text[json_arguments.end() :])

    pieces = regex.split("key_a|value_a|key_b|7531", text)
    if len(pieces) != 5:
        return None
    head, before_string, after_string, key_end, tail = pieces
    quote = before_string.removeprefix(key_end)
    if quote:
        return ToolCallFormat(head, ListedArguments(key_end, quote, after_string.removeprefix(quote)), tail)
    value_end, bracket, tag = after_string.rpartition("<")
    key_start = bracket + tag
    syntax = TaggedArguments(key_start, key_end, value_end)
    return ToolCallFormat(head.removesuffix(key_start), syntax, tail.removeprefix(value_end))


def _learn_next_head(tokenizer: PreTrainedTokenizerBase, one_call: ToolCallFormat) -> str | None:
    try:
        text = _render_calls(tokenizer, 2)
        _, first_end = one_call.syntax.read(text, len(one_call.head), NAME, {})
    except ValueError:  # the template may refuse a second call
        return None
    arguments = text[len(one_call.head) : first_end]
    next_head, found, _ = text[first_end:].partition(arguments)
    return next_head if found else None


def _format_from_instructions(prompt: str, turn_end: str) -> ToolCallFormat | None:
    """Some templates write no calls, but list the tools and tell the model how to call them."""
    if NAME not in prompt:
        return None
    syntax = JsonCall("arguments")
    if "<tool_call>" in prompt:  # as SmolLM3's does
        head = "<tool_call>\n"
        tail = "\n</tool_call>"
        return ToolCallFormat(head, syntax, tail, f"{tail}\n{head}", turn_end, is_rendered=False)
    if "<|tool_call|>" in prompt:  # as Granite 3's does
        return ToolCallFormat("<|tool_call|>[", syntax, "]", ", ", turn_end, is_rendered=False)
    return None
