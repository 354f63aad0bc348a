"""From a row of data, in any of the forms that people have, to a document: a text or a conversation."""

import base64
import io
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..base_chat import Messages
from ..base_errors import InputError, brief
from ..utils.files import parse_json

SHAREGPT = {"human": "user", "gpt": "assistant", "observation": "tool"}
MEDIA = {"image": ("image", "images"), "video": ("video", "videos"), "audio": ("audio", "audios")}
FORMS = '"text", "messages", "conversations", "prompt" and "completion", or "instruction" and "output"'
COLUMNS = {"text", "messages", "conversations", "prompt", "completion", "instruction", "output"}


@dataclass
class Document:
    """A text, or a conversation whose contents are strings unless they hold media.

    Attributes:
        prompt: How many characters of `text` only lead up to what is learnt.
        number: Which document this is. The pieces of a long text share one, and all but the last are `unfinished`.
    """

    text: str = ""
    messages: Messages = field(default_factory=list)
    tools: list | None = None
    prompt: int = 0
    unfinished: bool = False
    number: int = 0
    where: str = field(default="The data", compare=False)

    @property
    def words(self) -> str:
        """Without any chat markup."""
        contents = (message["content"] for message in self.messages)
        said = (x if isinstance(x, str) else "".join(part.get("text", "") for part in x) for x in contents)
        return self.text or "\n\n".join(said)

    @property
    def has_media(self) -> bool:
        """Whether it holds pictures, video or sound."""
        return any(not isinstance(message["content"], str) for message in self.messages)

    def with_only(self, kinds: set[str]) -> "Document":
        """As a model sees it that takes no other kinds of media."""
        messages = []
        for message in self.messages:
            parts = message["content"]
            if not isinstance(parts, str):
                parts = [part for part in parts if part["type"] in ("text", *kinds)]
                parts = "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts
            messages.append(message | {"content": parts})
        return replace(self, messages=messages)


