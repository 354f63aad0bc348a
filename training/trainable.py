"""Freezes a loaded model but for the parts that are to train: stitches, attached towers, LoRA, or everything.

A fusion joins donor models to a host model by seams. A seam holds a block of the donor's layers, small linear maps
(stitches) into and out of that block, and perhaps a vote, which mixes the donor's prediction into the host's. A tower
is an encoder for pictures, video or sound. Whatever trains is held in fp32, where small updates survive.
"""

import re
import warnings
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, set_seed
from transformers.pytorch_utils import Conv1D

from ..base_errors import InputError
from ..base_families import find_layers
from ..base_sharding import ROUTER_NAMES, STITCH_NAMES
from ..utils.models import has_attached_towers, seams_of
from .ranks import gather
from .settings import Settings, TrainedParts

# What `oblivion attach` adds untrained. Pretrained encoders have other names, and stay frozen.
TOWER_MODULES = ("model.vision_", "model.audio_tower.", "model.projectors.")
# What the model families call their rates of dropout and other noise.
NOISE_SETTINGS = re.compile(r"dropout|layerdrop|drop_path|drop_prob|pdrop|jitter")


class LoraLayer(Protocol):
    """What we use of a layer that PEFT has adapted. PEFT is optional, so its own class is not imported."""

    def get_delta_weight(self, adapter: str) -> Tensor: ...

    def enable_adapters(self, enabled: bool) -> None: ...


def freeze_pretrained(model: PreTrainedModel) -> list[str]:
    """Freeze all but what `oblivion train` trains by default: stitches, votes and attached towers.

    Those are widened to fp32, so train a half-precision model with `bf16=True`. Returns their names.
    """
    if not isinstance(model, PreTrainedModel) or not (seams_of(model.config) or has_attached_towers(model.config)):
        raise InputError("freeze_pretrained takes a loaded fusion, or a model with attached towers.")
    model.requires_grad_(False)
    if has_attached_towers(model.config):
        _unfreeze(model, [name for name, _ in model.named_parameters() if _is_in_tower(name)])
    if seams_of(model.config):
        unfreeze_seams(model, calibrated_too=False)
    return list(trained_parameters(model))


def freeze_all_but(model: PreTrainedModel, parts: TrainedParts, settings: Settings) -> None:
    """Leave only `parts` to train."""
    trainable = list(trained_parameters(model))  # a model may hold some weights fixed by design
    model.requires_grad_(False)
    if parts.lora:
        add_lora(model, settings.lora_rank, settings.seed)
    if parts.everything:
        _unfreeze(model, trainable)
        return
    if parts.towers:
        _unfreeze(model, [name for name in trainable if _is_in_tower(name)])
    if parts.stitches:
        unfreeze_seams(model, calibrated_too=settings.input_stitches)
    _prepare_frozen_layers(model)


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that are not frozen, by name."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _is_in_tower(parameter_name: str) -> bool:
    return any(module_name in parameter_name for module_name in TOWER_MODULES)


def _unfreeze(model: nn.Module, names: Iterable[str]) -> None:
    for name in names:
        weight = model.get_parameter(name)
        weight.requires_grad_()
        if weight.dtype != torch.float32 and not isinstance(weight, DTensor):  # a shard cannot change its dtype
            weight.data = weight.data.float()


def unfreeze_seams(model: PreTrainedModel, calibrated_too: bool) -> None:
    """Train the stitches and votes of each seam whose gate is not 0.

    An input stitch that `fuse` has calibrated, by fitting it to the donor, trains only if `calibrated_too`.
    """
    for seam in model.seams.values():
        if not seam.config.gate:
            continue
        keeps_input_stitch = seam.config.calibrated and not calibrated_too
        for name in STITCH_NAMES:
            if name == "input_stitch" and keeps_input_stitch:
                continue
            _unfreeze_stitch(seam, name)
            if seam.vote is not None:
                _unfreeze_stitch(seam.vote, name)
        if seam.vote is not None:
            _unfreeze(seam.vote, ["share"])


def _unfreeze_stitch(owner: nn.Module, name: str) -> None:
    """If `owner` has a stitch of this name, give it weights that train, in fp32 and whole on every rank."""
    stitch = getattr(owner, name, None)
    if stitch is None:
        return
    weights = {key: gather(tensor).float() for key, tensor in stitch.state_dict().items()}
    unsharded = nn.Linear(stitch.in_features, stitch.out_features, bias=stitch.bias is not None, device="meta")
    unsharded.load_state_dict(weights, assign=True)
    if isinstance(stitch.weight, DTensor):
        setattr(owner, name, unsharded)  # FSDP would put its shards back into the old module
        return
    for key, weight in unsharded.named_parameters():  # the old module may have hooks that move its inputs, so it stays
        setattr(stitch, key, weight)


def _prepare_frozen_layers(model: PreTrainedModel) -> None:
    """Prepare the layers that do not train, which may be quantised, to pass gradients to those that do.

    Their dropout is turned off. They have nothing to regularise, and stitches should see what they will see later.
    """
    model.is_quantized = False  # or `Trainer` would insist that what trains is an adapter of PEFT's
    for module in model.modules():
        _zero_noise_settings(module)
        if hasattr(module, "config"):
            _zero_noise_settings(module.config)
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    keep_quantized_layout(model)


def keep_quantized_layout(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking linear layers on a CPU. That layout passes no gradient, and suits few shapes."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.train()


def _zero_noise_settings(owner: object) -> None:
    attributes = vars(owner)
    for name, value in attributes.items():
        if type(value) is float and NOISE_SETTINGS.search(name):
            attributes[name] = 0.0


def lora_targets(model: PreTrainedModel) -> list[str]:
    """The linear maps in the text layers of the host and its blocks, but no router, routed expert or draft layer."""
    stacks = [model]
    if hasattr(model, "seams"):
        stacks = [model.host, *(seam.block for seam in model.seams.values())]
    in_text_layers: set[nn.Module] = set()
    for stack in stacks:
        _, layers = find_layers(stack)
        depth = stack.config.get_text_config().num_hidden_layers  # any draft layers come after these
        in_text_layers.update(layers[:depth].modules())

    targets = []
    for name, module in model.named_modules():
        path = name.split(".")[2:]  # without "seams.NAME", since a user may call a seam "gate"
        is_router = any(part in ROUTER_NAMES for part in path)
        if module in in_text_layers and isinstance(module, nn.Linear | Conv1D) and not is_router:
            targets.append(name)
    return targets


def require_peft() -> None:
    """Refuse LoRA if its optional package is missing."""
    try:
        import peft  # noqa: F401
    except ImportError:
        raise InputError("LoRA needs the `lora` extra, or `pip install peft`.") from None


def add_lora(model: PreTrainedModel, rank: int, seed: int) -> None:
    """Give each of `lora_targets` an adapter that trains."""
    require_peft()
    from peft import LoraConfig, inject_adapter_in_model

    set_seed(seed)
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=lora_targets(model))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT finds that out for each layer, and says so
        inject_adapter_in_model(config, model)
    _unfreeze(model, [name for name, _ in model.named_parameters() if ".lora_" in name])


def lora_layers(model: nn.Module) -> dict[str, LoraLayer]:
    """The layers that have an adapter, by name."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "get_delta_weight")}
