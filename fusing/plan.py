"""Turns a recipe into the config of its fusion, reading only the configs of the models that it names.

Those are the fusion's parents: the host, which the fusion is built on, and one donor for each seam, the module that
joins a donor to the host. `fuse`, `scan` and `inspect` all start from such a plan.
"""

from dataclasses import dataclass

from ..base_errors import InputError, as_input_error
from ..base_families import language_model_class
from ..checkpoints.source import ModelLike, Source
from ..configuration_oblivion import OblivionConfig
from .recipe import Recipe


@dataclass
class Plan:
    """A fusion's config, and the checkpoints that its weights will come from. `donors` is keyed by seam name."""

    config: OblivionConfig
    host: Source
    donors: dict[str, Source]


def plan_fusion(recipe: Recipe, device: str | None = None) -> Plan:
    """Find the parents, and check the recipe against their configs."""
    if recipe.encoders:
        raise InputError("This recipe attaches encoders. Build it with `oblivion fuse`, and use the result.")
    host = _open_parent(recipe.host, recipe.revision, device)
    donors = {}
    seams = []
    for seam in recipe.seams:
        donor = _open_parent(seam.donor, seam.revision, device)
        donors[seam.name] = donor
        settings = seam.settings()
        settings.update(donor_config=donor.config, donor=donor.credit, revision=donor.revision)
        seams.append(settings)

    dtype = recipe.dtype or host.config.dtype or host.config.get_text_config().dtype or "float32"
    try:
        config = OblivionConfig(
            host_config=host.config,
            seams=seams,
            host=host.credit,
            revision=host.revision,
            dtype=dtype,
            architectures=["OblivionForCausalLM"],
        )
    except ValueError as error:
        raise InputError(str(error)) from None
    return Plan(config, host, donors)


def _open_parent(parent: ModelLike | Source, revision: str | None, device: str | None) -> Source:
    """The parent's checkpoint. One that cannot be fused is refused."""
    source = parent if isinstance(parent, Source) else Source(parent, revision, device=device)
    if source.config.model_type == OblivionConfig.model_type:
        raise InputError(f"{source.name} is itself a fusion. List all the seams in one recipe instead.")
    source = source.widened()
    with as_input_error(source.name):
        language_model_class(source.config)  # raises unless it is a decoder-only language model
    return source
