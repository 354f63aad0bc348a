"""Finds the pictures, video and sound in a record's columns, and puts them into its messages.

A document is stored as JSON, so each item becomes a string: a path, a URL, or a data: URI that holds the item itself.
No file is opened here. The processors do that.
"""

import base64
import io
import re
from pathlib import Path
from typing import Any, cast

from ..base_conversation import MEDIA_KINDS, Content, MediaKind, MediaPart, Messages, Part
from ..base_errors import InputError
from .cells import Cells

MediaPaths = dict[MediaKind, list[str]]

# In the Hub's image, audio and video folders, the metadata names each row's files in columns such as these.
FILE_NAME_COLUMN = re.compile(r"(.+_)?file_names?")
MEDIA_SUFFIXES: dict[MediaKind, tuple[str, ...]] = {
    "image": (".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".jp2"),
    "video": (".mp4", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".flv", ".wmv"),
    "audio": (".wav", ".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac", ".aiff", ".caf", ".amr"),
}


def kind_of_file(name: str) -> MediaKind | None:
    """The kind of media that a file holds, going by its suffix."""
    for kind, suffixes in MEDIA_SUFFIXES.items():
        if name.lower().endswith(suffixes):
            return kind
    return None


def pop_media(cells: Cells, folder: Path) -> MediaPaths:
    """The media in columns such as "image", "images" and "file_name". Each may hold one item or a list."""
    paths: MediaPaths = {kind: [] for kind in MEDIA_KINDS}
    for kind in MEDIA_KINDS:
        for column in (kind, f"{kind}s"):
            paths[kind] += [media_path(item, kind, cells, folder) for item in _items(cells, column)]
            cells.pop(column)

    for column in list(cells.unread):
        if not FILE_NAME_COLUMN.fullmatch(str(column)):
            continue
        for name in _items(cells, column):
            file_kind = kind_of_file(str(name))  # in other data, such a column may name a text's source file
            if file_kind is not None:
                paths[file_kind].append(media_path(name, file_kind, cells, folder))
                cells.pop(column)
    return paths


def _items(cells: Cells, column: str) -> list[Any]:
    cell = cells.get(column)
    if isinstance(cell, str) and cell.startswith('["'):
        cell = cells.parse(cell, column)
    if cell is None or (isinstance(cell, str) and not cell):
        return []
    return cell if isinstance(cell, list) else [cell]


def media_path(item: Any, kind: MediaKind, cells: Cells, folder: Path) -> str:
    """One item as a string. Its samples or bytes win over a path beside them, which may name their origin."""
    if isinstance(item, dict) and item.get("array") is not None:
        item = _encode_samples(item, cells.where)
    elif isinstance(item, dict):  # as `datasets` or OpenAI holds it
        item = item.get("bytes") or item.get("path") or item.get("url")
    if hasattr(item, "getpixel"):  # a PIL image. PIL is optional, so its class cannot be named here
        png = io.BytesIO()
        item.save(png, "PNG")
        item = png.getvalue()
    if isinstance(item, bytes):
        return f"data:;base64,{base64.b64encode(item).decode()}"
    path = str(item) if isinstance(item, Path) else cells.as_string(item, kind)
    if path.startswith("data:") or "://" in path:
        return path
    return str(folder / path)


def _encode_samples(sound: dict[str, Any], where: str) -> bytes:
    from ..omni_media import encode_sound  # it needs the optional libraries for media

    rate = sound.get("sampling_rate")
    if not isinstance(rate, int | float):
        raise InputError(f'{where}: a sound that is given as an "array" needs its "sampling_rate".')
    try:
        return encode_sound(sound["array"], int(rate))
    except ValueError as error:  # ours, or NumPy's for rows of unequal length
        raise InputError(f"{where}: {error}") from None


def place_media(messages: Messages, kind: MediaKind, paths: list[str], where: str) -> None:
    """Put a column's media into the messages, in order.

    It goes into the parts that hold none, and wherever a marker such as `<image>` stands in the text. If there are
    neither, it goes at the start of the user's first message.
    """
    if paths:
        for message in messages:
            message["content"] = _expand_markers(parts_of(message["content"]), kind)
    slots: list[MediaPart] = []
    for message in messages:
        slots += [cast(MediaPart, part) for part in parts_of(message["content"]) if part == {"type": kind}]
    if paths and not slots:
        slots = [{"type": kind} for _ in paths]
        user_messages = [message for message in messages if message["role"] == "user"]
        first = user_messages[0] if user_messages else messages[0]
        first["content"] = [*slots, *parts_of(first["content"])]
    if len(slots) != len(paths):
        raise InputError(f"{where} has {len(slots)} places for {kind} items, and {len(paths)} items.")
    for slot, path in zip(slots, paths, strict=True):
        slot["path"] = path


def parts_of(content: Content) -> list[Part]:
    """A message's content as a list of parts."""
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
