"""The replacement for a whole decoder layer of Llama's form. It keeps its class's name, by which loaders know it."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from .attention import FastAttention
from .kernel_decode import project, project_gated
from .modules import FastMLP, FastRMSNorm
from .replacement import NARROW, Replacement, is_bare, reads_weights, tried
from .switch import stepping_aside

WIDEST = 4096  # in a wider layer the small kernels cost less than each program's own norm does
PARTS = {
    "input_layernorm": FastRMSNorm,
    "self_attn": FastAttention,
    "post_attention_layernorm": FastRMSNorm,
    "mlp": FastMLP,
}


class FastLayer(Replacement):
    """For one token in a graph, the norms and the residual additions move into the products beside them."""

    keeps_name = True

    @staticmethod
    def suits(module: Any) -> bool:
        parts = module._modules
        return parts.keys() == PARTS.keys() and all(isinstance(parts[name], kind) for name, kind in PARTS.items())

    @classmethod
    def proven(cls, module: nn.Module) -> Self | None:
        """Its parts are proven already. With any other functions in their place, it must be these two lines."""

        def attend(hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
            return hidden_states.roll(1, -1) * all(kwargs[name] is given[name] for name in given), None

        given = {name: object() for name in ("attention_mask", "position_embeddings", "cache")}
        vars(probe := copy.copy(module)).update(
            zip(PARTS, (torch.sin, attend, torch.cos, torch.tanh), strict=True), training=False
        )
        with torch.device("cpu"):
            x = torch.logspace(-3, 5, 4 * NARROW, dtype=torch.float32).view(1, 4, NARROW)
        middle = x + x.sin().roll(1, -1)
        got = tried(lambda x, **kwargs: (probe.forward(x, **kwargs),), x, given)
        return cls.wrap(module, {}) if isinstance(got, Tensor) and got.equal(middle + middle.cos().tanh()) else None

    @stepping_aside
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not (len(args) == 1 and self._takes_over(x := args[0], kwargs)):
            return super().forward(*args, **kwargs)
        attention, mlp = self.self_attn, self.mlp
        made = project(x, *(y.weight for y in attention.linears().values()), norm=self.input_layernorm.spec)
        (x,) = project(attention.step(made, kwargs), attention.o_proj.weight, added=x)
        (kind, limit), norm = mlp.gating, self.post_attention_layernorm.spec
        inner = project_gated(x, mlp.gate_proj.weight, mlp.up_proj.weight, kind, limit, norm)
        return project(inner, mlp.down_proj.weight, added=x)[0]

    def _takes_over(self: Any, x: Tensor, kwargs: dict[str, Any]) -> bool:
        if x.numel() > WIDEST or not (reads_weights(x) and self.suits(self) and self.self_attn.can_step(x, kwargs)):
            return False
        attention, mlp = self.self_attn, self.mlp
        linears = *attention.linears().values(), attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj
        return reads_weights(x, *linears) and all(is_bare(part, x) for part in self.children())
