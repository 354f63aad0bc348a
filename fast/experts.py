"""Step-3.5's router and experts on our kernels. Each function returns None where its kernels do not apply."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..step3p5_experts import Experts, Router
from .switch import runs_triton, stepping_aside

with suppress(ImportError):  # then `runs_triton` is never true
    from .kernel_experts import sorted_experts
    from .kernel_routing import FEW, choose, few_experts, score_few


class _WideProduct(torch.autograd.Function):
    """`F.linear(x.float(), weight.float())` on tensor cores, which multiply halves exactly and add them in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)
        return grad @ weight, grad.T @ x


@stepping_aside
def fast_routing(router: Router, x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """As `Router.forward`."""
    if not (runs_triton(x) and x.dtype == router.weight.dtype and len(x)):
        return None
    config, few = router.config, len(x) <= FEW and not torch.is_grad_enabled()
    logits = score_few(x, router.weight) if few else _WideProduct.apply(x, router.weight)
    if config.moe_router_activation != "sigmoid" or not config.norm_expert_weight or bias is None:
        return router.weigh(logits, bias)
    chosen, weights = choose(logits.detach(), bias, config.moe_top_k, float(config.moe_router_scaling_factor))
    return router.weigh(logits, bias, chosen) if logits.requires_grad else (chosen, weights)


@stepping_aside
def fast_experts(experts: Experts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor | None:
    """As `Experts.forward`. Under expert parallelism an index may name no expert."""
    autocast = hidden_states.is_cuda and torch.is_autocast_enabled("cuda")
    x = hidden_states.to(torch.get_autocast_dtype("cuda") if autocast else experts.down_proj.dtype)
    fits = runs_triton(x) and len(x) and all(width % 8 == 0 for width in experts.down_proj.shape[1:])
    if not fits or getattr(experts, "_is_expert_parallel", False):
        return None
    kernel = few_experts if len(x) <= FEW and not torch.is_grad_enabled() else sorted_experts
    matrices = experts.gate_up_proj.to(x.dtype), experts.down_proj.to(x.dtype)
    return kernel(x, top_k_index, top_k_weights, *matrices, float(experts.limit)).to(hidden_states.dtype)
