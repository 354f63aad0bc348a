"""The recipe: a YAML file that says which models to fuse, and how.

    host: HuggingFaceTB/SmolVLM-256M-Instruct      # the model that the fusion is built on
    seams:                                         # each joins one more model, its donor, to the host
      - name: smol
        donor: HuggingFaceTB/SmolLM2-360M-Instruct

`read_recipe` checks one before any model is downloaded, and words each mistake in the recipe's own terms.
`recipe_of` goes the other way, from a fusion's config, for `extract` and for the model card.
"""

import os
from collections.abc import Callable, Hashable
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, WrapValidator, model_validator

from ..base_errors import InputError, summarize_error
from ..utils.files import PathLike, read_text

if TYPE_CHECKING:
    from ..configuration_oblivion import OblivionConfig, SeamConfig

FORMAT_VERSION = 1
MAX_BYTES = 100_000
MAX_DEPTH = 10
BLANKS = ("", "null", "~")  # the ways to give no value in YAML
MERGEKIT_KEYS = {"merge_method", "slices", "models", "base_model"}
# By the first word of the type of a Pydantic error, such as "int_parsing".
EXPECTED_VALUES = {
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "list": "a list",
}


def _validate_model_name(value: object, validate_as_text: Callable[[object], str]) -> object:
    """What YAML can hold must be text. Anything else comes from Python, where a loaded model may stand for a name."""
    return validate_as_text(value) if isinstance(value, str | int | list | dict) else value


ModelName = Annotated[str, WrapValidator(_validate_model_name)]


class _Section(BaseModel):
    """A mapping in a recipe. An unknown key is refused, and a key with no value counts as left out."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, section: object) -> object:
        if not isinstance(section, dict):
            return section
        normalised = {}
        for key, value in section.items():
            is_blank = value is None or (isinstance(value, str) and value in BLANKS)
            if is_blank and key in cls.model_fields:
                continue
            normalised[key] = str(value) if isinstance(value, Path) else value
        return normalised


class SeamRecipe(_Section):
    """One entry of `seams`. `SeamConfig` explains the fields."""

    name: str
    donor: ModelName
    first_layer: int | None = None
    last_layer: int | None = None
    after_layer: int | None = None
    reads: Literal["stream", "tokens", "text"] | None = None
    votes: bool | None = None
    weight: float | None = None
    stitch_width: int = 0
    learned_gate: bool = False
    revision: str | None = None
    gate: float = 1.0
    max_relative_rms: float = 1.0
    bypass: bool = False
    weights: str | None = None  # a file of trained tensors, from `oblivion extract`

    def settings(self) -> dict[str, Any]:
        """The fields that `SeamConfig` takes."""
        return {name: value for name, value in self if name != "weights"}


class EncodersRecipe(_Section):
    """The pretrained encoders that `oblivion attach` gave to the host, as `oblivion extract` writes them."""

    weights: str  # the file of the trained layers between the encoders and the host
    vision: str | None = None
    audio: str | None = None
    vision_revision: str | None = None
    audio_revision: str | None = None
    image_tokens: int | None = None


class Recipe(_Section):
    """A host and its seams. `dtype` is that of the fused weights, and defaults to the host's."""

    host: ModelName
    seams: list[SeamRecipe]
    revision: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    format_version: int = FORMAT_VERSION
    encoders: EncodersRecipe | None = None

    def parents(self) -> list[str]:
        """All the models that the recipe names."""
        names = [self.host, *(seam.donor for seam in self.seams)]
        if self.encoders:
            names += [name for name in (self.encoders.vision, self.encoders.audio) if name]
        return names


def read_recipe(recipe: PathLike | dict[str, Any], dtype: str | None = None) -> Recipe:
    """Read a YAML or JSON file, or a dict of the same shape. A `dtype` takes the place of the recipe's."""
    if isinstance(recipe, dict):
        fields = recipe
        label = "The recipe"
        folder = Path()
    elif isinstance(recipe, str | os.PathLike):
        path = Path(recipe).expanduser()
        fields = _load_yaml(path)
        label = str(path)
        folder = path.parent
    else:
        raise InputError(f"A recipe is a file or a dict, not a {type(recipe).__name__}.")

    if isinstance(fields, dict):  # Pydantic reports anything else
        _refuse_mergekit(fields, label)
        if dtype:
            fields = {**fields, "dtype": dtype}
    try:
        parsed = Recipe.model_validate(fields)
    except ValidationError as error:
        raise InputError(_explain(error, label)) from None
    _check_consistency(parsed, label)
    _resolve_paths(parsed, folder)
    return parsed


class _TextLoader(yaml.BaseLoader):
    """Reads every value as text, so that YAML cannot guess that `no` is false or that `010` is 8.

    It also refuses a repeated key, which YAML would silently overwrite, and nesting that would overflow the stack.
    """

    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} gives {key.value!r} a second time")
            seen.add(key.value)
        return mapping


