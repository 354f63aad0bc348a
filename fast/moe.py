"""Replacements for the routed experts of stock families, and for the block that joins them to a softmax router.

They run the kernels that were written for Step-3.5, and only without gradients.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernel_decode import ROW_MULTIPLE, project
from .kernel_experts import sorted_experts
from .kernel_routing import MAX_FEW_TOKENS, WIDTH_MULTIPLE, choose_by_softmax, few_token_experts
from .kernel_rows import NO_NORM, NO_RESIDUAL, Norm, Residual, add_normed
from .linears import as_matrix, can_bypass, can_read, fits_int8_kernels, is_one_token, kernels_take
from .modules import kernels_take_call
from .proof import PROBE_TOKENS, PROBE_WIDTH, Probe, random_hidden_states, random_matrix, shallow_copy
from .replacement import Replacement
from .switch import is_plain_int8, retry_without_kernels

# Transformers chooses one of these by itself. Any other backend is the user's choice, and is respected.
DEFAULT_BACKENDS = ("auto", "grouped_mm", "batched_mm")
PROBE_CHOICES = 2


def run_on_few_tokens(
    experts: Any, inputs: Tensor, chosen: Tensor, weights: Tensor, limit: float, residual: Residual = NO_RESIDUAL
) -> Tensor:
    """`few_token_experts` with the module's own matrices, which may be in int8."""
    gate_up = as_matrix(experts.gate_up_proj)
    down = as_matrix(experts.down_proj)
    scales = gate_up.scales, down.scales
    return few_token_experts(inputs, chosen, weights, gate_up.weight, down.weight, limit, *scales, *residual)


def takes_int8(experts: Any, inputs: Tensor) -> bool:
    """Whether the experts are in int8, and `run_on_few_tokens` beats torchao, which runs one after another."""
    stacks = experts.gate_up_proj, experts.down_proj
    if not all(is_plain_int8(stack) and stack.device == inputs.device for stack in stacks):
        return False
    return fits_int8_kernels(inputs)


class FastExperts(Replacement):
    """Experts that are each a SiLU-gated MLP, stacked as Transformers stacks them."""

    config: Any
    gate_up_proj: Tensor  # [experts, 2 * inner, width]
    down_proj: Tensor  # [experts, width, inner]

    @staticmethod
    def suits(module: Any) -> bool:
        if module._parameters.keys() != {"gate_up_proj", "down_proj"} or module._buffers or module.is_transposed:
            return False
        return all(width % WIDTH_MULTIPLE == 0 for width in module.down_proj.shape[1:])

    @staticmethod
    def why_unsuited(module: nn.Module) -> str:
        return "Its weights are not just two stacks of matrices, in the usual order and of sizes that the kernels take."

    @staticmethod
    def stand_in(module: Any) -> nn.Module:
        experts = len(module.down_proj)
        small = shallow_copy(module)
        small._parameters["gate_up_proj"] = random_matrix(experts, 2 * PROBE_WIDTH, PROBE_WIDTH)
        small._parameters["down_proj"] = random_matrix(experts, PROBE_WIDTH, PROBE_WIDTH)
        small.config = copy.copy(module.config)
        small.config._experts_implementation_internal = "eager"
        return small

    @staticmethod
    def probes(module: Any) -> list[Probe]:
        chosen = torch.arange(PROBE_CHOICES).clamp_max(len(module.down_proj) - 1).expand(PROBE_TOKENS, -1)
        routing = {"top_k_index": chosen, "top_k_weights": torch.rand(chosen.shape, dtype=torch.float32)}
        return [Probe(random_hidden_states()[0], routing)]

    def plain_forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        chosen = kwargs["top_k_index"]
        gate, up = torch.einsum("tcow,tw->tco", self.gate_up_proj[chosen], hidden_states).chunk(2, dim=-1)
        activations = F.silu(gate) * up * kwargs["top_k_weights"][..., None]
        return torch.einsum("tcwi,tci->tw", self.down_proj[chosen], activations)

    @retry_without_kernels
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not self.takes(hidden_states):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        if len(hidden_states) <= MAX_FEW_TOKENS or is_plain_int8(self.down_proj):
            return run_on_few_tokens(self, hidden_states, top_k_index, top_k_weights, limit=0.0)
        return sorted_experts(hidden_states, top_k_index, top_k_weights, self.gate_up_proj, self.down_proj, 0.0)

    def takes(self, inputs: Tensor) -> bool:
        """Whether the kernels can take these [tokens, width]."""
        if torch.is_grad_enabled() or not kernels_take(inputs) or self._is_expert_parallel:
            return False
        if is_plain_int8(self.down_proj):
            return takes_int8(self, inputs)
        if self.config._experts_implementation not in DEFAULT_BACKENDS:
            return False
        stacks = self.gate_up_proj, self.down_proj
        return all(can_read(stack, inputs.device) and stack.dtype == inputs.dtype for stack in stacks)


