"""The visitors' chats on the demo page. page.py draws all that it shows from these, so no update is ever stale.

The page has a side for each model that answers. A fusion, a host model joined by donor models, has two: the host alone,
and the fusion. The host alone is the same model with every gate, the number that scales what a donor does, at 0.

Neither a chat nor the answer that is being written belongs to a connection, so both outlast a drop of the network.
"""

import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from ..base_chat import stop_token_ids
from ..base_conversation import Messages
from ..base_errors import InputError
from ..utils.models import modalities
from .cancellation import check_before_each_module
from .generator import GeneratedReply, TextGenerator
from .requests import MAX_MEDIA_ITEMS, read_messages, read_prompt
from .sampling import Sampling
from .shading import shaded
from .uploads import Upload, is_over_a_limit, read_upload

KEEP_CHAT_SECONDS = 12 * 3600  # after its visitor was last seen
ABANDON_ANSWER_SECONDS = 30  # likewise. The visitor has then probably closed the page, and others may be waiting

WAITING = "Waiting for the model, which answers one visitor at a time…"
STOPPED = "Stopped."
ABANDONED = "Stopped, because this page lost its connection."
TOO_LONG = "That is more than this model can read. Shorten it, or start over."
TOO_MANY_FILES = f"A chat can hold {MAX_MEDIA_ITEMS} files. Attach fewer, or start over."
FAILED = "The model could not answer that. Try a shorter message, or start over."
CUT_BY_SETTING = "Cut off at the limit. For a longer answer, raise “New tokens” under Settings."
CUT_BY_CONTEXT = "Cut off, because the chat is as long as this model can read. Start over to go on."


@dataclass(frozen=True)
class Settings:
    """What the visitor has chosen under "Settings"."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    is_chat: bool = True  # if false, and there are no files, the model continues the text and reads no earlier turns
    gates: dict[str, float] = field(default_factory=dict)  # by seam. It is empty for a model that is no fusion


@dataclass
class Answer:
    """One side's reply so far."""

    text: str = ""
    notice: str = ""  # why it was cut off, if it was. The model never reads this


@dataclass
class Turn:
    """What the visitor sent, and each side's answer."""

    text: str
    uploads: list[Upload]
    settings: Settings
    answers: list[Answer]
    progress: str = WAITING  # what the model is doing about it

    @property
    def message(self) -> dict[str, Any]:
        """The visitor's message, as the model is given it."""
        media_parts = [upload.part for upload in self.uploads]
        return {"role": "user", "content": [*media_parts, {"type": "text", "text": self.text}]}


