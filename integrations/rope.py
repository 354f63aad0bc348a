"""LongRoPE, as in Phi-3.5 and Phi-4-mini, for code that runs several requests on one model.

Such a model has one set of rotary frequencies for sequences up to some length, which is called a switch here, and
another for longer ones. Transformers picks the set by the longest row of a call, and stores it in the module. So
requests on different sides of a switch must not share a call, and keys from before a switch are of no use after it.
"""

from collections.abc import Sequence
from typing import cast

from torch import nn
from transformers import PreTrainedConfig


def longrope_modules(model: nn.Module) -> dict[nn.Module, list[int]]:
    """The rotary embeddings that use LongRoPE, each with its switches. One may serve several types of layer."""
    modules = {}
    for module in model.modules():
        rope_type = getattr(module, "rope_type", None)
        types = rope_type.values() if isinstance(rope_type, dict) else [rope_type]
        if "longrope" not in types:
            continue
        parameters = cast(PreTrainedConfig, module.config).rope_parameters
        settings = [parameters]
        if isinstance(rope_type, dict):
            settings = [parameters[name] for name in rope_type if rope_type[name] == "longrope"]
        modules[module] = [setting["original_max_position_embeddings"] for setting in settings]
    return modules


def rope_switches(model: nn.Module) -> list[int]:
    """All of the model's switches, in order. Most models have none."""
    return sorted({switch for switches in longrope_modules(model).values() for switch in switches})


def rope_stage(switches: Sequence[int], length: int) -> int:
    """How many switches a sequence of this length has passed."""
    return sum(length > switch for switch in switches)
