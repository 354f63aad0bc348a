"""Wraps one of Transformers' own processors, so that the commands and the endpoint can use it as they use ours.

That serves models such as SmolVLM, whose processor we do not implement. The wrapper adds three things: media goes
through our loaders, with their limits; a special token that a user typed stays text; and `collate` makes labels.
"""

import difflib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import ProcessorMixin

from ..base_chat import RenderedChat, encode, encode_text, render
from ..base_conversation import Conversation, MediaKind, Messages
from ..base_errors import InputError, as_input_error
from ..base_loss import IGNORED
from ..base_replies import ChatVersion, ReplyFinder
from ..omni_arguments import ARGUMENT_NAMES, MediaByKind, separate_media
from ..omni_media import MediaSource, Picture, load_audio, load_image, load_video

VIDEO_FRAMES = 8
MAX_FRAME_SIZE = (1024, 1024)
SUB_PROCESSOR_NAMES = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
# Callers pass these to our own processors. Here the result is always a dict of tensors, and videos have no sound.
FIXED_OPTIONS = ("tokenize", "return_dict", "return_tensors", "load_audio_from_video")


class EscapedPrompt(NamedTuple):
    """A prompt in which EOS stands in for each special token that a user typed.

    A stock processor would act on a typed token, for instance by expecting a picture for it. It leaves EOS alone.
    """

    text: str
    typed_tokens: list[str | None]  # for each EOS in `text`, the token that it stands for, or None if it is a real one


