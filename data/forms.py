"""Turns one record of data into a document, which is a text or a conversation. `Documents` calls this for each record.

A record is a line of JSON or a row of a table, as the user saved it. Its form is known by its columns: plain "text",
OpenAI's "messages", ShareGPT's "conversations", TRL's "prompt" with "completion" or "chosen", Alpaca's "instruction"
and "output", or "question" and "answer".
"""

import re
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any

from ..base_conversation import Message, Messages, Tool, learnt_replies, simplify_content, text_of
from ..base_errors import InputError, summarize_error
from .cells import Cells, JsonObject
from .media import MediaPaths, parts_of, place_media, pop_media
from .questions import QUESTION_COLUMNS, AnswerStyle, Question, holds_question, read_question
from .turns import TurnReader, read_tools, turn

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
CAPTION_COLUMNS = ("caption", "transcription", "sentence")  # these stand for "text" in a record that has media
MAIN_COLUMNS = ("text", *CONVERSATION_COLUMNS, "prompt", "completion", "chosen", "instruction", "output")
FORM_COLUMNS = {*MAIN_COLUMNS, *QUESTION_COLUMNS, *CAPTION_COLUMNS}  # a table's header has at least one of these
FORMS = (
    '"text", "messages", "conversations", "prompt" and "completion", "chosen", "instruction" and "output", '
    'or "question" and "answer"'
)
TURNS_AS_TEXT = re.compile(r"""\[\s*\{.*["']role["']:\s*["'](system|user|assistant)["']""")  # in a table's cell
GOOD_LABELS = ("true", "1")
BAD_LABELS = ("false", "0")
# Arguments of `apply_chat_template` that a record may not set: they would replace the template, or change its result.
RESERVED_OPTIONS = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversation",
    "messages",
    "return_assistant_tokens_mask",
    "tokenize",
    "tools",
}


class Skip(Enum):
    """Why a record gives no document, in the words of the note to the user."""

    BLANK = "blank"
    NO_ANSWER = "with an empty answer"
    BAD_ANSWER = "whose label is false"


@dataclass
class Document:
    """A text, or a conversation whose contents are strings unless they hold media.

    The names and the order of these fields go into `Documents.digest`, by which an unfinished run knows its data.

    Attributes:
        prompt: How many characters at the start of `text` are read but not learnt.
        unfinished: Whether this is a piece of a long text, and another piece follows.
        number: The document's index in the data. The pieces of a long text share one.
        template_options: Further arguments of the chat template, such as `enable_thinking`.
        question: What `messages` asks and its right answer, if the record was a question.
        where: Its file and line, for error messages.
    """

    text: str = ""
    messages: Messages = field(default_factory=list)
    tools: list[Tool] | None = None
    prompt: int = 0
    unfinished: bool = False
    number: int = 0
    template_options: dict[str, Any] = field(default_factory=dict)
    question: Question | None = None
    where: str = field(default="The data", compare=False)

    @property
    def plain_text(self) -> str:
        """The text, or what the messages say, without any chat markup."""
        return self.text or "\n\n".join(text_of(message["content"]) for message in self.messages)

    @property
    def has_media(self) -> bool:
        """Whether it holds pictures, video or sound."""
        return any(not isinstance(message["content"], str) for message in self.messages)

    def with_only(self, media_kinds: set[str]) -> "Document":
        """A copy without any other kinds of media, for a model that takes only these."""
        messages: Messages = []
        for message in self.messages:
            content = message["content"]
            if not isinstance(content, str):
                kept = [part for part in content if part["type"] == "text" or part["type"] in media_kinds]
                content = simplify_content(kept)
            messages.append({**message, "content": content})
        return replace(self, messages=messages)


def list_columns(names: list[str]) -> str:
    """Column names for an error message, cut short if there are many."""
    return summarize_error(Exception(names), 100)


