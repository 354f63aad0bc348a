"""Turns a prompt into a model's inputs, for `TextGenerator` and for the server.

A prompt is a text, which the model continues, or a conversation, which goes through its chat template. A special token
in a text is that token, since the text may be in the chat format already. In a message it is ordinary text.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..base_chat import PLAIN_STOP, PLAIN_TEMPLATE, encode, encode_raw, render_conversation
from ..base_conversation import Conversation, Message, Messages
from ..base_errors import InputError
from ..utils.models import context_length, modalities, require_in_vocabulary, require_towers

ModelInputs = dict[str, Tensor]  # `input_ids` and `attention_mask`, each [1, tokens], and the tensors of any media


class TooLongError(InputError):
    """The prompt does not fit. A client that is told so may shorten its chat, and try again."""


class ChatProcessor(Protocol):
    """A processor, as far as it is needed to encode a conversation with media."""

    def apply_chat_template(self, messages: Messages, **options: Any) -> Mapping[str, Tensor]:
        """The tokens of the conversation, and the tensors of its media."""


class PromptEncoder:
    """Encodes prompts for one model, and refuses those that it cannot read.

    Attributes:
        get_processor: Returns the model's processor. It is called only for a prompt with media, so that text needs
            none of the packages for media.
        context_length: The most tokens that a prompt and its reply may have together.
        has_chat_template: If false, conversations are written as plain `User:` and `Assistant:` lines.
        turn_stops: The stop strings that end the assistant's turn. Only those plain lines need one.
    """

    def __init__(
        self, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, get_processor: Callable[[], ChatProcessor]
    ) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.get_processor = get_processor
        self.context_length = context_length(config) or sys.maxsize
        # A model that was given media encoders may have saved the plain template, behind a part that marks media.
        self.has_chat_template = not (tokenizer.chat_template or PLAIN_TEMPLATE).endswith(PLAIN_TEMPLATE)
        self.turn_stops = [] if self.has_chat_template else [PLAIN_STOP]

    @property
    def vocab_size(self) -> int:
        """The number of tokens that the model knows, which may differ from the tokenizer's."""
        return self.config.get_text_config().vocab_size

    def limit_context(self, max_tokens: int) -> None:
        """Take no more than `max_tokens`, even if the model can read more."""
        self.context_length = min(self.context_length, max_tokens)

    def require_room(self, prompt_length: int) -> None:
        """Refuse a prompt after which not one token fits."""
        if prompt_length >= self.context_length:
            raise TooLongError(
                f"The prompt has {prompt_length:,} tokens, and the model reads at most {self.context_length:,} in all."
            )

    def encode(self, prompt: str | Messages) -> ModelInputs:
        """The inputs for a text or for a list of messages."""
        if not isinstance(prompt, str):
            return self.encode_conversation(Conversation(prompt))
        if not prompt:
            raise InputError("The prompt is empty.")
        return self._as_inputs(encode_raw(self.tokenizer, prompt))

    def encode_conversation(self, conversation: Conversation) -> ModelInputs:
        """The inputs for a conversation, up to where the assistant begins to speak."""
        if not conversation.messages:
            raise InputError("The prompt is empty.")
        conversation = conversation.with_options(add_generation_prompt=True)
        if "developer" not in str(self.tokenizer.chat_template):
            conversation = replace(conversation, messages=list(map(_developer_as_system, conversation.messages)))

        media_kinds = require_towers(self.config, conversation.messages)
        if media_kinds:
            return self._encode_with_media(conversation)
        text = render_conversation(self.tokenizer, conversation)
        return self._as_inputs(encode(self.tokenizer, text).ids)

    def _encode_with_media(self, conversation: Conversation) -> ModelInputs:
        options = dict(conversation.template_options)
        if conversation.tools is not None:
            options["tools"] = conversation.tools
        encoded = self.get_processor().apply_chat_template(
            conversation.messages,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            load_audio_from_video="audio" in modalities(self.config),
            **options,
        )
        return {**encoded, **self._as_inputs(encoded["input_ids"][0].tolist())}

    def _as_inputs(self, ids: list[int]) -> ModelInputs:
        """Check that the model can read these tokens and add at least one, and make a batch of one row."""
        require_in_vocabulary(max(ids), self.config)
        self.require_room(len(ids))
        return {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}


def _developer_as_system(message: Message) -> Message:
    """OpenAI's newer name for the system role is "developer", which few chat templates know."""
    if message["role"] == "developer":
        return {**message, "role": "system"}
    return message