class StockProcessor:
    """Has the `apply_chat_template` and `collate` that the commands call on our own processors."""

    def __init__(self, processor: ProcessorMixin) -> None:
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.template = processor.chat_template if isinstance(processor.chat_template, str) else None

    def apply_chat_template(self, messages: Messages, **options: Any) -> dict[str, Tensor]:
        """The model's inputs for one conversation. `options` go to the chat template."""
        template_options = {name: value for name, value in options.items() if name not in FIXED_OPTIONS}
        bare_messages, media = separate_media(messages)
        text = render(self.tokenizer, bare_messages, self.template, **template_options)
        return self._make_batch([text], [media])

    def collate(self, samples: list[dict[str, Any]], **options: Any) -> dict[str, Tensor]:
        """A batch of conversations, padded on the right, with labels on the assistant's turns."""
        # A template that rewrites earlier replies gives a row for each version of the conversation.
        finder = ReplyFinder(self.tokenizer, self.template)
        versions = []
        media = []
        for sample in samples:
            bare_messages = separate_media(sample["messages"]).messages
            conversation = Conversation(bare_messages, sample.get("tools"), sample.get("chat_template_kwargs") or {})
            for version in finder.versions(conversation):
                versions.append(version)
                media.append(separate_media(sample["messages"][: version.message_count]).media)

        batch = self._make_batch([version.text for version in versions], media)
        labels = [self._labels(version, ids) for version, ids in zip(versions, batch["input_ids"], strict=True)]
        batch["labels"] = torch.stack(labels)
        return batch

    def _labels(self, version: ChatVersion, input_ids: Tensor) -> Tensor:
        """The labels of one row.

        The replies are known only in the text, where an item of media is one placeholder. The processor has expanded
        those in its own way, so a diff finds where the text's tokens now stand.
        """
        text_tokens = encode(self.tokenizer, version.text)
        matcher = difflib.SequenceMatcher(None, text_tokens.ids, input_ids.tolist(), autojunk=False)
        reply_positions = []
        for text_start, row_start, length in matcher.get_matching_blocks():
            for offset in range(length):
                end = text_tokens.ends[text_start + offset]
                if any(end in span for span in version.spans):
                    reply_positions.append(row_start + offset)
        labels = torch.full_like(input_ids, IGNORED)
        labels[reply_positions] = input_ids[reply_positions]
        return labels

    def _make_batch(self, texts: list[RenderedChat], media: list[MediaByKind]) -> dict[str, Tensor]:
        prompts = self._escape_typed_tokens(texts)
        media_arguments = self._load_media(media)
        with as_input_error("The model's processor"):
            outputs = self.processor(
                text=[prompt.text for prompt in prompts],
                **media_arguments,
                padding=len(prompts) > 1,
                padding_side="right",
                add_special_tokens=False,
                return_tensors="pt",
            )
        batch = dict(outputs)
        if any(any(prompt.typed_tokens) for prompt in prompts):
            self._spell_out_typed_tokens(batch, prompts)
        return batch

    def _escape_typed_tokens(self, texts: Iterable[RenderedChat]) -> list[EscapedPrompt]:
        eos_token = self.tokenizer.eos_token
        special_tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        special_tokens.sort(key=len, reverse=True)  # one may begin with another, and the longer must match
        pattern = re.compile("|".join(map(re.escape, special_tokens)))

        prompts = []
        for text in texts:
            pieces = []
            typed_tokens: list[str | None] = []
            copied_up_to = 0
            for match in pattern.finditer(text):
                was_typed = match[0] != text.masked[match.start() : match.end()]
                if was_typed:
                    pieces += [text[copied_up_to : match.start()], eos_token]
                    copied_up_to = match.end()
                    typed_tokens.append(match[0])
                elif match[0] == eos_token:
                    typed_tokens.append(None)
            pieces.append(text[copied_up_to:])
            prompts.append(EscapedPrompt("".join(pieces), typed_tokens))
        return prompts

    def _spell_out_typed_tokens(self, batch: dict[str, Tensor], prompts: list[EscapedPrompt]) -> None:
        """In place, replace each EOS that stands for a typed token by the ordinary tokens that spell that token."""
        eos_id = self.tokenizer.eos_token_id
        rows = []
        origins = []  # for each row, the position in the old row from which each new token comes
        for old_ids, prompt in zip(batch["input_ids"].tolist(), prompts, strict=True):
            unread = list(prompt.typed_tokens)
            new_ids: list[int] = []
            origin = []
            for position, token_id in enumerate(old_ids):
                typed = unread.pop(0) if token_id == eos_id and unread else None  # any further EOS is padding
                spelling = encode_text(self.tokenizer, typed) if typed else [token_id]
                new_ids += spelling
                origin += [position] * len(spelling)
            rows.append(torch.tensor(new_ids))
            origins.append(torch.tensor(origin))

        # Masks and token types have a value for each token, so they must grow in the same way.
        for name, values in list(batch.items()):
            is_mask_or_types = name.endswith(("attention_mask", "type_ids")) and "pixel" not in name
            if is_mask_or_types and values.shape == batch["input_ids"].shape:
                grown = [row[row_origin] for row, row_origin in zip(values, origins, strict=True)]
                batch[name] = pad_sequence(grown, batch_first=True)
        batch["input_ids"] = pad_sequence(rows, batch_first=True, padding_value=eos_id)

    def _load_media(self, media_by_prompt: list[MediaByKind]) -> dict[str, Any]:
        """The stock processor's arguments for media. It takes sound in one flat list, and the rest by prompt."""
        arguments: dict[str, Any] = {}
        for kind, name in ARGUMENT_NAMES.items():
            if not any(media[kind] for media in media_by_prompt):
                continue
            arguments[name] = []
            for media in media_by_prompt:
                items = [self._load_item(kind, source) for source in media[kind]]
                if kind == "audio":
                    arguments[name] += items
                else:
                    arguments[name].append(items)
        if "videos" in arguments:
            arguments["do_sample_frames"] = False  # the frames have been chosen already
        return arguments

    def _load_item(self, kind: MediaKind, source: MediaSource) -> Picture | np.ndarray:
        sub_processor = getattr(self.processor, SUB_PROCESSOR_NAMES[kind], None)
        if sub_processor is None:
            raise InputError(f"This model takes no {kind}.")
        if kind == "image":
            return load_image(source)
        if kind == "audio":
            return load_audio(source, sub_processor.sampling_rate)
        return np.array(load_video(source, _evenly_spaced_frames, _shrink_frame).frames)


def _evenly_spaced_frames(count: int, fps: float | None) -> list[int]:
    return np.linspace(0, count - 1, VIDEO_FRAMES).astype(int).tolist()


def _shrink_frame(frame: Picture) -> Picture:
    frame.thumbnail(MAX_FRAME_SIZE)
    return frame
