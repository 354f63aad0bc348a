"""Turns a reply's tokens into text as they come, for `TextGenerator` and for the server.

It goes by the bytes that each token spells. A tokenizer's own decoder cannot be given a reply piece by piece: it may
drop the space that a piece begins with, and one stray byte may make it rewrite text that has already been sent.
"""

import codecs
from collections.abc import Collection

from transformers import PreTrainedTokenizerBase

from ..base_chat import encode_text
from ..utils.token_bytes import token_bytes


class Spelling:
    """The bytes of a tokenizer's tokens, each worked out when it is first needed.

    Attributes:
        markers: The names of the tokens that are no text, by id: the special tokens, and the added tokens among the
            model's `stop_ids`, which not every tokenizer declares special.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: Collection[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.markers: dict[int, str] = {}
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token.special or token_id in stop_ids:
                self.markers[token_id] = token.content
        self.known = dict.fromkeys(self.markers, b"")
        # Each token is decoded after these, because some decoders drop the leading space of a text.
        self.prefix_ids = encode_text(tokenizer, "a")
        self.prefix_length = len(self._decode(self.prefix_ids))

    def bytes_of(self, token_id: int) -> bytes:
        """What the token adds to a text. It is empty for a marker, and for an id that the tokenizer lacks."""
        if token_id not in self.known:
            self.known[token_id] = self._spell(token_id)
        return self.known[token_id]

    def bytes_at_start(self, token_id: int) -> bytes:
        """The same for the first token of a text, from which SentencePiece drops a space."""
        spelling = self.bytes_of(token_id)
        if spelling.startswith(b" ") and not self._decode([token_id]).startswith(" "):
            return spelling[1:]
        return spelling

    def marker_ids(self, names: Collection[str]) -> list[int]:
        """The ids of the markers among these strings."""
        return [token_id for token_id, name in self.markers.items() if name in names]

    def _spell(self, token_id: int) -> bytes:
        text = self._decode([*self.prefix_ids, token_id])[self.prefix_length :]
        return token_bytes(text, self.tokenizer.convert_ids_to_tokens(token_id))

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


class Detokenizer:
    """Decodes one reply. A byte that belongs to no character becomes U+FFFD.

    Args:
        continues_prompt: Whether the reply joins on to its prompt, and so keeps the space that it begins with.
    """

    def __init__(self, spelling: Spelling, continues_prompt: bool) -> None:
        self.spelling = spelling
        self.is_at_start = not continues_prompt
        self.utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.seen_markers: set[str] = set()

    def add(self, token_id: int, show_markers: bool = False) -> str:
        """The text that the token completes. A parser that must see the markers asks for their names."""
        marker = self.spelling.markers.get(token_id)
        if marker is not None and show_markers:
            self.seen_markers.add(marker)
            return marker
        spelling = self.spelling.bytes_of(token_id)
        if self.is_at_start and spelling:
            self.is_at_start = False
            spelling = self.spelling.bytes_at_start(token_id)
        return self.utf8.decode(spelling)

    def finish(self) -> str:
        """What is left when the reply ends, which may be inside a character."""
        return self.utf8.decode(b"", final=True)

    def without_markers(self, text: str) -> str:
        """Parsed text, without the names that `add` has shown."""
        for marker in self.seen_markers:
            text = text.replace(marker, "")
        return text
