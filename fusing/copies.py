"""Where each tensor of a fusion comes from: a parent, or a file of trained tensors that `extract` wrote."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from ..base_errors import InputError
from ..checkpoints.reader import Reader
from ..configuration_oblivion import SeamConfig
from ..oblivion_seam import Seam
from ..utils.files import parse_json, read_tensors
from .plan import Plan, stack_prefix

HEAD_MAP = "head_map"
PLACE = ("first_layer", "last_layer", "after_layer", "reads", "votes", "bypass", "stitch_width", "learned_gate")
# For each parent: its seam, or None for the host, and its name for each tensor -> the fusion's name.
Copies = list[tuple[str | None, Reader, dict[str, str]]]


def copies_of(plan: Plan, model: PreTrainedModel) -> Copies:
    """What `model` takes from its parents."""
    host = Reader(plan.host)
    copies: Copies = [(None, host, {name: f"host.{name}" for name in host.stored()})]
    for name, seam in model.seams.items():
        donor = Reader(plan.donors[name])
        prefix = stack_prefix(donor.model, seam.block)
        names = {prefix + key: f"seams.{name}.block.{key}" for key in seam.block.state_dict()}
        if seam.vote is not None:
            head = next(path for path, x in donor.model.named_modules() if x is donor.model.get_output_embeddings())
            own = {f"{head}.{key}": f"seams.{name}.vote.head.{key}" for key in seam.vote.head.state_dict()}
            names |= {key: x for key, x in own.items() if x not in model.all_tied_weights_keys}
        copies.append((name, donor, names))
    return copies


def own_tensors(seam: Seam) -> dict[str, Tensor]:
    """The tensors of a seam that are no parent's."""
    return {name: x for name, x in seam.state_dict().items() if not name.startswith(("block.", "vote.head."))}


def place_of(seam: SeamConfig) -> dict[str, Any]:
    """The settings that a seam's training rests on."""
    return {name: getattr(seam, name) for name in PLACE}


class Checksums:
    """Of all that is taken from each parent, in any order."""

    def __init__(self) -> None:
        self.parts: dict[str | None, list[str]] = defaultdict(list)

    def add(self, role: str | None, name: str, tensor: Tensor) -> None:
        """Take one tensor."""
        data = tensor.contiguous().flatten().view(torch.uint8).numpy().data
        self.parts[role].append(name + hashlib.sha256(data).hexdigest())

    def of(self, role: str | None) -> str:
        """That of a seam's donor, or with None the host's."""
        return hashlib.sha256("".join(sorted(self.parts[role])).encode()).hexdigest()


def read_extracted(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of a file that `extract` wrote, and what it says about them."""
    tensors = read_tensors(path)
    with safe_open(path, "pt") as file:
        about = parse_json((file.metadata() or {}).get("oblivion", "{}"), path)
    if not isinstance(about, dict) or about.get("format_version") != 1:
        raise InputError(f"{path} was not written by `oblivion extract`, or by a later one than this.")
    return tensors, about


@dataclass
class Trained:
    """One seam's file."""

    path: Path
    tensors: dict[str, Tensor]
    about: dict[str, Any]

    @classmethod
    def read(cls, path: Path, seam: Seam) -> "Trained":
        """Refuses a file that was made for a seam in another place."""
        tensors, about = read_extracted(path)
        if moved := [name for name, x in place_of(seam.config).items() if about.get("place", {}).get(name) != x]:
            was = f"{moved[0]} {about.get('place', {}).get(moved[0])}"
            raise InputError(f"{path} was trained with {was}. Put that back, or drop `weights` to start anew.")
        if {name: x.shape for name, x in own_tensors(seam).items()} != {
            n: x.shape for n, x in tensors.items() if n != HEAD_MAP
        }:
            raise InputError(f"{path} was trained between other parents: its tensors have other shapes.")
        return cls(path, tensors, about)

    def require_parents(self, checksums: Checksums, seam: str) -> None:
        """Refuse parents whose weights are not those that the seam was trained between."""
        for role, own in (("host", None), ("donor", seam)):
            if self.about[role] != checksums.of(own):
                raise InputError(f"{self.path} was trained with another {role}: this one's weights are not the same.")
