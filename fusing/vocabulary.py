"""A tokenizer's vocabulary as bytes: what each token spells, and which tokens spell given bytes.

Bytes are what the tokens of two tokenizers have in common, so `fuse` and `scan` match vocabularies through them.
"""

from collections.abc import Collection
from typing import Self

from transformers import PreTrainedTokenizerBase

from ..base_chat import encode, encode_text, render
from ..base_conversation import Messages
from ..base_errors import InputError
from ..checkpoints.source import Source
from ..utils.token_bytes import BYTE_FALLBACK, token_bytes


class Vocabulary:
    """The tokens of a model with `size` embeddings, which may be more or fewer than its tokenizer has.

    Attributes:
        special: The id of each special token, by its name.
        spelling: The bytes of each token, by its id. They are empty for a special token, and for an id that the
            tokenizer lacks.
        id_of: The id of the token for each spelling.
        stops: The tokens that end a reply or a text: `stop_ids`, which the model's generation settings name, and
            those that its tokenizer and chat template show.
        protocol: The tokens that are signals and not text, such as `<tool_call>`: the stops, and all added tokens but
            runs of white space, whether or not they are marked as special.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int, stop_ids: Collection[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.special: dict[str, int] = {}
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token.special and token_id < size:
                self.special[token.content] = token_id
        self.spelling = self._spell_tokens(min(size, len(tokenizer)))
        self.spelling += [b""] * (size - len(self.spelling))

        # If a byte fallback and an ordinary token have one spelling, the tokenizer writes the ordinary one.
        fallbacks = {token_id for name, token_id in tokenizer.get_vocab().items() if BYTE_FALLBACK.fullmatch(name)}
        self.id_of: dict[bytes, int] = {}
        for token_id, spelling in enumerate(self.spelling):
            if spelling and (token_id not in fallbacks or spelling not in self.id_of):
                self.id_of[spelling] = token_id

        ends = (*stop_ids, tokenizer.eos_token_id, self.end_of_turn())
        self.stops = {token_id for token_id in ends if token_id is not None and token_id < size}
        added = [token_id for token_id in tokenizer.added_tokens_decoder if token_id < size]
        self.protocol = self.stops | {token_id for token_id in added if not self.spelling[token_id].isspace()}

    @classmethod
    def of_model(cls, source: Source, size: int) -> Self:
        """The vocabulary of a checkpoint, with the stop tokens of its generation settings."""
        stop_ids = source.generation_config().eos_token_id
        return cls(source.shared_tokenizer, size, stop_ids if isinstance(stop_ids, list) else [stop_ids])

    def has_same_text_tokens(self, other: "Vocabulary") -> bool:
        """Whether both cut text into the same pieces, whatever their ids and their special tokens."""
        return self._text_spellings() == other._text_spellings()

    def _text_spellings(self) -> set[bytes]:
        return {spelling for spelling, token_id in self.id_of.items() if token_id not in self.protocol}

    def _spell_tokens(self, count: int) -> list[bytes]:
        # Each token is decoded after another, because some decoders drop the leading space of a text.
        prefix_ids = encode_text(self.tokenizer, "a")
        prefix_length = len(self.tokenizer.decode(prefix_ids))
        sequences = [[*prefix_ids, token_id] for token_id in range(count)]
        texts = self.tokenizer.decode(sequences, clean_up_tokenization_spaces=False)
        names = self.tokenizer.convert_ids_to_tokens(range(count))
        return [
            b"" if name in self.special else token_bytes(text[prefix_length:], name)
            for text, name in zip(texts, names, strict=True)
        ]

    def tokenize(self, spelling: bytes) -> list[int]:
        """The tokens that spell exactly these bytes, as the tokenizer would choose them. Empty if none do."""
        if not spelling:
            return []
        if spelling in self.id_of:
            return [self.id_of[spelling]]
        ids = encode_text(self.tokenizer, spelling.decode(errors="ignore"))
        in_range = all(token_id < len(self.spelling) for token_id in ids)
        if in_range and b"".join(self.spelling[token_id] for token_id in ids) == spelling:
            return ids
        # The bytes hold part of a character, or the tokenizer changed them, as by adding a leading space.
        return self._tokenize_greedily(spelling)

    def _tokenize_greedily(self, spelling: bytes) -> list[int]:
        """Take the longest token that starts the bytes, until none are left. Empty if at some point no token fits."""
        ids = []
        while spelling:
            length = len(spelling)
            while length > 0 and spelling[:length] not in self.id_of:
                length -= 1
            if length == 0:
                return []
            ids.append(self.id_of[spelling[:length]])
            spelling = spelling[length:]
        return ids

    def end_of_turn(self) -> int | None:
        """The first special token that the chat template puts after a reply. Without one, the EOS token."""
        messages: Messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        try:
            _, _, after_reply = render(self.tokenizer, messages).rpartition("Hello")
            ids = encode(self.tokenizer, after_reply).ids
        except InputError:
            return self.tokenizer.eos_token_id
        for token_id in ids:
            if token_id in self.special.values():
                return token_id
        return self.tokenizer.eos_token_id
