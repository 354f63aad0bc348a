"""Replacements for norms, activations and gated MLPs."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernel_decode import Norm, project_gated
from .kernel_rows import gelu, glu, layer_norm, rms_norm
from .replacement import Replacement, apply_linears, reads_weights, stream, takes
from .switch import WIDE, stepping_aside


def _alone(args: tuple, kwargs: dict[str, Any]) -> bool:
    return len(args) == 1 and not kwargs and takes(args[0])


class FastRMSNorm(Replacement):
    norm: Norm

    @property
    def spec(self) -> Norm:
        """For a kernel that does this norm's work too."""
        return self.norm._replace(weight=getattr(self, "weight", None))

    @staticmethod
    def suits(module: nn.Module) -> bool:
        weights = [(name, x.ndim) for name, x in module.named_parameters()]
        return "Norm" in type(module).__name__ and weights in ([], [("weight", 1)]) and not module._modules

    @staticmethod
    def settings(module: nn.Module) -> Iterable[dict[str, Any]]:
        eps = getattr(module, "eps", getattr(module, "variance_epsilon", None))
        return [{"norm": Norm(None, eps, offset)} for offset in (0.0, 1.0) if isinstance(eps, float)]

    @staticmethod
    def probes(module: nn.Module) -> list[tuple[Tensor, dict[str, Any]]]:
        return [(stream(sum(map(len, module.parameters())) or 64), {})]

    def on_twins(self, x: Tensor, **kwargs: Any) -> Tensor:
        gain = next((weight + self.norm.offset for weight in self.parameters()), None)
        return F.rms_norm(x, x.shape[-1:], gain, self.norm.eps)

    @stepping_aside
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if _alone(args, kwargs):
            (x,), weight = args, getattr(self, "weight", None)
            fits = weight is None or (weight.dtype, weight.shape) == (x.dtype, x.shape[-1:])
            if fits and not hasattr(weight, "placements"):
                return rms_norm(x, weight, self.norm.eps or 0.0, self.norm.offset)
        return super().forward(*args, **kwargs)


class FastLayerNorm(Replacement):
    @staticmethod
    def suits(module: nn.Module) -> bool:
        return isinstance(module, nn.LayerNorm) and module.normalized_shape[0] >= WIDE and module.bias is not None

    @staticmethod
    def probes(module: nn.LayerNorm) -> list[tuple[Tensor, dict[str, Any]]]:
        return [(stream(len(module.weight)), {})]

    def on_twins(self: Any, x: Tensor, **kwargs: Any) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)

    @stepping_aside
    def forward(self: Any, input: Tensor) -> Tensor:
        weights = self.weight, self.bias
        usual = all(type(x) is nn.Parameter and (x.dtype, x.shape) == (input.dtype, input.shape[-1:]) for x in weights)
        if takes(input) and usual and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cuda")):
            return layer_norm(input, *weights, self.eps)
        return super().forward(input)


class FastGelu(Replacement):
    @staticmethod
    def suits(module: nn.Module) -> bool:
        return type(module).__name__ == "GELUActivation"

    def on_twins(self, x: Tensor, **kwargs: Any) -> Tensor:
        return F.gelu(x)

    @stepping_aside
    def forward(self, input: Tensor) -> Tensor:
        return gelu(input) if takes(input) and not input.requires_grad else super().forward(input)


class FastMLP(Replacement):
    gating: tuple[str, float]  # the activation, and the clamp

    @staticmethod
    def suits(module: nn.Module) -> bool:
        return module._modules.keys() - {"act_fn"} == {"gate_proj", "up_proj", "down_proj"}

    @staticmethod
    def settings(module: nn.Module) -> Iterable[dict[str, Any]]:
        return [{"gating": (kind, float(getattr(module, "limit", 0) or 0))} for kind in ("silu", "gelu")]

    def on_twins(self: Any, x: Tensor, **kwargs: Any) -> Tensor:
        (kind, limit), gate, up = self.gating, self.gate_proj(x), self.up_proj(x)
        gate = F.silu(gate) if kind == "silu" else F.gelu(gate, approximate="tanh")
        return self.down_proj(gate.clamp(max=limit) * up.clamp(-limit, limit) if limit else gate * up)

    @stepping_aside
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not _alone(args, kwargs):
            return super().forward(*args, **kwargs)
        if reads_weights(args[0], self.gate_proj, self.up_proj):
            inner = project_gated(args[0], self.gate_proj.weight, self.up_proj.weight, *self.gating)
        else:
            gate, up = apply_linears(args[0], self.gate_proj, self.up_proj)
            inner = glu(gate, up, *self.gating)
        return apply_linears(inner, self.down_proj)[0]


REPLACEMENTS = (FastLayerNorm, FastGelu, FastRMSNorm, FastMLP)
