"""Lets a donor model read the host model's text in its own tokens, and lines its prediction up with the host's tokens.

After a host token, the text may end in the middle of what would be one token to the donor. Having read " un", "bel",
the donor thinks "ievable" unlikely, because it would have written " unbelievable" at once. So its prediction at the end
of the text is not enough. A cover is a way for the donor to reach or pass that end: some of its tokens as context, and
then one more token that starts at or before the end and runs past it. Each cover has the probability of its context
times that of its last token, and votes for the bytes of that token which lie past the end.

Those bytes go to a group of host tokens (see oblivion_vote.py): the group of the first token that the host's tokenizer
would make of them. A cover counts only while the host's tokens keep following that route. Otherwise " then" would be
counted again after the host had chosen " the" instead.
"""

import json
import re
import threading
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer
from transformers import TokenizersBackend

from .base_chat import encode, render_conversation
from .base_conversation import Conversation
from .base_errors import InputError
from .oblivion_transcript import ChatMarkup, HostFormat, OpenText, Symbols, bytes_of

LOOK_BACK = 3  # a cover's last token starts at most this many donor tokens before the end of the text
# A long text is tokenised in chunks, so that only the last one changes from token to token. A chunk ends between two
# words, after a single line break, or before a Chinese full stop, where no usual tokenizer has a token across.
CHUNK_BYTES = 256
LETTER = rb"[A-Za-z\x80-\xff]"  # or any byte of a character that is not ASCII
CHUNK_END = re.compile(rb"(?<=%b)(?= %b)|(?<=\S\n)(?=%b)|(?<=[\xe4-\xe9]..)(?=\xe3\x80\x82)" % (LETTER, LETTER, LETTER))
TEXTS_PER_BATCH = 256  # the tokenizer spreads a batch over all cores
MIN_TEXTS_FOR_THREADS = 16  # waking them takes longer than tokenising fewer
AFTER_SPACE = -1  # as an offset into a donor token: the token with a space before it

TokenIds = tuple[int, ...]


@dataclass
class TextTables:
    """All that a fusion stores in order to translate between its host's tokens and one donor's. `fuse` makes it.

    Attributes:
        host_symbols: What each host token spells, as in oblivion_transcript.py.
        host_groups: The group of each host token.
        donor_symbols: What each donor token spells. It is empty for a token that never votes for text.
        routes: For each donor token in turn, a group for each of its offsets, from `AFTER_SPACE` to its last byte:
            the group to which the bytes from that offset on are sent.
        donor_tokenizer: The donor's tokenizer.json.
        donor_settings: Its chat template and its named special tokens.
        donor_bos: The tokens that the donor puts before a plain document.
        donor_space_before_document: Whether it puts a space there too, as SentencePiece does.
        donor_space_before_reply: Whether its chat template puts a space before a reply.
        donor_takes_tools: Whether its chat template shows tools.
        The other fields are the arguments of `HostFormat`.
    """

    host_symbols: list[Symbols]
    host_groups: list[int]
    host_markup: ChatMarkup
    host_document_bounds: Symbols
    host_stops: Symbols
    host_space_before_document: bool
    donor_symbols: list[Symbols]
    routes: list[int]
    donor_tokenizer: str
    donor_settings: dict[str, str]
    donor_bos: list[int]
    donor_space_before_document: bool
    donor_space_before_reply: bool
    donor_takes_tools: bool

    def to_bytes(self) -> bytes:
        """Compressed JSON, which a fusion keeps among its tensors, so that it goes wherever the weights go."""
        return zlib.compress(json.dumps({**vars(self), "host_markup": asdict(self.host_markup)}).encode())

    @classmethod
    def from_bytes(cls, data: bytes) -> "TextTables":
        """The inverse of `to_bytes`."""
        fields = json.loads(zlib.decompress(data))
        fields["host_markup"] = ChatMarkup(**fields["host_markup"])
        return cls(**fields)


class Endings(NamedTuple):
    """Some donor tokens that can end a cover, and the group for which each votes."""

    token_ids: np.ndarray
    groups: np.ndarray


class Cover(NamedTuple):
    """All the covers that share a context."""

    context: TokenIds  # the donor's tokens after the stem
    endings: Endings | None  # None if the context spells all of the text, so that every token can follow whole


class Reading(NamedTuple):
    """How the donor reads the text up to one host token."""

    stem: TokenIds  # the prompt and any finished chunks, which all covers share
    tokens: TokenIds  # the rest of the text, as the donor would tokenise it if it ended here
    covers: list[Cover]


class HostStep(NamedTuple):
    """A host token that was chosen, and that a cover must have been routed through."""

    distance: int  # how many bytes before the end of the text it starts
    group: int


