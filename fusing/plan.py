"""From a recipe to the config of its fusion, reading nothing but the parents' configs."""

from dataclasses import dataclass

from ..base_errors import InputError, blaming
from ..base_families import language_model_class
from ..checkpoints.source import Source
from ..configuration_oblivion import OblivionConfig
from .recipe import Recipe


@dataclass
class Plan:
    """A fusion's config, and where its weights will come from. `donors` is keyed by seam name."""

    config: OblivionConfig
    host: Source
    donors: dict[str, Source]


def _parent(name: str, revision: str | None) -> Source:
    source = Source(name, revision)
    if source.config.model_type == OblivionConfig.model_type:
        raise InputError(f"{name} is itself a fusion. List all the seams in one recipe instead.")
    if source.fields.get("quantization_config"):
        raise InputError(f"{name} is quantised. Fuse its full-precision checkpoint instead.")
    with blaming(name):
        language_model_class(source.config)
    return source


def plan_fusion(recipe: Recipe) -> Plan:
    """Find the parents, and check the recipe against them."""
    host = _parent(recipe.host, recipe.revision)
    donors = {seam.name: _parent(seam.donor, seam.revision) for seam in recipe.seams}
    seams = [
        vars(seam) | {"donor_config": donor.config, "donor": donor.credit, "revision": donor.revision}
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
