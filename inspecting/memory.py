"""Where a model's parts would lie on given GPUs, and whether running and training it fit. From shapes alone."""

import itertools
import logging
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.accelerate import get_balanced_memory, infer_auto_device_map

from ..base_errors import InputError
from ..base_families import find_layers
from ..base_loss import PIECE
from ..base_sharding import STITCHES
from ..training.trainable import lora_targets

RESERVED = 2e9  # of each card, for CUDA itself and for fragmentation
TRAINED = 16  # bytes for a trained parameter: itself, its gradient and Adam's two moments, in fp32
FOUR_BITS = 0.516  # bytes, with the scales


@dataclass(frozen=True)
class Fit:
    """`needs` has the peak bytes on the fullest card for each kind of work, and `fits` whether a card holds that."""

    card_bytes: int
    placement: dict[str, Any]
    needs: dict[str, int]
    fits: dict[str, bool]

    def __str__(self) -> str:
        lines = ['With device_map="auto":']
        for device, entries in itertools.groupby(self.placement.items(), key=lambda entry: entry[1]):
            first, *rest = (name or "everything" for name, _ in entries)
            lines.append(
                f"  {f'GPU {device}' if isinstance(device, int) else device:<7}{' to '.join([first, *rest[-1:]])}"
            )
        lines += ["", f"Estimated peak on a card of {self.card_bytes / 2**30:g} GiB:"]
        for work, needed in self.needs.items():
            lines.append(f"  {work:<32}{needed / 2**30:>8,.1f} GiB   {'fits' if self.fits[work] else 'does not fit'}")
        return "\n".join(lines)


def read_gpus(gpus: str) -> tuple[int, int]:
    """The number of cards and the bytes of each. As on a card's box, a GB here is 2³⁰ bytes."""
    match = re.fullmatch(r"(?:(\d{1,4})[x*\u00d7])?(\d{1,9}(?:\.\d+)?)([gmk])i?b?", "".join(gpus.lower().split()))
    if not match or not int(match[1] or 1) or not float(match[2]):
        raise InputError(f"gpus should be a count and a size, such as 4x80GB, not {gpus[:40]!r}.")
    return int(match[1] or 1), int(float(match[2]) * 1024 ** (1 + "kmg".index(match[3])))


def _maps(layer: nn.Module, config: PreTrainedConfig) -> list[tuple[int, int]]:
    """The numbers that enter and leave each product of a layer, for one token."""
    chosen = getattr(config, "moe_top_k", None) or getattr(config, "num_experts_per_tok", 1)
    sizes = [(x.shape[1], x.shape[0]) for x in layer.parameters() if x.ndim == 2]
    stacked = [x for name, x in layer.named_parameters() if x.ndim == 3 and "experts" in name]
    return sizes + [(chosen * x.shape[2], chosen * x.shape[1]) for x in stacked]


def _activations(model: PreTrainedModel, tokens: int) -> tuple[int, dict[bool, int]]:
    """Bytes in inference, and in training with checkpointed layers, by whether layers below the first seam train.

    The factors are counts of the tensors alive at the peak, checked against runs on an H200.
    """
    seams, host = list(getattr(model, "seams", {}).values()), getattr(model, "host", model)
    width, depth = (getattr(host.config.get_text_config(), name) for name in ("hidden_size", "num_hidden_layers"))
    lowest = min((depth - 1 if x.config.after_layer is None else x.config.after_layer for x in seams), default=-1)
    running, recomputed, kept, below = 0, 0, 0, width * (lowest + 1)
    for stack in (host, *(seam.block for seam in seams)):
        config = stack.config.get_text_config()
        for maps in filter(None, (_maps(layer, config) for layer in find_layers(stack)[1][: config.num_hidden_layers])):
            running = max(running, 3 * max(entering for entering, _ in maps) + 4 * config.hidden_size)
            recomputed, kept = max(recomputed, 2 * sum(map(sum, maps))), kept + config.hidden_size
    each = tokens * model.dtype.itemsize
    loss = 14 * min(PIECE, tokens * model.config.get_text_config().vocab_size)
    training = each * (recomputed + kept + 8 * width * len(seams)) + loss
    return each * (running + 6 * width * bool(seams)), {True: training, False: training - each * below}


def _bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def _place(model: PreTrainedModel, memory: dict) -> dict[str, Any]:
    whole, logger = model._no_split_modules, logging.getLogger("accelerate.utils.modeling")
    was_disabled, logger.disabled = logger.disabled, True  # it would say that these cards are not here
    try:
        return dict(infer_auto_device_map(model, get_balanced_memory(model, memory | {"cpu": 2**60}, whole), whole))
    finally:
        logger.disabled = was_disabled


def fit(model: PreTrainedModel, gpus: str, tokens: int, cache_bytes: int) -> Fit:
    """For one row of `tokens` tokens on each rank. On several cards, training is taken to be sharded with FSDP."""
    cards, card = read_gpus(gpus)
    usable, weights, whole = card - min(RESERVED, card / 4), _bytes(model), model._no_split_modules
    placement = _place(model, dict.fromkeys(range(cards), int(usable)))
    held = dict.fromkeys(range(cards), 0)
    for name, weight in model.named_parameters():
        device = next(device for part, device in placement.items() if f"{name}.".startswith(f"{part}." * bool(part)))
        held[device if isinstance(device, int) else cards - 1] += weight.nbytes  # what spills is what the cards lack
    running, training = _activations(model, tokens)
    needs = {"inference": max(held.values()) * (1 + cache_bytes / weights) + running}

    layers = [_bytes(module) for module in model.modules() if type(module).__name__ in whole]
    gathered = (weights - sum(layers) + 2 * max(layers, default=0)) * (cards > 1)  # the root, a layer and the next
    stitches = sum(x.numel() for name, x in model.named_parameters() if name.split(".")[-2] in STITCHES)
    adapters = sum(16 * sum(model.get_submodule(name).weight.shape) for name in lora_targets(model))
    linear = [x.weight for x in model.modules() if isinstance(x, nn.Linear) and x is not model.get_output_embeddings()]
    saved = (sum(weight.numel() for weight in linear) - stitches) * (model.dtype.itemsize - FOUR_BITS)
    for work, count in [("stitches", stitches)] * bool(stitches) + [("LoRA", stitches + adapters)]:
        besides = TRAINED * count + training[work == "LoRA"]
        needs[f"training {work}"] = weights / cards + gathered + besides
        needs[f"training {work} over 4 bits"] = weights - saved + besides
    widened = torch.float32.itemsize / model.dtype.itemsize
    needs["training everything"] = TRAINED * model.num_parameters() / cards + 2 * widened * gathered + training[True]
    return Fit(
        card,
        placement,
        {work: int(x) for work, x in needs.items()},
        {work: needed <= usable for work, needed in needs.items()},
    )
