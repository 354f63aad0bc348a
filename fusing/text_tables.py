"""Builds the tables with which a voting donor model reads its host model's text in its own tokens.

They are made once, from the two tokenizers, and stored with the fusion's weights. oblivion_covers.py says how they are
used. Host tokens are put in groups by the donor token with which their text begins, and a group has that token's id.
"""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from ..base_chat import bos_ids, encode_text
from ..base_errors import InputError
from ..configuration_oblivion import SeamConfig
from ..oblivion_covers import TextTables, continuing_tokenizer, spell_greedily
from ..oblivion_transcript import Symbols, special_symbol, symbols_of
from .chat_markup import TemplateProbe
from .token_tables import media_placeholders
from .vocabulary import Vocabulary


def build_text_tables(seam: SeamConfig, host: Vocabulary, donor: Vocabulary) -> dict[str, Tensor]:
    """The buffers of a seam that reads text, by name. This also sets the seam's `text_table_bytes`."""
    no_group = len(donor.spelling)
    donor_spellings = [b"" if token_id in donor.protocol else data for token_id, data in enumerate(donor.spelling)]
    host_groups = _group_host_tokens(host, donor)
    group_of = _route_remainders(_remainders(donor_spellings), host, donor, host_groups)
    donor_groups = [group_of.get(spelling, no_group) for spelling in donor_spellings]
    host_keeps = [group == no_group for group in host_groups]
    for token_id in media_placeholders(host):  # only a processor writes these
        host_keeps[token_id] = False

    # Either model may end a turn: what the donor gives to its ends is added to what the host gave to its own.
    host_end = host.end_of_turn()
    donor_ends = sorted(donor.stops)
    if host_end is not None and donor_ends:
        host_groups[host_end] = donor_ends[0]
        for token_id in donor_ends:
            donor_groups[token_id] = donor_ends[0]

    host_symbols = _symbols(host)
    donor_probe = TemplateProbe(donor.tokenizer, _symbols(donor))
    host_bos = bos_ids(host.tokenizer)
    bounds = {*host_bos, host.tokenizer.bos_token_id, host.tokenizer.eos_token_id} - {None}
    try:
        markup = TemplateProbe(host.tokenizer, host_symbols).markup(_special_symbols(host_bos))
        donor_space_before_reply = donor_probe.reply_starts_with_space()
    except InputError as error:
        raise InputError(
            f"Seam {seam.name!r}: the donor cannot be given the conversation, because of one of the two models: "
            f"{error}. With `reads: tokens` it reads the host's tokens as they are."
        ) from None

    tables = TextTables(
        host_symbols=[*host_symbols, ""],  # the last entry serves any token that is added later
        host_groups=host_groups,
        host_markup=markup,
        host_document_bounds=_special_symbols(bounds),
        host_stops=_special_symbols(host.stops),
        host_space_before_document=_puts_space_first(host),
        donor_symbols=[symbols_of(spelling) for spelling in donor_spellings],
        routes=[group_of.get(remainder, no_group) for remainder in _remainders(donor_spellings)],
        donor_tokenizer=donor.tokenizer.backend_tokenizer.to_str(),
        donor_settings=_template_settings(donor),
        donor_bos=bos_ids(donor.tokenizer),
        donor_space_before_document=_puts_space_first(donor),
        donor_space_before_reply=donor_space_before_reply,
        donor_takes_tools=donor_probe.shows_tools(),
    )
    stored = torch.frombuffer(bytearray(tables.to_bytes()), dtype=torch.uint8)
    seam.text_table_bytes = len(stored)
    return {
        "text.tables": stored,
        "vote.host_groups": torch.tensor(host_groups, dtype=torch.int32),
        "vote.host_keeps": torch.tensor(host_keeps, dtype=torch.int32),
        "vote.donor_groups": torch.tensor(donor_groups, dtype=torch.int32),
    }