@dataclass
class ChatSession:
    """The state of one visitor's page. Each side is given its own earlier replies, and never the other's."""

    generator: TextGenerator
    side_names: list[str]
    system_messages: Messages
    settings: Settings  # those of the last question, to which a reloaded page returns
    turns: list[Turn] = field(default_factory=list)
    pending: Turn | None = None  # the turn that is being answered, or waits to be
    status: str = ""  # why a question was refused, or an answer ended early
    shading_html: str = ""  # the fusion's last reply, with each token coloured by the model that it came from
    last_seen: float = field(default_factory=time.monotonic)

    @property
    def seconds_unseen(self) -> float:
        """How long ago the visitor's page last asked for this chat."""
        return time.monotonic() - self.last_seen

    @property
    def status_line(self) -> str:
        """The `status`, or else how far the pending turn has come."""
        turn = self.pending
        if turn and not self.status:
            return turn.progress
        return self.status

    def ask(self, text: str, files: list[str], settings: Settings) -> Turn | None:
        """Take a question, and return the turn to pass to `answer`. If it is refused, say why in `status`."""
        self.settings = settings
        try:
            turn = self._read_turn(text, files)
        except InputError as error:
            self.status = str(error)
            return None
        self.turns = [*self.turns, turn]  # a new list, since another thread may be drawing the old one
        self.pending = turn
        self.status = ""
        self.shading_html = ""
        return turn

    def answer(self, turn: Turn) -> None:
        """Write each side's answer into `turn`. This ends early once the turn is no longer the pending one."""
        status = ""
        shading_html = ""
        try:
            shading_html = self._write_answers(turn)
        except CancelledError:
            status = ABANDONED
        except Exception:  # the details are of no use to the visitor, so they go to the log
            traceback.print_exc()
            status = FAILED
        if self.pending is turn:  # otherwise the visitor has stopped it, and may have asked again
            self.status = status
            self.shading_html = shading_html
            self.pending = None  # last, because the page stops drawing when it sees this

    def stop(self) -> None:
        """End the answer where it is."""
        if self.pending:
            self.status = STOPPED
            self.pending = None

    def clear(self) -> None:
        """Start over."""
        self.turns = []
        self.status = ""
        self.shading_html = ""
        self.pending = None

    # Checking a question

    def _read_turn(self, text: str, files: list[str]) -> Turn:
        """The next turn. If the model cannot take it, the `InputError` is worded for the visitor."""
        if self.pending:
            raise InputError("Wait for this answer, or press Stop.")
        if not text.strip() and not files:
            raise InputError("Type something first.")
        if len(files) + sum(len(turn.uploads) for turn in self.turns) > MAX_MEDIA_ITEMS:
            raise InputError(TOO_MANY_FILES)
        readable_kinds = modalities(self.generator.model.config)
        uploads = [read_upload(Path(file), readable_kinds) for file in files]
        turn = Turn(text, uploads, self.settings, answers=[Answer() for _ in self.side_names])
        try:
            for side in range(len(self.side_names)):
                self.generator.encoder.encode(self._prompt(turn, side))
        except ValueError as error:  # ours, or that of a stock processor
            raise InputError(self._explain_refusal(turn, error)) from error
        return turn

    def _explain_refusal(self, turn: Turn, error: ValueError) -> str:
        """Try each file by itself, to learn whether one of them is the cause."""
        for upload in turn.uploads:
            try:
                self.generator.encoder.encode(read_messages([{"role": "user", "content": [upload.part]}]))
            except ValueError as upload_error:
                traceback.print_exception(upload_error, limit=0, chain=False)  # for whoever runs the page
                return upload.explain(upload_error)
        return TOO_LONG if is_over_a_limit(error) else str(error)

    def _prompt(self, turn: Turn, side: int) -> str | Messages:
        """What one side reads for this turn, checked as any stranger's request is."""
        if not turn.settings.is_chat and not turn.uploads:
            return read_prompt(turn.text)
        history: list[object] = []
        for earlier in self.turns:
            if earlier is not turn:
                history += [earlier.message, {"role": "assistant", "content": earlier.answers[side].text}]
        return read_messages([*self.system_messages, *history, turn.message])

    # Answering it

    def _raise_if_cancelled(self, turn: Turn) -> None:
        if self.pending is not turn or self.seconds_unseen > ABANDON_ANSWER_SECONDS:
            raise CancelledError

    def _write_answers(self, turn: Turn) -> str:
        """Generate each side's answer, and return the shading."""
        settings = turn.settings
        # Both sides get the same seed, so that their replies differ only by what the donors do.
        seed = int(torch.randint(2**31, ()))
        sampling = Sampling(settings.max_new_tokens, temperature=settings.temperature, seed=seed)
        if not settings.gates:
            self._write_answer(turn, 0, sampling)
            return ""
        self._write_answer(turn, 0, replace(sampling, gates=0.0))
        reply = self._write_answer(turn, 1, replace(sampling, gates=settings.gates))
        with check_before_each_module(lambda: self._raise_if_cancelled(turn)):  # this reads the prompt again
            return shaded(self.generator, reply, settings.gates)

    def _write_answer(self, turn: Turn, side: int, sampling: Sampling) -> GeneratedReply:
        answer = turn.answers[side]
        self._raise_if_cancelled(turn)
        turn.progress = f"{self.side_names[side]} is reading…"
        with check_before_each_module(lambda: self._raise_if_cancelled(turn)) as prompt_check:

            def add_text(piece: str) -> None:
                prompt_check.remove()  # the prompt has been read, and from here one check for each token is enough
                self._raise_if_cancelled(turn)
                turn.progress = f"{self.side_names[side]} is writing…"
                answer.text += piece

            reply = self.generator.reply(self._prompt(turn, side), sampling, add_text)
        answer.notice = self._cut_off_notice(reply, turn.settings)
        return reply

    def _cut_off_notice(self, reply: GeneratedReply, settings: Settings) -> str:
        ids = reply.ids[0].tolist()
        stop_ids = stop_token_ids(self.generator.tokenizer, self.generator.model.generation_config)
        if ids[-1] in stop_ids:  # it ended by itself, perhaps with the last token that it was allowed
            return ""
        if len(ids) >= self.generator.encoder.context_length:
            return CUT_BY_CONTEXT
        if len(ids) - reply.inputs["input_ids"].shape[1] >= settings.max_new_tokens:
            return CUT_BY_SETTING
        return ""


class ChatStore:
    """All visitors' chats, each under a random id that only its own browser tab knows.

    Gradio's own state would not do. After a drop of the network it reloads the page, which begins a new state.
    """

    def __init__(self, new_chat: Callable[[], ChatSession]) -> None:
        self._new_chat = new_chat
        self._chats: dict[str, ChatSession] = {}
        self._lock = threading.Lock()

    def visit(self, chat_id: str) -> ChatSession:
        """The chat with this id, or else a new one. Its visitor counts as seen."""
        if not chat_id:
            raise InputError("A chat needs an id.")
        with self._lock:
            if chat_id not in self._chats:
                self._forget_old_chats()
                self._chats[chat_id] = self._new_chat()
            chat = self._chats[chat_id]
            chat.last_seen = time.monotonic()
        return chat

    def _forget_old_chats(self) -> None:
        for chat_id, chat in list(self._chats.items()):
            if chat.seconds_unseen > KEEP_CHAT_SECONDS:
                del self._chats[chat_id]
