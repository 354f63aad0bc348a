"""Takes the host model out of a fusion, and writes the trained student in the host's published format."""

import copy
from pathlib import Path

from ..base_errors import InputError
from ..base_families import language_model_class
from ..checkpoints.loading import build_on_meta, load_model
from ..checkpoints.reader import Reader
from ..checkpoints.source import Source
from ..checkpoints.writer import ShardWriter, save_config
from ..utils.files import new_folder
from ..utils.models import seams_of

HOST_PREFIX = "host."


def require_teacher(fusion: Source) -> None:
    """Refuse a model that has nothing to teach its host, or whose host cannot learn it a chunk at a time."""
    if not seams_of(fusion.config):
        raise InputError(f"{fusion.name} is not a fusion. Make one with `oblivion fuse`, and distil that.")
    if not any(seam.gate for seam in seams_of(fusion.config)):
        raise InputError(f"Every gate of {fusion.name} is 0, so it is its host already.")
    if fusion.config.head is None:
        raise InputError(
            f"The host of {fusion.name} makes its logits in a way that `distill` cannot repeat from its hidden states."
        )


def write_host(fusion: Source, out: Path) -> None:
    """Write the host as the fusion holds it, with any training that it has had, a tensor at a time.

    Its config names the fusion's parents, so that every later card can credit them.
    """
    config = copy.deepcopy(fusion.config.host_config)
    config.dtype = fusion.config.dtype
    if fusion.config.host:
        config.parents = {**getattr(config, "parents", {}), fusion.config.host: fusion.config.revision}
    config.teachers = {seam.donor or seam.name: seam.revision for seam in seams_of(fusion.config)}

    reader = Reader(fusion)
    with new_folder(out) as folder:
        writer = ShardWriter(folder)
        for name, tensor in reader.read(name for name in reader.stored() if name.startswith(HOST_PREFIX)):
            writer.add(name.removeprefix(HOST_PREFIX), tensor)
        writer.finish()
        save_config(build_on_meta(language_model_class(config), config), folder)
        fusion.save_companions(folder)


def write_published(student: Source, folder: Path) -> None:
    """Write the student with the tensor names and layout that its family is published in, which converters expect."""
    model = load_model(Source(student.name, device="cpu"))
    model._weight_conversions = None  # those that loading happened to need. Without them, saving takes the family's
    model.generation_config = type(model.generation_config)()  # `save_pretrained` rejects some published settings
    model.save_pretrained(folder)
    student.save_companions(folder)
