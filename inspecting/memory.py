"""For `inspect --gpus`: where a model's parts would lie on given GPUs, and whether running and training it would fit.

Everything is worked out from shapes, on the meta device. Stitches are the small linear maps that join the models of a
fusion, and are all that `oblivion train` trains by default.
"""

import itertools
import logging
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.accelerate import get_balanced_memory, infer_auto_device_map

from ..base_errors import InputError
from ..base_sharding import STITCH_NAMES
from ..training.trainable import lora_targets
from .activations import ActivationBytes, estimate_activations

DeviceMap = dict[str, int | str]  # from a module's name to a GPU's number, or "cpu". The whole model's name is ""

GIB = 2**30
UNIT_BYTES = {"k": 2**10, "m": 2**20, "g": GIB}  # as on a card's box, a GB is 2³⁰ bytes
GPUS_PATTERN = re.compile(r"(?:(?P<count>\d{1,4})[x*\u00d7])?(?P<size>\d{1,9}(?:\.\d+)?)(?P<unit>[gmk])i?b?")
RESERVED_BYTES = 2e9  # of each card, for CUDA itself and for fragmentation
BYTES_PER_TRAINED_PARAMETER = 16  # itself, its gradient and Adam's two moments, in fp32
BYTES_PER_4BIT_WEIGHT = 0.516  # with the scales
LORA_RANK = 16  # the default of `train`


class Cards(NamedTuple):
    """Some GPUs of one size."""

    number: int
    bytes_each: int


@dataclass(frozen=True)
class Fit:
    """How a model fits some GPUs.

    Attributes:
        card_bytes: The memory of each.
        placement: What `device_map="auto"` would choose.
        needs: For each kind of work, the peak bytes on the fullest card.
        fits: For each kind of work, whether a card holds that.
    """

    card_bytes: int
    placement: DeviceMap
    needs: dict[str, int]
    fits: dict[str, bool]

    def __str__(self) -> str:
        lines = ['With device_map="auto":']
        for device, group in itertools.groupby(self.placement, key=lambda name: self.placement[name]):
            names = [name or "everything" for name in group]
            span = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
            label = f"GPU {device}" if isinstance(device, int) else device
            lines.append(f"  {label:<7}{span}")

        lines += ["", f"Estimated peak on a card of {self.card_bytes / GIB:g} GiB:"]
        for work, needed in self.needs.items():
            verdict = "fits" if self.fits[work] else "does not fit"
            lines.append(f"  {work:<32}{needed / GIB:>8,.1f} GiB   {verdict}")
        return "\n".join(lines)


def parse_gpus(gpus: str) -> Cards:
    """Read text such as "4x80GB" or "24 GiB"."""
    match = GPUS_PATTERN.fullmatch("".join(gpus.lower().split()))
    if match:
        count = int(match["count"] or 1)
        size = float(match["size"])
        if count and size:
            return Cards(count, int(size * UNIT_BYTES[match["unit"]]))
    raise InputError(f"gpus should be a count and a size, such as 4x80GB, not {gpus[:40]!r}.")


def estimate_fit(model: PreTrainedModel, cards: Cards, tokens: int, cache_bytes: int) -> Fit:
    """The fit for one row of `tokens` tokens on each rank, whose cache in inference takes `cache_bytes`."""
    usable_bytes = cards.bytes_each - min(RESERVED_BYTES, cards.bytes_each / 4)
    placement = _auto_device_map(model, cards.number, int(usable_bytes))
    activations = estimate_activations(model, tokens)

    # The cache is taken to be spread over the cards as the weights are.
    fullest_card = max(_weight_bytes_by_card(model, placement, cards.number))
    needs = {"inference": fullest_card * (1 + cache_bytes / _weight_bytes(model)) + activations.inference}
    needs.update(_training_needs(model, cards.number, activations))
    return Fit(
        card_bytes=cards.bytes_each,
        placement=placement,
        needs={work: int(needed) for work, needed in needs.items()},
        fits={work: needed <= usable_bytes for work, needed in needs.items()},
    )


