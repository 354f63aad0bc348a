"""From a text or a conversation to the model's reply, for the commands, the endpoint handler and the demo page."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from ..base_chat import PLAIN_STOP, PLAIN_TEMPLATE, Messages, encode, encode_text, opening, render
from ..base_errors import InputError, require_positive
from ..utils.models import context_length, input_device, modalities, require_known, require_towers

COLDEST = 1e-5  # logits divided by less would overflow


class Prompter:
    """Turns prompts into model inputs. `processor` makes our processor, and is called only when there is media."""

    def __init__(
        self, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, processor: Callable[[], Any]
    ) -> None:
        self.config, self.tokenizer, self.processor = config, tokenizer, processor
        self.limit = context_length(config) or sys.maxsize
        self.turn_end = [PLAIN_STOP] * (tokenizer.chat_template or PLAIN_TEMPLATE).endswith(PLAIN_TEMPLATE)

    def __call__(self, prompt: str | Messages, **template_options: Any) -> dict[str, Tensor]:
        """One row: a text to go on with, or a conversation up to where the assistant speaks."""
        options: dict[str, Any] = template_options | {"add_generation_prompt": True}
        media = {}
        if not prompt:
            raise InputError("The prompt is empty.")
        if not (isinstance(prompt, str) or "developer" in str(self.tokenizer.chat_template)):  # OpenAI's newer word
            prompt = [x | {"role": "system"} if x["role"] == "developer" else x for x in prompt]
        if isinstance(prompt, str):
            ids = opening(self.tokenizer) + encode_text(self.tokenizer, prompt)
        elif require_towers(self.config, prompt):
            options |= {"load_audio_from_video": "audio" in modalities(self.config), "return_tensors": "pt"}
            media = dict(self.processor().apply_chat_template(prompt, tokenize=True, return_dict=True, **options))
            ids = media["input_ids"][0].tolist()
        else:
            ids = encode(self.tokenizer, render(self.tokenizer, prompt, **options))[0]
        require_known(max(ids), self.config)
        if len(ids) >= self.limit:
            raise InputError(f"The prompt has {len(ids):,} tokens, and the model reads at most {self.limit:,} in all.")
        return media | {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}


def settled(text: str, stops: list[str], ended: bool) -> str:
    """The text before any stop string. Until it has `ended`, what may be the start of one is held back."""
    if found := [text.index(stop) for stop in stops if stop in text]:
        return text[: min(found)]
    held = [n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n]) and not ended]
    return text[: len(text) - max(held, default=0)]


class Reply(TextStreamer):
    """Collects the new `text` and passes it on as it comes, holding back what may be the start of a stop string."""

    inputs: dict[str, Tensor]
    ids: Tensor  # the prompt's and the new ones, [1, tokens]
    parser: Any = None

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, show: Callable[[str], None], stops: list[str], strip: bool
    ) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.show, self.stops, self.strip, self.received, self.text = show, stops, strip, "", ""

    def parse(self, prompt: Tensor) -> None:
        """Keep only the reply's content, if the tokenizer's `response_template` says how to tell that from the rest."""
        if getattr(self.tokenizer, "response_template", None):
            self.parser = self.tokenizer.get_response_parser(prefix=self.tokenizer.decode(prompt))
            self.decode_kwargs["skip_special_tokens"] = False

    def _content(self, text: str, stream_end: bool) -> str:
        events = list(self.parser.feed(text))
        with suppress(ValueError):  # a reply that is cut short may lack a part, or end inside a tool call
            events += self.parser.finalize()[1] if stream_end else []
        text = "".join(x["text"] for x in events if (x["type"], x["field"]) == ("region_chunk", "content"))
        return reduce(lambda text, token: text.replace(token, ""), self.tokenizer.all_special_tokens, text)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.received += text if self.parser is None else self._content(text, stream_end)
        text = settled(self.received.lstrip(" ") if self.strip else self.received, self.stops, stream_end)
        self.show(text[len(self.text) :])
        self.text = max(self.text, text, key=len)


class TextGenerator:
    """A loaded model that answers prompts."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, processor: Callable[[], Any]
    ) -> None:
        self.model, self.tokenizer, self.prompter = model, tokenizer, Prompter(model.config, tokenizer, processor)

    def reply(
        self,
        prompt: str | Messages,
        show: Callable[[str], None] = lambda text: None,
        *,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        stop: list[str] | None = None,
        **options: Any,
    ) -> Reply:
        """Generate, calling `show` with each new piece of text. Temperature 0 is greedy. `options` go to `generate`."""
        require_positive(max_new_tokens=max_new_tokens, temperature=temperature or None)
        turn_end = [] if isinstance(prompt, str) else self.prompter.turn_end
        reply = Reply(self.tokenizer, show, [*(stop or []), *turn_end], strip=bool(turn_end))
        reply.inputs = {name: x.to(input_device(self.model)) for name, x in self.prompter(prompt).items()}
        if not isinstance(prompt, str):
            reply.parse(reply.inputs["input_ids"][0])
        padding = self.model.generation_config.pad_token_id
        if self.model.generation_config.eos_token_id is None:
            options.setdefault("eos_token_id", self.tokenizer.eos_token_id)
        reply.ids = self.model.generate(
            **reply.inputs,
            max_new_tokens=min(max_new_tokens, self.prompter.limit - reply.inputs["input_ids"].shape[1]),
            pad_token_id=self.tokenizer.eos_token_id if padding is None else padding,
            streamer=reply,
            **(
                {"do_sample": True, "temperature": max(float(temperature), COLDEST)}
                if temperature
                else {"do_sample": False}
            ),
            **({"stop_strings": reply.stops, "tokenizer": self.tokenizer} if reply.stops else {}),
            **options,
        )
        return reply
