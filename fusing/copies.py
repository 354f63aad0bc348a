"""Lists which tensors of a fusion are copies of its parents' tensors, and under what names.

The parents are the host, which is copied whole, and the donors. Each donor lives in a seam, a module that holds a block
of the donor's layers, its LM head if it votes on the next token, and some tensors of the seam's own. `fuse` uses this
list to write a fusion, and `extract` to check that the copies are unchanged.
"""

from dataclasses import dataclass, field

from torch import Tensor
from transformers import PreTrainedModel

from ..base_families import find_layers
from ..checkpoints.checksum import Checksum
from ..checkpoints.reader import Reader
from ..modeling_oblivion import OblivionForCausalLM
from ..oblivion_seam import Seam
from .plan import Plan


@dataclass
class ParentCopy:
    """The tensors that a fusion takes from one parent."""

    reader: Reader
    fused_names: dict[str, str]  # the parent's name for each tensor -> the fusion's
    checksum: Checksum = field(default_factory=Checksum)  # whoever reads the tensors adds them to it


@dataclass
class Copies:
    """The tensors that a fusion takes from all its parents. `donors` is keyed by seam name."""

    host: ParentCopy
    donors: dict[str, ParentCopy]

    @property
    def parents(self) -> list[ParentCopy]:
        """The host, and then the donors."""
        return [self.host, *self.donors.values()]


def list_copies(plan: Plan, model: OblivionForCausalLM) -> Copies:
    """What `model`, which needs no weights, takes from the parents in `plan`."""
    host_reader = Reader(plan.host)
    host = ParentCopy(host_reader, {name: f"host.{name}" for name in host_reader.stored()})
    donors = {name: _donor_copy(Reader(plan.donors[name]), model, name) for name in model.seams}
    return Copies(host, donors)


def _donor_copy(reader: Reader, model: OblivionForCausalLM, seam_name: str) -> ParentCopy:
    seam = model.seams[seam_name]
    prefix = block_prefix(reader.model, seam.block)
    fused_names = {prefix + name: f"seams.{seam_name}.block.{name}" for name in seam.block.state_dict()}
    if seam.vote is not None:
        head = head_path(reader.model)
        for name in seam.vote.head.state_dict():
            fused_name = f"seams.{seam_name}.vote.head.{name}"
            if fused_name not in model.all_tied_weights_keys:  # a tied head is stored as the block's embeddings
                fused_names[f"{head}.{name}"] = fused_name
    return ParentCopy(reader, fused_names)


def own_tensors(seam: Seam) -> dict[str, Tensor]:
    """The tensors of a seam that are not copied from its donor."""
    copied = ("block.", "vote.head.")
    return {name: tensor for name, tensor in seam.state_dict().items() if not name.startswith(copied)}


def block_prefix(donor: PreTrainedModel, block: PreTrainedModel) -> str:
    """The prefix, such as "model.", that turns the name of a tensor in a block into its name in the donor."""
    donor_layers_path, _ = find_layers(donor)
    block_layers_path, _ = find_layers(block)
    return donor_layers_path.removesuffix(block_layers_path)


def head_path(model: PreTrainedModel) -> str:
    """The path of the model's LM head, such as "lm_head"."""
    head = model.get_output_embeddings()
    return next(path for path, module in model.named_modules() if module is head)
