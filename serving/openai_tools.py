"""The parts of OpenAI's chat requests that describe tools and JSON answers. openai_requests.py reads the rest."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ..base_errors import InputError
from .grammar import JsonShape

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class StrictModel(BaseModel):
    """A JSON object that may have no unknown keys, and whose values are not converted to other types."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class FunctionDefinition(StrictModel):
    """A function that the model may call. If it is `strict`, the arguments of each call are held to `parameters`."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def shape(self) -> JsonShape:
        """The shape of its arguments."""
        return JsonShape(self.parameters or NO_PARAMETERS, bool(self.strict))


class ToolDefinition(StrictModel):
    """An entry in a request's `tools`."""

    type: Literal["function"]
    function: FunctionDefinition


class FunctionName(StrictModel):
    """Names one of a request's functions."""

    name: str


class NamedToolChoice(StrictModel):
    """A `tool_choice` that forces a call of one function."""

    type: Literal["function"]
    function: FunctionName


class NamedSchema(StrictModel):
    """The `json_schema` of a `response_format`. Its name and description label it, and change no reply."""

    name: str = ""
    description: str | None = None
    body: dict[str, Any] = Field({}, alias="schema")  # pydantic has a method of that name
    strict: bool | None = None


class ResponseFormat(StrictModel):
    """A request's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def shape(self) -> JsonShape | None:
        """The shape of an answer. None for plain text."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InputError("The type `json_schema` needs a `json_schema`, and no other type takes one.")
        if self.json_schema is not None:
            return JsonShape(self.json_schema.body, bool(self.json_schema.strict))
        if self.type == "json_object":
            return JsonShape({"type": "object"}, is_strict=True)
        return None