class FastMoE(Replacement):
    """Routed experts and nothing beside them, weighted by the largest values of a softmax."""

    gate: Any  # the router
    experts: FastExperts
    normalises: bool  # whether the chosen experts' weights are scaled to sum to 1

    @staticmethod
    def suits(module: Any) -> bool:
        if module._modules.keys() != {"gate", "experts"} or module._parameters or module._buffers:
            return False
        router = module.gate
        if router._parameters.keys() != {"weight"} or router._buffers or not hasattr(router, "top_k"):
            return False
        return isinstance(module.experts, FastExperts) and len(router.weight) % ROW_MULTIPLE == 0

    @staticmethod
    def why_unsuited(module: nn.Module) -> str:
        return f"It is not just a plain router, over a multiple of {ROW_MULTIPLE} experts that were replaced."

    @staticmethod
    def stand_in(module: Any) -> nn.Module:
        small = shallow_copy(module)
        small.experts = FastExperts.stand_in(module.experts)
        small.gate = shallow_copy(module.gate)
        small.gate._parameters["weight"] = random_matrix(len(module.gate.weight), PROBE_WIDTH)
        small.gate.hidden_dim = PROBE_WIDTH  # routers reshape their inputs to this
        return small

    @staticmethod
    def probes(module: nn.Module) -> list[Probe]:
        """Tiny inputs would give all experts the same probability, and leave the choice to rounding."""
        return [Probe(torch.randn(1, PROBE_TOKENS, PROBE_WIDTH, dtype=torch.float32), {})]

    @staticmethod
    def candidate_settings(module: nn.Module) -> list[dict[str, object]]:
        return [{"normalises": True}, {"normalises": False}]

    def plain_forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        tokens = hidden_states.flatten(0, -2)
        weights, chosen = F.linear(tokens, self.gate.weight).softmax(-1).topk(self.gate.top_k)
        if self.normalises:
            weights = weights / weights.sum(-1, keepdim=True)
        return self.experts.plain_forward(tokens, top_k_index=chosen, top_k_weights=weights).view_as(hidden_states)

    @retry_without_kernels
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if kernels_take_call(args, kwargs) and self.can_decode_token(args[0], kwargs):
            return self.decode_token(args[0], kwargs, NO_NORM, NO_RESIDUAL)
        return super().forward(*args, **kwargs)

    def can_decode_token(self, hidden_states: Tensor, kwargs: dict[str, Any]) -> bool:
        """Whether `decode_token` can take this call."""
        if not is_one_token(hidden_states) or not self.suits(self) or self.gate.weight.dtype != hidden_states.dtype:
            return False
        return self.experts.takes(hidden_states) and all(can_bypass(child, hidden_states) for child in self.children())

    def decode_token(self, hidden_states: Tensor, kwargs: dict[str, Any], norm: Norm, residual: Residual) -> Tensor:
        """The output for one token, with the norm before it and the addition after it."""
        token = hidden_states.reshape(1, -1)
        if norm.eps is not None:
            token = add_normed(token, norm, NO_RESIDUAL)
        (logits,) = project(token, as_matrix(self.gate.weight))
        chosen, weights = choose_by_softmax(logits, self.gate.top_k, self.normalises)
        return run_on_few_tokens(self.experts, token, chosen, weights, 0.0, residual).view_as(hidden_states)
