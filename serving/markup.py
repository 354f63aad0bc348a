"""How a chat model marks the parts of its replies: its reasoning, its answer and its tool calls. For the server.

Reasoning is found with a response template, which is Transformers' description of those parts. Calls are found in the
format that the chat template shows or, if that cannot be learnt, with the response template too.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.cli.serving.utils import get_response_template

from ..base_tool_calls import ToolCallFormat, text_head
from ..utils.models import host_of

ResponseTemplate = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking")

# For the two usual ways to mark reasoning, where neither the tokenizer nor Transformers has a response template.
THINK_TEMPLATE: ResponseTemplate = {
    # The reply starts where the prompt ends, unless the prompt has opened its reasoning.
    "start_anchor_pattern": r"(?=<think>\s*\Z)|(?<!<think>\s*)\Z",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "content": {"content": "text"},
    },
}
HARMONY_TEMPLATE: ResponseTemplate = {  # gpt-oss
    "start_anchor": "<|start|>assistant",
    "fields": {
        "reasoning_content": {
            "open": "<|channel|>analysis<|message|>",
            "close": "<|end|><|start|>assistant",
            "content": "text",
        },
        "content": {
            "open": ["<|channel|>final<|message|>", "<|channel|>commentary<|message|>"],
            "close": ["<|end|>", "<|return|>"],
            "content": "text",
        },
    },
}


class ReasoningMarkers(NamedTuple):
    """What stands before and after a model's reasoning."""

    open: str
    close: str


@dataclass(frozen=True)
class ReplyMarkup:
    """All that the server knows about the form of one model's replies.

    Attributes:
        text_head: What the model writes before the text of an answer.
        reasoning: None if the model does not reason, or if its response template has patterns in place of markers.
    """

    template: ResponseTemplate | None
    calls: ToolCallFormat | None
    text_head: str
    reasoning: ReasoningMarkers | None

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> "ReplyMarkup":
        """A fusion writes its replies as its host, its main model, does."""
        chat_template = str(tokenizer.chat_template)
        host = host_of(config)
        template = get_response_template(tokenizer, host) or get_response_template(tokenizer, host.get_text_config())
        if template is None and "<|channel|>analysis" in chat_template:
            template = HARMONY_TEMPLATE
        if template is None and "<think>" in chat_template:
            template = THINK_TEMPLATE
        reasoning = _reasoning_markers(template, chat_template) if template else None
        return cls(template, ToolCallFormat.of(tokenizer), text_head(tokenizer), reasoning)

    @property
    def finds_calls(self) -> bool:
        """Whether calls can be found in a reply, in either way."""
        return self.calls is not None or (self.template is not None and "tool_calls" in self.template["fields"])


def _reasoning_markers(template: ResponseTemplate, chat_template: str) -> ReasoningMarkers | None:
    for name in REASONING_FIELDS:
        field = template["fields"].get(name, {})
        are_literal = isinstance(field.get("open"), str) and isinstance(field.get("close"), str)
        # One response template serves a whole family, and not all of its models reason.
        if are_literal and field["open"].strip() in chat_template:
            return ReasoningMarkers(field["open"], field["close"])
    return None
