"""Lets the commands use any of Transformers' own processors as they use ours."""

import difflib
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import ProcessorMixin

from ..base_chat import Messages, Rendered, encode, encode_text, render, spoken_versions
from ..base_errors import InputError, blaming
from ..base_loss import IGNORED
from ..omni_media import load_audio, load_image, load_video
from ..omni_processing import split_media

FRAMES = 8  # of a video, spread evenly over it
ARGUMENTS = {"image": "images", "video": "videos", "audio": "audio"}
PARTS = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}


class StockProcessor:
    """Media goes through our loaders with their limits, and a special token that a user typed stays text."""

    def __init__(self, processor: ProcessorMixin) -> None:
        self.processor, self.tokenizer = processor, processor.tokenizer
        self.template = processor.chat_template if isinstance(processor.chat_template, str) else None

    def apply_chat_template(self, messages: Messages, **options: Any) -> dict[str, Tensor]:
        """The model's inputs for one conversation."""
        for ours in ("tokenize", "return_dict", "return_tensors", "load_audio_from_video"):
            options.pop(ours, None)
        bare, media = split_media(messages)
        return self._inputs([render(self.tokenizer, bare, self.template, **options)], [media])

    def collate(self, samples: list[dict[str, Any]], **options: Any) -> dict[str, Tensor]:
        """A batch of conversations, padded on the right, with labels on the assistant's turns."""
        versions = [
            (text, split_media(x["messages"][:length])[1], spans)
            for x in samples
            for text, length, spans in spoken_versions(
                self.tokenizer, split_media(x["messages"])[0], chat_template=self.template, tools=x.get("tools")
            )
        ]
        batch = self._inputs([text for text, _, _ in versions], [media for _, media, _ in versions])
        batch["labels"] = torch.full_like(batch["input_ids"], IGNORED)
        for (text, _, spans), expanded, labels in zip(versions, batch["input_ids"], batch["labels"], strict=True):
            ids, ends = encode(self.tokenizer, text)  # with one marker where the processor has put many
            for old, new, count in difflib.SequenceMatcher(None, ids, expanded.tolist(), False).get_matching_blocks():
                spoken = [new + n for n in range(count) if any(ends[old + n] in span for span in spans)]
                labels[spoken] = expanded[spoken]
        return batch

    def _inputs(self, texts: list[Rendered], media: list[dict[str, list]]) -> dict[str, Tensor]:
        # The processor would act on a typed token, so an end token stands in for it until afterwards.
        special = (x.content for x in self.tokenizer.added_tokens_decoder.values() if x.special)
        pattern, end = re.compile("|".join(map(re.escape, sorted(special, key=len)[::-1]))), self.tokenizer.eos_token
        prompts, typed = [], []
        for text in texts:
            found = {x.start(): x[0] for x in pattern.finditer(text) if x[0] != text.frame[x.start() : x.end()]}
            prompts.append(pattern.sub(lambda x, found=found: end if x.start() in found else x[0], text))  # type: ignore[misc]
            typed.append([found.get(x.start()) for x in pattern.finditer(text) if x.start() in found or x[0] == end])
        kinds = [kind for kind in ARGUMENTS if any(own.get(kind) for own in media)]
        given = {ARGUMENTS[kind]: [[self._load(kind, x) for x in own.get(kind, [])] for own in media] for kind in kinds}
        if "audio" in given:
            given["audio"] = [clip for clips in given["audio"] for clip in clips]
        options = {"padding": len(texts) > 1, "padding_side": "right", "add_special_tokens": False}
        with blaming("The model's processor"):
            options |= {"do_sample_frames": False} if "videos" in given else {}
            batch = dict(self.processor(text=prompts, **given, **options, return_tensors="pt"))
        return self._spelt_out(batch, typed) if any(map(any, typed)) else batch

    def _spelt_out(self, batch: dict[str, Tensor], typed: list[list[str | None]]) -> dict[str, Tensor]:
        rows, sources = [], []
        for ids, words in zip(batch["input_ids"].tolist(), map(iter, typed), strict=True):
            texts = (next(words, None) if id == self.tokenizer.eos_token_id else None for id in ids)
            pieces = [encode_text(self.tokenizer, text) if text else [id] for id, text in zip(ids, texts, strict=True)]
            rows.append(torch.tensor([id for piece in pieces for id in piece]))
            sources.append(torch.tensor([at for at, piece in enumerate(pieces) for _ in piece]))
        for name in [name for name in batch if name.endswith(("attention_mask", "type_ids")) and "pixel" not in name]:
            if batch[name].shape == batch["input_ids"].shape:
                batch[name] = pad_sequence([x[at] for x, at in zip(batch[name], sources, strict=True)], True)
        return batch | {"input_ids": pad_sequence(rows, True, self.tokenizer.eos_token_id)}

    def _load(self, kind: str, source: Any) -> Any:
        if (part := getattr(self.processor, PARTS[kind], None)) is None:
            raise InputError(f"This model takes no {kind}.")
        if kind != "video":
            return load_image(source) if kind == "image" else load_audio(source, part.sampling_rate)
        video = load_video(source, lambda count, fps: np.linspace(0, count - 1, FRAMES).astype(int).tolist(), _small)
        return np.array(video.frames)


def _small(frame: Any) -> Any:
    frame.thumbnail((1024, 1024))
    return frame