def _weight_bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def _auto_device_map(model: PreTrainedModel, card_count: int, usable_bytes: int) -> DeviceMap:
    max_memory: dict[int | str, int] = dict.fromkeys(range(card_count), usable_bytes)
    max_memory["cpu"] = 2**60  # no limit, so that nothing goes to disk
    logger = logging.getLogger("accelerate.utils.modeling")
    was_disabled = logger.disabled
    logger.disabled = True  # it would warn that this machine has no such cards
    try:
        balanced_memory = get_balanced_memory(model, max_memory, model._no_split_modules)
        return dict(infer_auto_device_map(model, balanced_memory, model._no_split_modules))
    finally:
        logger.disabled = was_disabled


def _weight_bytes_by_card(model: nn.Module, placement: DeviceMap, card_count: int) -> list[int]:
    """What spills to the CPU is charged to the last card, which then shows how much memory is lacking."""
    card_bytes = [0] * card_count
    for name, weight in model.named_parameters():
        device = _device_of(name, placement)
        card = device if isinstance(device, int) else card_count - 1
        card_bytes[card] += weight.nbytes
    return card_bytes


def _device_of(parameter_name: str, placement: DeviceMap) -> int | str:
    """The device of the nearest enclosing module that has one."""
    name = parameter_name
    while name and name not in placement:
        name = name.rpartition(".")[0]
    return placement[name]


def _training_needs(model: PreTrainedModel, card_count: int, activations: ActivationBytes) -> dict[str, float]:
    """Peak bytes for each kind of training. Several cards share the weights by FSDP, unless those are quantised."""
    weight_bytes = _weight_bytes(model)
    gathered_bytes = _fsdp_gathered_bytes(model) if card_count > 1 else 0
    stitch_parameters = sum(
        weight.numel() for name, weight in model.named_parameters() if name.split(".")[-2] in STITCH_NAMES
    )
    lora_parameters = sum(LORA_RANK * sum(model.get_submodule(name).weight.shape) for name in lora_targets(model))
    quantised_parameters = _count_linear_weights(model) - stitch_parameters
    quantised_bytes = weight_bytes - quantised_parameters * (model.dtype.itemsize - BYTES_PER_4BIT_WEIGHT)

    # What training a part of the model takes, beside the frozen weights.
    overheads = {}
    if stitch_parameters:
        overheads["stitches"] = BYTES_PER_TRAINED_PARAMETER * stitch_parameters + activations.training_seams_only
    with_lora = stitch_parameters + lora_parameters
    overheads["LoRA"] = BYTES_PER_TRAINED_PARAMETER * with_lora + activations.training_all_layers

    needs = {}
    for part, overhead in overheads.items():
        needs[f"training {part}"] = weight_bytes / card_count + gathered_bytes + overhead
        needs[f"training {part} over 4 bits"] = quantised_bytes + overhead

    sharded_bytes = BYTES_PER_TRAINED_PARAMETER * model.num_parameters() / card_count
    gathered_in_fp32 = gathered_bytes * torch.float32.itemsize / model.dtype.itemsize
    gathered_with_gradients = 2 * gathered_in_fp32
    needs["training everything"] = sharded_bytes + gathered_with_gradients + activations.training_all_layers
    return needs


def _fsdp_gathered_bytes(model: PreTrainedModel) -> int:
    """FSDP holds whole what lies outside the layers, the layer that is running, and the next one."""
    layers = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    layer_bytes = [_weight_bytes(layer) for layer in layers]
    return _weight_bytes(model) - sum(layer_bytes) + 2 * max(layer_bytes, default=0)


def _count_linear_weights(model: PreTrainedModel) -> int:
    """Leaves out the LM head, which is never quantised."""
    head = model.get_output_embeddings()
    layers = [module for module in model.modules() if isinstance(module, nn.Linear) and module is not head]
    return sum(layer.weight.numel() for layer in layers)
