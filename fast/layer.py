"""The replacement for a whole decoder layer of Llama's form, which install.py swaps in after those of its children.

    hidden_states = hidden_states + self_attn(input_layernorm(hidden_states))
    hidden_states = hidden_states + mlp(post_attention_layernorm(hidden_states))

When one token is decoded in a CUDA graph, the norms and the additions cost more to launch than to compute. This layer
moves them into the kernels of the matrix products beside them. Any other call runs the original `forward`.
"""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from .attention import FastAttention
from .kernel_decode import project, project_gated
from .linears import can_bypass, can_project
from .modules import FastMLP, FastRMSNorm
from .replacement import PROBE_WIDTH, Probe, Replacement, output_or_none
from .switch import retry_without_kernels

# Every program of a fused product computes the norm again. In a wider layer that costs more than a separate kernel.
MAX_WIDTH = 4096
CHILD_CLASSES = {
    "input_layernorm": FastRMSNorm,
    "self_attn": FastAttention,
    "post_attention_layernorm": FastRMSNorm,
    "mlp": FastMLP,
}


class FastLayer(Replacement):
    """A decoder layer whose four children have all been replaced."""

    keeps_class_name = True  # loaders know a decoder layer by its name

    input_layernorm: FastRMSNorm
    self_attn: FastAttention
    post_attention_layernorm: FastRMSNorm
    mlp: FastMLP

    @staticmethod
    def suits(module: nn.Module) -> bool:
        children = module._modules
        if children.keys() != CHILD_CLASSES.keys():
            return False
        return all(isinstance(children[name], child_class) for name, child_class in CHILD_CLASSES.items())

    @staticmethod
    def why_unsuited(module: nn.Module) -> str:
        children = module._modules
        if children.keys() != CHILD_CLASSES.keys():
            return f"It is made of {', '.join(children)}, unlike Llama's layer."
        left_out = [name for name, child_class in CHILD_CLASSES.items() if not isinstance(children[name], child_class)]
        return f"Not all of its children were replaced: {', '.join(left_out)}."

    @classmethod
    def try_to_replace(cls, module: nn.Module) -> Self | None:
        """The children are proven already, so only the way in which the layer joins them is left to check."""
        return cls.wrap(module, {}) if _has_llamas_form(module) else None

    @retry_without_kernels
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or not self._can_fuse(args[0], kwargs):
            return super().forward(*args, **kwargs)
        hidden_states = args[0]

        attention = self.self_attn
        weights = [linear.weight for linear in attention.input_projections().values()]
        projected = project(hidden_states, *weights, norm=self.input_layernorm.as_kernel_argument())
        attended = attention.decode_step(projected, kwargs)
        (hidden_states,) = project(attended, attention.o_proj.weight, residual=hidden_states)

        mlp = self.mlp
        activation, limit = mlp.gating
        norm = self.post_attention_layernorm.as_kernel_argument()
        gated = project_gated(hidden_states, mlp.gate_proj.weight, mlp.up_proj.weight, activation, limit, norm)
        (hidden_states,) = project(gated, mlp.down_proj.weight, residual=hidden_states)
        return hidden_states

    def _can_fuse(self, hidden_states: Tensor, kwargs: dict[str, Any]) -> bool:
        if hidden_states.numel() > MAX_WIDTH or not can_project(hidden_states):
            return False
        if not self.suits(self):  # a child may have been swapped or wrapped since the model was built
            return False
        attention = self.self_attn
        if not attention.can_decode_step(hidden_states, kwargs):
            return False
        mlp = self.mlp
        linears = [*attention.input_projections().values(), attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        if not can_project(hidden_states, *linears):
            return False
        return all(can_bypass(child, hidden_states) for child in self.children())


def _has_llamas_form(layer: nn.Module) -> bool:
    """Put simple functions in place of the children, and see whether the layer computes exactly Llama's two lines."""
    markers = {name: object() for name in ("attention_mask", "position_embeddings", "cache")}

    def fake_attention(hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
        if any(kwargs[name] is not marker for name, marker in markers.items()):
            raise ValueError("The layer does not pass its arguments on to attention.")
        return hidden_states.roll(1, -1), None

    stand_in = copy.copy(layer)
    stand_in.training = False
    # Written into `__dict__`, these hide the children without changing `_modules`, which the copy shares.
    stand_in.__dict__["input_layernorm"] = torch.sin
    stand_in.__dict__["self_attn"] = fake_attention
    stand_in.__dict__["post_attention_layernorm"] = torch.cos
    stand_in.__dict__["mlp"] = torch.tanh

    inputs = torch.logspace(-3, 5, 4 * PROBE_WIDTH, dtype=torch.float32, device="cpu").view(1, 4, PROBE_WIDTH)
    after_attention = inputs + inputs.sin().roll(1, -1)
    expected = after_attention + after_attention.cos().tanh()
    actual = output_or_none(stand_in.forward, Probe(inputs, markers))
    return isinstance(actual, Tensor) and actual.equal(expected)
