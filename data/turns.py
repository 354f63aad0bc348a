"""Reads a conversation's turns and tools, as OpenAI's or ShareGPT's files hold them, into what chat templates take."""

from pathlib import Path
from typing import Any, cast

from ..base_conversation import DATA_PARTS, Message, Messages, Part, Tool, read_part, read_tool_call
from ..base_errors import InputError
from ..utils.files import parse_json
from .cells import Cells, JsonObject
from .media import media_path

# Other names of the usual roles, in lower case.
ROLE_NAMES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "prompter": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "bot": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
}
CALL_SPEAKERS = ("function_call", "tool_call")  # such a turn holds the assistant's calls, as JSON text


def turn(role: str, content: object) -> JsonObject:
    """An unchecked turn."""
    return {"role": role, "content": content}


def read_tools(cells: Cells) -> list[Tool]:
    """The record's tools. ShareGPT lists bare functions, which templates take only in OpenAI's wrapping."""
    tools = []
    for tool in cells.as_objects(cells.pop("tools") or [], "tools"):
        is_bare = "name" in tool and "type" not in tool and "function" not in tool
        tools.append(_wrap_function(tool) if is_bare else tool)
    return tools


def _wrap_function(function: JsonObject) -> JsonObject:
    return {"type": "function", "function": function}


class TurnReader:
    """Checks the turns of one record.

    Args:
        folder: The folder to which paths of media are relative.
    """

    def __init__(self, cells: Cells, folder: Path) -> None:
        self.cells = cells
        self.folder = folder

    def read(self, turns: list[JsonObject]) -> Messages:
        """The messages, each with a list of parts as its content. Adjacent turns of calls are one message."""
        messages: Messages = []
        follows_calls = False
        for written in turns:
            message = self._message(written)
            holds_calls = self._speaker(written).lower() in CALL_SPEAKERS
            if holds_calls and follows_calls:
                messages[-1]["tool_calls"] += message["tool_calls"]
            else:
                messages.append(message)
            follows_calls = holds_calls
        return messages

    def _speaker(self, written: JsonObject) -> str:
        key = "role" if written.get("from") is None else "from"
        return self.cells.as_string(written.get(key), key).strip()

    def _message(self, written: JsonObject) -> Message:
        """The order of the message's keys goes into `Documents.digest`."""
        message = {key: value for key, value in written.items() if value is not None}
        speaker = self._speaker(written)
        message.pop("from", None)
        message["role"] = ROLE_NAMES.get(speaker.lower(), speaker)
        if "value" in written and "content" not in message:  # ShareGPT's name for it
            message["content"] = message.pop("value", None)
        if speaker.lower() in CALL_SPEAKERS:
            message.update(role="assistant", content="", tool_calls=self._parse_calls(message.get("content"), speaker))
        elif message.get("function_call") and not message.get("tool_calls"):  # OpenAI's older files
            message["tool_calls"] = [_wrap_function(message.pop("function_call"))]

        calls = message.pop("tool_calls", None)
        if calls:
            calls = self.cells.as_objects(calls, "tool_calls")
            message["tool_calls"] = [read_tool_call(call, self._parse_arguments) for call in calls]
        parts = message.get("content")
        if parts is None and (calls or message["role"] == "assistant"):
            parts = ""
        if not isinstance(parts, list):
            parts = [{"type": "text", "text": self.cells.as_string(parts, "content")}]
        message["content"] = [self._part(part) for part in parts]
        return cast(Message, message)

    def _parse_calls(self, value: object, speaker: str) -> list[JsonObject]:
        """The calls in a turn that holds one function, or a list of them."""
        functions = self.cells.parse(value, speaker)
        if isinstance(functions, dict):
            functions = [functions]
        if not functions:
            raise InputError(f'{self.cells.where}: a "{speaker}" turn holds no call.')
        return [_wrap_function(function) for function in self.cells.as_objects(functions, speaker)]

    def _parse_arguments(self, arguments: str) -> Any:
        return parse_json(arguments or "{}", f"{self.cells.where}: a tool call's arguments")

    def _part(self, part: object) -> Part:
        try:
            kind, value = read_part(part, DATA_PARTS)
        except InputError as error:
            raise InputError(f"{self.cells.where}: {error}") from None
        if kind == "text":
            return {"type": "text", "text": self.cells.as_string(value, "text")}
        if value is None:
            return {"type": kind}
        return {"type": kind, "path": media_path(value, kind, self.cells, self.folder)}
