"""What a model needs once a quantiser has loaded its weights."""

import warnings
from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from .base_errors import InputError, summarize_names

FP8_SCALE_SUFFIX = "_scale_inv"


def refuse_unused_scales(source: str | None, config: PreTrainedConfig, unexpected_keys: Iterable[str]) -> None:
    """Transformers only logs an FP8 scale for which it found no place, and the weight that needs it is then wrong.

    While it widens a checkpoint, it logs such a scale under the name of the weight.
    """
    unused = [key for key in unexpected_keys if key.endswith((FP8_SCALE_SUFFIX, ".weight"))]
    if unused and is_fp8(config):
        raise InputError(
            f"{source} is in FP8, and Transformers could not use {summarize_names(unused)}. "
            "Use its full-precision checkpoint."
        )


def is_fp8(config: PreTrainedConfig) -> bool:
    """Whether a config, as it was read or as a quantiser has left it, is that of a model in FP8."""
    quantization = dict(getattr(config, "quantization_config", None) or {})
    return quantization.get("quant_method") == "fp8"


def prepare_quantized_experts(model: PreTrainedModel) -> None:
    """Make quantised experts compute what they should, and warn of any that the quantiser passed over."""
    unquantised_bytes = 0
    for path, module in model.named_modules():
        if hasattr(module, "restore_activation"):
            module.restore_activation()
        if not path.endswith(".experts"):
            continue
        for name, stack in module.named_parameters(recurse=False):
            if stack.ndim != 3 or name.endswith(FP8_SCALE_SUFFIX):
                continue
            if hasattr(stack, "qdata"):  # torchao's tensors can be indexed and multiplied, but not as a group
                module.config._experts_implementation = "eager"
            elif type(stack) is nn.Parameter and stack.element_size() > 1:
                unquantised_bytes += stack.nbytes
    if unquantised_bytes:
        warnings.warn(
            f"This quantiser cannot take the experts, so they stay unquantised: {unquantised_bytes / 1e9:,.1f} GB.",
            stacklevel=3,
        )
