"""Learns what a chat template writes around messages, by rendering sample conversations and looking between them.

A fusion needs this to recover a conversation from its host's tokens, for a donor that reads it in another template.
No template is parsed, and no family has code of its own. Everything is in the symbols of oblivion_transcript.py.
"""

import os
import re
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..base_chat import encode, render
from ..base_conversation import Message, Messages
from ..base_errors import InputError
from ..oblivion_transcript import SPECIAL_SYMBOL, ChatMarkup, Symbols, find_json_objects

# The contents of the sample conversations. No template holds these words itself.
SYSTEM = "Sampleinstruction"
FIRST_QUESTION = "Firstquestion"
ANSWER = "Firstanswer"
SECOND_QUESTION = "Secondquestion"
DATE = "Sampledate"
TOOL_NAME = "sample_tool"
TOOLS = "Sampletools"  # stands for the tools' JSON while an opening is made into a pattern
# Put before a template, this takes the place of the function that gives it today's date.
FIXED_DATE = "{% macro strftime_now(date_format) %}" + DATE + "{% endmacro %}\n"

SYSTEM_MESSAGE: Message = {"role": "system", "content": SYSTEM}
TURNS: Messages = [
    {"role": "user", "content": FIRST_QUESTION},
    {"role": "assistant", "content": ANSWER},
    {"role": "user", "content": SECOND_QUESTION},
]
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}
SAMPLE_TOOLS = [
    {"type": "function", "function": {"name": f"{TOOL_NAME}_{number}", "description": "Y.", "parameters": PARAMETERS}}
    for number in (1, 2)
]
PATTERNS = {SYSTEM: "(?P<system>.*?)", TOOLS: "(?P<tools>.*?)", DATE: ".{0,40}?"}