def _load_yaml(path: Path) -> Any:
    try:
        return yaml.load(read_text(path, MAX_BYTES), _TextLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not a valid recipe: {summarize_error(error)}") from None


def _refuse_mergekit(fields: dict[str, Any], label: str) -> None:
    if "host" not in fields and fields.keys() & MERGEKIT_KEYS:
        raise InputError(
            f"{label} is written for mergekit. If its models are of one family, use mergekit: it averages their "
            "weights into a model that costs no more than one, where a fusion runs them all. Otherwise write a recipe. "
            "There the base model is `host`, and each other model is an entry of `seams`, with a `name` and the model "
            "as `donor`. Those two alone make it vote. For a slice with `layer_range: [a, b]`, add `first_layer: a`, "
            "`last_layer: b - 1`, and the host's `after_layer`."
        )


def _explain(error: ValidationError, label: str) -> str:
    """One of Pydantic's complaints, as a sentence about the recipe."""
    # A misspelt key is both unknown and missing. Reporting it as unknown lets us suggest the right spelling.
    unknown_keys = [problem for problem in error.errors() if problem["type"] == "extra_forbidden"]
    problem = (unknown_keys or error.errors())[0]
    kind = problem["type"]

    if kind == "model_type":  # a whole section is not a mapping
        place, keys = _describe_section(problem["loc"], label)
        return f"{place} should be `key: value` lines, such as {keys[0]} and {keys[1]}."

    place, keys = _describe_section(problem["loc"][:-1], label)
    key = problem["loc"][-1]
    if kind == "missing":
        return f"{place} lacks {key}."
    if kind in ("extra_forbidden", "invalid_key"):
        guesses = get_close_matches(str(key).lower(), keys, n=1)
        hint = f"Did you mean {guesses[0]!r}?" if guesses else f"The keys are {', '.join(keys)}."
        return f"{place} has the unknown key {key!r}. {hint}"

    if kind == "literal_error":
        expected = f"one of {problem['ctx']['expected']}"
    else:
        expected = EXPECTED_VALUES.get(kind.split("_")[0], "a number")
    value = problem["input"]
    shown = f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)
    return f"{place}: {key} should be {expected}, not {shown}."


def _describe_section(location: tuple[int | str, ...], label: str) -> tuple[str, list[str]]:
    """What a message calls the section at Pydantic's `location`, and the keys that the section takes."""
    match location:
        case ("seams", int(index)):
            return f"{label}, seam {index + 1}", list(SeamRecipe.model_fields)
        case ("encoders",):
            return f"{label}, encoders", list(EncodersRecipe.model_fields)
        case _:
            return label, list(Recipe.model_fields)


def _check_consistency(recipe: Recipe, label: str) -> None:
    """Refuse values that are valid one by one, but not together or not in this release."""
    if recipe.format_version != FORMAT_VERSION:
        raise InputError(
            f"{label} has format_version {recipe.format_version}, and this release reads {FORMAT_VERSION}."
        )
    if recipe.encoders:
        names_an_encoder = recipe.encoders.vision or recipe.encoders.audio
        if recipe.seams or recipe.dtype or not names_an_encoder:
            raise InputError(f"{label}: encoders needs vision or audio, and goes with no seams and no dtype.")

    # The fusion's config checks these too, but only after the models have been found.
    names = [seam.name for seam in recipe.seams]
    for seam in recipe.seams:
        if names.count(seam.name) > 1:
            raise InputError(f"{label}: two seams are named {seam.name!r}.")
        if seam.last_layer is not None and (seam.first_layer or 0) > seam.last_layer:
            raise InputError(
                f"{label}, seam {seam.name!r}: first_layer {seam.first_layer} comes after last_layer {seam.last_layer}."
            )


def _resolve_paths(recipe: Recipe, folder: Path) -> None:
    """Look for the recipe's files and models in `folder`, where the recipe lies."""
    recipe.host = _resolve_model(recipe.host, folder)
    for seam in recipe.seams:
        seam.donor = _resolve_model(seam.donor, folder)
        if seam.weights:
            seam.weights = str(folder / seam.weights)
    encoders = recipe.encoders
    if encoders:
        encoders.weights = str(folder / encoders.weights)
        if encoders.vision:
            encoders.vision = _resolve_model(encoders.vision, folder)
        if encoders.audio:
            encoders.audio = _resolve_model(encoders.audio, folder)


def _resolve_model(name: str, folder: Path) -> str:
    """A model in `folder` wins. Any other stays as given: a Hub id, a path, or a loaded model."""
    if isinstance(name, str) and (folder / name).exists():
        return str(folder / name)
    return name


def recipe_of(config: "OblivionConfig", host: str | None, donors: dict[str, str]) -> dict[str, Any]:
    """The recipe of a fusion, without its default values. It names the host and, by seam, the donors as given."""
    recipe: dict[str, Any] = {}
    if host is not None:
        recipe["host"] = host
    if config.revision is not None:
        recipe["revision"] = config.revision
    if config.dtype is not None:
        recipe["dtype"] = str(config.dtype).removeprefix("torch.")
    recipe["seams"] = [_seam_entry(seam, donors[seam.name]) for seam in config.seams]
    return recipe


def _seam_entry(seam: "SeamConfig", donor: str) -> dict[str, Any]:
    defaults = {name: field.default for name, field in SeamRecipe.model_fields.items() if name != "weights"}
    # `SeamConfig` works these out from the other fields.
    if seam.writes:  # what a vote reads by default depends on the tokenizers, so that is always stated
        defaults["reads"] = seam.reads
    defaults["votes"] = not seam.writes
    if seam.is_whole:
        defaults["first_layer"] = seam.first_layer
        defaults["last_layer"] = seam.last_layer

    entry = {}
    for name, default in defaults.items():
        value = getattr(seam, name)
        if value != default:
            entry[name] = value
    entry["donor"] = donor
    return entry
