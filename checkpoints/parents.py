"""Finds the models from which a model was made, its parents, for `eval` and `extract`.

A fusion's parents are its host, the whole model whose tokenizer and head it keeps, and the donor of each seam, which
lends it layers. A config names a parent from the Hub by its id and commit. It names a local parent only by its folder's
name and the fingerprint of its weights, since a path would be published with the config. The path is kept in this
machine's Hugging Face cache instead, under that fingerprint.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import cached_assets_path

from ..base_errors import InputError
from ..utils.files import PathLike, write_text
from .source import Source

HOST_KEY = ""  # the host's key in a fusion's `fingerprints`, where a donor has its seam's name


def remember_parent(parent: Source) -> str | None:
    """Keep the path of a local parent, and return its fingerprint. A parent from the Hub gives None."""
    if parent.revision:
        return None
    with suppress(OSError):  # without the path, the user only has to name the folder again
        write_text(_path_file(parent.fingerprint), parent.location)
    return parent.fingerprint


def find_parent(fusion: Source, seam: str | None, given: Sequence[PathLike] = ()) -> Source:
    """The donor of the seam with this name, or for None the host. `given` are folders to try first."""
    config = fusion.config
    fingerprints = getattr(config, "fingerprints", {})  # a config may have none
    if seam is None:
        return locate_parent(fusion, "host", given, config.host, config.revision, fingerprints.get(HOST_KEY))
    seams = {seam_config.name: seam_config for seam_config in config.seams}
    donor_name = seams[seam].donor
    return locate_parent(fusion, f"donor of {seam}", given, donor_name, seams[seam].revision, fingerprints.get(seam))


def locate_parent(
    child: Source, role: str, given: Sequence[PathLike], name: str | None, revision: str | None, fingerprint: str | None
) -> Source:
    """A parent of `child`, from what its config says of it, to be loaded on the same device and in the same precision.

    Args:
        role: What to call the parent if it is not found, such as "host".
        given: Folders to try first.
        name: The parent's Hub id, or the name of its folder.
        revision: Its commit, if it came from the Hub.
        fingerprint: That of its weights, if it was a folder. Without one, the folder's name must match.
    """
    if name and revision:
        return child.open_other(name, revision).widened()
    for folder in _candidate_folders(child, given, name, fingerprint):
        with suppress(InputError):  # the folder holds no readable model
            candidate = child.open_other(folder).widened()
            is_parent = candidate.fingerprint == fingerprint if fingerprint else candidate.credit == name
            if is_parent:
                return candidate
    raise InputError(f"The {role}, {name or 'which has no name'}, is not here as it was fused. Name it with --parent.")


def _candidate_folders(
    child: Source, given: Sequence[PathLike], name: str | None, fingerprint: str | None
) -> list[Path]:
    """Those that the user gave, then one beside the child, one in the working directory, and the remembered one."""
    paths = [Path(path).expanduser() for path in given]
    if name:
        paths += [Path(child.name).parent / name, Path(name)]
    if fingerprint:
        with suppress(OSError):
            paths.append(Path(_path_file(fingerprint).read_text(encoding="utf-8")))
    return list(filter(os.path.exists, paths))  # unlike `Path.exists`, this raises no error for a forbidden path


def _path_file(fingerprint: str) -> Path:
    """The file that holds a parent's path. The fingerprint comes from a config, so it may not lead out of the cache."""
    return cached_assets_path("oblivion", "parents") / Path(fingerprint).name
