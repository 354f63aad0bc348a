"""The replacement for a whole decoder layer, which install.py swaps in after those of its children.

It takes a layer of two sublayers, attention and then an MLP or experts, each of which computes:

    hidden_states = hidden_states + multiplier * norm_after(block(norm_before(hidden_states)))

Either norm may be missing. When one token is decoded in a CUDA graph, the norms and the additions cost more to launch
than to compute. This layer moves them into the kernels beside them. Any other call runs the original `forward`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .attention import FastAttention
from .kernel_rows import NO_NORM, NO_RESIDUAL, Residual, add_normed
from .linears import can_bypass, is_one_token
from .modules import FastRMSNorm
from .proof import PROBE_WIDTH, Probe, output_or_none, proving, shallow_copy
from .replacement import Replacement
from .switch import retry_without_kernels

# Every program of a fused product computes the norm again. In a wider layer that costs more than a separate kernel.
MAX_WIDTH = 4096
PASSED_TO_ATTENTION = ("attention_mask", "position_embeddings", "cache")


class Sublayer(NamedTuple):
    """The names of the children that make up half of a layer."""

    norm_before: str | None
    block: str
    norm_after: str | None


class FastLayer(Replacement):
    """A decoder layer whose children have all been replaced. A block has `can_decode_token` and `decode_token`."""

    keeps_class_name = True  # loaders know a decoder layer by its name

    sublayers: list[Sublayer]
    multiplier: float

    @staticmethod
    def suits(module: nn.Module) -> bool:
        return not _children_left_out(module) and not module._parameters and not module._buffers

    @staticmethod
    def why_unsuited(module: nn.Module) -> str:
        left_out = _children_left_out(module)
        if left_out:
            return f"Not all of its children were replaced: {', '.join(left_out)}."
        return "It has tensors of its own, beside those of its children."

    @classmethod
    def try_to_replace(cls, module: nn.Module) -> Self | None:
        """The children are proven already, so only the way in which the layer joins them is left to check."""
        multiplier = float(getattr(module, "residual_multiplier", 1))
        with proving():
            sublayers = _find_sublayers(module, multiplier)
        if sublayers is None:
            return None
        return cls.wrap(module, {"sublayers": sublayers, "multiplier": multiplier})

    @retry_without_kernels
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or not self._can_fuse(args[0], kwargs):
            return super().forward(*args, **kwargs)
        hidden_states = args[0].contiguous()
        for sublayer in self.sublayers:
            hidden_states = self._run(sublayer, hidden_states, kwargs)
        return hidden_states

    def _run(self, sublayer: Sublayer, hidden_states: Tensor, kwargs: dict[str, Any]) -> Tensor:
        block = getattr(self, sublayer.block)
        residual = Residual(hidden_states, self.multiplier)
        norm_before = NO_NORM
        if sublayer.norm_before is not None:
            norm_before = getattr(self, sublayer.norm_before).as_kernel_argument()
        if sublayer.norm_after is None:
            return block.decode_token(hidden_states, kwargs, norm_before, residual)
        output = block.decode_token(hidden_states, kwargs, norm_before, NO_RESIDUAL)
        return add_normed(output, getattr(self, sublayer.norm_after).as_kernel_argument(), residual)

    def _can_fuse(self, hidden_states: Tensor, kwargs: dict[str, Any]) -> bool:
        if self.training or hidden_states.numel() > MAX_WIDTH or not is_one_token(hidden_states):
            return False
        if not self.suits(self):  # a child may have been swapped or wrapped since the model was built
            return False
        blocks = [getattr(self, sublayer.block) for sublayer in self.sublayers]
        if not all(block.can_decode_token(hidden_states, kwargs) for block in blocks):
            return False
        return all(can_bypass(child, hidden_states) for child in self.children())


def _children_left_out(layer: nn.Module) -> list[str]:
    """Dropout needs no replacement, since the fused layer never runs in training."""
    return [
        name
        for name, child in layer.named_children()
        if not isinstance(child, FastRMSNorm | nn.Dropout) and not hasattr(child, "decode_token")
    ]


def _find_sublayers(layer: nn.Module, multiplier: float) -> list[Sublayer] | None:
    """Put a different simple function in the place of each child, and find the form that gives the layer's output."""
    markers = {name: object() for name in PASSED_TO_ATTENTION}
    functions: dict[str, Callable[[Tensor], Tensor]] = {}
    calls: list[str] = []

    def fake_child(name: str, hidden_states: Tensor, **kwargs: Any) -> Tensor | tuple[Tensor, None]:
        calls.append(name)
        output = functions[name](hidden_states)
        if not isinstance(getattr(layer, name), FastAttention):
            return output
        if any(kwargs[key] is not marker for key, marker in markers.items()):
            raise ValueError("The layer does not pass its arguments on to attention.")
        return output, None

    stand_in = shallow_copy(layer)
    for number, (name, child) in enumerate(layer.named_children(), start=1):
        if isinstance(child, nn.Dropout):
            stand_in._modules[name] = nn.Identity()
        else:
            functions[name] = partial(_scramble, number)
            stand_in._modules[name] = partial(fake_child, name)

    inputs = torch.logspace(-3, 5, 4 * PROBE_WIDTH, dtype=torch.float32).view(1, 4, PROBE_WIDTH)
    actual = output_or_none(stand_in.forward, Probe(inputs, markers))
    if not isinstance(actual, Tensor):
        return None
    for sublayers in _possible_forms(layer, calls):
        if actual.equal(_apply_form(sublayers, functions, multiplier, inputs)):
            return sublayers
    return None


def _scramble(number: int, hidden_states: Tensor) -> Tensor:
    return number * (hidden_states + number).sin().roll(1, -1)


def _possible_forms(layer: nn.Module, calls: list[str]) -> list[list[Sublayer]]:
    """Each way to cut the children's calls into two sublayers. A norm between the blocks could belong to either."""
    forms = []
    for cut in range(1, len(calls)):
        first = _as_sublayer(layer, calls[:cut])
        second = _as_sublayer(layer, calls[cut:])
        if first is not None and second is not None:
            forms.append([first, second])
    return forms


def _as_sublayer(layer: nn.Module, calls: list[str]) -> Sublayer | None:
    blocks = [name for name in calls if not isinstance(getattr(layer, name), FastRMSNorm)]
    if len(blocks) != 1:
        return None
    block = blocks[0]
    norm_before = None if calls[0] == block else calls[0]
    norm_after = None if calls[-1] == block else calls[-1]
    return Sublayer(norm_before, block, norm_after)


def _apply_form(
    sublayers: list[Sublayer], functions: dict[str, Callable[[Tensor], Tensor]], multiplier: float, stream: Tensor
) -> Tensor:
    for sublayer in sublayers:
        output = stream
        for name in filter(None, sublayer):
            output = functions[name](output)
        stream = stream + output * multiplier
    return stream
