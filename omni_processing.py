"""What our processors share: matching media to markers, padding, conversations, and the collator."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature, ProcessorMixin
from transformers.processing_utils import MultiModalData

from .base_chat import Messages, encode, render, spoken_versions
from .base_errors import InputError
from .base_loss import IGNORED
from .omni_media import Video, is_file, load_audio, load_image, load_video

KINDS = ("image", "video", "audio")
PADDING = ("padding", "max_length", "pad_to_multiple_of", "padding_side", "return_attention_mask")
OPTIONS = (
    *(*PADDING, "truncation", "add_special_tokens", "return_tensors", "return_mm_token_type_ids"),
    *("max_image_tokens", "max_video_frame_tokens", "fps", "num_frames", "video_metadata"),
    *("load_audio_from_video", "use_audio_in_video", "sampling_rate"),
)
Options = dict[str, Any]


@dataclass
class Row:
    """One prompt as tokens. `ends` are their character offsets, and `spans` the stretches that stand for media."""

    ids: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    spans: list[range] = field(default_factory=list)


def _options(given: Options) -> Options:
    options = {key: value for key, value in given.items() if not key.endswith("_kwargs")}
    for key in given.keys() - options.keys():
        options |= _options(given[key] or {})
    if unknown := sorted(options.keys() - set(OPTIONS)):
        raise InputError(f"The processor has no option {unknown[0]!r}. It takes {', '.join(OPTIONS)}.")
    for name in ("max_image_tokens", "max_video_frame_tokens", "fps", "num_frames", "max_length"):
        if options.get(name) is not None and not options[name] > 0:
            raise InputError(f"{name} must be above 0, not {options[name]}.")
    return {key: value for key, value in options.items() if value is not None}


def _is_item(kind: str, value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return not (kind != "audio" and getattr(value, "ndim", 0) > 3 + (kind == "video"))
    if not value or kind == "image" or isinstance(value[0], list | tuple | None):
        return False
    if kind == "audio":
        return isinstance(value[0], int | float | np.number)
    return not is_file(value[0]) and not isinstance(value[0], dict) and getattr(value[0], "ndim", 3) <= 3  # frames


def _items(kind: str, value: Any) -> list:
    return [] if value is None else [value] if _is_item(kind, value) else [x for y in value for x in _items(kind, y)]


def _by_row(kind: str, given: Any, counts: list[int], marker: str) -> list[list]:
    """Each prompt's items. They come as a list for each prompt, or in one list for all."""
    listed = isinstance(given, list | tuple) and not _is_item(kind, given) and len(given) == len(counts)
    if listed and not all(x is not None and _is_item(kind, x) for x in given):
        rows = [_items(kind, x) for x in given]
    elif len(items := _items(kind, given)) == sum(counts):
        rows = [[items.pop(0) for _ in range(count)] for count in counts]
    else:
        raise InputError(f"The text has {sum(counts)} {marker} markers, and comes with {len(items)} {kind} items.")
    for index, (row, count) in enumerate(zip(rows, counts, strict=True)):
        if len(row) != count:
            raise InputError(f"Prompt {index} has {count} {marker} markers, and comes with {len(row)} {kind} items.")
    return rows


def split_media(messages: Messages, spare: dict[str, list] | None = None) -> tuple[Messages, dict[str, list]]:
    """The messages with bare media parts, and the media of each kind in order. `spare` serves parts that hold none."""
    bare, media, spare = [], defaultdict(list), {kind: list(items) for kind, items in (spare or {}).items()}
    for message in messages:
        parts = []
        for part in message["content"] if isinstance(message.get("content"), list) else []:
            kind = str(part.get("type") if isinstance(part, dict) else None).removesuffix("_url")
            if kind not in (*KINDS, "text"):
                raise InputError(f"A part of a message needs the type text, image, video or audio, not {kind}.")
            parts.append({"type": "text", "text": part.get("text") or ""} if kind == "text" else {"type": kind})
            sources = [part[key] for key in (kind, "path", "url", "bytes", f"{kind}_url") if part.get(key) is not None]
            if kind != "text" and (sources := sources or [spare[kind].pop(0) for _ in spare.get(kind, [])[:1]]):
                media[kind].append(sources[0].get("url", sources[0]) if isinstance(sources[0], dict) else sources[0])
        bare.append(message | {"content": parts} if parts else message)
    return bare, media