class TemplateProbe:
    """Renders the samples with one tokenizer's chat template. `symbols` is what each of its tokens spells."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, symbols: list[Symbols]) -> None:
        self.tokenizer = tokenizer
        self.symbols = symbols
        self.template = FIXED_DATE + tokenizer.get_chat_template() if tokenizer.chat_template else None

    def markup(self, bos: Symbols) -> ChatMarkup:
        """All that is needed to read a conversation back. `bos` may stand before it any number of times."""
        before_last_reply = _between(self._render(TURNS[:2]), FIRST_QUESTION, ANSWER)
        history = self._render(TURNS, add_generation_prompt=True)
        before_earlier_reply = _between(history, FIRST_QUESTION, ANSWER)
        to_user = _between(history, ANSWER, SECOND_QUESTION)

        # A space at the end of the markup belongs to the message's first token.
        variants = [self._after_question(), before_last_reply, before_earlier_reply]
        to_assistant = _common_prefix(variants).rstrip(" ")
        if not to_assistant or not to_user.strip(" "):
            raise InputError("its chat template does not mark where a reply begins and ends")
        without_thinking = self._after_question(enable_thinking=False)
        if without_thinking.startswith(to_assistant):
            variants.append(without_thinking)
        scaffolds = {variant.removeprefix(to_assistant).removesuffix(" ") for variant in variants} - {""}
        return ChatMarkup(
            openings=self._openings(bos),
            system_header=self._system_header(),
            to_assistant=to_assistant,
            to_user=to_user.rstrip(" "),
            scaffolds=sorted(scaffolds, key=lambda scaffold: (-len(scaffold), scaffold)),
            space_before_user=to_user.endswith(" "),
            space_before_reply=before_last_reply.endswith(" "),
        )

    def reply_starts_with_space(self) -> bool:
        """Whether the model, given its prompt, writes a space before the first word of its reply."""
        before_reply = _between(self._render(TURNS[:2]), FIRST_QUESTION, ANSWER)
        return before_reply.endswith(" ") and not self._after_question().endswith(" ")

    def shows_tools(self) -> bool:
        """Whether the template tells the model about tools."""
        return TOOL_NAME in (self._opening(TURNS[:1], SAMPLE_TOOLS) or "")

    def _render(self, messages: Messages, **options: Any) -> Symbols:
        text = render(self.tokenizer, messages, chat_template=self.template, **options)
        return "".join(self.symbols[token_id] for token_id in encode(self.tokenizer, text).ids)

    def _after_question(self, **options: Any) -> Symbols:
        return self._render(TURNS[:1], add_generation_prompt=True, **options).partition(FIRST_QUESTION)[2]

    def _opening(self, messages: Messages, tools: list | None) -> Symbols | None:
        """All that comes before the first question, or None if the template refuses this conversation."""
        try:
            rendered = self._render(messages, tools=tools, add_generation_prompt=True)
        except InputError:
            return None
        return rendered.partition(FIRST_QUESTION)[0].rstrip(" ")

    def _system_header(self) -> Symbols:
        header, found, _ = (self._opening([SYSTEM_MESSAGE, TURNS[0]], None) or "").partition(SYSTEM)
        return header.partition(DATE)[0] if found else ""

    def _openings(self, bos: Symbols) -> list[str]:
        """The patterns of `ChatMarkup.openings`, the most specific first."""
        with_system = [SYSTEM_MESSAGE, TURNS[0]]
        default = self._opening(TURNS[:1], None)
        system = self._opening(with_system, None)
        tools = self._opening(TURNS[:1], SAMPLE_TOOLS)
        system_and_tools = self._opening(with_system, SAMPLE_TOOLS)
        samples = [opening for opening in (default, system, tools, system_and_tools) if opening is not None]
        openings = [_mark_tools(tools), default, _mark_tools(system_and_tools), system, _any_opening(samples)]

        before_system, _, after_system = (system or "").partition(SYSTEM)
        any_bos = f"[{bos}]*" if bos else ""
        patterns = [_pattern(opening, before_system, after_system) for opening in openings if opening is not None]
        return [any_bos + pattern for pattern in dict.fromkeys(patterns)]


def _common_prefix(texts: list[Symbols]) -> Symbols:
    return os.path.commonprefix(texts)  # noqa: RUF071


def _common_suffix(texts: list[Symbols]) -> Symbols:
    return _common_prefix([text[::-1] for text in texts])[::-1]


def _any_opening(samples: list[Symbols]) -> Symbols | None:
    """An opening that takes all in which the samples differ for a system message, such as tools that are not JSON.

    None unless special tokens stand on both sides of that, since plain text might otherwise match.
    """
    before = _common_prefix(samples)
    after = _common_suffix(samples)
    if SPECIAL_SYMBOL.search(before) and SPECIAL_SYMBOL.search(after):
        return before + SYSTEM + after
    return None


def _between(rendered: Symbols, first: str, second: str) -> Symbols:
    _, found_first, rest = rendered.partition(first)
    between, found_second, _ = rest.partition(second)
    if not found_first or not found_second:
        raise InputError("its chat template leaves out or changes the text of a message")
    return between


def _mark_tools(opening: Symbols | None) -> Symbols | None:
    """The opening with `TOOLS` in place of the sample tools. None unless it shows them as JSON."""
    if opening is None:
        return None
    tools = [found for found in find_json_objects(opening) if TOOL_NAME in opening[found.start : found.end]]
    if len(tools) != len(SAMPLE_TOOLS):
        return None
    return opening[: tools[0].start] + TOOLS + opening[tools[-1].end :]


def _pattern(opening: Symbols, before_system: Symbols, after_system: Symbols) -> str:
    """A regular expression for openings like this one. Its group `preamble` is the content of the system turn."""
    start = len(_common_prefix([opening, before_system]))
    end = len(opening) - len(_common_suffix([opening[start:], after_system]))
    pattern = f"{re.escape(opening[:start])}(?P<preamble>{re.escape(opening[start:end])}){re.escape(opening[end:])}"
    for sample, sample_pattern in PATTERNS.items():
        # A group's name can stand only once, though a template may repeat the text.
        pattern = pattern.replace(sample, sample_pattern, 1).replace(sample, ".*?")
    return pattern
