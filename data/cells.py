"""Checked access to the cells of one record, which is a line of JSON or a row of a table, as the user saved it."""

import ast
import math
from collections.abc import Iterable
from typing import Any

from ..base_errors import InputError
from ..utils.files import parse_json

JsonObject = dict[str, Any]


class Cells:
    """One record. Each cell is removed as it is read, so that the user can be told of the rest.

    Attributes:
        where: The record's file and line, for error messages.
        columns: The names of all the record's columns.
        unread: The cells that are not null, and not yet read.
    """

    def __init__(self, record: JsonObject, where: str) -> None:
        self.where = where
        self.columns = list(record)
        self.unread = {name: value for name, value in record.items() if not _is_null(value)}

    def get(self, column: str) -> Any:
        """A cell, which stays unread. None if it is null or absent."""
        return self.unread.get(column)

    def pop(self, column: str) -> Any:
        """Read a cell. None if it is null or absent."""
        return self.unread.pop(column, None)

    def filled_columns(self) -> list[str]:
        """The names of the unread cells that hold something."""
        return [str(name) for name, cell in self.unread.items() if not isinstance(cell, str) or cell]

    def pop_string(self, column: str) -> str:
        """Read a cell that must be a string, if it is there at all."""
        return self.as_string(self.unread.pop(column, ""), column)

    def pop_first_text(self, columns: Iterable[str]) -> str:
        """Read the first of these cells that is not blank, with `as_text`."""
        for column in columns:
            text = self.as_text(self.unread.pop(column, ""), column)
            if text:
                return text
        return ""

    def as_string(self, value: object, name: str) -> str:
        """`value` with Unix line ends, so that a file saved on Windows gives the same documents."""
        if not isinstance(value, str):
            type_name = "null" if value is None else type(value).__name__
            raise InputError(f'{self.where}: "{name}" should be a string, not {type_name}.')
        return value.replace("\r\n", "\n")

    def as_text(self, value: object, name: str) -> str:
        """A string without its padding, or a number spelt out."""
        if isinstance(value, float) and value.is_integer():  # pandas saves whole numbers so, if their column has gaps
            value = int(value)
        if isinstance(value, int | float):
            return str(value)
        return self.as_string(value, name).strip()

    def as_objects(self, value: object, name: str) -> list[JsonObject]:
        """`value` as a list of objects."""
        value = self.parse(value, name)
        if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
            raise InputError(f'{self.where}: "{name}" should be a list of objects.')
        return value

    def parse(self, value: object, name: str) -> Any:
        """A table holds a list or an object as text, which is parsed. Any other value is returned as it is."""
        if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
            return value
        try:
            return parse_json(value, f'{self.where}: "{name}"')
        except InputError as json_error:
            try:
                return ast.literal_eval(value.strip())  # pandas writes such cells as Python prints them
            except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                raise json_error from None


def _is_null(value: object) -> bool:
    """Pandas marks an empty cell with NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))
