"""`oblivion extract` and `oblivion fuse` for a text model to which `oblivion attach` gave pretrained encoders.

The only trained tensors of such a model are its projectors, which map each encoder's output to the text embeddings.
All the others can be made again from its parents, the text model and the encoders. So it is shared as a recipe that
names the parents and one file of projectors, with a checksum of the rest.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..base_errors import InputError
from ..checkpoints.checksum import Checksum
from ..checkpoints.parents import locate_parent
from ..checkpoints.reader import Reader
from ..checkpoints.source import Source
from ..utils.files import PathLike
from .attach import Attachment
from .attach_encoders import Encoders
from .extracted import read_extracted, shapes_of, write_extracted
from .recipe import EncodersRecipe, Recipe

PROJECTORS_FILE = "projectors.safetensors"
PROJECTOR_PREFIX = "model.projectors."


def extract_projectors(source: Source, parent_folders: Sequence[PathLike], folder: Path) -> dict[str, Any]:
    """Write the model's projectors into `folder`, and return the recipe that rebuilds it."""
    if not source.config.origins:
        raise InputError(f"{source.credit} does not say where its parts came from. Share it whole.")
    parents = {}
    for role, origin in source.config.origins.items():
        parents[role] = locate_parent(source, f"{role} model", parent_folders, **origin)
    text_model = parents["text"]
    encoders = {role: parent for role, parent in parents.items() if role != "text"}
    image_tokens = source.config.image_tokens if "vision" in encoders else None
    vision_layers = source.config.vision_layers

    # Attach the encoders again, to see that all but the projectors is as `attach` left it.
    reader = Reader(source)
    checksum = Checksum()
    projectors = {}
    for name, original in Attachment(text_model, Encoders(encoders, image_tokens, vision_layers)).tensors():
        [(_, stored)] = reader.read([name])
        if name.startswith(PROJECTOR_PREFIX):
            projectors[name] = stored
        elif torch.equal(original, stored):
            checksum.add(name, original)
        else:
            raise InputError(
                f"{name} differs from its parent's, as it does after --lora or --full. Share the model whole."
            )

    metadata = {"parents": checksum.hexdigest(), "image_tokens": image_tokens}
    if vision_layers:
        metadata["vision_layers"] = vision_layers
    write_extracted(folder / PROJECTORS_FILE, projectors, metadata)
    return _recipe(text_model, encoders, image_tokens)


def _recipe(text_model: Source, encoders: dict[str, Source], image_tokens: int | None) -> dict[str, Any]:
    section: dict[str, Any] = {}
    if image_tokens:
        section["image_tokens"] = image_tokens
    section["weights"] = PROJECTORS_FILE
    for modality, encoder in encoders.items():
        section[modality] = encoder.location
        if encoder.revision:
            section[f"{modality}_revision"] = encoder.revision

    recipe: dict[str, Any] = {"host": text_model.location}
    if text_model.revision:
        recipe["revision"] = text_model.revision
    recipe["encoders"] = section
    recipe["seams"] = []
    return recipe


def rebuild_attached(recipe: Recipe, encoders: EncodersRecipe, out: Path) -> Path:
    """Attach the recipe's `encoders` to its text model, with their trained projectors, in the new folder `out`."""
    sources = {}
    if encoders.vision:
        sources["vision"] = Source(encoders.vision, encoders.vision_revision)
    if encoders.audio:
        sources["audio"] = Source(encoders.audio, encoders.audio_revision)
    projectors, metadata = read_extracted(Path(encoders.weights))
    # The projectors were trained on these layers, whichever `attach` would choose today.
    towers = Encoders(sources, encoders.image_tokens, metadata.get("vision_layers"))
    attachment = Attachment(Source(recipe.host, recipe.revision), towers)

    expected = {name: tensor for name, tensor in attachment.layout.items() if name.startswith(PROJECTOR_PREFIX)}
    if shapes_of(projectors) != shapes_of(expected) or metadata.get("image_tokens") != encoders.image_tokens:
        raise InputError(f"{encoders.weights} was trained with other encoders, another host or other image_tokens.")

    def tensors() -> Iterator[tuple[str, Tensor]]:
        checksum = Checksum()
        for name, tensor in attachment.tensors():
            if name in projectors:
                yield name, projectors[name]
            else:
                checksum.add(name, tensor)
                yield name, tensor
        # This is raised while the folder is being written, so the folder never appears.
        if checksum.hexdigest() != metadata.get("parents"):
            raise InputError(
                f"{encoders.weights} was trained with another host or encoder: the weights are not the same."
            )

    return attachment.write(out, tensors())