class RowReader:
    """Takes the columns that it understands out of one row. What is `left` was not read."""

    def __init__(self, row: object, where: str, folder: Path) -> None:
        if not isinstance(row, dict):
            raise InputError(f"{where} should be an object with {FORMS}.")
        self.where, self.folder, self.names = where, folder, list(row)
        self.left = {name: value for name, value in row.items() if value is not None}

    def document(self, column: str | None) -> Document | None:
        """None if the row is blank."""
        if (body := self._body(column)) is None:
            return None
        media = {kind: self._media(kind, names) for kind, names in MEDIA.items()}
        if isinstance(body, Document) and not any(media.values()):
            return body if body.text[body.prompt :].strip() else None
        if isinstance(body, Document):  # a caption, or an answer
            body = [_turn("user", body.text[: body.prompt]), _turn("assistant", body.text[body.prompt :])]
        if system := self.left.pop("system", None):
            body = [_turn("system", system), *body]
        messages = [self._message(message) for message in body]
        if not any(x["role"] == "assistant" and x.get("weight") != 0 for x in messages[1:]):
            roles = [message["role"] for message in messages]
            raise InputError(f'{self.where} has no "assistant" reply to learn from. Its roles are {roles[:5]}.')
        for kind, items in media.items():
            self._place(messages, kind, items)
        for message in messages:
            if all("text" in part for part in message["content"]):
                message["content"] = "".join(part["text"] for part in message["content"])
        tools = self._listed(self.left.pop("tools", None) or [], "tools")
        document = Document(messages=messages, tools=tools or None)
        return document if document.words.strip() or document.has_media or "tool_calls" in str(messages) else None

    def _body(self, column: str | None) -> Document | list | None:
        row = self.left
        if column is not None:
            if column not in self.names:
                raise InputError(f"{self.where} has no column {column!r}. It has {brief(Exception(self.names), 100)}.")
            value = row.pop(column, None)
            chat = isinstance(value, list) or (column in ("messages", "conversations") and value)
            return (
                self._listed(value, column) if chat else Document(self._string("" if value is None else value, column))
            )
        if row.get("text") and row.get("messages"):
            raise InputError(f'{self.where} has both "text" and "messages". Choose one with --column.')
        if column := next((name for name in ("text", "messages", "conversations") if row.get(name, "") != ""), None):
            return self._body(column)
        if isinstance(row.get("prompt", ""), str) and isinstance(row.get("completion"), str) and "prompt" in self.names:
            prompt, completion = (self._string(row.pop(name, ""), name) for name in ("prompt", "completion"))
            return Document(prompt + completion, prompt=len(prompt))
        if {"prompt", "completion"} <= row.keys():
            prompt_turns, turns = (self._listed(row.pop(name), name) for name in ("prompt", "completion"))
            return [*(turn | {"weight": 0} for turn in prompt_turns), *turns]
        if {"instruction", "output"} <= row.keys():
            asked = (self._string(row.pop(name, ""), name) for name in ("instruction", "input"))
            return [_turn("user", "\n\n".join(filter(None, asked))), _turn("assistant", row.pop("output"))]
        if any(name in self.names and not row.get(name) for name in COLUMNS):
            return None
        found = brief(Exception(self.names), 100)
        raise InputError(f"{self.where} needs {FORMS}, and has {found}. --column names another.")

    def _listed(self, value: Any, name: str) -> list[dict[str, Any]]:
        if isinstance(value, str) and value.lstrip().startswith("["):  # as a cell of a table holds it
            value = parse_json(value, f'{self.where}: "{name}"')
        if not isinstance(value, list) or not all(isinstance(x, dict) for x in value):
            raise InputError(f'{self.where}: "{name}" should be a list of objects.')
        return value

    def _message(self, given: dict[str, Any]) -> dict[str, Any]:
        message = {name: value for name, value in given.items() if value is not None}
        if "from" in message:
            role = self._string(message.pop("from"), "from")
            message |= _turn(SHAREGPT.get(role, role), message.pop("value", None))
            if role == "function_call":
                call = parse_json(self._string(message["content"], "value"), f"{self.where}: a function_call")
                message |= _turn("assistant", "") | {"tool_calls": [{"type": "function", "function": call}]}
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [self._call(call) for call in self._listed(calls, "tool_calls")]
        content = message.get("content", "" if calls else None)
        parts = content if isinstance(content, list) else [{"type": "text", "text": self._string(content, "content")}]
        return message | _turn(self._string(message.get("role"), "role"), [self._part(part) for part in parts])

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        """OpenAI's files hold the arguments as JSON text, and chat templates take an object."""
        if isinstance(function := call.get("function"), dict) and isinstance(function.get("arguments"), str):
            arguments = parse_json(function["arguments"] or "{}", f"{self.where}: a tool call's arguments")
            return call | {"function": function | {"arguments": arguments}}
        return call

    def _part(self, part: Any) -> dict[str, str]:
        kind = str(part.get("type") if isinstance(part, dict) else None).removesuffix("_url")
        if kind == "text":
            return {"type": kind, "text": self._string(part.get("text"), "text")}
        if kind not in MEDIA:
            raise InputError(f'{self.where}: each part of "content" needs the "type" text, image, video or audio.')
        given = next((part[key] for key in ("path", kind, "url", f"{kind}_url") if part.get(key) is not None), None)
        return {"type": kind} | ({} if given is None else {"path": self._path(given, kind)})

    def _media(self, kind: str, names: tuple[str, ...]) -> list[str]:
        cells = (self.left.pop(name, None) or [] for name in names)
        return [self._path(x, kind) for cell in cells for x in (cell if isinstance(cell, list) else [cell])]

    def _path(self, given: Any, kind: str) -> str:
        if isinstance(given, dict):  # as `datasets` or OpenAI holds it
            given = given.get("bytes") or given.get("path") or given.get("url")
        if hasattr(given, "getpixel"):
            given.save(file := io.BytesIO(), "PNG")
            given = file.getvalue()
        if isinstance(given, bytes):
            return f"data:;base64,{base64.b64encode(given).decode()}"
        path = str(given) if isinstance(given, Path) else self._string(given, kind)
        return path if path.startswith("data:") or "://" in path else str(self.folder / path)

    def _place(self, messages: Messages, kind: str, items: list[str]) -> None:
        """A column's items go to the parts that hold none, or else where `<image>` stands, or else first of all."""
        for message in messages if items else []:
            message["content"] = [y for part in message["content"] for y in _around_markers(part, kind)]
        empty = [part for message in messages for part in message["content"] if part == {"type": kind}]
        if items and not empty:
            empty = [{"type": kind} for _ in items]
            next((x for x in messages if x["role"] == "user"), messages[0])["content"][:0] = empty
        if len(empty) != len(items):
            raise InputError(f"{self.where} has {len(empty)} places for {kind} items, and {len(items)} items.")
        for part, path in zip(empty, items, strict=True):
            part["path"] = path

    def _string(self, value: object, name: str) -> str:
        if not isinstance(value, str):
            found = "null" if value is None else type(value).__name__
            raise InputError(f'{self.where}: "{name}" should be a string, not {found}.')
        return value.replace("\r\n", "\n")


def _turn(role: str, content: object) -> dict[str, Any]:
    return {"role": role, "content": content}


def _around_markers(part: dict[str, str], kind: str) -> list[dict[str, str]]:
    pieces = filter(None, re.split(f"(<{kind}>)", part.get("text", "")))
    return [{"type": kind} if x == f"<{kind}>" else part | {"text": x} for x in pieces] if "text" in part else [part]
