"""Turns one record of data into a document, which is a text or a conversation. `Documents` calls this for each record.

A record is a line of JSON or a row of a table, as the user saved it. Its form is known by its columns: plain "text",
OpenAI's "messages", ShareGPT's "conversations", "prompt" and "completion", or Alpaca's "instruction" and "output".
"""

import base64
import io
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from ..base_conversation import (
    DATA_PARTS,
    MEDIA_KINDS,
    Content,
    MediaKind,
    MediaPart,
    Message,
    Messages,
    Part,
    Tool,
    learnt_replies,
    read_part,
    read_tool_call,
    simplify_content,
    text_of,
)
from ..base_errors import InputError, summarize_error
from ..utils.files import parse_json

JsonObject = dict[str, Any]

FORM_COLUMNS = {"text", "messages", "conversations", "prompt", "completion", "instruction", "output"}
FORMS = '"text", "messages", "conversations", "prompt" and "completion", or "instruction" and "output"'
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


@dataclass
class Document:
    """A text, or a conversation whose contents are strings unless they hold media.

    The names and the order of these fields go into `Documents.digest`, by which an unfinished run knows its data.

    Attributes:
        prompt: How many characters at the start of `text` are read but not learnt.
        unfinished: Whether this is a piece of a long text, and another piece follows.
        number: The document's index in the data. The pieces of a long text share one.
        where: Its file and line, for error messages.
    """

    text: str = ""
    messages: Messages = field(default_factory=list)
    tools: list[Tool] | None = None
    prompt: int = 0
    unfinished: bool = False
    number: int = 0
    where: str = field(default="The data", compare=False)

    @property
    def plain_text(self) -> str:
        """The text, or what the messages say, without any chat markup."""
        return self.text or "\n\n".join(text_of(message["content"]) for message in self.messages)

    @property
    def has_media(self) -> bool:
        """Whether it holds pictures, video or sound."""
        return any(not isinstance(message["content"], str) for message in self.messages)

    def with_only(self, media_kinds: set[str]) -> "Document":
        """A copy without any other kinds of media, for a model that takes only these."""
        messages: Messages = []
        for message in self.messages:
            content = message["content"]
            if not isinstance(content, str):
                kept = [part for part in content if part["type"] == "text" or part["type"] in media_kinds]
                content = simplify_content(kept)
            messages.append({**message, "content": content})
        return replace(self, messages=messages)


def list_columns(names: list[str]) -> str:
    """Column names for an error message, cut short if there are many."""
    return summarize_error(Exception(names), 100)