class HostText(NamedTuple):
    """The host's tokens of one document, and the places among them after which a reading is wanted."""

    ids: np.ndarray
    positions: Sequence[int]


class _DonorInput(NamedTuple):
    """The text up to one host token, as the donor is to get it. All but its `tail` is tokenised already."""

    stem: TokenIds
    tail: bytes
    text_bytes: int  # with those of the finished chunks
    host_ids: np.ndarray
    host_text_bytes: int  # which may differ from `text_bytes` by a leading space
    awaits_space: bool = False  # the text is empty, and the host is yet to write a space that the donor will not see


class Translator:
    """Turns the host's tokens into `Reading`s. It keeps nothing but caches, so threads can share it."""

    def __init__(self, tables: TextTables) -> None:
        self.tables = tables
        self.host_format = HostFormat(
            tables.host_markup, tables.host_document_bounds, tables.host_stops, tables.host_space_before_document
        )
        self.prompt_tokenizer = TokenizersBackend(
            tokenizer_object=Tokenizer.from_str(tables.donor_tokenizer), **tables.donor_settings
        )
        self.prompt_lock = threading.Lock()  # Transformers changes a tokenizer's settings as it calls it
        self.text_tokenizer = continuing_tokenizer(tables.donor_tokenizer)

        self.host_symbols = np.array(tables.host_symbols, dtype=object)
        self.host_symbol_counts = np.array([len(symbols) for symbols in tables.host_symbols])
        self.host_byte_counts = [len(bytes_of(symbols)) for symbols in tables.host_symbols]
        self.spellings = [bytes_of(symbols) for symbols in tables.donor_symbols]
        self.id_of_spelling = {spelling: token_id for token_id, spelling in enumerate(self.spellings) if spelling}
        # In this order, the tokens that begin with given bytes lie next to each other.
        self.sorted_ids = np.array(sorted(range(len(self.spellings)), key=self.spellings.__getitem__))
        self.sorted_spellings = [self.spellings[token_id] for token_id in self.sorted_ids]
        self.routes = np.array(tables.routes)
        route_counts = np.array([len(spelling) + 1 for spelling in self.spellings])
        self.route_of_first_byte = route_counts.cumsum() - route_counts + 1

        self._prompt = lru_cache(256)(self._encode_prompt)
        self._chunk = lru_cache(4096)(self._encode_bytes)
        self._stem = lru_cache(256)(self._add_finished_chunks)
        self._endings = lru_cache(16384)(self._find_endings)

    def read(self, documents: Sequence[HostText]) -> Iterator[Reading | None]:
        """For each of the documents' positions in turn, the reading of all up to and with that token.

        It is None where the donor has no say, as in a user's turn.
        """
        pending = (donor_input for document in documents for donor_input in self._donor_inputs(document))
        while True:
            batch = list(islice(pending, TEXTS_PER_BATCH))
            if not batch:
                return
            tails = [b"" if donor_input is None else donor_input.tail for donor_input in batch]
            for donor_input, tokens in zip(batch, self._encode_batch(tails), strict=True):
                yield None if donor_input is None else self._reading(donor_input, tokens)

    def _donor_inputs(self, document: HostText) -> Iterator[_DonorInput | None]:
        known_ids = np.minimum(document.ids, len(self.host_symbols) - 1)  # the last entry serves tokens added later
        ends = self.host_symbol_counts[known_ids].cumsum()
        symbols = "".join(self.host_symbols[known_ids].tolist())
        for position in document.positions:
            open_text = self.host_format.open_text(symbols[: ends[position]])
            yield None if open_text is None else self._donor_input(open_text, known_ids[: position + 1])

    def _donor_input(self, open_text: OpenText, host_ids: np.ndarray) -> _DonorInput:
        if open_text.history is None:
            prompt = tuple(self.tables.donor_bos)
            donor_adds_space = self.tables.donor_space_before_document
        else:
            prompt = self._prompt(open_text.history)
            donor_adds_space = self.tables.donor_space_before_reply

        # One side may begin a text with a space where the other does not.
        text = open_text.text
        host_alone_adds_space = open_text.starts_with_space and not donor_adds_space
        awaits_space = host_alone_adds_space and not text
        if host_alone_adds_space:
            text = text.removeprefix(b" ")
        elif donor_adds_space and not open_text.starts_with_space:
            text = b" " + text

        # The first call is the same for many tokens in a row, and is cached. The second has little left to do.
        stem, start = self._stem(prompt, text[: len(text) - len(text) % CHUNK_BYTES], 0)
        stem, start = self._add_finished_chunks(stem, text, start)
        return _DonorInput(stem, text[start:], len(text), host_ids, len(open_text.text), awaits_space)

    def _reading(self, donor_input: _DonorInput, tokens: TokenIds) -> Reading | None:
        """`tokens` are those of the tail."""
        stem = donor_input.stem
        if not stem and not tokens:
            return None
        if donor_input.awaits_space:
            return Reading(stem, (), [Cover((), self._endings_after_space())])
        contexts = self._contexts(donor_input.tail, tokens)
        longest_reach = max(map(len, contexts.values())) + 1
        steps = self._last_steps(donor_input.host_ids, min(donor_input.host_text_bytes, CHUNK_BYTES, longest_reach))
        covers = []
        for context, overhang in contexts.items():
            if not stem and not context:  # a donor without BOS predicts no first token
                continue
            if not overhang:
                covers.append(Cover(context, None))
                continue
            # A token before which the host's space was dropped was routed as if it began with that space.
            reach = len(overhang) + 1 if len(overhang) == donor_input.text_bytes else len(overhang)
            endings = self._endings(overhang, tuple(step for step in steps if step.distance <= reach))
            if len(endings.token_ids):
                covers.append(Cover(context, endings))
        return Reading(stem, tokens, covers)

    def _add_finished_chunks(self, stem: TokenIds, text: bytes, start: int) -> tuple[TokenIds, int]:
        """`stem` with the tokens of the text's finished chunks from `start` on, and where the rest of it starts."""
        while True:
            chunk_end = CHUNK_END.search(text, start + CHUNK_BYTES)
            if chunk_end is None:
                return stem, start
            stem += self._chunk(text[start : chunk_end.start()])
            start = chunk_end.start()

    def _last_steps(self, host_ids: np.ndarray, max_distance: int) -> list[HostStep]:
        """The host's tokens that spell up to so many bytes at the end of the text, from the last backwards."""
        steps = []
        distance = 0
        for token_id in host_ids[::-1]:
            length = self.host_byte_counts[token_id]
            distance += length
            if distance > max_distance:
                break
            if length:
                steps.append(HostStep(distance, self.tables.host_groups[token_id]))
        return steps

    def _contexts(self, text: bytes, tokens: TokenIds) -> dict[TokenIds, bytes]:
        """The contexts from which a cover may start, each with the overhang: the end of `text` that it leaves out."""
        contexts = {tokens: b""}
        contexts.update(self._look_back(text, tokens, excess=0))
        if text[-1:].isspace():
            # Tokenizers split a run of white space differently once a word follows it, and again if a number does.
            for follower in (b"a", b"1"):
                longer = text + follower
                contexts.update(self._look_back(longer, self._encode_bytes(longer), excess=1))
        return contexts

    def _look_back(self, text: bytes, tokens: TokenIds, excess: int) -> dict[TokenIds, bytes]:
        """The contexts that leave out the last few `tokens` of `text`, whose last `excess` bytes are made up."""
        contexts = {}
        left_out = b""
        for length in range(len(tokens) - 1, max(len(tokens) - LOOK_BACK, 0) - 1, -1):
            left_out = self.spellings[tokens[length]] + left_out
            if not self.spellings[tokens[length]] or not text.endswith(left_out):  # the tokenizer changed the text
                break
            contexts[tokens[:length]] = left_out[: len(left_out) - excess]
        return contexts

    def _find_endings(self, overhang: bytes, steps: tuple[HostStep, ...]) -> Endings:
        """The donor's tokens that begin with `overhang` and are longer, and that were routed through `steps`."""
        first = bisect_right(self.sorted_spellings, overhang)
        last = bisect_left(self.sorted_spellings, overhang + b"\xff\xff")  # no text holds those two bytes
        token_ids = self.sorted_ids[first:last]
        starts_within_host_token = all(step.distance != len(overhang) for step in steps)
        if starts_within_host_token and overhang.endswith(b" "):
            # No route can be checked here. But had more spaces been coming, the host would have taken a longer token.
            longer_run = overhang + b" "
            ends_run = [not spelling.startswith(longer_run) for spelling in self.sorted_spellings[first:last]]
            token_ids = token_ids[np.array(ends_run, dtype=bool)]
        for step in steps:
            token_ids = token_ids[self._route(token_ids, len(overhang) - step.distance) == step.group]
        return Endings(token_ids, self._route(token_ids, len(overhang)))

    def _endings_after_space(self) -> Endings:
        return Endings(self.sorted_ids, self._route(self.sorted_ids, AFTER_SPACE))

    def _route(self, token_ids: np.ndarray, offset: int) -> np.ndarray:
        return self.routes[self.route_of_first_byte[token_ids] + offset]

    def _encode_bytes(self, data: bytes) -> TokenIds:
        return self._encode_batch([data])[0]

    def _encode_batch(self, batch: list[bytes]) -> list[TokenIds]:
        """The donor's tokens for some texts. Bytes that are not a whole character take its longest tokens that fit."""
        parts_by_text = [list(_split_at_broken_bytes(data)) for data in batch]
        texts = [text for parts in parts_by_text for text, _ in parts]
        if len(texts) < MIN_TEXTS_FOR_THREADS:
            encodings = iter([self.text_tokenizer.encode(text, add_special_tokens=False) for text in texts])
        else:
            encodings = iter(self.text_tokenizer.encode_batch_fast(texts, add_special_tokens=False))
        encoded = []
        for parts in parts_by_text:
            token_ids: list[int] = []
            for _, broken in parts:
                token_ids += self._within_vocabulary(next(encodings).ids)
                token_ids += spell_greedily(broken, self.id_of_spelling)
            encoded.append(tuple(token_ids))
        return encoded

    def _within_vocabulary(self, token_ids: list[int]) -> list[int]:
        """The tokens, with any added token that the donor has no embedding for spelt out."""
        if max(token_ids, default=0) < len(self.spellings):
            return token_ids
        known = []
        for token_id in token_ids:
            if token_id < len(self.spellings):
                known.append(token_id)
            else:
                content = self.text_tokenizer.id_to_token(token_id) or ""
                known += spell_greedily(content.encode(), self.id_of_spelling)
        return known

    def _encode_prompt(self, history: Symbols) -> TokenIds:
        """The donor's prompt for its reply to the conversation in `history`."""
        conversation = self.host_format.conversation(history)
        forms = [conversation]
        if conversation.tools:
            # A donor whose template cannot show these tools gets the host's words about them, so that it expects calls.
            turns = [message for message in conversation.messages if message["role"] != "system"]
            described = Conversation([{"role": "system", "content": self.host_format.system_text(history)}, *turns])
            forms = [conversation, described] if self.tables.donor_takes_tools else [described]

        with self.prompt_lock:
            for form in forms:
                with suppress(InputError):
                    return self._render(form)
            return self._render(_system_as_user(forms[-1]))  # some templates take no system turn

    def _render(self, conversation: Conversation) -> TokenIds:
        # The reply is the host's to shape, so the donor must not count on reasoning first.
        conversation = conversation.with_options(add_generation_prompt=True, enable_thinking=False)
        prompt = render_conversation(self.prompt_tokenizer, conversation)
        return tuple(self._within_vocabulary(encode(self.prompt_tokenizer, prompt).ids))


