"""Step-3.5's feed-forward parts: the clamped GLU, the router and the routed experts.

Axes: T tokens, D the model's width, I an expert's width, E experts, K experts chosen for a token.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation

from .base_decoder import Float32Module
from .configuration_step3p5 import Step3p5Config

BACKEND = "oblivion"  # the default `experts_implementation`: our kernels where they apply, and else stock's default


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


class Router(nn.Module):
    """Chooses experts in fp32, even under autocast: bf16 scores change the choice for some 3% of tokens."""

    fast_parts = {"kernel": "fast_routing"}
    kernel: Callable | None = None

    def __init__(self, config: Step3p5Config) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.moe_num_experts, config.hidden_size))

    def forward(self, x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """The experts chosen for [T, D] and their weights, both [T, K]. `bias` sways the choice, not the weights."""
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            if self.kernel is not None and (routed := self.kernel(self, x, bias)) is not None:
                return routed
            return self.weigh(F.linear(x.float(), self.weight.float()), bias)

    def weigh(self, logits: Tensor, bias: Tensor | None, chosen: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The same from the logits, [T, E]. A kernel may have `chosen` already."""
        config = self.config
        scores = logits.sigmoid() if config.moe_router_activation == "sigmoid" else logits.softmax(-1)
        if chosen is None:
            chosen = (scores if bias is None else scores + bias).topk(config.moe_top_k, sorted=False).indices
        weights = scores.gather(-1, chosen)
        if config.norm_expert_weight:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * config.moe_router_scaling_factor


@use_experts_implementation
class PlainExperts(nn.Module):
    """The routed experts on Transformers' backends. `forward` is `eager`, the plain twin of all the others."""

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


class Experts(PlainExperts):
    """Adds our own backend."""

    config: Step3p5Config
    fast_parts = {"kernel": "fast_experts"}
    kernel: Callable | None = None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs = hidden_states, top_k_index, top_k_weights
        if self.config._experts_implementation != BACKEND:
            return super().forward(*inputs)
        if self.kernel is not None and (output := self.kernel(self, *inputs)) is not None:
            return output
        return ALL_EXPERTS_FUNCTIONS["auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm"](self, *inputs)


class Moe(Float32Module):
    """A router with its bias, and the routed experts."""

    float32_names = ("router_bias",)  # in bf16, 0.5 + 0.001 is 0.5

    def __init__(self, config: Step3p5Config, layer_idx: int) -> None:
        super().__init__()
        self.gate = Router(config)
        self.experts = Experts(config, config.swiglu_limits[layer_idx])
        bias = nn.Parameter(torch.zeros(config.moe_num_experts, dtype=torch.float32))
        self.router_bias = bias if config.use_moe_router_bias else None

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Keep the bias from optimizers and weight decay, though loaders make every parameter trainable."""
        if param is not None:
            param.requires_grad_(False)
        super().register_parameter(name, param)

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.flatten(0, -2)
        return self.experts(x, *self.gate(x, self.router_bias)).view_as(hidden_states)
