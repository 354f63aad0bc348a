"""Finds a model's parents again.

A config names a parent that was a local folder without its path, since that would be published. So the paths are noted
in this machine's Hugging Face cache, each under the fingerprint that the config holds.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import cached_assets_path

from ..base_errors import InputError
from ..utils.files import PathLike, write_text
from .source import Source


def _note(fingerprint: str) -> Path:
    return cached_assets_path("oblivion", "parents") / Path(fingerprint).name


def remember(parent: Source) -> str | None:
    """Note where a local parent lies. Returns its fingerprint."""
    if parent.folder is None:
        return None
    with suppress(OSError):  # the note only saves naming the folder again
        write_text(_note(parent.fingerprint), str(parent.folder.resolve()))
    return parent.fingerprint


def find_parent(fusion: Source, seam: str | None, given: Sequence[PathLike] = ()) -> Source:
    """The donor of a seam, or with None the host. `given` are folders to try first."""
    config = fusion.config
    part = config if seam is None else next(x for x in config.seams if x.name == seam)
    name, fingerprint = part.host if seam is None else part.donor, getattr(config, "fingerprints", {}).get(seam or "")
    role = "host" if seam is None else f"donor of {seam}"
    return locate(fusion, role, given, name, part.revision, fingerprint)


def locate(
    child: Source, role: str, given: Sequence[PathLike], name: str | None, revision: str | None, fingerprint: str | None
) -> Source:
    """A parent of `child`, from what its config says of it."""
    if name and revision:
        return Source(name, revision, device=child.device, dtype=child.dtype)
    places = [Path(x).expanduser() for x in given]
    places += [folder / name for folder in (Path(child.name).parent, Path())] if name else []
    with suppress(OSError):
        places += [Path(_note(fingerprint).read_text(encoding="utf-8"))] if fingerprint else []
    for place in filter(os.path.isdir, places):
        with suppress(InputError):
            found = Source(place, device=child.device, dtype=child.dtype)
            if found.fingerprint == fingerprint if fingerprint else found.credit == name:
                return found
    raise InputError(f"The {role}, {name or 'which has no name'}, is not here as it was fused. Name it with --parent.")
