"""The base of our processors, which turn prompts or conversations with media into a model's inputs.

A prompt has one marker, a placeholder token, for each item: each picture, video or sound. The processor loads the item,
adds its tensors to the batch, and expands the marker into as many as the model makes features for it, along with any
delimiters and timestamps. A subclass supplies what differs by model, in the methods at the end of `OmniProcessor`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    BaseImageProcessor,
    BaseVideoProcessor,
    BatchFeature,
    FeatureExtractionMixin,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.processing_utils import MultiModalData

from .base_chat import Encoded, RenderedChat, encode, render
from .base_conversation import MEDIA_KINDS, Conversation, MediaKind
from .base_errors import InputError
from .base_loss import IGNORED
from .base_replies import ReplyFinder
from .omni_arguments import (
    ARGUMENT_NAMES,
    OPTION_NAMES,
    MediaByKind,
    ProcessorOptions,
    list_items,
    match_to_markers,
    read_options,
    separate_media,
)
from .omni_media import MediaSource, Picture, Video, load_audio, load_image, load_soundtrack, load_video

SubProcessor: TypeAlias = BaseImageProcessor | BaseVideoProcessor | FeatureExtractionMixin
MediaTensors = dict[str, list[Tensor]]  # a defaultdict: for each argument of the model, the tensor of each item so far

NO_TOKEN_ID = -1  # for a marker that the tokenizer lacks


@dataclass
class Prompt:
    """One row of a batch, while each item still has a single marker."""

    tokens: Encoded
    media: MediaByKind
    reply_spans: list[range] = field(default_factory=list)  # the character offsets at which the replies' tokens end


@dataclass
class ExpandedPrompt:
    """One row of a batch, with each marker replaced by all the tokens of its item."""

    ids: list[int] = field(default_factory=list)
    in_reply: list[int] = field(default_factory=list)  # for each token, 1 if it belongs to a reply, or else 0
    media_spans: list[range] = field(default_factory=list)  # the tokens of each item


class VideoTokens(NamedTuple):
    """How many markers a video needs. The model reads its frames in groups, usually pairs."""

    groups: int
    per_group: int
    sound: int | None  # None if the video has no sound, or if that was not asked for


def _stated_frame_rates(options: ProcessorOptions) -> Iterator[float | None]:
    """The `fps` that the caller states for each video of the batch in turn, and then None for ever."""
    for metadata in options.get("video_metadata", []):
        yield metadata.get("fps") if isinstance(metadata, dict) else getattr(metadata, "fps", None)
    while True:
        yield None


def _append_tensors(outputs: Mapping[str, object], tensors: MediaTensors) -> None:
    for name, value in outputs.items():
        if isinstance(value, Tensor):
            tensors[name].append(value)


def _pad_last_axis(clips: list[Tensor]) -> Tensor:
    """Stack tensors whose last axis is time, with zeros after the shorter ones."""
    return pad_sequence([clip.movedim(-1, 0) for clip in clips], batch_first=True).movedim(1, -1)


class OmniProcessor(ProcessorMixin):
    """A subclass says how large each kind of media becomes, and which tokens stand for it."""

    # The markers.
    image_token: str
    video_token: str
    audio_token: str
    other_tokens: tuple[str, ...]  # the delimiters around and within media

    # The model's arguments for sound, and for the mask that is 0 at its padding.
    audio_input_name: str
    audio_mask_name: str

    def __init__(
        self,
        image_processor: BaseImageProcessor | None = None,
        video_processor: BaseVideoProcessor | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        feature_extractor: FeatureExtractionMixin | None = None,
        chat_template: str | None = None,
    ) -> None:
        if tokenizer is None:
            raise InputError(f"{type(self).__name__} needs a tokenizer.")
        given = {
            "image_processor": image_processor,
            "video_processor": video_processor,
            "feature_extractor": feature_extractor,
        }
        sub_processors = {}
        for name, sub_processor in given.items():
            if name in self.get_attributes():  # those that the subclass's own `__init__` names
                sub_processors[name] = sub_processor or self._default_sub_processor(name)
        super().__init__(**sub_processors, tokenizer=tokenizer, chat_template=chat_template or tokenizer.chat_template)

    def __call__(
        self,
        images: MediaSource = None,
        text: str | Sequence[str] | None = None,
        videos: MediaSource = None,
        audio: MediaSource = None,
        **kwargs: Any,
    ) -> BatchFeature:
        """The model's inputs for prompts that hold a marker for each item of media.

        Text options are the tokenizer's, and never touch media: a prompt is refused if truncation would cut into any.

        Args:
            images: One item, a list for all prompts, or a list (or None) for each prompt. So are `videos` and `audio`.
            kwargs: Any of `ProcessorOptions`. `sampling_rate` is that of bare arrays, and `video_metadata` gives the
                `fps` of bare frames. `fps` and `num_frames` say how many frames to keep.
        """
        options = read_options(kwargs)
        texts = [text] if isinstance(text, str) else text
        if not texts:
            raise InputError("The processor needs text, with a marker for each item of media.")

        prompts = []
        for prompt_text in texts:
            add_special_tokens = options.get("add_special_tokens", not self._has_bos(prompt_text))
            tokens = encode(self.tokenizer, prompt_text, add_special_tokens)
            prompts.append(Prompt(tokens, media={}))

        for kind, media in zip(MEDIA_KINDS, (images, videos, audio), strict=True):
            marker_counts = [prompt.tokens.ids.count(self._marker_id(kind)) for prompt in prompts]
            items_by_prompt = match_to_markers(kind, media, marker_counts, self._marker(kind))
            for prompt, items in zip(prompts, items_by_prompt, strict=True):
                prompt.media[kind] = items
        return self._make_batch(prompts, options)

    def apply_chat_template(
        self,
        conversation: Any,
        chat_template: str | None = None,
        tokenize: bool = False,
        return_dict: bool = False,
        return_assistant_tokens_mask: bool = False,
        **kwargs: Any,
    ) -> Any:
        """As in Transformers, but our loaders read the media, and the assistant's mask needs no markup in the template.

        `conversation` is a list of messages, or a batch of those. `kwargs` holds the processor's options, and whatever
        the template takes.
        """
        option_names = [name for name in kwargs if name in (*OPTION_NAMES, "processor_kwargs")]
        options = read_options({name: kwargs.pop(name) for name in option_names})
        template = self._resolve_chat_template(chat_template)
        is_batch = not isinstance(conversation[0], dict)
        chats = conversation if is_batch else [conversation]

        texts = []
        prompts = []
        for chat in chats:
            messages, media = separate_media(getattr(chat, "messages", chat))  # `pipeline` wraps them in a `Chat`
            text = render(self.tokenizer, messages, template, **kwargs)
            texts.append(text)
            if tokenize:
                prompt = Prompt(encode(self.tokenizer, text), media)
                if return_assistant_tokens_mask:
                    finder = ReplyFinder(self.tokenizer, template)
                    prompt.reply_spans = finder.spans_in(text, Conversation.from_options(messages, **kwargs))
                prompts.append(prompt)

        if not tokenize:
            return texts if is_batch else texts[0]
        batch = self._make_batch(prompts, options, with_assistant_masks=return_assistant_tokens_mask)
        return batch if return_dict else batch["input_ids"]

    def collate(self, samples: list[dict[str, Any]], **kwargs: Any) -> dict[str, Tensor]:
        """A `data_collator` for `Trainer`, with labels on the assistant's turns. Samples may differ in modalities.

        Args:
            samples: Each has `messages`, or else a `text` that is learnt whole. Media stands in the messages' parts, or
                in the sample's `images`, `videos` and `audio`. The template gets `tools` and `chat_template_kwargs`.
            kwargs: As for a call of the processor.
        """
        finder = ReplyFinder(self.tokenizer, self._resolve_chat_template(None))
        prompts = []
        for sample in samples:
            if sample.get("messages") is None:
                prompts.append(self._text_prompt(sample["text"]))
            else:
                prompts += self._conversation_prompts(sample, finder)

        options = read_options(kwargs)
        options.setdefault("padding", True)
        options.setdefault("padding_side", "right")
        options["return_tensors"] = "pt"
        batch = self._make_batch(prompts, options, with_assistant_masks=True)

        labels = batch["input_ids"].masked_fill(batch.pop("assistant_masks") == 0, IGNORED)
        is_first_token = batch["attention_mask"].cumsum(-1) == 1  # nothing but padding could predict it
        return {**batch, "labels": labels.masked_fill(is_first_token, IGNORED)}

    def _text_prompt(self, text: str) -> Prompt:
        """A text that is learnt whole. Its special tokens count, except for markers, since it has no media."""
        rendered = RenderedChat(text)
        rendered.masked = text
        for marker in map(self._marker, MEDIA_KINDS):
            rendered.masked = rendered.masked.replace(marker, "x" * len(marker))
        tokens = encode(self.tokenizer, rendered, add_special_tokens=not self._has_bos(text))
        return Prompt(tokens, media={}, reply_spans=[range(1, len(text) + 1)])

    def _conversation_prompts(self, sample: dict[str, Any], finder: ReplyFinder) -> list[Prompt]:
        """Usually one prompt. If the template rewrites earlier replies, there is one for each version of the text."""
        columns = {kind: list_items(kind, sample.get(name)) for kind, name in ARGUMENT_NAMES.items()}
        conversation = Conversation(
            separate_media(sample["messages"]).messages,
            tools=sample.get("tools"),
            template_options=sample.get("chat_template_kwargs") or {},
        )
        prompts = []
        for version in finder.versions(conversation):
            media = separate_media(sample["messages"][: version.message_count], columns).media
            prompts.append(Prompt(encode(self.tokenizer, version.text), media, version.spans))
        if not prompts:
            raise InputError('A conversation has no "assistant" reply to learn from.')
        return prompts

    def post_process_image_text_to_text(
        self, generated: Tensor | list[list[int]], skip_special_tokens: bool = True, **kwargs: Any
    ) -> list[str]:
        """The text of generated tokens, for `pipeline`."""
        return self.tokenizer.batch_decode(generated, skip_special_tokens=skip_special_tokens, **kwargs)

    def _get_num_multimodal_tokens(
        self,
        image_sizes: Sequence[Sequence[int]] | None = None,
        video_sizes: Sequence[Sequence[int]] | None = None,
        audio_lengths: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> MultiModalData:
        """For serving engines: the markers for pictures (H, W), videos (kept frames, H, W) and sounds (samples)."""
        options = read_options(kwargs)
        merge_size = self.image_processor.merge_size
        pixels_per_token = (self.image_processor.patch_size * merge_size) ** 2

        def count_tokens(size: Sequence[int], is_video: bool) -> int:
            height, width = self._target_size(size[0], size[1], is_video, options)
            return int(height * width) // pixels_per_token

        image_tokens = [count_tokens(size, is_video=False) for size in image_sizes or ()]
        video_tokens = []
        for frames, *size in video_sizes or ():
            groups = math.ceil(frames / self.video_processor.temporal_patch_size)
            video_tokens.append(groups * count_tokens(size, is_video=True))
        return MultiModalData(
            num_image_tokens=image_tokens,
            num_image_patches=[count * merge_size**2 for count in image_tokens],
            num_video_tokens=video_tokens,
            num_audio_tokens=[self._audio_tokens(length) for length in audio_lengths or ()],
        )

    # From prompts to a batch

    def _has_bos(self, text: str) -> bool:
        """Whether the text begins with BOS already, as it does if a chat template wrote it."""
        bos_token = self.tokenizer.bos_token
        return bool(bos_token) and text.startswith(bos_token)

    def _marker(self, kind: MediaKind) -> str:
        return {"image": self.image_token, "video": self.video_token, "audio": self.audio_token}[kind]

    def _marker_id(self, kind: MediaKind) -> int:
        return self.tokenizer.added_tokens_encoder.get(self._marker(kind), NO_TOKEN_ID)

    def _make_batch(
        self, prompts: list[Prompt], options: ProcessorOptions, with_assistant_masks: bool = False
    ) -> BatchFeature:
        tensors: MediaTensors = defaultdict(list)
        frame_rates = _stated_frame_rates(options)
        rows = [self._expand_markers(prompt, tensors, options, frame_rates) for prompt in prompts]
        if options.get("truncation", False) not in (False, "do_not_truncate"):
            max_length = options.get("max_length", self.tokenizer.model_max_length)
            rows = [self._truncate(row, max_length) for row in rows]

        batch = self._pad(rows, options, with_assistant_masks)
        for name, items in tensors.items():
            is_sound = name in (self.audio_input_name, self.audio_mask_name)
            batch[name] = _pad_last_axis(items) if is_sound else torch.cat(items)
        return BatchFeature(batch, tensor_type=options.get("return_tensors"))

    def _expand_markers(
        self, prompt: Prompt, tensors: MediaTensors, options: ProcessorOptions, frame_rates: Iterator[float | None]
    ) -> ExpandedPrompt:
        """Load each item, add its tensors to `tensors`, and put its tokens in place of its marker."""
        kind_of_marker = {}
        unread = {}
        for kind in MEDIA_KINDS:
            marker_id = self._marker_id(kind)
            items = prompt.media.get(kind, [])
            match_to_markers(kind, [items], [prompt.tokens.ids.count(marker_id)], self._marker(kind))  # only to check
            kind_of_marker[marker_id] = kind
            unread[kind] = iter(items)

        row = ExpandedPrompt()
        for token_id, end in zip(prompt.tokens.ids, prompt.tokens.ends, strict=True):
            if token_id not in kind_of_marker:
                row.ids.append(token_id)
                row.in_reply.append(int(any(end in span for span in prompt.reply_spans)))
                continue

            kind = kind_of_marker[token_id]
            source = next(unread[kind])
            if kind == "image":
                media_text = self._read_image(source, tensors, options)
            elif kind == "video":
                media_text = self._read_video(source, tensors, options, next(frame_rates))
            else:
                media_text = self._read_audio(source, tensors, options)
            media_ids = self._encode_media_text(media_text)
            row.media_spans.append(range(len(row.ids), len(row.ids) + len(media_ids)))
            row.ids += media_ids
            row.in_reply += [0] * len(media_ids)  # media is never learnt, even within a reply
        return row

    def _encode_media_text(self, text: str) -> list[int]:
        for delimiter in self.other_tokens:
            if delimiter in text and delimiter not in self.tokenizer.added_tokens_encoder:
                raise InputError(f"The tokenizer lacks {delimiter}, and would spell it out as text.")
        return encode(self.tokenizer, text).ids

    def _truncate(self, row: ExpandedPrompt, max_length: int) -> ExpandedPrompt:
        """Keep at most `max_length` tokens, or refuse the row if that would drop any part of its media."""
        kept = slice(-max_length, None) if self.tokenizer.truncation_side == "left" else slice(max_length)
        kept_positions = range(len(row.ids))[kept]

        # Delimiters that the chat template wrote lie outside the spans, but belong to the media too.
        delimiter_ids = {self.tokenizer.added_tokens_encoder.get(token) for token in self.other_tokens}
        needed = [position for position, token_id in enumerate(row.ids) if token_id in delimiter_ids]
        for span in row.media_spans:
            needed += [span[0], span[-1]]
        if not all(position in kept_positions for position in needed):
            raise InputError(
                f"Truncating to {max_length:,} tokens would cut media, which spans tokens {min(needed):,} to "
                f"{max(needed):,} of {len(row.ids):,}. Allow more tokens, or make the media smaller."
            )
        return ExpandedPrompt(row.ids[kept], row.in_reply[kept])

    def _pad(self, rows: list[ExpandedPrompt], options: ProcessorOptions, with_assistant_masks: bool) -> dict[str, Any]:
        padding = options.get("padding", False)
        side = options.get("padding_side", self._default_padding_side())
        padded = self.tokenizer.pad(
            {"input_ids": [row.ids for row in rows]},
            padding=padding,
            padding_side=side,
            max_length=options.get("max_length") if padding == "max_length" else None,
            pad_to_multiple_of=options.get("pad_to_multiple_of"),
            return_attention_mask=options.get("return_attention_mask"),
            verbose=False,
        )
        batch = dict(padded)
        if with_assistant_masks:
            masks = []
            for row, padded_ids in zip(rows, batch["input_ids"], strict=True):
                zeros = [0] * (len(padded_ids) - len(row.ids))
                masks.append(zeros + row.in_reply if side == "left" else row.in_reply + zeros)
            batch["assistant_masks"] = masks
        return batch

    # Reading one item. Each `_read_*` adds the item's tensors to `tensors`, and returns the text for its marker.

    def _read_image(self, source: MediaSource, tensors: MediaTensors, options: ProcessorOptions) -> str:
        picture = self._resize(load_image(source), is_video=False, options=options)
        outputs = self.image_processor(picture, do_resize=False, return_tensors="pt")
        _append_tensors(outputs, tensors)
        patches = outputs["image_grid_thw"].prod().item()
        return self._image_text(patches // self.image_processor.merge_size**2)

    def _read_video(
        self, source: MediaSource, tensors: MediaTensors, options: ProcessorOptions, stated_fps: float | None
    ) -> str:
        video = self._load_video(source, options, stated_fps)
        frames = torch.from_numpy(np.array(video.frames)).permute(0, 3, 1, 2)
        settings = {"do_resize": False, "do_sample_frames": False, "input_data_format": "channels_first"}
        if hasattr(self.video_processor, "cap_pixels_per_frame"):
            settings["cap_pixels_per_frame"] = False  # nothing is resized here, but it warns unless this is set
        outputs = self.video_processor(frames, return_tensors="pt", **settings)
        _append_tensors(outputs, tensors)

        groups, rows, columns = outputs["video_grid_thw"][0].tolist()
        tokens = VideoTokens(
            groups=groups,
            per_group=rows * columns // self.video_processor.merge_size**2,
            sound=self._add_soundtrack(source, tensors, options),
        )
        return self._video_text(video, tokens, tensors)

    def _read_audio(self, source: MediaSource, tensors: MediaTensors, options: ProcessorOptions) -> str:
        samples = load_audio(source, self.feature_extractor.sampling_rate, options.get("sampling_rate"))
        return self._audio_text(self._add_clip(samples, tensors))

    def _resize(self, picture: Picture, is_video: bool, options: ProcessorOptions) -> Picture:
        # Pillow does it, as in the serving engines. Torchvision's filters differ from it by up to 50 of 255 levels.
        height, width = self._target_size(picture.height, picture.width, is_video, options)
        sub_processor = self.video_processor if is_video else self.image_processor
        return picture.resize((width, height), sub_processor.resample)

    def _load_video(self, source: MediaSource, options: ProcessorOptions, stated_fps: float | None) -> Video:
        choose = partial(self._choose_frames, options=options)
        resize = partial(self._resize, is_video=True, options=options)
        return load_video(source, choose, resize, stated_fps)

    def _add_soundtrack(self, video: MediaSource, tensors: MediaTensors, options: ProcessorOptions) -> int | None:
        """If the video's sound is asked for and it has any, add that to `tensors`, and return its number of markers."""
        if not options.get("load_audio_from_video", options.get("use_audio_in_video")):
            return None
        samples = load_soundtrack(video, self.feature_extractor.sampling_rate)
        return None if samples is None else self._add_clip(samples, tensors)

    def _add_clip(self, samples: np.ndarray, tensors: MediaTensors) -> int:
        """Add a sound to `tensors`, and return its number of markers."""
        values, mask = self._audio_tensors(samples)
        tensors[self.audio_input_name].append(values)
        tensors[self.audio_mask_name].append(mask)
        return self._audio_tokens(len(samples))

    # What a subclass supplies

    def _default_sub_processor(self, name: str) -> SubProcessor:
        """The "image_processor", "video_processor" or "feature_extractor" to use if none is given."""
        raise NotImplementedError

    def _default_padding_side(self) -> str:
        """Where padding goes if the call does not say."""
        return self.tokenizer.padding_side

    def _target_size(self, height: int, width: int, is_video: bool, options: ProcessorOptions) -> tuple[int, int]:
        """The height and width to which a picture or frame is resized."""
        raise NotImplementedError

    def _choose_frames(self, count: int, fps: float | None, options: ProcessorOptions) -> list[int]:
        """The indices of the frames to keep, in order, of a video that has `count` frames."""
        raise NotImplementedError

    def _audio_tensors(self, samples: np.ndarray) -> tuple[Tensor, Tensor]:
        """The model's input for one clip, and its mask. The last axis of both is time."""
        raise NotImplementedError

    def _audio_tokens(self, sample_count: int) -> int:
        """How many markers a clip needs."""
        raise NotImplementedError

    def _image_text(self, tokens: int) -> str:
        """The text for a picture that needs so many markers."""
        return self.image_token * tokens

    def _audio_text(self, tokens: int) -> str:
        """The text for a sound that needs so many markers."""
        return self.audio_token * tokens

    def _video_text(self, video: Video, tokens: VideoTokens, tensors: MediaTensors) -> str:
        """The text for a video and its sound. This may add to `tensors` what else the model must know of the video."""
        raise NotImplementedError
