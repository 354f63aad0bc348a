"""One visitor's chat on the demo page. All that the page shows is drawn from this, so a late update cannot be stale."""

import mimetypes
import traceback
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..base_chat import Messages
from ..base_errors import InputError
from .generator import TextGenerator
from .requests import read_prompt
from .shading import shaded

PAUSE = 0.1  # seconds between updates
WAITING = "Waiting for the model, which answers one visitor at a time…"
FAILED = "The model could not answer that. Try a shorter message, or start over."


@dataclass
class Turn:
    """A question, and each side's reply so far."""

    typed: str
    files: list[str]
    replies: list[str]
    as_chat: bool
    stopped: bool = False

    def __post_init__(self) -> None:
        kinds = [(mimetypes.guess_type(file)[0] or "image/").partition("/")[0] for file in self.files]
        parts = [{"type": kind, kind: Path(file).read_bytes()} for kind, file in zip(kinds, self.files, strict=True)]
        self.question = {"role": "user", "content": [*parts, {"type": "text", "text": self.typed}]}


@dataclass
class Conversation:
    """Each side is fed its own earlier replies. `pending` is the turn that is not yet answered."""

    sides: list[str]
    opening: Messages
    turns: list[Turn] = field(default_factory=list)
    pending: Turn | None = None
    status: str = ""
    shades: str = ""

    def prompt(self, turn: Turn, side: int) -> str | Messages:
        """What one side reads for this turn."""
        before = (x for x in self.turns if x is not turn)
        earlier = [x for old in before for x in (old.question, {"role": "assistant", "content": old.replies[side]})]
        return read_prompt([*self.opening, *earlier, turn.question] if turn.as_chat or turn.files else turn.typed)

    def ask(self, generator: TextGenerator, typed: str, files: list[str], as_chat: bool) -> bool:
        """Take a question, or else say in `status` why not."""
        try:
            if self.pending or not (typed.strip() or files):
                raise InputError("Wait for this answer, or press Stop." if self.pending else "Type something first.")
            turn = Turn(typed, files, [""] * len(self.sides), as_chat)
            for side in range(len(self.sides)):
                generator.prompter(self.prompt(turn, side))
        except InputError as error:
            too_long = "tokens" in str(error) or "limit" in str(error)
            self.status = (
                "That is more than this model can read. Shorten it, or start over." if too_long else str(error)
            )
            return False
        self.turns, self.pending, self.status, self.shades = [*self.turns, turn], turn, WAITING, ""
        return True

    def stop(self) -> None:
        """End the answer where it is."""
        if self.pending:
            self.pending.stopped, self.pending, self.status = True, None, "Stopped."

    def clear(self) -> None:
        """Start over."""
        self.stop()
        self.turns, self.status, self.shades = [], "", ""

    def answer(self, generator: TextGenerator, gates: dict[str, float], **options: Any) -> Iterator[None]:
        """Answer the pending turn, and yield whenever it is time to draw. Closing this stops the model."""
        if turn := self.pending:
            with ThreadPoolExecutor(1) as pool:
                work = pool.submit(self._write, generator, turn, gates, options)
                try:
                    while wait([work], PAUSE).not_done:
                        yield
                finally:
                    turn.stopped = True
        yield

    def _write(self, generator: TextGenerator, turn: Turn, gates: dict[str, float], options: dict[str, Any]) -> None:
        def show(side: int, piece: str) -> None:
            if turn.stopped:
                raise CancelledError
            turn.replies[side] += piece

        seed, status, shades = int(torch.randint(2**31, ())), "", ""
        settings: list[dict[str, Any]] = [{"gates": 0.0}, {"gates": gates}] if gates else [{}]
        try:
            for side, own in enumerate(settings):
                show(side, "")
                self.status = f"{self.sides[side]} is writing…"
                torch.manual_seed(seed)  # both sides draw the same numbers
                reply = generator.reply(self.prompt(turn, side), partial(show, side), **options, **own)
            shades = shaded(generator, reply, gates) if gates else ""
        except CancelledError:
            pass
        except Exception:  # the visitor can do nothing with it, and whoever runs the page may
            traceback.print_exc()
            status = FAILED
        if self.pending is turn:
            self.pending, self.status, self.shades = None, status, shades