def _group_host_tokens(host: Vocabulary, donor: Vocabulary) -> list[int]:
    """The group of each host token, and of one more that stands for any added later. The protocol's are in none."""
    # Where a tokenizer cuts a run of line breaks and indentation depends on what follows it, and on the family. So the
    # donor votes only for a line break, and the host decides how much more white space its token takes.
    keys = [b"\n" if spelling.startswith(b"\n") and spelling.isspace() else spelling for spelling in host.spelling]
    first_donor_token = _first_tokens(keys, donor)
    no_group = len(donor.spelling)
    groups = [first_donor_token.get(key, no_group) for key in keys]
    for token_id in host.protocol:
        groups[token_id] = no_group
    return [*groups, no_group]


def _remainders(spellings: list[bytes]) -> list[bytes]:
    """What is left of each token in turn from each offset, in the order of `TextTables.routes`."""
    remainders = []
    for spelling in spellings:
        remainders.append(b" " + spelling if spelling else b"")
        remainders += [spelling[offset:] for offset in range(len(spelling))]
    return remainders


def _route_remainders(
    remainders: Iterable[bytes], host: Vocabulary, donor: Vocabulary, host_groups: list[int]
) -> dict[bytes, int]:
    """The group to which each run of bytes is sent: that of the first token that the host would make of it."""
    first_host_token = _first_tokens(remainders, host)
    routes = {remainder: host_groups[token_id] for remainder, token_id in first_host_token.items()}
    # Part of a character says nothing about the host's token, but the host's characters may begin with it.
    for group in set(host_groups) - {len(donor.spelling)}:
        if not _is_utf8(donor.spelling[group]):
            routes[donor.spelling[group]] = group
    return routes


def _first_tokens(texts: Iterable[bytes], vocabulary: Vocabulary) -> dict[bytes, int]:
    """The first token of each text, where it continues other text. One that cannot be spelt is left out."""
    unique = sorted(set(texts) - {b""})
    completed = {text: _complete_last_character(text) for text in unique}
    whole = [text for text in unique if _is_utf8(completed[text])]
    tokenizer = continuing_tokenizer(vocabulary.tokenizer.backend_tokenizer.to_str())
    encodings = tokenizer.encode_batch_fast([completed[text].decode() for text in whole], add_special_tokens=False)
    encoded = {text: encoding.ids for text, encoding in zip(whole, encodings, strict=True)}

    def begins(text: bytes, token_ids: list[int]) -> bool:
        if not token_ids or token_ids[0] >= len(vocabulary.spelling):
            return False
        spelling = vocabulary.spelling[token_ids[0]]
        return bool(spelling) and text.startswith(spelling)

    first_tokens = {}
    for text in unique:
        token_ids = encoded.get(text, [])
        if not begins(text, token_ids):  # it begins or ends within a token, or the tokenizer changed it
            token_ids = spell_greedily(text, vocabulary.id_of)
        if begins(text, token_ids):
            first_tokens[text] = token_ids[0]
    return first_tokens


def _complete_last_character(text: bytes) -> bytes:
    """`text` with made-up bytes to end its last character, since a tokenizer takes only whole ones."""
    for count in range(4):
        if _is_utf8(text + b"\xa0" * count):
            return text + b"\xa0" * count
    return text


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _symbols(vocabulary: Vocabulary) -> list[Symbols]:
    symbols = [symbols_of(spelling) for spelling in vocabulary.spelling]
    for token_id in (*vocabulary.special.values(), *vocabulary.stops):
        symbols[token_id] = special_symbol(token_id)
    return symbols


def _special_symbols(token_ids: Collection[int]) -> Symbols:
    return "".join(map(special_symbol, sorted(token_ids)))


def _puts_space_first(vocabulary: Vocabulary) -> bool:
    first_token = encode_text(vocabulary.tokenizer, "a")[0]
    return vocabulary.spelling[first_token].startswith(b" ")


def _template_settings(vocabulary: Vocabulary) -> dict[str, str]:
    """What a tokenizer needs, beside its tokenizer.json, in order to apply its chat template."""
    tokenizer = vocabulary.tokenizer
    settings = {name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    if tokenizer.chat_template:
        settings["chat_template"] = tokenizer.get_chat_template()
    return {name: str(value) for name, value in settings.items() if value is not None}