class RecordReader:
    """Reads the document in one record.

    Args:
        where: The record's file and line, for error messages.
        folder: The folder to which paths of media are relative.

    Attributes:
        columns: The names of all the record's columns.
        unread: The cells that are not null. Each is removed as it is read, so that the rest can be reported.
    """

    def __init__(self, record: object, where: str, folder: Path) -> None:
        if not isinstance(record, dict):
            raise InputError(f"{where} should be an object with {FORMS}.")
        self.where = where
        self.folder = folder
        self.columns = list(record)
        self.unread = {name: value for name, value in record.items() if value is not None}

    def read(self, column: str | None) -> Document | None:
        """The document, or None if the record is blank. It comes from `column`, or else from the form's columns."""
        body = self._read_form() if column is None else self._read_column(column)
        if body is None:
            return None
        media_paths = {kind: self._read_media_columns(kind) for kind in MEDIA_KINDS}
        if not isinstance(body, Document):
            return self._conversation(body, media_paths)

        prompt = body.text[: body.prompt]
        completion = body.text[body.prompt :]
        if any(media_paths.values()):  # the text is a caption, or an answer about the media
            return self._conversation([_turn("user", prompt), _turn("assistant", completion)], media_paths)
        return body if completion.strip() else None

    def _read_column(self, column: str) -> Document | list[JsonObject]:
        """The text in one column, or the unchecked turns of its conversation."""
        if column not in self.columns:
            raise InputError(f"{self.where} has no column {column!r}. It has {list_columns(self.columns)}.")
        value = self.unread.pop(column, "")
        if isinstance(value, list) or (column in ("messages", "conversations") and value):
            return self._require_objects(value, column)
        return Document(self._require_string(value, column))

    def _read_form(self) -> Document | list[JsonObject] | None:
        """The text or the unchecked turns, by the first form whose columns are filled. None if the record is blank."""
        cells = self.unread
        if cells.get("text") and cells.get("messages"):
            raise InputError(f'{self.where} has both "text" and "messages". Choose one with --column.')
        for column in ("text", "messages", "conversations"):
            if cells.get(column, "") != "":
                return self._read_column(column)

        has_text_prompt = "prompt" in self.columns and isinstance(cells.get("prompt", ""), str)
        if has_text_prompt and isinstance(cells.get("completion"), str):
            prompt = self._pop_string("prompt")
            return Document(prompt + self._pop_string("completion"), prompt=len(prompt))
        if "prompt" in cells and "completion" in cells:
            prompt_turns = self._require_objects(cells.pop("prompt"), "prompt")
            completion_turns = self._require_objects(cells.pop("completion"), "completion")
            return [{**turn, "weight": 0} for turn in prompt_turns] + completion_turns
        if "instruction" in cells and "output" in cells:
            paragraphs = [self._pop_string("instruction"), self._pop_string("input")]
            question = "\n\n".join(paragraph for paragraph in paragraphs if paragraph)
            return [_turn("user", question), _turn("assistant", cells.pop("output"))]

        if any(column in self.columns and not cells.get(column) for column in FORM_COLUMNS):
            return None
        raise InputError(f"{self.where} needs {FORMS}, and has {list_columns(self.columns)}. --column names another.")

    def _conversation(self, turns: list[JsonObject], media_paths: dict[MediaKind, list[str]]) -> Document | None:
        """The checked conversation, with the record's system prompt, media and tools. None if it says nothing."""
        system_prompt = self.unread.pop("system", None)
        if system_prompt:
            turns = [_turn("system", system_prompt), *turns]
        messages = [self._message(turn) for turn in turns]
        if not learnt_replies(messages):
            roles = [message["role"] for message in messages]
            raise InputError(f'{self.where} has no "assistant" reply to learn from. Its roles are {roles[:5]}.')
        for kind, paths in media_paths.items():
            self._place_media(messages, kind, paths)
        for message in messages:
            message["content"] = simplify_content(_parts(message["content"]))
        tools = self._require_objects(self.unread.pop("tools", None) or [], "tools")

        document = Document(messages=messages, tools=tools or None)
        has_tool_calls = any("tool_calls" in message for message in messages)
        if document.plain_text.strip() or document.has_media or has_tool_calls:
            return document
        return None

    def _message(self, turn: JsonObject) -> Message:
        """A checked message, whose content is a list of parts. The order of its keys goes into `Documents.digest`."""
        message = {key: value for key, value in turn.items() if value is not None}
        if "from" in message:
            self._convert_sharegpt(message)
        calls = message.pop("tool_calls", None)
        if calls:
            calls = self._require_objects(calls, "tool_calls")
            message["tool_calls"] = [read_tool_call(call, self._parse_arguments) for call in calls]
        parts = message.get("content", "" if calls else None)  # only a tool call may come without content
        if not isinstance(parts, list):
            parts = [{"type": "text", "text": self._require_string(parts, "content")}]
        message["role"] = self._require_string(message.get("role"), "role")
        message["content"] = [self._part(part) for part in parts]
        return cast(Message, message)

    def _convert_sharegpt(self, message: JsonObject) -> None:
        """Replace ShareGPT's "from" and "value" by "role" and "content", in place."""
        speaker = self._require_string(message.pop("from"), "from")
        value = message.pop("value", None)
        if speaker == "function_call":
            function = parse_json(self._require_string(value, "value"), f"{self.where}: a function_call")
            message.update(role="assistant", content="", tool_calls=[{"type": "function", "function": function}])
        else:
            message.update(role=SHAREGPT_ROLES.get(speaker, speaker), content=value)

    def _parse_arguments(self, arguments: str) -> Any:
        return parse_json(arguments or "{}", f"{self.where}: a tool call's arguments")

    def _part(self, part: object) -> Part:
        try:
            kind, value = read_part(part, DATA_PARTS)
        except InputError as error:
            raise InputError(f"{self.where}: {error}") from None
        if kind == "text":
            return {"type": "text", "text": self._require_string(value, "text")}
        if value is None:
            return {"type": kind}
        return {"type": kind, "path": self._media_path(value, kind)}

    def _read_media_columns(self, kind: MediaKind) -> list[str]:
        """The paths in the columns of one kind, such as "image" and "images". Either may hold one item or a list."""
        paths = []
        for column in (kind, f"{kind}s"):
            cell = self.unread.pop(column, None) or []
            items = cell if isinstance(cell, list) else [cell]
            paths += [self._media_path(item, kind) for item in items]
        return paths

    def _media_path(self, item: Any, kind: MediaKind) -> str:
        """An item of media as a string: a path, a URL, or a data: URI that holds the item itself."""
        if isinstance(item, dict):  # as `datasets` or OpenAI holds it
            item = item.get("bytes") or item.get("path") or item.get("url")
        if hasattr(item, "getpixel"):  # a PIL image. PIL is optional, so its class cannot be named here
            png = io.BytesIO()
            item.save(png, "PNG")
            item = png.getvalue()
        if isinstance(item, bytes):
            return f"data:;base64,{base64.b64encode(item).decode()}"
        path = str(item) if isinstance(item, Path) else self._require_string(item, kind)
        if path.startswith("data:") or "://" in path:
            return path
        return str(self.folder / path)

    def _place_media(self, messages: Messages, kind: MediaKind, paths: list[str]) -> None:
        """Put a column's media into the messages, in order.

        It goes into the parts that hold none, and wherever a marker such as `<image>` stands in the text. If there are
        neither, it goes at the start of the user's first message.
        """
        if paths:
            for message in messages:
                message["content"] = _expand_markers(_parts(message["content"]), kind)
        slots: list[MediaPart] = []
        for message in messages:
            slots += [cast(MediaPart, part) for part in _parts(message["content"]) if part == {"type": kind}]
        if paths and not slots:
            slots = [{"type": kind} for _ in paths]
            user_messages = [message for message in messages if message["role"] == "user"]
            first = user_messages[0] if user_messages else messages[0]
            first["content"] = [*slots, *_parts(first["content"])]
        if len(slots) != len(paths):
            raise InputError(f"{self.where} has {len(slots)} places for {kind} items, and {len(paths)} items.")
        for slot, path in zip(slots, paths, strict=True):
            slot["path"] = path

    def _pop_string(self, column: str) -> str:
        return self._require_string(self.unread.pop(column, ""), column)

    def _require_string(self, value: object, name: str) -> str:
        """`value` with Unix line ends, so that a file saved on Windows gives the same documents."""
        if not isinstance(value, str):
            type_name = "null" if value is None else type(value).__name__
            raise InputError(f'{self.where}: "{name}" should be a string, not {type_name}.')
        return value.replace("\r\n", "\n")

    def _require_objects(self, value: object, name: str) -> list[JsonObject]:
        """`value` as a list of objects. A cell of a CSV file holds such a list as JSON text."""
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = parse_json(value, f'{self.where}: "{name}"')
        if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
            raise InputError(f'{self.where}: "{name}" should be a list of objects.')
        return value


def _turn(role: str, content: object) -> JsonObject:
    return {"role": role, "content": content}


def _parts(content: Content) -> list[Part]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _expand_markers(parts: list[Part], kind: MediaKind) -> list[Part]:
    """Split text parts at each marker such as `<image>`, which becomes a media part that holds nothing yet."""
    marker = f"<{kind}>"
    expanded: list[Part] = []
    for part in parts:
        if part["type"] != "text":
            expanded.append(part)
            continue
        for piece in re.split(f"({marker})", part["text"]):
            if piece == marker:
                expanded.append({"type": kind})
            elif piece:
                expanded.append({"type": "text", "text": piece})
    return expanded
