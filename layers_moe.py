"""Step-3.5's feed-forward parts: the clamped GLU, the router and the routed experts.

Axes: T tokens, D the model's width, I an expert's width, E experts, K experts chosen for a token.
"""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface, use_experts_implementation

from .configuration_step3p5 import Step3p5Config
from .kernels_switch import on_hopper
from .modeling_base import Float32Module

with suppress(ImportError):  # then `on_hopper` is never true
    from .kernels_experts import sorted_experts
    from .kernels_routing import FEW, choose, few_experts, score_few

BACKEND = "oblivion"  # our name in Transformers' experts interface


def clamped_glu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    """The gate is clamped after its activation, and from above only. A limit of 0 means none."""
    return F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit) if limit else F.silu(gate) * up


class Glu(nn.Module):
    """The dense MLP, and the shared expert."""

    def __init__(self, width: int, inner: int, limit: float) -> None:
        super().__init__()
        self.limit = limit
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(clamped_glu(self.gate_proj(x), self.up_proj(x), self.limit))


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


class Router(nn.Module):
    """Chooses experts in fp32, even under autocast: bf16 scores change the choice for some 3% of tokens."""

    def __init__(self, config: Step3p5Config) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.moe_num_experts, config.hidden_size))

    def forward(self, x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The experts chosen for [T, D] and their weights, both [T, K]. `bias` sways the choice, not the weights."""
        config, fast = self.config, on_hopper(x) and x.dtype == self.weight.dtype and len(x) > 0
        few = fast and len(x) <= FEW and not torch.is_grad_enabled()
        product = score_few if few else _WideProduct.apply if fast else lambda x, w: F.linear(x.float(), w.float())
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            logits = product(x, self.weight)
        sigmoid, chosen = config.moe_router_activation == "sigmoid", None
        if fast and sigmoid and config.norm_expert_weight and bias is not None:
            chosen, weights = choose(logits.detach(), bias, config.moe_top_k, float(config.moe_router_scaling_factor))
            if not logits.requires_grad:
                return chosen, weights
        scores = logits.sigmoid() if sigmoid else logits.softmax(-1)
        if chosen is None:
            chosen = (scores if bias is None else scores + bias).topk(config.moe_top_k, sorted=False).indices
        weights = scores.gather(-1, chosen)
        if config.norm_expert_weight:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * config.moe_router_scaling_factor


@use_experts_implementation
class Experts(nn.Module):
    """The routed experts. `forward` is the `eager` backend, and the plain twin of all the others."""

    has_clamped_glu = True

    def __init__(self, config: Step3p5Config, limit: float) -> None:
        super().__init__()
        self.num_experts, self.limit = config.moe_num_experts, limit
        width, inner = config.hidden_size, config.moe_intermediate_size
        self.gate_up_proj = nn.Parameter(torch.empty(self.num_experts, 2 * inner, width))
        self.down_proj = nn.Parameter(torch.empty(self.num_experts, width, inner))

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return clamped_glu(gate, up, self.limit)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """For each token of [T, D], the weighted sum of its experts' outputs."""
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert, (gate_up, down) in enumerate(zip(self.gate_up_proj, self.down_proj, strict=True)):
            token, slot = torch.where(top_k_index == expert)
            output = F.linear(self._apply_gate(F.linear(hidden_states[token], gate_up)), down)
            total = total.index_add(0, token, output.float() * top_k_weights[token, slot, None])
        return total.to(hidden_states.dtype)


def _fastest_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Our kernels where they apply, and Transformers' default backend elsewhere."""
    autocast = hidden_states.is_cuda and torch.is_autocast_enabled("cuda")
    x = hidden_states.to(torch.get_autocast_dtype("cuda") if autocast else experts.down_proj.dtype)
    ours = getattr(experts, "has_clamped_glu", False)  # a fusion hands a chosen backend to all its parents
    ours &= not getattr(experts, "_is_expert_parallel", False)  # there, an index may name no expert
    if not (ours and on_hopper(x) and len(x) and all(width % 8 == 0 for width in experts.down_proj.shape[1:])):
        stock = ALL_EXPERTS_FUNCTIONS["auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"]
        return stock(experts, hidden_states, top_k_index, top_k_weights)
    kernel = few_experts if len(x) <= FEW and not torch.is_grad_enabled() else sorted_experts
    matrices = experts.gate_up_proj.to(x.dtype), experts.down_proj.to(x.dtype)
    return kernel(x, top_k_index, top_k_weights, *matrices, float(experts.limit)).to(hidden_states.dtype)


ExpertsInterface.register(BACKEND, _fastest_experts)


class Moe(Float32Module):
    """A router with its bias, and the routed experts."""

    float32_names = ("router_bias",)  # in bf16, 0.5 + 0.001 is 0.5

    def __init__(self, config: Step3p5Config, layer_idx: int) -> None:
        super().__init__()
        self.gate = Router(config)
        self.experts = Experts(config, config.swiglu_limits[layer_idx])
        bias = nn.Parameter(torch.zeros(config.moe_num_experts, dtype=torch.float32))
        self.router_bias = bias if config.use_moe_router_bias else None

    def register_parameter(self, name: str, param: Any) -> None:
        """Keep the bias from optimizers and weight decay, though loaders make every parameter trainable."""
        super().register_parameter(name, param if param is None else param.requires_grad_(False))

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.flatten(0, -2)
        return self.experts(x, *self.gate(x, self.router_bias)).view_as(hidden_states)
