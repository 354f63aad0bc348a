"""A model with attached encoders, as a recipe and its projectors alone, and back again."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..base_errors import InputError
from ..checkpoints.parents import locate
from ..checkpoints.reader import Reader
from ..checkpoints.source import Source
from ..utils.files import PathLike
from .attach import Attachment
from .attach_encoders import Encoders
from .copies import Checksums, read_extracted
from .recipe import Recipe

FILE, PREFIX = "projectors.safetensors", "model.projectors."


def extract_projectors(source: Source, parents: Sequence[PathLike], folder: Path) -> dict[str, Any]:
    """Write them into `folder`, and return the recipe."""
    if not source.config.origins:
        raise InputError(f"{source.credit} does not say where its parts came from. Share it whole.")
    found = {role: locate(source, f"{role} model", parents, **x) for role, x in source.config.origins.items()}
    text, tokens = found.pop("text"), source.config.image_tokens if "vision" in found else None
    reader, checksums, projectors = Reader(source), Checksums(), {}
    for name, tensor in Attachment(text, Encoders(found, tokens)).tensors():
        ((_, ours),) = reader.read([name])
        if name.startswith(PREFIX):
            projectors[name] = ours
        elif not torch.equal(tensor, ours):
            raise InputError(f"{name} is not as its parent has it, as after --lora or --full. Share the model whole.")
        else:
            checksums.add(None, name, tensor)
    save_file(
        projectors,
        folder / FILE,
        {"oblivion": json.dumps({"format_version": 1, "parents": checksums.of(None), "image_tokens": tokens})},
    )
    encoders: dict[str, Any] = {"image_tokens": tokens, "weights": FILE}
    for sense, encoder in found.items():
        encoders |= {sense: encoder.location, f"{sense}_revision": encoder.revision}
    recipe = {"host": text.location, "revision": text.revision, "encoders": {k: x for k, x in encoders.items() if x}}
    return {key: x for key, x in recipe.items() if x} | {"seams": []}


def rebuild_attached(recipe: Recipe, out: Path) -> Path:
    """What `attach` makes of the recipe's host and `encoders`, with their trained projectors."""
    given: Any = recipe.encoders
    sources = {x: Source(getattr(given, x), getattr(given, f"{x}_revision")) for x in given.senses()}
    attachment = Attachment(Source(recipe.host, recipe.revision), Encoders(sources, given.image_tokens))
    trained, about = read_extracted(Path(given.weights))
    wanted = {name: x.shape for name, x in attachment.layout.items() if name.startswith(PREFIX)}
    if wanted != {name: x.shape for name, x in trained.items()} or about.get("image_tokens") != given.image_tokens:
        raise InputError(f"{given.weights} was trained with other encoders, another host or other image_tokens.")

    def tensors() -> Iterator[tuple[str, Tensor]]:
        checksums = Checksums()
        for name, tensor in attachment.tensors():
            if name not in trained:
                checksums.add(None, name, tensor)
            yield name, trained.get(name, tensor)
        if checksums.of(None) != about.get("parents"):
            raise InputError(f"{given.weights} was trained with another host or encoder: the weights are not the same.")

    return attachment.write(out, tensors())