class RecordReader:
    """Reads the document in one record.

    Args:
        folder: The folder to which paths of media are relative.
        answer_styles: How the record's file names the right one of a question's choices.
    """

    def __init__(self, cells: Cells, folder: Path, answer_styles: tuple[AnswerStyle, ...]) -> None:
        self.cells = cells
        self.where = cells.where
        self.folder = folder
        self.answer_styles = answer_styles
        self.question: Question | None = None

    def read(self, column: str | None) -> Document | Skip:
        """The document, or why there is none. It comes from `column`, or else from the form's columns."""
        media = pop_media(self.cells, self.folder)
        has_media = any(media.values())
        body = self._read_form(has_media) if column is None else self._read_column(column)
        if isinstance(body, Skip):
            return body
        if not isinstance(body, Document):
            return self._conversation(body, media)

        prompt = body.text[: body.prompt]
        completion = body.text[body.prompt :]
        if has_media:  # the text is a caption, or an answer about the media
            return self._conversation([turn("user", prompt), turn("assistant", completion)], media)
        if not completion.strip():
            return Skip.NO_ANSWER if prompt.strip() else Skip.BLANK
        return body

    def _read_column(self, column: str) -> Document | list[JsonObject]:
        """The text in one column, or the unchecked turns of its conversation."""
        cells = self.cells
        if column not in cells.columns:
            raise InputError(f"{self.where} has no column {column!r}. It has {list_columns(cells.columns)}.")
        value = cells.get(column)
        if isinstance(value, list) or (column in CONVERSATION_COLUMNS and value):
            return cells.as_objects(cells.pop(column), column)
        return Document(cells.pop_string(column))

    def _read_form(self, has_media: bool) -> Document | list[JsonObject] | Skip:
        """The text or the unchecked turns, by the first form whose columns are filled."""
        cells = self.cells
        if cells.get("text") and cells.get("messages"):
            raise InputError(f'{self.where} has both "text" and "messages". Choose one with --column.')
        if cells.get("chosen") and not cells.get("text"):  # any "messages" beside it may be only the prompt
            return self._read_preference()
        for column in ("text", "messages", "conversations"):
            if cells.get(column) not in (None, ""):
                return self._read_column(column)
        if "prompt" in cells.columns and cells.get("completion") is not None:
            if self._is_labelled_bad():
                return Skip.BAD_ANSWER
            return self._join(cells.pop("prompt"), cells.pop("completion"), "completion")
        if cells.get("instruction") is not None and cells.get("output") is not None:
            return self._read_alpaca()
        if holds_question(cells):
            return self._read_question()
        if cells.get("conversation"):
            return self._read_column("conversation")
        for column in CAPTION_COLUMNS:
            if has_media and column in cells.columns:
                return self._read_column(column)

        empty_columns = {column for column in MAIN_COLUMNS if column in cells.columns and not cells.get(column)}
        if empty_columns or not cells.columns:
            has_prompt = any(cells.get(column) for column in ("prompt", "instruction"))
            return Skip.NO_ANSWER if has_prompt else Skip.BLANK
        raise InputError(f"{self.where} needs {FORMS}, and has {list_columns(cells.columns)}. --column names another.")

    def _is_labelled_bad(self) -> bool:
        """In TRL's unpaired preferences, "label" says whether the completion is a good one."""
        label = self.cells.get("label")
        if not isinstance(label, str | int | float):
            return False
        spelling = self.cells.as_text(label, "label").lower()
        if spelling in GOOD_LABELS or spelling in BAD_LABELS:
            self.cells.pop("label")
        return spelling in BAD_LABELS

    def _read_preference(self) -> Document | list[JsonObject]:
        """The chosen reply after its prompt, which has a column of its own, or begins both "chosen" and "rejected"."""
        cells = self.cells
        chosen = self._text_or_turns(cells.pop("chosen"), "chosen")
        rejected = self._text_or_turns(cells.pop("rejected") or "", "rejected")
        if isinstance(chosen, list) and len(chosen) > 1 and not self._has_separate_prompt(chosen):
            cells.pop("prompt")  # it repeats the first turn
            shared = min(_shared_length(chosen, rejected), len(chosen) - 1)
            return self._join(chosen[:shared], chosen[shared:], "chosen")

        if cells.get("prompt"):
            return self._join(cells.pop("prompt"), chosen, "chosen")
        for column in CONVERSATION_COLUMNS:
            if cells.get(column):
                return self._join(cells.as_objects(cells.pop(column), column), chosen, "chosen")
        request = self._pop_alpaca_request() or cells.pop_first_text(QUESTION_COLUMNS)
        if request:
            return self._join([*self._pop_history(), turn("user", request)], chosen, "chosen")
        if isinstance(chosen, list):
            return chosen
        shared_text = chosen[: _shared_length(chosen, rejected)]
        return Document(chosen, prompt=max(shared_text.rfind(" "), 0))  # a word that both only begin with is learnt

    def _has_separate_prompt(self, chosen: list[JsonObject]) -> bool:
        """Whether the "prompt" column holds turns that `chosen` does not repeat."""
        prompt = self._text_or_turns(self.cells.get("prompt") or "", "prompt")
        return isinstance(prompt, list) and chosen[: len(prompt)] != prompt

    def _join(self, prompt_cell: object, reply_cell: object, reply_column: str) -> Document | list[JsonObject]:
        """A prompt, which is not learnt, and then a reply. They are one text if both are texts, and otherwise turns."""
        prompt = self._text_or_turns("" if prompt_cell is None else prompt_cell, "prompt")
        reply = self._text_or_turns(reply_cell, reply_column)
        if isinstance(prompt, str) and isinstance(reply, str):
            return Document(prompt + reply, prompt=len(prompt))
        if isinstance(prompt, str):
            prompt = [turn("user", prompt)]
        if isinstance(reply, str):
            reply = [turn("assistant", reply)]
        return [{**written, "weight": 0} for written in prompt] + reply

    def _text_or_turns(self, value: object, column: str) -> str | list[JsonObject]:
        if isinstance(value, dict):
            return [value]
        if isinstance(value, list) or (isinstance(value, str) and TURNS_AS_TEXT.match(value)):
            return self.cells.as_objects(value, column)
        return self.cells.as_string(value, column)

    def _read_alpaca(self) -> list[JsonObject]:
        request = self._pop_alpaca_request()
        output = self.cells.pop("output")
        if isinstance(output, int | float):
            output = self.cells.as_text(output, "output")
        return [*self._pop_history(), turn("user", request), turn("assistant", output)]

    def _pop_alpaca_request(self) -> str:
        paragraphs = [self.cells.pop_string("instruction"), self.cells.pop_string("input")]
        return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)

    def _pop_history(self) -> list[JsonObject]:
        """Alpaca's earlier turns, which are pairs of a request and its reply."""
        pairs = self.cells.parse(self.cells.pop("history") or [], "history")
        if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise InputError(f'{self.where}: "history" should be a list of pairs, each of a request and its reply.')
        turns = []
        for request, reply in pairs:
            turns += [turn("user", request), turn("assistant", reply)]
        return turns

    def _read_question(self) -> list[JsonObject] | Skip:
        is_asked = any(self.cells.get(column) for column in QUESTION_COLUMNS)
        answered = read_question(self.cells, self.answer_styles)
        if answered is None:
            return Skip.NO_ANSWER if is_asked else Skip.BLANK
        self.question, reply = answered
        return [turn("user", self.question.prompt), turn("assistant", reply)]

    def _conversation(self, turns: list[JsonObject], media: MediaPaths) -> Document | Skip:
        """The checked conversation, with the record's system prompt, media, tools and options for the template."""
        if not turns:
            return Skip.BLANK
        system_prompt = self.cells.pop("system")
        if system_prompt:
            turns = [turn("system", system_prompt), *turns]
        messages = TurnReader(self.cells, self.folder).read(turns)
        replies = [messages[index] for index in learnt_replies(messages)]
        if not replies:
            roles = [message["role"] for message in messages]
            raise InputError(f'{self.where} has no "assistant" reply to learn from. Its roles are {roles[:5]}.')
        for kind, paths in media.items():
            place_media(messages, kind, paths, self.where)
        for message in messages:
            message["content"] = simplify_content(parts_of(message["content"]))
        tools = read_tools(self.cells)
        options = self._pop_template_options()

        empty_replies = [reply for reply in replies if _is_empty(reply)]
        if len(empty_replies) == len(replies):
            return Skip.BLANK if all(_is_empty(message) for message in messages) else Skip.NO_ANSWER
        for reply in empty_replies:
            reply["weight"] = 0  # or the model would learn to say nothing
        return Document(messages=messages, tools=tools or None, template_options=options, question=self.question)

    def _pop_template_options(self) -> JsonObject:
        column = "chat_template_kwargs"
        options = self.cells.parse(self.cells.pop(column) or {}, column)
        if not isinstance(options, dict):
            raise InputError(f'{self.where}: "{column}" should be an object, as in {{"enable_thinking": false}}.')
        reserved = sorted(RESERVED_OPTIONS.intersection(options))
        if reserved:
            raise InputError(f'{self.where}: "{column}" may set only variables of the template, not "{reserved[0]}".')
        return options


def _shared_length(first: str | list[JsonObject], second: str | list[JsonObject]) -> int:
    """How many characters or turns both begin with."""
    length = 0
    while length < min(len(first), len(second)) and first[length] == second[length]:
        length += 1
    return length


def _is_empty(message: Message) -> bool:
    """Whether it has no text, media, calls or reasoning."""
    content = message["content"]
    if not isinstance(content, str) or content.strip():
        return False
    return not any(message.get(key) for key in ("tool_calls", "reasoning_content", "reasoning", "thinking"))
