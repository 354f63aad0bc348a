"""The recipe file, checked before anything is downloaded or imported."""

from dataclasses import MISSING, dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

import yaml

from ..errors import InputError, brief
from ..support.files import PathLike, read_text

MAX_BYTES = 100_000
MAX_DEPTH = 10
DTYPES = ("float32", "bfloat16", "float16")
KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", list: "a list"}


@dataclass(kw_only=True)
class SeamRecipe:
    """One entry of `seams`. `SeamConfig` explains the fields."""

    name: str
    donor: str
    first_layer: int
    last_layer: int
    after_layer: int
    revision: str | None = None
    gate: float = 1.0
    max_relative_rms: float = 1.0
    bypass: bool = False


@dataclass(kw_only=True)
class Recipe:
    """A host and its seams. `dtype` is that of the fused weights, and defaults to the host's."""

    host: str
    seams: list
    revision: str | None = None
    dtype: str | None = None
    format_version: int = 1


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


def _convert(value: Any, kind: type) -> Any:
    """`value`, from YAML or from a Python dict, as `kind`. Raises ValueError or KeyError if it is something else."""
    if isinstance(value, list | dict) or kind is list:
        if isinstance(value, kind):
            return value
        raise ValueError
    text = str(value).strip()
    if kind is bool:
        return {"true": True, "yes": True, "false": False, "no": False}[text.lower()]
    return kind(text)


def _read_fields(cls: type, given: Any, where: str) -> Any:
    known = {field.name: field for field in fields(cls)}
    if not isinstance(given, dict):
        raise InputError(f"{where} should be `key: value` lines, such as {' and '.join(list(known)[:2])}.")
    values = {}
    for key, value in given.items():
        if key not in known:
            guess = get_close_matches(str(key).lower(), known, n=1)
            hint = f"Did you mean {guess[0]!r}?" if guess else f"The keys are {', '.join(known)}."
            raise InputError(f"{where} has the unknown key {key!r}. {hint}")
        if value in (None, "", "null", "~"):
            continue
        kind: Any = (get_args(known[key].type) or [known[key].type])[0]
        try:
            values[key] = _convert(value, kind)
        except (ValueError, KeyError):
            found = f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)
            raise InputError(f"{where}: {key} should be {KINDS[kind]}, not {found}.") from None
    if missing := [name for name, field in known.items() if field.default is MISSING and name not in values]:
        raise InputError(f"{where} lacks {', '.join(missing)}.")
    return cls(**values)


def _locate(name: str, base: Path) -> str:
    """A parent's folder may be given relative to the recipe, which wins, or to the working directory."""
    return str(base / name) if (base / name).is_dir() else name


def read_recipe(recipe: PathLike | dict[str, Any]) -> Recipe:
    """Read a YAML or JSON file, or a dict of the same shape."""
    if isinstance(recipe, dict):
        given, where, base = recipe, "The recipe", Path()
    else:
        path = Path(recipe).expanduser()
        where, base = str(path), path.parent
        try:
            given = yaml.load(read_text(path, MAX_BYTES), _Loader)
        except yaml.YAMLError as error:
            raise InputError(f"{path} is not a valid recipe: {brief(error)}") from None

    parsed: Recipe = _read_fields(Recipe, given, where)
    if parsed.format_version != 1:
        raise InputError(f"{where} has format_version {parsed.format_version}, and this release reads 1.")
    if parsed.dtype not in (None, *DTYPES):
        raise InputError(f"{where}: dtype should be one of {', '.join(DTYPES)}, not {parsed.dtype!r}.")
    parsed.host = _locate(parsed.host, base)
    parsed.seams = [_read_fields(SeamRecipe, seam, f"{where}, seam {n}") for n, seam in enumerate(parsed.seams, 1)]
    names = [seam.name for seam in parsed.seams]
    for seam in parsed.seams:
        seam.donor = _locate(seam.donor, base)
        # The config checks these again, but only once the parents are found.
        if names.count(seam.name) > 1:
            raise InputError(f"{where}: two seams are named {seam.name!r}.")
        if seam.first_layer > seam.last_layer:
            raise InputError(
                f"{where}, seam {seam.name!r}: first_layer {seam.first_layer} comes after last_layer {seam.last_layer}."
            )
    return parsed
