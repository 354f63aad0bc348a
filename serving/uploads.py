"""The files that a visitor attaches on the chat page, and what to say if the model cannot read one.

The loaders' own messages name libraries, formats and arguments. These name the file, and say what to try.
"""

import mimetypes
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..base_errors import InputError


class KindWords(NamedTuple):
    """How the page speaks of one kind of media."""

    one: str
    many: str
    formats: str  # some that always work


KINDS = {
    "image": KindWords("a picture", "pictures", "JPEG or PNG"),
    "video": KindWords("a video", "videos", "MP4"),
    "audio": KindWords("a recording", "recordings", "MP3 or WAV"),
}


@dataclass(frozen=True)
class Upload:
    """An attached file. It holds the file's bytes, because Gradio deletes uploads after a while."""

    path: Path
    kind: str  # the first half of its MIME type
    data: bytes

    @property
    def part(self) -> dict[str, Any]:
        """The file as a part of a message."""
        return {"type": self.kind, self.kind: self.data}

    @property
    def quoted_name(self) -> str:
        """The file's name, as it stands in a message to the visitor."""
        return f"“{self.path.name}”"

    def explain(self, error: Exception) -> str:
        """What to tell the visitor, if a prompt with nothing but this file raises `error`."""
        if is_over_a_limit(error):
            return f"{self.quoted_name} is too large for this model. Try a smaller or shorter one."
        words = KINDS[self.kind]
        return f"{self.quoted_name} cannot be opened as {words.one}. It may be damaged. Try it as {words.formats}."


def read_upload(path: Path, readable_kinds: set[str]) -> Upload:
    """Read a file, unless its name or size shows that the model cannot. One of unknown type is tried as a picture."""
    mime_type, _ = mimetypes.guess_type(path)
    kind = mime_type.partition("/")[0] if mime_type else "image"
    upload = Upload(path, kind, path.read_bytes())
    if kind not in readable_kinds:
        raise InputError(f"This model cannot read {upload.quoted_name}. It takes {_list_inputs(readable_kinds)}.")
    if not upload.data:
        raise InputError(f"{upload.quoted_name} is empty.")
    return upload


def is_over_a_limit(error: Exception) -> bool:
    """Whether a prompt was refused for its size: its tokens, characters, pixels, seconds or bytes."""
    return isinstance(error, InputError) and any(phrase in str(error) for phrase in ("limit", "at most"))


def _list_inputs(readable_kinds: set[str]) -> str:
    names = ["typed text", *(words.many for kind, words in KINDS.items() if kind in readable_kinds)]
    if len(names) == 1:
        return "only typed text"
    return f"{', '.join(names[:-1])} and {names[-1]}"
