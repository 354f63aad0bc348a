"""Reads data in which a record may be a prompt with no reply, for `distill`, which has a model write the replies."""

from dataclasses import replace

from .cells import JsonObject
from .forms import Document, RecordReader, Skip
from .media import MediaPaths
from .questions import ANSWER_COLUMNS, QUESTION_COLUMNS, read_unanswered_question
from .turns import TurnReader, turn

REPLY_COLUMNS = ("text", "completion", "chosen", "output", *ANSWER_COLUMNS)
STAND_IN_REPLY = "..."


def is_prompt(document: Document) -> bool:
    """Whether the document is a conversation that waits for the assistant's reply."""
    return bool(document.messages) and document.messages[-1]["role"] != "assistant"


class PromptReader(RecordReader):
    """Reads all the usual forms, and also each without its reply. A column of strings other than "text" has prompts."""

    is_caption = False  # whether a column of strings describes the record's media

    def _read_column(self, column: str) -> Document | list[JsonObject]:
        body = super()._read_column(column)
        if isinstance(body, Document) and column != "text" and body.text.strip() and not self.is_caption:
            return [turn("user", body.text)]
        return body

    def _read_form(self, has_media: bool) -> Document | list[JsonObject] | Skip:
        if not any(self._is_filled(column) for column in (*REPLY_COLUMNS, "messages", "conversations")):
            turns = self._pop_prompt()
            if turns:
                return turns
        self.is_caption = has_media
        return super()._read_form(has_media)

    def _is_filled(self, column: str) -> bool:
        value = self.cells.get(column)
        return bool(value.strip()) if isinstance(value, str) else value is not None

    def _pop_prompt(self) -> list[JsonObject]:
        """The turns of the first kind of prompt that the record has, if any."""
        if self._is_filled("prompt"):
            prompt = self._text_or_turns(self.cells.pop("prompt"), "prompt")
            return [turn("user", prompt)] if isinstance(prompt, str) else prompt
        if self._is_filled("instruction"):
            return [*self._pop_history(), turn("user", self._pop_alpaca_request())]
        if any(self._is_filled(column) for column in QUESTION_COLUMNS):
            return [turn("user", read_unanswered_question(self.cells))]
        return []

    def _conversation(self, turns: list[JsonObject], media: MediaPaths) -> Document | Skip:
        if not turns or self._ends_with_reply(turns):
            return super()._conversation(turns, media)
        # A conversation is checked with its reply, so a prompt has a made-up one for that long.
        document = super()._conversation([*turns, turn("assistant", STAND_IN_REPLY)], media)
        return document if isinstance(document, Skip) else replace(document, messages=document.messages[:-1])

    def _ends_with_reply(self, turns: list[JsonObject]) -> bool:
        return TurnReader(self.cells, self.folder).read(turns[-1:])[0]["role"] == "assistant"
