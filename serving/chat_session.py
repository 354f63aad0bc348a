"""One visitor's chat on the demo page. page.py draws all that it shows from this, so no update is ever stale.

The page has a side for each model that answers. A fusion, a host model joined by donor models, has two: the host alone,
and the fusion. The host alone is the same model with every gate, the number that scales what a donor does, at 0.
"""

import mimetypes
import traceback
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..base_conversation import Messages
from ..base_errors import InputError
from .generator import TextGenerator
from .requests import read_messages, read_prompt
from .sampling import Sampling
from .shading import shaded

REDRAW_SECONDS = 0.1
WAITING = "Waiting for the model, which answers one visitor at a time…"
TOO_LONG = "That is more than this model can read. Shorten it, or start over."
FAILED = "The model could not answer that. Try a shorter message, or start over."


@dataclass
class Turn:
    """What the visitor sent, and each side's reply so far."""

    text: str
    files: list[str]
    is_chat: bool  # if false, and there are no files, the model continues `text` and reads no earlier turns
    replies: list[str]
    is_stopped: bool = False

    def __post_init__(self) -> None:
        # The files are read now, because Gradio deletes uploads after a while.
        parts = [_read_upload(file) for file in self.files]
        self.message = {"role": "user", "content": [*parts, {"type": "text", "text": self.text}]}


def _read_upload(file: str) -> dict[str, Any]:
    """A part of a message that holds the file's bytes. A file of unknown type is tried as a picture."""
    mime_type, _ = mimetypes.guess_type(file)
    kind = mime_type.partition("/")[0] if mime_type else "image"
    return {"type": kind, kind: Path(file).read_bytes()}


@dataclass
class ChatSession:
    """The state of one visitor's page. Each side is given its own earlier replies, and never the other's."""

    side_names: list[str]
    system_messages: Messages
    turns: list[Turn] = field(default_factory=list)
    pending: Turn | None = None  # the turn that is being answered, or waits to be
    status: str = ""
    shading_html: str = ""  # the fusion's last reply, with each token coloured by the model that it came from

    def ask(self, generator: TextGenerator, text: str, files: list[str], is_chat: bool) -> bool:
        """Take a question, which `answer` then answers. If it is refused, return False and say why in `status`."""
        if self.pending:
            self.status = "Wait for this answer, or press Stop."
            return False
        if not text.strip() and not files:
            self.status = "Type something first."
            return False
        turn = Turn(text, files, is_chat, replies=[""] * len(self.side_names))
        try:
            for side in range(len(self.side_names)):
                generator.encoder.encode(self._prompt(turn, side))  # only to find out whether the model can read it
        except InputError as error:
            is_too_long = "tokens" in str(error) or "limit" in str(error)
            self.status = TOO_LONG if is_too_long else str(error)
            return False
        self.turns = [*self.turns, turn]  # a new list, since another thread may be drawing the old one
        self.pending = turn
        self.status = WAITING
        self.shading_html = ""
        return True

    def answer(self, generator: TextGenerator, sampling: Sampling, gates: dict[str, float]) -> Iterator[None]:
        """Answer the pending turn, and yield whenever the page should be drawn. Closing this stops the model.

        `gates` has the visitor's value for each of a fusion's gates. It is empty for any other model.
        """
        turn = self.pending
        if turn:
            with ThreadPoolExecutor(1) as thread:
                work = thread.submit(self._answer_turn, generator, turn, sampling, gates)
                try:
                    while wait([work], REDRAW_SECONDS).not_done:
                        yield
                finally:
                    turn.is_stopped = True
        yield

    def stop(self) -> None:
        """End the answer where it is."""
        turn = self.pending
        if turn:
            turn.is_stopped = True
            self.pending = None
            self.status = "Stopped."

    def clear(self) -> None:
        """Start over."""
        self.stop()
        self.turns = []
        self.status = ""
        self.shading_html = ""

    def _prompt(self, turn: Turn, side: int) -> str | Messages:
        """What one side reads for this turn, checked as any stranger's request is."""
        if not turn.is_chat and not turn.files:
            return read_prompt(turn.text)
        history: list[object] = []
        for earlier in self.turns:
            if earlier is not turn:
                history += [earlier.message, {"role": "assistant", "content": earlier.replies[side]}]
        return read_messages([*self.system_messages, *history, turn.message])

    def _answer_turn(self, generator: TextGenerator, turn: Turn, sampling: Sampling, gates: dict[str, float]) -> None:
        status = ""
        shading_html = ""
        try:
            shading_html = self._write_replies(generator, turn, sampling, gates)
        except CancelledError:
            pass
        except Exception:  # the details are of no use to the visitor, so they go to the log
            traceback.print_exc()
            status = FAILED
        if self.pending is turn:  # otherwise the visitor has stopped it, and may have asked again
            self.pending = None
            self.status = status
            self.shading_html = shading_html

    def _write_replies(self, generator: TextGenerator, turn: Turn, sampling: Sampling, gates: dict[str, float]) -> str:
        """Generate each side's reply, and return the shading. Raises `CancelledError` once the turn is stopped."""

        def raise_if_stopped() -> None:
            if turn.is_stopped:
                raise CancelledError

        def add_text(side: int, piece: str) -> None:
            raise_if_stopped()
            turn.replies[side] += piece

        # Both sides get the same seed, so that their replies differ only by what the donors do.
        sampling = replace(sampling, seed=int(torch.randint(2**31, ())))
        sides = [replace(sampling, gates=0.0), replace(sampling, gates=gates)] if gates else [sampling]
        for side, side_sampling in enumerate(sides):
            raise_if_stopped()
            self.status = f"{self.side_names[side]} is writing…"
            reply = generator.reply(self._prompt(turn, side), side_sampling, partial(add_text, side))
        return shaded(generator, reply, gates) if gates else ""
