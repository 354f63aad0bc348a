"""Replacements for norms, activations and gated MLPs.

A replacement is a subclass of a module's own class that runs Triton kernels where they apply, and the original
`forward` elsewhere. install.py swaps it in if it `suits` the module, and if its `plain_forward`, under one of its
`candidate_settings`, reproduces the module's output on its `probes`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernel_decode import ROW_MULTIPLE, project, project_gated
from .kernel_rows import NO_NORM, NO_RESIDUAL, Norm, Residual, gelu, glu, layer_norm, rms_norm
from .linears import apply_linears, can_project, kernels_take, matrix_of
from .proof import Probe, random_hidden_states
from .replacement import Replacement
from .switch import MIN_LAYER_NORM_WIDTH, retry_without_kernels

WEIGHTLESS_PROBE_WIDTH = 64  # a norm without a weight takes any width


def kernels_take_call(args: tuple, kwargs: dict[str, Any]) -> bool:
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
        if not kernels_take_call(args, kwargs):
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
    """`down(activation(gate(x)) * up(x))`. The gate and the up projection may be the two halves of one layer."""

    gating: Gating
    input_names: list[str]  # of the children that read the hidden states
    output_name: str

    @staticmethod
    def suits(module: nn.Module) -> bool:
        if module._parameters or any(isinstance(child, nn.Dropout) for child in module.children()):
            return False
        return _mlp_projection_names(module) is not None

    @staticmethod
    def candidate_settings(module: nn.Module) -> list[dict[str, object]]:
        *input_names, output_name = _mlp_projection_names(module) or []
        limit = float(getattr(module, "limit", None) or 0)
        return [
            {"gating": Gating(activation, limit), "input_names": input_names, "output_name": output_name}
            for activation in ("silu", "gelu")
        ]

    def plain_forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        activation, limit = self.gating
        gate, up = _gate_and_up([linear(hidden_states) for linear in self._input_linears()])
        gate = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")
        if limit:
            gate = gate.clamp(max=limit)
            up = up.clamp(-limit, limit)
        return self._output_linear()(gate * up)

    @retry_without_kernels
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if not kernels_take_call(args, kwargs):
            return super().forward(*args, **kwargs)
        hidden_states = args[0]
        if self.can_decode_token(hidden_states, kwargs):
            return self.decode_token(hidden_states, kwargs, NO_NORM, NO_RESIDUAL)
        gate, up = _gate_and_up(apply_linears(hidden_states, *self._input_linears()))
        (output,) = apply_linears(glu(gate, up, *self.gating), self._output_linear())
        return output

    def can_decode_token(self, hidden_states: Tensor, kwargs: dict[str, Any]) -> bool:
        """Whether `decode_token` can take this call."""
        output_linear = self._output_linear()
        if not can_project(hidden_states, *self._input_linears()) or not can_project(hidden_states, output_linear):
            return False
        return output_linear.in_features % ROW_MULTIPLE == 0

    def decode_token(self, hidden_states: Tensor, kwargs: dict[str, Any], norm: Norm, residual: Residual) -> Tensor:
        """The output for one token, with the norm before it and the addition after it."""
        matrices = [matrix_of(linear) for linear in self._input_linears()]
        gate, up = matrices[0].halves() if len(matrices) == 1 else matrices
        gated = project_gated(hidden_states, gate, up, *self.gating, norm)
        (output,) = project(gated, matrix_of(self._output_linear()), residual=residual)
        return output

    def _input_linears(self) -> list[nn.Linear]:
        return [getattr(self, name) for name in self.input_names]

    def _output_linear(self) -> nn.Linear:
        return getattr(self, self.output_name)


def _mlp_projection_names(module: nn.Module) -> list[str] | None:
    """The linear layers of a gated MLP, with the output projection last. None if the module has other ones."""
    linears = {name: child for name, child in module.named_children() if isinstance(child, nn.Linear)}
    if linears.keys() == {"gate_proj", "up_proj", "down_proj"}:
        return ["gate_proj", "up_proj", "down_proj"]
    if len(linears) != 2:
        return None
    first, second = linears.values()
    halves_the_width = first.out_features == 2 * second.in_features
    return list(linears) if halves_the_width and first.in_features == second.out_features else None


def _gate_and_up(projected: Sequence[Tensor]) -> Sequence[Tensor]:
    return projected[0].chunk(2, dim=-1) if len(projected) == 1 else projected


# The first of these that suits a module is the one that is tried.
REPLACEMENTS = (FastLayerNorm, FastGelu, FastRMSNorm, FastMLP)
