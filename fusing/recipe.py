"""The recipe file, checked before anything is downloaded or imported."""

import os
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, WrapValidator, model_validator

from ..base_errors import InputError, brief
from ..utils.files import PathLike, read_text

MAX_BYTES = 100_000
MAX_DEPTH = 10
BLANKS = ("", "null", "~")
MERGEKIT = {"merge_method", "slices", "models", "base_model"}
KINDS = {"str": "text", "int": "a whole number", "flo": "a number", "boo": "true or false", "lis": "a list"}


def _parent(given: Any, as_text: Callable[[Any], str]) -> Any:
    return as_text(given) if isinstance(given, str | int | list | dict) else given


Parent = Annotated[str, WrapValidator(_parent)]  # from Python, a loaded model will do too


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {
            key: x
            for key, x in given.items()
            if not (x is None or (isinstance(x, str) and x in BLANKS)) or key not in cls.model_fields
        }
        return {key: str(x) if isinstance(x, Path) else x for key, x in kept.items()}


class SeamRecipe(_Section):
    """One entry of `seams`. `SeamConfig` explains the fields."""

    name: str
    donor: Parent
    first_layer: int | None = None
    last_layer: int | None = None
    after_layer: int | None = None
    reads: Literal["stream", "tokens"] | None = None
    votes: bool | None = None
    stitch_width: int = 0
    learned_gate: bool = False
    revision: str | None = None
    gate: float = 1.0
    max_relative_rms: float = 1.0
    bypass: bool = False
    weights: str | None = None  # a file of trained tensors, from `oblivion extract`

    def settings(self) -> dict[str, Any]:
        """The fields that `SeamConfig` takes."""
        return {name: x for name, x in vars(self).items() if name != "weights"}


class EncodersRecipe(_Section):
    """The `encoders` of a model from `oblivion attach`, as `oblivion extract` writes them."""

    weights: str
    vision: str | None = None
    audio: str | None = None
    vision_revision: str | None = None
    audio_revision: str | None = None
    image_tokens: int | None = None

    def senses(self) -> list[str]:
        """Those for which an encoder is named."""
        return [sense for sense in ("vision", "audio") if getattr(self, sense)]


class Recipe(_Section):
    """A host and its seams. `dtype` is that of the fused weights, and defaults to the host's."""

    host: Parent
    seams: list[SeamRecipe]
    revision: str | None = None
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    format_version: int = 1
    encoders: EncodersRecipe | None = None

    def parents(self) -> list[str]:
        """All the models that it names."""
        encoders = [getattr(self.encoders, sense) for sense in self.encoders.senses()] if self.encoders else []
        return [self.host, *(seam.donor for seam in self.seams), *encoders]


class _Loader(yaml.BaseLoader):
    """Reads every value as text, so that YAML cannot guess that `no` is false or that `010` is 8."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> dict:
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} gives {key.value!r} a second time")
            seen.add(key.value)
        return mapping


def _complaint(error: ValidationError, where: str) -> str:
    """The first problem, in a recipe's own words. A misspelt key comes before the key that it leaves missing."""
    problem = min(error.errors(), key=lambda x: x["type"] != "extra_forbidden")
    kind, found, (*within, key) = problem["type"], problem["input"], problem["loc"] or ("",)
    numbers = [x for x in problem["loc"] if isinstance(x, int)]
    where += "".join(f", seam {n + 1}" for n in numbers if within)
    section = EncodersRecipe if "encoders" in problem["loc"][:1] and (within or kind == "model_type") else None
    where += ", encoders" * bool(section)
    known = list((section or (SeamRecipe if within else Recipe)).model_fields)
    if kind == "model_type":
        return f"{where} should be `key: value` lines, such as {' and '.join(known[:2])}."
    if kind == "missing":
        return f"{where} lacks {key}."
    if kind in ("extra_forbidden", "invalid_key"):
        guess = get_close_matches(str(key).lower(), known, n=1)
        hint = f"Did you mean {guess[0]!r}?" if guess else f"The keys are {', '.join(known)}."
        return f"{where} has the unknown key {key!r}. {hint}"
    wanted = f"one of {problem['ctx']['expected']}" if kind == "literal_error" else KINDS.get(kind[:3], "a number")
    shown = f"a {type(found).__name__}" if isinstance(found, list | dict) else repr(found)
    return f"{where}: {key} should be {wanted}, not {shown}."


