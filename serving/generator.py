"""From a prompt to its reply, in one call of Transformers' `generate`.

`oblivion generate`, `chat` and `card`, the demo page and the endpoint's handler all answer in this way. The server has
many replies in progress at once, and uses engine.py.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from ..base_conversation import Messages
from ..base_errors import require_positive
from ..utils.models import input_device
from .prompts import ChatProcessor, ModelInputs, PromptEncoder
from .reply import Reply, StopFilter
from .sampling import MIN_TEMPERATURE, SEED_RANGE, Sampling

if TYPE_CHECKING:
    from transformers.utils.chat_parsing import ResponseParser


@dataclass(kw_only=True)
class GeneratedReply(Reply):
    """A reply with the tensors that made it, so that the model can be run on it again."""

    inputs: ModelInputs  # the prompt, on the model's device
    ids: Tensor  # the prompt's tokens and the new ones, [1, tokens]


class TextGenerator:
    """A loaded model that answers prompts. `get_processor` is called only for a prompt with media."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, get_processor: Callable[[], ChatProcessor]
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.encoder = PromptEncoder(model.config, tokenizer, get_processor)

    def reply(
        self, prompt: str | Messages, sampling: Sampling, on_text: Callable[[str], None] | None = None
    ) -> GeneratedReply:
        """Continue a text, or answer a conversation. `on_text` gets each new piece of text, which may be empty."""
        require_positive(max_new_tokens=sampling.max_new_tokens, temperature=sampling.temperature or None)
        if sampling.seed is not None:
            torch.manual_seed(sampling.seed % SEED_RANGE)
        device = input_device(self.model)
        inputs = {name: tensor.to(device) for name, tensor in self.encoder.encode(prompt).items()}
        prompt_ids = inputs["input_ids"][0]

        is_chat = not isinstance(prompt, str)
        turn_stops = self.encoder.turn_stops if is_chat else []
        stops = [*sampling.stop, *turn_stops]
        streamer = ReplyStreamer(self.tokenizer, StopFilter(stops, strip_leading_spaces=bool(turn_stops)), on_text)
        if is_chat:
            streamer.keep_only_content(prompt_ids)

        ids = self.model.generate(
            **inputs,
            max_new_tokens=min(sampling.max_new_tokens, self.encoder.context_length - len(prompt_ids)),
            streamer=streamer,
            **self._stopping_options(stops),
            **_sampling_options(sampling),
        )
        return GeneratedReply(text=streamer.text, inputs=inputs, ids=ids)

    def _stopping_options(self, stops: list[str]) -> dict[str, Any]:
        """The arguments of `generate` that end a reply. The tokenizer's EOS stands in for ids that the model lacks."""
        config = self.model.generation_config
        options: dict[str, Any] = {"pad_token_id": config.pad_token_id}
        if config.pad_token_id is None:
            options["pad_token_id"] = self.tokenizer.eos_token_id
        if config.eos_token_id is None:
            options["eos_token_id"] = self.tokenizer.eos_token_id
        if stops:
            options["stop_strings"] = stops
            options["tokenizer"] = self.tokenizer
        return options


def _sampling_options(sampling: Sampling) -> dict[str, Any]:
    """The arguments of `generate` that choose tokens. It is greedy unless `sampling` asks for more."""
    options: dict[str, Any] = sampling.config_overrides()
    temperature = options.pop("temperature", 1.0 if sampling.do_sample else 0.0)
    options["do_sample"] = temperature > 0 and sampling.do_sample is not False
    if options["do_sample"]:
        options["temperature"] = max(float(temperature), MIN_TEMPERATURE)
    if sampling.gates is not None:
        options["gates"] = sampling.gates
    return options


class ReplyStreamer(TextStreamer):
    """Decodes the tokens that `generate` makes. It collects the reply in `text`, and hands each piece to `on_text`."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop_filter: StopFilter, on_text: Callable[[str], None] | None = None
    ) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.stop_filter = stop_filter
        self.on_text = on_text
        self.parser: ResponseParser | None = None
        self.text = ""

    def keep_only_content(self, prompt_ids: Tensor) -> None:
        """Leave out reasoning and tool calls, if the tokenizer has a `response_template` that finds them in a reply."""
        if getattr(self.tokenizer, "response_template", None):
            self.parser = self.tokenizer.get_response_parser(prefix=self.tokenizer.decode(prompt_ids))
            self.decode_kwargs["skip_special_tokens"] = False  # they mark the reply's parts

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self.parser is not None:
            text = self._parse_content(self.parser, text, stream_end)
        piece = self.stop_filter.push(text, is_last=stream_end)
        if self.on_text is not None:
            self.on_text(piece)
        self.text += piece

    def _parse_content(self, parser: "ResponseParser", text: str, is_last: bool) -> str:
        events = list(parser.feed(text))
        if is_last:
            with suppress(ValueError):  # a reply that is cut short may lack a part, or end inside a tool call
                _, last_events = parser.finalize()
                events += last_events
        content = ""
        for event in events:
            if event["type"] == "region_chunk" and event["field"] == "content":
                content += event["text"]
        for token in self.tokenizer.all_special_tokens:
            content = content.replace(token, "")
        return content
