"""Reads what a caller passes to a processor: its options, and the media that belongs to each prompt.

An item is one picture, video or sound. A marker is the placeholder token that stands for an item in a prompt.
omni_processing.py and utils/stock_media.py call this. Nothing is loaded here.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np

from .base_conversation import MEDIA_KINDS, PROCESSOR_PARTS, MediaKind, Messages, Part, read_part
from .base_errors import InputError
from .omni_media import MediaSource, is_file

MediaByKind = dict[MediaKind, list[MediaSource]]  # the items of one prompt, in the order of their markers

# What a processor's call, or a sample's column, names the items of each kind.
ARGUMENT_NAMES: dict[MediaKind, str] = {"image": "images", "video": "videos", "audio": "audio"}
PICTURE_NDIM = 3
VIDEO_NDIM = 4


class ProcessorOptions(TypedDict, total=False):
    """The keyword arguments that our processors take. An option that was passed as None is absent."""

    # As for a tokenizer. They never touch media.
    padding: bool | str
    max_length: int
    pad_to_multiple_of: int
    padding_side: str
    return_attention_mask: bool
    truncation: bool | str
    add_special_tokens: bool
    return_tensors: str
    return_mm_token_type_ids: bool  # accepted and ignored, since our models need no token types

    max_image_tokens: int
    max_video_frame_tokens: int
    fps: float  # how many frames of a video to keep each second
    num_frames: int  # how many to keep in all
    video_metadata: Iterable[Any]  # for each video, a dict or a `VideoMetadata` with the `fps` of its bare frames
    load_audio_from_video: bool
    use_audio_in_video: bool  # Qwen's name for the same
    sampling_rate: int  # of sound that comes as a bare array


OPTION_NAMES = tuple(ProcessorOptions.__annotations__)
POSITIVE_OPTIONS = ("max_image_tokens", "max_video_frame_tokens", "fps", "num_frames", "max_length")


def read_options(kwargs: Mapping[str, Any]) -> ProcessorOptions:
    """Check the options. As in Transformers they may be grouped, as in `text_kwargs`, and a grouped one wins."""
    options = {name: value for name, value in kwargs.items() if not name.endswith("_kwargs")}
    for name, group in kwargs.items():
        if name.endswith("_kwargs") and group:
            options.update(read_options(group))

    unknown = sorted(options.keys() - set(OPTION_NAMES))
    if unknown:
        raise InputError(f"The processor has no option {unknown[0]!r}. It takes {', '.join(OPTION_NAMES)}.")
    options = {name: value for name, value in options.items() if value is not None}
    for name in POSITIVE_OPTIONS:
        if name in options and not options[name] > 0:
            raise InputError(f"{name} must be above 0, not {options[name]}.")
    return cast(ProcessorOptions, options)


def _is_one_item(kind: MediaKind, value: object) -> bool:
    """Whether `value` is one item, and not several. A list can be either: a video may be a list of frames."""
    if value is None:
        return False
    if not isinstance(value, list | tuple):
        if kind == "audio":  # two axes are channels and samples
            return True
        return getattr(value, "ndim", 0) <= (VIDEO_NDIM if kind == "video" else PICTURE_NDIM)

    if kind == "image" or len(value) == 0:
        return False
    first = value[0]
    if kind == "audio":
        return isinstance(first, int | float | np.number)
    if isinstance(first, list | tuple | dict | None) or is_file(first):
        return False
    return getattr(first, "ndim", PICTURE_NDIM) <= PICTURE_NDIM  # the first is a frame: an array or a PIL image


def list_items(kind: MediaKind, media: MediaSource) -> list[MediaSource]:
    """The items in `media`, which is None, one item, or lists and stacks of them at any depth."""
    if media is None:
        return []
    if _is_one_item(kind, media):
        return [media]
    items = []
    for entry in media:
        items += list_items(kind, entry)
    return items


def _has_entry_per_prompt(kind: MediaKind, media: MediaSource, prompt_count: int) -> bool:
    """Whether `media` has a list, or None, for some prompt. A flat list of items is dealt out by the markers."""
    if not isinstance(media, list | tuple) or len(media) != prompt_count or _is_one_item(kind, media):
        return False
    return not all(_is_one_item(kind, entry) for entry in media)


def match_to_markers(
    kind: MediaKind, media: MediaSource, marker_counts: list[int], marker: str
) -> list[list[MediaSource]]:
    """The items of each prompt, given how many markers each has. They may come by prompt, or in one list for all."""
    if _has_entry_per_prompt(kind, media, len(marker_counts)):
        items_by_prompt = [list_items(kind, entry) for entry in media]
        for index, (items, count) in enumerate(zip(items_by_prompt, marker_counts, strict=True)):
            if len(items) != count:
                raise InputError(
                    f"Prompt {index} has {count} {marker} markers, and comes with {len(items)} {kind} items."
                )
        return items_by_prompt

    items = list_items(kind, media)
    if len(items) != sum(marker_counts):
        raise InputError(
            f"The text has {sum(marker_counts)} {marker} markers, and comes with {len(items)} {kind} items."
        )
    items_by_prompt = []
    start = 0
    for count in marker_counts:
        items_by_prompt.append(items[start : start + count])
        start += count
    return items_by_prompt


class SeparatedMedia(NamedTuple):
    """A conversation's messages, ready for a chat template, and the media that was in them."""

    messages: Messages  # each media part has only its `type`
    media: MediaByKind


def separate_media(messages: Messages, columns: MediaByKind | None = None) -> SeparatedMedia:
    """Take the media out of the messages. A part that holds none takes the next item of its kind from `columns`."""
    unused = {kind: list(items) for kind, items in (columns or {}).items()}
    media: MediaByKind = {kind: [] for kind in MEDIA_KINDS}
    bare_messages: Messages = []
    for message in messages:
        content = message.get("content")
        if not isinstance(content, list):
            bare_messages.append(message)
            continue

        bare_parts: list[Part] = []
        for part in content:
            kind, value = read_part(part, PROCESSOR_PARTS)
            if kind == "text":
                bare_parts.append({"type": "text", "text": value or ""})
                continue
            bare_parts.append({"type": kind})
            if value is None:
                if not unused.get(kind):
                    continue  # the caller may want only the text. If not, it finds more markers than items
                value = unused[kind].pop(0)
            if isinstance(value, dict) and "url" in value:  # as OpenAI's `image_url` has it
                value = value["url"]
            media[kind].append(value)
        bare_messages.append({**message, "content": bare_parts})
    return SeparatedMedia(bare_messages, media)
