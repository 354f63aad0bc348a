"""From a recipe to the config of its fusion, reading nothing but the parents' configs."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel

from ..base_errors import InputError, blaming
from ..base_families import find_layers, language_model_class
from ..checkpoints.source import Source
from ..configuration_oblivion import OblivionConfig
from .recipe import Recipe


@dataclass
class Plan:
    """A fusion's config, and where its weights will come from. `donors` is keyed by seam name."""

    config: OblivionConfig
    host: Source
    donors: dict[str, Source]


def _parent(given: Any, revision: str | None, device: str | None) -> Source:
    source = given if isinstance(given, Source) else Source(given, revision, device=device)
    name = source.name
    if source.config.model_type == OblivionConfig.model_type:
        raise InputError(f"{name} is itself a fusion. List all the seams in one recipe instead.")
    if source.fields.get("quantization_config"):
        raise InputError(f"{name} is quantised. Fuse its full-precision checkpoint instead.")
    with blaming(name):
        language_model_class(source.config)
    return source


def plan_fusion(recipe: Recipe, device: str | None = None) -> Plan:
    """Find the parents, and check the recipe against them."""
    if recipe.encoders:
        raise InputError("This recipe attaches encoders. Build it with `oblivion fuse`, and use the result.")
    host = _parent(recipe.host, recipe.revision, device)
    donors = {seam.name: _parent(seam.donor, seam.revision, device) for seam in recipe.seams}
    seams = [
        seam.settings() | {"donor_config": donor.config, "donor": donor.credit, "revision": donor.revision}
        for seam, donor in zip(recipe.seams, donors.values(), strict=True)
    ]
    try:
        config = OblivionConfig(
            host_config=host.config,
            seams=seams,
            host=host.credit,
            revision=host.revision,
            dtype=recipe.dtype or host.config.dtype or host.config.get_text_config().dtype or "float32",
            architectures=["OblivionForCausalLM"],
        )
    except ValueError as error:
        raise InputError(str(error)) from None
    return Plan(config, host, donors)


def stack_prefix(donor: PreTrainedModel, block: PreTrainedModel) -> str:
    """What a donor's names for its tensors have before those of a block that is made from it."""
    return find_layers(donor)[0].removesuffix(find_layers(block)[0])
