"""Finds the rivals with which `eval` compares a fusion: its parents, each as it was before it was fused.

A fusion is a host model joined to donor models by seams, and the host and the donors are its parents. With the gate of
every seam at 0, the fusion computes what its own copy of the host does. Training may have changed that copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..base_errors import InputError
from ..checkpoints.parents import find_parent
from ..checkpoints.reader import Reader
from ..checkpoints.source import Source
from ..utils.console import note
from ..utils.files import PathLike
from ..utils.models import host_of, seams_of

# Fields of a config that say where it came from, and not what its model computes.
ORIGIN_FIELDS = ("_name_or_path", "architectures", "auto_map", "dtype", "transformers_version")


@dataclass(frozen=True)
class Contender:
    """A model in a comparison.

    Attributes:
        role: What it is in the comparison, such as "host", "donor" or "fusion".
        source: None if it was not found.
        is_stand_in: Whether it is a fusion with its gates at 0, in place of a host that was not found.
        counts_in_verdict: False for a model that is only shown, as a student's teacher is.
    """

    role: str
    name: str | None
    source: Source | None
    is_stand_in: bool = False
    counts_in_verdict: bool = True

    @property
    def label(self) -> str:
        """What sentences call it."""
        return self.name or f"the {self.role}"


def find_parents(fusion: Source, folders: Sequence[PathLike] = ()) -> list[Contender]:
    """The host, and then each donor once, however many seams it serves. `folders` hold parents that have moved."""
    parents = [_find_host(fusion, folders)]
    fingerprints = getattr(fusion.config, "fingerprints", {})
    seen_donors = set()
    for seam in seams_of(fusion.config):
        donor_key = (seam.donor, seam.revision, fingerprints.get(seam.name))
        if donor_key in seen_donors:
            continue
        seen_donors.add(donor_key)
        name = seam.donor or seam.name
        try:
            parents.append(Contender("donor", name, _fetch_parent(fusion, seam.name, folders)))
        except InputError as error:
            note(f"{name} is not scored alone. {error}")
            parents.append(Contender("donor", name, None))
    return parents


def equals_closed_fusion(host: Contender, fusion: Source) -> bool:
    """Whether the host is known to compute what the fusion does with its gates at 0, on the same tokens."""
    if host.is_stand_in:
        return True
    if host.source is None or fusion.loaded is not None:  # a loaded model's weights would have to be saved first
        return False
    if _describe_host(host.source) != _describe_host(fusion):
        return False
    host_reader = Reader(host.source)
    fusion_reader = Reader(fusion)
    for name, original in host_reader.read(host_reader.stored()):
        if not fusion_reader.has(f"host.{name}"):
            return False
        [(_, copied)] = fusion_reader.read([f"host.{name}"])
        if original.dtype != copied.dtype or not torch.equal(original, copied):
            return False
    return True


def _describe_host(source: Source) -> list[object]:
    """All but the weights that decides a host's loss on text."""
    fields = {name: value for name, value in host_of(source.config).to_dict().items() if name not in ORIGIN_FIELDS}
    tokenizer = source.tokenizer()
    return [fields, tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map]


def _find_host(fusion: Source, folders: Sequence[PathLike]) -> Contender:
    name = fusion.config.host
    try:
        return Contender("host", name, _fetch_parent(fusion, None, folders))
    except InputError as error:
        note(f"{error} The fusion with its gates at 0 stands in for it, which differs if the host was trained.")
    fusion.fetch_weights()  # this saves those of a loaded model
    closed = fusion.open_other(fusion.name, fusion.revision).with_gates(0.0)
    return Contender("host", name, closed, is_stand_in=True)


def _fetch_parent(fusion: Source, seam: str | None, folders: Sequence[PathLike]) -> Source:
    parent = find_parent(fusion, seam, folders)
    parent.fetch_weights()
    return parent
