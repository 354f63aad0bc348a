"""The files of trained tensors that `oblivion extract` writes and `oblivion fuse` reads back.

Such a file is safetensors, with a JSON object in its metadata under the key "oblivion". Most hold one seam: the module
that joins a donor model to the host model, without the donor's own weights. Trained tensors are only of use between
the same weights and at the same layers, so the metadata records both, and anything else is refused.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..base_errors import InputError
from ..configuration_oblivion import SeamConfig
from ..oblivion_seam import Seam
from ..utils.files import parse_json, read_tensors
from .copies import Copies, own_tensors

FORMAT_VERSION = 1
METADATA_KEY = "oblivion"
HEAD_MAP_KEY = "head_map"  # a matrix from calibration that `train` uses. It is stored with the seam's tensors
# The settings of a seam that cannot change without training it again.
PLACEMENT = ("first_layer", "last_layer", "after_layer", "reads", "votes", "bypass", "stitch_width", "learned_gate")


def write_extracted(path: Path, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> None:
    """Write the tensors, and the metadata with the format's version."""
    versioned = {"format_version": FORMAT_VERSION, **metadata}
    save_file(tensors, path, {METADATA_KEY: json.dumps(versioned)})


def read_extracted(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the metadata of a file that `write_extracted` wrote."""
    tensors = read_tensors(path)
    with safe_open(path, "pt") as file:
        header = file.metadata() or {}
    metadata = parse_json(header.get(METADATA_KEY, "{}"), path)
    if not isinstance(metadata, dict) or metadata.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path} was not written by `oblivion extract`, or was written by a later release.")
    return tensors, metadata


def shapes_of(tensors: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor, by its name."""
    return {name: tensor.shape for name, tensor in tensors.items()}


def placement_of(seam: SeamConfig) -> dict[str, Any]:
    """The seam's values for the settings in `PLACEMENT`."""
    return {name: getattr(seam, name) for name in PLACEMENT}


@dataclass
class TrainedSeam:
    """The file of one seam. `calibrated` and `writes_after_media` are the `SeamConfig` fields of those names."""

    path: Path
    tensors: dict[str, Tensor]  # by their names in the seam
    head_map: Tensor | None
    calibrated: bool
    writes_after_media: bool
    placement: dict[str, Any]
    host_checksum: str
    donor_checksum: str

    def write(self) -> None:
        """Write the file at `path`."""
        tensors = dict(self.tensors)
        if self.head_map is not None:
            tensors[HEAD_MAP_KEY] = self.head_map
        metadata = {
            "calibrated": self.calibrated,
            "place": self.placement,
            "writes_after_media": self.writes_after_media,
            "host": self.host_checksum,
            "donor": self.donor_checksum,
        }
        write_extracted(self.path, tensors, metadata)

    @classmethod
    def read(cls, path: Path, seam: Seam) -> Self:
        """Read the file for `seam`. It is refused if it was trained with other settings, or has other shapes."""
        tensors, metadata = read_extracted(path)
        head_map = tensors.pop(HEAD_MAP_KEY, None)
        placement = metadata.get("place", {})
        for name, value in placement_of(seam.config).items():
            if placement.get(name) != value:
                raise InputError(
                    f"{path} was trained with {name} {placement.get(name)}. "
                    "Put that back, or drop `weights` to start anew."
                )
        if shapes_of(tensors) != shapes_of(own_tensors(seam)):
            raise InputError(f"{path} was trained between other parents: its tensors have other shapes.")
        return cls(
            path=path,
            tensors=tensors,
            head_map=head_map,
            calibrated=metadata["calibrated"],
            writes_after_media=metadata["writes_after_media"],
            placement=placement,
            host_checksum=metadata["host"],
            donor_checksum=metadata["donor"],
        )

    def require_same_parents(self, copies: Copies, seam_name: str) -> None:
        """Refuse a host or donor whose weights, as read into `copies`, are not those that the seam was trained with."""
        if self.host_checksum != copies.host.checksum.hexdigest():
            raise InputError(f"{self.path} was trained with another host: this one's weights are not the same.")
        if self.donor_checksum != copies.donors[seam_name].checksum.hexdigest():
            raise InputError(f"{self.path} was trained with another donor: this one's weights are not the same.")