def _locate(name: str, base: Path) -> str:
    """A parent's folder may be given relative to the recipe, which wins, or to the working directory."""
    return str(base / name) if isinstance(name, str) and (base / name).is_dir() else name


def read_recipe(recipe: PathLike | dict[str, Any], dtype: str | None = None) -> Recipe:
    """Read a YAML or JSON file, or a dict of the same shape."""
    if isinstance(recipe, dict):
        given, where, base = recipe, "The recipe", Path()
    elif not isinstance(recipe, str | os.PathLike):
        raise InputError(f"A recipe is a file or a dict, not a {type(recipe).__name__}.")
    else:
        path = Path(recipe).expanduser()
        where, base = str(path), path.parent
        try:
            given = yaml.load(read_text(path, MAX_BYTES), _Loader)
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not a valid recipe: {brief(error)}") from None

    if isinstance(given, dict) and "host" not in given and given.keys() & MERGEKIT:
        raise InputError(
            f"{where} is written for mergekit. In a recipe the base model is `host`, and each other model is an entry "
            "of `seams`, with a `name` and the model as `donor`. Those two alone make it vote. For a slice with "
            "`layer_range: [a, b]`, add `first_layer: a`, `last_layer: b - 1`, and the host's `after_layer`."
        )
    try:
        parsed = Recipe.model_validate(given | {"dtype": dtype} if dtype and isinstance(given, dict) else given)
    except ValidationError as error:
        raise InputError(_complaint(error, where)) from None
    if parsed.format_version != 1:
        raise InputError(f"{where} has format_version {parsed.format_version}, and this release reads 1.")
    parsed.host = _locate(parsed.host, base)
    if encoders := parsed.encoders:
        if parsed.seams or parsed.dtype or not encoders.senses():
            raise InputError(f"{where}: encoders needs vision or audio, and goes with no seams and no dtype.")
        encoders.weights = str(base / encoders.weights)
        for sense in encoders.senses():
            setattr(encoders, sense, _locate(getattr(encoders, sense), base))
    names = [seam.name for seam in parsed.seams]
    for seam in parsed.seams:
        seam.donor = _locate(seam.donor, base)
        # The config checks these again, but only once the parents are found.
        if names.count(seam.name) > 1:
            raise InputError(f"{where}: two seams are named {seam.name!r}.")
        seam.weights = seam.weights and str(base / seam.weights)
        if seam.last_layer is not None and (seam.first_layer or 0) > seam.last_layer:
            raise InputError(
                f"{where}, seam {seam.name!r}: first_layer {seam.first_layer} comes after last_layer {seam.last_layer}."
            )
    return parsed


def recipe_of(config: Any, host: str, donors: dict[str, str]) -> dict[str, Any]:
    """The recipe of a fusion's config, with these names for its parents, and without what goes without saying."""
    seams = []
    for seam in config.seams:
        usual = {name: field.default for name, field in SeamRecipe.model_fields.items() if name != "weights"}
        usual |= {"reads": seam.reads, "votes": seam.after_layer is None}
        usual |= {name: getattr(seam, name) for name in ("first_layer", "last_layer") if seam.is_whole}
        entry = {name: getattr(seam, name) for name, x in usual.items() if getattr(seam, name) != x}
        seams.append(entry | {"donor": donors[seam.name]})
    recipe = {"host": host, "revision": config.revision, "dtype": str(config.dtype).removeprefix("torch.")}
    return {key: x for key, x in recipe.items() if x not in (None, "None")} | {"seams": seams}
