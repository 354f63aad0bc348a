"""The base class of replacements, and the proof that each must pass before install.py swaps it in.

A replacement is a subclass of a module's own class, such as `FastLlamaMLP`, that shares the module's weights and runs
our Triton kernels. It states what it computes in plain PyTorch, in `plain_forward`. On a small copy of the module, as
proof.py makes it, that must give what the module's own `forward` gives.
"""

from functools import cache
from typing import Any, Self

from torch import Tensor, nn

from .proof import Probe, agrees, hidden_states_from, proving, random_hidden_states, small_copy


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
    def stand_in(module: nn.Module) -> nn.Module:
        """The small copy of the module on which the proof runs."""
        return small_copy(module)

    @staticmethod
    def probes(module: nn.Module) -> list[Probe]:
        """The calls of the proof. The module must accept the first, and may refuse the others."""
        return [Probe(random_hidden_states(), {})]

    def plain_forward(self, hidden_states: Tensor, **kwargs: Any) -> Tensor:
        """What `forward` computes, with plain PyTorch in place of each kernel."""
        raise NotImplementedError

    @classmethod
    def try_to_replace(cls, module: nn.Module) -> Self | None:
        """A replacement that is proven to reproduce `module`, or None."""
        with proving():
            stand_in = cls.stand_in(module)
            probes = cls.probes(stand_in)
            for settings in cls.candidate_settings(module):
                if _reproduces(cls.wrap(stand_in, settings), stand_in, probes):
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


def _reproduces(candidate: Replacement, original: nn.Module, probes: list[Probe]) -> bool:
    """The first probe also runs in training mode, in which a module may add dropout or noise."""

    def passes(probe: Probe, training: bool, may_refuse: bool) -> bool:
        original.training = training
        candidate.training = training
        expected = hidden_states_from(original.forward, probe)
        if expected is None:
            return may_refuse
        return agrees(hidden_states_from(candidate.plain_forward, probe), expected)

    first, *others = probes
    if not all(passes(first, training, may_refuse=False) for training in (False, True)):
        return False
    return all(passes(probe, training=False, may_refuse=True) for probe in others)
