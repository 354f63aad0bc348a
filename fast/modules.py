"""Replacements for norms, activations and gated MLPs.

A replacement is a subclass of a module's own class that runs Triton kernels where they apply, and the original
`forward` elsewhere. install.py swaps it in if it `suits` the module, and if its `plain_forward`, under one of its
`candidate_settings`, reproduces the module's output on its `probes`.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernel_decode import Norm, project_gated
from .kernel_rows import gelu, glu, layer_norm, rms_norm
from .linears import apply_linears, can_project, kernels_take
from .replacement import Probe, Replacement, random_hidden_states
from .switch import MIN_LAYER_NORM_WIDTH, retry_without_kernels

WEIGHTLESS_PROBE_WIDTH = 64  # a norm without a weight takes any width


def _kernels_take_call(args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether the call has one tensor and nothing else, as in the proof, and the kernels take that tensor."""
    return len(args) == 1 and not kwargs and kernels_take(args[0])


class FastRMSNorm(Replacement):
    """An RMS norm without a weight, or times `weight` as in Llama, or times `1 + weight` as in Gemma."""

    norm_eps: float
    weight_offset: float

    @staticmethod
    def suits(module: nn.Module) -> bool:
        if "Norm" not in type(module).__name__ or module._modules:
            return False
        axes_by_name = {name: weight.ndim for name, weight in module.named_parameters()}
        return axes_by_name in ({}, {"weight": 1})

    @staticmethod
    def candidate_settings(module: nn.Module) -> list[dict[str, object]]:
        eps = getattr(module, "eps", getattr(module, "variance_epsilon", None))
        if not isinstance(eps, float):
            return []
        return [{"norm_eps": eps, "weight_offset": offset} for offset in (0.0, 1.0)]

    @staticmethod
    def probes(module: nn.Module) -> list[Probe]:
        weight = module._parameters.get("weight")
        width = WEIGHTLESS_PROBE_WIDTH if weight is None else len(weight)
        return [Probe(random_hidden_states(width), {})]

    def plain_forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        weight = self._parameters.get("weight")
        gain = None if weight is None else weight + self.weight_offset
        return F.rms_norm(hidden_states, hidden_states.shape[-1:], gain, self.norm_eps)

    def as_kernel_argument(self) -> Norm:
        """This norm, for a kernel that applies it along with other work."""
        return Norm(getattr(self, "weight", None), self.norm_eps, self.weight_offset)

    @retry_without_kernels
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if not _kernels_take_call(args, kwargs):
            return super().forward(*args, **kwargs)
        hidden_states = args[0]
        weight = getattr(self, "weight", None)
        if weight is not None:
            is_sharded = hasattr(weight, "placements")
            if is_sharded or not _matches_last_axis(weight, hidden_states):
                return super().forward(hidden_states)
        return rms_norm(hidden_states, weight, self.norm_eps, self.weight_offset)


def _matches_last_axis(weight: Tensor, hidden_states: Tensor) -> bool:
    return weight.dtype == hidden_states.dtype and weight.shape == hidden_states.shape[-1:]


class FastLayerNorm(Replacement):
    """A wide `nn.LayerNorm`. The kernel has no backward pass."""

    weight: Tensor
    bias: Tensor
    eps: float

    @staticmethod
    def suits(module: nn.Module) -> bool:
        if not isinstance(module, nn.LayerNorm):
            return False
        return module.normalized_shape[0] >= MIN_LAYER_NORM_WIDTH and module.bias is not None

    @staticmethod
    def probes(module: nn.Module) -> list[Probe]:
        return [Probe(random_hidden_states(len(module.get_parameter("weight"))), {})]

    def plain_forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        return F.layer_norm(hidden_states, hidden_states.shape[-1:], self.weight, self.bias, self.eps)

    @retry_without_kernels
    def forward(self, input: Tensor) -> Tensor:
        if not kernels_take(input) or torch.is_grad_enabled() or torch.is_autocast_enabled("cuda"):
            return super().forward(input)
        for weight in (self.weight, self.bias):
            if type(weight) is not nn.Parameter or not _matches_last_axis(weight, input):
                return super().forward(input)
        return layer_norm(input, self.weight, self.bias, self.eps)


class FastGelu(Replacement):
    """The exact form of GELU. The kernel has no backward pass."""

    @staticmethod
    def suits(module: nn.Module) -> bool:
        return type(module).__name__ == "GELUActivation"

    def plain_forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        return F.gelu(hidden_states)

    @retry_without_kernels
    def forward(self, input: Tensor) -> Tensor:
        if kernels_take(input) and not input.requires_grad:
            return gelu(input)
        return super().forward(input)


class Gating(NamedTuple):
    """How a gated MLP joins its two projections."""

    activation: str  # "silu", or "gelu" for the tanh form of GELU
    limit: float  # Step-3.5 clamps both factors to this. 0 means no clamp


class FastMLP(Replacement):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`."""

    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear
    gating: Gating

    @staticmethod
    def suits(module: nn.Module) -> bool:
        return module._modules.keys() - {"act_fn"} == {"gate_proj", "up_proj", "down_proj"}

    @staticmethod
    def candidate_settings(module: nn.Module) -> list[dict[str, object]]:
        limit = float(getattr(module, "limit", None) or 0)
        return [{"gating": Gating(activation, limit)} for activation in ("silu", "gelu")]

    def plain_forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        activation, limit = self.gating
        gate = self.gate_proj(hidden_states)
        up = self.up_proj(hidden_states)
        gate = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")
        if limit:
            gate = gate.clamp(max=limit)
            up = up.clamp(-limit, limit)
        return self.down_proj(gate * up)

    @retry_without_kernels
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if not _kernels_take_call(args, kwargs):
            return super().forward(*args, **kwargs)
        hidden_states = args[0]
        activation, limit = self.gating
        if can_project(hidden_states, self.gate_proj, self.up_proj):
            gated = project_gated(hidden_states, self.gate_proj.weight, self.up_proj.weight, activation, limit)
        else:
            gate, up = apply_linears(hidden_states, self.gate_proj, self.up_proj)
            gated = glu(gate, up, activation, limit)
        (output,) = apply_linears(gated, self.down_proj)
        return output


# The first of these that suits a module is the one that is tried.
REPLACEMENTS = (FastLayerNorm, FastGelu, FastRMSNorm, FastMLP)
