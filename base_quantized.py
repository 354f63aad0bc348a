"""What a model's routed experts need once a quantiser has loaded the weights."""

import warnings

from torch import nn
from transformers import PreTrainedModel


def prepare_quantized_experts(model: PreTrainedModel) -> None:
    """Move experts that torchao has quantised to the one backend that can read them, and warn of any it passed over."""
    unquantised_bytes = 0
    for path, module in model.named_modules():
        if not path.endswith(".experts"):
            continue
        stacks = [weight for weight in module.parameters(recurse=False) if weight.ndim == 3]
        for stack in stacks:
            if hasattr(stack, "qdata"):  # torchao's tensors can be indexed and multiplied, but not as a group
                module.config._experts_implementation = "eager"
            elif type(stack) is nn.Parameter and stack.element_size() > 1:
                unquantised_bytes += stack.nbytes
    if unquantised_bytes:
        warnings.warn(
            f"This quantiser cannot take the experts, so they stay unquantised: {unquantised_bytes / 1e9:,.1f} GB.",
            stacklevel=3,
        )
