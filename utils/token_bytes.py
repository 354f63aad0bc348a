"""The bytes that a token spells. They are needed where a token may hold only part of a character."""

import re

from transformers.convert_slow_tokenizer import bytes_to_unicode

REPLACEMENT_CHARACTER = "\ufffd"  # what a decoder gives for bytes that are not whole UTF-8 characters
# Byte-level BPE names a token with one printable character for each of its bytes.
BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
# SentencePiece has a token for each single byte, named like <0x0A>.
BYTE_FALLBACK = re.compile(r"<0x(..)>")


def token_bytes(decoded: str, name: str | None) -> bytes:
    """A token's bytes. Part of a character does not survive decoding, so that is read from the token's name."""
    if REPLACEMENT_CHARACTER not in decoded or not name:
        return decoded.encode()
    fallback = BYTE_FALLBACK.fullmatch(name)
    if fallback:
        return bytes.fromhex(fallback[1])
    if set(name) <= BYTE_OF_CHARACTER.keys():
        return bytes(BYTE_OF_CHARACTER[character] for character in name)
    return decoded.encode()
