"""Chooses what trains: stitches, attached towers, LoRA or everything. Also turns a fusion into a control."""

import itertools
import re
import warnings

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, set_seed
from transformers.pytorch_utils import Conv1D

from ..base_errors import InputError
from ..base_families import find_layers
from ..base_sharding import ROUTERS, STITCHES
from ..configuration_oblivion import CONTROLS
from ..utils.models import has_attached_towers, seams_of
from .ranks import whole

TOWERS = ("model.vision_", "model.audio_tower.", "model.projectors.")  # pretrained encoders stay frozen
DROPS = re.compile(r"dropout|layerdrop|drop_path|drop_prob|pdrop|jitter")


def mark_control(config: PreTrainedConfig, control: str) -> None:
    """Make `config` describe a control. One with no donor then loads without its blocks."""
    if control not in CONTROLS:
        raise InputError(f"control must be {' or '.join(CONTROLS)}, not {control!r}.")
    if not seams_of(config) or any(seam.control for seam in config.seams):
        raise InputError("A control is made from a fusion that has its donors.")
    for seam in config.seams:
        seam.control = control


@torch.no_grad()
def reset_control(model: PreTrainedModel, seed: int) -> set[str]:
    """Clear the output stitches and votes, and initialise any blocks anew. Returns the tensors' names."""
    set_seed(seed)
    for seam in model.seams.values():
        for last in filter(None, (seam.output_stitch, seam.gate_stitch, seam.vote and seam.vote.weigh)):
            last.weight.zero_()
            last.bias.zero_()
        for part in (*seam.block.modules(), *seam.block.parameters()):
            part._is_hf_initialized = False
        if seam.config.layers or seam.config.is_whole:
            seam.block.initialize_weights()
        if seam.vote is not None:
            seam.vote.share.zero_()
            seam.vote.head.reset_parameters()
    return {f"seams.{name}" for name in model.seams.state_dict()}


def freeze_pretrained(model: PreTrainedModel) -> list[str]:
    """Freeze all but what `oblivion train` trains by default: stitches, votes and attached towers.

    Those are widened to fp32, so train a half-precision model with `bf16=True`. Returns their names.
    """
    config = getattr(model, "config", None)
    if not isinstance(model, PreTrainedModel) or not (seams_of(config) or has_attached_towers(config)):
        raise InputError("freeze_pretrained takes a loaded fusion, or a model with attached towers.")
    model.requires_grad_(False)
    if has_attached_towers(config):
        thaw(model, [name for name, _ in model.named_parameters() if any(x in name for x in TOWERS)])
    if seams_of(config):
        thaw_seams(model, calibrated_too=False)
    return [name for name, weight in model.named_parameters() if weight.requires_grad]


def thaw_seams(model: PreTrainedModel, calibrated_too: bool) -> None:
    """Train the stitches and votes, in fp32, where small updates survive, and whole on every rank."""
    for seam in (seam for seam in model.seams.values() if seam.config.gate):
        for owner, name in itertools.product((seam, seam.vote), STITCHES):
            old = getattr(owner, name, None)
            if old is None or (name == "input_stitch" and seam.config.calibrated and not calibrated_too):
                continue
            new = nn.Linear(old.in_features, old.out_features, old.bias is not None, device="meta")
            new.load_state_dict({key: whole(x).float() for key, x in old.state_dict().items()}, assign=True)
            # Under FSDP the old module keeps its shards. Otherwise it may carry hooks that move its inputs.
            setattr(owner, name, new if hasattr(old.weight, "full_tensor") else _refilled(old, new))
        if seam.vote is not None:
            thaw(seam.vote, ["share"])


def _refilled(old: nn.Module, new: nn.Module) -> nn.Module:
    for key, weight in new.named_parameters():
        setattr(old, key, weight)
    return old


def thaw(model: nn.Module, names: list[str]) -> None:
    """Train these weights, in fp32."""
    for name in names:
        weight = model.get_parameter(name).requires_grad_()
        if weight.dtype != torch.float32 and not hasattr(weight, "full_tensor"):  # a shard cannot change its dtype
            weight.data = weight.data.float()


def settle_frozen(model: PreTrainedModel) -> None:
    """Prepare the layers that do not train, which may be quantised, to pass gradients to those that do."""
    model.is_quantized = False  # or `Trainer` would insist that what trains is an adapter of PEFT's
    for module in model.modules():
        # Frozen layers have nothing to regularise, and the stitches should see what they will see later.
        for owner in (module, getattr(module, "config", module)):
            vars(owner).update({key: 0.0 for key, x in vars(owner).items() if DROPS.search(key) and type(x) is float})
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(module, nn.Linear):
            module.train()  # or on a CPU bitsandbytes would repack it, for inference only


def lora_targets(model: PreTrainedModel) -> list[str]:
    """The linear maps in the text layers of host and blocks, but no router, routed expert or draft layer."""
    inside = set()
    for stack in (getattr(model, "host", model), *(seam.block for seam in getattr(model, "seams", {}).values())):
        inside |= set(find_layers(stack)[1][: stack.config.get_text_config().num_hidden_layers].modules())
    return [
        name
        for name, module in model.named_modules()
        if module in inside and isinstance(module, nn.Linear | Conv1D) and not set(name.split(".")[2:]) & set(ROUTERS)
    ]


def add_lora(model: PreTrainedModel, rank: int, seed: int) -> None:
    """Give `lora_targets` adapters that train."""
    try:
        from peft import LoraConfig, inject_adapter_in_model
    except ImportError:
        raise InputError("LoRA needs the `lora` extra, or `pip install peft`.") from None
    set_seed(seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT finds that out for each layer, and says so
        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=lora_targets(model)), model)
    thaw(model, [name for name, _ in model.named_parameters() if ".lora_" in name])
