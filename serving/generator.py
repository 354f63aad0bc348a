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
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.generation import BaseStreamer

from ..base_chat import stop_token_ids
from ..base_conversation import Messages
from ..base_errors import require_positive
from ..utils.models import input_device
from .detokenizer import Detokenizer, Spelling
from .prompts import ChatProcessor, ModelInputs, PromptEncoder
from .reply import Reply, StopFilter, stop_strings_of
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
        self.stop_ids = stop_token_ids(tokenizer, model.generation_config)
        self.spelling = Spelling(tokenizer, self.stop_ids)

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
        stops = [*sampling.stop, *turn_stops, *stop_strings_of(self.model.generation_config)]
        stop_filter = StopFilter(stops, strip_leading_spaces=bool(turn_stops))
        streamer = ReplyStreamer(Detokenizer(self.spelling, continues_prompt=not is_chat), stop_filter, on_text)
        if is_chat:
            streamer.keep_only_content(self.tokenizer, prompt_ids)

        ids = self.model.generate(
            **inputs,
            max_new_tokens=min(sampling.max_new_tokens, self.encoder.context_length - len(prompt_ids)),
            streamer=streamer,
            **self._stopping_options(stop_filter),
            **_sampling_options(sampling),
        )
        return GeneratedReply(text=streamer.text, inputs=inputs, ids=ids)

    def _stopping_options(self, stop_filter: StopFilter) -> dict[str, Any]:
        """The arguments of `generate` that end a reply. The tokenizer's EOS stands in for a missing pad token."""

        def has_stopped(input_ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return input_ids.new_full((1,), stop_filter.has_stopped, dtype=torch.bool)

        pad_token_id = self.model.generation_config.pad_token_id
        eos_ids = self.stop_ids + self.spelling.marker_ids(stop_filter.stops)
        return {
            "pad_token_id": self.tokenizer.eos_token_id if pad_token_id is None else pad_token_id,
            "eos_token_id": eos_ids or None,
            "stop_strings": None,  # the filter has those of the generation config
            "stopping_criteria": [has_stopped],
        }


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


class ReplyStreamer(BaseStreamer):
    """Decodes the tokens that `generate` makes. It collects the reply in `text`, and hands each piece to `on_text`."""

    def __init__(
        self, detokenizer: Detokenizer, stop_filter: StopFilter, on_text: Callable[[str], None] | None = None
    ) -> None:
        self.detokenizer = detokenizer
        self.stop_filter = stop_filter
        self.on_text = on_text
        self.parser: ResponseParser | None = None
        self.has_seen_prompt = False
        self.text = ""

    def keep_only_content(self, tokenizer: PreTrainedTokenizerBase, prompt_ids: Tensor) -> None:
        """Leave out reasoning and tool calls, if the tokenizer has a `response_template` that finds them in a reply."""
        if getattr(tokenizer, "response_template", None):
            self.parser = tokenizer.get_response_parser(prefix=tokenizer.decode(prompt_ids))

    def put(self, value: Tensor) -> None:
        """`generate` calls this with the prompt, and then with each step's tokens."""
        if not self.has_seen_prompt:
            self.has_seen_prompt = True
            return
        for token_id in value.flatten().tolist():
            self._add_text(self.detokenizer.add(token_id, show_markers=self.parser is not None), is_last=False)

    def end(self) -> None:
        """`generate` calls this after the last token."""
        self._add_text(self.detokenizer.finish(), is_last=True)

    def _add_text(self, text: str, is_last: bool) -> None:
        if self.parser is not None:
            text = self._parse_content(self.parser, text, is_last)
        piece = self.stop_filter.push(text, is_last)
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
        return self.detokenizer.without_markers(content)