class OmniProcessor(ProcessorMixin):
    """A subclass says how large each kind of media becomes, and which tokens stand for it."""

    image_token: str
    video_token: str
    audio_token: str
    other_tokens: tuple[str, ...]

    def __init__(
        self,
        image_processor: Any = None,
        video_processor: Any = None,
        tokenizer: Any = None,
        feature_extractor: Any = None,
        chat_template: str | None = None,
    ) -> None:
        parts = {
            "image_processor": image_processor,
            "video_processor": video_processor,
            "feature_extractor": feature_extractor,
        }
        parts = {name: part or self._released(name) for name, part in parts.items() if name in self.get_attributes()}
        super().__init__(**parts, tokenizer=tokenizer, chat_template=chat_template or tokenizer.chat_template)

    def __call__(
        self, images: Any = None, text: Any = None, videos: Any = None, audio: Any = None, **kwargs: Any
    ) -> BatchFeature:
        """Model inputs for prompts that hold a marker for each item of media.

        Text options are the tokenizer's, and never touch media: a prompt is refused if truncation would cut into any.

        Args:
            images: One item, a list for all prompts, or a list (or None) for each prompt. So are `videos` and `audio`.
            kwargs: Any of `OPTIONS`. `sampling_rate` is that of bare arrays, and `video_metadata` gives the `fps` of
                bare frames. `fps` and `num_frames` say how many frames to keep.
        """
        options, texts = _options(kwargs), [text] if isinstance(text, str) else text
        if not texts:
            raise InputError("The processor needs text, with a marker for each item of media.")
        bos = self.tokenizer.bos_token
        tokens = [
            encode(self.tokenizer, x, options.get("add_special_tokens", not (bos and x.startswith(bos)))) for x in texts
        ]
        given, media = {"image": images, "video": videos, "audio": audio}, {}
        for kind, (marker, id) in self._markers().items():
            media[kind] = _by_row(kind, given[kind], [ids.count(id) for ids, _ in tokens], marker)
        by_row = [{kind: media[kind][row] for kind in KINDS} for row in range(len(texts))]
        return self._batch(list(zip(tokens, by_row, strict=True)), options)

    def apply_chat_template(
        self,
        conversation: Any,
        chat_template: str | None = None,
        tokenize: bool = False,
        return_dict: bool = False,
        return_assistant_tokens_mask: bool = False,
        **kwargs: Any,
    ) -> Any:
        """As in Transformers, with media read by our loader. The assistant's mask needs no markup in the template."""
        options = _options({key: kwargs.pop(key) for key in (*OPTIONS, "processor_kwargs") if key in kwargs})
        kwargs["chat_template"] = self._resolve_chat_template(chat_template)
        is_batch = not isinstance(conversation[0], dict)
        chats = [split_media(getattr(x, "messages", x)) for x in (conversation if is_batch else [conversation])]
        texts = [render(self.tokenizer, messages, **kwargs) for messages, _ in chats]
        if not tokenize:
            return texts if is_batch else texts[0]
        spoken = None
        if return_assistant_tokens_mask:
            kwargs.pop("add_generation_prompt", None)
            versions = [list(spoken_versions(self.tokenizer, messages, **kwargs)) for messages, _ in chats]
            spoken = [
                [x for start, _, spans in found if text.startswith(start) for x in spans]
                for text, found in zip(texts, versions, strict=True)
            ]
        rows = [(encode(self.tokenizer, text), media) for text, (_, media) in zip(texts, chats, strict=True)]
        batch = self._batch(rows, options, spoken)
        return batch if return_dict else batch["input_ids"]

    def collate(self, samples: list[dict[str, Any]], **kwargs: Any) -> dict[str, Tensor]:
        """A `data_collator` for `Trainer`, with labels on the assistant's turns. Samples may differ in modalities.

        Args:
            samples: Each has `messages`, or else `text` to learn whole. Media stands in the messages' parts, or in the
                sample's `images`, `videos` and `audio`.
            kwargs: As for a call of the processor.
        """
        rows: list[tuple[Any, dict]] = []
        spoken = []
        for sample in samples:
            if sample.get("messages") is None:
                ids, ends = encode(
                    self.tokenizer,
                    render(self.tokenizer, [{"content": sample["text"]}], "{{ messages[0].content }}"),
                    True,
                )
                rows.append(((ids, ends), {}))
                spoken.append([range(1, len(sample["text"]) + 1)])
                continue
            spare = {
                kind: _items(kind, sample.get(key))
                for kind, key in zip(KINDS, ("images", "videos", "audio"), strict=True)
            }
            messages, template = sample["messages"], self._resolve_chat_template(None)
            options = {"chat_template": template, "tools": sample.get("tools")}
            if not (versions := list(spoken_versions(self.tokenizer, split_media(messages)[0], **options))):
                raise InputError('A conversation has no "assistant" reply to learn from.')
            for text, length, spans in versions:
                rows.append((encode(self.tokenizer, text), split_media(messages[:length], spare)[1]))
                spoken.append(spans)
        batch = self._batch(
            rows, {"padding": True, "padding_side": "right"} | _options(kwargs) | {"return_tensors": "pt"}, spoken
        )
        labels = batch["input_ids"].masked_fill(batch.pop("assistant_masks") == 0, IGNORED)
        return {**batch, "labels": labels.masked_fill(batch["attention_mask"].cumsum(-1) == 1, IGNORED)}

    def _markers(self) -> dict[str, tuple[str, int]]:
        added = self.tokenizer.added_tokens_encoder
        return {kind: (marker := getattr(self, f"{kind}_token"), added.get(marker, -1)) for kind in KINDS}

    def _batch(self, prompts: list[tuple[Any, dict]], options: Options, spoken: Any = None) -> BatchFeature:
        tensors: dict[str, list] = defaultdict(list)
        metadata = iter(options.get("video_metadata", []))
        rows = [
            self._expand(tokens, media, tensors, options | {"video_metadata": metadata}) for tokens, media in prompts
        ]
        if options.get("truncation") not in (None, False, "do_not_truncate"):
            rows = [self._truncate(row, options.get("max_length", self.tokenizer.model_max_length)) for row in rows]
        padding = {"padding": False, "padding_side": self._padding_side()} | {
            key: options[key] for key in PADDING if key in options
        }
        if padding["padding"] != "max_length":
            padding.pop("max_length", None)
        data = dict(self.tokenizer.pad({"input_ids": [row.ids for row in rows]}, verbose=False, **padding))
        if spoken is not None:
            data["assistant_masks"] = []
            for row, spans, padded in zip(rows, spoken, data["input_ids"], strict=True):
                mask = [int(any(end in span for span in spans)) for end in row.ends]
                gap = [0] * (len(padded) - len(row.ids))
                data["assistant_masks"].append(gap + mask if padding["padding_side"] == "left" else mask + gap)
        for name, values in tensors.items():
            if name in self._audio_names():  # padded along their last axis
                data[name] = pad_sequence([x.movedim(-1, 0) for x in values], batch_first=True).movedim(1, -1)
            else:
                data[name] = torch.cat(values)
        return BatchFeature(data, tensor_type=options.get("return_tensors"))

    def _expand(self, tokens: Any, media: dict, tensors: dict[str, list], options: Options) -> Row:
        """Load each item, add its tensors to `tensors`, and put its tokens in place of its marker."""
        (ids, ends), row, markers = tokens, Row(), self._markers()
        for kind, (marker, id) in markers.items():
            _by_row(kind, [media.get(kind, [])], [ids.count(id)], marker)
        waiting = {id: (kind, iter(media.get(kind, []))) for kind, (_, id) in markers.items()}
        for id, end in zip(ids, ends, strict=True):
            tokens = [id]
            if id in waiting:
                kind, sources = waiting[id]
                text = getattr(self, f"_read_{kind}")(next(sources), tensors, options)
                if absent := [
                    x for x in self.other_tokens if x in text and x not in self.tokenizer.added_tokens_encoder
                ]:
                    raise InputError(f"The tokenizer lacks {absent[0]}, and would spell it out as text.")
                tokens, end = encode(self.tokenizer, text)[0], 0  # at offset 0, no reply holds it
                row.spans.append(range(len(row.ids), len(row.ids) + len(tokens)))
            row.ids += tokens
            row.ends += [end] * len(tokens)
        return row

    def _truncate(self, row: Row, length: int) -> Row:
        kept = range(len(row.ids))[slice(-length, None) if self.tokenizer.truncation_side == "left" else slice(length)]
        # Where the template writes the delimiters, they belong to the media too.
        delimiters = {self.tokenizer.added_tokens_encoder.get(token) for token in self.other_tokens}
        needed = [at for at, id in enumerate(row.ids) if id in delimiters] + [
            x for span in row.spans for x in (span[0], span[-1])
        ]
        if not all(at in kept for at in needed):
            raise InputError(
                f"Truncating to {length:,} tokens would cut media, which spans tokens {min(needed):,} to "
                f"{max(needed):,} of {len(row.ids):,}. Allow more tokens, or make the media smaller."
            )
        return Row(row.ids[kept.start : kept.stop], row.ends[kept.start : kept.stop])

    def _resized(self, picture: Any, video: bool, options: Options) -> Any:
        # By Pillow, as the serving engines do. Torchvision's filters differ by up to 50 of 255 levels.
        height, width = self._size(picture.height, picture.width, video, options)
        return picture.resize((width, height), (self.video_processor if video else self.image_processor).resample)

    def _read_image(self, source: Any, tensors: dict[str, list], options: Options) -> str:
        picture = self._resized(load_image(source), False, options)
        inputs = self.image_processor(picture, do_resize=False, return_tensors="pt")
        return self._image_text(
            self._keep(inputs, tensors)["image_grid_thw"].prod().item() // self.image_processor.merge_size**2
        )

    def _read_video(self, source: Any, tensors: dict[str, list], options: Options) -> str:
        video = self._load_video(source, options)
        frames, processor = torch.from_numpy(np.array(video.frames)).permute(0, 3, 1, 2), self.video_processor
        quiet = {"cap_pixels_per_frame": False} if hasattr(processor, "cap_pixels_per_frame") else {}
        inputs = processor(
            frames,
            do_resize=False,
            do_sample_frames=False,
            input_data_format="channels_first",
            return_tensors="pt",
            **quiet,
        )
        groups, rows, columns = self._keep(inputs, tensors)["video_grid_thw"][0].tolist()
        sound = self._sound_of(source, tensors, options)
        return self._video_text(video, groups, rows * columns // processor.merge_size**2, sound, tensors)

    def _load_video(self, source: Any, options: Options) -> Video:
        stated = next(options["video_metadata"], None)
        fps = stated.get("fps") if isinstance(stated, dict) else getattr(stated, "fps", None)
        choose = partial(self._frames, options=options)
        return load_video(source, choose, lambda x: self._resized(x, True, options), fps)

    def _sound_of(self, video: Any, tensors: dict[str, list], options: Options) -> int | None:
        """The tokens of a video's sound, if it has any and that is asked for."""
        source = (
            video.get("audio") if isinstance(video, dict) and "frames" in video else video if is_file(video) else None
        )
        if source is None or not options.get("load_audio_from_video", options.get("use_audio_in_video")):
            return None
        samples = load_audio(source, self.feature_extractor.sampling_rate, optional=True)
        return None if samples is None else self._keep_audio(samples, tensors)

    def _read_audio(self, source: Any, tensors: dict[str, list], options: Options) -> str:
        samples = load_audio(source, self.feature_extractor.sampling_rate, options.get("sampling_rate"))
        return self._audio_text(self._keep_audio(samples, tensors))

    def _keep(self, inputs: Any, tensors: dict[str, list]) -> Any:
        for name, value in inputs.items():
            if isinstance(value, Tensor):
                tensors[name].append(value)
        return inputs

    def _keep_audio(self, samples: Any, tensors: dict[str, list]) -> int:
        self._keep(dict(zip(self._audio_names(), self._audio_tensors(samples), strict=True)), tensors)
        return self._audio_tokens(len(samples))

    def _get_num_multimodal_tokens(
        self, image_sizes: Any = (), video_sizes: Any = (), audio_lengths: Any = (), **kwargs: Any
    ) -> MultiModalData:
        """Markers for pictures (H, W), for videos (kept frames, H, W), and for sound of so many samples."""
        options, side = _options(kwargs), self.image_processor.patch_size * self.image_processor.merge_size
        pair = self.video_processor.temporal_patch_size

        def tokens(size: Any, video: bool) -> int:
            return int(np.prod(self._size(size[0], size[1], video, options))) // side**2

        images = [tokens(size, False) for size in image_sizes or ()]
        return MultiModalData(
            num_image_tokens=images,
            num_image_patches=[count * self.image_processor.merge_size**2 for count in images],
            num_video_tokens=[-(-frames // pair) * tokens(size, True) for frames, *size in video_sizes or ()],
            num_audio_tokens=[self._audio_tokens(length) for length in audio_lengths or ()],
        )

    def post_process_image_text_to_text(self, generated: Any, skip_special_tokens: bool = True, **kwargs: Any) -> Any:
        """The text of generated tokens, for `pipeline`."""
        return self.tokenizer.batch_decode(generated, skip_special_tokens=skip_special_tokens, **kwargs)

    def _padding_side(self) -> str:
        return self.tokenizer.padding_side

    def _released(self, part: str) -> Any:
        """A sub-processor with the released model's settings."""
        raise NotImplementedError

    def _size(self, height: int, width: int, video: bool, options: Options) -> tuple[int, int]:
        """The height and width to which a picture or frame is resized."""
        raise NotImplementedError

    def _frames(self, count: int, fps: float | None, options: Options) -> list[int]:
        """The frames to keep, in order."""
        raise NotImplementedError

    def _audio_names(self) -> tuple[str, str]:
        """The model's names for sound, and for its mask."""
        raise NotImplementedError

    def _audio_tensors(self, samples: np.ndarray) -> tuple[Tensor, Tensor]:
        """Those two for one clip, with time last."""
        raise NotImplementedError

    def _audio_tokens(self, samples: int) -> int:
        """The markers for a clip of so many samples."""
        raise NotImplementedError

    def _image_text(self, tokens: int) -> str:
        return self.image_token * tokens

    def _audio_text(self, tokens: int) -> str:
        return self.audio_token * tokens

    def _video_text(self, video: Video, groups: int, tokens: int, sound: int | None, tensors: dict[str, list]) -> str:
        """What stands for a video of `groups` frame pairs with `tokens` each, and for its `sound` tokens."""
        raise NotImplementedError
