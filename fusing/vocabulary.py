"""Tables between two tokenizers, which let a whole donor read the host's tokens and vote on them."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..base_chat import encode, encode_text, opening, render
from ..base_errors import InputError
from ..configuration_oblivion import SeamConfig
from ..oblivion_tokens import PIECES

BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
# A processor writes these, so the host need not keep them. Yet SmolVLM bets all on one after a text's first token.
OF_MEDIA = re.compile("image|video|audio|vision")


class Vocabulary:
    """The bytes that each token spells. A special token, or an id that the tokenizer lacks, spells none."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int) -> None:
        self.tokenizer, ids = tokenizer, range(min(size, len(tokenizer)))
        self.special = {x.content: id for id, x in tokenizer.added_tokens_decoder.items() if x.special and id < size}
        # After another token, since some decoders drop a text's leading space.
        lead, skip = encode_text(tokenizer, "a"), len(tokenizer.decode(encode_text(tokenizer, "a")))
        texts = tokenizer.decode([[*lead, id] for id in ids], clean_up_tokenization_spaces=False)
        names = tokenizer.convert_ids_to_tokens(ids)
        self.spelling = [
            b"" if name in self.special else _bytes(x[skip:], name) for x, name in zip(texts, names, strict=True)
        ]
        self.spelling += [b""] * (size - len(ids))
        # Of two tokens with one spelling, the one that is not a byte fallback comes later.
        self.id_of = {spelling: id for id, spelling in enumerate(self.spelling) if spelling}

    def pieces(self, spelling: bytes) -> list[int]:
        """The tokens that spell these bytes, as the tokenizer would choose them. Empty if none do."""
        if spelling in self.id_of or not spelling:
            return [self.id_of[spelling]] if spelling else []
        ids = encode_text(self.tokenizer, spelling.decode(errors="ignore"))
        if b"".join(self.spelling[id] if id < len(self.spelling) else b"?" for id in ids) == spelling:
            return ids
        ids = list(self._longest_first(spelling))
        return [] if -1 in ids else ids

    def _longest_first(self, spelling: bytes) -> Iterator[int]:
        while spelling:
            end = next((end for end in range(len(spelling), 0, -1) if spelling[:end] in self.id_of), len(spelling))
            yield self.id_of.get(spelling[:end], -1)
            spelling = spelling[end:]

    def end_of_turn(self) -> int | None:
        """The first special token after a reply, or else the end of a text."""
        talk = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        try:
            after = encode(self.tokenizer, render(self.tokenizer, talk).rpartition("Hello")[2])[0]
        except InputError:
            after = []
        return next((id for id in after if id in self.special.values()), self.tokenizer.eos_token_id)


def _bytes(text: str, name: str | None) -> bytes:
    if "\ufffd" not in text:
        return text.encode()
    if fallback := re.fullmatch(r"<0x(..)>", name or ""):
        return bytes.fromhex(fallback[1])
    return bytes(map(BYTES.__getitem__, name)) if name and set(name) <= BYTES.keys() else text.encode()


def token_tables(seam: SeamConfig, *tokenizers: PreTrainedTokenizerBase) -> dict[str, Tensor]:
    """The buffers of a whole donor's seam, by name, from the host's tokenizer and the donor's. Sets its `opening`."""
    none = seam.donor_config.vocab_size
    host, donor = Vocabulary(tokenizers[0], seam.known_tokens), Vocabulary(tokenizers[1], none)
    starts = [opening(x) for x in tokenizers]
    seam.opening = starts[1][0] if starts[1] and not starts[0] else None
    spelt = [donor.pieces(spelling) for spelling in [*host.spelling, b""]]
    groups = [pieces[0] if pieces else none for pieces in spelt]
    firsts = (host.pieces(spelling)[:1] for spelling in donor.spelling)
    donor_groups = [groups[first[0]] if first else none for first in firsts]
    of_media = {id for name, id in host.special.items() if OF_MEDIA.search(name)}
    keeps = [group == none and id not in of_media for id, group in enumerate(groups)]

    # The donor reads a special token as its own of that role, or of that name, or else spelt out.
    read = {
        id: [donor.special[x]] if x in donor.special else donor.pieces(x.encode()) for x, id in host.special.items()
    }
    ends = [(x.tokenizer.eos_token_id, x.end_of_turn()) for x in (host, donor)]
    roles = [*zip(starts[0], starts[1], strict=False), *zip(*ends, strict=True)]
    read |= {ours: [theirs] for ours, theirs in roles if None not in (ours, theirs) and theirs < none}
    pieces = [(read.get(id) or own or [0])[-PIECES:] for id, own in enumerate(spelt)]
    # Either parent may end a turn: what the donor gives to its ends is added to what the host gave to its own.
    if (end := ends[0][1]) is not None and (theirs := [id for id in ends[1] if id in donor.special.values()]):
        groups[end] = theirs[-1]
        donor_groups = [theirs[-1] if id in theirs else group for id, group in enumerate(donor_groups)]
    tables: dict[str, list] = {"tokens.pieces": [own + [-1] * (PIECES - len(own)) for own in pieces]}
    tables |= {"vote.host_groups": groups, "vote.host_keeps": keeps, "vote.donor_groups": donor_groups}
    return {name: torch.tensor(x, dtype=torch.int32) for name, x in tables.items() if seam.votes or "vote" not in name}
