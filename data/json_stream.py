"""Reads the items of a JSON file one at a time, so that a file of any size fits in memory. `files.py` calls this.

Each item is parsed by the standard `json` module, just as a line of JSON Lines is. Streaming parsers such as `ijson`
read other values: they refuse the NaN that Python writes, and may replace half of a surrogate pair without a word.
"""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ..base_errors import InputError
from ..utils.files import parse_json

READ_CHARACTERS = 2**18
WHITESPACE = re.compile(r"\s*")


class JsonStream:
    """The items of a file that holds one JSON array, or else values one after another.

    Args:
        max_characters: The most of one item that is read in search of its end.
    """

    def __init__(self, file: IO[str], path: Path, max_characters: int) -> None:
        self.file = file
        self.path = path
        self.max_characters = max_characters
        self.decoder = json.JSONDecoder()
        self.buffer = ""
        self.position = 0  # of the first character in `buffer` that is not yet parsed

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """Each item's place in the file, for error messages, and its value."""
        is_array = self._accept("[")
        for number in itertools.count(1):
            where = f"{self.path}, item {number}"
            has_ended = self._accept("]") if is_array else not self._peek()
            if has_ended:
                break
            if is_array and number > 1 and not self._accept(","):
                raise InputError(f"{where} is not valid JSON: a comma or the closing bracket is missing before it.")
            yield where, self._parse_value(where)
        if self._peek():
            raise InputError(f"{self.path} goes on after its closing bracket.")

    def _peek(self) -> str:
        """Skip whitespace, and return the next character. At the end of the file that is ""."""
        while True:
            whitespace = WHITESPACE.match(self.buffer, self.position)
            assert whitespace is not None  # the pattern matches the empty string
            self.position = whitespace.end()
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def _accept(self, character: str) -> bool:
        """Step over the next character if it is this one."""
        if self._peek() != character:
            return False
        self.position += 1
        return True

    def _parse_value(self, where: str) -> Any:
        self._peek()  # `raw_decode` takes no whitespace before a value
        while True:
            try:
                value, self.position = self.decoder.raw_decode(self.buffer, self.position)
                return value
            except (ValueError, RecursionError):
                # The buffer may only have ended within the value. If no more can be read, the value is at fault.
                if len(self.buffer) - self.position > self.max_characters or not self._read_more():
                    return parse_json(self.buffer[self.position :], where)  # this raises, and says what is wrong

    def _read_more(self) -> bool:
        """Drop what is parsed and extend the rest. It at least doubles, so a long item is tried only a few times."""
        unparsed = self.buffer[self.position :]
        more = self.file.read(READ_CHARACTERS + len(unparsed))
        self.buffer = unparsed + more
        self.position = 0
        return bool(more)
