"""The types of a conversation, shared by the data readers, the processors and the server.

Messages, their parts and tool calls are plain dicts, because that is what chat templates take. People write parts and
tool calls in several ways. `read_part` and `read_tool_call` are the only code that knows those ways.

Nothing here opens a file or a URL. Each caller decides which sources of media it will load.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, cast

from .base_errors import InputError

MediaKind = Literal["image", "video", "audio"]
PartKind = Literal["text", "image", "video", "audio"]
MEDIA_KINDS: tuple[MediaKind, ...] = ("image", "video", "audio")


class TextPart(TypedDict):
    """Text within a message that also holds media."""

    type: Literal["text"]
    text: str


class MediaPart(TypedDict):
    """A picture, video or sound within a message. A part that has only its `type` marks where one belongs."""

    type: MediaKind
    path: NotRequired[str]  # a file, a URL or a data: URI
    image: NotRequired[Any]  # the media itself, under the key that `type` names: bytes, an array, a PIL image...
    video: NotRequired[Any]
    audio: NotRequired[Any]


Part = TextPart | MediaPart
Content = str | list[Part]


class FunctionCall(TypedDict):
    """The function that a tool call names. Chat templates take its arguments as an object, not as JSON text."""

    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    """The assistant's request to run a tool."""

    function: FunctionCall
    type: NotRequired[str]
    id: NotRequired[str]


class Message(TypedDict):
    """One turn. It may have further keys, which reach the chat template unchanged."""

    role: str
    content: Content
    name: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]
    weight: NotRequired[float]  # in training data, a reply whose weight is 0 is read but not learnt


Messages = list[Message]
Tool = dict[str, Any]  # the JSON schema of a function


@dataclass(frozen=True)
class Conversation:
    """Everything that a chat template is given.

    Attributes:
        tools: The functions that the assistant may call.
        template_options: Further keyword arguments of `apply_chat_template`, such as `chat_template`,
            `add_generation_prompt` or `enable_thinking`.
    """

    messages: Messages
    tools: list[Tool] | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_options(cls, messages: Messages, **options: Any) -> "Conversation":
        """Build one from the keyword arguments of `apply_chat_template`, which may include `tools`."""
        tools = options.pop("tools", None)
        return cls(messages, tools, options)

    def truncate(self, message_count: int) -> "Conversation":
        """A copy with only the first `message_count` messages."""
        return replace(self, messages=self.messages[:message_count])

    def with_options(self, **options: Any) -> "Conversation":
        """A copy with these template options added."""
        return replace(self, template_options={**self.template_options, **options})


def learnt_replies(messages: Messages) -> list[int]:
    """The indices of the assistant's messages that get labels. One that opens the conversation answers nothing."""
    indices = []
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and index > 0 and message.get("weight") != 0:
            indices.append(index)
    return indices


def text_of(content: Content) -> str:
    """The text of a message, without its media."""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


def simplify_content(parts: list[Part]) -> Content:
    """One string if the parts are all text, since the templates of text models take nothing else. Else the parts."""
    if all(part["type"] == "text" for part in parts):
        return text_of(parts)
    return parts


@dataclass(frozen=True)
class PartFormat:
    """The ways of writing a part that one caller accepts.

    Attributes:
        kinds: The kind of part that each accepted `type` stands for.
        source_keys: The keys that may hold a part's media. The first that is present wins. "{type}" stands for the
            part's `type` as it is written, and "{kind}" for its kind.
        skips_nulls: Whether a key that holds None counts as absent, as it must for rows that were stored in a table.
    """

    kinds: Mapping[str, PartKind]
    source_keys: tuple[str, ...]
    skips_nulls: bool = True


_MEDIA_TYPES: dict[str, PartKind] = {
    "image": "image",
    "image_url": "image",
    "video": "video",
    "video_url": "video",
    "audio": "audio",
    "audio_url": "audio",
}
# In files of training data.
DATA_PARTS = PartFormat(
    kinds={"text": "text", "text_url": "text", **_MEDIA_TYPES},
    source_keys=("path", "{kind}", "url", "{kind}_url"),
)
# In what Python code gives to a processor.
PROCESSOR_PARTS = PartFormat(
    kinds=DATA_PARTS.kinds,
    source_keys=("{kind}", "path", "url", "bytes", "{kind}_url"),
)
# In requests to the server and the endpoint, which also take the types of OpenAI's API. They decode the value as
# base64 and never open it, and they themselves refuse a part that has a "path".
REQUEST_PARTS = PartFormat(
    kinds={"text": "text", "input_text": "text", "output_text": "text", "input_audio": "audio", **_MEDIA_TYPES},
    source_keys=("{type}", "url", "base64", "data"),
    skips_nulls=False,
)


class PartValue(NamedTuple):
    """What a part holds, however it was written."""

    kind: PartKind
    value: Any  # the text or the source of the media, unchecked. None if the part holds neither


def read_part(part: object, part_format: PartFormat) -> PartValue:
    """Find the kind of a part, and its text or the source of its media. The caller checks and loads that value."""
    written_type = str(part.get("type") if isinstance(part, dict) else None)
    if not isinstance(part, dict) or written_type not in part_format.kinds:
        raise InputError(f"A part of a message needs the type text, image, video or audio, not {written_type:.40}.")
    kind = part_format.kinds[written_type]
    if kind == "text":
        return PartValue(kind, part.get("text"))
    for key_pattern in part_format.source_keys:
        key = key_pattern.format(type=written_type, kind=kind)
        if key not in part or (part[key] is None and part_format.skips_nulls):
            continue
        return PartValue(kind, part[key])
    return PartValue(kind, None)


def read_tool_call(call: Mapping[str, Any], parse_json: Callable[[str], Any] = json.loads) -> ToolCall:
    """The call as chat templates take it. OpenAI's files and clients hold its arguments as JSON text, which is parsed.

    Nothing else is checked or changed, since templates differ in the keys that they read.
    """
    function = call.get("function")
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        function = {**function, "arguments": parse_json(function["arguments"])}
        call = {**call, "function": function}
    return cast(ToolCall, call)
