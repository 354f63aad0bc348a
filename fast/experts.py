"""Step-3.5's router and routed experts on our Triton kernels.

`Router` and `Experts` call these functions first. Each returns None where its kernels do not apply, and the module then
does the work in plain PyTorch.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..modeling_step3p5 import Experts, Router
from .switch import retry_without_kernels, triton_applies

with suppress(ImportError):  # without Triton, `triton_applies` is never true
    from .kernel_experts import sorted_experts
    from .kernel_routing import MAX_FEW_TOKENS, WIDTH_MULTIPLE, choose_experts, few_token_experts, few_token_logits
    from .moe import run_on_few_tokens, takes_int8


class _Float32Linear(torch.autograd.Function):
    """`F.linear(inputs.float(), weight.float())` on tensor cores, which multiply halves exactly and add in fp32."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return torch.mm(inputs, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        inputs, weight = ctx.saved_tensors
        grad = grad.to(inputs.dtype)
        return grad @ weight, grad.T @ inputs


def _is_decoding(hidden_states: Tensor) -> bool:
    return len(hidden_states) <= MAX_FEW_TOKENS and not torch.is_grad_enabled()


@retry_without_kernels
def fast_routing(router: Router, hidden_states: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """The experts chosen for each token of [tokens, width], and their weights. Both are [tokens, choices]."""
    if not triton_applies(hidden_states) or hidden_states.dtype != router.weight.dtype or len(hidden_states) == 0:
        return None
    if _is_decoding(hidden_states):
        logits = few_token_logits(hidden_states, router.weight)
    else:
        logits = _Float32Linear.apply(hidden_states, router.weight)

    config = router.config
    if config.moe_router_activation != "sigmoid" or not config.norm_expert_weight or bias is None:
        return router.weigh(logits, bias)  # the kernel knows only the published model's way of choosing
    chosen, weights = choose_experts(logits.detach(), bias, config.moe_top_k, float(config.moe_router_scaling_factor))
    if logits.requires_grad:  # the kernel's weights have no gradient
        return router.weigh(logits, bias, chosen)
    return chosen, weights


@retry_without_kernels
def fast_experts(experts: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor | None:
    """For each token of [tokens, width], the weighted sum of its experts' outputs."""
    dtype = experts.down_proj.dtype
    if hidden_states.is_cuda and torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
    inputs = hidden_states.to(dtype)
    if not triton_applies(inputs) or len(inputs) == 0:
        return None
    widths_fit = all(width % WIDTH_MULTIPLE == 0 for width in experts.down_proj.shape[1:])
    if not widths_fit or getattr(experts, "_is_expert_parallel", False):
        return None

    if hasattr(experts.down_proj, "qdata"):  # one of torchao's tensors
        if not takes_int8(experts, inputs):
            return None
        output = run_on_few_tokens(experts, inputs, top_k_index, top_k_weights, float(experts.limit))
        return output.to(hidden_states.dtype)
    kernel = few_token_experts if _is_decoding(inputs) else sorted_experts
    gate_up = experts.gate_up_proj.to(dtype)
    down = experts.down_proj.to(dtype)
    return kernel(inputs, top_k_index, top_k_weights, gate_up, down, float(experts.limit)).to(hidden_states.dtype)
