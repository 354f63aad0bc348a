"""The base class of replacements, and the proof that each must pass before install.py swaps it in.

A replacement is a subclass of a module's own class, such as `FastLlamaMLP`, that shares the module's weights and runs
our Triton kernels. No table says which modules of which families it fits. Instead it states what it computes in plain
PyTorch, in `plain_forward`. On the CPU in fp32, that must give what the module's own `forward` gives. Both get the same
random weights, and inputs from tiny to huge.
"""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

PROBE_WIDTH = 8  # the hidden size in a proof, which is small so that proofs take no time
PROBE_TOKENS = 15
OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "down_proj")
TOLERANCE = 5e-5  # as a share of each token's norm. The exact and the tanh form of GELU lie four times as far apart


class Probe(NamedTuple):
    """The arguments of one call in a proof."""

    hidden_states: Tensor
    kwargs: dict[str, Any]


def random_hidden_states(width: int = PROBE_WIDTH, largest: float = 100) -> Tensor:
    """Inputs for a proof, [1, tokens, width]. The smallest tokens reveal an epsilon, and the largest a clamp."""
    scales = largest * torch.logspace(-7, 0, PROBE_TOKENS, dtype=torch.float32)
    return (scales[:, None] * torch.randn(PROBE_TOKENS, width, dtype=torch.float32))[None]


class Replacement(nn.Module):
    """A subclass defines `suits`, `plain_forward`, and a `forward` that runs kernels where they apply.

    Its instances also derive from the class that they replace, so `super().forward` is the original.
    """

    is_replacement = True
    keeps_class_name = False

    @staticmethod
    def suits(module: nn.Module) -> bool:
        """Whether the module has the children and sizes that this replacement needs."""
        raise NotImplementedError

    @staticmethod
    def why_unsuited(module: nn.Module) -> str:
        """What `model.fast_paths()` says of a module that this replacement does not suit."""
        return "The kernels do not take its sizes."

    @staticmethod
    def candidate_settings(module: nn.Module) -> list[dict[str, object]]:
        """Guesses at what the module computes, each as attributes of the replacement. The proof tries them in turn."""
        return [{}]

    @staticmethod
    def probes(module: nn.Module) -> list[Probe]:
        """The calls of the proof. The module must accept the first, and may refuse the others."""
        return [Probe(random_hidden_states(), {})]

    def plain_forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        """What `forward` computes, with plain PyTorch in place of each kernel."""
        raise NotImplementedError

    @classmethod
    def try_to_replace(cls, module: nn.Module) -> Self | None:
        """A replacement that is proven to reproduce `module`, or None. The user's random state is left as it was."""
        with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            stand_in = _small_copy(module)
            probes = cls.probes(stand_in)
            expected = [_hidden_states_from(stand_in.forward, probe) for probe in probes]
            if expected[0] is None:
                return None
            for settings in cls.candidate_settings(module):
                if _reproduces(cls.wrap(stand_in, settings), probes, expected):
                    return cls.wrap(module, settings)
        return None

    @classmethod
    def wrap(cls, module: nn.Module, settings: dict[str, object]) -> Self:
        """An instance that shares the module's weights, children and other attributes."""
        replacement = _uninitialised(cls, type(module))
        replacement.__dict__.update(module.__dict__)
        replacement.__dict__.update(settings)
        return replacement

    def __reduce_ex__(self, protocol: object) -> tuple:
        """The class was made at run time, so `copy` and `pickle` must make it again from its two bases."""
        return _uninitialised, type(self).__bases__, self.__getstate__()


def _uninitialised(replacement_class: type, original_class: type) -> Any:
    return object.__new__(_combined_class(replacement_class, original_class))


@cache
def _combined_class(replacement_class: type[Replacement], original_class: type) -> type:
    name = original_class.__name__
    if not replacement_class.keeps_class_name:
        name = f"Fast{name}"
    return type(name, (replacement_class, original_class), {"__module__": replacement_class.__module__})


def _small_copy(module: nn.Module) -> nn.Module:
    """A copy for the proof, with random weights and no hooks. Its linear layers read PROBE_WIDTH values."""
    small = copy.copy(module)
    small.training = False
    small._forward_hooks = {}
    small._forward_pre_hooks = {}
    small._parameters = dict(module._parameters)
    small._modules = dict(module._modules)
    for name, weight in module._parameters.items():
        if weight is not None:
            small._parameters[name] = nn.Parameter(torch.rand(weight.shape, dtype=torch.float32) + 0.5)
    for name, child in module._modules.items():
        if isinstance(child, nn.Linear):
            small._modules[name] = _small_linear(name, child)
        elif child is not None:
            small._modules[name] = _small_copy(child)
    return small


def _small_linear(name: str, linear: nn.Linear) -> nn.Module:
    if name in OUTPUT_PROJECTIONS:  # the proof compares what goes into it
        return nn.Identity()
    small = nn.Linear(PROBE_WIDTH, linear.out_features, bias=False, dtype=torch.float32)
    small.weight.normal_(std=PROBE_WIDTH**-0.5)
    return small


def output_or_none(forward: Callable[..., object], probe: Probe) -> object:
    """What `forward` returns for the probe, or None if it raises."""
    try:
        return forward(probe.hidden_states, **probe.kwargs)
    except Exception:  # a module that only looks like the expected one can fail in any way
        return None


def _hidden_states_from(forward: Callable[..., object], probe: Probe) -> Tensor | None:
    output = output_or_none(forward, probe)
    if isinstance(output, tuple):  # attention also returns its weights
        output = output[0]
    return output if isinstance(output, Tensor) else None


def _reproduces(candidate: Replacement, probes: list[Probe], expected_outputs: list[Tensor | None]) -> bool:
    for probe, expected in zip(probes, expected_outputs, strict=True):
        if expected is None:  # the module refused this probe
            continue
        actual = _hidden_states_from(candidate.plain_forward, probe)
        if actual is None or actual.shape != expected.shape:
            return False
        errors = (actual - expected).norm(dim=-1)
        if not (errors <= TOLERANCE * expected.norm(dim=-1)).all():
            return False
    return True