def _split_at_broken_bytes(data: bytes) -> Iterator[tuple[str, bytes]]:
    """Each run of whole characters, with the bytes after it that are none.

    A space goes with the broken bytes that follow it, since one token often spells it and the start of a character.
    """
    while data:
        try:
            text = data.decode()
        except UnicodeDecodeError as error:
            whole = data[: error.start].removesuffix(b" ")
            yield whole.decode(), data[len(whole) : error.end]
            data = data[error.end :]
        else:
            yield text, b""
            return


def _system_as_user(conversation: Conversation) -> Conversation:
    """The conversation with any system message put at the start of the first user message."""
    first, *others = conversation.messages
    if first["role"] != "system":
        return conversation
    question, *later = others
    content = f"{first['content']}\n\n{question['content']}"
    return replace(conversation, messages=[{"role": "user", "content": content}, *later])


def spell_greedily(data: bytes, id_of_spelling: dict[bytes, int]) -> list[int]:
    """Tokens for `data`, taking the longest that fits each time. A byte that no token spells is left out."""
    token_ids = []
    while data:
        length = next((length for length in range(len(data), 0, -1) if data[:length] in id_of_spelling), None)
        if length is not None:
            token_ids.append(id_of_spelling[data[:length]])
        data = data[length or 1 :]
    return token_ids


def continuing_tokenizer(tokenizer_json: str) -> Tokenizer:
    """A tokenizer for text that continues other text: it puts no space first, and spells special tokens out."""

    def without_prefix(section: Any) -> Any:
        if isinstance(section, list):
            return [without_prefix(item) for item in section]
        if not isinstance(section, dict):
            return section
        if section.get("type") == "Prepend":
            return {"type": "Sequence", "normalizers": []}
        changed = {key: without_prefix(value) for key, value in section.items()}
        if "prepend_scheme" in section:
            changed["prepend_scheme"] = "never"
        if "add_prefix_space" in section:
            changed["add_prefix_space"] = False
        return changed

    fields = json.loads(tokenizer_json)
    fields["normalizer"] = without_prefix(fields["normalizer"])
    fields["pre_tokenizer"] = without_prefix(fields["pre_tokenizer"])
    fields["truncation"] = None
    fields["padding"] = None
    tokenizer = Tokenizer.from_str(json.dumps(fields))
    tokenizer.encode_special_tokens = True
    return tokenizer
